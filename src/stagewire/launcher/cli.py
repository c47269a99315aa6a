"""The `stagewire` command: picks the subcommand, and turns errors into messages and exit codes."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from stagewire.elastic.output.terminal import say
from stagewire.errors import SettingError, StagewireError
from stagewire.launcher.flags import HelpRequested, UsageError

_COMMANDS = {
    "run": "start a script's workers on this node, as torchrun does",
    "launch": "the same, passing --local-rank as torch.distributed.launch does",
    "rendezvous": "serve as the place where the nodes of jobs meet",
    "status": "show running jobs: their nodes, generation and last failures",
    "doctor": "try this machine's channels and GPUs",
    "kubernetes": "print the manifests for an elastic job",
}
_HELP = """\
usage: stagewire COMMAND [ARGUMENT ...]

commands:
{commands}

`stagewire COMMAND --help` describes a command, and `stagewire --version` names the release."""


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except HelpRequested as request:
        print(request)
        return 0
    except StagewireError as error:
        say(*str(error).splitlines())
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:  # Before any worker started, or after the last one ended.
        say("stopped by SIGINT")
        return 1


def _dispatch(arguments: Sequence[str]) -> int:
    match arguments:
        case [command, *rest] if command in _COMMANDS:
            # Imported only now, so that no command pays for another's.
            # Imports leave no garbage, and looking for it, now and at exit, is a tenth of a launch.
            gc.disable()
            module = import_module(f"stagewire.launcher.{command}")
            gc.freeze()
            gc.enable()
            status: int = module.main(rest)
            return status
        case ["--version"]:
            from importlib.metadata import version

            print("stagewire", version("stagewire"))
            return 0
        case ["-h" | "--help" | "help", *_]:
            rows = (f"  {name:<12}{text}" for name, text in _COMMANDS.items())
            raise HelpRequested(_HELP.format(commands="\n".join(rows)))
        case [unknown, *_]:
            from difflib import get_close_matches

            if close := get_close_matches(unknown.lower(), _COMMANDS, n=1):
                raise UsageError(f"unknown command {unknown!r}; did you mean {close[0]}?")
            raise UsageError(f"unknown command {unknown!r}; to start a script, use `stagewire run`")
        case _:
            raise UsageError("a command is needed; see `stagewire --help`")
