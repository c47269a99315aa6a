"""Two hosts, played by network namespaces that a veth pair joins."""

import ctypes
import secrets
import socket
import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest

from stagewire.errors import PeerSilentError
from tests.jobs import results
from tests.transport.peers import MIB, PATIENCE, join

CLONE_NEWNET = 0x40000000
ADDRESSES = "192.0.2.1", "192.0.2.2"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=PATIENCE)


@pytest.fixture
def hosts():
    names = [f"stagewire-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as made:
        try:
            for name in names:
                ip(f"netns add {name}")
                made.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def move_to(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    socket.gethostname = lambda: "the-same-everywhere.invalid"


def exchange(host, rank, init_method):
    move_to(host)
    with closing(join(rank, 4, init_method)) as streams:
        others = [peer for peer in range(4) if peer != rank]
        for peer in others:
            streams.send(peer, np.full(MIB, rank, np.uint8))
        assert all((streams.recv(peer) == peer).all() for peer in others)
        return {peer: streams.channel(peer) for peer in others}


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_each_pair_gets_the_best_channel_that_works(job, hosts, tmp_path, scheme):
    place = f"tcp://{ADDRESSES[0]}:29500" if scheme == "tcp" else f"file://{tmp_path}/job"
    # A file tells nobody where rank 0 is, and the hostname is useless.
    advertise = {"STAGEWIRE_ADVERTISE": ADDRESSES[0]} if scheme == "file" else {}
    ranks = [
        job.start(exchange, hosts[rank % 2], rank, place, env={} if rank else advertise)
        for rank in range(4)
    ]
    for rank, channels in enumerate(results(ranks)):
        for peer, (channel, reason) in channels.items():
            apart = (rank - peer) % 2 == 1
            assert channel == ("tcp" if apart else "shm")
            assert ("different hosts" in reason) == apart


def lose_the_network(host, rank):
    move_to(host)
    with closing(join(rank, 2, f"tcp://{ADDRESSES[0]}:29500", peer_timeout=0.5)) as streams:
        if rank:
            streams.send(0, None)
        else:
            streams.recv(1)
            ip("link set wire down")
        with pytest.raises(PeerSilentError) as caught:
            streams.recv(1 - rank, timeout=PATIENCE)
        return str(caught.value)


def test_a_partition_is_noticed_on_both_sides(job, hosts):
    errors = results([job.start(lose_the_network, host, rank) for rank, host in enumerate(hosts)])
    assert all("frozen or unreachable" in error for error in errors)
