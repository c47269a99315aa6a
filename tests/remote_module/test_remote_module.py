"""RemoteModule against the same module in one process."""

import copy
import gc
import inspect
import io
import pickle
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Protocol

import pytest
import torch
from torch import Tensor, nn, optim
from torch.testing import assert_close

from stagewire import rpc
from stagewire.errors import ClosedError
from stagewire.remote_module import RemoteModule, parameter_rrefs
from stagewire.rpc import RRef, autograd
from stagewire.rpc.optim import DistributedOptimizer

X = torch.linspace(-1, 1, 12).reshape(4, 3)


def drive(rank, script):
    return script() if rank == 0 else None


class Block(nn.Module):
    def __init__(self, seed=0, *, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.ones(3))
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(dropout))

    def forward(self, x, shift=0.0):
        return self.layers(x) * self.gain + shift

    def scaled(self, x, /, *, by=2):
        return self(x) * by

    @staticmethod
    def where():
        return rpc.get_worker_info().name


class Located(Protocol):
    @staticmethod
    def where() -> str: ...


class BlockInterface(Located, Protocol):
    def forward(self, x: Tensor, shift: float = 0.0) -> Tensor: ...

    def scaled(self, x: Tensor, /, *, by: int = 2) -> Tensor:
        """The output, multiplied."""


def sandwich(middle):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 3), middle, nn.Linear(3, 2))


def train(model, steps=2):
    optimizer = DistributedOptimizer(optim.SGD, parameter_rrefs(model), lr=0.1)
    for _ in range(steps):
        with autograd.context() as context_id:
            autograd.backward(context_id, [model(X).sin().sum()])
            optimizer.step(context_id)


def train_plainly(model, steps=2):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).sin().sum().backward()
        optimizer.step()


def calls():
    plain = Block(5)
    for place, owner in ("w1/cpu", "w1"), ("rank:1", "w1"), ("w0", "w0"):
        remote = RemoteModule(place, Block, args=[5], kwargs={"dropout": 0.0})
        assert_close(remote(X, shift=1), plain(X, 1))
        assert_close(torch.futures.wait_all([remote.forward_async(X, 2)]), [plain(X, 2)])
        assert remote.get_module_rref().owner_name() == remote.on == owner
        assert repr(remote) == f"RemoteModule({owner}/cpu)"
        assert_close([p.to_here() for p in remote.remote_parameters()], list(plain.parameters()))
        assert len(remote.remote_parameters(recurse=False)) == 1
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            remote(X.T)

    lazy = RemoteModule("w1", nn.LazyLinear, (2,))  # made by a hook of the module's own
    lazy.register_forward_hook(lambda module, inputs, output: output.shape)
    assert lazy(X) == (4, 2)


def test_calls_and_parameters(job):
    job.run_rpc(drive, 2, calls)


def inside_a_parent():
    model = sandwich(RemoteModule("w1", Block, kwargs={"dropout": 0.5}, interface=BlockInterface))
    plain = sandwich(Block(dropout=0.5))
    rpc.rpc_sync("w1", seed_dropout)
    train(model)
    seed_dropout()
    train_plainly(plain)

    assert model.eval() is model
    assert not model[1].training
    assert_close(model(X), plain.eval()(X))
    assert_close(model[1].scaled(X, by=3), plain[1].scaled(X, by=3))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_close(model.state_dict(), plain.state_dict())
    assert len(list(model.parameters())) == 4
    assert model[1].train() is model[1]
    assert not torch.equal(model(X), model(X))

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    for other in sandwich(Block(7)), sandwich(RemoteModule("w1", Block, (7,))):
        file.seek(0)
        other.load_state_dict(torch.load(file))
        assert_close(other.eval()(X), model.eval()(X))
    model.load_state_dict(plain.state_dict())
    assert_close(model(X), plain(X))


def seed_dropout():
    torch.manual_seed(3)


def test_a_local_parent_trains_switches_saves_and_loads_it(job):
    job.run_rpc(drive, 2, inside_a_parent)


class Versioned(nn.Module):
    _version = 3

    def get_extra_state(self):
        return {"note": "kept"}

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def loading():
    remote = RemoteModule("w1", Block)
    model = nn.ModuleDict({"a": remote, "ab": nn.Linear(1, 1)})
    state = model.state_dict()
    state["a.stray"] = state.pop("a.gain")
    assert model.load_state_dict(state, strict=False) == (["a.gain"], ["a.stray"])
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"a\.gain".*Unexpected.*"a\.stray"'):
        model.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"(?s)a on w1.*size mismatch for gain"):
        model.load_state_dict({"a.gain": torch.ones(9)}, strict=False)

    with autograd.context():
        remote.load_state_dict(Block(4).double().state_dict(keep_vars=True), assign=True)
    assert_close(remote(X.double()), Block(4).double()(X.double()))

    def make():
        return nn.Sequential(Versioned())

    def loaded(target, state):
        target.load_state_dict(state)
        inner = remote.get_module_rref().to_here()[0]
        assert inner.extra == {"note": "kept"}
        return inner.loaded_version

    remote = RemoteModule("w1", make)
    parent, old = nn.Sequential(remote), make().state_dict()
    old._metadata["0"]["version"] = 2
    assert loaded(remote, old) == 2
    assert loaded(remote, dict(old)) is None
    assert loaded(parent, parent.state_dict()) == 3
    assert loaded(parent, nn.Sequential(make()).state_dict()) == 3
    assert parent.state_dict()._metadata["0.0"] == {"version": 3}


def test_loading_reports_keys_and_keeps_versions(job):
    job.run_rpc(drive, 2, loading)


def interfaces():
    remote, plain = RemoteModule("w1", Block, interface=BlockInterface), Block()
    assert remote.where() == remote.where_async().wait() == "w1"
    assert_close(remote.scaled_async(X).wait(), plain.scaled(X))
    assert_close(remote(x=X, shift=1), plain(X, 1))
    assert str(inspect.signature(remote.scaled)) == (
        "(x: torch.Tensor, /, *, by: int = 2) -> torch.Tensor"
    )
    assert inspect.signature(remote.forward_async).return_annotation == rpc.Future[Tensor]
    assert remote.scaled_async.__doc__ == "The output, multiplied."

    sent = rpc.stats()["peers"]["w1"]["calls_sent"]
    for message, call in {
        r"BlockInterface\.forward\(x.*missing a required argument: 'x'": remote,
        "too many positional": lambda: remote.scaled(X, 3),
        r"scaled_async.*unexpected keyword argument 'bye'": lambda: remote.scaled_async(X, bye=3),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    assert rpc.stats()["peers"]["w1"]["calls_sent"] == sent

    assert RemoteModule("w1", Block, interface=Block).where() == "w1"
    assert RemoteModule.init_from_module_rref("w1", remote.module_rref, Located).where() == "w1"
    for message, interface in {
        "Block lacks these methods of the interface: fly": type("I", (), {"fly": lambda s: 0}),
        "hide RemoteModule's own": type("I", (), {"remote_parameters": lambda s: 0}),
        "a_async would hide": type("I", (), {"a": lambda s: 0, "a_async": lambda s: 0}),
        "must take self": type("I", (), {"where": lambda: 0}),
        "no public methods": object,
        "must be a class": plain,
    }.items():
        with pytest.raises(TypeError, match=message):
            RemoteModule("w1", Block, interface=interface)


def test_an_interface_gives_checked_methods(job):
    job.run_rpc(drive, 2, interfaces)


kept, freed = [], threading.Event()


def watched_table():
    table = nn.Sequential(Block(), nn.Identity())
    table.register_buffer("ballast", torch.zeros(1 << 20))
    table.where = Block.where
    weakref.finalize(table, freed.set)
    return table


def keep(handle):
    gc.disable()
    kept.append(handle)


def train_and_drop():
    handle = kept.pop()
    train(handle)
    return handle.where(), handle(X), bytes_received()


def bytes_received():
    return sum(peer["bytes_received"] for peer in rpc.stats()["peers"].values())


def wait_until_freed():
    return freed.wait(30)


def handing_over():
    gc.disable()
    rpc.rpc_sync("w2", keep, (RemoteModule("w1", watched_table, interface=Located),))
    where, output, received = rpc.rpc_sync("w2", train_and_drop)
    plain = Block()
    train_plainly(plain)
    assert where == "w1"
    assert_close(output, plain(X))
    assert received + bytes_received() < 1 << 20
    assert rpc.rpc_sync("w1", wait_until_freed)


def test_a_third_worker_trains_it_without_a_copy_and_the_last_handle_frees_it(job):
    job.run_rpc(drive, 3, handing_over)


def sharing_and_copying():
    first = RemoteModule("w1", Block, interface=BlockInterface).eval()
    rref = first.get_module_rref()
    second = rpc.rpc_sync("w1", RemoteModule.init_from_module_rref, ("w1/cpu", rref))
    twin = copy.deepcopy(nn.Sequential(first))[0]
    assert not second.training
    before = first(X)
    train(second)
    assert_close(first(X), second(X))
    assert not torch.equal(first(X), before)
    assert_close(twin.scaled(X, by=1), before)
    with pytest.raises(RuntimeError, match="only as part of an RPC"):
        pickle.dumps(first)

    first.apply(lambda module: [nn.init.zeros_(p) for p in module.parameters()])
    assert not first(X).any()
    gain = first.remote_parameters()[0]
    with autograd.context() as context_id:
        autograd.backward(context_id, [first(X).sum()], fill_grad=True)
    assert rpc.rpc_sync("w1", has_grad, (gain,))
    first.zero_grad()
    assert not rpc.rpc_sync("w1", has_grad, (gain,))
    assert not first.requires_grad_(False)(X).requires_grad


def has_grad(rref):
    return rref.local_value().grad is not None


def test_handles_share_a_module_and_deep_copies_do_not(job):
    job.run_rpc(drive, 2, sharing_and_copying)


def nested():
    model = RemoteModule("w1", lambda: sandwich(RemoteModule("w2", Block)))
    plain = sandwich(Block())
    train(model)
    train_plainly(plain)
    assert_close(model.state_dict(), plain.state_dict())
    assert_close(model.eval()(X), plain.eval()(X))


def test_a_remote_module_may_hold_another(job):
    job.run_rpc(drive, 3, nested)


class Later(nn.Linear):
    async def soon(self, x):
        return self(x)

    @rpc.functions.async_execution
    def promised(self, x):
        answer = torch.futures.Future()
        threading.Thread(target=lambda: answer.set_result(self(x))).start()
        return answer


def grad_modes():
    remote = RemoteModule("w1", Later, (3, 1), interface=Later)
    weight = remote.state_dict()["weight"]
    for method in remote, remote.soon, remote.promised:
        x = X.clone().requires_grad_()
        with autograd.context() as context_id:
            with torch.no_grad():
                target = method(x)
            assert not target.requires_grad
            autograd.backward(context_id, [(method(x) + target).sum()])
            assert_close(autograd.get_gradients(context_id)[x], weight.expand(4, 3))


def test_gradients_cross_blocking_and_deferred_methods_except_under_no_grad(job):
    job.run_rpc(drive, 2, grad_modes)


@dataclass
class Batch:
    x: Tensor
    source: RRef


class Reporter(nn.Linear):
    def forward(self, items, *, named):
        tensors = items[0], items[1]["deep"][0], named.x, self.weight
        devices = [tensor.device.type for tensor in tensors]
        return devices, named.source.to_here(), {"out": super().forward(items[0]), "cpu": X}


def other_device():
    remote = RemoteModule("w1/meta", Reporter, (3, 2))
    items = [X, OrderedDict(deep=(X + 1,))]
    devices, source, outputs = remote(items, named=Batch(X + 2, RRef("here")))
    assert (devices, source) == (["meta"] * 4, "here")
    assert outputs["out"].shape == (4, 2)
    assert_close(outputs["cpu"], X)


def test_nested_inputs_move_to_the_modules_device(job):
    job.run_rpc(drive, 2, other_device)


def mistakes():
    for error, message, arguments in [
        (RuntimeError, "no worker 'nobody'", ("nobody/cpu", Block)),
        (RuntimeError, "no worker 5", ("rank:5", Block)),
        (ValueError, "must make an nn.Module, not dict", ("w1", dict)),
        (TypeError, "not an instance of Block", ("w1", Block())),
        (TypeError, r"args=\(x,\)", ("w1", Block, 3)),
        (TypeError, "out_features", ("w1", nn.Linear, (3,))),
    ]:
        with pytest.raises(error, match=message):
            RemoteModule(*arguments)
    with pytest.raises(TypeError, match="must be an RRef"):
        RemoteModule.init_from_module_rref("w1", Block())
    with pytest.raises(ValueError, match=r"refer to an nn\.Module, not int"):
        RemoteModule.init_from_module_rref("w1", rpc.remote("w1", int))

    remote = RemoteModule("w1", Block)
    for name in "parameters", "named_parameters", "buffers", "cuda", "double", "add_module":
        with pytest.raises(ValueError, match=rf"{name}\(\) is not supported by RemoteModule: \w"):
            getattr(remote, name)()
    with pytest.raises(ValueError, match="boolean"):
        remote.train("yes")
    assert remote.training


def test_mistakes_are_named(job):
    job.run_rpc(drive, 2, mistakes)


def test_rpc_must_be_running():
    with pytest.raises(ClosedError, match="init_rpc"):
        RemoteModule("w1", Block)


def under_ddp(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(sandwich(RemoteModule(f"w{1 - rank}", Block)))
    optimizer = DistributedOptimizer(optim.SGD, parameter_rrefs(model), lr=0.1)
    for _ in range(2):
        with autograd.context() as context_id:
            autograd.backward(context_id, [model(X + rank).sin().sum()])
            optimizer.step(context_id)
    torch.distributed.destroy_process_group()
    return [parameter.tolist() for parameter in model.parameters()]


def test_ddp_can_wrap_a_parent(job, tmp_path):
    first, second = job.run_rpc(under_ddp, 2, tmp_path / "store", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert first == second != [p.tolist() for p in sandwich(nn.Identity()).parameters()]
