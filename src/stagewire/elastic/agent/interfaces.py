"""Pointing workers at the network that joins their nodes, with no name looked up.

Left alone, gloo and torch's RPC announce whatever the host's name resolves to, often loopback.
"""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from stagewire.elastic.rendezvous import Formed, routes

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")

_Address = IPv4Address | IPv6Address


def network_environment(group: Formed, inherited: Mapping[str, str]) -> dict[str, str]:
    addresses = [member.address for member in group.members]
    # A host name is of no use to gloo.
    own = _literal(addresses[group.node_rank]) or _literal(routes.outward(addresses))
    if own and (interface := _interface_of(own)):
        return {name: interface for name in _INTERFACE_VARIABLES if not inherited.get(name)}
    return {}


def _literal(address: str) -> _Address | None:
    with suppress(ValueError):
        return ip_address(address.partition("%")[0])
    return None


def _interface_of(address: _Address) -> str | None:
    if address.is_loopback:
        return "lo"
    for name, entries in psutil.net_if_addrs().items():
        if any(_literal(entry.address) == address for entry in entries):
            return str(name)
    return None
