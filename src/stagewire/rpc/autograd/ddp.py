"""Averages a context's gradients over the replicas of a DistributedDataParallel module.

DDP reduces only what torch accumulates into `.grad`, which a context's gradients never are. So they
are passed through that accumulation afterwards. DDP's buckets, communication hooks and `no_sync`
then work as they always do.
"""

import gc
import threading
import weakref
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from stagewire.errors import StagewireError
from stagewire.locks import signal_safe

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_lock = signal_safe(threading.Lock())


def _notice(module: object, *child: object) -> None:
    if issubclass(type(module), DistributedDataParallel):
        _wrappers.add(module)  # type: ignore[arg-type]


# Nothing on a parameter says that DDP manages it. A wrapper shows itself by adopting its module.
register_module_module_registration_hook(_notice)
if torch.distributed.is_available() and torch.distributed.is_initialized():
    for _existing in gc.get_objects():
        _notice(_existing)
    del _existing


def replicas_among(leaves: list[Tensor]) -> list[Tensor]:
    """All the parameters of each DDP module that has any of `leaves`."""
    parameters: list[Tensor] = []
    reached = set(leaves) if _wrappers else set()
    for wrapper in list(_wrappers) if reached else ():
        if reached.isdisjoint(wrapper.parameters()):
            continue
        if wrapper.static_graph:
            raise StagewireError(
                "DistributedDataParallel with static_graph=True averages only what goes into "
                ".grad: pass fill_grad=True to backward, or turn static_graph off"
            )
        parameters += wrapper.parameters()
    return list(dict.fromkeys(parameters))


def average(
    parameters: list[Tensor], fresh: list[Tensor], gradients: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """The averages over the replicas. `fresh` are the leaves that this pass has added to.

    A parameter that only another replica has used gets a gradient too.
    """
    managed = set(parameters)
    roots = [leaf for leaf in fresh if leaf in managed]
    with _lock, ExitStack() as restore:
        for parameter in parameters:
            restore.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = gradients.get(parameter)
        for root in roots:
            root.grad = None
            # The user's hooks have seen these gradients already.
            if hooks := root._backward_hooks:
                restore.callback(hooks.update, dict(hooks))
                hooks.clear()
        torch.autograd.backward(roots, [gradients[root] for root in roots])
        # A gradient that is a view of one of DDP's buckets would be overwritten by the next pass.
        return {
            parameter: found.clone() if found._is_view() else found
            for parameter in parameters
            if (found := parameter.grad) is not None
        }
