"""barrier and all_gather."""

import pytest
import torch

from stagewire import rpc
from stagewire.errors import CallTimeoutError
from tests.rpc.scenes import Tracked, await_all_freed, on, on_w0

arrived = []


def arrive(round):
    arrived.append(round)


def gather_and_meet(rank):
    for round in range(20):
        values = rpc.all_gather(torch.tensor([rank, round]))
        assert [(name, value.tolist()) for name, value in values.items()] == [
            (f"w{other}", [other, round]) for other in range(3)
        ]
        on("w0", arrive, round)
        rpc.barrier()
        assert on("w0", count_arrivals, round) == 3
    if rank:
        assert rpc.all_gather(rank, {"w2", 1}) == {"w1": 1, "w2": 2}
    rrefs = rpc.all_gather(rpc.RRef(rank))
    return [rref.to_here() for rref in rrefs.values()]


def count_arrivals(round):
    return arrived.count(round)


def test_all_or_some_workers_meet(job, channel):
    assert job.run_rpc(gather_and_meet, 3) == [[0, 1, 2]] * 3


@on_w0(size=3)
def test_a_caller_must_name_itself_and_real_workers():
    with pytest.raises(ValueError, match="must be among"):
        rpc.barrier(["w1", "w2"])
    with pytest.raises(RuntimeError, match="no worker 'w9'"):
        rpc.barrier(["w0", "w9"])
    assert rpc.all_gather(1, ["w0"]) == {"w0": 1}


@on_w0()
def test_a_round_that_timed_out_neither_spoils_the_next_nor_leaks():
    with pytest.raises(CallTimeoutError, match=r"'w1'.* to call barrier or all_gather"):
        rpc.all_gather("early", timeout=0.01)
    assert on("w1", lambda: rpc.all_gather(rpc.RRef(Tracked()))["w0"]) == "early"
    theirs = rpc.rpc_async("w1", rpc.all_gather, (1,))
    assert rpc.all_gather(0) == theirs.wait() == {"w0": 0, "w1": 1}
    await_all_freed("w0", "w1")
