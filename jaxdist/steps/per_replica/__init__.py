"""The step in which each replica sees its own rows, and gradients travel in buckets."""

from jaxdist.steps.per_replica._describe import named_step
from jaxdist.steps.per_replica._step import EvalStep, TrainStep

__all__ = ["EvalStep", "TrainStep", "named_step"]
