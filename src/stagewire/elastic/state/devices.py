"""Copies from GPUs into a slot while the next step runs.

    the script's stream   ──┬────── waits ─── forward, backward ─── optimizer.step ──
    the side stream         └── the others ─┴── what optimizers own ──┘ waits here

The slot is pinned, so the GPU writes straight into it. Buffers and modules that no optimizer trains
may change in the next forward pass, so the script's stream waits for those. Parameters and their
optimizer's state change only in `step`, which waits for the rest, and then the slot is sealed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stagewire.checkpoints import CheckpointError
from stagewire.elastic.state.slots import Slot

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


class DeviceCopier:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._hooks: list[Any] = []
        self._streams: dict[torch.device, Any] = {}
        #: By slot, the mapping that is pinned.
        self._pinned: dict[str, Tensor] = {}
        self._events: list[Any] = []
        self._then: Callable[[], None] | None = None
        #: The tensors that ought not to change before the next `step`, with their versions.
        self._quiet: list[tuple[Tensor, int]] = []
        #: The addresses of those that did all the same, as an embedding with `max_norm` does.
        self._restless: set[int] = set()
        #: Whether a whole step has been watched for those. Until then, the script waits for all.
        self._watched = self._overlapping = False

    def start(self, slot: Slot, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a view of the slot, and the tensor to copy into it."""
        self._pin(slot)
        if not self._hooks:
            self._hooks = [o.register_step_pre_hook(self._before_step) for o in self._optimizers]
        quiet = self._owned_by_optimizers() - self._restless
        self._quiet = [(t, t._version) for _, t in pairs if t.data_ptr() in quiet]
        self._overlapping = self._watched
        for device in {tensor.device for _, tensor in pairs}:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            side, main = self._streams[device], torch.cuda.current_stream(device)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                for later in False, True:
                    for view, tensor in pairs:
                        may_wait = self._overlapping and tensor.data_ptr() in quiet
                        if tensor.device == device and may_wait == later:
                            view.copy_(tensor, non_blocking=True)
                    if not later:
                        main.wait_stream(side)
            self._events.append(side.record_event())

    def when_done(self, then: Callable[[], None]) -> None:
        """At once if nothing is under way, and otherwise in `finish`."""
        if self._events:
            self._then = then
        else:
            then()

    def finish(self) -> None:
        then, self._then = self._then, None
        if then is None:
            return
        while self._events:
            self._events.pop().synchronize()
        changed = {t.data_ptr() for t, version in self._quiet if t._version != version}
        self._restless |= changed
        self._quiet = []
        if changed and self._overlapping:
            raise CheckpointError(
                "a parameter or its optimizer's state was changed on the GPU while the last commit "
                "was copying it: make such changes after optimizer.step() and before commit()"
            )
        then()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for name in list(self._pinned):
            self._unpin(name)

    def _before_step(self, *_: object) -> None:
        self._watched |= self._then is not None
        self.finish()

    def _owned_by_optimizers(self) -> set[int]:
        return {
            value.data_ptr()
            for optimizer in self._optimizers
            for parameter, state in optimizer.state.items()
            for value in (parameter, *state.values())
            if isinstance(value, Tensor) and value.layout is torch.strided
        }

    def _pin(self, slot: Slot) -> None:
        if slot.name in self._pinned:
            if self._pinned[slot.name].nbytes == slot.size:
                return
            self._unpin(slot.name)  # It has grown, and has a new mapping.
        memory = torch.frombuffer(slot.memory, dtype=torch.uint8)
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), slot.size, _PORTABLE))
        self._pinned[slot.name] = memory

    def _unpin(self, name: str) -> None:
        memory = self._pinned.pop(name)
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())  # type: ignore[no-untyped-call]
