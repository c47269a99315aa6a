"""The etcd back end: a job's keys under one prefix, through the v3 API's JSON gateway."""

import json
import os
import ssl
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import requests
import urllib3
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.remote import WATCH_LIFE, RemoteStore, call_timeout, root_cause
from stagewire.elastic.rendezvous.settings import Endpoint, Settings
from stagewire.elastic.rendezvous.store import Item, Post
from stagewire.errors import SettingError, StagewireError

# gRPC's codes, which the gateway passes on.
_INVALID_ARGUMENT, _PERMISSION_DENIED, _FAILED_PRECONDITION = 3, 7, 9


class _Etcd:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings = settings
        self._timeout = timeout
        root = settings.etcd_prefix.rstrip("/") + "/"
        job = quote(settings.run_id, safe="", errors="backslashreplace")
        self._prefix = f"{root}{job}/" if job else root
        self._password = _password(settings) if settings.user else ""
        self._session = _session(settings)
        self._clients = [
            Etcd3Client(
                host,
                port,
                settings.protocol,
                timeout=timeout,
                api_path="/v3/",
                session=self._session,
            )
            for host, port in settings.endpoints
        ]
        #: The member in use. Any failure moves on to the next.
        self._turn = 0

    @property
    def endpoint(self) -> Endpoint:
        return self._settings.endpoints[self._turn]

    def put(self, key: str, revision: str, value: bytes) -> str | None:
        put = {**self._range(key), "value": b64encode(value).decode()}
        return self._swap(key, revision, {"request_put": put})

    def delete(self, key: str, revision: str) -> bool:
        return bool(self._swap(key, revision, {"request_delete_range": self._range(key)}))

    def get(self, key: str) -> Item | None:
        return self.snapshot(key)[0].get(key)

    def snapshot(self, key: str) -> tuple[dict[str, Item], str]:
        found = self._post("kv/range", self._range(key))
        return dict(map(self._item, found.get("kvs", ()))), found["header"]["revision"]

    def watch(self, key: str, revision: str) -> urllib3.BaseHTTPResponse:
        body = {"create_request": {**self._range(key), "start_revision": int(revision) + 1}}

        # The client's own watch hides its end, and the errors in it.
        def start(client: Etcd3Client) -> urllib3.BaseHTTPResponse:
            url, timeouts = client.get_url("watch"), (self._timeout, WATCH_LIFE)
            response = client.session.post(url, json=body, stream=True, timeout=timeouts)
            if not response.ok:
                raise Etcd3Exception(response.text)
            raw: urllib3.BaseHTTPResponse = response.raw
            return raw

        return self._call(start)

    def changes(self, message: Any) -> Iterator[tuple[str, Item | None]]:
        result = message.get("result")
        if result is None or result.get("canceled"):
            raise RendezvousError(f"etcd ended the watch: {result or message}")
        for event in result.get("events", ()):
            key, item = self._item(event["kv"])
            yield key, None if event.get("type") == "DELETE" else item

    def close(self) -> None:
        self._session.close()

    def _range(self, key: str) -> dict[str, str]:
        start = (self._prefix + key).encode()
        # The prefix ends in "/", and "0" is the next byte.
        bounds = {"key": start} if key else {"key": start, "range_end": start[:-1] + b"0"}
        return {name: b64encode(bound).decode() for name, bound in bounds.items()}

    def _item(self, pair: Any) -> tuple[str, Item]:
        key = b64decode(pair["key"]).decode(errors="replace").removeprefix(self._prefix)
        return key, Item(b64decode(pair.get("value", "")), pair["mod_revision"])

    def _swap(self, key: str, revision: str, operation: object) -> str | None:
        unchanged = {**self._range(key), "target": "MOD", "mod_revision": revision or 0}
        outcome = self._post("kv/txn", {"compare": [unchanged], "success": [operation]})
        return outcome["header"]["revision"] if outcome.get("succeeded") else None

    def _post(self, path: str, body: object) -> Any:
        return self._call(lambda client: client.post(client.get_url(path), json=body))

    def _call[T](self, action: Callable[[Etcd3Client], T]) -> T:
        turn = self._turn
        client = self._clients[turn]
        try:
            if self._settings.user and "Authorization" not in self._session.headers:
                login = {"name": self._settings.user, "password": self._password}
                token = client.post(client.get_url("auth/authenticate"), json=login)["token"]
                self._session.headers["Authorization"] = token
            return action(client)
        except (Etcd3Exception, requests.RequestException) as error:
            self._turn = (turn + 1) % len(self._clients)
            # Tokens expire, and a member that restarts forgets them.
            self._session.headers.pop("Authorization", None)
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> StagewireError:
        place, cause = self._settings.place, root_cause(error)
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            return SettingError(
                f"TLS with {place} failed: {cause}; "
                "see protocol, ca_cert, ssl_cert and ssl_cert_key in --rdzv-conf"
            )
        try:
            details = json.loads(getattr(error, "detail_text", ""))
            code, text = details["code"], details["message"]
        except (KeyError, TypeError, ValueError):
            return RendezvousError(str(cause) or getattr(error, "detail_text", "")[:200].strip())
        if code in (_INVALID_ARGUMENT, _PERMISSION_DENIED, _FAILED_PRECONDITION):
            return SettingError(
                f"{place} refuses: {text}; see user, password_file and etcd_prefix in --rdzv-conf"
            )
        return RendezvousError(text)


def _password(settings: Settings) -> str:
    if not settings.password_file:
        if password := os.environ.get("STAGEWIRE_ETCD_PASSWORD", "").strip("\r\n"):
            return password
        raise SettingError("an etcd user needs password_file, or STAGEWIRE_ETCD_PASSWORD")
    try:
        return Path(settings.password_file).expanduser().read_text("utf-8-sig").strip("\r\n")
    except (OSError, UnicodeError) as error:
        raise SettingError(f"cannot read etcd's password_file: {error}") from None


def _session(settings: Settings) -> requests.Session:
    paths = settings.ca_cert, settings.ssl_cert, settings.ssl_cert_key
    authority, certificate, key = map(os.path.expanduser, paths)
    for path in filter(None, (authority, certificate, key)):
        if not os.access(path, os.R_OK):
            raise SettingError(f"cannot read {path}, which --rdzv-conf names")
    session = requests.Session()
    # Clusters set http_proxy for the world outside, and ~/.netrc would replace the token.
    session.trust_env = False
    session.verify = authority or True
    session.cert = (certificate, key) if key else certificate or None
    return session


def connect(settings: Settings, secret: bytes, post: Post) -> RemoteStore:
    return RemoteStore(_Etcd(settings, call_timeout(settings)), post)


def survey(settings: Settings, secret: bytes, timeout: float) -> dict[str, dict[str, bytes]]:
    with closing(_Etcd(settings, timeout / len(settings.endpoints))) as etcd:
        for _ in settings.endpoints:
            try:
                items, _revision = etcd.snapshot("")
                break
            except RendezvousError as error:
                trouble = error
        else:
            raise RendezvousError(f"{settings.place} does not answer: {trouble}")
    jobs: dict[str, dict[str, bytes]] = defaultdict(dict)
    for path, item in items.items():
        job, _slash, key = path.rpartition("/")
        jobs[settings.run_id or unquote(job)][key] = item.value
    return jobs
