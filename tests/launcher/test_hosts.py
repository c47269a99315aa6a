"""Agents on hosts of their own: network namespaces on a switch, each with a useless host name."""

import secrets
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.launcher.launch import NAMELESS, OBEY, heard, succeed
from tests.transport.test_hosts import ip

ADDRESSES = "192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"
# As on many a fresh machine, the host's name resolves to loopback.
RENAME = """
import os, socket, sys
socket.sethostname("localhost")
os.execv(sys.argv[1], sys.argv[1:])
"""


class Network:
    def __init__(self, launch, made):
        self._launch = launch
        self._switch, *self._hosts = (f"stagewire-{secrets.token_hex(4)}" for _ in range(5))
        for name in self._switch, *self._hosts:
            ip(f"netns add {name}")
            made.callback(ip, f"netns delete {name}")
        ip(f"-n {self._switch} link add switch up type bridge")
        for index, (host, address) in enumerate(zip(self._hosts, ADDRESSES, strict=True)):
            ip(f"-n {host} link add wire type veth peer name port{index} netns {self._switch}")
            ip(f"-n {self._switch} link set port{index} master switch up")
            ip(f"-n {host} address add {address}/24 dev wire")
            ip(f"-n {host} link set wire up")
            ip(f"-n {host} link set lo up")

    def start(self, index, flags, source, **options):
        """Host 0 coordinates. Its own name for itself is loopback there, too."""
        enter = [*self.inside(index), "unshare", "--uts"]
        coordinator = ADDRESSES[0] if index else "127.0.1.1"
        agent = [sys.executable, "-c", RENAME, sys.executable, "-c", NAMELESS, coordinator]
        flags += " --rdzv-endpoint trainer.service.invalid"
        return self._launch(flags, source, launcher=[*enter, *agent], **options)

    def inside(self, index=None):
        """What runs a command on that host, or at the switch."""
        return ["ip", "netns", "exec", self._switch if index is None else self._hosts[index]]

    def address_the_switch(self):
        ip(f"-n {self._switch} address add 192.0.2.254/24 dev switch")
        ip(f"-n {self._switch} link set lo up")
        return "192.0.2.254"

    def connect(self, index, connected):
        """Packets vanish at the switch, so the host's own link stays up."""
        ip(f"-n {self._switch} link set port{index} {'master switch' if connected else 'nomaster'}")


@pytest.fixture
def network(launch, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with ExitStack() as made:
        try:
            network = Network(launch, made)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        yield network


def test_ddp_fsdp_rpc_and_a_pipeline_need_no_names_or_interface_variables(network):
    pytest.importorskip("torch")
    imports = "torch, torch.distributed.fsdp, stagewire.pipeline, stagewire.rpc"
    source = """
        from torch.distributed.fsdp import fully_shard
        from stagewire import rpc
        from stagewire.pipeline import Pipeline
        def ones():
            layer = torch.nn.Linear(1, 2, bias=False)
            torch.nn.init.ones_(layer.weight)
            return layer
        x = torch.tensor([[RANK + 1.0]])
        torch.distributed.init_process_group("gloo")
        ddp, fsdp = torch.nn.parallel.DistributedDataParallel(ones()), fully_shard(ones())
        ddp(x).sum().backward()
        fsdp(x).sum().backward()
        rpc.init_rpc(f"worker{RANK}")
        pipe = Pipeline(torch.nn.Sequential(ones(), torch.nn.ReLU()),
                        microbatches=1, loss_fn=torch.nn.functional.mse_loss)
        tell(ddp=ddp.module.weight.grad.sum().item(),
             fsdp=fsdp.weight.grad.full_tensor().sum().item(),
             peer=rpc.rpc_sync(1 - RANK, os.getenv, ("RANK",)),
             loss=float(pipe.step(torch.ones(1, 1), target=torch.full((1, 2), 3.0))))
        rpc.shutdown()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    nodes = [
        network.start(rank, f"--nnodes 2 --node-rank {rank}", source, imports=imports)
        for rank in range(2)
    ]
    assert heard(nodes, "ddp", "fsdp", "peer", "loss") == [(3, 3, "1", 4), (3, 3, "0", 4)]
    assert [node.finish() for node in nodes] == [0, 0], [node.errors for node in nodes]


def test_a_node_that_is_cut_off_stops_before_the_others_go_on_and_rejoins_later(network):
    conf = "last_call_timeout=1e6,keep_alive_interval=0.5,keep_alive_max_attempt=5"
    flags = f"--nnodes 2:3 --shutdown-timeout 1e9 --rdzv-conf {conf}"
    stubborn = "\n    signal.signal(signal.SIGTERM, signal.SIG_IGN)" + OBEY
    *others, outcast = (network.start(n, flags, stubborn if n == 2 else OBEY) for n in range(3))
    assert heard(others, "size") == [(3,)] * 2
    (worker,) = outcast.watch(outcast.hear()[0]["pid"])

    network.connect(2, False)
    assert heard(others, "size", "generation") == [(2, 1)] * 2
    assert worker.ended()
    network.connect(2, True)
    nodes = [*others, outcast]
    assert heard(nodes, "size", "generation", "restarts") == [(3, 2, 0)] * 3
    succeed(nodes)
    assert "lost touch with the rendezvous" in outcast.errors
