"""Makes one whole of the ranks' parts of an item, without forgetting where they differ. No I/O."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Merged[Source]:
    """Each entry has its sources: places that hold the very same value."""

    #: Each entry as the first rank that has it does.
    common: dict[str, list[Source]] = field(default_factory=dict)
    #: By rank, the entries in which it differs from that. One that it lacks has no sources.
    own: dict[int, dict[str, list[Source]]] = field(default_factory=dict)

    def of_rank(self, rank: int) -> dict[str, list[Source]]:
        entries = self.common | self.own.get(rank, {})
        return {name: sources for name, sources in entries.items() if sources}

    @property
    def differing(self) -> set[str]:
        return {name for entries in self.own.values() for name in entries}


def reshaped_on_any(abouts: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """For a model's `about`. Each rank knows only of its own reshaped buffers."""
    names = sorted({name for about in abouts for name in about.get("reshaped", ())})
    return {"reshaped": names} if names else {}


def merge(digests: Sequence[Mapping[str, Hashable]], split: bool) -> Merged[int]:
    """From each rank's entries. Of a `split` item, a rank is expected to have only some."""
    merged = Merged[int]()
    for rank, entries in enumerate(digests):
        for name, digest in entries.items():
            ranks = merged.common.setdefault(name, [])
            if not ranks or digests[ranks[0]][name] == digest:
                ranks.append(rank)
            else:
                merged.own.setdefault(rank, {})[name] = [rank]
    for rank, entries in enumerate(() if split else digests):
        for name in merged.common.keys() - entries.keys():
            merged.own.setdefault(rank, {})[name] = []
    return merged
