"""Makes a `Store` of a server that is reached by blocking HTTP calls: etcd or Kubernetes.

One thread makes the calls, and another reads the watch. Nothing is retried here. A watch that
expires, is compacted away or breaks is reported as failed, and the protocol asks for a new one.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

import urllib3

from stagewire.elastic.rendezvous import routes, store
from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.settings import Endpoint, Settings
from stagewire.elastic.rendezvous.store import Item
from stagewire.errors import StagewireError

#: Seconds after which even a watch that seems well is replaced.
WATCH_LIFE = 300


class Server(Protocol):
    """One job's keys. A `RendezvousError` may pass; any other `StagewireError` is a refusal."""

    @property
    def endpoint(self) -> Endpoint: ...

    def put(self, key: str, revision: str, value: bytes) -> str | None:
        """The new revision, or None after a conflict."""

    def delete(self, key: str, revision: str) -> bool: ...

    def get(self, key: str) -> Item | None: ...

    def snapshot(self, key: str) -> tuple[dict[str, Item], str]:
        """One key, or all if it is empty, and the revision to watch from."""

    def watch(self, key: str, revision: str) -> urllib3.BaseHTTPResponse:
        """An open response with a JSON message on each line."""

    def changes(self, message: Any) -> Iterator[tuple[str, Item | None]]: ...

    def close(self) -> None: ...


def call_timeout(settings: Settings) -> float:
    """Short enough to try another server, and one more, before the lease runs out."""
    return max(settings.lease / 4, 1.0)


class RemoteStore:
    def __init__(self, server: Server, post: store.Post) -> None:
        self._server = server
        self._post = post
        self.route = "", ""
        self._requests: SimpleQueue[store.Put | store.Delete | store.Get | None] = SimpleQueue()
        #: Kinds of request that have worked. A server that is starting refuses them for a moment.
        self._proven: set[tuple[type, bool]] = set()
        #: Guards the two fields below it.
        self._lock = threading.Lock()
        self._watch: store.Watch | None = None
        self._response: urllib3.BaseHTTPResponse | None = None
        threading.Thread(target=self._call, name="rendezvous-calls", daemon=True).start()

    def send(self, request: store.Request) -> None:
        if isinstance(request, store.Watch):
            self._replace_watch(request)
            threading.Thread(target=self._follow, args=(request,), daemon=True).start()
        else:
            self._requests.put(request)

    def retire(self) -> None:
        pass

    def close(self) -> None:
        self._replace_watch(None)
        self._requests.put(None)

    def _replace_watch(self, watch: store.Watch | None) -> None:
        with self._lock:
            if self._response:
                with suppress(OSError, RuntimeError, ValueError):  # It has just ended by itself.
                    self._response.shutdown()
            self._watch, self._response = watch, None

    def _call(self) -> None:
        while request := self._requests.get():
            try:
                self._post(self._answer(request))
                self._proven.add(_kind(request))
            except StagewireError as error:
                self._fail(request, error)
        self._server.close()

    def _answer(self, request: store.Put | store.Delete | store.Get) -> store.Reply:
        match request:
            case store.Get(key):
                value, revision = self._server.get(key) or (None, "")
                return store.Done(request, revision, value)
            case store.Put(key, revision, value) if new := self._server.put(key, revision, value):
                return store.Done(request, new)
            case store.Delete(key, revision) if self._server.delete(key, revision):
                return store.Done(request)
        return store.Conflict(request)

    def _follow(self, watch: store.Watch) -> None:
        try:
            items, revision = self._server.snapshot(watch.key)
            if not self.route[0]:
                # Through a proxy there may be no route, and the host name is the best guess.
                self.route = next(routes.toward(self._server.endpoint), (os.uname().nodename, ""))
            self._post(store.Snapshot(watch, items))
            with self._server.watch(watch.key, revision) as response:
                with self._lock:
                    if self._watch is not watch:
                        return
                    self._response = response
                self._proven.add(_kind(watch))
                for message in _messages(response):
                    for key, item in self._server.changes(message):
                        self._post(store.Change(watch, key, item))
            raise RendezvousError("the watch ended")
        except StagewireError as error:
            self._fail(watch, error)

    def _fail(self, request: store.Request, error: StagewireError) -> None:
        final = not isinstance(error, RendezvousError) and _kind(request) not in self._proven
        self._post(store.Failed(request, error, final))


def _kind(request: store.Request) -> tuple[type, bool]:
    return type(request), isinstance(request, store.Put) and not request.revision


def _messages(response: urllib3.BaseHTTPResponse) -> Iterator[Any]:
    rest = b""
    try:
        for chunk in response.stream(1 << 20, decode_content=True):
            *lines, rest = (rest + chunk).split(b"\n")
            yield from map(json.loads, filter(None, lines))
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise RendezvousError(f"the watch broke: {root_cause(error)}") from None


def root_cause(error: BaseException) -> BaseException:
    """HTTP clients wrap "Connection refused" in several lines of their own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
