"""The called side: runs a request, and sends or keeps its outcome."""

import threading
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from contextvars import copy_context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from stagewire._native import Parcel
from stagewire.errors import ClosedError, PeerError
from stagewire.locks import signal_safe
from stagewire.rpc.calls import Request
from stagewire.rpc.envelopes import Envelopes, Note
from stagewire.rpc.failures import annotate, describe, detach
from stagewire.rpc.functions import answers_later, value_of
from stagewire.rpc.futures import Future, Slot
from stagewire.rpc.references import References
from stagewire.rpc.tracing import Mark, Traces, active
from stagewire.transport.codec import pack
from stagewire.transport.group import Member, Peer
from stagewire.transport.names import find

if TYPE_CHECKING:
    from stagewire.rpc.event_loop import EventLoop

_UNSENDABLE = "The function returned, but its result could not be sent."
_UNMARKED = " To answer with a future's value, decorate it with rpc.functions.async_execution."
_FETCHERS = __name__, "stagewire.rpc.functions", "torch.futures", "concurrent.futures._base"


class Server:
    def __init__(
        self,
        me: Member,
        references: References,
        traces: Traces,
        envelopes: Envelopes,
        track_unanswered: bool,
    ) -> None:
        self._me = me
        self._references, self._traces = references, traces
        self._seal, self._open = envelopes.seal, envelopes.open
        self._loop: EventLoop | None = None
        self._loop_lock = signal_safe(threading.Lock())
        self._stopped = False
        self._put_aside: dict[tuple[int, int], Callable[[], None]] = {}  # by link and id
        # The requests that have started, by caller and id. Only a worker that may leave before the
        # others have finished needs to know them.
        self.unanswered: set[tuple[Peer, int]] | None = set() if track_unanswered else None

    def serve(self, task: Parcel, caller: Peer | None) -> None:
        """`caller` is None if it has been lost since it sent the request."""
        if self.unanswered is not None and caller:
            self.unanswered.add((caller, task.id))
        note = task.note
        slot = self._references.begin_creation(note[1]) if note and note[1] else None
        if note and note[2] and (trace := self._traces.enter(Mark(*note[2]))):
            active.set(trace)
            with trace.scope():
                self._execute(task, caller, slot, note)
        else:
            self._execute(task, caller, slot, note)

    def resume(self, task: Parcel) -> None:
        if put_aside := self._put_aside.pop((task.link_key, task.id), None):
            put_aside()

    def _execute(
        self,
        task: Parcel,
        caller: Peer | None,
        slot: Slot | None,
        note: Note | None,
        request: Request | None = None,
    ) -> None:
        try:
            target, args, kwargs = request = request or self._open(task, note)
            if type(target) is str:
                target = find(target)
            elif type(target) is tuple:
                ref, method = target
                source = self._references.slot(ref) if type(ref) is tuple else ref._slot
                if method is None:
                    return self._answer_when_done(source, task, caller, slot)
                if not source.done():
                    return self._execute_when_made(source, task, caller, slot, request)
                target = getattr(source.value(), method)
            value = target(*args, **kwargs) if kwargs else target(*args)
            if type(value) is CoroutineType:
                return self._answer_when_done(self._run_coroutine(value), task, caller, slot)
            if answers_later(target):
                return self._answer_when_done(value, task, caller, slot)
        except BaseException as error:
            self._answer(task, caller, slot, None, error)
            # A handler that keeps its exception, even in a variable, must not keep the arguments.
            error.with_traceback(None)
            return None
        return self._answer(task, caller, slot, value, None)

    def _execute_when_made(
        self, source: Slot, task: Parcel, caller: Peer | None, slot: Slot | None, request: Request
    ) -> None:
        """A method call on a value that is still being made holds no thread meanwhile."""

        def execute() -> None:
            with trace.scope() if (trace := active.get()) else nullcontext():
                self._execute(task, caller, slot, None, request)

        context = copy_context()
        self._put_aside[task.link_key, task.id] = lambda: context.run(execute)
        source.add_done_callback(lambda _: task.resume())

    def on_lost(self, caller: Peer) -> None:
        if self.unanswered:
            self.unanswered -= {call for call in self.unanswered.copy() if call[0] is caller}

    def stop(self) -> None:
        with self._loop_lock:
            self._stopped = True
        self._put_aside.clear()
        if self._loop:
            self._loop.stop()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._loop_lock:
            if self._stopped:
                coroutine.close()
                raise ClosedError(f"{self._me} has shut down")
            if self._loop is None:
                from stagewire.rpc.event_loop import EventLoop

                self._loop = EventLoop(self._me)
            return self._loop.submit(coroutine)

    def _answer_when_done(
        self, future: Any, task: Parcel, caller: Peer | None, slot: Slot | None
    ) -> None:
        def answer(done: Any) -> None:
            if isinstance(done, Future) and (failure := done.exception()) is not None:
                return self._answer(task, caller, slot, None, failure)
            try:
                value = value_of(done)
            except BaseException as error:
                return self._answer(task, caller, slot, None, _as_stored(error))
            return self._answer(task, caller, slot, value, None)

        if not hasattr(future, "add_done_callback"):
            raise TypeError(
                f"an async_execution function must return a future, not {type(future).__name__}"
            )
        if future.done():
            answer(future)
        else:
            # torch's futures would run the callback in the context of whoever completes them.
            context = copy_context()
            future.add_done_callback(lambda done: context.run(answer, done))

    def _answer(
        self,
        task: Parcel,
        caller: Peer | None,
        slot: Slot | None,
        value: Any,
        error: BaseException | None,
    ) -> None:
        try:
            if slot is not None:
                slot.complete(value, None if error is None else detach(error, self._me))
                value = error = None  # the reply only confirms that the value has been made
            if caller is None:
                return
            if error is not None:
                self._refuse(task, error)
                return
            try:
                task.reply(self._seal(value, caller, None, task), False)
            except BaseException as unsendable:
                annotate(unsendable, _UNSENDABLE + _UNMARKED * hasattr(value, "add_done_callback"))
                self._refuse(task, unsendable)
        finally:
            if self.unanswered and caller:
                self.unanswered.discard((caller, task.id))

    def _refuse(self, task: Parcel, error: BaseException) -> None:
        with suppress(PeerError, ClosedError):  # the caller has gone
            task.reply(pack(describe(error, self._me)), True)


def _as_stored(error: BaseException) -> BaseException:
    """Take the frames that fetched a future's exception off its traceback again.

    They refer to the future, and the collector cannot see a cycle that runs through torch's.
    """
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__") in _FETCHERS:
        entry = entry.tb_next
    return error.with_traceback(entry)
