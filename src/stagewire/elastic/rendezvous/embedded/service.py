"""Serves jobs' tables to those who hold the secret. It stores and relays; the nodes decide.

All state belongs to the event loop in `loop.py`.
"""

import asyncio
import hmac
import itertools
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self
from urllib.parse import unquote

import grpc

from stagewire.elastic.rendezvous import store
from stagewire.elastic.rendezvous.embedded import wire_pb2 as wire
from stagewire.elastic.rendezvous.embedded.claim import claim_port
from stagewire.elastic.rendezvous.embedded.proof import (
    HANDSHAKE,
    LEAN,
    METHOD,
    NONCE,
    SERVICE,
    prove,
)
from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.memory import Table
from stagewire.elastic.rendezvous.records import BOARD
from stagewire.elastic.rendezvous.settings import Endpoint

_OPTIONS = [
    *LEAN,
    ("grpc.so_reuseport", 0),  # Or two services would share the port, and split the job.
    ("grpc.max_receive_message_length", 2 << 20),
    ("grpc.http2.max_ping_strikes", 0),
    # Streams are accepted one by one, and gRPC turns away a backlog of over 1,000 by default.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 10_000),
]
#: A stream that ends sooner than this after its last message was closed by the client's machine.
#: A later end may be gRPC's own TCP timeout of 20 s, of which the client knows nothing.
_PROMPT = 10.0
#: Seconds for which a job with no clients is kept.
_MEMORY = 3600.0
#: Replies that may wait for one client. Beyond that its watch is dropped, which it will notice.
_BACKLOG = 20_000
_BATCH = 100
#: Bytes that are kept for a client that has not proved itself. A job's id has up to 256 characters.
_LONGEST_HELLO = 4096

_Stream = grpc.aio.ServicerContext[wire.Request, wire.Reply]


class Service:
    port: int

    def __init__(
        self,
        endpoint: Endpoint,
        secret: bytes,
        only_job: str | None,
        on_stranger: Callable[[str], None],
    ) -> None:
        self._secret = secret
        self._only_job = only_job
        self._on_stranger = on_stranger
        # A restarted service must not repeat a revision.
        self._revisions = itertools.count(int.from_bytes(os.urandom(7)))
        self._tables: dict[str, Table] = {}
        self._attendance: Counter[str] = Counter()
        self._forgetting: dict[str, asyncio.TimerHandle] = {}
        self._clients: set[_Client] = set()
        #: Its only job has ended, so the port will soon be free for another.
        self.retired = False
        self._closing = self._dismissing = False
        self._emptied = asyncio.Event()
        self._claim = claim_port(endpoint) if endpoint.port else None
        self._server = grpc.aio.server(options=_OPTIONS)
        attend = grpc.stream_stream_rpc_method_handler(
            self._attend, wire.Request.FromString, wire.Reply.SerializeToString
        )
        handler = grpc.method_handlers_generic_handler(SERVICE, {METHOD: attend})
        self._server.add_generic_rpc_handlers([handler])

    @classmethod
    async def start(
        cls,
        endpoint: Endpoint,
        secret: bytes,
        *,
        only_job: str | None = None,
        on_stranger: Callable[[str], None] = lambda who: None,
    ) -> Self:
        """An empty host means every address, and port 0 a free port."""
        self = cls(endpoint, secret, only_job, on_stranger)
        try:
            address = Endpoint(endpoint.host or "::", endpoint.port)
            self.port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            self._unclaim()
            raise RendezvousError(f"cannot listen on {endpoint}") from None
        await self._server.start()
        return self

    async def close(self, patience: float = 0.0) -> None:
        """With `patience`, tells the clients and waits so many seconds for them to go.

        Without, they see only a closed connection, and wait for the service to come back.
        """
        self._closing, self._dismissing = True, patience > 0
        if patience:
            for client in self._clients:
                client.post(store.Closing())
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    while any(client.counts for client in self._clients):
                        self._emptied.clear()
                        await self._emptied.wait()
        linger = max((client.linger for client in self._clients if client.counts), default=0)
        # Streams that the server had to cancel would make gRPC write to the clients' terminals.
        for client in self._clients:
            client.dismiss()
        await self._server.stop(grace=1.0)
        # Their workers may run for so long yet, and a successor would know nothing of them.
        await asyncio.sleep(linger)
        self._unclaim()
        for timer in self._forgetting.values():
            timer.cancel()

    def _unclaim(self) -> None:
        if self._claim:
            self._claim.close()

    async def _attend(self, _: object, stream: _Stream) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE):
                hello = await self._admit(stream)
        except TimeoutError:
            return
        if hello is None:
            return
        if hello.observer:
            items = [
                wire.Item(job=job, key=key, value=item.value)
                for job, table in self._tables.items()
                for key, item in table.items.items()
                if hello.job in ("", job)
            ]
            await stream.write(wire.Reply(snapshot=wire.Snapshot(items=items)))
            return
        client = _Client(self._tables.setdefault(hello.job, Table(self._revisions)), hello.linger)
        self._clients.add(client)
        if self._dismissing:
            client.post(store.Closing())
        self._attendance[hello.job] += 1
        if timer := self._forgetting.pop(hello.job, None):
            timer.cancel()
        try:
            await client.attend(stream)
        finally:
            self._clients.remove(client)
            self._emptied.set()
            self._attendance[hello.job] -= 1
            if not self._attendance[hello.job]:
                later = asyncio.get_running_loop().call_later
                self._forgetting[hello.job] = later(_MEMORY, self._forget, hello.job)

    def _forget(self, job: str) -> None:
        del self._tables[job], self._attendance[job], self._forgetting[job]

    async def _admit(self, stream: _Stream) -> wire.Hello | None:
        if not isinstance(first := await stream.read(), wire.Request):
            return None
        if first.ByteSize() > _LONGEST_HELLO:
            await stream.abort(grpc.StatusCode.INVALID_ARGUMENT, "the greeting is too long")
        hello, challenge = first.hello, os.urandom(NONCE)
        await stream.write(wire.Reply(challenge=challenge))
        if not isinstance(second := await stream.read(), wire.Request):
            return None
        served = self._only_job in (None, hello.job)
        if not hmac.compare_digest(second.proof, prove(self._secret, "client", hello, challenge)):
            if served and not hello.observer:
                address = unquote(stream.peer()).partition(":")[2].rpartition(":")[0]
                self._report_stranger(hello.job, f"a node at {address}")
            await stream.abort(grpc.StatusCode.UNAUTHENTICATED, "a different secret")
        if (self._closing or (self.retired and not served)) and not hello.observer:
            await stream.abort(grpc.StatusCode.UNAVAILABLE, "it is shutting down")
        if not served and not hello.observer:
            await stream.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it lives in an agent of job {self._only_job!r}, not {hello.job!r}; give all "
                "nodes one --rdzv-id, or each job its own port, or use `stagewire rendezvous`",
            )
        await stream.write(wire.Reply(proof=prove(self._secret, "server", hello, challenge)))
        return hello

    def _report_stranger(self, job: str, who: str) -> None:
        self._on_stranger(who)
        if self._only_job is None and job in self._tables:
            for post in self._tables[job].watchers(""):
                post(store.Stranger(who))


class _Client:
    def __init__(self, table: Table, linger: float) -> None:
        self._table = table
        self.linger = linger
        self._outbox: deque[wire.Reply] = deque()
        self._stirred = asyncio.Event()
        self._dismissed = False
        self._heard = time.monotonic()
        self._serial = 0
        #: The key and revision of the client's entry.
        self._entry: tuple[str, str] | None = None

    @property
    def counts(self) -> bool:
        """Not if its entry is gone: the stream of a machine that lost power stays open."""
        return self._entry is None or self._entry[0] in self._table.items

    async def attend(self, stream: _Stream) -> None:
        loop = asyncio.get_running_loop()
        reader = loop.create_task(self._read(stream))
        reader.add_done_callback(lambda _: self.dismiss())
        try:
            with suppress(grpc.aio.BaseError):  # The client has gone.
                while self._outbox or not self._dismissed:
                    await self._stirred.wait()
                    self._stirred.clear()
                    # The leader hears from every node, yet gets one turn like any other client.
                    while count := min(len(self._outbox), _BATCH):
                        batch = wire.Batch(replies=[self._outbox.popleft() for _ in range(count)])
                        await stream.write(wire.Reply(batch=batch))
        finally:
            reader.cancel()
            self._table.forget(self.post)
            if self._entry and time.monotonic() - self._heard < _PROMPT:
                loop.call_later(self.linger, self._table.expire, *self._entry)

    def dismiss(self) -> None:
        self._dismissed = True
        self._stirred.set()

    async def _read(self, stream: _Stream) -> None:
        with suppress(grpc.aio.BaseError):
            while isinstance(message := await stream.read(), wire.Request):
                self._heard = time.monotonic()
                self._table.serve(self._decode(message), self.post)

    def _decode(self, message: wire.Request) -> store.Request:
        kind = message.WhichOneof("kind")
        operation: wire.Operation = getattr(message, kind or "get")
        self._serial, item = operation.serial, operation.item
        match kind:
            case "put":
                return store.Put(item.key, item.revision, item.value)
            case "delete":
                return store.Delete(item.key, item.revision)
            case "watch":
                return store.Watch(item.key, operation.serial)
        return store.Get(item.key)

    def post(self, reply: store.Reply) -> None:
        match reply:
            case store.Done(request, revision, value):
                if isinstance(request, store.Put) and request.key != BOARD:
                    self._entry = request.key, revision
                done = wire.Item(revision=revision, value=value)
                message = wire.Reply(serial=self._serial, done=done)
            case store.Conflict():
                message = wire.Reply(serial=self._serial, conflict=wire.Nothing())
            case store.Snapshot(watch, items):
                snapshot = wire.Snapshot(items=[_item(key, item) for key, item in items.items()])
                message = wire.Reply(serial=watch.serial, snapshot=snapshot)
            case store.Change(watch, key, item):
                message = wire.Reply(serial=watch.serial, change=_item(key, item))
            case store.Stranger(who):
                message = wire.Reply(stranger=who)
            case _:
                message = wire.Reply(closing=wire.Nothing())
        self._outbox.append(message)
        self._stirred.set()
        if len(self._outbox) > _BACKLOG:
            self._table.forget(self.post)


def _item(key: str, item: store.Item | None) -> wire.Item:
    value, revision = item or (b"", "")
    return wire.Item(key=key, revision=revision, value=value)
