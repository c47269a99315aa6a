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

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_lock = threading.Lock()


def _notice(module: object, *child: object) -> None:
    if issubclass(type(module), DistributedDataParallel):
        _wrappers.add(module)  # type: ignore[arg-type]


# Nothing on a parameter says that DDP manages it. A wrapper shows itself by adopting its module.
register_module_module_registration_hook(_notice)
if torch.distributed.is_available() and torch.distributed.is_initialized():
    for _existing in gc.get_objects():
        _notice(_existing)
    del _existing


def average_where_replicated(gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """The averages of those gradients that belong to a DDP module's parameters."""
    managed = {p for wrapper in list(_wrappers) for p in wrapper.parameters() if p in gradients}
    if not managed:
        return {}
    parameters = [leaf for leaf in gradients if leaf in managed]
    with _lock, ExitStack() as restore:
        for parameter in parameters:
            restore.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            # The user's hooks have seen these gradients already.
            if hooks := parameter._backward_hooks:
                restore.callback(hooks.update, dict(hooks))
                hooks.clear()
        torch.autograd.backward(parameters, [gradients[parameter] for parameter in parameters])
        # A gradient that is a view of one of DDP's buckets would be overwritten by the next pass.
        return {
            parameter: average.clone() if average._is_view() else average
            for parameter in parameters
            if (average := parameter.grad) is not None
        }
