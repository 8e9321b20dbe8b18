"""Gradient all-reduce: every replica steps on the mean gradient."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist.sync import _settings, _wire
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState
from jaxdist.sync._strategy import Strategy


@dataclasses.dataclass(frozen=True, repr=False)
class GradAllReduce(Strategy):
    """Averages gradients at every step, so that N replicas give what one device gives.

    Attributes:
        bucket_bytes: The size at which a bucket closes, or a list of sizes for successive
            buckets. By default 25 MiB, and on a CPU a weight of 1 MiB or more travels alone.
        wire_dtype: "bfloat16" or "float16" sends gradients in that type, in two messages a
            bucket. They are summed in float32. By default they travel in the weights' type, but on
            a GPU in bfloat16 if that is the `compute_dtype`, as under `jit`. "float32" stops that.
        sparse_rows: Maps the name of an embedding table to the most rows that a replica touches
            in a step. Only those rows are sent. A step that touches more sends the whole table,
            so the result is always exact.

    Examples:
        >>> import optax
        >>> optimizer = GradAllReduce().wrap(optax.sgd(1.0), "i")
        >>> update = lambda grad: optimizer.update(grad, optimizer.init(grad))[0]
        >>> jax.vmap(update, axis_name="i")(jnp.array([1.0, 3.0])).tolist()
        [-2.0, -2.0]
    """

    bucket_bytes: int | Sequence[int] | None = None
    _: dataclasses.KW_ONLY
    wire_dtype: Any = None
    sparse_rows: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.bucket_bytes is not None:
            limits = _settings.byte_limits("bucket_bytes", self.bucket_bytes)
            object.__setattr__(self, "bucket_bytes", limits if limits[1:] else limits[0])
        object.__setattr__(self, "wire_dtype", _settings.wire_dtype(self.wire_dtype))
        if self.sparse_rows is not None:
            if not isinstance(self.sparse_rows, Mapping):
                raise TypeError(
                    "sparse_rows must map weight names to row counts, such as "
                    f"{{'embed.embedding': 512}}, but is {self.sparse_rows!r}."
                )
            rows = {
                name: _settings.count(f"sparse_rows[{name!r}]", limit, 1)
                for name, limit in sorted(self.sparse_rows.items())
            }
            object.__setattr__(self, "sparse_rows", rows)

    @property
    def exact(self) -> bool:
        return (self.wire_dtype is None or self.wire_dtype.itemsize == 4) and not self.local

    @property
    def _is_plain_mean(self) -> bool:
        return self.exact and self.bucket_bytes is None and self.sparse_rows is None

    def init(self, params: Arrays) -> StrategyState:
        tables = [name for name, param in params.items() if param.ndim and param.size]
        for name in self.sparse_rows or {}:
            if name not in tables:
                raise ValueError(
                    f"sparse_rows names {name!r}, which is no trained weight with rows. The "
                    f"closest names are {difflib.get_close_matches(name, tables, 5, 0)}."
                )
        return StrategyState()

    def reduce_gradients(
        self, grads: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        sparse = dict(self.sparse_rows or {}) if exchange.size > 1 else {}
        overflows = {
            f"overflow/{name}": (_wire.touched_rows(grads[name]).sum() > limit).astype(jnp.float32)
            for name, limit in sparse.items()
        }
        means, riders = exchange._for_gradients().mean(
            {name: grad for name, grad in grads.items() if name not in sparse},
            {**riders, **overflows},
            bucket_bytes=self.bucket_bytes,
            wire_dtype=self.wire_dtype,
        )
        for name, limit in sparse.items():
            overflowed = riders.pop(f"overflow/{name}") > 0
            means[name] = _table_mean(name, grads[name], limit, overflowed, exchange)
        return means, riders, state


def _table_mean(
    name: str, grad: jax.Array, limit: int, overflowed: jax.Array, exchange: Exchange
) -> jax.Array:
    def sparse() -> jax.Array:
        with exchange._log.bucket([name]):
            return _wire.sparse_mean(grad, min(limit, len(grad)), exchange._axis)

    return exchange.when(overflowed, lambda: exchange.mean({name: grad})[0][name], sparse, rate=0)
