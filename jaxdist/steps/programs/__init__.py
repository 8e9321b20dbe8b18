"""The bodies of the steps. They are handed a plan, and test no option."""

from jaxdist.steps.programs._apply import Guard
from jaxdist.steps.programs._delayed import DelayedSyncs
from jaxdist.steps.programs._evaluation import evaluate_own_rows, evaluate_whole
from jaxdist.steps.programs._gathered import gathered_step
from jaxdist.steps.programs._local import local_step
from jaxdist.steps.programs._report import Details, Metrics, StepReport
from jaxdist.steps.programs._shared import shared_step
from jaxdist.steps.programs._step_plan import Cause, StepPlan
from jaxdist.steps.programs._whole import sharded_step, whole_step

__all__ = [
    "Cause",
    "DelayedSyncs",
    "Details",
    "Guard",
    "Metrics",
    "StepPlan",
    "StepReport",
    "evaluate_own_rows",
    "evaluate_whole",
    "gathered_step",
    "local_step",
    "sharded_step",
    "shared_step",
    "whole_step",
]
