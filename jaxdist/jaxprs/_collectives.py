"""Lists the collectives that a jaxpr spells out."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jaxdist._compat import tracing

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

    return walk(tracing.live(closed.jaxpr)[0], 1, [])
