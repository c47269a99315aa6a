"""The checkpoint format: named items as safetensors and JSON, replaced atomically.

docs/checkpoints.md specifies it, and every later release must read what this one writes. Importing
this package does not import torch; only its `torch_*` modules do.
"""

from stagewire.checkpoints.errors import CheckpointError
from stagewire.checkpoints.reading import Checkpoint
from stagewire.checkpoints.tensor_file import Array
from stagewire.checkpoints.writing import Draft, Entry, Part, write_part

__all__ = ["Array", "Checkpoint", "CheckpointError", "Draft", "Entry", "Part", "write_part"]
