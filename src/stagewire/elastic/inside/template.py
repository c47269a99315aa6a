"""The template: a worker's interpreter that imports the script's libraries, then forks on demand.

    keeper --+-- template -- (go-between) -- fork      the go-between exits at once, so
             +-- fork ...................... adopted   workers are the keeper's own children

A fork waits on its own socket until the keeper makes it a worker. Only then does `serve` return.
"""

import sys

_STARTUP_MODULES = frozenset(sys.modules)

# ruff: noqa: E402
import ctypes
import gc
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import PathFinder
from typing import Any, NoReturn

from . import TEMPLATE_VARIABLE, fork, wire
from .audit import audited
from .plan import Files, Plan, Step, library_directories


def serve() -> None:
    title = fork.ProcessTitle()
    descriptor = int(os.environ.pop(TEMPLATE_VARIABLE))
    os.set_inheritable(descriptor, False)
    keeper = socket.socket(fileno=descriptor)
    (target, is_module, limit), _ = wire.receive(keeper)
    template = _Template(keeper, target, is_module)
    output = template.load(limit)
    while True:
        request, sockets = wire.receive(keeper)
        if not request:
            os._exit(0)
        template.check(*request)
        forked = fork.fork_orphans(sockets) if sockets else []
        if isinstance(forked, socket.socket):
            keeper.close()
            template.leave()
            fork.become_worker(forked, title, output)
            return
        wire.send(keeper, ("forked", forked))


class _Template:
    def __init__(self, keeper: socket.socket, target: str, is_module: bool) -> None:
        self._keeper = keeper
        # Python puts this on the path only after the hook returns.
        self._home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        if not sys.flags.safe_path:
            sys.path.insert(0, self._home)
        self._make_plan = partial(Plan, target, is_module)
        self._plan = self._make_plan()
        # The steps that were taken, each with the variables that it read.
        self._taken: list[tuple[Step, set[str]]] = []
        self._files = Files()
        # Python sets these later too, and libraries take the program's name and place from them.
        self._main = vars(sys.modules["__main__"])
        if spec := self._plan.main:
            sys.argv[0] = str(spec.origin)
        self._main.update(__file__=os.path.join(os.getcwd(), sys.argv[0]), __spec__=spec)

    def load(self, limit: int) -> dict[int, bytes]:
        """Takes up to `limit` steps, and returns what they wrote to each descriptor."""
        steps = self._plan.steps
        if not self._plan.worthwhile:
            self._give_up("cold", "")
        self._check_shadows()
        thresholds = gc.get_threshold()
        # Imports make little garbage, and looking for it slows them by a fifth.
        gc.set_threshold(0)
        output: dict[int, bytes] = {}
        with _captured(1, output), _captured(2, output):
            for step in steps[:limit]:
                self._take(step)
            with _unnoticed():
                for step in self._lazy_steps()[: max(limit - len(steps), 0)]:
                    self._take(step)
        if gc.get_threshold()[0] == 0:
            gc.set_threshold(*thresholds)
        gc.freeze()  # A collection writes to every object, which in a fork copies every page.
        # Installing or removing a package changes its directory.
        libraries = library_directories()
        loaded = _module_files()
        self._files = Files([*libraries, *(f for f in loaded if not f.startswith(libraries))])
        return output

    def check(self, changed: list[str] | None) -> None:
        """Returns only if a fork would be right for workers that change these variables."""
        if changed is None:
            return
        self._check_shadows()
        if self._files.changed():
            self._give_up("stale")
        if self._plan.files.changed():
            old, self._plan = self._plan, self._make_plan()
            if (self._plan.steps, self._plan.edits_path) != (old.steps, old.edits_path):
                self._give_up("stale")
        for index, (step, read) in enumerate(self._taken):
            # The script may set a variable after its imports and before the lazy ones.
            named = self._plan.variables if index >= len(self._plan.steps) else ()
            if names := read.intersection([*changed, *named]):
                self._retreat(index, step, f"reads {min(names)}")

    def leave(self) -> None:
        self._main.pop("__file__", None)
        if not sys.flags.safe_path and self._home in sys.path:
            sys.path.remove(self._home)

    def _lazy_steps(self) -> list[Step]:
        """What the script's libraries would import at their first use."""
        # A directory that the script puts on its path may hide any module that these would load.
        if "torch" not in sys.modules or self._plan.edits_path:
            return []
        steps = [Step("torch._dynamo")]  # For any optimizer.
        if elastic := sys.modules.get("stagewire.elastic"):
            used = self._plan.elastic_names.intersection(elastic.__all__)
            steps.append(Step(elastic.__name__, tuple(sorted(used))))
        return steps

    def _take(self, step: Step) -> None:
        index = len(self._taken)
        read: set[str] = set()
        self._taken.append((step, read))
        try:
            with audited(partial(self._retreat, index, step), read):
                module = __import__(step.module, fromlist=step.names)
                for name in set(step.names) - {"*"}:
                    getattr(module, name)
        except BaseException:
            self._give_up("retreat", index, "")  # Each worker will show the error as its own.

    def _check_shadows(self) -> None:
        """A user's `random.py` must win over the one that this process has loaded."""
        if sys.flags.safe_path:
            return
        with suppress(OSError):
            stems = {name.partition(".")[0] for name in os.listdir(self._home)}
            for name in (stems & sys.modules.keys()) - _STARTUP_MODULES:
                spec = PathFinder.find_spec(name, [self._home])
                loaded = getattr(sys.modules[name], "__file__", None)
                if spec and spec.origin and loaded and spec.origin != loaded:
                    self._give_up("cold", f"{spec.origin} hides the module of that name")

    def _retreat(self, index: int, step: Step, reason: str) -> NoReturn:
        self._give_up("retreat", index, f"importing {step.module} {reason}")

    def _give_up(self, *message: Any) -> NoReturn:
        wire.send(self._keeper, message)
        os._exit(0)


def _module_files() -> Iterator[str]:
    script = sys.modules["__main__"]  # Which has a file, but has not run.
    for module in [module for module in list(sys.modules.values()) if module is not script]:
        # Asking a lazy module for an attribute in the usual way makes it import things.
        with suppress(AttributeError):
            if isinstance(file := object.__getattribute__(module, "__file__"), str):
                yield file


@contextmanager
def _unnoticed() -> Iterator[None]:
    """Undoes what an import that the script has not asked for would settle too early."""
    names, directory = set(os.environ), tempfile.tempdir
    yield
    tempfile.tempdir = directory
    for name in os.environ.keys() - names:
        del os.environ[name]


@contextmanager
def _captured(descriptor: int, output: dict[int, bytes]) -> Iterator[None]:
    """Keeps what imports print for each worker to print, unless they would find a terminal."""
    if os.isatty(descriptor):
        yield
        return
    original = os.dup(descriptor)
    # conda's Python has no os.memfd_create.
    with open(ctypes.CDLL(None).memfd_create(b"output", 1), "rb") as file:
        os.dup2(file.fileno(), descriptor)
        yield
        fork.flush_c_streams()
        os.dup2(original, descriptor)
        os.close(original)
        file.seek(0)
        output[descriptor] = file.read()
