"""Reaches the embedded service over one gRPC stream, and starts it if it belongs here.

A connection is made when there is something to send, so the protocol sets the pace of retries.
"""

import asyncio
import hmac
import itertools
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import grpc

from stagewire.addresses import is_loopback
from stagewire.elastic.rendezvous import routes, store
from stagewire.elastic.rendezvous.embedded import wire_pb2 as wire
from stagewire.elastic.rendezvous.embedded.claim import PortTakenError
from stagewire.elastic.rendezvous.embedded.loop import loop, run
from stagewire.elastic.rendezvous.embedded.proof import (
    HANDSHAKE,
    LEAN,
    METHOD,
    NONCE,
    SERVICE,
    prove,
)
from stagewire.elastic.rendezvous.embedded.service import Service
from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.settings import Endpoint, Settings
from stagewire.errors import AuthenticationError, SettingError, StagewireError
from stagewire.secret import REMEDY

_OPTIONS = [
    *LEAN,
    ("grpc.enable_http_proxy", 0),  # Clusters set http_proxy for the world outside.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel would inherit an old one's backoff.
    ("grpc.max_receive_message_length", 128 << 20),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
#: Seconds for a TCP connection to be made.
_DIAL = 3.0


class _Stream:
    def __init__(self, endpoint: Endpoint, route: tuple[str, str]) -> None:
        self.route = route
        self._place = f"the rendezvous at {endpoint}"
        family = "ipv6" if ":" in route[1] else "ipv4"
        target = f"{family}:{Endpoint(route[1], endpoint.port)}"
        self._channel = grpc.aio.insecure_channel(target, _OPTIONS)
        self._call = self._channel.stream_stream(
            f"/{SERVICE}/{METHOD}", wire.Request.SerializeToString, wire.Reply.FromString
        )()

    async def greet(self, hello: wire.Hello, secret: bytes) -> None:
        hello.nonce = os.urandom(NONCE)
        await self.write(wire.Request(hello=hello))
        challenge = (await self.read()).challenge
        await self.write(wire.Request(proof=prove(secret, "client", hello, challenge)))
        proof = (await self.read()).proof
        if not hmac.compare_digest(proof, prove(secret, "server", hello, challenge)):
            raise AuthenticationError(f"{self._place} has a different secret; {REMEDY}")

    async def write(self, request: wire.Request) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # `read` says why.
            await self._call.write(request)

    async def read(self) -> wire.Reply:
        with suppress(grpc.aio.AioRpcError):
            if isinstance(reply := await self._call.read(), wire.Reply):
                return reply
        code, details = await self._call.code(), await self._call.details()
        match code:
            case grpc.StatusCode.UNAUTHENTICATED:
                raise AuthenticationError(f"{self._place} has a different secret; {REMEDY}")
            case grpc.StatusCode.FAILED_PRECONDITION:
                raise SettingError(f"{self._place} refuses this node: {details}")
            case grpc.StatusCode.OK:
                raise RendezvousError("it closed the connection")
        raise RendezvousError(f"the connection broke ({details})")

    async def aclose(self) -> None:
        self._call.cancel()
        await self._channel.close()


@asynccontextmanager
async def _greeted(
    endpoint: Endpoint, hello: wire.Hello, secret: bytes, timeout: float
) -> AsyncIterator[_Stream]:
    try:
        route = await asyncio.to_thread(routes.probe, endpoint, min(timeout, _DIAL))
    except OSError as error:
        raise RendezvousError(error.strerror or str(error)) from None
    async with aclosing(_Stream(endpoint, route)) as stream:
        try:
            async with asyncio.timeout(timeout):
                await stream.greet(hello, secret)
        except TimeoutError:
            raise RendezvousError("it takes the connection, but stays silent") from None
        yield stream


class _Store:
    """All but `send`, `retire` and `close` runs on the loop."""

    def __init__(self, settings: Settings, secret: bytes, post: store.Post) -> None:
        self._settings = settings
        self._secret = secret
        self._post = post
        self.route = "", ""
        self._serials = itertools.count(1)
        self._pending: dict[int, store.Request] = {}
        self._outbox: asyncio.Queue[wire.Request] = asyncio.Queue()
        self._connection: asyncio.Task[None] | None = None
        self._hosting: asyncio.Task[Service] | None = None
        self._loop = loop()

    def send(self, request: store.Request) -> None:
        self._loop.call_soon_threadsafe(self._send, request)

    def retire(self) -> None:
        self._loop.call_soon_threadsafe(self._retire)

    def close(self) -> None:
        run(self._close())

    def _retire(self) -> None:
        if self._hosting and self._hosting.done():
            self._hosting.result().retired = True

    def _send(self, request: store.Request) -> None:
        if isinstance(request, store.Watch):
            pending = self._pending.items()
            self._pending = {s: r for s, r in pending if not isinstance(r, store.Watch)}
        self._pending[serial := next(self._serials)] = request
        self._outbox.put_nowait(_encode(serial, request))
        self._connection = self._connection or self._loop.create_task(self._attend())

    async def _close(self) -> None:
        if connection := self._connection:
            connection.cancel()
            await asyncio.wait([connection])
        if self._hosting:
            with suppress(RendezvousError):
                await (await self._hosting).close(self._settings.close_timeout)

    async def _attend(self) -> None:
        settings, taken, writer = self._settings, None, None
        hello = wire.Hello(job=settings.run_id, linger=settings.keep_alive_interval / 2)
        try:
            # What holds the port may be a tunnel to the service, so it gets one chance.
            taken = await self._host()
            timeout = _DIAL if taken else HANDSHAKE
            async with _greeted(settings.endpoints[0], hello, self._secret, timeout) as stream:
                self.route, taken = stream.route, None
                writer = self._loop.create_task(self._write(stream))
                while True:
                    for reply in (await stream.read()).batch.replies:
                        self._deliver(reply)
        except StagewireError as error:
            if writer:
                # Under half the linger, so that as much again is left for killing the workers.
                self._post(store.Hangup(settings.keep_alive_interval / 5))
            cause = taken if taken and isinstance(error, RendezvousError) else error
            for request in self._pending.values():
                self._post(store.Failed(request, cause, not isinstance(cause, RendezvousError)))
            self._pending, self._outbox, self._connection = {}, asyncio.Queue(), None
        finally:
            if writer:
                writer.cancel()

    async def _write(self, stream: _Stream) -> None:
        while True:
            await stream.write(await self._outbox.get())

    async def _host(self) -> SettingError | None:
        """Starts the service if it belongs here. Returns the error if its port is taken."""
        settings, endpoint = self._settings, self._settings.endpoints[0]
        chosen = settings.is_host
        if chosen is None and settings.node_rank is not None:
            chosen = settings.node_rank == 0
        # A service that was lost is not replaced: who else still waits for it cannot be known.
        if self.route[0] or self._hosting or chosen is False:
            return None
        loopback, address = is_loopback(endpoint.host), None
        if loopback or not chosen:
            address = await asyncio.to_thread(routes.own_address, endpoint)
            if address is None:
                return None
        self._hosting = self._loop.create_task(
            Service.start(
                Endpoint(address if address and loopback else "", endpoint.port),
                self._secret,
                only_job=settings.run_id,
                on_stranger=lambda who: self._post(store.Stranger(who)),
            )
        )
        try:
            await asyncio.shield(self._hosting)  # A service that is half started cannot be closed.
        except RendezvousError as error:
            self._hosting = None
            if settings.is_host or not isinstance(error, PortTakenError):
                raise SettingError(str(error)) from None
            return None if error.by_service else SettingError(str(error))
        return None

    def _deliver(self, reply: wire.Reply) -> None:
        kind = reply.WhichOneof("kind")
        request = self._pending.get(reply.serial)
        if request and not isinstance(request, store.Watch):
            del self._pending[reply.serial]
        match kind, request:
            case "closing", _:
                self._post(store.Closing())
            case "stranger", _:
                self._post(store.Stranger(reply.stranger))
            case "snapshot", store.Watch() as watch:
                items = {i.key: store.Item(i.value, i.revision) for i in reply.snapshot.items}
                self._post(store.Snapshot(watch, items))
            case "change", store.Watch() as watch:
                item = store.Item(reply.change.value, reply.change.revision)
                self._post(store.Change(watch, reply.change.key, item if item.revision else None))
            case "done", _ if request:
                self._post(store.Done(request, reply.done.revision, reply.done.value or None))
            case "conflict", _ if request:
                self._post(store.Conflict(request))


def _encode(serial: int, request: store.Request) -> wire.Request:
    item = wire.Item(key=request.key)
    if isinstance(request, store.Put | store.Delete):
        item.revision = request.revision
    if isinstance(request, store.Put):
        item.value = request.value
    message = wire.Request()
    operation: wire.Operation = getattr(message, type(request).__name__.lower())
    operation.CopyFrom(wire.Operation(serial=serial, item=item))
    return message


connect = _Store


def survey(settings: Settings, secret: bytes, timeout: float) -> dict[str, dict[str, bytes]]:
    async def look() -> wire.Reply:
        hello = wire.Hello(job=settings.run_id, observer=True)
        async with _greeted(settings.endpoints[0], hello, secret, timeout) as stream:
            return await asyncio.wait_for(stream.read(), timeout)

    jobs: dict[str, dict[str, bytes]] = defaultdict(dict)
    try:
        for item in run(look()).snapshot.items:
            jobs[item.job][item.key] = item.value
    except (RendezvousError, TimeoutError) as error:
        raise RendezvousError(f"{settings.place} does not answer: {error}") from None
    return jobs
