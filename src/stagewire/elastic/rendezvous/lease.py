"""Keeps a node's entry in the store, and knows for how long nobody can have deleted it.

Another node deletes an entry only at a revision that it has seen unchanged for the entry's
`patience`. So a write that succeeds protects the entry for that long from the moment it was *sent*.
Each side measures a length of time on its own clock; no instant is ever compared.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from stagewire.elastic.rendezvous.records import Entry
from stagewire.elastic.rendezvous.store import Conflict, Delete, Done, Failed, Get, Put, Request


class Lease:
    def __init__(self, name: str, interval: float, length: float) -> None:
        self._name = name
        self._interval = interval
        self._length = length
        self.until = -math.inf
        self.request: Request | None = None
        #: The entry's revision: empty if there is no entry, and None if that must be looked up.
        self.revision: str | None = ""
        #: When the next write is due.
        self.due = -math.inf
        self._sent = -math.inf
        self._beats = 0

    def hurry(self) -> None:
        self.due = -math.inf

    def renew(self, now: float, entry: Callable[[], Entry]) -> Request | None:
        if self.request or now < self.due:
            return None
        if self.revision is None:
            self.request = Get(self._name)
        else:
            self._beats += 1
            self.request = Put(self._name, self.revision, replace(entry(), beat=self._beats))
            self._sent, self.due = now, now + self._interval
        return self.request

    def release(self) -> Request | None:
        if self.request or self.revision == "":
            return None
        unknown = self.revision is None
        self.request = Get(self._name) if unknown else Delete(self._name, self.revision or "")
        return self.request

    def answered(self, reply: Done | Conflict | Failed) -> None:
        self.request = None
        if isinstance(reply, Done):
            self.revision = reply.revision
            if isinstance(reply.request, Put):
                self.until = self._sent + self._length
            elif not reply.revision:
                self.until = -math.inf
        else:
            # An earlier write may have landed after all, or the entry was deleted.
            self.revision = None
            self.hurry()
