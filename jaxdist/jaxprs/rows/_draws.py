"""Lets replicas that share a key draw as one device would.

What is drawn for each row, such as a dropout mask, must differ between replicas. What is drawn
once for the batch, such as a mask that attention shares between rows, must not.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
from jax import lax

from jaxdist.jaxprs import _walk as jaxprs
from jaxdist.jaxprs.rows._rules import DRAWS

Path = tuple[
    int, ...
]  # An equation's place: in turn that of an equation, and of one of its bodies.


def growing_draws(jaxpr: Any, twin: Any) -> frozenset[Path]:
    """Returns the draws that are made for each row, given a trace at another batch size."""

    @functools.cache
    def found(jaxpr: Any, twin: Any) -> list[Path]:
        eqns, twins = jaxprs.equations(jaxpr), jaxprs.equations(twin)
        if [eqn.primitive for eqn in eqns] != [eqn.primitive for eqn in twins]:
            return []
        paths: list[Path] = []
        for i, (eqn, other) in enumerate(zip(eqns, twins, strict=True)):
            if eqn.primitive.name in DRAWS and eqn.params["shape"] != other.params["shape"]:
                paths.append((i,))
            for j, pair in enumerate(zip(jaxprs.bodies(eqn), jaxprs.bodies(other), strict=True)):
                paths += [(i, j, *path) for path in found(*pair)]
        return paths

    return frozenset(found(jaxpr, twin))


def with_own_draws(jaxpr: Any, draws: frozenset[Path], axis: tuple[Hashable, int]) -> Any:
    """Folds the replica's number into those draws. `axis` is the replicas' name and number."""

    @functools.cache
    def rewritten(jaxpr: Any, paths: frozenset[Path]) -> Any:
        eqns = list(jaxprs.equations(jaxpr))
        for i in {path[0] for path in paths}:
            eqns[i] = equation(eqns[i], {path[1:] for path in paths if path[0] == i})
        return jaxprs.with_equations(jaxpr, eqns)

    def equation(eqn: Any, paths: set[Path]) -> Any:
        if paths != {()}:
            bodies = enumerate(jaxprs.bodies(eqn))
            new = [rewritten(b, frozenset(p[1:] for p in paths if p[0] == j)) for j, b in bodies]
            return jaxprs.with_bodies(eqn, new)

        def own_draw(keys: jax.Array) -> jax.Array:
            fold_in = jax.vmap(jax.random.fold_in, (0, None))
            own = fold_in(keys.reshape(-1), lax.axis_index(axis[0])).reshape(keys.shape)
            return eqn.primitive.bind(own, **eqn.params)

        return jaxprs.as_call(eqn, own_draw, [axis])

    return rewritten(jaxpr, draws)
