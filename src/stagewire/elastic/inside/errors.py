"""Telling the keeper of the exception that ends a script, at once and with no decorator.

The process may live long after it, in exit handlers or threads, while its peers fail and exit.
"""

import atexit
import os
import sys

#: Ends each of a report's two parts: the error, then the traceback.
END = b"\0"
#: Characters kept of each part.
LONGEST = 12_000


def shorten(text: str) -> str:
    half = LONGEST // 2
    return text if len(text) <= LONGEST else f"{text[:half]}\n[...]\n{text[-half:]}"


class ErrorReporter:
    """Made before any library is imported, so that those which wrap `sys.excepthook` wrap this."""

    def __init__(self) -> None:
        self._path, self._pid = "", 0
        self._print = sys.excepthook
        sys.excepthook = self._on_uncaught
        atexit.register(self._report)  # For scripts that replace the hook outright.

    def report_to(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()

    def _on_uncaught(self, *info: object) -> None:
        self._report()
        self._print(*info)  # type: ignore[arg-type]

    def _report(self) -> None:
        # Python sets this before it calls the hook. A script that calls the hook itself does not.
        error = getattr(sys, "last_value", None)
        if error is None or not self._path or os.getpid() != self._pid:
            return
        if type(error) is KeyboardInterrupt:
            return  # Python ends by SIGINT after this one, unless an import runs `eval` meanwhile.
        if error.__traceback__ and error.__traceback__.tb_frame.f_back:
            return  # It stopped short of the top: a debugger or a test runner caught it.
        path, self._path = self._path, ""
        try:
            import traceback

            parts = traceback.format_exception_only(error), traceback.format_exception(error)
            report = b"".join(_encode("".join(lines)) for lines in parts)
            # Unlike opening it to write, this cannot wait for a keeper that has gone.
            with open(path, "r+b", buffering=0) as fifo:
                fifo.write(report)
        except Exception:  # Whatever state the script is in, Python must still print its error.
            pass


def _encode(text: str) -> bytes:
    return shorten(text).encode(errors="backslashreplace").replace(END, rb"\x00") + END
