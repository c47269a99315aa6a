"""The errors that a pipeline raises where going on would give wrong numbers."""

from stagewire.errors import StagewireError


class PipelineError(StagewireError):
    """The pipeline cannot match the unsplit model, or its ranks disagree about what to run."""


class BalanceError(ValueError):
    """A balance does not give every layer to exactly one partition."""
