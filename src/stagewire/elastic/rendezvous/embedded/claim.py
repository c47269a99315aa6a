"""Settles which of a machine's agents gets the service's port.

gRPC would settle it too, but logs a failure to bind, and does not say who has the port.
"""

import errno
import socket
from contextlib import ExitStack

from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.settings import Endpoint


class PortTakenError(RendezvousError):
    def __init__(self, port: int, *, by_service: bool) -> None:
        holder = "another rendezvous" if by_service else "another program"
        super().__init__(f"port {port} is in use by {holder}; choose another for the rendezvous")
        self.by_service = by_service


def claim_port(endpoint: Endpoint) -> socket.socket:
    """The claim lasts while the socket is open: an abstract name has only one owner."""
    with ExitStack() as stack:
        claim = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            claim.bind(f"\0stagewire-rendezvous-{endpoint}")
        except OSError:
            raise PortTakenError(endpoint.port, by_service=True) from None
        try:
            with socket.socket(
                socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
            ) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                trial.bind(endpoint)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise PortTakenError(endpoint.port, by_service=False) from None
            raise RendezvousError(f"cannot listen on {endpoint}: {error.strerror}") from None
        stack.pop_all()
    return claim
