"""Traces the user's loss, judges whether it mixes rows, and runs it on a view of the batch."""

from jaxdist.steps.loss._forward import as_only_replica
from jaxdist.steps.loss._passes import LossPass, evaluation_start, slice_sizes, training_start
from jaxdist.steps.loss._trace import LossTrace, Objective, trace_loss, trace_model
from jaxdist.steps.loss._verdict import judge, require_plain_mean
from jaxdist.steps.loss._views import Padded, TrueSizes, View, Whole, true_rows

__all__ = [
    "LossPass",
    "LossTrace",
    "Objective",
    "Padded",
    "TrueSizes",
    "View",
    "Whole",
    "as_only_replica",
    "evaluation_start",
    "judge",
    "require_plain_mean",
    "slice_sizes",
    "trace_loss",
    "trace_model",
    "training_start",
    "true_rows",
]
