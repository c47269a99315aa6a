"""Reaches the embedded service over one gRPC stream, and starts it if it belongs here.

A connection is made when there is something to send, so the protocol sets the pace of retries.
"""

import hmac
import itertools
import os
import threading
from collections import defaultdict
from contextlib import closing, suppress
from queue import SimpleQueue

import grpc

from stagewire.elastic.rendezvous import routes, store
from stagewire.elastic.rendezvous.embedded import wire_pb2 as wire
from stagewire.elastic.rendezvous.embedded.proof import HANDSHAKE, METHOD, NONCE, SERVICE, prove
from stagewire.elastic.rendezvous.embedded.service import PortTakenError, Service
from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.settings import Endpoint, Settings
from stagewire.errors import AuthenticationError, SettingError, StagewireError
from stagewire.secret import REMEDY

_OPTIONS = [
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
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        try:
            self.route = routes.probe(endpoint, timeout)
        except OSError as error:
            raise RendezvousError(error.strerror or str(error)) from None
        self.place = f"the rendezvous at {endpoint}"
        self._outbox: SimpleQueue[wire.Request | None] = SimpleQueue()
        self.send = self._outbox.put
        family = "ipv6" if ":" in self.route[1] else "ipv4"
        target = f"{family}:{Endpoint(self.route[1], endpoint.port)}"
        self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._call = self._channel.stream_stream(
            f"/{SERVICE}/{METHOD}", wire.Request.SerializeToString, wire.Reply.FromString
        )(iter(self._outbox.get, None))

    def greet(self, hello: wire.Hello, secret: bytes, timeout: float) -> None:
        hello.nonce = os.urandom(NONCE)
        timer = threading.Timer(timeout, self.cancel)
        timer.start()
        try:
            self.send(wire.Request(hello=hello))
            challenge = self.read().challenge
            self.send(wire.Request(proof=prove(secret, "client", hello, challenge)))
            proof = self.read().proof
        finally:
            timer.cancel()
        if not hmac.compare_digest(proof, prove(secret, "server", hello, challenge)):
            raise AuthenticationError(f"{self.place} has a different secret; {REMEDY}")

    def read(self) -> wire.Reply:
        with suppress(grpc.RpcError, StopIteration):
            reply: wire.Reply = next(self._call)
            return reply
        match self._call.code():
            case grpc.StatusCode.UNAUTHENTICATED:
                raise AuthenticationError(f"{self.place} has a different secret; {REMEDY}")
            case grpc.StatusCode.FAILED_PRECONDITION:
                raise SettingError(f"{self.place} refuses this node: {self._call.details()}")
            case grpc.StatusCode.CANCELLED:
                raise RendezvousError("the connection was closed, or never answered")
        raise RendezvousError(f"the connection broke ({self._call.details()})")

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self.cancel()
        self.send(None)
        self._channel.close()


class _Store:
    def __init__(self, settings: Settings, secret: bytes, post: store.Post) -> None:
        self._settings = settings
        self._secret = secret
        self._post = post
        self.route = "", ""
        self._serials = itertools.count(1)
        #: Guards the four fields below it, and wakes the thread.
        self._wanted = threading.Condition()
        self._pending: dict[int, store.Request] = {}
        self._stream: _Stream | None = None
        self._service: Service | None = None
        self._closed = False
        self._met = False
        threading.Thread(target=self._run, name="rendezvous-stream", daemon=True).start()

    def send(self, request: store.Request) -> None:
        with self._wanted:
            if isinstance(request, store.Watch):
                pending = self._pending.items()
                self._pending = {s: r for s, r in pending if not isinstance(r, store.Watch)}
            self._pending[serial := next(self._serials)] = request
            if self._stream:
                self._stream.send(_encode(serial, request))
            else:
                self._wanted.notify()

    def close(self) -> None:
        with self._wanted:
            self._closed = True
            self._wanted.notify()
            if self._stream:
                self._stream.cancel()
        if self._service:
            self._service.close(self._settings.close_timeout)

    def _run(self) -> None:
        while True:
            with self._wanted:
                self._wanted.wait_for(lambda: self._pending or self._closed)
                if self._closed:
                    return
            try:
                self._attend()
            except StagewireError as error:
                self._fail(error)

    def _attend(self) -> None:
        settings, taken = self._settings, self._host()
        hello = wire.Hello(job=settings.run_id, linger=settings.keep_alive_interval / 2)
        with closing(_Stream(settings.endpoints[0], _DIAL)) as stream:
            try:
                # What holds the port may be a tunnel to the service, so it gets one chance.
                stream.greet(hello, self._secret, _DIAL if taken else HANDSHAKE)
            except RendezvousError as error:
                raise taken or error from None
            with self._wanted:
                if self._closed:
                    return
                self._stream, self.route, self._met = stream, stream.route, True
                for serial, request in self._pending.items():
                    stream.send(_encode(serial, request))
            while True:
                self._deliver(stream.read())

    def _host(self) -> SettingError | None:
        """Starts the service if it belongs here. Returns the error if its port is taken."""
        settings, endpoint = self._settings, self._settings.endpoints[0]
        chosen = settings.is_host
        if chosen is None and settings.node_rank is not None:
            chosen = settings.node_rank == 0
        # A service that was lost is not replaced: who else still waits for it cannot be known.
        if self._met or self._service or chosen is False:
            return None
        loopback = routes.names_loopback(endpoint.host)
        address = routes.own_address(endpoint) if loopback or not chosen else ""
        if address is None:
            return None
        try:
            with self._wanted:
                if not self._closed:
                    self._service = Service(
                        Endpoint(address if loopback else "", endpoint.port),
                        self._secret,
                        only_job=settings.run_id,
                        on_stranger=lambda who: self._post(store.Stranger(who)),
                    )
        except RendezvousError as error:
            if settings.is_host or not isinstance(error, PortTakenError):
                raise SettingError(str(error)) from None
            return None if error.by_service else SettingError(str(error))
        return None

    def _deliver(self, reply: wire.Reply) -> None:
        kind = reply.WhichOneof("kind")
        with self._wanted:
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

    def _fail(self, error: StagewireError) -> None:
        with self._wanted:
            if self._closed:
                return
            stream, pending = self._stream, self._pending
            self._stream, self._pending = None, {}
        if stream:
            # Less than half the linger, so that as much again is left for killing the workers.
            self._post(store.Hangup(self._settings.keep_alive_interval / 5))
        for request in pending.values():
            self._post(store.Failed(request, error, final=not isinstance(error, RendezvousError)))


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
    jobs: dict[str, dict[str, bytes]] = defaultdict(dict)
    try:
        with closing(_Stream(settings.endpoints[0], timeout)) as stream:
            stream.greet(wire.Hello(job=settings.run_id, observer=True), secret, timeout)
            for item in stream.read().snapshot.items:
                jobs[item.job][item.key] = item.value
    except RendezvousError as error:
        raise RendezvousError(f"{settings.place} does not answer: {error}") from None
    return jobs
