"""The agent's few words on a terminal that it shares with the workers.

Workers write to the terminal directly, so one that is killed may leave it in the middle of a
progress bar, with the cursor hidden or the echo off.
"""

import os
import sys
import termios
from contextlib import suppress

from stagewire.elastic.output.spool import Spool
from stagewire.text import printable

_SHOW_CURSOR = "\x1b[?25h"
# Seconds for which a report may delay the next workers, so that their output follows it.
_HEAD_START = 0.05


def say(headline: str, *details: str) -> None:
    """For commands that may wait for their reader. A running agent uses its `Terminal`."""
    if sys.stderr is not None:
        with suppress(OSError):
            os.write(2, _encode(_message(headline, *details)))


def _message(headline: str, *details: str) -> str:
    lines = [f"stagewire: {printable(headline)}", *(f"  {printable(d)}" for d in details)]
    return "\n".join(lines) + "\n"


def _encode(text: str) -> bytes:
    return text.encode(sys.stderr.encoding, "backslashreplace")


class Terminal:
    """Remembers the terminal's settings from before the workers started. Only `close` blocks."""

    def __init__(self) -> None:
        self._settings = None
        with suppress(termios.error):
            self._settings = termios.tcgetattr(1) if _in_foreground() else None
        self._spool = None
        if sys.stderr is not None:
            self._spool = Spool(os.dup(2), "messages", "the console", self.say)

    def write(self, text: str) -> None:
        if self._spool:
            self._spool.write(_encode(text))

    def say(self, *lines: str) -> None:
        self.write(_message(*lines))

    def interject(self, *lines: str) -> None:
        """Says `lines` while a worker, or the echo of Ctrl-C, may be in the middle of another."""
        self.write(("\n" if os.isatty(2) else "") + _message(*lines))

    def report(self, *lines: str) -> None:
        """Mends the terminal, now that no worker is left, and says `lines`."""
        if self._settings is not None and _in_foreground():
            with suppress(termios.error):
                termios.tcsetattr(1, termios.TCSANOW, self._settings)
        if os.isatty(2):
            self.write("\n" if os.environ.get("TERM") == "dumb" else _SHOW_CURSOR + "\n")
        self.say(*lines)
        if self._spool:
            self._spool.wait(_HEAD_START)

    def close(self) -> None:
        if self._spool:
            self._spool.close()


def _in_foreground() -> bool:
    # Otherwise the settings belong to the shell, or to a pager that reads our output.
    try:
        return os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False
