"""The Kubernetes back end: a ConfigMap for each key, so that a cluster needs nothing installed.

One kind of object serves for entries and board, because only a single watch keeps changes in order.
The service account needs the verbs in `VERBS` on ConfigMaps in its namespace.

Calls go through the client's `ApiClient`. Its typed `CoreV1Api` would take another 20 MB.
"""

import hashlib
import json
import os
import re
import ssl
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import urllib3
from kubernetes import client, config

from stagewire.elastic.rendezvous.events import RendezvousError
from stagewire.elastic.rendezvous.remote import WATCH_LIFE, RemoteStore, call_timeout, root_cause
from stagewire.elastic.rendezvous.settings import Endpoint, Settings
from stagewire.elastic.rendezvous.store import Item, Post
from stagewire.errors import SettingError, StagewireError

VERBS = ("get", "list", "watch", "create", "update", "delete")
LABEL = "stagewire/job"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_NOT_FOUND, _CONFLICT = 404, 409
_REFUSALS = {400, 401, 403, _NOT_FOUND, 413, 422}


class _ConfigMaps:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self._run_id = settings.run_id
        self._timeout = timeout
        configuration, self._namespace = _configure(settings)
        self._api: Any = client.ApiClient(configuration)
        url = urlsplit(configuration.host)
        self.endpoint = Endpoint(url.hostname or "", url.port or 443)
        # A run id may hold anything; names and labels may not.
        slug = re.sub("[^a-z0-9]+", "-", self._run_id.lower())[:24].strip("-")
        digest = hashlib.sha256(self._run_id.encode(errors="backslashreplace")).hexdigest()
        self._job = f"{slug or 'job'}-{digest[:12]}"

    def put(self, key: str, revision: str, value: bytes) -> str | None:
        name = self._name(key)
        body = {
            "metadata": {"name": name, "labels": {LABEL: self._job}, "resourceVersion": revision},
            "data": {"job": self._run_id},
            "binaryData": {"record": b64encode(value).decode()},
        }
        if revision:
            written = self._json("PUT", name, body=body, absent=(_NOT_FOUND, _CONFLICT))
        else:
            written = self._json("POST", body=body, absent=(_CONFLICT,))
        return _item(written)[1].revision if written else None

    def delete(self, key: str, revision: str) -> bool:
        body = {"preconditions": {"resourceVersion": revision}}
        return bool(
            self._json("DELETE", self._name(key), body=body, absent=(_NOT_FOUND, _CONFLICT))
        )

    def get(self, key: str) -> Item | None:
        found = self._json("GET", self._name(key), absent=(_NOT_FOUND,))
        return _item(found)[1] if found else None

    def listing(self, key: str) -> Any:
        # With no resourceVersion, a list is current; a cached one could be older than the last.
        return self._json("GET", query=self._selector(key))

    def snapshot(self, key: str) -> tuple[dict[str, Item], str]:
        listing = self.listing(key)
        return dict(map(_item, listing["items"])), listing["metadata"]["resourceVersion"]

    def watch(self, key: str, revision: str) -> urllib3.BaseHTTPResponse:
        query = {"watch": "true", "resourceVersion": revision, "timeoutSeconds": str(WATCH_LIFE)}
        response = self._send("GET", "", query | self._selector(key), None, WATCH_LIFE + 10)
        if response.status >= 300:
            raise self._explain(response.status, self._read(response))
        return response

    def changes(self, message: Any) -> Iterator[tuple[str, Item | None]]:
        if message["type"] == "ERROR":  # Such as 410, when the revision has expired.
            raise RendezvousError(f"the watch ended: {message['object'].get('message')}")
        key, item = _item(message["object"])
        yield key, None if message["type"] == "DELETED" else item

    def close(self) -> None:
        self._api.rest_client.pool_manager.clear()

    def _name(self, key: str) -> str:
        return f"stagewire-{self._job}-{key}"

    def _selector(self, key: str) -> dict[str, str]:
        if key:
            return {"fieldSelector": f"metadata.name={self._name(key)}"}
        return {"labelSelector": f"{LABEL}={self._job}" if self._run_id else LABEL}

    def _json(
        self,
        method: str,
        name: str = "",
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        absent: tuple[int, ...] = (),
    ) -> Any:
        response = self._send(method, name, query or {}, body, self._timeout)
        text = self._read(response)
        if response.status in absent:
            return None
        if response.status >= 300:
            raise self._explain(response.status, text)
        try:
            return json.loads(text)
        except ValueError:
            raise RendezvousError(f"the answer is not JSON: {text[:200]!r}") from None

    def _send(
        self, method: str, name: str, query: Mapping[str, str], body: object, patience: float
    ) -> urllib3.BaseHTTPResponse:
        try:
            request = self._api.param_serialize(
                method,
                "/api/v1/namespaces/{namespace}/configmaps" + (f"/{name}" if name else ""),
                path_params={"namespace": self._namespace},
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": "application/json"},
                body=body,
                auth_settings=["BearerToken"],
            )
            reply = self._api.call_api(*request, _request_timeout=(self._timeout, patience))
        except (client.ApiException, config.ConfigException, urllib3.exceptions.HTTPError) as error:
            cause = root_cause(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise SettingError(f"the Kubernetes API server is not trusted: {cause}") from None
            raise RendezvousError(str(cause)) from None
        response: urllib3.BaseHTTPResponse = reply.response
        return response

    def _read(self, response: urllib3.BaseHTTPResponse) -> str:
        try:
            return response.data.decode(errors="replace")
        except urllib3.exceptions.HTTPError as error:
            raise RendezvousError(str(root_cause(error))) from None

    def _explain(self, status: int, text: str) -> StagewireError:
        try:
            text = json.loads(text)["message"]
        except (KeyError, TypeError, ValueError):
            text = text[:200].strip()
        if status not in _REFUSALS:
            return RendezvousError(f"{text} ({status})")
        needs = f"; the job needs {', '.join(VERBS)} on configmaps in {self._namespace!r}"
        return SettingError(f"the Kubernetes API server refuses: {text}{needs * (status == 403)}")


def _item(found: Any) -> tuple[str, Item]:
    metadata, value = found["metadata"], found.get("binaryData", {}).get("record", "")
    return metadata["name"].rpartition("-")[2], Item(b64decode(value), metadata["resourceVersion"])


def _configure(settings: Settings) -> tuple[Any, str]:
    """The client's configuration, and the namespace."""
    configuration: Any = client.Configuration()
    loaders: Any = config
    path = settings.kubeconfig or os.environ.get("KUBECONFIG") or None
    try:
        if not (path or settings.context) and os.environ.get("KUBERNETES_SERVICE_HOST"):
            loaders.load_incluster_config(configuration)
            namespace = settings.namespace or _POD_NAMESPACE.read_text().strip()
        else:
            loaders.load_kube_config(path, settings.context or None, configuration, False)
            contexts, active = loaders.list_kube_config_contexts(path)
            active = next((c for c in contexts if c["name"] == settings.context), active)
            namespace = settings.namespace or active["context"].get("namespace", "default")
    except Exception as error:  # The loaders pass on whatever a malformed file makes them raise.
        raise SettingError(
            f"cannot find the way to the Kubernetes API server: {error}; "
            "run in a pod with a service account, or name a kubeconfig in --rdzv-conf"
        ) from None
    configuration.retries = False  # The protocol retries, and knows how much time there is.
    return configuration, namespace


def connect(settings: Settings, secret: bytes, post: Post) -> RemoteStore:
    return RemoteStore(_ConfigMaps(settings, call_timeout(settings)), post)


def survey(settings: Settings, secret: bytes, timeout: float) -> dict[str, dict[str, bytes]]:
    jobs: dict[str, dict[str, bytes]] = defaultdict(dict)
    try:
        with closing(_ConfigMaps(settings, timeout)) as maps:
            for found in maps.listing("")["items"]:
                key, item = _item(found)
                jobs[found.get("data", {}).get("job", "")][key] = item.value
    except RendezvousError as error:
        raise RendezvousError(f"{settings.place} does not answer: {error}") from None
    return jobs
