"""Lets a sharded optimizer step on its slice of a gradient, without the rest of it.

An optimizer that is element-wise reads the rest only through sums, such as a global norm. Each
replica adds up its own slice, and one message adds up those.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist import jaxprs
from jaxdist.jaxprs import Analysis, Formula, Slot
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states._buffers import Buffer


class _Sum(NamedTuple):
    """A variable of the optimizer's jaxpr that sums a formula over one weight."""

    var: Any
    formula: Formula
    weight: str
    buffer: Buffer


class SlicedSums:
    """The sums over the weights in some buffers.

    Attributes:
        jaxpr: The optimizer's, but it takes those sums as further inputs.
    """

    def __init__(self, jaxpr: Any, slots: Sequence[Slot | None], buffers: Sequence[Buffer]) -> None:
        eqns = [
            eqn
            for eqn in jaxprs.equations(jaxpr)
            if eqn.primitive.name == "reduce_sum" and not eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
        ]
        self._analysis = Analysis(jaxprs.edited(jaxpr, outvars=[e.invars[0] for e in eqns]), slots)
        entries = [(entry, buffer) for buffer in buffers for entry in buffer.entries]
        self._sums = []
        for i, eqn in enumerate(eqns):
            for entry, buffer in entries:
                is_alike = entry.shape == eqn.invars[0].aval.shape  # type: ignore[attr-defined]
                if is_alike and (formula := self._analysis.formula(i, entry.key.name)):
                    self._sums.append(_Sum(eqn.outvars[0], formula, entry.key.name, buffer))
                    break
        self.jaxpr = jaxprs.with_given(jaxpr, [found.var for found in self._sums])

    @property
    def scalars(self) -> list[Any]:
        """The variables that the sums are computed from."""
        return self._analysis.scalars(found.formula for found in self._sums)

    def values(
        self,
        slices: Mapping[Buffer, Mapping[str, jax.Array]],
        evaluate: Callable[[Sequence[Any], Sequence[Any]], list[Any]],
    ) -> list[Any]:
        """Returns the sums over all replicas.

        Args:
            slices: For each buffer, this replica's slice of each kind of array.
            evaluate: `evaluate(wanted, sums)` returns variables of `jaxpr`, given the sums so far.
        """
        known: list[Any] = [None] * len(self._sums)

        @functools.cache
        def earlier(formula: Formula) -> list[int]:
            read = jaxprs.inputs_read(self.jaxpr, self._analysis.scalars([formula]))
            return [i for i, is_read in enumerate(read[len(read) - len(known) :]) if is_read]

        while pending := [i for i, value in enumerate(known) if value is None]:
            ready = {
                i: self._sums[i]
                for i in pending
                if all(known[j] is not None for j in earlier(self._sums[i].formula))
            }
            needed = self._analysis.scalars(found.formula for found in ready.values())
            own = self._own(ready, slices, dict(zip(needed, evaluate(needed, known), strict=True)))
            flat, unravel = ravel_pytree(own)
            for i, total in unravel(lax.psum(flat, REPLICA_AXIS)).items():
                known[i] = total
        return known

    def _own(self, sums: Mapping[int, _Sum], slices: Any, scalars: Any) -> dict[int, jax.Array]:
        @functools.cache
        def terms(formula: Formula, buffer: Buffer) -> dict[str, jax.Array]:
            """Returns each weight's terms, with zeros for those that other replicas hold."""
            (own,) = self._analysis.evaluate([formula], slices[buffer], scalars)
            replica, size = lax.axis_index(REPLICA_AXIS), buffer.offsets[-1]
            if not buffer.is_flat:  # One large weight, whose last slices may end in padding.
                counts = [min(max(size - i * len(own), 0), len(own)) for i in _replicas()]
                is_real = jnp.arange(len(own)) < jnp.array(counts)[replica]
                return {buffer.key.name: jnp.where(is_real, own, jnp.zeros_like(own))}
            rows = jnp.zeros((len(_replicas()), len(own)), own.dtype).at[replica].set(own)
            return {key.name: array for key, array in buffer.split(rows.reshape(-1)).items()}

        return {i: terms(s.formula, s.buffer)[s.weight].sum() for i, s in sums.items()}


def _replicas() -> range:
    return range(lax.axis_size(REPLICA_AXIS))
