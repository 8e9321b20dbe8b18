"""Edits a function that was traced with 16-bit weights, so that it rounds where that pays."""

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._compat.tracing import CALLS, CUSTOM_DERIVATIVES
from jaxdist.jaxprs import _walk
from jaxdist.jaxprs._origins import is_copy

_WEIGHT, _DATA = 1, 2  # What a value depends on, as bits.
_PICKS = ("slice", "dynamic_slice", "gather", "rev", "split", "unstack")


def with_narrow_products(
    jaxpr: Any, weights: Collection[int], data: Collection[int], dtype: Any
) -> Any:
    """Casts the operands of each product with a weight down to `dtype`, also in its derivative.

    Results keep their types. A product that names a precision stays, and so does what has a custom
    derivative.

    Args:
        jaxpr: Comes back as the same object if it has no such product.
        weights: The places of those inputs. What is made of them without `data` is a weight too.
        data: The places of the inputs that are data.
        dtype: A floating type.
    """

    @functools.cache
    def rewritten(jaxpr: Any, tags: tuple[int, ...]) -> tuple[Any, list[int]]:
        inner, _ = _walk.opened(jaxpr)
        known = {id(var): tag for var, tag in zip(inner.invars, tags, strict=True)}
        unwidened: dict[int, Any] = {}
        eqns = []
        for eqn in inner.eqns:
            name, operands = eqn.primitive.name, [known.get(id(var), 0) for var in eqn.invars]
            results = [functools.reduce(operator.or_, operands, 0)] * len(eqn.outvars)
            if name == "convert_element_type" and eqn.invars[0].aval.dtype == dtype:  # type: ignore[attr-defined]
                unwidened[id(eqn.outvars[0])] = eqn.invars[0]
            elif _WEIGHT in operands and _is_wide_product(eqn, dtype):
                eqn = eqn.replace(invars=[unwidened.get(id(var), var) for var in eqn.invars])
                eqn = _walk.as_call(eqn, functools.partial(_narrow_product, eqn, dtype), None)
            elif _WEIGHT in operands and name not in CUSTOM_DERIVATIVES and _walk.bodies(eqn):
                for i in _walk.carried_places(eqn):  # Later rounds may have mixed in anything.
                    operands[i] = results[0]
                found = [
                    rewritten(body, tuple(operands[i] for i in places))
                    for body, places in _walk.bodies_with_places(eqn)
                ]
                eqn = _walk.with_bodies(eqn, [body for body, _ in found])
                results = found[0][1] if name in CALLS else results
            known.update(zip(map(id, eqn.outvars), results, strict=True))
            eqns.append(eqn)
        return _walk.with_equations(jaxpr, eqns), [known.get(id(v), 0) for v in inner.outvars]

    places = range(len(_walk.opened(jaxpr)[0].invars))
    return rewritten(jaxpr, tuple(_WEIGHT * (i in weights) + _DATA * (i in data) for i in places))[
        0
    ]


def _is_wide_product(eqn: Any, dtype: Any) -> bool:
    # A product that sums nothing is no faster in 16 bits. Positions times frequencies are one.
    if _walk.terms(eqn) < 2 or eqn.params["precision"] is not None:
        return False
    types = [var.aval.dtype for var in eqn.invars]
    is_real = all(jnp.issubdtype(found, jnp.floating) for found in types)
    return is_real and any(found.itemsize > dtype.itemsize for found in types)


def _narrow_product(eqn: Any, dtype: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    traced = eqn.outvars[0].aval.dtype

    def product(left: jax.Array, right: jax.Array, result: Any = dtype) -> jax.Array:
        params = eqn.params | {"preferred_element_type": result}
        return eqn.primitive.bind(left, right, **params).astype(traced)

    # JAX's own derivative would multiply the result's wide cotangent as it is.
    unrounded = jax.custom_jvp(lambda left, right: product(left, right, traced))
    unrounded.defjvps(
        lambda tangent, _, left, right: product(tangent, right),
        lambda tangent, _, left, right: product(left, tangent),
    )
    # cuDNN has no convolution with a result wider than its operands.
    chosen = unrounded if eqn.primitive.name == "dot_general" else product
    return chosen(left.astype(dtype), right.astype(dtype))


def with_unrounded(jaxpr: Any, wide: Mapping[int, Any]) -> tuple[Any, set[int]]:
    """Makes inputs that the function widens again come in wide, so that they lose no digits there.

    Their other uses still get them rounded.

    Args:
        jaxpr: The function.
        wide: For the places of some inputs, the type that they were rounded from.

    Returns:
        The new jaxpr, and the places that now take the wide type.
    """
    widened: set[int] = set()
    _unrounded(jaxpr, {i: (dtype, i) for i, dtype in wide.items()}, widened, is_call=False)
    chosen = {i: (wide[i], i) for i in widened}
    return _unrounded(jaxpr, chosen, set(), is_call=False)[0] if chosen else jaxpr, widened


def _unrounded(
    jaxpr: Any, wide: Mapping[int, tuple[Any, int]], widened: set[int], is_call: bool
) -> tuple[Any, dict[int, tuple[Any, int]]]:
    """`wide` also names the outermost input, which joins `widened`. A call may return wide."""
    inner, _ = _walk.opened(jaxpr)
    read = {id(var) for eqn in inner.eqns for var in eqn.invars} | set(map(id, inner.outvars))
    twins: dict[int, tuple[Any, int]] = {}  # Each wide variable, and its outermost input.

    def twinned(variables: Any, found: Mapping[int, tuple[Any, int]]) -> list[Any]:
        for i, (dtype, source) in found.items():
            twins[id(variables[i])] = core.Var(variables[i].aval.update(dtype=dtype)), source
        return [twins[id(var)][0] if i in found else var for i, var in enumerate(variables)]

    def wide_among(variables: Any) -> dict[int, tuple[Any, int]]:
        found = {i: twins[id(var)] for i, var in enumerate(variables) if id(var) in twins}
        return {i: (twin.aval.dtype, source) for i, (twin, source) in found.items()}

    def using(variables: Any, places: Collection[int]) -> list[Any]:
        return [twins[id(var)][0] if i in places else var for i, var in enumerate(variables)]

    invars = twinned(inner.invars, wide)
    eqns = [_rounding(invars[i], inner.invars[i]) for i in wide]
    for eqn in inner.eqns:
        name, operands = eqn.primitive.name, wide_among(eqn.invars)
        if name == "convert_element_type" and operands:
            old, new = (var.aval.dtype for var in (eqn.invars[0], eqn.outvars[0]))  # type: ignore[attr-defined]
            if new.itemsize > old.itemsize and id(eqn.outvars[0]) in read:
                widened.add(operands[0][1])
                eqn = eqn.replace(invars=using(eqn.invars, [0]))
        elif 0 in operands and (is_copy(eqn) or name in _PICKS):
            outvars = twinned(eqn.outvars, dict.fromkeys(range(len(eqn.outvars)), operands[0]))
            eqns.append(eqn.replace(invars=using(eqn.invars, [0]), outvars=outvars))
        elif operands and name not in CUSTOM_DERIVATIVES and _walk.bodies(eqn):
            operands = {i: x for i, x in operands.items() if i not in _walk.carried_places(eqn)}
            bodies, results = [], dict[int, tuple[Any, int]]()
            for body, places in _walk.bodies_with_places(eqn):
                own = {j: operands[i] for j, i in enumerate(places) if i in operands}
                body, results = _unrounded(body, own, widened, is_call=name in CALLS)
                bodies.append(body)
            call = _walk.with_bodies(eqn, bodies).replace(
                invars=using(eqn.invars, operands), outvars=twinned(eqn.outvars, results)
            )
            eqns += [call, *(_rounding(call.outvars[i], eqn.outvars[i]) for i in results)]
            continue
        eqns.append(eqn)
    results = wide_among(inner.outvars) if is_call else {}
    outvars = using(inner.outvars, results)
    return _walk.edited(jaxpr, invars=invars, eqns=eqns, outvars=outvars), results


def _rounding(wide: Any, narrow: Any) -> Any:
    return _conversion(wide.aval, narrow.aval.dtype).replace(invars=[wide], outvars=[narrow])


@functools.lru_cache(maxsize=256)
def _conversion(aval: Any, dtype: Any) -> Any:
    return jax.make_jaxpr(lambda x: lax.convert_element_type(x, dtype))(aval).eqns[0]
