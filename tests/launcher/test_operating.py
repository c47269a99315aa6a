"""Looking at a job from outside: status, health, metrics and events. And the doctor."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stagewire.launcher import doctor
from stagewire.launcher.cli import main
from tests.launcher.launch import OBEY, heard, succeed
from tests.servers import fetch

FAIL_ONCE = '\n    if (GENERATION, RANK) == (0, 1): gate(); raise ValueError("\\x1b[2Jbad")'


def test_status_shows_a_job_on_one_node_and_its_last_failure(launch, capfd):
    run_id = secrets.token_hex(4)
    source = FAIL_ONCE + "\n    GENERATION or forever()" + OBEY
    job = launch(f"--nproc-per-node 2 --max-restarts 1 --rdzv-id {run_id}", source)
    job.open_gate()
    pids = [pid for (pid,) in heard([job], "pid", workers=2)]

    known = []
    while len(known) < len(pids):  # A worker may speak before the agent has heard of its start.
        assert main(["status", "--json", "--rdzv-id", run_id]) == 0
        (status,) = json.loads(capfd.readouterr().out)
        known = [worker["pid"] for worker in status["agents"][0]["workers"]]
    assert known == pids
    assert (status["phase"], status["generation"], status["restarts"]) == ("running", 1, 1)
    assert main(["status", "--rdzv-id", run_id]) == 0
    text = capfd.readouterr().out
    assert f"node 0: {os.uname().nodename} (127.0.0.1), ranks 0, 1" in text
    assert "last failure: rank 1 " in text
    assert r"    ValueError: \x1b[2Jbad" in text

    succeed([job], workers=2)
    assert main(["status", "--rdzv-id", run_id]) == 1
    assert "has no job" in capfd.readouterr().err


def test_health_and_metrics_follow_the_job(launch, free_port):
    port, flags = free_port(), f"--nnodes 2 --master-port {free_port()} --max-restarts 1"
    url = f"http://127.0.0.1:{port}"
    first = launch(f"{flags} --metrics-port {port}", OBEY)
    first.await_message("1 of the 2 nodes")
    assert fetch(f"{url}/healthz") == (200, "waiting\n")
    assert fetch(f"{url}/readyz") == (503, "waiting\n")
    nodes = [first, launch(f"{flags} --node-rank 1", OBEY)]
    heard(nodes, "rank")
    nodes[1].fail_a_worker()
    heard(nodes, "rank")

    def metrics():
        families = text_string_to_metric_families(fetch(f"{url}/metrics")[1])
        return {s.name: s.value for family in families for s in family.samples}

    with socket.create_connection(("127.0.0.1", port)):  # An idle client is in nobody's way.
        while (now := metrics())["stagewire_generation"] < 1 or not now[
            "stagewire_workers_running"
        ]:
            time.sleep(0.01)
        assert fetch(f"{url}/readyz") == (200, "running\n")
        assert (now["stagewire_restarts_total"], now["stagewire_world_size"]) == (1, 2)
        succeed(nodes)


def test_a_busy_metrics_port_fails_before_any_worker_starts(launch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        job = launch("", "tell()", env={"TORCHELASTIC_HEALTH_CHECK_PORT": str(port)})
        assert (job.finish(), job.told) == (1, [])
    assert f"port {port}: Address already in use" in job.errors


def test_an_idle_agent_on_one_node_does_not_spin(launch):
    job = launch("--metrics-port 0", OBEY)
    job.hear()

    def ticks():
        fields = Path(f"/proc/{job.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    before = ticks()
    time.sleep(1)
    assert ticks() - before <= 2
    succeed([job])


def test_events_tell_the_story_of_a_job(launch, tmp_path):
    job = launch("--max-restarts 1 --log-dir logs", "sys.exit(3 * (GENERATION == 0))")
    assert job.finish() == 0
    (file,) = tmp_path.glob("logs/*/events.jsonl")
    events = [json.loads(line) for line in file.read_text().splitlines()]
    assert [event["event"] for event in events if event["event"] != "regroup"] == [
        "started",
        *("formed", "worker_started", "failure", "worker_exited"),
        *("formed", "worker_started", "worker_exited", "ended"),
    ]
    assert (events[3]["summary"], events[3]["generation"]) == ("exited with code 3", 0)
    assert (events[-1]["succeeded"], events[-1]["generation"]) == (True, 1)


def test_a_full_disk_ends_the_events_and_not_the_job(launch):
    job = launch("--events /dev/full --event-log-handler console", "tell()")
    assert (job.finish(), len(job.told)) == (0, 1)
    assert job.errors.count("no more events go to /dev/full") == 1
    assert json.loads(job.errors.splitlines()[-1])["event"] == "ended"


def findings(monkeypatch, capfd, *subjects):
    monkeypatch.setattr(doctor, "PROBES", subjects or doctor.PROBES)
    code = main(["doctor", "--json"])
    return code, {
        k: (v["works"], v["detail"]) for k, v in json.loads(capfd.readouterr().out).items()
    }


def test_the_doctor_tries_each_channel_and_explains_those_that_fail(monkeypatch, capfd):
    monkeypatch.setenv("STAGEWIRE_CHANNELS", "tcp")
    code, found = findings(monkeypatch, capfd, "secret", "channel shm", "channel tcp")
    assert (code, found["channel tcp"][0]) == (0, True)
    assert found["channel shm"] == (False, "STAGEWIRE_CHANNELS excludes it")

    monkeypatch.delenv("STAGEWIRE_CHANNELS")
    monkeypatch.setenv("STAGEWIRE_SECRET", "")
    monkeypatch.setenv("STAGEWIRE_SECRET_FILE", "/absent")
    code, found = findings(monkeypatch, capfd, "secret", "channel shm")
    assert (code, found["channel shm"][0]) == (1, True)
    assert "cannot read the secret in /absent" in found["secret"][1]


def test_the_doctor_tries_torchs_collectives(monkeypatch, capfd):
    torch = pytest.importorskip("torch")
    _, found = findings(monkeypatch, capfd, "torch")
    assert found["torch"] == (True, torch.__version__)
    assert (found["torch gloo"][0], found["torch nccl"][0]) == (True, torch.cuda.is_available())


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the mock driver")
def test_the_doctor_tells_a_good_gpu_from_a_full_one_and_one_that_crashes(
    monkeypatch, capfd, tmp_path
):
    stand_in = Path(__file__).parents[1] / "gpu/stand_in/driver.c"
    source = f"""
        #define cuDeviceGet get_device
        #include "{stand_in}"
        #undef cuDeviceGet
        #include <signal.h>
        int cuDeviceGet(int *device, int ordinal) {{
            if (ordinal == 1) setenv("STAND_IN_MEMORY", "0", 1);
            return ordinal == 2 ? raise(SIGKILL) : get_device(device, ordinal);
        }}
    """
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert findings(monkeypatch, capfd, "gpu")[1] == {
        "gpu 0": (True, "Stand-in: 1 MiB went to its memory and back"),
        "gpu 1": (False, "cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY"),
        "gpu": (False, "its probe was killed by SIGKILL."),
    }
