"""The one thread that writes workers' lines to the console, however slowly that takes them."""

import fcntl
import os
import select
import stat
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from stagewire.elastic.output.screen import Screen, Source
from stagewire.elastic.system.signals import start_thread

#: Seconds that a console may take nothing at the job's end, before the log files have to do.
CONSOLE_PATIENCE = 10.0
_CHUNK = 1 << 16
# Beyond this many waiting parts, streams keep their own order but not that between them.
_MOST_PARTS = 4096
# Bytes held for the console that a full disk did not take. Beyond it, workers wait.
_MOST_HELD = 1 << 22


def write_some(stream: int, data: memoryview) -> memoryview:
    """Waits until the stream takes some of `data`, and returns the rest."""
    while True:
        try:
            return data[os.write(stream, data) :]
        except BlockingIOError:  # Another process has made the console non-blocking.
            select.select([], [stream], [])


@dataclass(eq=False)
class Feed:
    """One stream of one worker, on its way to the console."""

    source: Source
    #: 1 or 2.
    stream: int
    #: Its log file, which the console closes.
    file: int
    #: Its newest part, for as long as that waits.
    last: "_Part | None" = None


@dataclass(eq=False)
class _Part:
    feed: Feed
    #: A range of the feed's file, bytes that are not in it, or None for its end.
    content: range | bytes | None


class Console:
    def __init__(self) -> None:
        # Guards `_parts`, `_held`, `_busy`, every waiting part and every feed's `last`.
        self._changed = threading.Condition()
        self._parts: deque[_Part] = deque()
        self._held = 0
        self._busy = False
        #: Rises for as long as the console takes output.
        self.writes = 0
        screen = _screen(1)
        # Two streams that go to one place share its cursor.
        self._screens = {1: screen, 2: screen if os.path.sameopenfile(1, 2) else _screen(2)}
        start_thread(self._run)

    def add(self, feed: Feed, content: range | bytes | None) -> None:
        with self._changed:
            if isinstance(content, bytes):
                self._changed.wait_for(lambda: self._held < _MOST_HELD)
                self._held += len(content)
            last = feed.last
            if (
                last
                and isinstance(last.content, range)
                and isinstance(content, range)
                and last.content.stop == content.start
                and (last is self._parts[-1] or len(self._parts) > _MOST_PARTS)
            ):
                last.content = range(last.content.start, content.stop)
            else:
                feed.last = _Part(feed, content)
                self._parts.append(feed.last)
            self._changed.notify_all()

    def wait(self, timeout: float) -> bool:
        """Whether everything was written in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._parts and not self._busy, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._parts)
                part, self._busy = self._parts.popleft(), True
                if part.feed.last is part:
                    part.feed.last = None
                if isinstance(part.content, bytes):
                    self._held -= len(part.content)
            with suppress(OSError):  # A console that has hung up is no reason to end the job.
                self._show(part.feed, part.content)

    def _show(self, feed: Feed, content: range | bytes | None) -> None:
        screen = self._screens[feed.stream]
        if content is None:
            os.close(feed.file)
            self._write(feed.stream, screen.finish(feed.source))
        elif isinstance(content, bytes):
            self._write(feed.stream, screen.feed(feed.source, content))
        else:
            for start in content[::_CHUNK]:
                data = os.pread(feed.file, min(_CHUNK, content.stop - start), start)
                self._write(feed.stream, screen.feed(feed.source, data))

    def _write(self, stream: int, pieces: list[bytes]) -> None:
        # A pipe mixes long writes from several launchers, so they take turns. A file does not.
        takes_turns = not stat.S_ISREG(os.fstat(stream).st_mode)
        if takes_turns:
            with suppress(OSError):
                fcntl.lockf(stream, fcntl.LOCK_EX)
        try:
            for batch in _batches(pieces):
                self._write_all(stream, memoryview(batch))
        finally:
            if takes_turns:
                with suppress(OSError):
                    fcntl.lockf(stream, fcntl.LOCK_UN)

    def _write_all(self, stream: int, data: memoryview) -> None:
        while data:
            data = write_some(stream, data)
            self.writes += 1


def _batches(pieces: list[bytes]) -> list[bytearray]:
    """Joins pieces up to the size that a pipe takes whole, whoever else writes to it."""
    batches = [bytearray()]
    for piece in pieces:
        if len(batches[-1]) + len(piece) > select.PIPE_BUF:
            batches.append(bytearray())
        batches[-1] += piece
    return batches


def _screen(stream: int) -> Screen:
    try:
        return Screen(os.get_terminal_size(stream).columns)
    except OSError:
        return Screen()
