"""Exceptions on their way to the caller."""

import dataclasses
import json
import subprocess
import sys
import threading
import types

import pytest
import torch

from stagewire import rpc
from stagewire.errors import RemoteError
from stagewire.rpc.failures import clone, describe, detach, rebuild
from tests.rpc.scenes import Unloadable, echo, on, on_w0, throw


class TwoArgumentsError(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class SlottedError(Exception):
    __slots__ = ("code",)

    def __init__(self):
        self.code = 7


class EmptyError(Exception):
    def __len__(self):
        return 0


class MixedError(KeyError, FileNotFoundError):
    pass


class HoldingError(Exception):
    def __init__(self, held):
        self.held, self.code = held, 7

    def __str__(self):
        return f"code {self.code}"


def raised(error):
    try:
        raise error
    except BaseException as caught:
        return caught


def carry(error):
    return rebuild(describe(error, "there"))


@pytest.mark.parametrize("copy", [carry, clone, lambda error: detach(error, "there")])
@pytest.mark.parametrize(
    ("error", "field"),
    [
        (KeyError("key"), "args"),
        (FileNotFoundError(2, "missing", "path"), "filename"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object"),
        (ImportError("no", name="module"), "name"),
        (SyntaxError("bad", ("file", 1, 2, "text")), "lineno"),
        (StopIteration(3), "value"),
        (ExceptionGroup("several", [ValueError(1)]), "message"),
        (json.JSONDecodeError("bad", "{", 1), "pos"),
        (subprocess.CalledProcessError(3, "ls"), "returncode"),
        (torch.OutOfMemoryError("full"), "args"),
        (TwoArgumentsError(7, reason="why"), "code"),
        (FrozenError(7), "code"),
        (SlottedError(), "code"),
        (EmptyError("empty"), "args"),
        (MixedError("mixed"), "args"),
        (HoldingError(threading.Lock()), "code"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_copy_has_the_type_text_and_fields(copy, error, field):
    twin = copy(raised(error))
    assert twin is not error
    assert (type(twin), str(twin)) == (type(error), str(error))
    assert getattr(twin, field) == getattr(error, field)
    assert twin.__traceback__ is None


def test_a_field_that_does_not_load_leaves_the_type_and_text():
    error = ValueError("text")
    error.field = Unloadable()
    assert repr(carry(error)) == "ValueError('text')"


def test_an_exception_that_would_not_print_becomes_a_remote_error():
    twin = carry(HoldingError(Unloadable()))
    assert type(twin) is RemoteError
    assert str(twin).endswith("HoldingError: code 7")


def test_causes_and_notes_are_kept():
    error = ValueError("effect")
    error.__cause__ = raised(KeyError("cause"))
    error.add_note("advice")
    advice, report = carry(raised(error)).__notes__
    assert advice == "advice"
    assert "KeyError: 'cause'" in report


def test_each_hop_adds_one_traceback():
    error = ValueError("deep")
    for _ in range(12):
        error = carry(raised(error))
    assert "".join(error.__notes__).count("Traceback") == 12


def fail_with_code():
    raise TwoArgumentsError(7, reason="why")


@on_w0()
def test_every_kind_of_call_raises_the_type_with_the_remote_traceback():
    for call in (
        lambda: rpc.rpc_sync("w1", fail_with_code),
        rpc.rpc_async("w1", fail_with_code).wait,
        rpc.remote("w1", fail_with_code).to_here,
        rpc.remote("w0", fail_with_code).local_value,
        rpc.remote("w1", fail_with_code).rpc_sync().method,
    ):
        with pytest.raises(TwoArgumentsError, match=r"(?s)on worker 'w.*in fail_with_code") as info:
            call()
        assert (str(info.value), info.value.code) == ("7: why", 7)


def raise_a_private_class():
    module = sys.modules["private"] = types.ModuleType("private")
    module.PrivateError = type("PrivateError", (Exception,), {"__module__": "private"})
    raise module.PrivateError("details")


@on_w0()
def test_an_unknown_class_becomes_a_remote_error():
    with pytest.raises(RemoteError, match=r"(?s)PrivateError: details.*raise_a_private_class"):
        on("w1", raise_a_private_class)


@on_w0()
def test_a_local_class_is_caught_as_itself():
    class LocalError(Exception):
        pass

    with pytest.raises(LocalError):
        on("w1", lambda: throw(LocalError()))


@on_w0(num_worker_threads=1)
def test_exits_and_interrupts_end_neither_side():
    for error in SystemExit(3), KeyboardInterrupt():
        with pytest.raises(RemoteError, match=type(error).__name__):
            on("w1", throw, error)
        with pytest.raises(RemoteError, match=type(error).__name__):
            rpc.remote("w1", throw, (error,)).to_here()
    assert on("w1", echo, 1) == 1


def fail_at_the_bottom(depth):
    if depth == 0:
        raise KeyError("bottom")
    on(depth % 2, fail_at_the_bottom, depth - 1)


@on_w0()
def test_an_exception_climbs_fifty_calls():
    with pytest.raises(KeyError, match="bottom") as caught:
        on("w1", fail_at_the_bottom, 50)
    assert len(caught.value.__notes__) == 51
