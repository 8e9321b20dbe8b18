"""Runs a jaxpr one operation at a time, to find where a NaN or an infinity comes from."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._compat.tracing import CALLS
from jaxdist._nans import Culprit, Followed, inherited
from jaxdist.jaxprs import _walk

_UNCHANGED = ("sharding_constraint", "optimization_barrier", "device_put", "name", "copy")

# Gets an equation inside all those that call it, and one of its results.
Watcher = Callable[[tuple[Any, ...], np.ndarray], Any]


def is_finite(array: Any) -> bool:
    return not jnp.issubdtype(array.dtype, jnp.inexact) or bool(np.isfinite(array).all())


def search(jaxpr: Any, args: Sequence[Followed], blame: Watcher, named: Watcher) -> list[Followed]:
    """Returns the outputs. Arrays stay on the host, and each operation runs on the default device.

    Args:
        jaxpr: It has no collective.
        args: Its inputs. One that is not finite has a culprit.
        blame: Gives the details of an operation that makes numbers not finite.
        named: Sees each value that was given a `checkpoint_name`.
    """
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        return _Search(blame, named).run(jaxpr, args, ())


def _on_host(array: Any, var: Any) -> Any:
    return np.asarray(array, var.aval.dtype) if isinstance(var.aval.dtype, np.dtype) else array


def _part(value: Followed, array: Any) -> Followed:
    return Followed(array, None if is_finite(array) else value.culprit)


@dataclasses.dataclass(frozen=True)
class _Search:
    blame: Watcher
    named: Watcher
    clock: Any = dataclasses.field(default_factory=itertools.count)
    in_bits: list[Followed] = dataclasses.field(default_factory=list)  # The first to be bitcast.

    def run(self, jaxpr: Any, args: Sequence[Followed], callers: tuple[Any, ...]) -> list[Followed]:
        inner, constants = _walk.opened(jaxpr)
        known = dict(zip(map(id, inner.invars), args, strict=True))
        last_use = {id(var): i for i, eqn in enumerate(inner.eqns) for var in eqn.invars}
        last_use |= dict.fromkeys(map(id, inner.outvars), -1)

        def read(var: Any) -> Followed:
            if id(var) in known:
                return known[id(var)]
            array = _on_host(var.val if isinstance(var, core.Literal) else constants[var], var)
            return Followed(array, None if is_finite(array) else Culprit(-1, None, is_meant=True))

        for i, eqn in enumerate(inner.eqns):
            results = self._equation((*callers, eqn), list(map(read, eqn.invars)))
            known.update(zip(map(id, eqn.outvars), results, strict=True))
            for var in (*eqn.invars, *eqn.outvars):
                if last_use.get(id(var), i) == i:
                    known.pop(id(var), None)
        return list(map(read, inner.outvars))

    def _equation(self, path: tuple[Any, ...], operands: list[Followed]) -> list[Followed]:
        eqn, name = path[-1], path[-1].primitive.name
        bodies = _walk.bodies_with_places(eqn)

        def call(i: int) -> list[Followed]:
            return self.run(bodies[i][0], [operands[place] for place in bodies[i][1]], path)

        if name == "name":
            self.named(path, operands[0].array)
        if name in _UNCHANGED:
            return operands
        if name in CALLS or name == "cond":
            return call(
                int(np.clip(operands[0].array, 0, len(bodies) - 1)) if name == "cond" else 0
            )
        if name == "scan":
            return self._scan(path, operands)
        if name == "while":
            first = _walk.carried_places(eqn).start
            while (goes_on := call(0)[0].array).any():  # Under `vmap`, some may have ended.
                pairs = zip(call(1), operands[first:], strict=True)
                operands[first:] = [_chosen(goes_on, new, old) for new, old in pairs]
            return operands[first:]
        found = _walk.apply(eqn, (value.array for value in operands))
        if name == "bitcast_convert_type":  # A NaN may travel as integers, and come back.
            if not self.in_bits and (culprit := operands[0].culprit) and not culprit.is_meant:
                self.in_bits.append(operands[0])
            operands += self.in_bits
        arrays = map(_on_host, found if eqn.primitive.multiple_results else [found], eqn.outvars)
        return [Followed(array, self._culprit(path, array, operands)) for array in arrays]

    def _culprit(self, path: Any, array: Any, operands: Sequence[Followed]) -> Culprit | None:
        if is_finite(array):
            return None
        return inherited(array, operands) or Culprit(next(self.clock), self.blame(path, array))

    def _scan(self, path: tuple[Any, ...], operands: list[Followed]) -> list[Followed]:
        eqn = path[-1]
        carried, order = _walk.carried_places(eqn), -1 if eqn.params["reverse"] else 1
        carry, rounds = operands[carried.start : carried.stop], []
        for i in range(eqn.params["length"])[::order]:
            slices = [_part(value, value.array[i]) for value in operands[carried.stop :]]
            results = self.run(
                eqn.params["jaxpr"], operands[: carried.start] + carry + slices, path
            )
            carry = results[: len(carried)]
            rounds.append(results[len(carried) :])
        stacked = []
        for i, var in enumerate(eqn.outvars[len(carried) :]):
            values = [results[i] for results in rounds]
            arrays = [value.array for value in values[::order]]
            array = jnp.stack(arrays) if arrays else jnp.zeros(var.aval.shape, var.aval.dtype)
            culprit = next((value.culprit for value in values if value.culprit), None)
            stacked.append(Followed(_on_host(array, var), culprit))
        return carry + stacked


def _chosen(flags: np.ndarray, new: Followed, old: Followed) -> Followed:
    if flags.all():
        return new
    array = jnp.where(
        flags.reshape(flags.shape + (1,) * (new.array.ndim - flags.ndim)), new.array, old.array
    )
    return _part(
        new if new.culprit else old,
        np.asarray(array) if isinstance(new.array, np.ndarray) else array,
    )
