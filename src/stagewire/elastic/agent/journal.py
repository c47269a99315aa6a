"""What happened to a job, as a line of JSON for each event, for programs to follow."""

import json
import os
import time
from collections.abc import Mapping

from stagewire.elastic.job import LaunchError
from stagewire.elastic.output.spool import Spool
from stagewire.elastic.output.terminal import Terminal


class Journal:
    """Only `close` blocks."""

    def __init__(
        self, path: str, to_console: bool, terminal: Terminal, common: Mapping[str, object]
    ) -> None:
        self._common = common
        self._console = terminal if to_console else None
        self._file = None
        if path:
            try:
                file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            except OSError as error:
                raise LaunchError(f"cannot write events to {path!r}: {error.strerror}") from None
            self._file = Spool(file, "events", path, terminal.say)

    def write(self, event: str, facts: Mapping[str, object]) -> None:
        if not (self._console or self._file):
            return
        line = json.dumps({"time": time.time(), "event": event, **self._common, **facts}) + "\n"
        if self._console:
            self._console.write(line)
        if self._file:
            self._file.write(line.encode())

    def close(self) -> None:
        if self._file:
            self._file.close()
