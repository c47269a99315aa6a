"""Addresses, found by asking the kernel, so that no host name or interface has to be right."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

from stagewire.addresses import is_loopback
from stagewire.elastic.rendezvous.events import Member
from stagewire.elastic.rendezvous.settings import Endpoint


def probe(endpoint: Endpoint, timeout: float) -> tuple[str, str]:
    """This machine's address and the server's, on a connection that works. Raises `OSError`."""
    try:
        with socket.create_connection(endpoint, timeout) as trial:
            return trial.getsockname()[0], trial.getpeername()[0]
    except UnicodeError:
        raise OSError(f"{endpoint.host!r} is not a host name") from None


def toward(endpoint: Endpoint, flags: int = 0) -> Iterator[tuple[str, str]]:
    """The same pair for each of the endpoint's addresses that has a route. Sends nothing."""
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(*endpoint, type=socket.SOCK_DGRAM, flags=flags)
        for family, kind, _, _, address in found:
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.connect(address)
                yield trial.getsockname()[0], trial.getpeername()[0]


def own_address(endpoint: Endpoint) -> str | None:
    """The first of the endpoint's addresses that belongs to this machine."""
    for source, target in toward(endpoint):
        if source == target or ip_address(target).is_loopback:
            return target
    return None


def outward(addresses: Iterable[str]) -> str:
    """This machine's address toward the first of these that is not loopback, or else nothing."""
    remote = (Endpoint(address, 9) for address in addresses if not is_loopback(address))
    # Names are passed over, because the caller must not wait for a resolver.
    return next((own for far in remote for own, _ in toward(far, socket.AI_NUMERICHOST)), "")


def reachable(members: tuple[Member, ...], server: str) -> tuple[Member, ...]:
    """Replaces loopback addresses in a group that spans machines.

    A member has one if it is on the back end's own machine. Others know that machine as `server`,
    and the machine itself knows its address toward the others.
    """
    local = {address for address in {m.address for m in members} if is_loopback(address)}
    if local and (not server or is_loopback(server)):
        server = outward(member.address for member in members)
    if not (local and server):
        return members
    return tuple(replace(m, address=server) if m.address in local else m for m in members)
