"""The training state, and the programs that take a step on it."""

from jaxdist.steps._agreement import averaged, differing
from jaxdist.steps._init import initial_state
from jaxdist.steps._named import from_named, per_replica_names, to_named
from jaxdist.steps._setup import LossFn, Setup, require_loss_fn
from jaxdist.steps._state import TrainState, live_buffers, read
from jaxdist.steps.packing import MODEL, OPTIMIZER, Layout, plan_layout, under
from jaxdist.steps.per_replica import EvalStep, TrainStep, named_step

__all__ = [
    "MODEL",
    "OPTIMIZER",
    "EvalStep",
    "Layout",
    "LossFn",
    "Setup",
    "TrainState",
    "TrainStep",
    "averaged",
    "differing",
    "from_named",
    "initial_state",
    "live_buffers",
    "named_step",
    "per_replica_names",
    "plan_layout",
    "read",
    "require_loss_fn",
    "to_named",
    "under",
]
