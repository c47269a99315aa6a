"""Telling the keeper of the exception that ends a script, at once and with no decorator.

The process may live long after it, in exit handlers or threads, while its peers fail and exit.
"""

import _thread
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


class _Exit:
    """Rides on the `SystemExit` of a call to `sys.exit`, to see whether anything catches it."""

    def __init__(self, reporter: "ErrorReporter", code: object) -> None:
        self._reporter = reporter
        self._is_clean = code is None or (isinstance(code, int) and code == 0)
        # Hydra, click and absl print the error that they have caught, and then call `sys.exit(1)`.
        error = sys.exception()
        while isinstance(error, SystemExit):
            error = error.__context__
        is_failure = isinstance(error, Exception) and not self._is_clean
        self._report = _format(error) if error is not None and is_failure else b""
        reporter.latest_exit = id(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()

    def __del__(self, frame: object = sys._getframe) -> None:
        # With no code left on the stack, it is the interpreter that drops the exception.
        if not frame().f_back and self._reporter.latest_exit == id(self):  # type: ignore[operator]
            self._reporter.exited_cleanly = self._is_clean
            self._reporter.send(self._report)


class ErrorReporter:
    """Made before any library is imported, so that those which wrap the same things wrap this."""

    def __init__(self) -> None:
        self._path, self._pid = "", 0
        #: Whether `sys.exit` has ended the script with code 0.
        self.exited_cleanly = False
        #: The id of the `_Exit` that may yet end it.
        self.latest_exit = 0
        self._print = sys.excepthook
        sys.excepthook = self._on_uncaught
        atexit.register(self._at_exit)
        self._watch_exit()

    def report_to(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()

    def send(self, report: bytes) -> None:
        if report and self._path and os.getpid() == self._pid:
            path, self._path = self._path, ""
            try:
                # Unlike opening it to write, this cannot wait for a keeper that has gone.
                with open(path, "r+b", buffering=0) as fifo:
                    fifo.write(report)
            except OSError:
                pass

    def _watch_exit(self) -> None:
        original, main_thread = sys.exit, _thread.get_ident()

        def exit(status: object = None, /) -> None:
            try:
                original(status)  # type: ignore[arg-type]
            except SystemExit as leaving:
                if _thread.get_ident() == main_thread:
                    vars(leaving)["_stagewire"] = _Exit(self, leaving.code)
                raise

        # So that it is pickled by name, as the original is.
        exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", original.__doc__
        sys.exit = exit  # type: ignore[assignment]

    def _at_exit(self) -> None:
        self.latest_exit = 0  # One that the script caught and kept is dropped after this.
        self._report()  # For scripts that replace the hook outright.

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
        self.send(_format(error))


def _format(error: BaseException) -> bytes:
    try:
        import traceback

        parts = traceback.format_exception_only(error), traceback.format_exception(error)
        return b"".join(_encode("".join(lines)) for lines in parts)
    except Exception:  # Whatever state the script is in, Python must still print its error.
        return b""


def _encode(text: str) -> bytes:
    return shorten(text).encode(errors="backslashreplace").replace(END, rb"\x00") + END
