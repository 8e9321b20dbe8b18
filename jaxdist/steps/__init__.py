"""The training state, and the programs that take a step on it."""

from jaxdist.steps._agreement import averaged, differing
from jaxdist.steps._choice import Steps
from jaxdist.steps._describe import named_step
from jaxdist.steps._from_parts import HostState, Request, from_parts, read_sharded, whole_box
from jaxdist.steps._init import initial_state, with_model
from jaxdist.steps._loss_trace import Task
from jaxdist.steps._named import from_named, per_replica_names, to_named
from jaxdist.steps._predict import predictor
from jaxdist.steps._setup import LossFn, Setup, require_loss_fn
from jaxdist.steps._state import (
    TrainState,
    history,
    live_buffers,
    mean_of_replicas,
    placed_buffers,
    read,
)
from jaxdist.steps._step import Details, Metrics, Step
from jaxdist.steps._to_parts import (
    NON_FINITE_ADVICE,
    Parts,
    frozen_names,
    gathered_parts,
    require_finite,
    to_parts,
)
from jaxdist.steps._upgrade import upgraded
from jaxdist.steps.packing import MODEL, OPTIMIZER, Layout, planned_again, under
from jaxdist.steps.per_replica import Courier

__all__ = [
    "MODEL",
    "NON_FINITE_ADVICE",
    "OPTIMIZER",
    "Courier",
    "Details",
    "HostState",
    "Layout",
    "LossFn",
    "Metrics",
    "Parts",
    "Request",
    "Setup",
    "Step",
    "Steps",
    "Task",
    "TrainState",
    "averaged",
    "differing",
    "from_named",
    "from_parts",
    "frozen_names",
    "gathered_parts",
    "history",
    "initial_state",
    "live_buffers",
    "mean_of_replicas",
    "named_step",
    "per_replica_names",
    "placed_buffers",
    "planned_again",
    "predictor",
    "read",
    "read_sharded",
    "require_finite",
    "require_loss_fn",
    "to_named",
    "to_parts",
    "under",
    "upgraded",
    "whole_box",
    "with_model",
]
