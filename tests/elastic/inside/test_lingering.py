"""torch's store lives in rank 0, and must serve the other ranks after rank 0's script has ended."""

import os
import signal

import pytest

from stagewire.elastic.agent.ports import reserve_port
from stagewire.elastic.messages import Exited, Stop
from tests.elastic.keeping import keeping as keeping

pytest.importorskip("torch")

START = """
import kit
import atexit, contextlib, os, signal, sys
import torch, torch.distributed as dist
dist.init_process_group("gloo")
def await_rank_0s_end():
    if kit.rank() == 0:
        atexit.register(lambda: open("ended", "w").close())
    else:
        open("ended").close()
"""

SECOND_GROUP_OUTLIVES_RANK_0 = """
dist.destroy_process_group()
dist.init_process_group("gloo")
dist.barrier()
await_rank_0s_end()
if kit.rank() == 1:
    dist.barrier(dist.new_group([1], use_local_synchronization=True))
    if os.fork() == 0:  # It keeps this rank's connection to the store.
        kit.forever()
    os._exit(0)
dist.destroy_process_group()
sys.exit()
"""

# The error comes only once rank 0 lingers, and the store must still be there then.
COLLECTIVE_WITHOUT_RANK_0 = """
if kit.rank() == 1:
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError:
        dist.distributed_c10d._get_default_store().add("alive", 1)
        os._exit(7)
"""

STOPPED_WHILE_IT_WAITS = """
if kit.rank() == 1:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(RuntimeError):
        dist.barrier()
    kit.tell()
    kit.forever()
unclosed = open("result", "w")
unclosed.write("kept")
"""


@pytest.fixture
def place(keeping):
    os.mkfifo(keeping.directory / "ended")
    with reserve_port() as port:
        yield {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
        }


def test_rank_0_stays_after_a_success_and_only_then(keeping, place):
    def script(source):  # The last line spares the template torch's lazy imports.
        return keeping.script(f"{START}{source}\n# sys.path")

    assert keeping.run(script(SECOND_GROUP_OUTLIVES_RANK_0), 2, env=place) == [0, 0]
    assert keeping.run(script(COLLECTIVE_WITHOUT_RANK_0), 2, env=place) == [0, 7]
    keeping.start(script(STOPPED_WHILE_IT_WAITS), 2, env=place)
    keeping.hear()
    keeping.send(Stop(signal.SIGTERM, 1e9))
    assert keeping.next(Exited).status == 0
    keeping.clear()
    assert (keeping.directory / "result").read_text() == "kept"
    failure = "dist.barrier()\nif kit.rank(): kit.forever()\nraise SystemExit(3)"
    keeping.start(script(failure), 2, env=place)
    assert keeping.next(Exited).status == 3


def test_a_cold_rank_0_stays_too(keeping, place):
    program = keeping.script(START + COLLECTIVE_WITHOUT_RANK_0, warm=False)
    assert keeping.run(program, 2, env=place) == [0, 7]
