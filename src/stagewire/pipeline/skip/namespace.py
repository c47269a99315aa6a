"""Lets one skip name be used several times in a model."""

import uuid
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Namespace:
    """A scope for skip names, different from all others. Its copies are equal to it."""

    id: int = field(default_factory=lambda: uuid.uuid4().int, init=False, repr=False)


Key = tuple[Namespace | None, str]
"""A skip name in its scope."""
