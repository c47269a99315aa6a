"""Ray's actors and compiled graphs in the shape of an `rpc` module: an actor for each worker."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks import handlers
from benchmarks.networks import require_isolation

require_isolation()
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this makes a node's address loopback
    RAY_USAGE_STATS_ENABLED="0",
    RAY_AUTH_MODE="disabled",
    # Off by default. Without it Ray pickles tensors as torch does, several times slower.
    RAY_ENABLE_ZERO_COPY_TORCH_TENSORS="1",
)

import ray  # noqa: E402
import ray.cluster_utils  # noqa: E402
import ray.dag  # noqa: E402


class Actors:
    name, raises = handlers.ACTORS, (ValueError,)
    wait_all = staticmethod(ray.get)

    def __init__(self, actors: dict[str, Any]) -> None:
        self.actors = actors

    def rpc_async(self, to: str, func: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        actor = self.actors["async" if func is handlers.echo_in_loop else to]
        return getattr(actor, func.__name__).remote(*args)

    def rpc_sync(self, to: str, func: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        return ray.get(self.rpc_async(to, func, args))

    awaitable = rpc_async

    @contextmanager
    def graph(self, callees: list[str], value: object) -> Iterator[Callable[[], object]]:
        """Has each of `callees` echo `value`. They spin for as long as the graph exists."""
        with ray.dag.InputNode() as given:
            nodes = [self.actors[callee].echo.bind(given) for callee in callees]
        graph = (ray.dag.MultiOutputNode(nodes) if nodes[1:] else nodes[0]).experimental_compile()
        try:
            yield lambda: ray.get(graph.execute(value))
        finally:
            graph.teardown()


def _meet(actors: dict[str, Any]) -> None:
    handlers.libraries[handlers.ACTORS] = Actors(actors)


def _actor_class(*functions: Callable[..., Any], **options: Any) -> Any:
    methods = {func.__name__: staticmethod(func) for func in functions}
    return ray.remote(num_cpus=0, **options)(type("Worker", (), methods))


class _AsyncWorker:
    async def echo_in_loop(self, value: object = None) -> object:
        return value


@contextmanager
def cluster(size: int, apart: bool, reentrant: bool) -> Iterator[Actors]:
    """If `apart`, callees are on a second node, so that large values go over TCP too.

    `reentrant` actors serve calls while they make their own, on a second thread.
    """
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.environ["RAY_TMPDIR"] = directory
        if reentrant:  # groups send no tensors, and the option has each actor import torch
            os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = "0"
        # Its daemons die with this process, even if that is killed.
        nodes = ray.cluster_utils.Cluster(shutdown_at_exit=True, enable_token_auth=False)
        stack.callback(nodes.shutdown)
        node = {"num_cpus": os.cpu_count(), "object_store_memory": 4 << 30}
        nodes.add_node(**node, resources={"near": 1}, include_dashboard=False)
        if apart:
            nodes.add_node(**node, resources={"far": 1})
        ray.init(nodes.address, log_to_driver=False, logging_level="ERROR")
        stack.callback(ray.shutdown)
        near, far = ({place: 0.01} for place in ("near", "far" if apart else "near"))
        worker = _actor_class(*handlers.SERVED, _meet, max_concurrency=1 + reentrant)
        actors = {
            f"w{n}": worker.options(resources=far if n else near).remote() for n in range(size)
        }
        ray.get([actor._meet.remote(actors) for actor in actors.values()])
        if not reentrant:
            actors["async"] = ray.remote(num_cpus=0, resources=far)(_AsyncWorker).remote()
        yield Actors(actors)
