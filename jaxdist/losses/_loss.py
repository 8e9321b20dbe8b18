"""What a loss function returns, and its reduction to sums that add up over rows."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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
        values: Per-row losses, shaped `[rows, ...]`, or the loss of the whole batch as a scalar.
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

    def counted(self, real: jax.Array) -> jax.Array:
        """Returns the weights, with 0 for padding. A scalar weighs as much as its rows."""
        shape = self.values.shape
        dtype = jnp.float64 if self.values.dtype == jnp.float64 else jnp.float32
        default = 1 if shape else real.sum()
        weights = jnp.asarray(default if self.weights is None else self.weights).astype(dtype)
        if weights.ndim and not (
            weights.ndim == len(shape)
            and all(w in (1, v) for w, v in zip(weights.shape, shape, strict=True))
        ):
            raise ValueError(
                f"{self.label} has shape {shape}, but its weights have shape {weights.shape}. Give "
                "a scalar, or weights of the same rank, with 1 on the axes to broadcast."
            )
        if shape[:1] == real.shape:
            weights = jnp.where(real.reshape(-1, *[1] * (len(shape) - 1)), weights, 0)
        return jax.lax.stop_gradient(weights)

    def total_of(self, weights: jax.Array) -> jax.Array:
        return weights.sum() * (self.values.size // max(weights.size, 1))

    def sums(self, real: jax.Array) -> dict[str, jax.Array]:
        weights = self.counted(real)
        # Masked values may be infinite, and 0 * inf is NaN.
        total = (weights * jnp.where(weights == 0, 0, self.values.astype(weights.dtype))).sum()
        return {"total": total, "weight": self.total_of(weights)}

    def parts(self, rows: int) -> list[tuple["Part", Any]]:
        if self.values.shape[:1] == (rows,):
            weights = [] if self.weights is None else [(Part.WEIGHTS, jnp.asarray(self.weights))]
            return [(Part.PER_ROW, self.values), *weights]
        is_scalar = not self.values.ndim and self.weights is None
        return [(Part.SCALAR if is_scalar else Part.OTHER, self.values)]

    @staticmethod
    def finish(sums: Mapping[str, jax.Array]) -> jax.Array:
        return safe_divide(sums["total"], sums["weight"])


class Part(enum.Enum):
    """What an array that a loss function returns must be, if replicas are to add up their own."""

    PER_ROW = enum.auto()
    WEIGHTS = enum.auto()  # Per row, or the same for all.
    SCALAR = enum.auto()  # A mean over the rows, or the same for all.
    SUM = enum.auto()  # One of the sums of a `Statistic`.
    OTHER = enum.auto()  # Values that have no row axis, and weights of their own.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class LossSummary:
    """What tracing a loss function shows about its loss and metrics."""

    finishers: dict[str, Callable[..., Any]]
    parts: tuple[tuple[str, Part], ...]  # The label and kind of each of `Summed.parts`.
    count: int  # How many values the loss has. A scalar counts for its rows.
    is_weighted: bool

    def finish(self, sums: Sums) -> dict[str, jax.Array]:
        metrics = {}
        for name, finish in self.finishers.items():
            result = finish(sums[name])
            if isinstance(result, Mapping):
                metrics.update({f"{name}/{key}": value for key, value in result.items()})
            else:
                metrics[name] = result
        return metrics


class Summed(NamedTuple):
    sums: Sums
    magnitude: jax.Array  # The sum of the absolute weights of the loss.
    parts: list[jax.Array]  # What the sums were made of.


def summarize(loss: Loss, real: jax.Array) -> tuple[Summed, LossSummary]:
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
    parts = []
    for name, statistic in statistics.items():
        if isinstance(statistic, _Mean):
            parts += [(statistic.label, *part) for part in statistic.parts(len(real))]
        else:
            label = f"The metric {name!r}"
            parts += [(label, Part.SUM, jnp.asarray(x)) for x in jax.tree.leaves(sums[name])]
    summary = LossSummary(
        finishers={name: type(statistic).finish for name, statistic in statistics.items()},
        parts=tuple((label, kind) for label, kind, _ in parts),
        count=objective.values.size if objective.values.ndim else len(real),
        is_weighted=loss.weights is not None,
    )
    dtype = sums["loss"]["total"].dtype
    summed = Summed(
        jax.tree.map(lambda x: jnp.asarray(x, dtype), sums),
        objective.total_of(jnp.abs(objective.counted(real))),
        [array for *_, array in parts],
    )
    return summed, summary
