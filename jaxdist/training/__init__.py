"""Data-parallel training: the trainer, its batches and metrics, checkpoints and the loop."""

from jaxdist.training._checkpoints import Checkpoints
from jaxdist.training._checks import Findings, check_drift, check_equivalence
from jaxdist.training._fit import fit
from jaxdist.training._loss import Loss
from jaxdist.training._ranking import auc, click_through
from jaxdist.training._state import TrainState
from jaxdist.training._statistic import Statistic
from jaxdist.training._traffic import Bucket, Traffic
from jaxdist.training._trainer import DataParallel

__all__ = [
    "Bucket",
    "Checkpoints",
    "DataParallel",
    "Findings",
    "Loss",
    "Statistic",
    "Traffic",
    "TrainState",
    "auc",
    "check_drift",
    "check_equivalence",
    "click_through",
    "fit",
]
