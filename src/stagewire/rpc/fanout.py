"""Has several workers do something at once, this one included, and leaves none still working.

Futures would do, but each would wake a worker thread to be completed.
"""

from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from stagewire.rpc.calls import Call


def at_once[T](
    starters: Iterable[Callable[[], Call]],
    local: Callable[[], T],
    symptom: type[Exception] | tuple[()] = (),
) -> tuple[T, list[Any]]:
    """The result of `local`, and those of the calls. None belongs to an autograd context.

    All finish before the first failure is raised; one that is only a `symptom` comes last.
    """
    calls: list[Call] = []
    results: list[Any] = []
    errors: list[Exception] = []
    untraced = Context()
    try:
        for start in starters:
            try:
                calls.append(untraced.run(start))
            except Exception as error:
                errors.append(error)
        try:
            own = untraced.run(local)
        except Exception as error:
            errors.append(error)
        for call in calls:
            try:
                results.append(call.result())
            except Exception as error:
                errors.append(error)
        if errors:
            raise min(errors, key=lambda error: isinstance(error, symptom))
    except BaseException:
        for call in calls:
            call.peer.link.forget(call.id)
        errors.clear()  # their tracebacks hold this frame
        raise
    return own, results
