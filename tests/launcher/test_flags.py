"""The command line, read without starting anything."""

import os
import sys

import pytest

from stagewire.elastic.job import LaunchError
from stagewire.launcher.flags import UsageError
from stagewire.launcher.run import parse_job


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


SETTINGS = [
    ("nproc-per-node", "3", "workers", 3),
    ("nproc-per-node", " 3\n", "workers", 3),
    ("nproc-per-node", "cpu", "workers", len(os.sched_getaffinity(0))),
    ("max-restarts", "2", "max_restarts", 2),
    ("shutdown-timeout", "0.5", "grace", 0.5),
    ("master-addr", "localhost", "master_addr", "localhost"),
    ("master-addr", "[::1]", "master_addr", "::1"),
    ("master-port", "29511", "master_port", 29511),
    ("rdzv-id", "a=b", "run_id", "a=b"),
    ("role", "trainer", "role", "trainer"),
    ("nnodes", "1:1", "workers", 1),
    ("node-rank", "0", "workers", 1),
]


@pytest.mark.parametrize(("flag", "text", "field", "value"), SETTINGS)
def test_every_spelling_sets_the_same_thing(flag, text, field, value):
    underscored = flag.replace("-", "_")
    jobs = [
        parse_job([f"--{flag}", text, "train.py"], {}),
        parse_job([f"--{underscored}={text}", "train.py"], {}),
        parse_job(["train.py"], {f"PET_{underscored.upper()}": text}),
    ]
    assert [getattr(job, field) for job in jobs] == [value] * 3


def test_a_flag_beats_its_variable_even_a_bad_one():
    job = parse_job(["--nproc-per-node=2", "train.py"], {"PET_NPROC_PER_NODE": "many"})
    assert job.workers == 2


def test_empty_variables_and_switches_at_zero_are_unset():
    names = ["NPROC_PER_NODE", "NNODES", "MASTER_PORT", "MODULE", "RDZV_ENDPOINT", "RDZV_ID"]
    environment = {f"PET_{name}": "" for name in names}
    job = parse_job(["train.py"], environment | {"PET_NO_PYTHON": "0", "PET_RUN_PATH": "0"})
    assert (job.workers, job.master_port) == (1, 0)
    assert job.command == (sys.executable, "-u", "train.py")
    assert job.run_id not in ("", parse_job(["train.py"], {}).run_id)


def test_the_grace_period_falls_back_on_torchs_variable():
    environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}
    assert parse_job(["train.py"], {}).grace == 30
    assert parse_job(["train.py"], environment).grace == 7
    assert parse_job(["train.py"], environment | {"PET_SHUTDOWN_TIMEOUT": "8"}).grace == 8


def test_abbreviations():
    assert parse_job(["--nnode=1", "--nproc", "2", "--standalone", "train.py"], {}).workers == 2


@pytest.mark.parametrize(
    ("arguments", "environment", "command"),
    [
        ("-m a.b -m", {}, [sys.executable, "-u", "-m", "a.b", "-m"]),
        ("a.b", {"PET_MODULE": "1"}, [sys.executable, "-u", "-m", "a.b"]),
        ("--no_python sh -c :", {}, ["sh", "-c", ":"]),
        ("-- train.py -- x", {}, [sys.executable, "-u", "train.py", "--", "x"]),
        ("train.py", {"PYTHON_EXEC": "other"}, ["other", "-u", "train.py"]),
    ],
)
def test_the_workers_command(arguments, environment, command):
    assert list(parse_job(arguments.split(), environment).command) == command


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--nproc-per-node=0", "above 0"),
        ("--nproc-per-node=-1", "above 0"),
        ("--nproc-per-node=1_0", "above 0"),
        ("--nproc-per-node=", "above 0"),
        ("--nproc-per-node=GPU", "--nproc-per-node='GPU': did you mean 'gpu'"),
        ("--nproc-per-node=cpu ", "'cpu ': did you mean 'cpu'"),
        ("--max-restarts=1.5", "whole number"),
        ("--master-port=65536", "1 to 65535"),
        ("--master-addr=localhost:29500", "no port"),
        ("--master-addr= localhost", "spaces"),
        ("--shutdown-timeout=nan", "seconds"),
        ("--shutdown-timeout=-1", "seconds"),
        ("--role= ", "blank"),
        ("--nnodes=2", "one node"),
        ("--nnodes=1:4", "one node"),
        ("--nnodes=1:", "MIN:MAX"),
        ("--node-rank=1", "one node"),
        ("--standalone=1", "takes no value"),
        ("--NPROC-PER-NODE=2", "did you mean --nproc-per-node"),
        ("--master=1", "--master-addr or --master-port"),
        ("--lr=3", "go after its name"),
        ("--rdzv_backend=c10d", "not supported: .* no rendezvous"),
        ("-t=3", "--tee='3': not supported"),
        ("--run-path", "--run-path: not supported"),
    ],
)
def test_bad_flags_are_explained(argument, message):
    with pytest.raises(UsageError, match=message):
        parse_job([argument, "train.py"], {})


@pytest.mark.parametrize(
    ("variable", "text"),
    [("PET_NNODES", "2"), ("PET_MODULE", "True"), ("PET_LOG_DIR", "logs"), ("PET_ROLE", " ")],
)
def test_a_bad_variable_is_named(variable, text):
    with pytest.raises(UsageError, match=f"^{variable}='{text}': "):
        parse_job(["train.py"], {variable: text})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ("", UsageError, "a script is needed"),
        ("--role", UsageError, "needs a value"),
        ("--role --standalone train.py", UsageError, "needs a value"),
        ("-m --no-python x", UsageError, "cannot go with"),
        ("trian.py", LaunchError, "'trian.py' does not exist$"),
        ("package.train", LaunchError, "add -m"),
        ("sh", LaunchError, "add --no-python"),
        ("--no-python ./absent", LaunchError, "not found"),
        ("--no-python train.py", LaunchError, "write './train.py'"),
        ("--no-python ./train.py", LaunchError, "not an executable"),
    ],
)
def test_a_missing_or_unusable_script(arguments, error, message):
    with pytest.raises(error, match=message):
        parse_job(arguments.split(), {})
