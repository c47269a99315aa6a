"""Takes the GPU arrays of a packet to their lanes, and makes those of a parcel again."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stagewire._native import Packet, Parcel
from stagewire.errors import ClosedError, PeerDiedError
from stagewire.locks import signal_safe
from stagewire.transport.gpu.device import device_at
from stagewire.transport.gpu.lane import LOANS_LIMIT, SMALLEST_LOAN, Outlet
from stagewire.transport.gpu.lanes import Lanes
from stagewire.transport.gpu.libraries import Layouts, Library, named
from stagewire.transport.gpu.maps import CPU
from stagewire.transport.group import Group, Peer

# Arrays of one library on one device: the library's name, the sender's device, the receiver's, the
# channel and its ticket (None if there are no bytes), their places among the packet's handles,
# their layouts, and whether it is one large array.
Shipment = tuple[str, int, int, str | None, Any, list[int], Layouts, bool]

_LONGEST_TEARDOWN = 2.0


class _Unsent(list[tuple[Outlet, Any]]):
    """A packet's tickets. They are void if it is never sent."""

    def __init__(self) -> None:
        self.reads: list[tuple[Library, list[Any], Any]] = []  # each with the stream that reads

    def protect(self) -> None:
        """This takes a call for each array, so it is left until the peer has its message."""
        while self.reads:
            library, arrays, stream = self.reads[-1]
            library.keep_for(arrays, stream)
            self.reads.pop()

    def __del__(self) -> None:
        for outlet, ticket in self:
            outlet.tell("discard", ticket)
        self.protect()  # unless it has run to its end


def _divide(
    places: list[int], arrays: list[Any], largest: int
) -> list[tuple[list[int], list[Any]]]:
    """A large array goes alone, so that its buffer can be lent, unless the lane might overflow."""
    if largest < SMALLEST_LOAN:
        return [(places, arrays)]
    parts, small_places, small = [], [], []
    for place, array in zip(places, arrays, strict=True):
        if array.nbytes >= SMALLEST_LOAN:
            parts.append(([place], [array]))
        else:
            small_places.append(place)
            small.append(array)
    if sum(array.nbytes for _, [array] in parts) > LOANS_LIMIT:
        return [(places, arrays)]
    return parts + [(small_places, small)] * bool(small)


class Shipping:
    """A group's lanes."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._lanes: dict[int, Lanes] = {}  # by the peer's id
        self._lock = signal_safe(threading.Lock())
        self._closed = False
        self.has_lost = False  # a peer, so that `check` may raise

    def lanes(self, peer: Peer) -> Lanes:
        id, group = peer.member.id, self._group
        if lanes := self._lanes.get(id):
            return lanes
        with self._lock:
            if failure := peer.link.failure():
                raise failure
            if self._closed:
                raise ClosedError("this worker has shut down")
            if id not in self._lanes:
                self._lanes[id] = Lanes(group, peer, lambda: self._lanes.pop(id, None))
            return self._lanes[id]

    def channels(self, peer: Peer) -> dict[tuple[int, int], tuple[str, str]]:
        """By the two devices of each lane to `peer`: its channel, and why no faster one."""
        lanes = self._lanes.get(peer.member.id)
        chosen = lanes.chosen.copy() if lanes else {}
        return {devices: (outlet.key[2], why) for devices, (outlet, why) in chosen.items()}

    def send(
        self, packet: Packet, peer: Peer, target_of: Callable[[int], int], timeout: float = math.inf
    ) -> tuple[Shipment, ...]:
        """Capture the arrays, each in the order of its device's current stream."""
        groups, unsent, shipments = packet.gpu_arrays, _Unsent(), []
        targets = [target_of(group[1]) for group in groups]  # which may refuse
        packet.hold_until_sent(unsent)
        packet.when_sent = unsent.protect
        for (name, source, all_places, all_arrays, largest), target in zip(
            groups, targets, strict=True
        ):
            library = named(name)
            stream = library.current_stream(source)
            unsent.reads.append((library, all_arrays, stream))
            for places, arrays in _divide(all_places, all_arrays, largest):
                layouts, pieces, _copies = library.describe(arrays)
                channel = ticket = None
                if size := pieces.size:
                    outlet, ticket = self.lanes(peer).send(
                        source, target, pieces, library.handle_of(stream), timeout
                    )
                    unsent.append((outlet, ticket))
                    channel = outlet.key[2]
                    packet.bytes_beside += size
                alone = len(arrays) == 1 and size >= SMALLEST_LOAN
                shipments.append((name, source, target, channel, ticket, places, layouts, alone))
        return tuple(shipments)

    def receive(
        self, sender: int, shipments: Sequence[Shipment], timeout: float | None
    ) -> dict[int, Any]:
        """The arrays by place, valid on the current streams. `timeout` is as `Inlet.receive`'s."""
        arrived: dict[int, Any] = {}
        lanes, left = self._lanes.get(sender), deque(shipments)  # whose tickets are unused
        try:
            while left:
                name, source, target, channel, ticket, places, layouts, alone = left[0]
                library = named(name)
                if channel is None:
                    arrays = library.make(layouts, target)[0]
                    left.popleft()
                elif not (lanes and (inlet := lanes.inlets.get((source, target, channel)))):
                    raise PeerDiedError("GPU arrays were dropped, as their sender had long gone")
                elif alone and inlet.can_lend(ticket) and library.can_borrow():
                    stream = _stream_for(library, target)
                    left.popleft()
                    arrays = [library.over(inlet.lend(ticket, stream, timeout), layouts, target)]
                else:
                    arrays, pieces = library.make(layouts, target)
                    stream = _stream_for(library, target)
                    left.popleft()
                    lanes.receive(inlet, ticket, pieces, stream, timeout)
                arrived.update(zip(places, arrays, strict=True))
        finally:
            self.discard(sender, left)
        return arrived

    def discard(self, sender: int, shipments: Iterable[Shipment]) -> None:
        lanes = self._lanes.get(sender)
        for _, source, target, channel, ticket, *_ in shipments:
            if lanes and channel and (inlet := lanes.inlets.get((source, target, channel))):
                inlet.on_discard(ticket)

    def on_lost(self, peer: Peer) -> None:
        with self._lock:
            lanes = self._lanes.get(peer.member.id)
        if lanes:
            self.has_lost = True
            lanes.on_lost(self._group.gpu_linger)

    def check(self) -> None:
        """Raise if a stream was let go on with an array that its lost sender never filled."""
        for lanes in self._lanes.copy().values():
            if any(inlet.spoiled for inlet in lanes.inlets.copy().values()):
                failure = lanes.peer.link.failure()
                assert failure
                raise type(failure)(f"{failure}; arrays that were received from it are incomplete")

    def confirm(self) -> None:
        """Wait for the senders of all that has been received, and raise if one never filled it."""
        for lanes in self._lanes.copy().values():
            for inlet in lanes.inlets.copy().values():
                inlet.await_filled()
        self.check()

    def flush(self, patience: float) -> None:
        """Wait until nothing that has been sent still depends on this process."""
        deadline = time.monotonic() + patience
        with self._lock:
            self._closed = True
        for lanes in self._lanes.copy().values():
            lanes.flush(deadline)
        _join([lanes.stop_sending() for lanes in self._lanes.copy().values()])

    def close(self) -> None:
        _join([lanes.close() for lanes in self._lanes.copy().values()])


def _stream_for(library: Library, device: int) -> int:
    if device == CPU:
        return 0
    if device == 0:  # on any other, torch's operators switch to the context themselves
        device_at(0).adopt_thread()
    return library.handle_of(library.current_stream(device))


def move_from_cpu(parcel: Parcel, device: int) -> list[Any]:
    """Put the parcel's torch tensors on a GPU, before its value is loaded. Returns them."""
    arrays, moved = parcel.arrays, []
    for place, array in enumerate(arrays):
        if type(array).__module__ == "torch":
            arrays[place] = named("torch").moved(array, device)
            moved.append(arrays[place])
    return moved


def _join(threads: list[threading.Thread | None]) -> None:
    deadline = time.monotonic() + _LONGEST_TEARDOWN
    for thread in filter(None, threads):
        thread.join(max(deadline - time.monotonic(), 0))
