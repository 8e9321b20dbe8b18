"""Edits the slices that a scan cuts from a jaxpr's inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxdist.jaxprs import _walk
from jaxdist.jaxprs._origins import origins

Change = Callable[[jax.Array], jax.Array]


def with_changed_slices(jaxpr: Any, changes: Mapping[int, Change]) -> Any:
    """Passes each slice that a scan takes of the inputs at those places through a function.

    A function is one operation, or none, and keeps a slice's shape and type.
    """
    origin = origins(jaxpr)

    def rewritten(eqn: Any) -> Any:
        found = (origin(var) for var in eqn.invars)
        given = {i: changes[o.place] for i, o in enumerate(found) if o and o.place in changes}
        if not given:
            return eqn
        first = sum(_walk.scan_operands(eqn)) if eqn.primitive.name == "scan" else len(eqn.invars)
        bodies = []
        for body, places in _walk.bodies_with_places(eqn):
            inner = {j: given[i] for j, i in enumerate(places) if i in given}
            sliced = {j: change for j, change in inner.items() if places[j] >= first}
            whole = {j: change for j, change in inner.items() if j not in sliced}
            bodies.append(_with_changed_inputs(with_changed_slices(body, whole), sliced))
        return _walk.with_bodies(eqn, bodies)

    return _walk.with_equations(jaxpr, list(map(rewritten, _walk.equations(jaxpr))))


def _with_changed_inputs(jaxpr: Any, changes: Mapping[int, Change]) -> Any:
    if not changes:
        return jaxpr
    invars, before = list(_walk.opened(jaxpr)[0].invars), []
    for place, change in changes.items():
        old = invars[place]
        found = _walk.equations(jax.make_jaxpr(change)(old.aval))
        if found:
            (eqn,), invars[place] = found, type(old)(old.aval)
            before.append(eqn.replace(invars=[invars[place]], outvars=[old]))
    return _walk.edited(jaxpr, invars=invars, eqns=[*before, *_walk.equations(jaxpr)])
