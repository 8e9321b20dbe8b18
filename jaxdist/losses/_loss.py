"""What a loss function returns, and its reduction to sums that add up over rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.losses._statistic import Statistic

Sums = dict[str, dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss with weights, metrics or new model state. `loss_fn` returns it.

    The objective is `sum(weights * values) / sum(weights)` over all replicas and micro-batches.
    If the weights sum to zero, the loss and the gradient are zero.

    Attributes:
        values: Per-row losses, shaped `[rows, ...]`. A scalar counts as a mean over its rows, and
            needs batches that split evenly.
        weights: A scalar, or an array of the rank of `values` that broadcasts to it, such as a
            token mask. No gradient flows through it.
        metrics: Maps a name to per-row values, to `(values, weights)`, or to a `Statistic`. A
            metric does not inherit the weights of the loss.
        model: The updated variables of a functional model, such as new batch statistics. An NNX
            module is updated in place and needs none.
    """

    values: Any
    weights: Any = None
    metrics: Mapping[str, Any] | None = None
    model: Any = None


def safe_divide(total: Any, weight: jax.Array) -> jax.Array:
    return jnp.where(weight == 0, 0, total / jnp.where(weight == 0, 1, weight))


class _Mean(Statistic):
    def __init__(self, label: str, values: Any, weights: Any) -> None:
        for part in (values, 1 if weights is None else weights):
            if not isinstance(part, jax.Array | np.ndarray | np.generic | int | float):
                raise TypeError(
                    f"{label} holds a {type(part).__name__} where an array is needed. Return "
                    "per-row losses from loss_fn, or jaxdist.Loss(values, weights, metrics, model)."
                )
        self.label, self.values, self.weights = label, jnp.asarray(values), weights

    def sums(self, real: jax.Array) -> dict[str, jax.Array]:
        shape = self.values.shape
        if shape and shape[0] != len(real):
            raise ValueError(
                f"{self.label} has shape {shape}, but loss_fn was given {len(real)} rows. Keep "
                "the rows on the first axis: reshape it to (rows, -1)."
            )
        dtype = jnp.float64 if self.values.dtype == jnp.float64 else jnp.float32
        default = 1 if shape else len(real)
        weights = jnp.asarray(default if self.weights is None else self.weights).astype(dtype)
        if weights.ndim and not (
            weights.ndim == len(shape)
            and all(w in (1, v) for w, v in zip(weights.shape, shape, strict=True))
        ):
            raise ValueError(
                f"{self.label} has shape {shape}, but its weights have shape {weights.shape}. Give "
                "a scalar, or weights of the same rank, with 1 on the axes to broadcast."
            )
        counted = real.reshape(-1, *[1] * (len(shape) - 1)) if shape else real.all()
        weights = jax.lax.stop_gradient(jnp.where(counted, weights, 0))
        # Masked values may be infinite, and 0 * inf is NaN.
        total = (weights * jnp.where(weights == 0, 0, self.values.astype(dtype))).sum()
        return {"total": total, "weight": weights.sum() * (self.values.size // weights.size)}

    @staticmethod
    def finish(sums: Mapping[str, jax.Array]) -> jax.Array:
        return safe_divide(sums["total"], sums["weight"])


@dataclasses.dataclass(frozen=True)
class Summary:
    """What tracing a loss function shows about its loss and metrics."""

    finishers: dict[str, Callable[..., Any]]
    scalars: tuple[str, ...]  # Labels of the values that have no row axis, so cannot be padded.
    count: int  # How many values the loss has.

    def finish(self, sums: Sums) -> dict[str, jax.Array]:
        metrics = {}
        for name, finish in self.finishers.items():
            result = finish(sums[name])
            if isinstance(result, Mapping):
                metrics.update({f"{name}/{key}": value for key, value in result.items()})
            else:
                metrics[name] = result
        return metrics


def summarize(loss: Loss, real: jax.Array) -> tuple[Sums, Summary]:
    """Sums the loss and each metric over the rows that `real` marks."""
    objective = _Mean("The loss", loss.values, loss.weights)
    statistics: dict[str, Statistic] = {"loss": objective}
    for name, metric in (loss.metrics or {}).items():
        if name == "loss" or not isinstance(name, str):
            raise ValueError(f"A metric is named {name!r}. Use a string other than 'loss'.")
        if not isinstance(metric, Statistic):
            is_pair = isinstance(metric, tuple) and len(metric) == 2
            metric = _Mean(f"The metric {name!r}", *(metric if is_pair else (metric, None)))
        statistics[name] = metric

    sums = {name: dict(statistic.sums(real)) for name, statistic in statistics.items()}
    dtype = sums["loss"]["total"].dtype
    summary = Summary(
        finishers={name: type(statistic).finish for name, statistic in statistics.items()},
        scalars=tuple(
            s.label for s in statistics.values() if isinstance(s, _Mean) and not s.values.ndim
        ),
        count=objective.values.size if objective.values.ndim else len(real),
    )
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), sums), summary
