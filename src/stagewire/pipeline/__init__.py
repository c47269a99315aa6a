"""Pipeline-parallel training: `Pipeline` over several processes, `Pipe` over one's devices."""

try:
    import safetensors.torch as _  # noqa: F401  It imports the rest of the extra.
except ModuleNotFoundError as error:
    error.add_note("Pipelines need an extra: run `pip install 'stagewire[torch]'`.")
    raise

from stagewire.checkpoints import CheckpointError
from stagewire.pipeline import skip
from stagewire.pipeline.checkpoint import is_checkpointing, is_recomputing
from stagewire.pipeline.errors import BalanceError, PipelineError, Refusal
from stagewire.pipeline.microbatch import NoChunk
from stagewire.pipeline.partition import WithDevice, partition_model
from stagewire.pipeline.pipe import Pipe
from stagewire.pipeline.pipeline import Pipeline
from stagewire.pipeline.profiling import balance_by_size, balance_by_time
from stagewire.pipeline.ready import Microbatch
from stagewire.pipeline.report import Report
from stagewire.pipeline.storage import load_checkpoint

__all__ = [
    "BalanceError",
    "CheckpointError",
    "Microbatch",
    "NoChunk",
    "Pipe",
    "Pipeline",
    "PipelineError",
    "Refusal",
    "Report",
    "WithDevice",
    "balance_by_size",
    "balance_by_time",
    "is_checkpointing",
    "is_recomputing",
    "load_checkpoint",
    "partition_model",
    "skip",
]
