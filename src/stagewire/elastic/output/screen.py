"""Merging several streams into whole, tagged lines, without breaking progress bars. No I/O.

A line is held until it ends. The exceptions are shown unfinished: a progress bar, which redraws
itself after a carriage return, and on a terminal anything else, since it may be a prompt. If
another stream cuts in, the unfinished line is shown again, whole, when it next changes.
"""

import re
from dataclasses import dataclass

#: A line is broken once this many bytes of it are held.
LONGEST_LINE = 1 << 20

_PIECES = re.compile(rb"([^\r\n]*)([\r\n]?)")
_ERASE = b"\r\x1b[K"


@dataclass(eq=False)
class Source:
    tag: bytes
    #: The unfinished line, from its last carriage return on.
    text: bytes = b""
    #: Whether that line has had a carriage return.
    is_bar: bool = False
    #: Whether one came last, so that more text replaces `text`.
    returned: bool = False


class Screen:
    def __init__(self, columns: int | None = None) -> None:
        """`columns` is None unless this is a terminal."""
        self._columns = columns
        # The source whose unfinished line the cursor is in, and what is shown of it.
        self._open: Source | None = None
        self._shown = b""

    def feed(self, source: Source, data: bytes) -> list[bytes]:
        """What to write for `data`, in pieces that must each be written whole."""
        pieces = []
        for text, end in _PIECES.findall(data):
            if text:
                if source.returned:
                    pieces.append(self._show(source))
                    source.text, source.returned = b"", False
                source.text += text
            if end == b"\r":
                source.is_bar = source.returned = True
            elif end or len(source.text) >= LONGEST_LINE:
                pieces.append(self._end_line(source))
        # A carriage return that comes last may be the first half of a line's end.
        if self._columns is not None or (source.is_bar and not source.returned):
            pieces.append(self._show(source))
        return pieces

    def finish(self, source: Source) -> list[bytes]:
        """Ends the line of a source that has closed, perhaps in the middle of one."""
        return [self._end_line(source)] if source.text else []

    def _end_line(self, source: Source) -> bytes:
        line = self._show(source) if source.text else self._make_room() + source.tag
        source.text, source.is_bar, source.returned = b"", False, False
        self._open = None
        return line + b"\n"

    def _show(self, source: Source) -> bytes:
        if not source.text:
            return b""
        line = source.tag + source.text
        if self._open is not source:
            output = self._make_room() + line
        elif line.startswith(self._shown):
            output = line[len(self._shown) :]
        else:
            output = b"\r" + line
        self._open, self._shown = source, line
        return output

    def _make_room(self) -> bytes:
        if self._open is None:
            return b""
        fits = len(self._shown.decode(errors="replace")) < (self._columns or 0)
        return _ERASE if fits else b"\n"
