import shutil
import subprocess

import pytest

from stagewire.elastic.system import descendants


@pytest.fixture
def child(tmp_path):
    # The name is there to upset a careless reading of /proc/PID/stat.
    program = tmp_path / "a) Z 1 (b"
    program.symlink_to(shutil.which("sh"))
    command = [program, "-c", "echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def test_a_child_is_found_unless_spared(child):
    assert child.pid in [process.pid for process in descendants.descendants()]
    assert child.pid not in [process.pid for process in descendants.descendants({child.pid})]


def test_a_process_that_will_not_die_is_named_in_bounded_time(child, monkeypatch):
    monkeypatch.setattr(descendants, "send_signal", lambda *_: None)
    assert child.pid in descendants.kill_descendants(timeout=0.01)
