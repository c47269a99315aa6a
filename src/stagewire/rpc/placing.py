"""Applies the device maps: decides where each array of a call, or of its reply, arrives.

A request names the map for its own reply, so the callee needs no copy of the caller's maps.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from stagewire._native import Packet, Parcel
from stagewire.errors import PeerError, SettingError
from stagewire.rpc.futures import Future
from stagewire.transport.codec import pack, unpack
from stagewire.transport.gpu import maps
from stagewire.transport.gpu.maps import ANY_GPU, CPU, DeviceMap, name_of
from stagewire.transport.group import Group, Peer

if TYPE_CHECKING:
    from stagewire.transport.gpu.order import Order

_MAPS_TAG = 2  # `tag_for` gives only odd ones

# While this is set, requests ignore the maps. Their GPU arrays all go to this device of the callee,
# and the reply's come back to where the first was.
toward: ContextVar[int | None] = ContextVar("stagewire_toward", default=None)


class Manifest(NamedTuple):
    """What a message says about devices. It travels as a plain tuple."""

    sender: int
    shipments: tuple[Any, ...]
    cpu_to: int  # where its CPU tensors go
    reply_map: tuple[tuple[int, int], ...]

    def way_back(self) -> dict[int, int]:
        """For gradients: from where the arrays arrived, to where they were."""
        back = {ANY_GPU: CPU, self.cpu_to: CPU}
        return back | {target: source for _, source, target, *_ in reversed(self.shipments)}


class Placing:
    def __init__(self, group: Group, device_maps: Mapping[str, DeviceMap]) -> None:
        self._group, self._maps = group, device_maps
        self.active = False  # until it is, only a packet with handles needs a manifest
        self._gpus: tuple[int, ...] = ()  # those of this worker that arrays may travel on
        for device_map in device_maps.values():
            self.activate(device_map)

    def activate(self, devices: Iterable[int] = ()) -> None:
        self.active = True
        if new := set(devices).difference(self._gpus, (CPU, ANY_GPU)):
            from stagewire.transport.gpu.order import Order

            gpus = self._gpus = (*self._gpus, *new)
            Future._note_streams = staticmethod(lambda: Order(gpus))

    def current_streams(self) -> "Order | None":
        note = Future._note_streams
        return note() if note and self._gpus else None

    # At the start

    def check_own(self, devices: list[int]) -> None:
        if why := maps.objection(str(self._group.me), self._maps, {}, devices, _count_gpus):
            raise SettingError(why)

    def agree(self, devices: list[int], timeout: float) -> None:
        """In a fixed group, everyone checks the maps to it, and all raise if anyone objects."""
        group = self._group
        peers = group.peers()
        names = {peer.member.name for peer in peers}
        incoming = _exchange(peers, lambda peer: self._maps.get(peer.member.name, {}), timeout)
        why = maps.objection(str(group.me), self._maps, incoming, devices, _count_gpus)
        if unknown := self._maps.keys() - names:
            why = f"{group.me} has a device map to {min(unknown)!r}, but there is no such worker"
        if objections := list(filter(None, _exchange(peers, lambda _: why, timeout).values())):
            raise SettingError(why or objections[0])
        for device_map in filter(None, incoming.values()):
            self.activate(device_map.values())

    # Sending

    def request(self, packet: Packet, to: Peer) -> tuple[Any, ...] | None:
        configured = self._maps.get(to.member.name, {})
        reply_map = maps.inverse(configured)
        if (device := toward.get()) is None:
            shipments, cpu_to = self._ship(packet, to, configured, False), configured.get(CPU, CPU)
        else:
            shipments, cpu_to = self._ship(packet, to, {ANY_GPU: device}, False), CPU
            reply_map.pop(CPU, None)
            reply_map[ANY_GPU] = CPU
            if shipments:
                reply_map[device] = reply_map[ANY_GPU] = shipments[0][1]
        if not (shipments or reply_map):
            return None
        return self._group.me.id, shipments, cpu_to, tuple(reply_map.items())

    def reply(self, packet: Packet, to: Peer, device_map: DeviceMap) -> tuple[Any, ...] | None:
        shipments, cpu_to = self._ship(packet, to, device_map, True), device_map.get(CPU, CPU)
        return (self._group.me.id, shipments, cpu_to, ()) if shipments or cpu_to != CPU else None

    def _ship(
        self, packet: Packet, to: Peer, device_map: DeviceMap, replying: bool
    ) -> tuple[Any, ...]:
        def target_of(source: int) -> int:
            if (target := maps.destination(device_map, source)) is None:
                raise self._unmapped(source, to, replying)
            if source not in self._gpus:
                self.activate((source,))
            return target

        if not packet.gpu_arrays:
            return ()
        return self._group.start_gpus().send(packet, to, target_of)

    def _unmapped(self, source: int, to: Peer, replying: bool) -> SettingError:
        me, device = self._group.me, name_of(source)
        if replying:
            where = f"on {to.member}, call set_device_map({me.name!r}, {{ITS_DEVICE: {device!r}}})"
        else:
            where = f"call set_device_map({to.member.name!r}, {{{device!r}: ITS_DEVICE}})"
        return SettingError(
            f"{me} has an array on {device} for {to.member}, but no device map covers that: "
            f"{where} on the options of init_rpc, or move the array to the CPU"
        )

    # Receiving

    def receive(
        self, parcel: Parcel, manifest: Manifest, timeout: float, order: "Order | None" = None
    ) -> dict[int, Any]:
        """The GPU arrays by their place among the handles. `order` learns of all new ones."""
        self.activate([manifest.cpu_to, *(shipment[2] for shipment in manifest.shipments)])
        arrays, moved = {}, []
        if manifest.shipments:
            arrays = self._group.start_gpus().receive(manifest.sender, manifest.shipments, timeout)
        if manifest.cpu_to != CPU:
            from stagewire.transport.gpu.shipping import move_from_cpu

            moved = move_from_cpu(parcel, manifest.cpu_to)
        if order:
            order.arrays += *(a for a in arrays.values() if type(a).__module__ != "numpy"), *moved
        return arrays

    def discard(self, manifest: Manifest) -> None:
        if manifest.shipments:
            self._group.start_gpus().discard(manifest.sender, manifest.shipments)

    def channels(self, peer: Peer) -> list[dict[str, str]]:
        lanes = self._group.gpus.channels(peer) if self._group.gpus else {}
        return [
            {"from": name_of(ours), "to": name_of(theirs), "channel": name, "fallback_reason": why}
            for (ours, theirs), (name, why) in lanes.items()
        ]


def _count_gpus() -> int:
    from stagewire.cuda import count_devices

    return count_devices()


def _exchange(peers: list[Peer], value_for: Any, timeout: float) -> dict[str, Any]:
    """A peer that has been lost is left out. Whoever calls it next is told."""
    values = {}
    for peer in peers:
        with suppress(PeerError):
            peer.link.put(_MAPS_TAG, pack(value_for(peer)), math.inf)
    for peer in peers:
        with suppress(PeerError):
            values[str(peer.member)] = unpack(peer.inbox.get(_MAPS_TAG, timeout))
    return values
