"""The loss and gradients of the whole batch, from a model that only ever sees micro-batches."""

from stagewire.pipeline.loss.choice import Loss, Traits
from stagewire.pipeline.loss.declared import Normalizer
from stagewire.pipeline.loss.protocol import Collector, LossFunction, StepLoss

__all__ = ["Collector", "Loss", "LossFunction", "Normalizer", "StepLoss", "Traits"]
