"""The agent's few words on a terminal that it shares with the workers.

Workers write to the terminal directly, so one that is killed may leave it in the middle of a
progress bar, with the cursor hidden or the echo off.
"""

import os
import sys
import termios
from contextlib import suppress

from stagewire.text import printable

_SHOW_CURSOR = "\x1b[?25h"


def say(headline: str, *details: str) -> None:
    lines = [f"stagewire: {printable(headline)}", *(f"  {printable(d)}" for d in details)]
    _write("\n".join(lines) + "\n")


def _write(text: str) -> None:
    if sys.stderr is None:
        return
    # Unbuffered and unchecked: a terminal that has hung up must not get in the way of a stop.
    with suppress(OSError):
        os.write(2, text.encode(sys.stderr.encoding, "backslashreplace"))


class Terminal:
    """Remembers the terminal's settings from before the workers started."""

    def __init__(self) -> None:
        self._settings = None
        with suppress(termios.error):
            self._settings = termios.tcgetattr(1) if _in_foreground() else None

    def interject(self, *lines: str) -> None:
        """Says `lines` while a worker, or the echo of Ctrl-C, may be in the middle of another."""
        if os.isatty(2):
            _write("\n")
        say(*lines)

    def restore(self) -> None:
        if self._settings is not None and _in_foreground():
            with suppress(termios.error):
                termios.tcsetattr(1, termios.TCSANOW, self._settings)
        if os.isatty(2):
            _write("\n" if os.environ.get("TERM") == "dumb" else _SHOW_CURSOR + "\n")


def _in_foreground() -> bool:
    # Otherwise the settings belong to the shell, or to a pager that reads our output.
    try:
        return os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False
