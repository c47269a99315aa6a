"""Who is in the group, by the names that users call them."""

import functools
import operator
from dataclasses import dataclass

from stagewire.errors import ClosedError, UnknownWorkerError
from stagewire.transport.group import Group, Member, Peer


@dataclass(frozen=True, slots=True, repr=False)
class WorkerInfo:
    name: str
    id: int  # the rank

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


Destination = str | int | WorkerInfo
# A frozen dataclass is slow to make, and safe to share.
_shared_info = functools.lru_cache(4096)(WorkerInfo)


def info_of(member: Member) -> WorkerInfo:
    return _shared_info(member.name, member.rank)


def find_peer(group: Group, to: Destination) -> Peer:
    if isinstance(to, WorkerInfo):
        to = to.name
    if type(to) is str and (peer := group.by_name.get(to)) and not group.adding.locked():
        return peer
    if not isinstance(to, str):
        try:
            to = operator.index(to)
        except TypeError:
            raise ValueError(f"a worker is a name, a rank or a WorkerInfo, not {to!r}") from None
    peer = _listed(group, to)
    if peer is None or (group.adding.locked() and not peer.alive):
        # A newcomer's init_rpc can return just before this side has listed it.
        with group.adding:
            peer = _listed(group, to)
    if peer:
        return peer
    if group.closed:
        raise ClosedError("this worker has shut down")
    names = [peer.member.name for peer in group.peers()]
    listed = ", ".join(names[:16]) + (", ..." if len(names) > 16 else "")
    raise UnknownWorkerError(f"there is no worker {to!r}; the group has {listed}")


def _listed(group: Group, to: str | int) -> Peer | None:
    return group.by_name.get(to) if isinstance(to, str) else group.by_rank.get(to)
