"""The errors that a pipeline raises where going on would give wrong numbers."""

from stagewire.errors import StagewireError


class PipelineError(StagewireError):
    """The pipeline cannot match the unsplit model, or its ranks disagree about what to run."""


class Refusal(PipelineError):
    """Every rank has turned a call down alike, so the pipeline stays open."""


class BalanceError(ValueError):
    """A balance does not give every layer to exactly one partition."""
