"""The one error of checkpoints, and how the system's errors become it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stagewire.errors import StagewireError

MALFORMED = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError
"""What code that expects one shape of JSON raises when it meets another."""
_SHOWN = 4


class CheckpointError(StagewireError):
    """State cannot be saved, or saved state is damaged or does not fit. The message names it."""


@contextmanager
def trying_to(action: str, path: Path) -> Iterator[None]:
    """Name the file, which an error from a descriptor does not."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action} {path}: {error.strerror or error}") from error


def some(names: Iterable[str]) -> str:
    """The first few names, for a message. They may come from a file, so they are escaped."""
    listed = list(names)
    shown = ", ".join(repr(name)[1:-1] for name in listed[:_SHOWN])
    return shown if len(listed) <= _SHOWN else f"{shown} and {len(listed) - _SHOWN} more"
