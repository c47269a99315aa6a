"""Carries an exception to the caller: its own type, its attributes and the remote traceback.

Pickle rebuilds an exception by calling its class with `args`, which fails for every class whose
constructor takes something else. So the user's constructor is never called here.
"""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from stagewire.errors import RemoteError
from stagewire.transport.codec import dumps

_E = TypeVar("_E", bound=BaseException)

# Pickles to try in turn, a one-line summary, and a note for the exception.
Description = tuple[tuple[bytes, ...], str, str]


def describe(error: BaseException, where: object) -> Description:
    summary = "".join(traceback.format_exception_only(error)).strip()
    note = ""
    if error.__traceback__:
        note = f"\nRaised on {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    pickles = []
    # A handler's SystemExit or KeyboardInterrupt must not end the caller.
    if isinstance(error, Exception):
        with suppress(Exception):
            pickles.append(dumps(_recipe(error)))
        with suppress(Exception):
            pickles.append(dumps((_construct, (type(error), (str(error),)), None)))
    return tuple(pickles), summary, note


def rebuild(description: Description) -> Exception:
    pickles, summary, note = description
    error: Exception = RemoteError(summary)
    for data in pickles:
        with suppress(Exception):
            error = _follow(*pickle.loads(data))
            break
    if note:
        with suppress(Exception):  # a frozen dataclass takes no notes
            error.add_note(note)
    return error


def clone(error: _E) -> _E:
    """An equal exception with no traceback.

    Raising a stored one would tie the frames of all who caught it to whatever stores it.
    """
    try:
        twin: _E = _follow(*_recipe(error))
    except Exception:
        return error
    if notes := getattr(error, "__notes__", None):
        vars(twin)["__notes__"] = list(notes)
    return twin


def _recipe(error: BaseException) -> tuple[Callable[..., Any], tuple[Any, ...], Any]:
    reduced: Any = error.__reduce_ex__(5)
    make, arguments, *rest = reduced
    reducer = next(kind for kind in type(error).__mro__ if "__reduce__" in vars(kind))
    if reducer.__module__ == "builtins" and make is type(error):
        make, arguments = _construct, (make, arguments)
    return make, arguments, rest[0] if rest else None


def _construct(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _follow(make: Callable[..., Any], arguments: tuple[Any, ...], state: Any) -> Any:
    error = make(*arguments)
    if state:
        error.__setstate__(state)
    return error
