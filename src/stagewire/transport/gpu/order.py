"""Orders a value's readers after its makers, where a future or an RRef hands it over."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from stagewire.transport.gpu.device import device_at
from stagewire.transport.gpu.libraries import in_use, library_of


class Order:
    """The streams that were current when it was made. Nothing is recorded on them until needed."""

    __slots__ = ("_streams", "arrays")

    def __init__(self, devices: Iterable[int]) -> None:
        self._streams = [(lib, d, lib.current_stream(d)) for lib in in_use() for d in devices]
        self.arrays: list[Any] = []  # known to have been allocated on those streams

    def __bool__(self) -> bool:
        return bool(self._streams)

    def entered(self) -> ExitStack:
        """Makes them current on this thread."""
        with ExitStack() as stack:
            for library, device, stream in self._streams:
                if library.handle_of(library.current_stream(device)) != library.handle_of(stream):
                    stack.enter_context(library.using(stream, device))
            return stack.pop_all()

    def follow(self) -> None:
        """Make this thread's current streams wait for them."""
        for library, ordinal, stream in self._streams:
            current = library.current_stream(ordinal)
            if (ours := library.handle_of(current)) == (theirs := library.handle_of(stream)):
                continue
            device_at(ordinal).make_wait(ours, theirs)
            own = (array for array in self.arrays if library_of(array) is library)
            library.keep_for((a for a in own if library.device_of(a) == ordinal), current)
