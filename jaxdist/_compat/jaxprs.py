"""Reads and edits jaxprs, whose classes differ between the versions of JAX."""

import os
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_BODIES = ("cond_jaxpr", "body_jaxpr", "jaxpr", "call_jaxpr", "branches")
_WITH_BODIES = """
    jit closed_call eval_jaxpr remat2 custom_jvp_call custom_vjp_call cond scan while
""".split()  # noqa: SIM905
_COPIES = """
    broadcast_in_dim convert_element_type copy name reshape sharding_constraint squeeze
    stop_gradient transpose
""".split()  # noqa: SIM905
_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXDIST = os.path.dirname(os.path.dirname(__file__)) + os.sep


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
    """Returns what a call, a loop or a branch runs. Their inputs are its last operands."""
    if eqn.primitive.name not in _WITH_BODIES:
        return []
    found = (eqn.params[key] for key in _BODIES if key in eqn.params)
    return [body for item in found for body in (item if isinstance(item, tuple) else [item])]


def with_bodies(eqn: core.JaxprEqn, new: Sequence[Any]) -> core.JaxprEqn:
    if all(a is b for a, b in zip(new, bodies(eqn), strict=True)):
        return eqn
    keys = [key for key in _BODIES if key in eqn.params]
    params = {"branches": tuple(new)} if keys == ["branches"] else dict(zip(keys, new, strict=True))
    effects = set(eqn.effects).union(*map(_axis_effects, new))
    return eqn.replace(params={**eqn.params, **params}, effects=effects)


def with_equations(jaxpr: Any, new: Sequence[core.JaxprEqn]) -> Any:
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if all(a is b for a, b in zip(new, inner.eqns, strict=True)):
        return jaxpr
    edited = inner.replace(eqns=new, effects=set(inner.effects).union(*map(_axis_effects, new)))
    return edited if inner is jaxpr else jaxpr.replace(jaxpr=edited)


def with_outputs(jaxpr: Any, outputs: Sequence[Any]) -> Any:
    inner = jaxpr.jaxpr
    if len(outputs) == len(inner.outvars):
        return jaxpr
    edited = inner.replace(outvars=outputs)
    return edited if inner is jaxpr else jaxpr.replace(jaxpr=edited)


def is_copy(eqn: core.JaxprEqn) -> bool:
    """Whether an equation only repeats, rearranges or casts its operand."""
    return eqn.primitive.name in _COPIES


def copied_inputs(jaxpr: Any) -> Callable[[Any], int | None]:
    """Returns a function that gives, for a variable, the place of the input that it repeats.

    A repeat may be rearranged or cast, and may have passed through calls, branches and loops.
    """
    inner, _ = opened(jaxpr)
    sources = {var: i for i, var in enumerate(inner.invars)}

    def source(var: Any) -> int | None:
        return None if isinstance(var, core.Literal) else sources.get(var)

    for eqn in inner.eqns:
        if is_copy(eqn):
            if (found := source(eqn.invars[0])) is not None:
                sources[eqn.outvars[0]] = found
        elif eqn.primitive.name == "optimization_barrier":
            pairs = zip(eqn.outvars, map(source, eqn.invars), strict=True)
            sources.update({var: found for var, found in pairs if found is not None})
        elif called := bodies(eqn)[eqn.primitive.name == "while" :]:
            through = zip(*map(_passed_through, called), strict=True)
            for var, places in zip(eqn.outvars, through, strict=True):
                origins = {place and source(eqn.invars[place]) for place in places}
                if len(origins) == 1 and (found := origins.pop()) is not None:
                    sources[var] = found
    return source


def zero_outputs(jaxpr: Any) -> list[bool]:
    """Says of each output whether it only repeats a literal whose bits are all zero."""
    inner, zeros = opened(jaxpr)[0], set()

    def is_zero(var: Any) -> bool:
        if isinstance(var, core.Literal):
            is_number = isinstance(getattr(var.aval, "dtype", None), np.dtype)
            return is_number and not any(np.asarray(var.val).tobytes())
        return var in zeros

    for eqn in inner.eqns:
        if is_copy(eqn) and is_zero(eqn.invars[0]):
            zeros.add(eqn.outvars[0])
    return [is_zero(var) for var in inner.outvars]


def _passed_through(body: Any) -> list[int | None]:
    """Returns the input that each output repeats, counted from the end."""
    inner, source = opened(body)[0], copied_inputs(body)
    places = map(source, inner.outvars)
    return [None if place is None else place - len(inner.invars) for place in places]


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


def scanned_inputs(jaxpr: Any) -> set[int]:
    """Returns the places of the inputs that a scan takes apart, such as stacked layers."""
    source, found = copied_inputs(jaxpr), set[int]()
    for eqn in equations(jaxpr):
        operands = eqn.invars[sum(scan_operands(eqn)) :] if eqn.primitive.name == "scan" else []
        for body in bodies(eqn):
            count = len(opened(body)[0].invars)
            operands = [*operands, *(eqn.invars[i - count] for i in scanned_inputs(body))]
        found.update(place for place in map(source, operands) if place is not None)
    return found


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


def _axis_effects(item: Any) -> list[Any]:
    return [effect for effect in item.effects if type(effect).__name__ == "NamedAxisEffect"]


def uses_axis(item: Any, axis_name: Hashable) -> bool:
    """Whether a jaxpr or an equation holds a collective over the axis, or asks for its index."""
    return any(effect.name == axis_name for effect in _axis_effects(item))


def on_host(constant: Any) -> np.ndarray:
    if jnp.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(constant))
    return np.asarray(constant)


def is_from_jax(jaxpr: Any) -> bool:
    """Whether this is the trace of one of JAX's own functions."""
    return (opened(jaxpr)[0].debug_info.func_filename or "").startswith(_JAX)


def describe(eqn: core.JaxprEqn, what: str) -> str:
    """Says that an operation does `what`, with the user's line and the layer that it called."""
    name = str(eqn.params.get("name", eqn.primitive.name)).strip("_")
    libraries = [sys.modules.get(library) for library in ("flax", "optax", "equinox")]
    folders = tuple(library.__path__[0] + os.sep for library in libraries if library)
    stdlib, layer = sysconfig.get_path("stdlib"), ""
    for frame in getattr(eqn.source_info.traceback, "frames", []):
        path = frame.file_name
        if path.startswith(folders):
            is_layer = frame.function_name.endswith(".__call__") or "optax" in path
            layer = layer or is_layer * f" in {frame.function_name.removesuffix('.__call__')}"
        elif path.startswith(_JAXDIST + "steps"):
            break
        elif not (path.startswith(_JAX) or os.path.dirname(path) == stdlib):
            return f"`{name}`{layer} {what}, at {path}:{frame.line_num}"
    return f"`{name}`{layer} {what}"
