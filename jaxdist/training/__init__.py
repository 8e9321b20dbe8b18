"""The data-parallel trainer, with its reports and checks."""

from jaxdist.training._checks import Findings, check_drift, check_equivalence
from jaxdist.training._choosing import choose_strategy, weigh_strategies
from jaxdist.training._diagnosis import Diagnosis
from jaxdist.training._explanation import Explanation, Memory
from jaxdist.training._guard import GuardedSteps as GuardedSteps
from jaxdist.training._layouts import LayoutChoice, choose_layout
from jaxdist.training._traffic import Bucket, Traffic
from jaxdist.training._trainer import DataParallel

__all__ = [
    "Bucket",
    "DataParallel",
    "Diagnosis",
    "Explanation",
    "Findings",
    "LayoutChoice",
    "Memory",
    "Traffic",
    "check_drift",
    "check_equivalence",
    "choose_layout",
    "choose_strategy",
    "weigh_strategies",
]
