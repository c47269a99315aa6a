"""`State`: what a script must not lose, and the calls that keep it."""

import os
from collections.abc import Collection
from typing import Any, Self

from stagewire.elastic.state.committing import Committer, Status
from stagewire.elastic.state.recovery import Options
from stagewire.elastic.state.tracking import track
from stagewire.elastic.state.values import Value
from stagewire.reimport import refuse_reimport


class State:
    """Tracks `items`, and restores them from the job's last commit if it has one. Joint.

    Each item is an attribute. It may be a module, a pipeline, an optimizer, a random generator,
    anything with `state_dict` and `load_state_dict`, or a plain value. The global random generators
    of Python, NumPy and torch are tracked too.

    Args:
        path: The directory for checkpoints, which every rank must see. By default the one in
            `STAGEWIRE_STATE`, or else `stagewire-state/<run id>`. It is also what a restart knows
            this `State` by, so only a process's first can do without.
        write_every: The seconds between checkpoints. With None, the disk is not used.
        per_rank: The items that differ by rank, and keep their first values when the number of
            ranks has changed. Without this, such an item is then refused.
    """

    __slots__ = ("__dict__", "_committer")
    _committer: Committer

    def __init__(
        self,
        *,
        path: str | os.PathLike[str] | None = None,
        write_every: float | None = 60.0,
        per_rank: Collection[str] = (),
        **items: Any,
    ) -> None:
        refuse_reimport("make a State")
        per_rank = [per_rank] if isinstance(per_rank, str) else list(per_rank)
        if write_every is not None and not write_every >= 0:
            raise ValueError(f"write_every must be a number of seconds or None, not {write_every}")
        if path is not None and not os.fspath(path).strip():
            raise ValueError("path must name a directory")
        for name in items:
            if not name.isidentifier() or hasattr(State, name):
                raise ValueError(f"an item cannot be called {name!r}: choose another name")
        for name in set(per_rank) - items.keys():
            raise ValueError(f"per_rank names {name!r}, which is not one of the items")
        vars(self).update(items)
        options = Options(path, write_every, per_rank)
        object.__setattr__(self, "_committer", Committer(track(vars(self)), options))

    def commit(self, *, every: int = 1, overhead: float | None = None) -> None:
        """Make the items' present values those that a restart resumes from. Joint.

        If the job has been asked to stop, this saves them everywhere and raises `SystemExit`.

        Args:
            every: Only each such call commits.
            overhead: Skip commits so that they take at most this share of the time, such as 0.01.
        """
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a whole number of at least 1, not {every!r}")
        if overhead is not None and not 0 < overhead <= 1:
            raise ValueError(f"overhead must be above 0 and at most 1, not {overhead!r}")
        self._committer.commit(every, overhead)

    @property
    def status(self) -> Status:
        return self._committer.status()

    def close(self, *, keep: bool = True) -> None:
        """Write the last commit to the disk, and let go of the directory and the memory. Joint.

        If the last call of `commit` was skipped, this commits first. With `keep=False`, the
        checkpoint is removed instead. If the job has been asked to stop, this keeps everything and
        raises `SystemExit`.
        """
        self._committer.end(keep=keep)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._committer.exit(error)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this State has no item {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Anything else would look saved, and not be."""
        if name not in vars(self):
            raise AttributeError(f"this State has no item {name!r}: pass it to State()")
        if value is not vars(self)[name] and not isinstance(self._committer.items.get(name), Value):
            raise AttributeError(f"{name} is tracked in place, and cannot be replaced")
        vars(self)[name] = value
