"""Forming groups: through Streams and init_rpc, at every kind of address, and failing to."""

import math
import os
import resource
import socket
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.distributed as dist

from stagewire import rpc
from stagewire.errors import AuthenticationError, JoinError
from stagewire.transport import Streams, joining
from stagewire.transport.plan import make_plan
from tests.jobs import results
from tests.transport.forger import Forger, dial_when_listening
from tests.transport.peers import (
    MIB,
    PATIENCE,
    address_of,
    eventually,
    group,
    in_thread,
    join,
    listening,
    memory,
)


def meet_by_streams(rank, size, init_method):
    others = [peer for peer in range(size) if peer != rank]
    with closing(join(rank, size, init_method)) as streams:
        for peer in others:
            streams.send(peer, rank)
        assert [streams.recv(peer, timeout=PATIENCE) for peer in others] == others


def my_rank():
    return rpc.get_worker_info().id


def start_rpc(name, rank, size, init_method="env://"):
    options = rpc.TensorPipeRpcBackendOptions(init_method=init_method)
    rpc.init_rpc(name, rank=rank, world_size=size, rpc_backend_options=options)


def meet_by_rpc(rank, size, init_method):
    start_rpc(f"w{rank}", rank, size, init_method)
    assert [rpc.rpc_sync(f"w{peer}", my_rank) for peer in range(size)] == list(range(size))
    rpc.shutdown()


@pytest.fixture(params=["env", "tcp", "file"])
def init_method(request, job, tmp_path):
    return {"env": "env://", "tcp": address_of(job), "file": f"file://{tmp_path}/job"}[
        request.param
    ]


def meet_repeatedly(rank, init_method):
    for meet in [meet_by_streams] * 4 + [meet_by_rpc] * 4 + [meet_by_streams, meet_by_rpc]:
        meet(rank, 3, init_method)


def test_groups_form_again_and_again_at_one_address(job, init_method, tmp_path):
    job.run(meet_repeatedly, 3, init_method)
    assert not list(tmp_path.iterdir())


def meet_around_a_process_group(rank, init_method):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    start_rpc(f"w{rank}", rank, 2, init_method)
    dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
    assert rpc.rpc_sync(f"w{1 - rank}", my_rank) == 1 - rank
    rpc.shutdown()
    for meet in meet_by_rpc, meet_by_streams, meet_by_rpc:
        meet(rank, 2, init_method)
    # A new group goes through torch's store, which must be none the worse.
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    dist.barrier()
    dist.destroy_process_group()
    return total.item()


def test_before_and_after_init_process_group_on_the_same_address(job, init_method):
    assert job.run(meet_around_a_process_group, 2, init_method) == [2, 2]


def test_under_torchrun(job, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\n"
        "from stagewire import rpc\n"
        "from stagewire.transport import Streams\n"
        "streams = Streams.join('test')\n"
        "rpc.init_rpc(f'w{streams.rank}')\n"
        "streams.send(1 - streams.rank, os.getpid())\n"
        "assert rpc.rpc_sync(1 - streams.rank, os.getpid) == streams.recv(1 - streams.rank)\n"
        "rpc.shutdown()\n"
        "os.write(1, b'met\\n')\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={job.port}", "--local-addr=127.0.0.1"]
    ended = subprocess.run([*command, script], capture_output=True, text=True, timeout=90)
    assert (ended.returncode, ended.stdout) == (0, "met\nmet\n"), ended.stderr


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_rank_0_may_come_last(address, tmp_path, monkeypatch, caplog, scheme):
    monkeypatch.setattr(joining, "_REPORT_EVERY", 0.02)
    place = address if scheme == "tcp" else f"file://{tmp_path}/job"
    early = [in_thread(meet_by_streams, rank, 3, place) for rank in (1, 2)]
    eventually(lambda: all(f"rank {r} is waiting for rank 0" in caplog.text for r in (1, 2)))
    meet_by_streams(0, 3, place)
    for rank in early:
        rank.result(PATIENCE)


def test_thirty_two_workers(job):
    assert job.run(meet_by_rpc, 32, 32, "env://") == [None] * 32


def test_a_rank_may_leave_at_once_while_others_are_slow_to_link(address, monkeypatch):
    visit = joining._Joining._visit

    def visit_slowly(self, card, host):
        time.sleep(0.3 if card.rank == 2 else 0)  # longer than rank 2 waits between checks
        visit(self, card, host)

    monkeypatch.setattr(joining._Joining, "_visit", visit_slowly)
    ranks = [in_thread(lambda rank: join(rank, 4, address).close(), rank) for rank in range(4)]
    assert [rank.exception(PATIENCE) for rank in ranks] == [None] * 4


@pytest.mark.parametrize("channel", ["shm", "tcp"])
def test_a_worker_that_dies_while_linking_fails_everyone_at_once(address, channel):
    ranks = [in_thread(join, rank, 4, address, timeout=math.inf) for rank in range(3)]
    with Forger() as last:
        last.introduce(address, rank=3, size=4)
        last.link(channel)
    assert all(isinstance(rank.exception(PATIENCE), JoinError) for rank in ranks)
    assert "rank 3" in str(ranks[0].exception())


def test_a_dial_that_a_crowded_listener_drops_is_repeated(address, monkeypatch):
    dial, dropped = joining.dial, []

    def drop_once(*args):
        if not dropped:
            dropped.append(True)
            raise ConnectionResetError
        return dial(*args)

    monkeypatch.setattr(joining, "dial", drop_once)
    with group(3, address) as ranks:
        assert dropped
        assert ranks[2].channel(1) == ("shm", "")


def fail_to_start_rpc(name, rank, size):
    with pytest.raises(JoinError) as caught:
        start_rpc(name, rank, size)
    rpc.shutdown()
    assert not listening()
    return str(caught.value)


@pytest.mark.parametrize(
    ("workers", "complaint"),
    [
        ([("a", 0, 2), ("a", 1, 2)], "names and ranks must be unique"),
        ([("a", 0, 3), ("b", 1, 3), ("b", 2, 3)], "names and ranks must be unique"),
        ([("a", 0, 3), ("b", 1, 3), ("c", 1, 3)], "names and ranks must be unique"),
        ([("a", 0, 2), ("b", 1, 3)], "has world_size=3, but rank 0 has 2"),
    ],
)
def test_a_conflict_is_explained_to_everyone(job, workers, complaint):
    errors = results([job.start(fail_to_start_rpc, *worker) for worker in workers])
    assert all(complaint in error for error in errors), errors


@pytest.mark.parametrize(
    "record", [None, ["", 5, 1, 2, None, 1], ["", "1", 1, 2, None, 1]], ids=str
)
def test_a_malformed_introduction_is_a_join_error(address, record):
    rank_0 = in_thread(join, 0, 2, address)
    with closing(dial_when_listening(address)) as connection:
        connection.send(record)
        with pytest.raises(JoinError, match="malformed"):
            rank_0.result(PATIENCE)


def test_a_busy_port_is_named(address):
    first = in_thread(join, 0, 2, address)
    eventually(listening)
    with pytest.raises(JoinError, match=f"cannot listen on {address.removeprefix('tcp://')}"):
        join(0, 2, address)
    join(1, 2, address).close()
    first.result(PATIENCE).close()


def test_a_timeout_names_who_is_missing(address, tmp_path):
    for place in address, f"file://{tmp_path}/job":
        with pytest.raises(JoinError, match=r"timed out.*ranks \[1, 2\]"):
            join(0, 3, place, timeout=0.05)
    with pytest.raises(JoinError, match=f"waiting for rank 0 .dialled {address[6:]}"):
        join(1, 3, address, timeout=0.05)


def test_a_file_left_by_an_earlier_run(tmp_path, monkeypatch):
    place = f"file://{tmp_path}/job"
    with pytest.raises(JoinError):
        join(1, 2, place, timeout=0.01)
    with monkeypatch.context() as patch:
        patch.setenv("STAGEWIRE_SECRET", "another")
        with pytest.raises(AuthenticationError, match=r"job\.stagewire is left over"):
            join(0, 2, place)
    with group(2, place) as ranks:
        assert ranks[0].channel(1) == ("shm", "")


def join_with_few_descriptors(spare):
    limit = len(os.listdir("/proc/self/fd")) + spare
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    try:
        join(0, 4).close()
    except JoinError as error:
        return f"`ulimit -n` from {limit}" in str(error) or str(error)
    return "joined"


@pytest.mark.parametrize("spare", [0, 2, 4, 6])
@pytest.mark.unsanitized  # the check of an object's type opens a pipe
def test_a_low_descriptor_limit_is_named(job, spare):
    for rank in 1, 2, 3:
        job.start(join, rank, 4)
    assert job.start(join_with_few_descriptors, spare).result() is True


def meet_with_a_useless_hostname(rank, init_method):
    resolve = socket.getaddrinfo

    def only_numbers(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    socket.gethostname = socket.getfqdn = lambda *_: "useless.invalid"
    socket.getaddrinfo = only_numbers
    meet_by_rpc(rank, 3, init_method)


def test_the_hostname_is_never_needed_on_one_machine(job, init_method):
    job.run(meet_with_a_useless_hostname, 3, init_method)


def test_the_advertised_address_is_dialled_and_shown(address, monkeypatch):
    connect, dialled, broken = socket.create_connection, set(), []

    def record(place, *args):
        dialled.add(place[0])
        if place[0] in broken:
            raise OSError("no route")
        return connect(place, *args)

    monkeypatch.setattr(socket, "create_connection", record)
    monkeypatch.setenv("STAGEWIRE_ADVERTISE", "127.0.0.2")
    with group(3, address):
        assert dialled == {"127.0.0.1", "127.0.0.2"}
    broken.append("127.0.0.2")
    for rank in [in_thread(join, rank, 3, address) for rank in range(3)]:
        with pytest.raises(JoinError, match=r"dialled 127\.0\.0\.2:\d+.*STAGEWIRE_ADVERTISE"):
            rank.result(PATIENCE)


def exchange_under_a_limit(rank, limited, limit):
    if rank == limited:
        value = memory("VmSize") + 2048 * MIB if limit == resource.RLIMIT_AS else 64 * MIB
        resource.setrlimit(limit, (value, value))
    with closing(join(rank)) as streams:
        streams.send(1 - rank, np.ones(MIB))
        assert streams.recv(1 - rank).all()
        return streams.channel(1 - rank)


@pytest.mark.parametrize("limited", [0, 1])
@pytest.mark.parametrize(
    ("limit", "why"),
    [(resource.RLIMIT_FSIZE, "File too large"), (resource.RLIMIT_AS, "Cannot allocate memory")],
)
def test_without_shared_memory_both_fall_back_to_tcp_and_say_why(job, limited, limit, why):
    for channel, reason in job.run(exchange_under_a_limit, 2, limited, limit):
        assert channel == "tcp"
        assert f"no shared memory at rank {limited}" in reason
        assert why in reason


def fail_to_join(rank):
    with pytest.raises(JoinError) as caught:
        join(rank)
    return str(caught.value)


def test_peers_that_allow_no_common_channel_say_so(job):
    allowed = enumerate(["shm", "tcp"])
    ranks = [job.start(fail_to_join, rank, env={"STAGEWIRE_CHANNELS": c}) for rank, c in allowed]
    assert all("have no channel" in error for error in results(ranks))


@pytest.mark.parametrize("name", ["STAGEWIRE_CHANNELS", "STAGEWIRE_SHM_BYTES"])
def test_a_bad_setting_is_reported_without_waiting_for_peers(address, monkeypatch, name):
    monkeypatch.setenv(name, "1g")
    with pytest.raises(ValueError, match=f"{name}.*'1g'"):
        join(0, 2, address)


@pytest.mark.parametrize(
    ("init_method", "rank", "complaint"),
    [
        ("http://host:1", 0, "must be env://"),
        ("tcp://host", 0, "tcp://HOST:PORT"),
        ("file://relative/path", 0, "ABSOLUTE"),
        ("env://", 0, "MASTER_ADDR is not set"),
        ("tcp://host:1", None, "has no rank"),
        ("tcp://host:1", 2, "outside a world of size 2"),
        ("tcp://host:1?rank=x", None, "whole number"),
    ],
)
def test_a_bad_address_or_rank(monkeypatch, init_method, rank, complaint):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match=complaint):
        make_plan("test", init_method, rank, 2)


def test_outside_a_job_there_is_one_rank_and_no_socket(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    streams = Streams.join("test")
    assert (streams.rank, streams.world_size, listening()) == (0, 1, [])
    with pytest.raises(ValueError, match="no stream to rank 1"):
        streams.send(1, None)
