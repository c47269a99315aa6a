"""Starting a new process for a program: a cold worker, or a template."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from stagewire import linux
from stagewire.elastic import inside
from stagewire.elastic.options import Program

_HOOK = os.path.join(os.path.dirname(os.path.abspath(inside.__file__)), "hook")
_MACRO = r"\$(\{local_rank\}|local_rank\b)"


def own_arguments(program: Program, rank: int) -> list[str]:
    """The script's arguments for this local rank, with torchrun's one macro filled in."""
    ahead = [f"--local-rank={rank}"] if program.pass_local_rank else []
    return ahead + [re.sub(_MACRO, str(rank), argument) for argument in program.arguments]


def command_line(program: Program, arguments: Sequence[str] | None = None) -> list[str]:
    if program.kind == "executable":
        start = [program.target]
    elif program.kind == "module":
        start = [program.python, "-u", "-m", program.target]
    else:
        is_like_flag = program.target.startswith("-")
        start = [program.python, "-u", "./" + program.target if is_like_flag else program.target]
    return [*start, *(program.arguments if arguments is None else arguments)]


def with_hook(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which Python runs `inside` first. The script sees the original."""
    path = environment.get("PYTHONPATH")
    return {
        **environment,
        "PYTHONPATH": f"{_HOOK}{os.pathsep}{path}" if path else _HOOK,
        inside.PATH_VARIABLE: "" if path is None else f"={path}",
    }


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    streams: Sequence[int | None],
    cpus: Sequence[int] | None = None,
) -> int:
    """Starts a child in a session of its own, which dies with this process. The caller reaps it."""
    parent = os.getpid()

    def prepare() -> None:  # Between fork and exec, beside other threads: it may take no lock.
        linux.die_with(parent)
        if cpus:
            os.sched_setaffinity(0, cpus)

    process = subprocess.Popen(
        command,
        env=environment,
        stdout=streams[0],
        stderr=streams[1],
        start_new_session=True,
        # Ours all close on exec. The user's, such as a shell's `<(...)`, pass through.
        close_fds=False,
        preexec_fn=prepare,
    )
    process.returncode = 0  # Or `subprocess` would try to reap it too.
    return process.pid
