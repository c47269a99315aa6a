"""The process's global random generators, as one item."""

import ctypes
import random
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewire.checkpoints import Array, Entry
from stagewire.checkpoints.torch_values import ItemReader, bytes_of, entry_of
from stagewire.elastic.state.items import Changes, Item

NAME = "random generators"

_WORDS = struct.Struct("<625I")


class Generators(Item):
    kind = "random"

    def __init__(self) -> None:
        #: A seed for each generator whose saved state is not this rank's to continue.
        self.seeds: dict[str, int] = {}
        self._numpy: tuple[bytes, Entry] | None = None

    def changing(self) -> Changes:
        _, words, gauss = random.getstate()
        entries = {
            "python": _entry("python", memoryview(_WORDS.pack(*words)), gauss),
            "numpy": self._numpy_entry(),
            "torch": _entry("torch", torch.default_generator.get_state().numpy().data),
        }
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            entries["cuda"] = _entry("cuda", torch.cuda.get_rng_state().numpy().data)
        return entries

    def fingerprints(self) -> dict[str, int]:
        """Equal on ranks that the script has seeded alike."""
        return {
            name: zlib.crc32(b"".join(array.data() for array in entry.arrays.values()))
            for name, entry in self.changing().items()
        }

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        states = {name: saved.read_verified(name) for name in saved.entries}

        def load() -> None:
            for name, state in states.items():
                if name != "cuda" or torch.cuda.is_available():
                    set_state, seed = _SETTERS[name]
                    seed(self.seeds[name]) if name in self.seeds else set_state(state)

        return load

    def _numpy_entry(self) -> Entry:
        """Asking NumPy takes as long as all the rest of a small commit, and few steps use it."""
        bits = np.random.get_bit_generator()
        if type(bits) is not np.random.MT19937:
            return entry_of(np.random.get_state(legacy=False), "numpy")
        raw = ctypes.string_at(bits.ctypes.state_address, _WORDS.size)  # The key and the position.
        if self._numpy and self._numpy[0] == raw:
            return self._numpy[1]
        state: Any = np.random.get_state()
        entry = _entry("numpy", state[1].data.cast("B"), *state[2:])
        # A Gaussian that is in store can be used up with no other sign.
        self._numpy = None if state[3] else (raw, entry)
        return entry


def _entry(name: str, data: memoryview, *rest: Any) -> Entry:
    """What `entry_of([tensor, *rest])` would give, in a fraction of the time."""
    return Entry([{"tensor": name}, *rest], {name: Array("U8", (len(data),), lambda: data)})


def _set_numpy(state: Any) -> None:
    if isinstance(state, list):
        state = "MT19937", state[0].numpy().view(np.uint32), *state[1:]
    np.random.set_state(state)


def _set_python(state: tuple[Tensor, float | None]) -> None:
    random.setstate((3, _WORDS.unpack(bytes_of(state[0])), state[1]))


_SETTERS: dict[str, tuple[Callable[[Any], object], Callable[[int], object]]] = {
    "python": (_set_python, random.seed),
    "numpy": (_set_numpy, np.random.seed),
    "torch": (lambda state: torch.set_rng_state(state[0]), torch.default_generator.manual_seed),
    "cuda": (lambda state: torch.cuda.set_rng_state(state[0]), torch.cuda.manual_seed),
}
