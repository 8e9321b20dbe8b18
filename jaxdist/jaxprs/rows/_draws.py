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


def with_own_draws(jaxpr: Any, twin: Any, axis: tuple[Hashable, int]) -> Any:
    """Returns `jaxpr` with the replica's number folded into each draw that grows with the rows.

    Args:
        jaxpr: Comes back as the same object if it has no such draw.
        twin: The same function, traced at another batch size.
        axis: The name and size of the replicas' mapped axis.
    """

    @functools.cache
    def rewritten(jaxpr: Any, twin: Any) -> Any:
        eqns, twins = jaxprs.equations(jaxpr), jaxprs.equations(twin)
        if [eqn.primitive for eqn in eqns] != [eqn.primitive for eqn in twins]:
            return jaxpr
        return jaxprs.with_equations(jaxpr, list(map(equation, eqns, twins)))

    def equation(eqn: Any, twin: Any) -> Any:
        if eqn.primitive.name not in DRAWS or eqn.params["shape"] == twin.params["shape"]:
            bodies = map(rewritten, jaxprs.bodies(eqn), jaxprs.bodies(twin))
            return jaxprs.with_bodies(eqn, list(bodies))

        def own_draw(keys: jax.Array) -> jax.Array:
            fold_in = jax.vmap(jax.random.fold_in, (0, None))
            own = fold_in(keys.reshape(-1), lax.axis_index(axis[0])).reshape(keys.shape)
            return eqn.primitive.bind(own, **eqn.params)

        return jaxprs.as_call(eqn, own_draw, [axis])

    return rewritten(jaxpr, twin)
