"""Where a job meets and on what terms, read from the flags that torchrun has for it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stagewire.addresses import join_host_port
from stagewire.errors import SettingError

DEFAULT_PORT = 29400
#: So many members' records fit in one Kubernetes object. Further nodes wait as spares.
MOST_NODES = 2000


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return join_host_port(self.host, self.port)


@dataclass(frozen=True)
class Settings:
    """The default is a job on one node, which opens no socket and needs no secret."""

    #: "local", "embedded", "etcd" or "kubernetes".
    backend: str = "local"
    endpoints: tuple[Endpoint, ...] = ()
    run_id: str = "none"
    # The nodes of a job must agree on these three, and on whether they have fixed ranks.
    min_nodes: int = 1
    max_nodes: int = 1
    max_restarts: int = 0
    node_rank: int | None = None

    # The rest is `--rdzv-conf`. Times are in seconds.
    #: How long a node waits for the back end to appear, and for a group. Spares wait for ever.
    join_timeout: float = 600.0
    #: How long after the latest arrival a group with room for more is formed.
    last_call_timeout: float = 5.0
    #: How long a back end that once answered may be gone.
    read_timeout: float = 30.0
    #: How long an agent that hosts the service stays for the other nodes to stop.
    close_timeout: float = 30.0
    keep_alive_interval: float = 2.0
    keep_alive_max_attempt: int = 6
    #: Whether this agent hosts the embedded service. None: if the endpoint is this machine.
    is_host: bool | None = None

    protocol: str = "http"
    ca_cert: str = ""
    ssl_cert: str = ""
    ssl_cert_key: str = ""
    user: str = ""
    password_file: str = ""
    etcd_prefix: str = "/stagewire"

    namespace: str = ""
    kubeconfig: str = ""
    context: str = ""

    @property
    def lease(self) -> float:
        """How long a node's workers may run on after its last heartbeat that was answered."""
        if self.backend == "local":  # No other node could go on without it.
            return math.inf
        return self.keep_alive_interval * self.keep_alive_max_attempt

    @property
    def place(self) -> str:
        """The back end, for messages."""
        if self.backend == "kubernetes":
            return "the Kubernetes API server"
        name = "etcd" if self.backend == "etcd" else "the rendezvous"
        return f"{name} at {','.join(map(str, self.endpoints))}" if self.endpoints else name


def parse_settings(
    *,
    backend: str = "",
    endpoint: str = "",
    conf: str = "",
    run_id: str = "",
    min_nodes: int = 1,
    max_nodes: int = 1,
    max_restarts: int = 0,
    node_rank: int | None = None,
) -> Settings:
    """Takes the texts of `--rdzv-backend`, `-endpoint`, `-conf` and `-id`; empty means not given.

    Ranks are fixed under `static`, where `node_rank` defaults to 0 and the caller passes the
    master's address and port as the endpoint if there is no other. They are also fixed when a
    `node_rank` comes with no back end named and one number of nodes. Otherwise `node_rank` is
    ignored, as under torchrun. One node with no endpoint, port 0 or a fixed rank gets the back end
    "local". Raises `SettingError`.
    """
    name = backend.strip().lower()
    if (kind := _BACKENDS.get(name)) is None:
        raise SettingError(
            f"--rdzv-backend {backend!r} is unknown; "
            "expected embedded (or c10d, or static), etcd or kubernetes"
        )
    if not 1 <= min_nodes <= min(max_nodes, MOST_NODES):
        raise SettingError(f"--nnodes needs 1 <= MIN <= MAX, with MIN at most {MOST_NODES}")
    options = _parse_conf(conf, kind)
    if name == "static" or (not name and node_rank is not None and min_nodes == max_nodes):
        node_rank = node_rank or 0
        if min_nodes != max_nodes:
            raise SettingError(
                "fixed node ranks need one number for --nnodes; use c10d for a range"
            )
        if node_rank >= max_nodes:
            raise SettingError(f"--node-rank {node_rank} must be below --nnodes, {max_nodes}")
    else:
        node_rank = None

    if kind == "etcd":
        secure = "https://" in endpoint.lower() or {"ca_cert", "ssl_cert"} & options.keys()
        options.setdefault("protocol", "https" if secure else "http")
    if kind != "embedded":
        options.setdefault("read_timeout", 120.0)  # They are expected back.
    endpoints = tuple(
        parse_endpoint(part, 2379 if kind == "etcd" else DEFAULT_PORT)
        for part in endpoint.split(",")
        if part.strip()
    )
    usable = bool(endpoints) and all(port for _, port in endpoints)
    if kind == "embedded" and max_nodes == 1 and (not usable or node_rank is not None):
        kind, endpoints = "local", ()
    elif kind == "kubernetes":
        if endpoints:
            raise SettingError(
                "the kubernetes back end takes no --rdzv-endpoint; it uses the pod's service "
                "account, or a kubeconfig"
            )
    elif not usable:
        raise SettingError("the nodes need a place to meet: give each --rdzv-endpoint HOST:PORT")
    elif kind == "embedded" and len(endpoints) > 1:
        raise SettingError("only the etcd back end takes several endpoints")
    if len(run_id := run_id.strip() or "none") > 256:
        raise SettingError("--rdzv-id may have 256 characters at most")
    return Settings(
        kind, endpoints, run_id, min_nodes, max_nodes, max_restarts, node_rank, **options
    )


def parse_endpoint(text: str, default_port: int = DEFAULT_PORT) -> Endpoint:
    """`HOST`, `HOST:PORT`, `[IPV6]:PORT` or a bare IPv6 address. A URL's scheme is dropped."""
    bare = re.sub(r"(?i)^(https?|tcp)://", "", text.strip()).rstrip("/")
    match = re.fullmatch(r"([\w.-]+)(?::([0-9]{1,5}))?", bare, re.ASCII)
    if not match and (
        match := re.fullmatch(r"\[(.+)\](?::([0-9]{1,5}))?", bare) or re.fullmatch(r"(.+)()", bare)
    ):
        from ipaddress import IPv6Address

        try:
            IPv6Address(match[1])
        except ValueError:
            match = None
    if not match or (port := int(match[2] or default_port)) > 65535:
        raise SettingError(f"{text!r} is no endpoint; expected HOST, HOST:PORT or [IPV6]:PORT")
    return Endpoint(match[1], port)


def _number(least: float, kind: type[float] = float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if not least <= number <= 1e9:
            raise ValueError(f"{'a whole' if kind is int else 'a'} number from {least:g} to 1e9")
        return number

    return parse


def _one_of(choices: dict[str, object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(" or ".join(list(choices)[:2]))
        return choices[text.lower()]

    return parse


_BACKENDS = {
    **dict.fromkeys(["", "embedded", "c10d", "static"], "embedded"),
    **dict.fromkeys(["etcd", "etcd-v2"], "etcd"),
    "kubernetes": "kubernetes",
}
_TRUTH: dict[str, object] = {
    word: index % 2 == 0
    for index, word in enumerate(["true", "false", "1", "0", "yes", "no", "t", "f", "y", "n"])
}
_COMMON: dict[str, Callable[[str], object]] = {
    "join_timeout": _number(0.01),
    "last_call_timeout": _number(0),
    "read_timeout": _number(0.01),
    "close_timeout": _number(0),
    "keep_alive_interval": _number(0.01),
    "keep_alive_max_attempt": _number(2, int),
}
_OPTIONS: dict[str, dict[str, Callable[[str], object]]] = {
    "embedded": {"is_host": _one_of(_TRUTH)},
    "etcd": {
        "protocol": _one_of({"http": "http", "https": "https"}),
        **dict.fromkeys(["ca_cert", "ssl_cert", "ssl_cert_key", "user", "password_file"], str),
        "etcd_prefix": str,
    },
    "kubernetes": dict.fromkeys(["namespace", "kubeconfig", "context"], str),
}
# torchrun's back ends spell the same settings in several ways.
_ALIASES = {
    "timeout": "join_timeout",
    "cacert": "ca_cert",
    "cert": "ssl_cert",
    "key": "ssl_cert_key",
}
# These tune parts of torchrun that have no counterpart, and cannot change what a job does.
_WITHOUT_EFFECT = {"heartbeat_timeout", "rank", "store_type", "use_libuv"}


def _parse_conf(conf: str, backend: str) -> dict[str, Any]:
    known = _COMMON | _OPTIONS[backend]
    options = {}
    for pair in filter(str.strip, re.split("[,;]", conf)):
        key, _, value = map(str.strip, pair.partition("="))
        name = key.lower().replace("-", "_")
        name = _ALIASES.get(name, name)
        if (name, value.lower()) == ("store_type", "file"):
            raise SettingError("--rdzv-conf store_type=file is not supported; give a HOST:PORT")
        if name in _WITHOUT_EFFECT:
            continue
        if name not in known:
            raise SettingError(
                f"--rdzv-conf has no {key!r} for the {backend} back end; it has {', '.join(known)}"
            )
        try:
            if not value:
                raise ValueError("a value, as in KEY=VALUE")
            options[name] = known[name](value)
        except ValueError as error:
            raise SettingError(f"--rdzv-conf {key}={value!r}: expected {error}") from None
    return options
