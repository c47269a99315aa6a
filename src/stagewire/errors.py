"""The errors that Stagewire raises.

All are `RuntimeError`s, as PyTorch's RPC errors are, so existing `except` clauses keep working.
"""


class StagewireError(RuntimeError):
    """Base class of every error that Stagewire itself raises."""


class SettingError(StagewireError, ValueError):
    """An option, an address or a variable has a value that cannot work."""


class JoinError(StagewireError):
    """A group of workers could not be formed."""


class AuthenticationError(JoinError):
    """The other side of a connection does not hold this job's secret."""


class UnknownWorkerError(StagewireError, LookupError):
    """No worker has that name or rank."""


class CallTimeoutError(StagewireError, TimeoutError):
    """A deadline passed. The remote function may still be running."""


class PeerError(StagewireError):
    """A peer can no longer be reached."""


class PeerDiedError(PeerError):
    """A peer's connection ended without notice: it was killed, or its link was cut."""


class PeerSilentError(PeerError):
    """A peer sent nothing, not even heartbeats: it is frozen, or the network is partitioned."""


class PeerClosedError(PeerError):
    """A peer left on purpose. The message carries the reason that it gave."""


class ProtocolError(PeerError):
    """A peer sent something that breaks the wire format or its limits."""


class ClosedError(StagewireError):
    """This process has shut down its own end, or is a forked child that never had one."""


class DeviceError(StagewireError):
    """A GPU, its driver or NCCL has failed, or no channel leads from one GPU to another."""


class ValueGoneError(StagewireError):
    """An RRef's value was never made, or was freed, because a worker that it depended on died."""


class RemoteError(StagewireError):
    """Stands in for a remote exception whose own type cannot be rebuilt in this process."""
