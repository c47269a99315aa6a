"""A torch.distributed group of one stage's replicas, whose waits end when any of them fails.

The group is registered nowhere, and meets over the pipeline's own streams: it needs no store, no
port and no name, and the user's process groups never learn of it.

A collective cannot be interrupted, and has no deadline here, since a slow replica is no error. So
a thread of its own runs them, while the caller watches the streams, which know of failures.
"""

import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from stagewire.errors import CallTimeoutError, PeerError
from stagewire.pipeline.devices.devices import adopt_thread
from stagewire.pipeline.devices.stream import Stream, current_stream
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.group import Group, Tag
from stagewire.transport import Streams

_FOR_EVER = timedelta(days=3650)
_CHECK_EVERY = 0.05
# How long the streams get to say why a collective lost its peer.
_LONGEST_EXPLANATION = 5.0


class Peers:
    """What the thread's jobs can do. Every replica must make the same calls in the same order."""

    def __init__(self, streams: Streams, ranks: Sequence[int]) -> None:
        self._streams, self._ranks = streams, ranks
        self._others = [rank for rank in ranks if rank != streams.rank]
        self._backend: Any = None

    def connect(self, device: torch.device) -> None:
        rank, size = self._ranks.index(self._streams.rank), len(self._ranks)
        self._store = _Store(self.gather)  # The backend holds only the part that is not Python's.
        self._backend = _backend_for(device, self._store, rank, size, self._address())

    def disconnect(self) -> None:
        """Closing the sockets ends the collective that any peer has begun."""
        self._backend = self._store = None  # type: ignore[assignment]

    def gather(self, value: Any) -> list[Any]:
        streams = self._streams
        for rank in self._others:
            streams.send(rank, value, Tag.REPLICAS)
        return [
            value if rank == streams.rank else streams.recv(rank, Tag.REPLICAS)
            for rank in self._ranks
        ]

    def sum(self, tensor: Tensor) -> None:
        """In place. Every replica gets the same bits."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        try:
            # A name for the work would keep its sockets open for as long as an error's traceback.
            self._backend.allreduce([real]).wait()
        except RuntimeError as error:
            deadline = time.monotonic() + _LONGEST_EXPLANATION
            while time.monotonic() < deadline:
                self.check()
                time.sleep(0.005)
            raise PipelineError(f"replicas could not sum their gradients: {error}") from None

    def check(self) -> None:
        """Raise the `PeerError` of a replica that has left or failed. Any thread may call this."""
        for rank in self._others:
            with suppress(CallTimeoutError):
                self._streams.recv(rank, Tag.SILENT_REPLICAS, 0)  # Nothing is ever sent there.

    def _address(self) -> str:
        """Where the other replicas reach this one: on loopback, if the job has one host."""
        addresses = [ip_address(self._streams.address(rank)) for rank in self._others]
        plain = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
        return str(min(plain, key=lambda address: address.is_loopback))


Job = Callable[[Peers], object]


class Collectives:
    """Runs jobs in order on a thread. After the first failure, no more are run."""

    def __init__(self, group: Group, device: torch.device) -> None:
        """Joint among the replicas of this stage."""
        self._device = device
        self._runner = runner = _Runner(Peers(group.streams, group.copies_of(group.stage)), device)
        self.close = weakref.finalize(self, runner.stop)
        try:
            self.start(lambda peers: peers.connect(device))
            self.wait()
        except BaseException:
            self.close()
            raise

    def start(self, job: Job) -> None:
        """Its work on a GPU joins the caller's stream, which has made the gradients."""
        self._runner.jobs.put((job, current_stream(self._device)))

    def wait(self) -> None:
        """Return once every replica has finished its jobs, or raise."""
        runner = self._runner
        arrived, done = threading.Event(), threading.Event()

        def meet(peers: Peers) -> None:
            arrived.set()
            peers.gather(None)
            done.set()
            runner.news.put(None)

        self.start(meet)
        while not done.is_set():
            if runner.failure is not None:
                raise runner.failure
            try:
                runner.news.get(timeout=_CHECK_EVERY)
            except queue.Empty:
                try:
                    runner.peers.check()
                except PeerError:
                    # Only after that may a peer have finished, and left with good reason.
                    if not arrived.is_set():
                        raise


class _Runner:
    """The thread. It does not refer to its `Collectives`, whose end therefore ends it."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self.peers, self._device = peers, device
        self.jobs: queue.SimpleQueue[tuple[Job, Stream] | None] = queue.SimpleQueue()
        self.news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="stagewire-replicas", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self.jobs.put(None)
        # A thread that returns from torch after the interpreter has ended aborts the process.
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _run(self) -> None:
        try:
            adopt_thread(self._device)
            with torch.no_grad():
                while (task := self.jobs.get()) is not None:
                    with task[1].use():
                        task[0](self.peers)
                    del task
        except BaseException as error:
            self.failure = error
            self.news.put(None)
        finally:
            self.peers.disconnect()


class _Store(Store):
    """Enough of a store for backends in which every rank sets its keys before it reads any."""

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        super().__init__()
        self._gather = gather
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values.update(self._gather((key, value)))

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`set` has waited already."""


def _backend_for(device: torch.device, store: Store, rank: int, size: int, host: str) -> Any:
    """The one place that chooses a backend. Unlike NCCL, Gloo lets ranks share a card."""
    if device.type not in ("cpu", "cuda"):
        raise PipelineError(f"replicas cannot sum gradients on {device.type} devices")
    gloo: Any = ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
    options._timeout = _FOR_EVER
    options._threads = 1
    return gloo(store, rank, size, options)
