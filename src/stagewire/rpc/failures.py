"""Carries an exception to the caller: its own type, its attributes and the remote traceback.

Pickle rebuilds an exception by calling its class with `args`, which fails for every class whose
constructor takes something else. So the user's constructor is never called here.
"""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import MemberDescriptorType
from typing import Any

from stagewire.errors import RemoteError
from stagewire.transport.codec import dumps

# Pickles to try in turn, a one-line summary, and the exception's notes.
Description = tuple[tuple[bytes, ...], str, list[str]]
# What to call, with which arguments, and the state to give the result.
_Recipe = tuple[Callable[..., Any], tuple[Any, ...], Any]

_FRAMES_KEPT = 1024
_place = attrgetter("filename", "name", "line", "lineno", "end_lineno", "colno", "end_colno")
_frame_texts: dict[object, str] = {}


def describe(error: BaseException, where: object) -> Description:
    pickles = []
    # A handler's SystemExit or KeyboardInterrupt must not end the caller.
    if isinstance(error, Exception):
        for recipe in _recipe, _recipe_of_what_pickles:
            with suppress(Exception):
                pickles.append(dumps(recipe(error)))
                break
        with suppress(Exception):
            pickles.append(dumps(_recipe_of_text(error)))
    return tuple(pickles), *_texts(error, where)


def rebuild(description: Description) -> Exception:
    pickles, summary, notes = description
    error: Exception = RemoteError(summary)
    for data in pickles:
        with suppress(Exception):
            candidate = _follow(*pickle.loads(data))
            str(candidate)  # it may need a field that could not travel
            if isinstance(candidate, Exception):
                error = candidate
                break
    return _with_notes(error, notes)


def detach(error: BaseException, where: object) -> Exception:
    """An equal exception that is safe to store: its traceback is text, so the frames can go."""
    summary, notes = _texts(error, where)
    twin = clone(error)
    if twin is error or not isinstance(twin, Exception):
        return _with_notes(RemoteError(summary), notes)
    return _with_notes(twin, notes)


def clone[E: BaseException](error: E) -> E:
    """An equal exception with no traceback.

    Raising a stored one would tie the frames of all who caught it to whatever stores it.
    """
    for recipe in _recipe, _recipe_of_fields:
        with suppress(Exception):
            twin: E = _follow(*recipe(error))
            if type(twin) is type(error):
                return _with_notes(twin, _notes(error))
    return error


def annotate(error: BaseException, note: str) -> None:
    """Like `add_note`, which a frozen dataclass refuses."""
    _with_notes(error, [*_notes(error), note])


def _notes(error: BaseException) -> list[str]:
    return [str(note) for note in vars(error).get("__notes__", ())]


def _with_notes[E: BaseException](error: E, notes: list[str]) -> E:
    if notes:
        vars(error)["__notes__"] = notes
    return error


class _Stack(traceback.StackSummary):
    """Remembers each frame's text. Parsing a line to draw its carets takes longer than a call."""

    def format_frame_summary(self, frame_summary: Any, **options: Any) -> str:
        key = _place(frame_summary)
        if (text := _frame_texts.get(key)) is None:
            if len(_frame_texts) >= _FRAMES_KEPT:
                _frame_texts.clear()
            text = _frame_texts[key] = super().format_frame_summary(frame_summary, **options)
        return text


def _texts(error: BaseException, where: object) -> tuple[str, list[str]]:
    report = traceback.TracebackException.from_exception(error)
    report.stack = _Stack(report.stack)
    # They hold the tracebacks of earlier hops. Quoting them would double the text at every hop.
    report.__notes__ = None
    notes = _notes(error)
    if error.__traceback__:
        notes.append(f"\nRaised on {where}:\n{''.join(report.format()).rstrip()}")
    return "".join(report.format_exception_only()).strip(), notes


def _recipe(error: BaseException) -> _Recipe:
    reducer = next(
        kind for kind in type(error).__mro__ if vars(kind).keys() & {"__reduce__", "__reduce_ex__"}
    )
    if reducer.__module__ == "builtins":
        return _recipe_of_fields(error)
    reduced: Any = error.__reduce_ex__(5)
    return reduced[0], reduced[1], reduced[2] if len(reduced) > 2 else None


def _recipe_of_fields(error: BaseException) -> _Recipe:
    _, arguments, *state = _builtin_base(type(error)).__reduce__(error)
    fields = dict(state[0]) if state else {}
    fields.pop("__notes__", None)
    for kind in type(error).__mro__:
        if vars(kind).get("__slots__"):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(error, name):
                    fields[name] = getattr(error, name)
    return _construct, (type(error), arguments, fields), None


def _recipe_of_what_pickles(error: BaseException) -> _Recipe:
    kind, arguments, fields = _recipe_of_fields(error)[1]
    fields = {name: _or_repr(value) for name, value in fields.items()}
    return _construct, (kind, tuple(map(_or_repr, arguments)), fields), None


def _recipe_of_text(error: BaseException) -> _Recipe:
    """For a caller that lacks the class of one of the fields."""
    return _construct, (type(error), (str(error),), {}), None


def _or_repr(value: object) -> object:
    try:
        dumps(value)
    except Exception:
        return repr(value)
    return value


def _builtin_base(kind: type[BaseException]) -> Any:
    """The class whose layout `kind` has, which among several bases need not be the first."""
    base: Any = kind
    while base.__module__ != "builtins":
        base = base.__base__
    return base


def _construct(
    kind: type[BaseException], arguments: tuple[Any, ...], fields: dict[str, Any]
) -> BaseException:
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    for name, value in fields.items():
        object.__setattr__(error, name, value)
    return error


def _follow(make: Callable[..., Any], arguments: tuple[Any, ...], state: Any) -> Any:
    error = make(*arguments)
    if state:
        error.__setstate__(state)
    return error
