"""Whole programs: `__main__`, the interpreter's exit, and absent packages."""

import os
import subprocess
import sys
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stagewire import rpc
from stagewire.errors import ClosedError
from tests.rpc.scenes import Tracked, alive, await_arrival, echo, on, on_w0, open_gate

PROLOGUE = """
import os, sys
from stagewire import rpc
rank = int(os.environ["RANK"])
"""


@pytest.fixture
def program(job, tmp_path):
    """Runs a script on two ranks, which must exit with 0 and print nothing to stderr."""

    def run(source, absent=(), size=2):
        script = tmp_path / "script.py"
        hide = f"import sys; sys.modules.update(dict.fromkeys({list(absent)}))"
        script.write_text(hide + PROLOGUE + textwrap.dedent(source))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(job.port), "WORLD_SIZE": str(size)}
        processes = [
            subprocess.Popen(
                [sys.executable, "-W", "error", script],
                env={**os.environ, **shared, "RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]
        try:
            outputs = [process.communicate(timeout=100) for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.communicate()
        assert [errors for _, errors in outputs] == [""] * size
        assert [process.returncode for process in processes] == [0] * size
        return outputs[0][0]

    return run


def test_everything_works_without_torch_and_main_travels_by_name(program):
    source = """
        import asyncio
        count = 0

        def increment():
            global count
            count += 1
            return count

        class Refusal(Exception):
            async def throw(self):
                raise self

        async def main():
            print(await rpc.rpc_async("w1", increment).then(lambda done: done.wait() * 10))
            try:
                await rpc.remote("w1", Refusal).rpc_async().throw()
            except Refusal:
                print("refused")

        rpc.init_rpc(f"w{rank}")
        if rank == 0:
            print([rpc.rpc_sync("w1", increment) for _ in range(3)], count)
            asyncio.run(main())
        outlives_the_group = rpc.remote(1 - rank, list)
        rpc.shutdown()
    """
    assert program(source, absent=["torch", "numpy"]) == "[1, 2, 3] 0\n40\nrefused\n"


def test_the_documented_uses_need_only_new_imports(program):
    source = """
        import torch
        from stagewire.rpc import RRef, functions

        @functions.async_execution
        def add_via(worker, x, y, z):
            return rpc.rpc_async(worker, torch.add, args=(x, y)).then(lambda f: f.wait() + z)

        class Batcher:
            def __init__(self):
                self.inputs, self.future = [], torch.futures.Future()

            @staticmethod
            @functions.async_execution
            def submit(rref, x):
                self = rref.local_value()
                self.inputs.append(x)
                if len(self.inputs) == 2:
                    self.future.set_result(sum(self.inputs))
                return self.future

        def plus_one(rref):
            return rref.to_here() + 1

        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=1, rpc_timeout=20)
        rpc.init_rpc(f"worker{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
        if rank == 0:
            ones, other = torch.ones(2), rpc.get_worker_info("worker1")
            print(rpc.rpc_sync("worker1", torch.add, args=(ones, 3)).tolist())
            first = rpc.rpc_async(other, torch.add, args=(ones, 3))
            print((first.wait() + rpc.rpc_async(1, min, args=(1, 2)).wait()).tolist())
            left, right = (rpc.remote("worker1", torch.add, args=(ones, n)) for n in (3, 1))
            print((left.to_here() + right.to_here()).tolist())
            print(left.rpc_sync().size(), left.rpc_async().sum().wait().item())
            print(left.remote().view(1, 2).to_here().shape)
            print(rpc.rpc_sync("worker1", plus_one, args=(RRef(ones),)).tolist())
            print(rpc.rpc_sync("worker1", add_via, args=("worker0", ones, 1, 1)).tolist())
            batcher = rpc.remote("worker1", Batcher)
            futures = [rpc.rpc_async("worker1", Batcher.submit, (batcher, x)) for x in (1, 2)]
            print(torch.futures.wait_all(futures))
        rpc.shutdown()
        assert sys.modules["torch.distributed.rpc"] is None
    """
    # torch imports its own RPC package, so that can be hidden only afterwards.
    hide = """
        import torch
        for name in [name for name in sys.modules if name.startswith("torch.distributed.rpc")]:
            sys.modules[name] = None
        vars(torch.distributed).pop("rpc", None)
        sys.modules["torch.distributed.rpc"] = None
    """
    assert program(hide.rstrip(" ") + source).splitlines() == [
        "[4.0, 4.0]",
        "[5.0, 5.0]",
        "[6.0, 6.0]",
        "torch.Size([2]) 8.0",
        "torch.Size([1, 2])",
        "[2.0, 2.0]",
        "[3.0, 3.0]",
        "[3, 3]",
    ]


# One import serves all the runs, and each still ends as a program does: by finalising Python.
MANY_EXITS = """
    import gc, threading
    {imports}
    started = threading.Event()

    {handler}
        started.set()
        {work}

    def main(rank):
        global rref, future
        rpc.init_rpc(f"w{{rank}}", rank=rank, world_size=2)
        rref = rpc.remote(1 - rank, list)
        rpc.barrier()
        future = rpc.rpc_async(1 - rank, handler)
        future.then(lambda done: done.wait())
        {linger}

    gc.freeze()
    for run in range({runs}):
        children = []
        for rank in 0, 1:
            if (pid := os.fork()) == 0:
                main(rank)
                sys.exit()
            children.append(pid)
        print(*(os.waitpid(pid, 0)[1] for pid in children), flush=True)
"""
BUSY = {
    "imports": "import torch",
    "work": "while True: torch.ones(200, 200) @ torch.ones(200, 200)",
    "linger": "started.wait()",
}


@pytest.mark.parametrize(
    ("runs", "parts"),
    [
        (100, {"imports": "", "handler": "def handler():", "work": "", "linger": ""}),
        (4, {**BUSY, "handler": "def handler():"}),
        (2, {**BUSY, "handler": "async def handler():"}),
    ],
    ids=["un-awaited", "busy in torch", "coroutine busy in torch"],
)
def test_returning_from_main_with_calls_in_flight_is_clean(program, runs, parts):
    assert program(MANY_EXITS.format(runs=runs, **parts), size=1) == "0 0\n" * runs


def test_a_forked_child_may_end_normally(program):
    source = """
        import warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        rpc.init_rpc(f"w{rank}")
        rref = rpc.remote(1 - rank, list)
        if (pid := os.fork()) == 0:
            sys.exit()
        print(os.waitpid(pid, 0)[1], rref.to_here())
        rpc.shutdown()
    """
    assert program(source) == "0 []\n"


def test_a_child_that_imports_the_script_again_cannot_take_its_rank(program):
    source = """
        import multiprocessing
        from stagewire.errors import StagewireError
        try:
            rpc.init_rpc("alone")
        except StagewireError as error:
            print(__name__, "if __name__" in str(error), flush=True)
        else:
            child = multiprocessing.get_context("spawn").Process()
            child.start()
            child.join()
            rpc.shutdown()
    """
    assert program(source, size=1) == "__mp_main__ True\n"


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = on("w1", torch.arange, 100_000).view(-1, 10_000)
        self.rref = rpc.remote("w1", Tracked)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with pytest.raises(ClosedError, match="forked child"):
            on("w1", echo)
        self.rref = None  # the parent's loan must stand
        return self.rows[index].clone()


@on_w0()
def test_data_loader_workers_fork_while_calls_run(channel):
    warnings.filterwarnings("ignore", ".*(fork|worker processes)")
    rows, stop = Rows(), threading.Event()

    def keep_calling():
        while not stop.is_set():
            assert rpc.rpc_async("w1", echo, (torch.ones(10_000),)).wait().all()
            open_gate("reached gate")

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(keep_calling)
        await_arrival()
        loader = torch.utils.data.DataLoader(rows, num_workers=2, multiprocessing_context="fork")
        try:
            epochs = [torch.cat(list(loader)).flatten() for _ in range(3)]
        finally:
            stop.set()
        calls.result()
    assert all(epoch.equal(torch.arange(100_000)) for epoch in epochs)
    assert rows.rref.rpc_sync().add() == on("w1", alive) == 1
