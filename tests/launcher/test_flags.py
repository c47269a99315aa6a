"""The command line, read without starting anything."""

import os
import signal
from operator import attrgetter

import pytest

from stagewire.elastic.job import LaunchError
from stagewire.elastic.options import Program
from stagewire.elastic.system.signals import STOP_SIGNALS
from stagewire.errors import SettingError
from stagewire.launcher.flags import UsageError
from stagewire.launcher.run import parse_job
from stagewire.launcher.run_flags import FLAGS


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


SETTINGS = [
    ("nproc-per-node", "3", "workers", 3),
    ("nproc-per-node", " 3\n", "workers", 3),
    ("nproc-per-node", "cpu", "workers", len(os.sched_getaffinity(0))),
    ("max-restarts", "2", "rendezvous.max_restarts", 2),
    ("shutdown-timeout", "0.5", "grace", 0.5),
    ("master-addr", "localhost", "address", "localhost"),
    ("master-addr", "[::1]", "address", "::1"),
    ("master-port", "29511", "master_port", 29511),
    ("local-addr", "127.0.0.2", "address", "127.0.0.2"),
    ("rdzv-id", "a=b", "rendezvous.run_id", "a=b"),
    ("rdzv-conf", "join_timeout=5", "rendezvous.join_timeout", 5),
    ("rdzv-backend", "Kubernetes\n", "rendezvous.backend", "kubernetes"),
    ("role", "trainer", "role", "trainer"),
    ("nnodes", "2", "rendezvous.max_nodes", 2),
    ("log-dir", "logs", "log_dir", "logs"),
    ("redirects", "0:1,1:2", "options.output.redirects.by_rank", {"0": 1, "1": 2}),
    ("tee", "3", "options.output.tee.everyone", 3),
    ("local-ranks-filter", "0,2", "options.output.console_ranks", [0, 2]),
    ("progress-deadline", "90", "options.progress_deadline", 90),
    ("numa-binding", "node", "options.numa_binding", "node"),
    ("signals-to-handle", "SIGTERM, usr1", "stop_signals", (*STOP_SIGNALS, signal.SIGUSR1)),
    ("event-log-handler", "console", "events_to_console", True),
    ("metrics-port", "9400", "metrics", ("127.0.0.1", 9400)),
]


@pytest.mark.parametrize(("flag", "text", "field", "value"), SETTINGS)
def test_every_spelling_sets_the_same_thing(flag, text, field, value):
    underscored = flag.replace("-", "_")
    jobs = [
        parse_job([f"--{flag}", text, "train.py"], {}),
        parse_job([f"--{underscored}={text}", "train.py"], {}),
        parse_job(["train.py"], {f"PET_{underscored.upper()}": text}),
    ]
    assert list(map(attrgetter(field), jobs)) == [value] * 3


def test_each_spelling_of_each_of_torchruns_flags_is_taken_with_its_default():
    torchrun = pytest.importorskip("torch.distributed.run")
    unset = {"master_port": 0, "local_addr": "::1", "shutdown_timeout": 1, "numa_binding": "node"}
    unset["exit_barrier_timeout"] = 1
    tried = 0
    for action in torchrun.get_args_parser()._actions[1:]:  # The first is --help.
        if action.dest == "print_completion":  # It starts no job, and is refused with a reason.
            continue
        value = unset.get(action.dest, "default" if action.default is None else action.default)
        for spelling in action.option_strings:
            text = [] if action.nargs == 0 else ["" if value == [] else str(value)]
            target = "true" if action.dest == "no_python" else "train.py"
            assert parse_job([spelling, *text, target], {}).program.target == target
            tried += 1
    assert tried > 50


def test_the_tag_comes_from_its_flag_or_else_its_variable():
    variable = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${rank}> "}
    for given, tag in ("${hostname}: ", "${hostname}: "), ("", "${rank}> "):
        job = parse_job(["--log-line-prefix-template", given, "train.py"], variable)
        assert job.options.output.prefix == tag


@pytest.mark.parametrize(
    ("arguments", "backend", "endpoint", "node_rank"),
    [
        ("", "local", "", 0),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0", "local", "", 0),
        ("--standalone --nnodes 1:4 --rdzv-backend etcd --rdzv-endpoint a", "local", "", 0),
        ("--nnodes 2", "embedded", "127.0.0.1:29500", 0),
        ("--nnodes 2 --node-rank 1 --master-addr ::1 --master-port 7", "embedded", "[::1]:7", 1),
        ("--nnodes 2 --node-rank 1 --rdzv-endpoint a:7 --master-port 7", "embedded", "a:7", 1),
        (
            "--nnodes 2 --node-rank 1 --rdzv-endpoint a --rdzv-backend c10d",
            "embedded",
            "a:29400",
            None,
        ),
        ("--nnodes 2 --rdzv-endpoint a", "embedded", "a:29400", None),
        ("--nnodes 1:3 --master-addr a", "embedded", "a:29500", None),
        ("--nnodes 1:3 --rdzv-backend etcd-v2 --rdzv-endpoint a", "etcd", "a:2379", None),
    ],
)
def test_where_the_nodes_meet(arguments, backend, endpoint, node_rank):
    job = parse_job([*arguments.split(), "train.py"], {})
    meeting = job.rendezvous
    assert (meeting.backend, ",".join(map(str, meeting.endpoints))) == (backend, endpoint)
    assert (meeting.node_rank or 0 if backend == "local" else meeting.node_rank) == node_rank
    assert job.master_port == 0


def test_a_flag_beats_its_variable_even_a_bad_one():
    job = parse_job(["--nproc-per-node=2", "train.py"], {"PET_NPROC_PER_NODE": "many"})
    assert job.workers == 2


def test_empty_variables_and_switches_at_zero_are_unset():
    environment = {flag.variable: "" for flag in FLAGS}
    job = parse_job(["train.py"], environment | {"PET_NO_PYTHON": "0", "PET_RUN_PATH": "0"})
    assert (job.workers, job.master_port) == (1, 0)
    assert job.program == Program("train.py")
    assert job.rendezvous.run_id not in ("", parse_job(["train.py"], {}).rendezvous.run_id)


def test_the_grace_period_falls_back_on_torchs_variable():
    environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}
    assert parse_job(["train.py"], {}).grace == 30
    assert parse_job(["train.py"], environment).grace == 7
    assert parse_job(["train.py"], environment | {"PET_SHUTDOWN_TIMEOUT": "8"}).grace == 8


def test_a_short_flags_value_may_be_attached():
    output = parse_job(["-t3", "-r0:1", "train.py"], {}).options.output
    assert (output.tee.everyone, output.redirects.by_rank) == (3, {"0": 1})


def test_a_name_from_an_unset_shell_variable_is_not_given():
    empty = ["--rdzv_id=", "--master_addr=", "--local_addr", "", "--role="]
    job = parse_job([*empty, "--rdzv_conf", "rank=0", "train.py"], {})
    assert (job.address, job.role, len(job.rendezvous.run_id)) == ("127.0.0.1", "default", 32)


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        ("--rdzv_endpoint=127.0.0.2:29871 --master-port 7", ("127.0.0.2", 29871)),
        ("--rdzv_endpoint=[::1] --rdzv-backend static --master-port 7", ("::1", 7)),
        ("--rdzv_endpoint=127.0.0.2:29871 --standalone", ("127.0.0.1", 0)),
    ],
)
def test_a_lone_nodes_static_endpoint_is_the_masters(arguments, place):
    job = parse_job([*arguments.split(), "train.py"], {})
    assert (job.address, job.master_port) == place


def test_abbreviations():
    assert parse_job(["--nnode=1", "--nproc", "2", "--standalone", "train.py"], {}).workers == 2


@pytest.mark.parametrize(
    ("arguments", "environment", "program"),
    [
        ("-m a.b -m", {}, Program("a.b", ["-m"], "module")),
        ("a.b", {"PET_MODULE": "1"}, Program("a.b", [], "module")),
        ("--no_python sh -c :", {}, Program("sh", ["-c", ":"], "executable")),
        ("--run_path --no-python train.py", {}, Program("train.py")),
        ("-- train.py -- x", {}, Program("train.py", ["--", "x"])),
        (
            "--cold train.py",
            {"PYTHON_EXEC": "other"},
            Program("train.py", python="other", warm=False),
        ),
    ],
)
def test_the_workers_program(arguments, environment, program):
    assert parse_job(arguments.split(), environment).program == program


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
        ("--nnodes=4:2", "MIN:MAX"),
        ("--nnodes=1:4", "a place to meet"),
        ("--nnodes=1:", "MIN:MAX"),
        ("--node-rank=1", "below --nnodes"),
        ("--standalone=1", "takes no value"),
        ("--NPROC-PER-NODE=2", "did you mean --nproc-per-node"),
        ("--master=1", "--master-addr or --master-port"),
        ("--lr=3", "go after its name"),
        ("--rdzv_backend=zookeeper", "unknown; expected embedded"),
        ("-t=4", "--tee='4': expected 0"),
        ("--print-completion=zsh", "no completion script"),
        ("--logs-specs=mine", "torch's own agent"),
        ("--event-log-handler=scuba", "torch's own agent"),
        ("--signals-to-handle=SIGKILL", "cannot serve"),
        ("--signals-to-handle=SIGNAL", "no signal"),
        ("--progress-deadline=0", "above 0"),
        ("--restart=worker", "give --max-restarts"),
        ("--metrics-addr=::", "needs --metrics-port"),
        ("--duplicate-stdout-filters=loss", "--tee"),
    ],
)
def test_bad_flags_are_explained(argument, message):
    with pytest.raises(SettingError, match=message):
        parse_job([argument, "train.py"], {})


@pytest.mark.parametrize(
    ("variable", "text"),
    [("PET_NNODES", "two"), ("PET_MODULE", "True"), ("PET_TEE", "all"), ("PET_ROLE", " ")],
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
        ("--standalone --nnodes 2 train.py", UsageError, "is one node"),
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.py\r"], "Unix line ends"),
        (["--cold", "\r"], "Unix line ends"),
        (["--cold", " "], "a space after a backslash"),
        (["\N{EM DASH}nnodes", "1", "train.py"], "two hyphens"),
        (["--standalone", "True", "train.py"], "a switch takes no value"),
        (["python3", "train.py"], "leave out 'python3'"),
        (["train"], "did you mean 'train.py'"),
        (["-rdzv-id", "7", "train.py"], "did you mean --rdzv-id"),
        (["--nnodes 1", "train.py"], "came as one argument"),
    ],
)
def test_a_slip_in_typing_is_named(arguments, message):
    with pytest.raises((LaunchError, UsageError), match=message):
        parse_job(arguments, {})


def test_a_tilde_that_the_shell_left_is_the_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    job = parse_job(["--log-dir=~/logs", "--events=~/events", "train.py"], {})
    assert (job.log_dir, job.events) == ("/home/me/logs", "/home/me/events")
