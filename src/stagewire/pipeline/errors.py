"""The error that a pipeline raises where going on would give wrong numbers."""

from stagewire.errors import StagewireError


class PipelineError(StagewireError):
    """The pipeline cannot match the unsplit model, or its ranks disagree about what to run."""
