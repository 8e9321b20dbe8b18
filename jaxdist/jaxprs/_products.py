"""Counts the arithmetic of a jaxpr's matrix products, convolutions and fused attention."""

import collections
import math
from typing import Any

from jax.extend import core

from jaxdist._compat import tracing
from jaxdist.jaxprs._walk import terms


def flops(closed: Any) -> dict[str, int]:
    """Returns the FLOPs on all devices, by the name of the operands' type.

    A loop of unknown length counts as one round, and a choice as its longest branch.
    """
    return dict(_count(tracing.live(closed.jaxpr)[0]))


def _count(jaxpr: core.Jaxpr) -> collections.Counter[str]:
    total = collections.Counter[str]()
    for eqn in jaxpr.eqns:
        if count := _multiply_adds(eqn):
            types = (var.aval.dtype for var in eqn.invars[:2])  # type: ignore[attr-defined]
            total[max(types, key=lambda dtype: dtype.itemsize).name] += 2 * count
        inner = [_count(body) for body in core.jaxprs_in_params(eqn.params)]
        if eqn.primitive.name == "cond":
            inner = [max(inner, key=collections.Counter.total)]
        for found in inner:
            total.update({name: count * _repeats(eqn) for name, count in found.items()})
    return total


def _repeats(eqn: Any) -> int:
    if eqn.primitive.name == "shard_map":
        axes = eqn.params["newly_manual_axes"]
        return math.prod(eqn.params["mesh"].shape[axis] for axis in axes)
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1


def _multiply_adds(eqn: Any) -> int:
    name = eqn.primitive.name
    if name.startswith("dot_product_attention_"):
        query, key = (var.aval for var in eqn.invars[:2])
        scores = query.size * key.shape[-3 if eqn.params["layout"] == 0 else -2]
        # Two products forward. Backward there are four, and the scores are computed again.
        count = scores * (5 if "bwd" in name else 2)
        return count // 2 if "CAUSAL" in eqn.params["mask_type"].name else count
    if not (count := terms(eqn)):
        return 0
    if name == "conv_general_dilated":  # The zeros between a dilated input's numbers are skipped.
        return count * eqn.outvars[0].aval.size // math.prod(eqn.params["lhs_dilation"])
    return count * eqn.outvars[0].aval.size
