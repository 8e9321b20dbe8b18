"""The training state, and the programs that take a step on it."""

from jaxdist.steps._agreement import averaged, differing
from jaxdist.steps._choice import Steps
from jaxdist.steps._describe import named_step
from jaxdist.steps._init import initial_state, with_model
from jaxdist.steps._loss_trace import Task
from jaxdist.steps._named import from_named, per_replica_names, to_named
from jaxdist.steps._predict import predictor
from jaxdist.steps._setup import LossFn, Setup, require_loss_fn
from jaxdist.steps._state import TrainState, live_buffers, non_finite_at_init, read
from jaxdist.steps._step import Details, Metrics, Step
from jaxdist.steps._upgrade import upgraded
from jaxdist.steps.packing import MODEL, OPTIMIZER, Layout, planned_again, under

__all__ = [
    "MODEL",
    "OPTIMIZER",
    "Details",
    "Layout",
    "LossFn",
    "Metrics",
    "Setup",
    "Step",
    "Steps",
    "Task",
    "TrainState",
    "averaged",
    "differing",
    "from_named",
    "initial_state",
    "live_buffers",
    "named_step",
    "non_finite_at_init",
    "per_replica_names",
    "planned_again",
    "predictor",
    "read",
    "require_loss_fn",
    "to_named",
    "under",
    "upgraded",
    "with_model",
]
