"""Finds the outputs of a jaxpr that are its inputs, unchanged.

NNX's transforms return all of a module's arrays, changed or not, so a new tracer does not show
that an array has a new value.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend import core

Origin = tuple[int, tuple[int, ...]] | None  # An input's position, and the order of its axes.

CALLS = frozenset(
    {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
)
IDENTITIES = frozenset({"copy", "stop_gradient", "sharding_constraint", "reshard", "name"})


def _whole(position: int, var: Any) -> Origin:
    return position, tuple(range(len(getattr(var.aval, "shape", ()))))


def _through_scan(eqn: Any, body: Any) -> list[Origin]:
    """Carries keep their rank in the body, and stacked values lose their first axis."""
    carries = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars, strict=True)
    )
    first_stacked = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars, strict=True)
    )
    inner = _origins(body)
    stacked = [
        (o[0], (0, *(axis + 1 for axis in o[1]))) if o and o[0] >= first_stacked else None
        for o in inner[carries:]
    ]
    return [*_carried(eqn, inner[:carries], first_stacked - carries), *stacked]


def _carried(eqn: Any, inner: Sequence[Origin], first: int) -> list[Origin]:
    return [o if o == _whole(i, eqn.invars[i]) else None for i, o in enumerate(inner, first)]


def _through(eqn: Any) -> list[Origin]:
    """Returns the origin of each of an equation's outputs among its operands."""
    name, bodies = eqn.primitive.name, list(core.jaxprs_in_params(eqn.params))
    if name in IDENTITIES:
        return [_whole(0, eqn.invars[0])]
    if name == "transpose":
        return [(0, tuple(eqn.params["permutation"]))]
    if name in CALLS:
        return _origins(bodies[0])
    if name == "scan":
        return _through_scan(eqn, bodies[0])
    if name == "while":
        shift = eqn.params["cond_nconsts"]
        inner = [o and (o[0] + shift, o[1]) for o in _origins(eqn.params["body_jaxpr"].jaxpr)]
        return _carried(eqn, inner, len(eqn.invars) - len(eqn.outvars))
    if name == "cond":
        agreed = (
            o[0] if len(set(o)) == 1 else None for o in zip(*map(_origins, bodies), strict=True)
        )
        return [o and (o[0] + 1, o[1]) for o in agreed]  # The first operand chooses the branch.
    return [None] * len(eqn.outvars)


def _origins(jaxpr: Any) -> list[Origin]:
    known = {id(var): _whole(i, var) for i, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if any(id(var) in known for var in eqn.invars):
            for var, step in zip(eqn.outvars, _through(eqn), strict=True):
                if step and (source := known.get(id(eqn.invars[step[0]]))):
                    known[id(var)] = source[0], tuple(source[1][axis] for axis in step[1])
    return [known.get(id(var)) for var in jaxpr.outvars]


def forwarded(closed: Any) -> list[int | None]:
    """Returns for each output the position of the input that it equals, if that can be seen."""
    origins = _origins(closed.jaxpr)
    return [o[0] if o and list(o[1]) == sorted(o[1]) else None for o in origins]
