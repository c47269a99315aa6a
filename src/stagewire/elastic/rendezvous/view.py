"""A node's picture of the store, as far as its watch has come, with the age of each entry."""

import math
from collections.abc import Mapping

from stagewire.elastic.rendezvous.decision import Sighting
from stagewire.elastic.rendezvous.records import BOARD, Board, Entry, Foreign
from stagewire.elastic.rendezvous.store import Item, Watch


class View:
    """Always a state that the store really had, since board and entries come from one watch."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        #: None if a new one is needed.
        self.watch: Watch | None = None
        #: Whether that watch's snapshot has come.
        self.current = False
        self._watches = 0
        self.items: dict[str, Item] = {}
        self.nodes: dict[str, Sighting] = {}
        #: When each entry, foreign ones included, may be deleted.
        self._deadlines: dict[str, float] = {}
        #: No entry is overdue before this.
        self.next_deadline = math.inf
        #: Something that decisions depend on has changed. Whoever decides clears it.
        self.changed = False
        #: A foreign record was seen to change, so its writer is alive.
        self.stranger = False

    @property
    def board(self) -> Board | None:
        item = self.items.get(BOARD)
        return item.value if item and isinstance(item.value, Board) else None

    @property
    def revision(self) -> str:
        return self.items[BOARD].revision if BOARD in self.items else ""

    @property
    def foreign_board(self) -> bool:
        return BOARD in self.items and self.board is None

    @property
    def foreign_entries(self) -> bool:
        return len(self._deadlines) > len(self.nodes)

    @property
    def whole(self) -> bool:
        return self.current and self.watch is not None and not self.watch.key

    def follow(self, key: str) -> Watch | None:
        if self.watch and self.watch.key == key:
            return None
        self._watches += 1
        self.watch, self.current = Watch(key, self._watches), False
        return self.watch

    def distrust(self) -> None:
        self.watch, self.current = None, False

    def load(self, items: Mapping[str, Item], now: float) -> None:
        for key in [key for key in self.items if key not in items]:
            self.update(key, None, now)
        for key, item in items.items():
            if key not in self.items:
                self._note(key, item, now)
            elif self.items[key].revision != item.revision:
                self.update(key, item, now)
        self.current = self.changed = True

    def update(self, key: str, item: Item | None, now: float) -> None:
        if item:
            self.stranger |= isinstance(item.value, Foreign)
            self._note(key, item, now)
        elif self.items.pop(key, None):
            self.nodes.pop(key, None)
            self._deadlines.pop(key, None)
            self.changed = True

    def _note(self, key: str, item: Item, now: float) -> None:
        self.items[key] = item
        if key == BOARD:
            self.changed = True
            return
        entry = item.value if isinstance(item.value, Entry) else None
        self._deadlines[key] = now + (entry.patience if entry else self._patience)
        self.next_deadline = min(self.next_deadline, self._deadlines[key])
        known = self.nodes.get(key)
        if known and known.entry == entry:
            known.heard = now
            return
        self.changed = True
        self.nodes.pop(key, None)
        if entry:
            self.nodes[key] = Sighting(entry, known.arrived if known else now, now)

    def overdue(self, now: float) -> str | None:
        if now < self.next_deadline:
            return None
        key = min(self._deadlines, key=self._deadlines.__getitem__, default=None)
        self.next_deadline = math.inf if key is None else self._deadlines[key]
        return key if now >= self.next_deadline else None
