"""Pointing workers at the network that joins their nodes, with no name looked up.

Left alone, gloo and torch's RPC announce whatever the host's name resolves to, often loopback.
"""

import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from stagewire.elastic.rendezvous import Formed

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")

_Address = IPv4Address | IPv6Address


def network_environment(group: Formed, inherited: Mapping[str, str]) -> dict[str, str]:
    addresses = [_literal(member.address) for member in group.members]
    own, master = addresses[group.node_rank], addresses[0]
    environment = {}
    if remote := next((other for other in addresses if other and not other.is_loopback), None):
        # Loopback is how this node reaches a back end on its own machine. That is no use to
        # others, and a host name is none to gloo.
        if not own or own.is_loopback:
            own = _source_towards(remote)
        if own and master and master.is_loopback:  # Rank 0 would listen there alone.
            environment["MASTER_ADDR"] = str(own)
    if own and (interface := _interface_of(own)):
        environment |= {name: interface for name in _INTERFACE_VARIABLES if not inherited.get(name)}
    return environment


def _literal(address: str) -> _Address | None:
    with suppress(ValueError):
        return ip_address(address.partition("%")[0])
    return None


def _source_towards(remote: _Address) -> _Address | None:
    family = socket.AF_INET if remote.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((str(remote), 9))  # This picks a route, and sends nothing.
        return _literal(route.getsockname()[0])
    return None


def _interface_of(address: _Address) -> str | None:
    if address.is_loopback:
        return "lo"
    for name, entries in psutil.net_if_addrs().items():
        if any(_literal(entry.address) == address for entry in entries):
            return str(name)
    return None
