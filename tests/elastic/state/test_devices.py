"""The order of the copies from a GPU, with CPU tensors and streams that only take notes."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from stagewire.elastic import CheckpointError
from stagewire.elastic.state.devices import DeviceCopier


def test_only_what_an_optimizer_owns_is_copied_during_the_next_step(monkeypatch):
    log = []
    event = SimpleNamespace(synchronize=lambda: log.append("done"))
    side = SimpleNamespace(wait_stream=lambda _: None, record_event=lambda: event)
    main = SimpleNamespace(wait_stream=lambda _: log.append("script waits"))
    runtime = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    results = {"Stream": side, "current_stream": main, "stream": nullcontext(), "cudart": runtime}
    for name, result in (results | {"check_error": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)

    tensors = {name: torch.ones(2, requires_grad=True) for name in ("weight", "renormed", "buffer")}
    optimizer = torch.optim.Adam([tensors["weight"], tensors["renormed"]])
    sum(tensors.values()).sum().backward()
    optimizer.step()
    copier = DeviceCopier([optimizer])
    slot = SimpleNamespace(name="own 0", size=8, memory=memoryview(bytearray(8)))
    pairs = [
        (SimpleNamespace(copy_=lambda *_, name=name, **__: log.append(name)), tensor.detach())
        for name, tensor in tensors.items()
    ]

    def commit_and_step(changed):
        log.clear()
        copier.start(slot, pairs)
        copier.when_done(lambda: log.append("sealed"))
        log.append("forward")
        tensors[changed].detach().mul_(2)
        optimizer.step()
        return ", ".join(log)

    end = "forward, done, sealed"
    assert commit_and_step("renormed") == f"weight, renormed, buffer, script waits, {end}"
    assert commit_and_step("renormed") == f"renormed, buffer, script waits, weight, {end}"
    with pytest.raises(CheckpointError, match="changed on the GPU"):
        commit_and_step("weight")
    assert "sealed" not in log
    copier.close()
