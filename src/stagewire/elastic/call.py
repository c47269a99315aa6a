"""`launch`: a job whose workers call a function, started from a running program.

The agent forks, so it cannot live in a caller that may have threads or torch. It runs as a new
program, and the call and its results pass through a private folder.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from stagewire.elastic.job import LaunchError
from stagewire.elastic.rendezvous import Failure
from stagewire.errors import SettingError, StagewireError

# What it imports at the top is imported once, ahead of all workers.
_SCRIPT = """\
{imports}from stagewire.elastic.call import furnish, serve
if __name__ == "__main__":
    serve(__file__)
else:  # In a child of multiprocessing that imports this script again.
    furnish(__file__, globals())
"""
_NOT_FOR_FUNCTIONS = {"module", "no_python", "run_path"}


class JobFailedError(StagewireError):
    """A launched job did not succeed. The message is the agent's summary."""

    def __init__(self, summary: str, failures: Sequence[Failure] = ()) -> None:
        super().__init__(summary)
        #: Each failed node's first failure, with the likeliest origin first.
        self.failures = tuple(failures)


def launch[Result](
    function: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **flags: object,
) -> dict[int, Result]:
    """Calls `function` in each worker of a job, and returns this node's results by global rank.

    `flags` are those of `stagewire run`, such as `nproc_per_node=2` or `cold=True`.
    """
    if not callable(function):
        raise TypeError(f"launch needs a function, not {function!r}")
    if isinstance(args, str | bytes) or hasattr(args, "shape"):
        raise TypeError("args must be a tuple of arguments; for a single one, write (argument,)")
    if refused := _NOT_FOR_FUNCTIONS & flags.keys():
        raise SettingError(f"{min(refused)} is for scripts, and cannot apply to a function")
    arguments = [_flag(name, value) for name, value in flags.items() if _is_set(value)]
    with tempfile.TemporaryDirectory(prefix="stagewire-call-") as name:
        folder = Path(name)
        _save_call(folder, (sys.argv, function, tuple(args), dict(kwargs or {})))
        imports = "import torch\n" if "torch" in sys.modules else ""
        (folder / "worker.py").write_text(_SCRIPT.format(imports=imports))
        status = _run_agent([name, str(os.getpid()), *arguments, str(folder / "worker.py")])
        return _results(folder, status)


def serve(script: str) -> None:
    """A worker's side of `launch`."""
    folder = Path(script).parent
    with (folder / "call").open("rb") as file:
        reader = pickle.Unpickler(file)
        sys.argv[:], function, args, kwargs = reader.load()
        _fill(vars(sys.modules["__main__"]), *reader.load())
    result = folder / f"result-{os.environ['STAGEWIRE_GENERATION']}-{os.environ['RANK']}"
    _save(result, function(*args, **kwargs))


def furnish(script: str, namespace: dict[str, Any]) -> None:
    """Gives a worker's child what it would have got by importing the caller's script."""
    _fill(namespace, *_load(Path(script).with_name("main")))


def _fill(namespace: dict[str, Any], main: FunctionType, definitions: dict[str, object]) -> None:
    # pickle and RPC then find them by name, and a callee uses its own globals, not a caller's copy.
    named = main.__globals__ | definitions
    namespace.update({name: value for name, value in named.items() if not name.startswith("__")})


def _save_call(folder: Path, call: object) -> None:
    """Saves `call`, and after it what that needs of `__main__`, which is also saved alone."""
    namespace, definitions = vars(sys.modules["__main__"]), {}

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            name = value.__name__ if isinstance(value, type | FunctionType) else ""
            if name and namespace.get(name) is value:
                definitions[name] = value
            return super().reducer_override(value)

    # Functions of `__main__` travel by value and share one copy of its globals, which an empty
    # function of that module brings along.
    main = FunctionType((lambda: None).__code__, namespace)
    with (folder / "call").open("wb") as file:
        writer = Writer(file)
        writer.dump(call)
        writer.dump((main, definitions))
    _save(folder / "main", (main, definitions))


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _flag(name: str, value: object) -> str:
    if isinstance(value, Mapping):
        value = ",".join(f"{key}={item}" for key, item in value.items())
    return f"--{name}" if value is True else f"--{name}={value}"


def _run_agent(arguments: list[str]) -> int:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "stagewire.launcher.called", *arguments],
        env=os.environ | {"PYTHONPATH": path},
        # Ctrl-C reaches the caller alone, as a notebook's interrupt does, and is passed on once.
        start_new_session=True,
    ) as agent:
        try:
            return agent.wait()
        except BaseException as error:
            number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
            while agent.poll() is None:
                agent.send_signal(number)
                with suppress(KeyboardInterrupt):
                    agent.wait()
                number = signal.SIGINT
            raise


def _results(folder: Path, status: int) -> dict[int, Any]:
    try:
        outcome = json.loads((folder / "outcome").read_bytes())
    except (OSError, ValueError):
        raise LaunchError(f"the agent ended with status {status}, and left no outcome") from None
    if "error" in outcome:
        raise (SettingError if outcome["usage"] else LaunchError)(outcome["error"])
    if not outcome["succeeded"]:
        failures = [Failure(**fields) for fields in outcome["failures"]]
        raise JobFailedError("\n  ".join(outcome["summary"]), failures)
    paths = {rank: folder / f"result-{outcome['generation']}-{rank}" for rank in outcome["ranks"]}
    # A worker that leaves by `sys.exit(0)` has succeeded, with no result.
    return {rank: _load(path) if path.exists() else None for rank, path in paths.items()}


def _save(path: Path, value: object) -> None:
    with path.open("wb") as file:
        cloudpickle.dump(value, file)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
