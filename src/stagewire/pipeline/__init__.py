"""Pipeline-parallel training: one model, cut into stages that run in different processes."""

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.pipeline import Pipeline

__all__ = ["Pipeline", "PipelineError"]
