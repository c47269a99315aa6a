"""A warm worker must be indistinguishable from a cold one, or else start cold."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from stagewire.elastic.agent.ports import reserve_port
from stagewire.elastic.messages import Cleared, Exited, Notice, Prepare, Started, Stop
from stagewire.elastic.options import Output, Program, Streams
from tests.elastic.keeping import keeping as keeping
from tests.launcher.launch import Watched

# Whether a module was imported by the template.
AHEAD = "{0}.IMPORTER != os.getpid()"
LATE = "import os\nIMPORTER = os.getpid()\n"

SURROUNDINGS = """
    import kit
    import gc, os, signal, sys
    kit.tell(
        ahead=kit.IMPORTER != os.getpid(),
        same=dict(
            name=__name__, file=__file__, spec=__spec__ and __spec__.name, argv=sys.argv,
            path=sys.path, flags=str(sys.flags), cwd=os.getcwd(),
            shown=f"RANK={kit.rank()}" in open("/proc/self/environ").read().split("\\0"),
            environment={k: v for k, v in os.environ.items() if k != "STAGEWIRE_GENERATION"},
            descriptors=os.listdir("/proc/self/fd"), gc=[gc.isenabled(), gc.get_threshold()],
            handlers=[str(signal.getsignal(n)) for n in signal.valid_signals()],
            mask=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            leader=os.getsid(0) == os.getpid(), parent=os.getppid(),
            comm=open("/proc/self/comm").read(),
        ),
    )
"""


@pytest.mark.parametrize("kind", ["script", "module"])
def test_a_warm_worker_finds_what_a_cold_one_does(keeping, kind):
    arguments = ["a b", "$$ ${local_rank}/$local_rank"]
    program = keeping.script(SURROUNDINGS, arguments=arguments, pass_local_rank=True)
    program = replace(
        program, kind=kind, target="job.train" if kind == "module" else program.target
    )
    warm, cold = keeping.ask(program, 2), keeping.ask(replace(program, warm=False), 2)
    assert [facts["ahead"] for facts in warm + cold] == [True, True, False, False]
    assert [started.warm for started in keeping.seen(Started)] == [True, True, False, False]
    assert [facts["same"] for facts in warm] == [facts["same"] for facts in cold]
    same = warm[1]["same"]
    assert (same["name"], same["argv"][1:]) == ("__main__", ["--local-rank=1", "a b", "$$ 1/1"])
    assert same["environment"]["PYTHONPATH"] == str(keeping.libraries)
    assert not [name for name in same["environment"] if "HOOK" in name or "CANARY" in name]
    assert keeping.finish() == ["", ""]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_warm_worker_ends_as_a_cold_one_does(keeping, method):
    program = keeping.script(f"""
        import kit
        import atexit, multiprocessing, sys, threading
        def child():
            print("child of", __name__)
        def late():
            threading.main_thread().join()
            print("thread")
        if __name__ == "__main__":
            process = multiprocessing.get_context("{method}").Process(target=child)
            process.start()
            process.join()
            unclosed = open("result", "w")
            unclosed.write("kept")
            atexit.register(print, "atexit")
            threading.Thread(target=late).start()
            sys.exit(7)
    """)
    assert keeping.run(program) == [7]
    assert keeping.seen(Started)[0].warm
    assert keeping.finish() == ["child of __mp_main__\nthread\natexit\n", ""]
    assert (keeping.directory / "result").read_text() == "kept"


@pytest.mark.parametrize("setter", ["os.environ['MODE'] = 'set'", "import settings"])
def test_a_variable_set_before_an_import_takes_effect(keeping, setter):
    keeping.library("moody", "import os\nMODE = os.environ.get('MODE')")
    keeping.write("job/settings.py", "import os\nos.environ['MODE'] = 'set'")
    program = keeping.script(f"import kit, os\n{setter}\nimport moody\nkit.tell(mode=moody.MODE)")
    assert keeping.ask(program)[0]["mode"] == "set"
    assert keeping.seen(Started)[0].warm


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("VALUE = os.environ['RANK']", "reads RANK"),
        ("VALUE = os.environb.get(b'LOCAL_RANK', b'').decode()", "reads LOCAL_RANK"),
        ("KEPT = dict(os.environ)", "keeps a copy of the environment"),
        ("VALUE = os.environ.copy().get('RANK')", "reads RANK"),
        ("VALUE = {**os.environ}.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("any(name.startswith('TORCHELASTIC_') for name in os.environ)", "reads TORCHELASTIC_"),
        ("import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
         "starts a thread"),
        ("LOG = open('log', 'a')", "log open"),
        ("import tempfile\nSCRATCH = tempfile.TemporaryDirectory()", "a temporary directory"),
        ("import random\nrandom.seed(0)", "random generator"),
        ("os.posix_spawnp('sleep', ['sleep', '600'], {})", "starts a process"),
        ("import sys, types\n"
         "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)",
         "starts CUDA"),
    ],
)  # fmt: skip
def test_an_import_that_cannot_be_shared_is_left_to_the_workers(keeping, source, reason):
    keeping.library("picky", LATE + "VALUE = None\n" + source)
    program = keeping.script(f"""
        import kit, os, picky
        kit.tell(ahead=[{AHEAD.format("kit")}, {AHEAD.format("picky")}], value=picky.VALUE)
    """)
    told = keeping.ask(program, 2)
    assert [facts["ahead"] for facts in told] == [[True, False]] * 2
    if "VALUE" in source:
        assert [facts["value"] for facts in told] == ["0", "1"]
    (notice,) = keeping.seen(Notice)
    assert "importing picky" in notice.text
    assert reason in notice.text


def test_a_scan_for_a_librarys_own_variables_stays_ahead(keeping):
    keeping.library(
        "tidy",
        LATE + "import subprocess\nsubprocess.run('true', env=os.environ.copy())\n"
        "NAMES = set(os.environ)\n"
        "OWN = {k: v for k, v in dict(os.environ).items() if k.startswith('TIDY_')}",
    )
    source = f"import kit, os, tidy\nkit.tell(all=[{AHEAD.format('tidy')}, tidy.OWN, {{}}])"
    program = keeping.script(source.format("'RANK' in tidy.NAMES"))
    assert keeping.ask(program, env={"TIDY_A": "b"})[0]["all"] == [True, {"TIDY_A": "b"}, True]


@pytest.mark.parametrize("tee", [Streams(3), Streams(by_rank={"1": 3})])
def test_diverted_streams_can_be_reconfigured(keeping, tee):
    program = keeping.script("""
        import kit, sys
        for stream in sys.stdout, sys.stderr:
            stream.reconfigure(encoding="utf-8")
    """)
    with open(keeping.directory / "console", "w") as console:  # Which can seek.
        keeping.open(stdout=console, stderr=console)
    assert keeping.run(program, 2, output=Output(str(keeping.directory), tee=tee)) == [0, 0]
    assert all(started.warm for started in keeping.seen(Started))


@pytest.mark.parametrize("kind", ["script", "module"])
def test_a_library_finds_the_program_and_usercustomize_as_in_a_cold_start(keeping, kind):
    keeping.library("sitecustomize", "import site\nsite.ENABLE_USER_SITE = True")
    keeping.library("usercustomize", "")
    keeping.library(
        "nosy",
        LATE + "import sys, __main__ as main\nSEEN = [sys.argv[0], main.__file__, "
        "main.__spec__ and main.__spec__.name, 'usercustomize' in sys.modules]",
    )
    keeping.script("import kit, nosy\nkit.tell(seen=nosy.SEEN, importer=nosy.IMPORTER)")
    program = Program("job.train" if kind == "module" else "job/train.py", kind=kind)
    (warm,), (cold,) = keeping.ask(program), keeping.ask(replace(program, warm=False))
    assert warm["importer"] != warm["pid"]
    assert warm["seen"] == cold["seen"]


def test_a_directory_put_on_the_path_wins_over_torchs_lazy_imports(keeping):
    keeping.library("torch/__init__", "")
    keeping.library("torch/_dynamo", "import profile")
    vendored = keeping.write("vendor/profile.py", "")
    source = "import kit, os, sys, torch\nsys.path.{}os.path.abspath('vendor'))\nimport profile\n"
    source += "kit.tell(at=profile.__file__, lazy='torch._dynamo' in sys.modules)"
    assert keeping.ask(keeping.script(source.format("append(")))[0]["lazy"]
    assert keeping.ask(keeping.script(source.format("insert(0, ")))[0]["at"] == vendored


def test_a_variable_that_changes_between_generations_is_seen(keeping):
    keeping.library("moody", LATE + "SEEN = [os.environ.get(n) for n in ('MODE', 'STAGEWIRE_X')]")
    program = keeping.script(f"""
        import kit, os, moody
        kit.tell(seen=moody.SEEN, ahead={AHEAD.format("moody")})
    """)
    keeping.send(Prepare(program, keeping.environment))
    settings = [{}, {"MODE": "a"}, {"MODE": "a", "STAGEWIRE_X": "b"}]
    told = [keeping.ask(program, env=env)[0] for env in settings]
    assert [facts["seen"] for facts in told] == [[None, None], ["a", None], ["a", "b"]]
    assert [facts["ahead"] for facts in told] == [True, True, False]


def test_edits_are_read_afresh_and_only_new_imports_cost_a_template(keeping):
    keeping.library("heavy", LATE)
    source = """
        import kit, model
        kit.tell(size=model.SIZE + {}, templates=[kit.IMPORTER, model.heavy.IMPORTER])
    """

    def generation(size, added, more=""):
        keeping.write("job/model.py", f"import heavy{more}\nSIZE = {size}\ndef build(): pass")
        (facts,) = keeping.ask(keeping.script(source.format(added)))
        (template,) = set(facts["templates"])
        return facts["size"], template

    (one, first), (two, second) = generation(1, 0), generation(10, 10)
    three, third = generation(100, 0, ", csv")
    keeping.library("installed", "")
    _, fourth = generation(100, 0, ", csv")
    assert (one, two, three) == (1, 20, 100)
    assert first == second != third != fourth


def test_a_users_module_hides_a_standard_one(keeping):
    path = keeping.write("job/random.py", "MINE = True")
    assert keeping.ask(keeping.script("import kit, random\nkit.tell(mine=random.MINE)"))[0]["mine"]
    assert path in keeping.seen(Notice)[0].text


def test_an_installations_own_sitecustomize_still_runs(keeping):
    keeping.library("sitecustomize", "import builtins\nbuiltins.CUSTOM = 1")
    program = keeping.script(
        "import kit, sitecustomize\nkit.tell(at=sitecustomize.__file__, c=CUSTOM)"
    )
    for warm in (True, False):
        assert keeping.ask(replace(program, warm=warm))[0]["at"].startswith(str(keeping.libraries))


def test_each_worker_prints_what_imports_print_and_raises_what_they_raise(keeping):
    keeping.library("chatty", "import sys\nprint('hello')\nprint('careful', file=sys.stderr)")
    keeping.library("broken", "raise ValueError('no licence')")
    assert keeping.run(keeping.script("import chatty, broken"), 2) == [1, 1]
    output, errors = keeping.finish()
    assert (output, errors.count("careful"), errors.count("Traceback")) == ("hello\n" * 2, 2, 2)
    assert keeping.seen(Notice) == []


def test_a_crash_of_the_template_means_a_cold_start(keeping):
    keeping.library("fatal", "import os\nos._exit(3)")
    assert keeping.run(keeping.script("import fatal")) == [3]
    assert "start cold" in keeping.seen(Notice)[0].text


def test_a_template_that_was_killed_is_replaced(keeping):
    program = keeping.script("import kit\nkit.tell(template=kit.IMPORTER)")
    template = Watched(keeping.ask(program)[0]["template"])
    os.kill(template.pid, signal.SIGKILL)
    assert template.ended(within=30)
    template.close()
    assert keeping.ask(program)[0]["template"] != template.pid
    assert [started.warm for started in keeping.seen(Started)] == [True, True]


def test_a_stop_does_not_wait_for_imports(keeping):
    keeping.library("slow", "import kit\nopen('importing', 'w').close()\nkit.forever()")
    os.mkfifo(keeping.directory / "importing")
    keeping.start(keeping.script("import slow"))
    (keeping.directory / "importing").read_text()
    keeping.send(Stop(signal.SIGTERM, 1e9))
    keeping.next(Cleared)
    assert (keeping.reports, keeping.finish()) == ([Cleared([])], ["", ""])


def forks_of(keeper):
    pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            name, _, rest = path.read_text(errors="replace").rpartition(")")
        except OSError:
            continue
        if name.endswith("(stagewire-warm") and int(rest.split()[1]) == keeper:
            pids.append(int(path.parent.name))
    return pids


@pytest.mark.parametrize("victim", ["agent", "keeper"])
def test_no_template_or_fork_outlives_sigkill(keeping, victim):
    keeping.start(keeping.script("import kit, os\nkit.tell(keeper=os.getppid())\nkit.forever()"), 2)
    told = keeping.hear(2)
    keeper = told[0]["keeper"]
    while len(waiting := forks_of(keeper)) < 3:  # The template, and a fork for each worker.
        pass
    watched = [Watched(pid) for pid in (keeper, *waiting, *(facts["pid"] for facts in told))]
    os.kill(keeper if victim == "keeper" else keeping.process.pid, signal.SIGKILL)
    assert all(process.ended(within=30) for process in watched)
    for process in watched:
        process.close()


def test_another_interpreter_or_a_wrapper_runs_for_each_worker(keeping):
    wrapper = keeping.write("python", f'#!/bin/sh\necho wrapped >&2\nexec {sys.executable} "$@"')
    os.chmod(wrapper, 0o755)
    assert keeping.run(keeping.script("import kit", python=wrapper), 2) == [0, 0]
    assert keeping.run(Program("sh", ["-c", "echo $PYTHONPATH"], "executable")) == [0]
    assert keeping.finish() == [f"{keeping.libraries}\n", "wrapped\n" * 2]


def test_real_libraries_come_out_warm_and_work(keeping):
    pytest.importorskip("transformers")
    program = keeping.script("""
        "A script as people write them."
        import os, random, sys
        import kit
        import numpy, rich.console, torch
        import torch.distributed as dist
        from transformers import GPT2Config
        from stagewire import elastic, rpc
        from stagewire.pipeline import Pipeline

        lazy = {"torch._dynamo", "stagewire.elastic.heartbeat"} <= sys.modules.keys()
        elastic.progress()
        draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        rpc.init_rpc(f"w{kit.rank()}")
        square = rpc.rpc_sync(f"w{1 - kit.rank()}", torch.matmul, (torch.ones(64, 64),) * 2)
        rpc.shutdown()
        kit.tell(lazy=lazy, draws=draws, results=[total.item(), square[0, 0].item()])
        os._exit(0)
    """)
    told = []
    for _ in range(2):
        with reserve_port() as port:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
            told += keeping.ask(program, 2, env=place | {"OMP_NUM_THREADS": "2"})
    assert keeping.seen(Notice) == []
    assert [(facts["lazy"], facts["results"]) for facts in told] == [(True, [2, 64])] * 4
    assert len({draw for facts in told for draw in facts["draws"]}) == 12
    assert keeping.finish() == ["", ""]


def test_a_variable_that_torchs_lazy_imports_read_can_be_set_after_torch(keeping):
    keeping.library("torch/__init__", LATE)
    keeping.library("torch/_dynamo", LATE + "OFF = os.environ.get('TORCHDYNAMO_DISABLE')")
    source = f"""
        import kit, os, torch
        {{}}
        import torch._dynamo as dynamo
        kit.tell(off=dynamo.OFF, ahead=[{AHEAD.format("torch")}, {AHEAD.format("dynamo")}])
    """
    (plain,) = keeping.ask(keeping.script(source.format("print(end='')")))
    (told,) = keeping.ask(keeping.script(source.format("os.environ['TORCHDYNAMO_DISABLE'] = '1'")))
    assert (plain["off"], plain["ahead"]) == (None, [True, True])
    assert (told["off"], told["ahead"]) == ("1", [True, False])
    assert {exited.status for exited in keeping.seen(Exited)} == {0}
