"""Copies values between devices beside the computation, where a plain `.to` would interrupt it.

```
source       compute   F0 F1 F2
             side         c0 c1 c2     each copy waits for the pass that made its tensors
destination  side         c0 c1 c2
             compute         F0 F1 F2  each pass waits for its own copy, and for no later one
```

The CPU has a stream that does nothing, so it takes the same steps. The backward pass needs no code:
autograd runs each node on the stream of its forward operation, and orders the streams itself.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.tensors.nested import take_apart_locally


class Stream:
    """A queue of work on a device. This one is the CPU's, whose work is done when it is issued."""

    def use(self) -> AbstractContextManager[Any]:
        """Issue this thread's work for the device here."""
        return nullcontext()

    def mark(self) -> Any:
        """The point that the work issued so far reaches."""

    def wait(self, mark: Any) -> None:
        """Hold later work back until a stream of the same device has reached `mark`."""

    def protect(self, tensor: Tensor) -> None:
        """Keep the memory of another stream's tensor from reuse while this one may be using it."""


class _CudaStream(Stream):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def use(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def mark(self) -> Any:
        return self._stream.record_event()

    def wait(self, mark: Any) -> None:
        self._stream.wait_event(mark)

    def protect(self, tensor: Tensor) -> None:
        if tensor.device == self._stream.device:
            tensor.record_stream(self._stream)


def current_stream(device: torch.device) -> Stream:
    return _CudaStream(torch.cuda.current_stream(device)) if device.type == "cuda" else Stream()


@cache  # The allocator pools memory by stream, so new streams at each step would strand it.
def side_stream(device: torch.device, route: tuple[torch.device, torch.device]) -> Stream:
    if device.type == "cuda":
        return _CudaStream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
    return Stream()


class Transfer:
    """A value on its way between devices. The source's thread makes it, and the other opens it."""

    __slots__ = ("_arrival", "_copies", "_value")

    def __init__(
        self, value: Any, source: torch.device, compute: Stream, destination: torch.device
    ) -> None:
        rebuild, tensors = take_apart_locally((value,))
        route = source, destination
        outgoing, incoming = side_stream(source, route), side_stream(destination, route)
        # The host reads and frees its memory without regard to streams, so its copies must block.
        between_gpus = source.type == destination.type == "cuda"
        target = torch.device("cpu") if destination.type == "cpu" else destination
        outgoing.wait(compute.mark())
        with outgoing.use(), incoming.use():
            moved = [t.to(target, non_blocking=between_gpus and t.is_cuda) for t in tensors]
        for tensor in tensors:
            outgoing.protect(tensor)
        self._arrival = incoming.mark()
        self._copies = moved
        unmoved = all(new is old for new, old in zip(moved, tensors, strict=True))
        self._value = value if unmoved else rebuild(moved)[0]

    def open(self, compute: Stream) -> Any:
        compute.wait(self._arrival)
        for tensor in self._copies:
            compute.protect(tensor)
        return self._value
