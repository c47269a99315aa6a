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
from typing import Any, NoReturn

from .variables import is_identity

# The value of a variable that no library knows. Whoever holds it has kept the whole environment.
_CANARY_NAME, _CANARY = "STAGEWIRE_CANARY", os.urandom(8).hex()
# Arrow's allocator starts this thread when it is loaded, and has fork handlers of its own.
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
# These go through the environment only to hand it to a child, or to find settings of their own.
_HARMLESS_SCANNERS = {"subprocess", "urllib", "torch"}
# A scan passes through these on its way here.
_MAPPINGS = {__name__, "os", "collections.abc", "_collections_abc"}
_LOOKUPS = "__getitem__", "__contains__", "get", "setdefault"
_SCANS = "__iter__", "keys", "items", "values", "copy", "__or__"

_seed, _python_is_seeded = random.seed, False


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

    def note(key: Any) -> None:
        if is_identity(name := os.fsdecode(key)):
            refuse(f"reads {name}")  # At once, before it acts on a wrong answer.
        read.add(name)

    def note_scan(*_: object) -> None:
        if _scanner() not in _HARMLESS_SCANNERS:
            refuse("goes through the whole environment")

    def watched_get(environment: Any, key: Any) -> Any:
        if key == _CANARY_NAME:
            return _CANARY
        note(key)
        return get(environment, key)

    def watched_copy(environment: Any) -> Any:
        lookups = {n: _after(note, getattr(dict, n)) for n in _LOOKUPS}
        scans = {n: _after(note_scan, getattr(dict, n)) for n in _SCANS}
        copy = type("dict", (dict,), lookups | scans)
        return copy({key: environment[key] for key in iterate(environment)})

    def watched_make_directory(*arguments: Any, **options: Any) -> Any:
        directories.append(make_directory(*arguments, **options))
        return directories[-1]

    descriptors, holders = _descriptors(), sys.getrefcount(_CANARY)
    with ExitStack() as stack:
        os.environ[_CANARY_NAME] = ""
        stack.callback(os.environ.pop, _CANARY_NAME, None)
        stack.enter_context(_replaced(environ, "__getitem__", watched_get))
        stack.enter_context(_replaced(environ, "__iter__", _after(note_scan, iterate)))
        stack.enter_context(_replaced(environ, "copy", watched_copy))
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


def _after(watch: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
    def watched(mapping: object, *arguments: object) -> Any:
        watch(*arguments[:1])
        return method(mapping, *arguments)

    return watched


def _scanner() -> str:
    """The top-level package whose code is going through the environment."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _MAPPINGS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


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
