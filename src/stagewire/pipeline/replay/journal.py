"""What earlier chunks wrote down as they ran `forward`, for later ones to read in its place."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.reach import Path
from stagewire.pipeline.replay.values import Encoded


class Entry(NamedTuple):
    what: str | tuple[int, int]
    """Such as `add` or `layer blocks.3`. For a forward hook, which module's, and which of them."""
    outcome: Encoded | None
    """None where a layer begins. What it returned comes after the entries of its hooks."""
    adopted: Sequence[tuple[Path, int]] = ()


class Divergence(PipelineError):
    """`forward` has taken another way than it did on an earlier chunk."""


class Unread(deque[Entry]):
    """The entries that a chunk has yet to come to."""

    def take(self, what: str, chunk: int) -> Entry:
        if not self or self[0].what != what:
            earlier = self[0].what if self else "nothing"
            raise Divergence(
                f"the model's forward came to {what} on chunk {chunk}, where on an earlier "
                f"chunk it came to {earlier}. The code between layers runs on every stage, and "
                "must depend only on the batch and on what the layers return: not on the rank, the "
                "time, or state that it changes from call to call."
            )
        return self.popleft()
