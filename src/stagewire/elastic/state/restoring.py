"""Gives each item its saved entries, by name, whichever rank had them.

With as many ranks as before, each gets what that rank had. With another number, an entry must have
been the same on all ranks that had it, since no rank is now the same one as then.
"""

import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

from stagewire.checkpoints import Checkpoint, CheckpointError
from stagewire.checkpoints.errors import some
from stagewire.checkpoints.manifest import Item as SavedItem
from stagewire.checkpoints.tensor_file import Stored
from stagewire.checkpoints.torch_values import ItemReader
from stagewire.checkpoints.values import tensors_in
from stagewire.elastic.state.generators import Generators
from stagewire.elastic.state.items import Item
from stagewire.elastic.state.peers import Peers
from stagewire.elastic.state.sources import Source
from stagewire.elastic.state.tables import Key


@dataclass
class _View:
    """What an `ItemReader` asks of a `Checkpoint`."""

    directory: str
    items: dict[str, SavedItem]
    find: Callable[[Key], Stored]

    def item(self, name: str, kind: str) -> SavedItem:
        return self.items[name]

    def tensor(self, item: str, name: str) -> Stored:
        return self.find((item, name))


def restore(
    peers: Peers,
    source: Source,
    items: Mapping[str, Item],
    names: Collection[str],
    per_rank: Collection[str],
    seeded_alike: Collection[str],
    number: int,
) -> None:
    """Joint. If it raises a `CheckpointError`, it does on all ranks, and has changed nothing.

    `names` are those of all ranks' items.
    """
    resized = source.world_size != peers.size
    chosen: dict[str, SavedItem] = {}
    wanted: dict[Key, list[Any]] = {}
    changes: list[Callable[[], None]] = []

    def sources_of(name: str, item: Item) -> dict[str, list[Any]]:
        merged = source.merged(name, item.split)
        if not resized:
            return merged.of_rank(peers.rank)
        if isinstance(item, Generators):
            # One rank alone cannot show whether the script wants the same numbers on all.
            own = merged.differing if source.world_size > 1 else {*merged.common} - {*seeded_alike}
            if peers.rank < source.world_size:
                return merged.of_rank(peers.rank)
            item.seeds = {
                each: zlib.crc32(f"{each} {number} {peers.rank}".encode()) for each in own
            }
        elif not item.split and (own := {e for e in merged.differing if not item.may_differ(e)}):
            what = name if own == {"value"} else f"{name}, in {some(sorted(own))},"
            raise CheckpointError(
                f"{what} differed among the {source.world_size} ranks that committed it, and now "
                f"there are {peers.size}. Make it the same on all ranks, or pass State "
                f"per_rank=[{name!r}] to let it start afresh when their number changes"
            )
        return merged.common

    def choose() -> None:
        for name, item in items.items():
            if source.kinds.get(name) != item.kind:
                raise CheckpointError(
                    f"{source.place} has no {item.kind} named {name}, but only "
                    f"{some(source.kinds)}: track the same items as before, or choose another path"
                )
            if resized and name in per_rank:
                continue
            sources = sources_of(name, item)
            entries = {entry: source.value(name, entry, sources[entry][0]) for entry in sources}
            about = source.about(name)
            chosen[name] = SavedItem(kind=item.kind, about=about, entries=entries, files={})
            for entry in item.needed(entries):
                wanted.update({(name, each): sources[entry] for each in tensors_in(entries[entry])})
        if unclaimed := [name for name in source.kinds if name not in names]:
            raise CheckpointError(
                f"{source.place} also has {some(unclaimed)}, which the next commit would erase: "
                "track the same items as before, or choose another path"
            )

    def prepare() -> None:
        for name in chosen:
            saved = ItemReader(cast(Checkpoint, view), name, items[name].kind)
            changes.append(items[name].prepare(saved))

    peers.on_all(choose)
    view = _View(source.place, chosen, source.fetch(wanted))
    peers.on_all(prepare)
    for change in changes:
        change()
