"""The `stagewire` command: picks the subcommand, and turns errors into messages and exit codes."""

import sys
from collections.abc import Sequence

from stagewire.elastic.terminal import say
from stagewire.errors import StagewireError
from stagewire.launcher.flags import UsageError

_HELP = """\
usage: stagewire COMMAND [ARGUMENT ...]

commands:
  run    start a script's workers on this machine, as torchrun does

`stagewire COMMAND --help` describes a command."""


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except StagewireError as error:
        say(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:  # Before any worker started, or after the last one ended.
        say("stopped by SIGINT")
        return 1


def _dispatch(arguments: Sequence[str]) -> int:
    # Imports wait until they are needed, so that no command pays for another's.
    match arguments:
        case ["run", *rest]:
            from stagewire.launcher import run

            return run.main(rest)
        case ["-h" | "--help", *_]:
            print(_HELP)
            return 0
        case [unknown, *_]:
            raise UsageError(f"unknown command {unknown!r}; to start a script, use `stagewire run`")
        case _:
            raise UsageError("a command is needed; see `stagewire --help`")
