"""`elastic.launch`, from this process and from programs of their own."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from stagewire import elastic
from stagewire.errors import SettingError

CALLER = [sys.executable, "-c"]


@pytest.fixture
def light(monkeypatch):
    """Workers get torch ahead of time if the caller has it, which these tests need not wait for."""
    monkeypatch.delitem(sys.modules, "torch", raising=False)


def test_each_rank_returns_its_result_from_the_last_generation(light):
    @dataclass
    class Result:
        value: int

    def work(base, *, step):
        rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        assert restarts or not rank
        return Result(base + rank * step + restarts)

    results = elastic.launch(work, (100,), {"step": 10}, nproc_per_node=2, max_restarts=1)
    assert results == {0: Result(101), 1: Result(111)}


def test_a_caller_with_torch_gets_tensors_back():
    torch = pytest.importorskip("torch")
    results = elastic.launch(torch.ones(2).add, (1,), cold=True)
    assert results[0].tolist() == [2, 2]


def test_two_threads_of_a_caller_can_be_two_nodes(light, free_port):
    flags = {"nnodes": 2, "master_port": free_port(), "rdzv_conf": {"join_timeout": 60}}
    with ThreadPoolExecutor() as pool:
        nodes = pool.map(
            lambda n: elastic.launch(os.getenv, ["RANK"], node_rank=n, **flags), (0, 1)
        )
    assert list(nodes) == [{0: "0"}, {1: "1"}]


def test_a_failure_raises_with_the_workers_traceback(light):
    def divide():
        return 1 / (int(os.environ["RANK"]) - 1)

    with pytest.raises(elastic.JobFailedError, match=r"(?s)^rank 1 .*in divide.*Zero") as caught:
        elastic.launch(divide, nproc_per_node=2)
    assert caught.value.failures[0].rank == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"nproc_per_node": 0}, "above 0"), ({"lr": 3}, "unknown flag"), ({"module": 1}, "scripts")],
)
def test_bad_flags_raise(flags, message):
    with pytest.raises(SettingError, match=message):
        elastic.launch(print, **flags)


def test_a_script_needs_no_guard_and_its_functions_keep_their_globals_under_rpc(launch):
    source = """if True:
        import json, os
        from stagewire import elastic, rpc
        count = 0
        def increment():
            global count
            count += 1
            return count
        def work():
            rpc.init_rpc("worker" + os.environ["RANK"])
            counts = [rpc.rpc_sync(1, increment) for _ in range(3 * (os.environ["RANK"] == "0"))]
            rpc.shutdown()
            return counts
        print(json.dumps({"rank": 0, "counts": elastic.launch(work, nproc_per_node=2)[0]}))
    """
    caller = launch("", None, source, launcher=CALLER)
    assert (caller.finish(), caller.told) == (0, [{"rank": 0, "counts": [1, 2, 3]}]), caller.errors


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_keep_the_callers_arguments_and_can_spawn_its_definitions(launch, method):
    source = f"""
        import multiprocessing
        from stagewire import elastic
        class Data:
            size = 5
        def child(data):
            sys.exit(data.size + len(sys.argv))
        def work(data):
            process = multiprocessing.get_context("{method}").Process(target=child, args=(data,))
            process.start()
            process.join()
            return sys.argv[1:], process.exitcode
        tell(result=elastic.launch(work, [Data()])[0])
    """
    caller = launch("", source, "--lr", "0.1", launcher=[sys.executable], env={"RANK": "0"})
    assert caller.finish() == 0, caller.errors
    assert caller.told[0]["result"] == [["--lr", "0.1"], 8]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_caller(launch, number):
    source = """if True:
        import json, os, signal
        from stagewire import elastic
        def work():
            print(json.dumps({"rank": 0, "pid": os.getpid()}))
            signal.pause()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        elastic.launch(work)
    """
    caller = launch("", None, source, launcher=CALLER)
    (worker,) = caller.watch(caller.hear()[0]["pid"])
    caller.send(number)
    assert caller.process.wait(60) == -number
    assert worker.ended(within=30 if number == signal.SIGKILL else 0)
