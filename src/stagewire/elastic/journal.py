"""What happened to a job, as a line of JSON for each event, for programs to follow."""

import json
import os
import time
from collections.abc import Mapping

from stagewire.elastic.job import LaunchError
from stagewire.elastic.terminal import say


class Journal:
    def __init__(self, path: str, to_console: bool, common: Mapping[str, object]) -> None:
        self._common = common
        self._outputs = {os.dup(2): "the console"} if to_console else {}
        if path:
            try:
                self._outputs[os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)] = path
            except OSError as error:
                raise LaunchError(f"cannot write events to {path!r}: {error.strerror}") from None

    def write(self, event: str, facts: Mapping[str, object]) -> None:
        if not self._outputs:
            return
        line = json.dumps({"time": time.time(), "event": event, **self._common, **facts}) + "\n"
        for descriptor in list(self._outputs):
            try:
                os.write(descriptor, line.encode())  # In one piece, so that agents can share it.
            except OSError as error:  # A full disk must not end the job.
                say(f"no more events go to {self._outputs.pop(descriptor)}: {error.strerror}")
                os.close(descriptor)

    def close(self) -> None:
        while self._outputs:
            os.close(self._outputs.popitem()[0])
