"""What strategies and the trainer need to know of traced values and jaxprs."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

_COLLECTIVES = {
    "psum": "all_reduce",
    "pmax": "all_reduce",
    "pmin": "all_reduce",
    "all_gather": "all_gather",
    "all_gather_invariant": "all_gather",
    "all_to_all": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "ppermute": "collective_permute",
}


def varies(value: Any, axis_name: Hashable) -> bool:
    """Whether the type of a tracer or abstract value says that it differs along the axis."""
    typed = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return axis_name in getattr(typed.manual_axis_type, "varying", ())


def checks_variance(axis_name: Hashable) -> bool:
    """Whether the axis belongs to a `shard_map` with `check_vma=True`."""
    return varies(jax.lax.axis_index(axis_name), axis_name)


def called_jaxpr(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """Returns the body of an equation that is a plain call of a jitted function."""
    return eqn.params["jaxpr"] if eqn.primitive is core.primitives.jit_p else None


def evaluate(closed: core.ClosedJaxpr, wanted: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Computes just the `wanted` variables of a jaxpr, which need not be among its outputs."""
    jaxpr = closed.jaxpr.replace(
        outvars=list(wanted), debug_info=closed.jaxpr.debug_info.with_unknown_names()
    )
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(wanted), instantiate=True)
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *args)


def collectives(closed: core.ClosedJaxpr) -> Iterator[tuple[str, Any, list[str], int]]:
    """Yields each live collective's kind, operand type, named scopes and repetitions."""

    def walk(
        jaxpr: core.Jaxpr, times: int, outer: list[str]
    ) -> Iterator[tuple[str, Any, list[str], int]]:
        for eqn in jaxpr.eqns:
            scopes = [*outer, *str(eqn.source_info.name_stack).split("/")]
            if kind := _COLLECTIVES.get(eqn.primitive.name):
                yield from ((kind, operand.aval, scopes, times) for operand in eqn.invars)
            repeats = eqn.params["length"] if eqn.primitive is core.primitives.scan_p else 1
            for inner in core.jaxprs_in_params(eqn.params):
                yield from walk(inner, times * repeats, scopes)

    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return walk(live, 1, [])
