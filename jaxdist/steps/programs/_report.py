"""What a training step returns beside the state."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist.losses import Sums
from jaxdist.placement import numbers

Metrics = dict[str, jax.Array]
Buckets = tuple[tuple[str, tuple[tuple[str, ...], float]], ...]  # The items of a `BucketLog`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Details:
    """What a step tells besides its metrics. Reading an attribute waits for the step.

    Under a local strategy it covers this process's replicas, as the metrics do.
    """

    _vector: jax.Array
    _names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, figures: Mapping[str, Any], sums: Sums) -> "Details":
        weights = {f"weight/{name}": s["weight"] for name, s in sums.items() if "weight" in s}
        named = {**figures, **{name: w for name, w in weights.items() if not w.ndim}}
        return cls(jnp.stack([jnp.asarray(x, jnp.float32) for x in named.values()]), tuple(named))

    @functools.cached_property
    def _values(self) -> dict[str, float]:
        return dict(zip(self._names, numbers(self._vector), strict=True))

    @property
    def weights(self) -> dict[str, float]:
        """The total weight behind the loss and each metric that is a mean."""
        pairs = (name.partition("/") for name in self._names)
        return {name: self._values[kind + slash + name] for kind, slash, name in pairs if slash}

    @property
    def gradient_norm(self) -> float:
        return self._values["gradient_norm"]

    @property
    def learning_rate(self) -> float | None:
        """The rate of this step, if the optimizer's state shows it."""
        return self._values.get("learning_rate")

    @property
    def overflowed(self) -> bool:
        """Whether this float16 step changed nothing, since its loss scale was too large."""
        return bool(self._values.get("overflowed"))

    @property
    def halted(self) -> bool:
        """Whether `fit`'s guard has kept this step from changing the weights."""
        return bool(self._values["halted"])

    @property
    def loss_scale(self) -> float | None:
        """What this float16 step multiplied its loss by."""
        return self._values.get("loss_scale")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepReport:
    """Under a local strategy, its first two fields hold each replica's sums and figures instead.

    Attributes:
        guard: What the next step gets as its guard.
    """

    metrics: Any
    details: Any
    guard: Any
    buckets: Buckets = dataclasses.field(default=(), metadata={"static": True})
