"""What workers tell each other about themselves when they join a group."""

from dataclasses import dataclass
from typing import Any

from stagewire.errors import JoinError
from stagewire.transport.group import Member


@dataclass(frozen=True)
class Card:
    """What a worker says about itself."""

    name: str
    rank: int
    id: int
    world_size: int | None
    host: str | None  # None: wherever rank 0 is
    port: int

    @property
    def member(self) -> Member:
        return Member(self.name, self.rank, self.id)

    @staticmethod
    def parse(fields: Any) -> "Card":
        match fields:
            case [str(), int(rank), int(), int() | None as size, str() | None, int(port)] if (
                rank >= 0 and (size is None or rank < size) and 0 <= port < 65536
            ):
                return Card(*fields)
        raise JoinError("a peer introduced itself with a malformed record")


def find_conflict(card: Card, world_size: int | None, present: list[Member]) -> str:
    """Why rank 0 cannot admit this worker, or nothing."""
    if card.world_size != world_size:
        return f"{card.member} has world_size={card.world_size}, but rank 0 has {world_size}"
    for other in present:
        if other.rank == card.rank or (card.name and other.name == card.name):
            return f"{card.member} cannot join beside {other}: names and ranks must be unique"
    return ""
