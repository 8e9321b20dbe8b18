"""Click-through figures from counters that each worker has kept for its own rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdist import cluster
from jaxdist.fleet import _roles

Scope = Mapping[str, Any]
FIGURES = (
    "auc",
    "bucket_error",
    "mae",
    "rmse",
    "actual_ctr",
    "predicted_ctr",
    "copc",
    "mean_q",
    "total",
)


def _summed(scope: Scope, histograms: Sequence[str], counters: Sequence[str]) -> list[Any] | None:
    """Returns each variable's sum over the workers, or None if any worker lacks one."""
    names = [*histograms, *counters]
    own = [np.asarray(scope[n], np.float64).tolist() if n in scope else None for n in names]
    # Checks come after the exchange, so that all workers end in the same way.
    everyone = cluster.gather("the global metrics", own)
    if len(everyone) != _roles.worker_num():
        raise RuntimeError(
            f"This is one of {_roles.worker_num()} workers, but it has not joined the others, so "
            "it cannot add their counts. Call `jaxdist.fleet.init()` first."
        )
    if any(None in theirs for theirs in everyone):
        return None
    bins = np.size(everyone[0][0])
    for rank, theirs in enumerate(everyone):
        for name, value in zip(names, theirs, strict=True):
            size, shape = bins if name in histograms else 1, np.shape(value)
            if np.size(value) != size or (size > 1 and shape[-1] != size):
                wanted = "one number"
                if name in histograms:
                    wanted = "one row of bins, as long as the other histograms"
                raise ValueError(
                    f"{name!r} has shape {shape} on rank {rank}, but must be {wanted}."
                )
    return [sum(map(np.ravel, values)) for values in zip(*everyone, strict=True)]


def global_auc(scope: Scope, positives: str, negatives: str) -> float | None:
    from jaxdist import losses

    if (sums := _summed(scope, (positives, negatives), ())) is None:
        return None
    with jax.enable_x64(True):
        return float(losses.auc_from_histograms(*sums))


def global_metrics(scope: Scope, histograms: Sequence[str], counters: Sequence[str]) -> list[Any]:
    """Returns the `FIGURES`. The names come in the order of `FleetUtil.get_global_metrics`."""
    from jaxdist import losses

    if (sums := _summed(scope, histograms, counters)) is None:
        return [None] * len(FIGURES)
    squared, absolute, predicted, q, clicks, total = (value.item() for value in sums[2:])
    with jax.enable_x64(True):
        arrays = losses.click_through_figures(
            *sums[:2],
            absolute_error=absolute,
            squared_error=squared,
            predicted=predicted,
            clicks=clicks,
            total=total,
        )
        figures = {name: float(value) for name, value in arrays.items()}
    figures["mean_q"] = q / total if total else 0.0
    figures["total"] = int(total) if total.is_integer() else total
    return [figures[name] for name in FIGURES]
