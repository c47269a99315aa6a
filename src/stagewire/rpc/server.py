"""The called side: runs a request, and sends or keeps its outcome."""

import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import copy_context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from stagewire._native import Parcel
from stagewire.errors import ClosedError, PeerError
from stagewire.rpc.envelopes import Envelopes, Note
from stagewire.rpc.failures import describe, rebuild
from stagewire.rpc.functions import MARK
from stagewire.rpc.futures import Future
from stagewire.rpc.references import References, Slot
from stagewire.rpc.tracing import Mark, Traces, active
from stagewire.transport.codec import pack
from stagewire.transport.group import Member, Peer
from stagewire.transport.names import find

if TYPE_CHECKING:
    from stagewire.rpc.event_loop import EventLoop


class Server:
    def __init__(
        self, me: Member, references: References, traces: Traces, envelopes: Envelopes
    ) -> None:
        self._me = me
        self._references, self._traces = references, traces
        self._seal, self._open = envelopes.seal, envelopes.open
        self._loop: EventLoop | None = None
        self._loop_lock = threading.Lock()

    def serve(self, task: Parcel, caller: Peer | None) -> None:
        """`caller` is None if it has been lost since it sent the request."""
        note = task.note
        if note and note[2] and (trace := self._traces.enter(Mark(*note[2]))):
            active.set(trace)
            with trace.scope():
                self._execute(task, note, caller)
        else:
            self._execute(task, note, caller)

    def _execute(self, task: Parcel, note: Note | None, caller: Peer | None) -> None:
        slot = self._references.begin_creation(note[1]) if note and note[1] else None
        try:
            target, args, kwargs = self._open(task, note)
            if type(target) is str:
                target = find(target)
            elif type(target) is tuple:
                ref, method = target
                source = self._references.slot(ref) if type(ref) is tuple else ref._slot
                if method is None:
                    return self._answer_when_done(source, task, caller, slot)
                target = getattr(source.wait(), method)
            value = target(*args, **kwargs) if kwargs else target(*args)
            if type(value) is CoroutineType:
                return self._answer_when_done(self._run_coroutine(value), task, caller, slot)
            if getattr(target, MARK, None) is True:
                return self._answer_when_done(value, task, caller, slot)
        except BaseException as error:
            return self._answer(task, caller, slot, None, error)
        return self._answer(task, caller, slot, value, None)

    def stop(self) -> None:
        if self._loop:
            self._loop.stop()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._loop_lock:
            if self._loop is None:
                from stagewire.rpc.event_loop import EventLoop

                self._loop = EventLoop(self._me)
        return self._loop.submit(coroutine)

    def _answer_when_done(
        self, future: Any, task: Parcel, caller: Peer | None, slot: Slot | None
    ) -> None:
        def answer(done: Any) -> None:
            value, error = None, done.exception() if hasattr(done, "exception") else None
            if error is None:
                try:
                    value = done.value() if hasattr(done, "value") else done.result()
                except BaseException as raised:
                    error = raised
            self._answer(task, caller, slot, value, error)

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
        if slot is not None:
            if error is None:
                slot.set_result(value)
            else:
                slot.set_exception(rebuild(describe(error, self._me)))
            value = error = None  # the reply only confirms that the value has been made
        if caller is None:
            return
        if error is None:
            try:
                task.reply(self._seal(value, caller), False)
                return
            except Exception as unsendable:
                unsendable.add_note("The function returned, but its result could not be sent.")
                error = unsendable
        with suppress(PeerError, ClosedError):  # the caller has gone
            task.reply(pack(describe(error, self._me)), True)


def reset_thread_state() -> None:
    """Undo what a task left switched on or off in torch, so that the next starts clean."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "is_autocast_enabled"):  # absent, or half imported
        return
    if not torch.is_grad_enabled():
        torch.set_grad_enabled(True)
    if torch._C._is_any_autocast_enabled():
        for device in "cpu", "cuda":
            torch.set_autocast_enabled(device, False)
