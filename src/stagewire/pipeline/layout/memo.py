"""Keeps a survey for as long as the job runs, so that a restart cuts the model as before.

Times differ from run to run, and with them the split. They are kept in the directory that the
launcher has for the job. Without a launcher there is no restart, and nothing is kept.
"""

import hashlib
import json
import os
from dataclasses import astuple
from pathlib import Path

from stagewire.pipeline.costs import Cost
from stagewire.pipeline.layout.survey import Sighting


class Memo:
    def __init__(self, subject: object) -> None:
        """The `repr` of `subject` says what was measured."""
        directory = os.environ.get("STAGEWIRE_JOB_DIRECTORY")
        digest = hashlib.sha256(repr(subject).encode()).hexdigest()
        self._path = Path(directory, f"survey-{digest}.json") if directory else None

    def read(self) -> list[Sighting] | None:
        if self._path is None or not self._path.exists():
            return None
        rows = json.loads(self._path.read_bytes())
        return [Sighting(name, cost and Cost(*cost), tangled) for name, cost, tangled in rows]

    def write(self, sightings: list[Sighting]) -> None:
        if self._path is not None:
            rows = [(name, cost and astuple(cost), tangled) for name, cost, tangled in sightings]
            draft = self._path.with_suffix(".draft")  # A kill must not leave half a file.
            draft.write_text(json.dumps(rows))
            draft.replace(self._path)
