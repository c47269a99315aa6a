"""Health and Prometheus metrics over HTTP, from threads that only read the agent's snapshots."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stagewire.elastic.agent.inspection import Snapshot
from stagewire.elastic.job import LaunchError

# Seconds that the agent may spend on one input before it counts as stuck.
_LONGEST_STEP = 60.0
_PHASES = ("waiting", "running", "stopping", "finished", "done")
_GAUGES = {
    "generation": "The latest generation that this node was in, or -1.",
    "nodes": "The nodes of that generation.",
    "world_size": "The workers of that generation.",
    "workers_running": "This node's live workers.",
}
_COUNTERS = {
    "restarts": "Restarts of the whole job after failures.",
    "resizes": "Regroupings because nodes came or went.",
    "worker_restarts": "Restarts of single workers on this node.",
}


class Monitor(Collector):
    def __init__(self, host: str, port: int, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._busy_since: float | None = None
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server = _Server(host, port, self, registry)
        except OSError as error:
            reason = f"cannot serve metrics on {host} port {port}: {error.strerror}"
            raise LaunchError(reason) from None
        self.port: int = self._server.server_address[1]
        # It sleeps until a request comes, or `close` wakes it.
        threading.Thread(target=self._server.serve_forever, args=(None,), daemon=True).start()

    def busy(self) -> None:
        self._busy_since = time.monotonic()

    def idle(self, snapshot: Snapshot) -> None:
        self._snapshot, self._busy_since = snapshot, None

    def check(self, path: str) -> tuple[HTTPStatus, str]:
        since, phase = self._busy_since, self._snapshot["phase"]
        if path not in ("/", "/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, "see /healthz, /readyz and /metrics"
        if since is not None and time.monotonic() - since > _LONGEST_STEP:
            return HTTPStatus.SERVICE_UNAVAILABLE, "stuck"
        # A node that has finished still has its place in the group.
        if path == "/readyz" and phase not in ("running", "finished"):
            return HTTPStatus.SERVICE_UNAVAILABLE, phase
        return HTTPStatus.OK, phase

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        phases = GaugeMetricFamily("stagewire_phase", "What the agent is doing.", labels=["phase"])
        for phase in _PHASES:
            phases.add_metric([phase], phase == snapshot["phase"])
        yield phases
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"stagewire_{name}", meaning, snapshot[name])
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"stagewire_{name}", meaning, snapshot[name])

    def close(self) -> None:
        self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.shutdown()
        self._server.server_close()


# Not `HTTPServer`, which looks the host's name up.
class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, monitor: Monitor, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.monitor = monitor
        super().__init__((host, port), _Handler.factory(registry))

    def handle_error(self, *_: Any) -> None:
        """A probe that hangs up early is no news for the job's log."""


class _Handler(MetricsHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        if (path := self.path.partition("?")[0]) == "/metrics":
            return super().do_GET()
        status, text = self.server.monitor.check(path)
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
        return None
