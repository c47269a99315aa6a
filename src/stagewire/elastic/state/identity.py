"""Which `State` of an earlier process a new one continues: the one with the same resolved path.

Their order would not do, since a restarted script may skip those that it has finished.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from stagewire.checkpoints import CheckpointError
from stagewire.elastic.state.directory import named_path
from stagewire.elastic.state.holder import Holding

#: The keys of the `State`s that this process has made, and whether each is open.
_made: dict[str, bool] = {}
os.register_at_fork(after_in_child=_made.clear)


@contextmanager
def holding_for(path: str | os.PathLike[str] | None) -> Iterator[Holding]:
    """What the agent has for that `State`, which no other in this process can have meanwhile."""
    key = _key(named_path(path))
    if path is not None and _made.get(key):
        raise CheckpointError(
            f"{key} is in use by another job or State, process {os.getpid()}, which is this one: "
            "choose another path, or close that State"
        )
    with closing(Holding.connect(key)) as holding:
        if path is None and (_made or holding.memo.get("is_ambiguous")):
            # After the restart that this error causes, the same State could be the first.
            holding.remember(is_ambiguous=True)
            raise CheckpointError(
                "only the first State of a process can do without path=, and this script makes "
                "several: give each its own, so that a restart can tell them apart"
            )
        yield holding


@contextmanager
def in_use(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Counts a `State` that has been made. One that was refused does not count."""
    key = _key(named_path(path))
    _made[key] = True
    try:
        yield
    finally:
        _made[key] = False


def _key(path: Path | None) -> str:
    return os.path.realpath(path) if path else ""
