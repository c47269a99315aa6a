"""Giving each worker the stdout and stderr that the flags ask for, and filling its log files."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from string import Template

from stagewire.elastic.options import Output, Stream
from stagewire.elastic.output.console import Console, Feed
from stagewire.elastic.output.screen import LONGEST_LINE, Source
from stagewire.elastic.system.signals import start_thread

_NAMES = {Stream.OUT: "stdout", Stream.ERR: "stderr"}
_APPEND = os.O_RDWR | os.O_CREAT | os.O_APPEND
# Seconds to wait for a pipe to close, which it never does if its writer cannot be killed.
_PIPE_TIMEOUT = 2.0


class Logs:
    """Serves every generation, since the console may still be showing an earlier one."""

    def __init__(self) -> None:
        self._console: Console | None = None
        self._copiers: list[threading.Thread] = []
        # Appended to by the copiers' threads.
        self._troubles: list[str] = []

    @contextmanager
    def streams(
        self, output: Output, attempt: int, rank: int, environment: Mapping[str, str]
    ) -> Iterator[list[int | None]]:
        """A worker's stdout and stderr, open while it is started. None is the keeper's own."""
        shown = output.console_ranks is None or rank in output.console_ranks
        with ExitStack() as stack:
            descriptors: list[int | None] = []
            for stream in Stream:
                descriptor = None
                if stream in output.tee.of(rank) | output.redirects.of(rank):
                    tag = _tag(output.prefix, rank, environment)
                    descriptor = self._pipe(output, attempt, rank, stream, tag, shown)
                elif not shown:
                    descriptor = os.open(os.devnull, os.O_WRONLY)
                if descriptor is not None:
                    stack.callback(os.close, descriptor)
                descriptors.append(descriptor)
            yield descriptors

    def settle(self, console_timeout: float) -> None:
        """Waits until the files have all that ended workers wrote, and briefly for the console."""
        end = time.monotonic() + _PIPE_TIMEOUT
        for copier in self._copiers:
            copier.join(max(end - time.monotonic(), 0))
        if self._console:
            self._console.wait(console_timeout)

    def drain(self, is_wanted: Callable[[], bool], patience: float) -> None:
        """Waits for the console while that `is_wanted`, unless it stalls for `patience` seconds."""
        writes, end = -1, 0.0
        while self._console and is_wanted() and not self._console.wait(0.1):
            if writes != self._console.writes:
                writes, end = self._console.writes, time.monotonic() + patience
            if time.monotonic() > end:
                return

    def troubles(self) -> list[str]:
        """What has gone wrong with log files since the last call."""
        return [self._troubles.pop(0) for _ in range(len(self._troubles))]

    def _pipe(
        self, output: Output, attempt: int, rank: int, stream: Stream, tag: bytes, shown: bool
    ) -> int:
        assert output.directory, "redirects and tee need a directory"
        directory, name = os.path.join(output.directory, f"attempt_{attempt}"), _NAMES[stream]
        os.makedirs(os.path.join(directory, str(rank)), exist_ok=True)
        path = os.path.join(directory, str(rank), f"{name}.log")
        file, feed, matches = os.open(path, _APPEND, 0o666), None, None
        if stream in output.tee.of(rank):
            if shown and None not in (sys.__stdout__, sys.__stderr__):
                self._console = self._console or Console()
                feed = Feed(Source(tag), stream, file)
            if texts := output.stdout_filters if stream is Stream.OUT else output.stderr_filters:
                matches = _Matches(os.path.join(directory, f"filtered_{name}.log"), tag, texts)
        reader, writer = os.pipe()
        self._copiers = [copier for copier in self._copiers if copier.is_alive()]
        self._copiers.append(start_thread(partial(self._copy, reader, path, file, feed, matches)))
        return writer

    def _copy(
        self, pipe: int, path: str, file: int, feed: Feed | None, matches: "_Matches | None"
    ) -> None:
        def show(content: range | bytes | None) -> None:
            if feed and self._console:
                self._console.add(feed, content)

        has_failed = False
        while data := os.read(pipe, 1 << 16):
            if matches:
                matches.feed(data)
            try:
                while data:
                    count = os.write(file, data)
                    end = os.lseek(file, 0, os.SEEK_CUR)
                    show(range(end - count, end))
                    data = data[count:]
            except OSError as error:
                show(data)
                if not has_failed:
                    self._troubles.append(f"{path} is missing output: {error.strerror}")
                has_failed = True
        os.close(pipe)
        if matches:
            matches.close()
        show(None)
        if not feed:
            os.close(file)


class _Matches:
    """Copies the lines of one stream that hold any of `texts` to a file that all ranks share."""

    def __init__(self, path: str, tag: bytes, texts: list[str]) -> None:
        self._file = os.open(path, _APPEND, 0o666)
        self._tag, self._texts, self._partial = tag, [os.fsencode(text) for text in texts], b""

    def feed(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) >= LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        found = (line for line in lines if any(text in line for text in self._texts))
        if copy := b"".join(self._tag + line + b"\n" for line in found):
            with suppress(OSError):  # The rank's own file is on the same disk, and says so.
                os.write(self._file, copy)

    def close(self) -> None:
        self.feed(b"\n")
        os.close(self._file)


def _tag(prefix: str, rank: int, environment: Mapping[str, str]) -> bytes:
    return os.fsencode(
        Template(prefix).safe_substitute(
            hostname=socket.gethostname(),
            rank=environment.get("RANK", rank),
            local_rank=rank,
            role_name=environment.get("ROLE_NAME", ""),
        )
    )
