"""A job's keys in memory: the store of the embedded service, of a lone node, and of simulations."""

from collections.abc import Iterator

from stagewire.elastic.rendezvous.store import (
    Change,
    Conflict,
    Delete,
    Done,
    Get,
    Item,
    Post,
    Put,
    Request,
    Snapshot,
    Watch,
)


class Table:
    """Has no lock. A client is known by its `post`."""

    def __init__(self, revisions: Iterator[int]) -> None:
        self.items: dict[str, Item] = {}
        self._revisions = revisions
        # By key, so that a heartbeat costs nothing for each node that does not watch it.
        self._watches: dict[str, dict[Post, Watch]] = {}
        self._watched: dict[Post, str] = {}

    def serve(self, request: Request, post: Post) -> None:
        current = self.items.get(request.key, Item(None, ""))
        match request:
            case Watch(key):
                self.forget(post)
                self._watched[post] = key
                self._watches.setdefault(key, {})[post] = request
                one = {key: current} if current.revision else {}
                post(Snapshot(request, one if key else dict(self.items)))
            case Get():
                post(Done(request, current.revision, current.value))
            case Put(key, current.revision, value):
                item = self.items[key] = Item(value, str(next(self._revisions)))
                post(Done(request, item.revision))
                self._announce(key, item)
            case Delete(key, revision) if self.expire(key, revision):
                post(Done(request))
            case _:
                post(Conflict(request))

    def expire(self, key: str, revision: str) -> bool:
        """Deletes `key` if it is still at `revision`."""
        if key not in self.items or self.items[key].revision != revision:
            return False
        del self.items[key]
        self._announce(key, None)
        return True

    def forget(self, post: Post) -> None:
        if post in self._watched:
            del self._watches[self._watched.pop(post)][post]

    def watchers(self, key: str) -> dict[Post, Watch]:
        return self._watches.get(key, {})

    def _announce(self, key: str, item: Item | None) -> None:
        for post, watch in [*self.watchers(key).items(), *self.watchers("").items()]:
            post(Change(watch, key, item))


class LocalStore:
    """For a job on one node."""

    route = ("127.0.0.1", "127.0.0.1")

    def __init__(self, table: Table, post: Post) -> None:
        self._table = table
        self._post = post

    def send(self, request: Request) -> None:
        self._table.serve(request, self._post)

    def retire(self) -> None:
        pass

    def close(self) -> None:
        self._table.forget(self._post)
