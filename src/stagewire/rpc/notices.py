"""One-way messages between runtimes. Each worker's arrive, and are handled, in order."""

from sys import is_finalizing

from stagewire.errors import StagewireError
from stagewire.transport.codec import pack
from stagewire.transport.group import Peer

GRANT, RELEASE, ABANDON, AUDIT, REPORT, END_TRACE = range(6)


def notify(peer: Peer | None, *notice: object) -> None:
    """Never waits and takes no lock, so `__del__` may call it. A peer that has gone needs none."""
    try:
        if peer and not is_finalizing():
            peer.link.notify(pack(notice))
    except StagewireError:
        pass
