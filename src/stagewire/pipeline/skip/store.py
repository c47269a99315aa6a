"""Where a skip tensor waits between its `stash` and its `pop`.

Each thread has a store, which is all that a plain `nn.Sequential` needs. A `Pipe` interleaves
micro-batches, so it swaps in a store of its own for each pass through a partition.
"""

import threading

from torch import Tensor

from stagewire.pipeline.skip.namespace import Key

Store = dict[Key, Tensor | None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.store: Store = {}


thread = _Thread()
