"""The options, the constants, and what `init_rpc` refuses before it opens anything."""

import inspect
import pickle
from datetime import timedelta

import pytest
import torch

from stagewire import errors, rpc
from stagewire.rpc import TensorPipeRpcBackendOptions as Options
from stagewire.rpc import api


def test_defaults():
    options = Options()
    assert isinstance(options, rpc.RpcBackendOptions)
    assert options.rpc_timeout == rpc.constants.DEFAULT_RPC_TIMEOUT_SEC == 60
    assert options.init_method == rpc.constants.DEFAULT_INIT_METHOD == "env://"
    assert options.num_worker_threads == rpc.constants.DEFAULT_NUM_WORKER_THREADS == 16
    assert (options.device_maps, options.devices) == ({}, [])
    assert rpc.is_available()


CALL = {"to": ..., "func": ..., "args": None, "kwargs": None, "timeout": -1}
INIT = {"name": ..., "backend": None, "rank": -1, "world_size": None, "rpc_backend_options": None}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (rpc.init_rpc, INIT),
        (rpc.rpc_sync, CALL),
        (rpc.rpc_async, CALL),
        (rpc.remote, CALL),
        (rpc.get_worker_info, {"worker_name": None}),
        (rpc.shutdown, {"graceful": True, "timeout": 0}),
        (rpc.RRef.to_here, {"self": ..., "timeout": -1}),
        (rpc.RRef.rpc_sync, {"self": ..., "timeout": -1}),
        (rpc.RRef.backward, {"self": ..., "dist_autograd_ctx_id": -1, "retain_graph": False}),
    ],
)
def test_signatures_follow_pytorchs_documentation(function, expected):
    parameters = inspect.signature(function).parameters.values()
    found = [(p.name, ... if p.default is p.empty else p.default) for p in parameters]
    assert found == list(expected.items())


def test_every_error_is_a_runtime_error():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type)]
    assert errors.PeerSilentError in kinds
    assert all(issubclass(kind, RuntimeError) for kind in kinds)


@pytest.mark.parametrize(
    ("setting", "kind"),
    [
        ({"num_worker_threads": 0}, ValueError),
        ({"num_worker_threads": 1.5}, TypeError),
        ({"rpc_timeout": timedelta(seconds=1)}, TypeError),
        ({"rpc_timeout": -1}, ValueError),
        ({"peer_timeout": -1}, ValueError),
        ({"init_timeout": "1"}, TypeError),
        ({"init_method": None}, TypeError),
    ],
)
def test_a_bad_setting_is_named_whenever_it_was_made(setting, kind, monkeypatch):
    monkeypatch.setattr(api, "_init_failed", False)
    [name] = setting
    with pytest.raises(kind, match=name):
        Options(**setting)
    options = Options()
    vars(options).update(setting)
    with pytest.raises(kind, match=name):
        rpc.init_rpc("w0", rank=0, world_size=1, rpc_backend_options=options)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"name": ""}, RuntimeError, "name"),
        ({"name": "a b"}, RuntimeError, "name"),
        ({"name": "w" * 128}, RuntimeError, "name"),
        ({"name": 1}, RuntimeError, "name"),
        ({"rank": "0"}, RuntimeError, "rank"),
        ({"rank": 1}, ValueError, "outside a world"),
        ({"world_size": 1.0}, RuntimeError, "world_size"),
        ({"backend": "TENSORPIPE"}, TypeError, "BackendType"),
        ({"rpc_backend_options": {}}, TypeError, "TensorPipeRpcBackendOptions"),
    ],
)
def test_init_refuses(arguments, kind, text, monkeypatch):
    monkeypatch.setattr(api, "_init_failed", False)
    with pytest.raises(kind, match=text):
        rpc.init_rpc(**{"name": "w0", "rank": 0, "world_size": 1, **arguments})


def test_device_maps_accumulate_and_stay_one_to_one():
    options = Options(device_maps={"w1": {0: 1}}, devices=[0, "cpu"])
    options.set_device_map("w1", {"cuda:1": torch.device("cuda", 2)})
    gpus = [torch.device("cuda", index) for index in range(3)]
    with pytest.raises(ValueError, match="already mapped"):
        options.set_device_map("w1", {0: 2})
    with pytest.raises(ValueError, match="one to one"):
        options.set_device_map("w1", {2: 2})
    assert options.device_maps == {"w1": {gpus[0]: gpus[1], gpus[1]: gpus[2]}}
    assert options.devices == [gpus[0], torch.device("cpu")]
    assert vars(pickle.loads(pickle.dumps(options))) == vars(options)
