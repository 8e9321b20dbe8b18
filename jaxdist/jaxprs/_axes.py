"""Gives a mapped axis a second name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxdist.jaxprs import _walk

_NAMING = ("axis_name", "axes")  # The parameters in which collectives name their axes.


def with_axis_names(fn: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Returns a function to call where `names[0]` is mapped, in which all names mean that axis.

    Differentiate inside `fn`: a custom derivative is only traced then.
    """
    axis, *aliases = names
    if not aliases:
        return fn

    def run(*args: Any) -> Any:
        sizes = [(alias, lax.axis_size(axis)) for alias in aliases]
        jaxpr, shapes = jax.make_jaxpr(fn, axis_env=sizes, return_shape=True)(*args)
        results = _walk.evaluate(renamed(jaxpr), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def rename(name: Any) -> Any:
        if isinstance(name, tuple):
            return tuple(dict.fromkeys(map(rename, name)))
        return axis if name in aliases else name

    def effects(item: Any) -> set[Any]:
        old = {effect for effect in _walk.axis_effects(item) if effect.name in aliases}
        return (set(item.effects) - old) | {type(effect)(axis) for effect in old}

    def equation(eqn: Any) -> Any:
        if not _walk.uses_axis(eqn, *aliases):
            return eqn
        eqn = _walk.with_bodies(eqn, list(map(renamed, _walk.bodies(eqn))))
        named = {key: rename(eqn.params[key]) for key in _NAMING if key in eqn.params}
        return eqn.replace(params=eqn.params | named, effects=effects(eqn))

    @functools.cache
    def renamed(jaxpr: Any) -> Any:
        eqns = list(map(equation, _walk.equations(jaxpr)))
        return _walk.edited(jaxpr, eqns=eqns, effects=effects(jaxpr))

    return run
