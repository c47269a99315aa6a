"""Two processes that run one scenario after another: starting CUDA takes seconds."""

import gc
import os
import threading
import traceback
from contextlib import closing, contextmanager
from dataclasses import dataclass

from stagewire import rpc
from tests.gpu import kits
from tests.jobs import PATIENCE, Job, context
from tests.transport.peers import eventually, join

CHANNELS = "ipc", "nccl", "staging"


@dataclass(frozen=True)
class Setup:
    kit: str  # the library that makes the arrays
    library: str | None = None  # the stand-in driver, unless it runs on a card
    hooks: str | None = None  # what torch needs to run on that

    def start(self, job, function, rank, *args, channels="", env=None):
        environment = {
            "STAGEWIRE_CHANNELS": channels,
            # NCCL refuses two ranks on one card, unless it takes them for two hosts.
            "NCCL_HOSTID": f"host{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            # Streams that share a hardware queue would share a stall.
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        }
        return job.start(_main, self, function, rank, args, env=environment | (env or {}))

    def start_both(self, job, function, *args, **options):
        return [self.start(job, function, rank, *args, **options) for rank in range(2)]


def _main(setup, function, rank, args):
    kits.install(setup.kit, setup.library, setup.hooks)
    return function(rank, *args)


@contextmanager
def streams_of(rank, device="cuda:0"):
    with closing(join(rank)) as streams:
        streams.use_device(device)
        yield streams


@contextmanager
def rpc_of(rank, device_map=None, **options):
    """Worker w0 maps its devices to those of w1, which configures nothing."""
    if rank == 0:
        options["device_maps"] = {"w1": {0: 0} if device_map is None else device_map}
    settings = rpc.TensorPipeRpcBackendOptions(**options)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=settings)
    yield None
    rpc.shutdown()


def await_teardown():
    """Closed lanes free their buffers on threads of their own."""
    eventually(lambda: not any(t.name == "stagewire-gpu" for t in threading.enumerate()))


def _serve(rank, connect, pipes):
    with connect(rank) as connection:
        while task := pipes[rank].recv():
            try:
                if connection:
                    task[0](connection, *task[1:])
                elif rank == 0:
                    task[0](*task[1:])
                gc.collect(0)
                pipes[rank].send("")
            except BaseException:
                pipes[rank].send(f"rank {rank}:\n{traceback.format_exc()}")
                os._exit(1)


class Session:
    """Over streams, both ranks run each scenario. Over RPC, w0 does. A failure brings new ones."""

    def __init__(self, setup, connect, channels, apart=False):
        """Ranks that are `apart` each see another card."""
        self._recipe, self._job = (setup, connect, channels, apart), None

    def run(self, scenario, *args):
        if self._job is None:
            setup, connect, channels, apart = self._recipe
            cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
            cards = "01" if setup.library else cards
            envs = [{"CUDA_VISIBLE_DEVICES": cards[rank]} if apart else {} for rank in range(2)]
            self._job = Job()
            self._pipes, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
            self._ranks = [
                setup.start(self._job, _serve, rank, connect, theirs, channels=channels, env=env)
                for rank, env in enumerate(envs)
            ]
            for pipe in theirs:
                pipe.close()
        failures = []
        for pipe in self._pipes:
            pipe.send((scenario, *args))
        for pipe, rank in zip(self._pipes, self._ranks, strict=True):
            try:
                if not pipe.poll(3 if any(failures) else PATIENCE):
                    rank.result(0)
                failures.append(pipe.recv())
            except (EOFError, ConnectionError):
                failures.append(_failure_of(rank))
            except AssertionError as failure:
                failures.append(str(failure))
        if any(failures):
            self._job.close()
            self._job = None
        assert not any(failures), "\n".join(failures)

    def close(self):
        if self._job:
            with closing(self._job):
                for pipe in self._pipes:
                    pipe.send(None)
                for rank in self._ranks:
                    rank.result()


def _failure_of(process):
    try:
        process.result()
    except AssertionError as failure:
        return str(failure)
    return "it ended early"
