"""Plans a step from shapes, and holds the programs that take it."""

from jaxdist.steps._describe import named_step
from jaxdist.steps._plan import Task, fitted_plan, next_step, plan_step
from jaxdist.steps._predict import predictor
from jaxdist.steps._step import EvaluationStep, TrainingStep
from jaxdist.steps.programs import Details, Guard, Metrics, StepPlan

__all__ = [
    "Details",
    "EvaluationStep",
    "Guard",
    "Metrics",
    "StepPlan",
    "Task",
    "TrainingStep",
    "fitted_plan",
    "named_step",
    "next_step",
    "plan_step",
    "predictor",
]
