"""`stagewire run`: turns torchrun's command line into a job, and its end into an exit code."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence

from stagewire.elastic import agent
from stagewire.elastic.job import Job, LaunchError
from stagewire.launcher import flags, values
from stagewire.launcher.flags import Flag, UsageError
from stagewire.launcher.values import refused, refused_switch

_NO_RENDEZVOUS = refused("jobs run on one node and need no rendezvous, so leave it out")
_NO_LOGS = refused("workers write straight to this command's output, so redirect that")

FLAGS = (
    Flag("nproc-per-node", values.workers, "N", "workers: a number, cpu, gpu or auto (default 1)"),
    Flag("max-restarts", values.count, "N", "restarts of all workers after failures (default 0)"),
    Flag(
        "shutdown-timeout",
        values.seconds,
        "SECONDS",
        "time that workers get to stop before SIGKILL (default 30)",
        fallback_variable="TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    ),
    Flag("module", values.switch, help="run SCRIPT as `python -m` would", short="-m"),
    Flag("no-python", values.switch, help="run SCRIPT as a program of its own"),
    Flag("master-addr", values.host, "HOST", "where workers find rank 0 (default 127.0.0.1)"),
    Flag("master-port", values.port, "PORT", "the port for rank 0 (default: a free one)"),
    Flag("rdzv-id", values.name, "ID", "TORCHELASTIC_RUN_ID (default: a unique one)"),
    Flag("role", values.name, "NAME", "ROLE_NAME (default: default)"),
    Flag("standalone", values.switch, help="one node and a free port, which is the default"),
    Flag("nnodes", values.one_node, "1", "the number of nodes"),
    Flag("node-rank", values.first_node, "0", "this node's rank"),
    Flag("rdzv-backend", _NO_RENDEZVOUS, "NAME"),
    Flag("rdzv-endpoint", _NO_RENDEZVOUS, "ADDRESS"),
    Flag("rdzv-conf", _NO_RENDEZVOUS, "SETTINGS"),
    Flag("local-addr", refused("on one node, --master-addr sets the only address"), "HOST"),
    Flag("log-dir", _NO_LOGS, "DIRECTORY"),
    Flag("redirects", _NO_LOGS, "STREAMS", short="-r"),
    Flag("tee", _NO_LOGS, "STREAMS", short="-t"),
    Flag("local-ranks-filter", _NO_LOGS, "RANKS"),
    Flag("duplicate-stdout-filters", _NO_LOGS, "FILTERS"),
    Flag("duplicate-stderr-filters", _NO_LOGS, "FILTERS"),
    Flag("logs-specs", _NO_LOGS, "NAME"),
    Flag("event-log-handler", refused("its handlers are part of torch's own agent"), "NAME"),
    Flag("monitor-interval", refused("failures are seen at once, with no polling"), "SECONDS"),
    Flag("start-method", refused("every worker starts as a new program"), "METHOD"),
    Flag("run-path", refused_switch("every worker starts as a new program")),
    Flag("numa-binding", refused("use --no-python with a wrapper that calls numactl"), "MODE"),
    Flag(
        "signals-to-handle",
        refused("SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 are always forwarded"),
        "SIGNALS",
    ),
    Flag("virtual-local-rank", refused_switch("choose each worker's device by LOCAL_RANK")),
)

_JOB_FIELDS = {
    "nproc-per-node": "workers",
    "max-restarts": "max_restarts",
    "shutdown-timeout": "grace",
    "master-addr": "master_addr",
    "master-port": "master_port",
    "rdzv-id": "run_id",
    "role": "role",
}

_HELP = """\
usage: stagewire run [FLAG ...] SCRIPT [ARGUMENT ...]

Starts SCRIPT once for each worker, with torchrun's environment variables.

{flags}

Flags may be spelled with underscores, or set by variables such as PET_NPROC_PER_NODE."""


def main(arguments: Sequence[str]) -> int:
    try:
        job = parse_job(arguments, os.environ)
    except flags.HelpRequested:
        print(_HELP.format(flags=flags.describe(FLAGS)))
        return 0
    return 0 if agent.run(job).succeeded else 1


def parse_job(arguments: Sequence[str], environment: Mapping[str, str]) -> Job:
    given, rest = flags.parse(FLAGS, arguments, environment)
    if not rest or not rest[0]:
        raise UsageError("a script is needed; see `stagewire run --help`")
    script, *script_arguments = rest
    python = environment.get("PYTHON_EXEC") or sys.executable
    if given.get("no-python"):
        if given.get("module"):
            raise UsageError("--module needs Python, so it cannot go with --no-python")
        _check_program(script, environment)
        command = [script]
    elif given.get("module"):
        # Looking for the module would import its packages, and torch with them.
        command = [python, "-u", "-m", script]
    else:
        _check_script(script, environment)
        command = [python, "-u", os.path.join(".", script) if script.startswith("-") else script]
    settings = {field: given[name] for name, field in _JOB_FIELDS.items() if name in given}
    return Job((*command, *script_arguments), **settings)


def _check_script(script: str, environment: Mapping[str, str]) -> None:
    if os.path.exists(script):
        return
    hint = ""
    if shutil.which(script, path=environment.get("PATH")):
        hint = "; to run the program of that name, add --no-python"
    elif not script.endswith(".py") and all(part.isidentifier() for part in script.split(".")):
        hint = "; to run a module, add -m"
    raise LaunchError(f"the script {script!r} does not exist{hint}")


def _check_program(program: str, environment: Mapping[str, str]) -> None:
    if shutil.which(program, path=environment.get("PATH")):
        return
    if not os.path.exists(program):
        raise LaunchError(f"the program {program!r} was not found")
    if os.sep not in program:
        raise LaunchError(f"the program {program!r} is not on PATH; write {'./' + program!r}")
    raise LaunchError(f"{program!r} is not an executable file")
