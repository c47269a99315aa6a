"""Ordered streams of values between the ranks of a job, with no call dispatch."""

import math
import os
import weakref
from functools import partial
from typing import Any, Self

from stagewire._native import LOST, NOTICE, Handle, Link, Packet, Parcel
from stagewire.errors import ClosedError
from stagewire.transport.codec import pack, unpack
from stagewire.transport.gpu.maps import CPU, name_of, ordinal
from stagewire.transport.group import DEFAULT_JOIN_TIMEOUT, DEFAULT_PEER_TIMEOUT, Group
from stagewire.transport.joining import join
from stagewire.transport.plan import make_plan

_DEVICE_TAG = 2**64 - 2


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
        self._devices: dict[int, int] = {}  # by rank
        self._any_gpu = False
        if group:
            group.gpu_linger = math.inf  # a stream's values can be read until it is closed
            group.gpu_overlap = True
            group.serve(partial(_serve, group))
            weakref.finalize(self, group.close, "", True)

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

    def use_device(self, device: object) -> None:
        """Every rank calls this once, with its own device: "cpu", "cuda:1" or a `torch.device`.

        From then on, a GPU array that is sent arrives on the receiver's device. It is read in the
        order of the sender's current stream, and is valid on the receiver's.
        """
        devices = {self.rank: ordinal(device)}
        for link in self._links.values():
            link.put(_DEVICE_TAG, pack(devices[self.rank]), math.inf)
        for rank, link in self._links.items():
            devices[rank] = unpack(link.get(_DEVICE_TAG, math.inf))
        self._devices = devices
        self._any_gpu = set(devices.values()) != {CPU}

    def send(self, peer: int, value: object, tag: int = 0, timeout: float | None = None) -> None:
        """Send `value` by value. It is captured when this returns."""
        packet = pack(value)
        if packet.handles or self._any_gpu:
            self._ship(peer, packet, math.inf if timeout is None else timeout)
        self._link(peer).put(tag, packet, math.inf if timeout is None else timeout)

    def recv(self, peer: int, tag: int = 0, timeout: float | None = None) -> Any:
        """The next value. Those sent before the peer left or died are still delivered.

        `timeout` ends once the value has been sent, though the sender's stream may still be busy.
        Call `confirm` before relying on what was computed from a GPU array.
        """
        parcel = self._link(peer).get(tag, math.inf if timeout is None else timeout)
        return self._unload(peer, parcel) if self._any_gpu else unpack(parcel)

    def confirm(self) -> None:
        """Wait until the senders' streams have produced every GPU array that `recv` has returned.

        Raises if a sender was lost first, and so left one unfilled. This rank's own streams are not
        waited for.
        """
        if self._group and self._group.gpus:
            self._group.gpus.confirm()

    def _ship(self, peer: int, packet: Packet, timeout: float) -> None:
        self._link(peer)
        assert self._group
        if (gpus := self._group.gpus) and gpus.has_lost:
            gpus.check()
        if not (handles := packet.handles):
            return
        if any(isinstance(handle, Handle) for handle in handles):
            raise TypeError("an RRef travels only in RPC arguments and results")

        def target_of(source: int) -> int:
            if self._devices.get(self.rank, CPU) == CPU:
                raise ValueError(
                    f"cannot send an array on {name_of(source)}: rank {self.rank} has not named a "
                    "GPU with use_device"
                )
            return self._devices[peer]

        to = self._group.by_rank[peer]
        packet.set_note(self._group.start_gpus().send(packet, to, target_of, timeout))

    def _unload(self, peer: int, parcel: Parcel) -> Any:
        assert self._group
        arrays = {}
        if shipments := parcel.note:
            sender = self._group.by_rank[peer].member.id
            arrays = self._group.start_gpus().receive(sender, shipments, None)
        if (gpus := self._group.gpus) and gpus.has_lost:
            gpus.check()
        return unpack(parcel, [arrays[place] for place in range(len(arrays))])

    def gpu_channel(self, peer: int) -> tuple[str, str]:
        """The channel from this rank's GPU to `peer`'s device, and why no faster one was chosen."""
        self._link(peer)
        assert self._group
        if (ours := self._devices.get(self.rank, CPU)) == CPU:
            raise ValueError(f"rank {self.rank} has not named a GPU with use_device")
        lanes = self._group.start_gpus().lanes(self._group.by_rank[peer])
        outlet, reason = lanes.choose(ours, self._devices[peer])
        return outlet.key[2], reason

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
            self._group.close(reason, done=not reason)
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


def _serve(group: Group, task: Parcel) -> None:
    if group.closed or not (peer := group.by_link.get(task.link_key)):
        return
    if task.type == NOTICE:
        group.on_gpu_notice(peer, unpack(task))
    elif task.type == LOST and group.gpus:
        group.gpus.on_lost(peer)
