"""A module that lives on another worker, under the name of `torch.distributed.nn`."""

from stagewire.remote_module.handle import RemoteModule
from stagewire.remote_module.parameters import parameter_rrefs

__all__ = ["RemoteModule", "parameter_rrefs"]
