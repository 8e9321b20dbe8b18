"""What a loss function returns: `Loss`, metrics, and statistics such as the AUC."""

from jaxdist.losses._loss import Loss, LossSummary, Part, Summed, Sums, safe_divide, summarize
from jaxdist.losses._ranking import auc, auc_from_histograms, click_through, click_through_figures
from jaxdist.losses._statistic import Statistic

__all__ = [
    "Loss",
    "LossSummary",
    "Part",
    "Statistic",
    "Summed",
    "Sums",
    "auc",
    "auc_from_histograms",
    "click_through",
    "click_through_figures",
    "safe_divide",
    "summarize",
]
