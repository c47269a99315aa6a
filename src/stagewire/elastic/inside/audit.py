"""Noticing when an import does something that forks of this process could not each own.

Such an import is left to the workers. Since it cannot be undone, the template is then replaced
by one that stops short of it.
"""

import gc
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, NoReturn

from .variables import ALWAYS_SET, is_identity

# The value of a variable that no library knows. Whoever holds it has kept the whole environment.
_CANARY_NAME, _CANARY = "STAGEWIRE_CANARY", os.urandom(8).hex()
# Arrow's allocator starts this thread when it is loaded, and has fork handlers of its own.
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}

_seed, _python_is_seeded = random.seed, False


class _Decoy(str):
    """The name of a variable that every worker has, for scans and copies of the environment.

    Many libraries look there for settings of their own, which is harmless. One that looks for
    this name has to compare with it, as even a plain dict's lookup does.
    """

    #: Set only while an import is audited.
    refuse: Callable[[str], NoReturn] | None = None
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return self._note(str.__eq__(self, other) is True)

    def startswith(self, *arguments: Any) -> bool:
        return self._note(super().startswith(*arguments))

    def _note(self, is_found: bool) -> bool:
        if is_found and _Decoy.refuse:
            _Decoy.refuse(f"reads {self}")
        return is_found


_DECOYS = [_Decoy(name) for name in sorted(ALWAYS_SET)]


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)


@contextmanager
def audited(refuse: Callable[[str], NoReturn], read: set[str]) -> Iterator[None]:
    """Calls `refuse` with the reason if the body is unfit. `read` gets the variables it reads."""
    environ = type(os.environ)
    get, iterate, make_directory = environ.__getitem__, environ.__iter__, tempfile.mkdtemp
    directories: list[str] = []

    def watched_get(environment: Any, key: Any) -> Any:
        name = os.fsdecode(key)
        if isinstance(key, _Decoy) or key == _CANARY_NAME:
            return _CANARY
        if is_identity(name):
            refuse(f"reads {name}")  # At once, before it acts on a wrong answer.
        read.add(name)
        return get(environment, key)

    def watched_iterate(environment: Any) -> Iterator[Any]:
        return chain(iterate(environment), _DECOYS if environment is os.environ else ())

    def watched_make_directory(*arguments: Any, **options: Any) -> Any:
        directories.append(make_directory(*arguments, **options))
        return directories[-1]

    descriptors, holders = _descriptors(), sys.getrefcount(_CANARY)
    with ExitStack() as stack:
        os.environ[_CANARY_NAME] = ""
        stack.callback(os.environ.pop, _CANARY_NAME, None)
        stack.enter_context(_replaced(environ, "__getitem__", watched_get))
        stack.enter_context(_replaced(environ, "__iter__", watched_iterate))
        stack.enter_context(_replaced(_Decoy, "refuse", refuse))
        stack.enter_context(_replaced(tempfile, "mkdtemp", watched_make_directory))
        stack.enter_context(_replaced(random, "seed", _watched_seed))
        yield
    if sys.getrefcount(_CANARY) > holders or _descriptors() - descriptors:
        gc.collect()
    if _started_cuda():
        refuse("starts CUDA")
    if sys.getrefcount(_CANARY) > holders:
        refuse("keeps a copy of the environment")
    if opened := _descriptors() - descriptors:
        refuse(f"keeps {min(target for _, target in opened)} open")
    if any(map(os.path.exists, directories)):
        refuse("makes a temporary directory")
    if _was_seeded():
        refuse("seeds a random generator")
    if _has_children():
        refuse("starts a process")
    if _has_threads():
        refuse("starts a thread")


def _descriptors() -> set[tuple[str, str]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # One of them was the listing's own.
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return {entry for entry in found if entry[1] not in (os.devnull, "/dev/urandom")}


def _started_cuda() -> bool:
    # Merely asking whether there is a GPU starts the driver, which leaves /dev/nvidiactl open.
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def _watched_seed(a: Any = None, version: int = 2) -> None:
    global _python_is_seeded
    _python_is_seeded = a is not None
    _seed(a, version)


def _was_seeded() -> bool:
    if _python_is_seeded:
        return True
    # A seed that torch drew for itself has 53 bits or more; one that a person chose is small.
    if (torch := sys.modules.get("torch.random")) and torch.initial_seed() < 1 << 32:
        return True
    numpy = sys.modules.get("numpy.random")
    return bool(numpy and numpy.get_bit_generator().seed_seq is None)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _has_threads() -> bool:
    if not _other_threads():
        return False
    # An idle pool that is ready for forks, as OpenBLAS's is, ends its threads at the first one.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    for _ in range(100):  # The kernel lists a thread for a moment after it has been joined.
        if not _other_threads():
            return False
        time.sleep(0.002)
    return True


def _other_threads() -> set[str]:
    names = set()
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
            names.add(file.read().strip())
    return names - _FORK_SAFE_THREADS
