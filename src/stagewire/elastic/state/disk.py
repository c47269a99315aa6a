"""A commit as a checkpoint, which `pipe.load` opens too.

What the ranks have in common is written once, by whichever has least to write. Where a rank
differs, its own entries go into the item `<name>@<rank>`. The item `state` says what the rest are.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from stagewire.checkpoints import Checkpoint, CheckpointError, Draft, write_part
from stagewire.checkpoints.manifest import Item
from stagewire.checkpoints.sharing import share_out
from stagewire.checkpoints.writing import join_parts
from stagewire.elastic.state.choices import Stamp
from stagewire.elastic.state.merging import Merged, merge, reshaped_on_any
from stagewire.elastic.state.peers import Peers
from stagewire.elastic.state.tables import Piece, Summary

_RECORD = "state"


class Record(NamedTuple):
    stamp: Stamp
    world_size: int
    calls: int
    #: By rank 0's clock, in seconds since 1970.
    time: float
    #: Each item's name in the checkpoint.
    names: dict[str, str]


#: What one rank writes: by an item's name on the disk, its name in memory and the entries.
_Task = dict[str, tuple[str, list[str]]]


def write(
    peers: Peers, piece: Piece, directory: Path, names: Mapping[str, str], split: set[str]
) -> None:
    """Joint. Rank 0 must hold the directory's lock."""
    drafts: list[Draft] = []
    lacks: dict[str, list[str]] = {}

    def begin() -> str | None:
        if peers.rank:
            return None
        drafts.append(stack.enter_context(Draft(directory, locked=True)))
        return drafts[0].folder.name

    def assign(summaries: list[dict[str, dict[str, Summary]]]) -> list[_Task]:
        tasks: list[_Task] = [{} for _ in summaries]
        offers: list[dict[tuple[str, str], int]] = [{} for _ in summaries]
        for item, name in names.items():
            is_split = item in split or any(item not in each for each in summaries)
            merged = merge([each.get(item, {}) for each in summaries], is_split)
            first = next(rank for rank, each in enumerate(summaries) if item in each)
            tasks[first][name] = item, []
            for entry, ranks in merged.common.items():
                for rank in ranks:
                    offers[rank][item, entry] = summaries[rank][item][entry].nbytes
            for rank, own in merged.own.items():
                tasks[rank][f"{name}@{rank}"] = item, [entry for entry in own if own[entry]]
                lacks[f"{name}@{rank}"] = [entry for entry in own if not own[entry]]
        for task, offer, share in zip(tasks, offers, share_out(offers), strict=True):
            for item, entry in filter(share.__contains__, offer):
                task.setdefault(names[item], (item, []))[1].append(entry)
        return tasks

    def write_own() -> dict[str, Item]:
        return {
            name: write_part(folder, name, peers.rank, piece.part(*task[name])) for name in task
        }

    def commit() -> None:
        for draft in drafts:
            items, label = join_parts(records), piece.label
            for item, name in names.items():
                reshaped = reshaped_on_any(each.get(item, {}) for each in abouts)
                items[name]["about"] = items[name]["about"] | reshaped
            for name, entries in lacks.items():
                items[name]["about"] = items[name]["about"] | {"lacks": entries}
            about = Record(label.stamp, label.world_size, label.calls, time.time(), dict(names))
            items[_RECORD] = Item(kind=_RECORD, about=about._asdict(), entries={}, files={})
            draft.commit(items)

    with ExitStack() as stack:
        folder = directory / peers.on_all(begin)[0]
        task: _Task = peers.consult(piece.summaries(), assign)
        abouts = peers.gather({item: listing["about"] for item, listing in piece.table.items()})
        records = peers.on_all(write_own)
        peers.on_all(commit)


def read_record(checkpoint: Checkpoint) -> Record:
    if _RECORD not in checkpoint.items:
        raise CheckpointError(
            f"{checkpoint.directory} holds a checkpoint that State did not write, and would "
            "overwrite: load it with pipe.load, and give State another path"
        )
    about: dict[str, Any] = checkpoint.items[_RECORD]["about"]
    record = Record(*(about[field] for field in Record._fields))
    return record._replace(stamp=Stamp(*record.stamp))


def read_merged(checkpoint: Checkpoint, name: str, world_size: int) -> Merged[str]:
    """The sources are names of the checkpoint's items."""
    merged = Merged({entry: [name] for entry in checkpoint.items[name]["entries"]})
    for rank in range(world_size):
        if own := checkpoint.items.get(f"{name}@{rank}"):
            merged.own[rank] = {entry: [f"{name}@{rank}"] for entry in own["entries"]}
            merged.own[rank] |= {entry: [] for entry in own["about"]["lacks"]}
    return merged
