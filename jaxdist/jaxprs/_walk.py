"""Walks, edits and evaluates jaxprs, closed or not."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._compat import tracing

_BODIES = ("cond_jaxpr", "body_jaxpr", "jaxpr", "call_jaxpr", "call", "branches")
_WITH_BODIES = tracing.CALLS | {"cond", "scan", "while"}


def opened(jaxpr: Any) -> tuple[core.Jaxpr, dict[Any, Any]]:
    """Returns the equations and variables of a jaxpr, closed or not, and its constants."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))


def equations(jaxpr: Any) -> list[core.JaxprEqn]:
    return getattr(jaxpr, "jaxpr", jaxpr).eqns


def all_equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Yields the equations of a jaxpr and of all that it calls."""
    for eqn in equations(jaxpr):
        yield eqn
        for body in bodies(eqn):
            yield from all_equations(body)


def bodies(eqn: core.JaxprEqn) -> list[Any]:
    """Returns what a call, a loop or a branch runs."""
    if eqn.primitive.name not in _WITH_BODIES:
        return []
    found = (eqn.params[key] for key in _BODIES if key in eqn.params)
    return [body for item in found for body in (item if isinstance(item, tuple) else [item])]


def bodies_with_places(eqn: core.JaxprEqn) -> list[tuple[Any, list[int]]]:
    """Returns each body with the places of the operands that it takes."""
    count, found = len(eqn.invars), bodies(eqn)
    places = [list(range(count - len(opened(body)[0].invars), count)) for body in found]
    if eqn.primitive.name == "while":
        places[0] = [*range(eqn.params["cond_nconsts"]), *carried_places(eqn)]
    return list(zip(found, places, strict=True))


def carried_places(eqn: core.JaxprEqn) -> range:
    """Returns the places of the operands that a loop passes from round to round."""
    if eqn.primitive.name == "scan":
        constants, carried = scan_operands(eqn)
        return range(constants, constants + carried)
    count = len(eqn.invars)
    return range(count - len(eqn.outvars) * (eqn.primitive.name == "while"), count)


def with_bodies(eqn: core.JaxprEqn, new: Sequence[Any]) -> core.JaxprEqn:
    if all(a is b for a, b in zip(new, bodies(eqn), strict=True)):
        return eqn
    keys = [key for key in _BODIES if key in eqn.params]
    params = {"branches": tuple(new)} if keys == ["branches"] else dict(zip(keys, new, strict=True))
    effects = set(eqn.effects).union(*map(axis_effects, new))
    return eqn.replace(params={**eqn.params, **params}, effects=effects)


def edited(jaxpr: Any, **fields: Any) -> Any:
    inner = opened(jaxpr)[0]
    return (
        inner.replace(**fields) if inner is jaxpr else jaxpr.replace(jaxpr=inner.replace(**fields))
    )


def with_equations(jaxpr: Any, new: Sequence[core.JaxprEqn]) -> Any:
    if all(a is b for a, b in zip(new, equations(jaxpr), strict=True)):
        return jaxpr
    return edited(jaxpr, eqns=new, effects=set(jaxpr.effects).union(*map(axis_effects, new)))


def with_outputs(jaxpr: Any, outputs: Sequence[Any]) -> Any:
    return jaxpr if len(outputs) == len(jaxpr.jaxpr.outvars) else edited(jaxpr, outvars=outputs)


def with_given(closed: Any, variables: Sequence[Any]) -> Any:
    """Returns the jaxpr that takes some of its variables as further inputs."""
    if not variables:
        return closed
    inner, given = closed.jaxpr, set(map(id, variables))
    eqns = [eqn for eqn in inner.eqns if given.isdisjoint(map(id, eqn.outvars))]
    unnamed = inner.debug_info.with_unknown_names()
    return edited(closed, invars=[*inner.invars, *variables], eqns=eqns, debug_info=unnamed)


def terms(eqn: Any) -> int:
    """Returns how many products make one number of a matrix product or convolution, or else 0."""
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    if eqn.primitive.name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        return kernel.size // (kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]] or 1)
    return 0


def first_uses(jaxpr: Any) -> list[tuple[int, ...]]:
    """Returns where each input is first read, looking into calls. An unread one comes last."""
    inner, _ = opened(jaxpr)
    places: dict[Any, tuple[int, ...]] = {}
    unread = set(inner.invars)
    for i, eqn in enumerate(inner.eqns):
        read = [(j, v) for j, v in enumerate(eqn.invars) if isinstance(v, core.Var) and v in unread]
        within = first_uses(eqn.params["jaxpr"]) if read and eqn.primitive.name == "jit" else None
        for j, var in read:
            places[var] = (i, *(within[j] if within else ()))
            unread.discard(var)
    return [places.get(var, (len(inner.eqns),)) for var in inner.invars]


def _pruned(closed: Any, wanted: Sequence[Any]) -> tuple[core.Jaxpr, list[bool]]:
    unnamed = closed.jaxpr.debug_info.with_unknown_names()
    return tracing.live(closed.jaxpr.replace(outvars=list(wanted), debug_info=unnamed))


def inputs_read(closed: Any, wanted: Sequence[Any]) -> list[bool]:
    """Says of each input whether `evaluate` needs it for those variables."""
    return _pruned(closed, wanted)[1]


def evaluate(closed: Any, args: Sequence[Any], wanted: Sequence[Any] | None = None) -> list[Any]:
    """Returns a jaxpr's outputs as arrays, or just the `wanted` ones of all its variables."""
    jaxpr = closed.jaxpr
    if wanted is not None:
        jaxpr, is_read = _pruned(closed, wanted)
        args = list(itertools.compress(args, is_read))
    results = jax.core.eval_jaxpr(jaxpr, closed.consts, *args)
    # A constant output comes back as a Python or NumPy number.
    pairs = zip(results, jaxpr.outvars, strict=True)
    return [x if isinstance(x, jax.Array) else jnp.asarray(x, var.aval.dtype) for x, var in pairs]


def as_call(eqn: core.JaxprEqn, fn: Callable[..., Any], axes: Any) -> core.JaxprEqn:
    """Returns an equation that computes `fn` in place of `eqn`."""
    traced = jax.make_jaxpr(jax.jit(fn), axis_env=axes)(*(var.aval for var in eqn.invars))
    (call,) = equations(traced)
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def apply(eqn: core.JaxprEqn, operands: Iterable[Any]) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))


def scan_operands(eqn: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many of a scan's operands are constant, and how many are carried."""
    body, _ = opened(eqn.params["jaxpr"])

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carried, carried


def axis_effects(item: Any) -> list[Any]:
    return [effect for effect in item.effects if type(effect).__name__ == "NamedAxisEffect"]


def uses_axis(item: Any, *names: Hashable) -> bool:
    """Whether a jaxpr or an equation has a collective over such an axis, or asks for its index."""
    return any(effect.name in names for effect in axis_effects(item))
