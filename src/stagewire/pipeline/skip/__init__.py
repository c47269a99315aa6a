"""Skip connections between the layers of an `nn.Sequential`, past the layers in between."""

from stagewire.pipeline.skip.namespace import Namespace
from stagewire.pipeline.skip.skippable import pop, skippable, stash, verify_skippables

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]
