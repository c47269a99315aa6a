"""Addresses, found by asking the kernel, so that no host name or interface has to be right."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address

from stagewire.elastic.rendezvous.settings import Endpoint


def probe(endpoint: Endpoint, timeout: float) -> tuple[str, str]:
    """This machine's address and the server's, on a connection that works. Raises `OSError`."""
    try:
        with socket.create_connection(endpoint, timeout) as trial:
            return trial.getsockname()[0], trial.getpeername()[0]
    except UnicodeError:
        raise OSError(f"{endpoint.host!r} is not a host name") from None


def toward(endpoint: Endpoint) -> Iterator[tuple[str, str]]:
    """The same pair for each of the endpoint's addresses that has a route. Sends nothing."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(*endpoint, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.connect(address)
                yield trial.getsockname()[0], trial.getpeername()[0]


def own_address(endpoint: Endpoint) -> str | None:
    """The first of the endpoint's addresses that belongs to this machine."""
    for source, target in toward(endpoint):
        if source == target or ip_address(target).is_loopback:
            return target
    return None


def names_loopback(host: str) -> bool:
    """Not a machine's own name, which often resolves to loopback there, yet is meant for others."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
