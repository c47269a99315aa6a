"""Hosts and ports as text. No name is looked up."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Whether `host` means this machine wherever it is read.

    A machine's own name does not: it often resolves to loopback there, yet is meant for others.
    """
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
