"""A set of workers, each with a link to every other."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stagewire._native import Endpoint, Link, Parcel
from stagewire.errors import ClosedError, PeerError
from stagewire.exits import ExitHook
from stagewire.locks import signal_safe
from stagewire.transport.channels import Choice, link_to_self
from stagewire.transport.workers import Workers

if TYPE_CHECKING:
    from stagewire.transport.gpu.shipping import Shipping

DEFAULT_PEER_TIMEOUT = 60.0
DEFAULT_JOIN_TIMEOUT = 1800.0
GPU_NOTICE = "gpu"  # the first field of a notice for `Group.on_gpu_notice`
_DEPARTED_KEPT = 8
# How long a worker that leaves waits for its streams to produce the GPU arrays that it has sent.
_FLUSH_WHEN_DONE, _FLUSH_AFTER_FAILURE = 30.0, 1.0


@dataclass(frozen=True)
class Member:
    name: str
    rank: int
    id: int  # differs between a worker and its restarted successor

    def __str__(self) -> str:
        return f"worker {self.name!r} (rank {self.rank})" if self.name else f"rank {self.rank}"


@dataclass(frozen=True, slots=True, eq=False)
class Peer:
    member: Member
    link: Link
    channel: str
    reason: str
    address: str
    inbox: Link  # where its stream values arrive: `link`, or the far end of a link to oneself

    @property
    def alive(self) -> bool:
        return self.link.failure() is None


class Group:
    """Owns an endpoint. `joining.join` gives it its peers, and `serve` its threads."""

    def __init__(self, name: str, rank: int, handlers: int, peer_timeout: float) -> None:
        self.me = Member(name, rank, secrets.randbits(62))
        self.endpoint = Endpoint(handlers, peer_timeout)
        # A failed peer stays in these two, to explain its absence, until it is replaced.
        self.by_rank: dict[int, Peer] = {}
        self.by_name: dict[str, Peer] = {}
        self.by_id: dict[int, Peer] = {}
        self.by_link: dict[int, Peer] = {}
        # Two workers link only once. After a loss, each has closed its accounts with the other.
        self.ever_linked: set[int] = set()
        self.adding = signal_safe(threading.Lock())  # held while a link exists that `by_link` lacks
        self._arrivals = threading.Condition()
        self.on_close: list[Callable[[], None]] = []
        self.closed = False
        self.gpu_channels: frozenset[str] = frozenset()  # those that may be chosen
        self.gpu_linger = 60.0  # how long a lost peer's unread GPU arrays are kept
        self.gpu_overlap = False  # whether slow copies leave the caller's stream free
        self.gpus: Shipping | None = None
        self._starting_gpus = signal_safe(threading.Lock())
        self._departed: list[Peer] = []  # those that are still listed, oldest first
        self._workers: Workers | None = None
        self._exit_hook = ExitHook(self._at_exit)

    def add(self, member: Member, choice: Choice, inbox: Link | None = None) -> Peer:
        link = choice.link
        peer = Peer(member, link, choice.channel, choice.reason, choice.address, inbox or link)
        for old in self.by_rank.get(member.rank), self.by_name.get(member.name):
            if old and member.name:
                self._unlist(old)
        self.ever_linked.add(member.id)
        self.by_link[choice.link.key] = self.by_id[member.id] = peer
        self.by_rank[member.rank] = self.by_name[member.name] = peer
        with self._arrivals:
            self._arrivals.notify_all()
        return peer

    def await_successor(self, rank: int, old: Peer | None, deadline: float) -> Peer | None:
        """The worker of that rank, once there is one other than `old`. None at the deadline."""
        with self._arrivals:
            while (peer := self.by_rank.get(rank)) in (None, old):
                if self.closed:
                    raise ClosedError("this worker has shut down")
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._arrivals.wait(min(left, threading.TIMEOUT_MAX))
            return peer

    def add_self(self) -> None:
        choice, far_end = link_to_self(self.endpoint, str(self.me))
        self.by_link[far_end.key] = self.add(self.me, choice, far_end)

    def look_again(self, table: dict[int, Peer], key: int) -> Peer | None:
        """For a peer that has been heard from, or heard of, while it was being added."""
        with self.adding:
            return table.get(key)

    def drop(self, peer: Peer, replaceable: bool) -> None:
        """Forget a failed peer. Its link's descriptors close once nothing else refers to it."""
        with self.adding:
            self.by_link.pop(peer.link.key, None)
            self.by_id.pop(peer.member.id, None)
            if replaceable and self.by_rank.get(peer.member.rank) is peer:
                self._departed.append(peer)
                if len(self._departed) > _DEPARTED_KEPT:
                    self._unlist(self._departed[0])

    def _unlist(self, peer: Peer) -> None:
        if self.by_rank.get(peer.member.rank) is peer:
            del self.by_rank[peer.member.rank], self.by_name[peer.member.name]
        self._departed = [each for each in self._departed if each is not peer]

    def peers(self) -> list[Peer]:
        """By rank, with this worker if it has a link to itself, and with those that have failed."""
        return [peer for _, peer in sorted(self.by_rank.copy().items())]

    def start_gpus(self) -> "Shipping":
        """This starts no CUDA: a worker on the CPU can be sent what was on a GPU."""
        if self.gpus is None:
            from stagewire.transport.gpu.shipping import Shipping

            with self._starting_gpus:
                self.gpus = self.gpus or Shipping(self)
        return self.gpus

    def on_gpu_notice(self, peer: Peer, notice: tuple[Any, ...]) -> None:
        with suppress(PeerError, ClosedError):
            self.start_gpus().lanes(peer).on_notice(*notice[1:])

    def serve(self, run: Callable[[Parcel], None]) -> None:
        self._workers = Workers(self.endpoint, run)

    def close(self, reason: str = "", done: bool = False) -> None:
        """Tell the peers why, fail whatever is pending, and end the threads.

        If its work is `done`, it waits longer for its last GPU arrays to leave.
        """
        if self.closed or self.endpoint.inherited:
            return
        try:
            if self.gpus:
                self.gpus.flush(_FLUSH_WHEN_DONE if done else _FLUSH_AFTER_FAILURE)
        finally:
            self._close(reason)

    def _close(self, reason: str) -> None:
        if self.closed:
            return
        with self._arrivals:
            self.closed = True
            self._arrivals.notify_all()
        try:
            self.endpoint.disconnect(reason.encode(errors="backslashreplace").decode())
            if self.gpus:
                self.gpus.close()
            while self.on_close:
                self.on_close.pop()()
        finally:
            self.endpoint.stop()
            for table in self.by_rank, self.by_name, self.by_id, self.by_link, self._departed:
                table.clear()
        if self._workers is None or self._workers.join(0.2):
            self._exit_hook.cancel()

    def _at_exit(self) -> None:
        self.close("its process ended", done=True)
        if self._workers is not None:
            self._workers.cancel()
            self._workers.join(2)
