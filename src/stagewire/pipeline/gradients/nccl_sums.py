"""Sums tensors among replicas with NCCL, on a stream of their own, beside the backward pass.

torch's own NCCL groups end the process when a peer dies. This communicator is aborted instead.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from stagewire.errors import DeviceError
from stagewire.pipeline.gradients.roster import Roster
from stagewire.transport.channels import NCCL, allowed_channels
from stagewire.transport.gpu import communicator
from stagewire.transport.gpu.communicator import Communicator
from stagewire.transport.gpu.device import PROBE_PATIENCE, device_at
from stagewire.transport.gpu.waiting import soon

_log = logging.getLogger("stagewire")


class NcclSums:
    def __init__(self, roster: Roster, device: torch.device) -> None:
        self._roster, self._where, self._device = roster, device, device_at(device.index)
        self._nccl: Communicator | None = None
        # The event behind each sum, its tensor, which must not be freed yet, and what follows it.
        self._running: deque[tuple[int, Tensor, Callable[[], object]]] = deque()

    @classmethod
    def connect(cls, roster: Roster, device: torch.device) -> Self | None:
        """Joint. None on every replica if any cannot, as when two share a card."""
        self = cls(roster, device)
        try:
            id = self._agree(self._propose)[0]
            self._agree(partial(self._join, id))
            self._agree(self._try)
        except BaseException as error:
            self.close()
            if not isinstance(error, DeviceError):
                raise
            if roster.index == 0:
                _log.warning("replicas will sum their gradients through the host: %s", error)
            return None
        return self

    @property
    def running(self) -> bool:
        return bool(self._running)

    def start(self, tensor: Tensor, then: Callable[[], object]) -> None:
        """It follows the current stream. `then` is called by a later `start`, or by `finish`."""
        try:
            self._launch(tensor, then, math.inf)
            self._end_sums()
        except DeviceError as error:
            self._roster.blame(error)

    def finish(self) -> None:
        try:
            self._await(self._end_sums, math.inf)
        except DeviceError as error:
            self._roster.blame(error)

    def close(self) -> None:
        if nccl := self._nccl:
            self._nccl, nccl.failure = None, "the replicas have parted"
            nccl.abort()
            nccl.close([event for event, _, _ in self._running])
            self._running.clear()

    def _agree(self, step: Callable[[], bytes | None]) -> list[bytes]:
        try:
            outcome = "", step()
        except DeviceError as error:
            outcome = f"at replica {self._roster.index}, {error}", None
        failures, values = zip(*self._roster.gather(outcome), strict=True)
        if failure := next(filter(None, failures), None):
            raise DeviceError(failure)
        return list(values)

    def _propose(self) -> bytes | None:
        if NCCL not in allowed_channels():
            raise DeviceError(f"STAGEWIRE_CHANNELS excludes {NCCL}")
        communicator.load()
        return None if self._roster.index else communicator.new_id(self._device)

    def _join(self, id: bytes) -> None:
        self._nccl = Communicator(self._device, id, self._roster.index, self._roster.size)
        self._nccl.await_start(self._roster.check)

    def _try(self) -> None:
        ones = torch.ones(1024).to(self._where)
        self._launch(ones, lambda: None, PROBE_PATIENCE)
        self._await(self._end_sums, PROBE_PATIENCE)
        if not ones.cpu().eq(self._roster.size).all():
            raise DeviceError("a trial sum through NCCL was wrong")

    def _launch(self, tensor: Tensor, then: Callable[[], object], patience: float) -> None:
        nccl, device = self._nccl, self._device
        assert nccl
        device.make_wait(nccl.stream, torch.cuda.current_stream(self._where).cuda_stream)
        nccl.sum(tensor)
        self._await(lambda: not nccl.busy(), patience)
        self._running.append((device.mark(nccl.stream), tensor, then))

    def _end_sums(self) -> bool:
        """Returns whether none is left."""
        assert self._nccl
        while self._running:
            passed = self._device.has_passed(self._running[0][0])
            self._nccl.busy()  # which raises: a failure ends a kernel just as success does
            if not passed:
                return False
            event, _, then = self._running.popleft()
            self._device.forget(event)
            then()
        return True

    def _await(self, done: Callable[[], bool], patience: float) -> None:
        def checked() -> bool:
            if not (ready := done()):
                self._roster.check()
            return ready

        if not soon(checked, patience):
            raise DeviceError(f"a trial sum through NCCL did not end within {patience:g} s")
