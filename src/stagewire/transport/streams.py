"""Ordered streams of values between the ranks of a job, with no call dispatch."""

import math
import os
import weakref
from typing import Any, Self

from stagewire._native import Link
from stagewire.errors import ClosedError
from stagewire.transport.codec import pack, unpack
from stagewire.transport.group import DEFAULT_JOIN_TIMEOUT, DEFAULT_PEER_TIMEOUT, Group
from stagewire.transport.joining import join
from stagewire.transport.plan import make_plan


class Streams:
    """A stream for each peer and tag.

    A value waits at its receiver until it is asked for, so a send never waits for the matching
    `recv`. The protocol on top bounds how far a sender runs ahead.
    """

    def __init__(self, group: Group | None, world_size: int) -> None:
        self.rank = group.me.rank if group else 0
        self.world_size = world_size
        self._group = group
        self._links = {peer.member.rank: peer.link for peer in group.peers()} if group else {}
        if group:
            group.serve(lambda task: None)
            weakref.finalize(self, group.close)

    @classmethod
    def join(
        cls,
        purpose: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        init_method: str | None = None,
        timeout: float = DEFAULT_JOIN_TIMEOUT,
        peer_timeout: float = DEFAULT_PEER_TIMEOUT,
    ) -> Self:
        """Meet the job's other ranks. Outside a job, this is a group of one."""
        launched = os.environ.get("WORLD_SIZE", "").strip() not in ("", "1")
        if world_size == 1 or (world_size is None and init_method is None and not launched):
            return cls(None, 1)
        plan = make_plan(purpose, init_method or "env://", rank, world_size)
        if plan.world_size is None:
            raise ValueError("the number of ranks is not known: pass world_size=")
        group = Group("", plan.rank, 1, peer_timeout)
        join(group, plan, timeout)
        return cls(group, plan.world_size)

    def send(self, peer: int, value: object, tag: int = 0, timeout: float | None = None) -> None:
        """Send `value` by value. It is captured when this returns."""
        packet = pack(value)
        if packet.handles:
            raise TypeError("an RRef travels only in RPC arguments and results")
        self._link(peer).put(tag, packet, math.inf if timeout is None else timeout)

    def recv(self, peer: int, tag: int = 0, timeout: float | None = None) -> Any:
        """The next value. Those sent before the peer left or died are still delivered."""
        return unpack(self._link(peer).get(tag, math.inf if timeout is None else timeout))

    def channel(self, peer: int) -> tuple[str, str]:
        """The channel to `peer`, and why no faster one was chosen."""
        self._link(peer)
        assert self._group
        return self._group.by_rank[peer].channel, self._group.by_rank[peer].reason

    def address(self, peer: int) -> str:
        """The IP address at which `peer` has reached this rank."""
        self._link(peer)
        assert self._group
        return self._group.by_rank[peer].address

    def close(self, reason: str = "") -> None:
        """Leave. The peers' sends and receives raise `PeerClosedError`, with `reason`."""
        if self._group:
            self._group.close(reason)
        self._links = {}

    def _link(self, peer: int) -> Link:
        try:
            return self._links[peer]
        except KeyError:
            if self._group and self._group.closed:
                raise ClosedError("these streams are closed") from None
            raise ValueError(
                f"rank {self.rank} of {self.world_size} has no stream to rank {peer!r}"
            ) from None
