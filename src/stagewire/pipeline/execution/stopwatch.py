"""Times a stage's passes where they run. On a GPU, the host's clock shows only their queueing."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from stagewire.pipeline.scheduling.schedule import Action
from stagewire.pipeline.scheduling.timeline import Span, Timeline


class Stopwatch:
    """For one step. Nothing waits for the device until the timeline is asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.mark: Callable[[], Any] = self._event if device.type == "cuda" else perf_counter
        self._passes: list[tuple[Action, Any, Any, list[tuple[Any, Any]]]] = []
        self._waits: list[tuple[Any, Any]] = []

    def waited(self, since: Any) -> None:
        self._waits.append((since, self.mark()))

    def finished(self, action: Action, since: Any) -> None:
        self._passes.append((action, since, self.mark(), self._waits))
        self._waits = []

    def timeline(self) -> Timeline:
        at = self._host_time() if self._device.type == "cuda" else float
        return [
            Span(action, at(start), at(end), sum(at(to) - at(since) for since, to in waits))
            for action, start, end, waits in self._passes
        ]

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _host_time(self) -> Callable[[Any], float]:
        latest = self._event()
        latest.synchronize()
        now = perf_counter()
        return lambda event: now - event.elapsed_time(latest) / 1000
