"""Reading torchrun-style flags: two spellings, a `PET_*` variable each, and then a script.

argparse does not fit. It inspects the script's own arguments, so it rejects one that abbreviates
two of our flags, and it swallows a `--` among them.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stagewire.errors import SettingError


class UsageError(SettingError):
    """The command line, or a variable that stands in for part of it, is wrong."""


class Flag(NamedTuple):
    name: str
    #: Turns text into the value, or raises `ValueError` with the reason. A switch gets "1".
    parse: Callable[[str], Any]
    #: The value's name in the help; empty for a switch.
    metavar: str = ""
    #: Empty for a flag that the help leaves out.
    help: str = ""
    short: str = ""
    #: Read if the `PET_*` variable is not set.
    fallback_variable: str = ""
    #: An empty value, as from an unset shell variable, counts as not given.
    may_be_empty: bool = False

    @property
    def variable(self) -> str:
        return "PET_" + self.name.upper().replace("-", "_")


class HelpRequested(Exception):
    """`--help` came before the script. The message is the help."""


def parse(
    flags: Sequence[Flag], arguments: Sequence[str], environment: Mapping[str, str], usage: str = ""
) -> tuple[dict[str, Any], list[str]]:
    """Returns the values that were given, by flag name, and the script with its arguments."""
    given: dict[Flag, str] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-"):
        argument = rest.pop(0)
        if argument == "--":
            break
        if argument in ("-h", "--help"):
            raise HelpRequested(f"{usage}\n\n{describe(flags)}")
        is_short = any(flag.metavar and flag.short == argument[:2] for flag in flags)
        if is_short and argument[2:] and not argument[2].isalpha():  # -role is a slip for --role.
            argument = f"{argument[:2]}={argument[2:].removeprefix('=')}"  # As in -t3.
        spelling, equals, text = argument.partition("=")
        flag = _find(flags, spelling)
        if not flag.metavar:
            if equals:
                raise UsageError(f"--{flag.name} takes no value")
            text = "1"
        elif not equals:
            if not rest or rest[0].startswith("--"):
                raise UsageError(f"--{flag.name} needs a value")
            text = rest.pop(0)
        given[flag] = text

    values = {}
    for flag in flags:
        if flag in given and (given[flag] or not flag.may_be_empty):
            values[flag.name] = _convert(flag, f"--{flag.name}", given[flag])
        elif variable := next(filter(environment.get, (flag.variable, flag.fallback_variable)), ""):
            values[flag.name] = _convert(flag, variable, environment[variable])
    return values, rest


def parse_all(
    flags: Sequence[Flag],
    arguments: Sequence[str],
    usage: str,
    environment: Mapping[str, str] = os.environ,
) -> dict[str, Any]:
    """For a command that takes no script."""
    values, rest = parse(flags, arguments, environment, usage)
    if rest:
        raise UsageError(f"unexpected argument {rest[0]!r}; this command takes only flags")
    return values


def _convert(flag: Flag, source: str, text: str) -> Any:
    try:
        return flag.parse(text)
    except ValueError as error:
        shown = source if source.startswith("--") and not flag.metavar else f"{source}={text!r}"
        raise UsageError(f"{shown}: {error}") from None


def _find(flags: Sequence[Flag], spelling: str) -> Flag:
    dashed = spelling.replace("_", "-")
    names = {f"--{flag.name}": flag for flag in flags}
    for name, flag in names.items():
        if dashed == name or spelling == flag.short:
            return flag
    # torchrun takes abbreviations, and `--nnode` is all over users' scripts.
    matches = [name for name in names if len(dashed) > 2 and name.startswith(dashed)]
    if len(matches) == 1:
        return names[matches[0]]
    if matches:
        raise UsageError(f"{spelling!r} could mean {' or '.join(matches)}")
    if len(spelling.split()) > 1:
        raise UsageError(f"{spelling!r} came as one argument; join a flag and its value with '='")

    from difflib import get_close_matches

    if close := get_close_matches(dashed.lower(), names, n=1, cutoff=0.75):
        raise UsageError(f"unknown flag {spelling!r}; did you mean {close[0]}?")
    hint = "a script's own flags go after its name" if "--module" in names else "see --help"
    raise UsageError(f"unknown flag {spelling!r}; {hint}")


def describe(flags: Sequence[Flag]) -> str:
    """The table of flags for `--help`."""
    rows = {
        f"{flag.short + ', ' if flag.short else ''}--{flag.name} {flag.metavar}": flag.help
        for flag in flags
        if flag.help
    }
    width = max(map(len, rows))
    return "\n".join(f"  {usage:<{width}}  {text}" for usage, text in rows.items())
