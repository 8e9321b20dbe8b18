"""The rules of sums over the rows.

The replicas' sums add up to that of the batch, and their means average to its mean. That stays
true of what is computed from them only as long as the computation is linear.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp

from jaxdist.jaxprs.rows._operation import Operation
from jaxdist.jaxprs.rows._tags import Mixed, Rows, Same, Sized, Tag, Total, blame, common_inner

_SUMS = "sums over the rows"
# Linear in all their operands together, or in all but those that a slice leaves out.
_ADDING: dict[str, slice | list[int]] = {
    **dict.fromkeys(("add", "add_any", "sub", "concatenate", "stack", "pad"), slice(None)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": [0, 2],
}
# Linear in their first operand, or in any one of them.
_FIRST = """
    broadcast_in_dim conj convert_element_type copy cumsum div dynamic_slice gather name neg psum
    real reduce_sum reduce_window_sum reshape rev slice split squeeze stop_gradient tile transpose
    unstack
""".split()  # noqa: SIM905
_ANY = ("mul", "dot_general", "conv_general_dilated")


def started(op: Operation, tags: Sequence[Tag]) -> Total | None:
    """Returns the total if the operation sums over the rows, whether they were mixed or not."""
    if op.name == "reduce_sum" and isinstance(tags[0], Rows | Mixed):
        if (axes := op.grows()) and set(axes) <= set(op.params["axes"]):
            mixed = blame(tags[0], op.eqn) if isinstance(tags[0], Mixed) else None
            return Total(op.growth(), op.cause(_SUMS), mixed)
    elif op.name == "dot_general" and isinstance(tags[0], Rows) and isinstance(tags[1], Rows):
        pairs = zip(*op.params["dimension_numbers"][0], strict=True)
        if (tags[0].axis, tags[1].axis) in pairs:
            common_inner(tags[0].inner, tags[1].inner)
            return Total(op.growth(), op.cause(_SUMS))
    return None


def continued(op: Operation, tags: Sequence[Tag]) -> Tag:
    """Returns the tag of an operation that has a total among its operands."""
    totals = {i: tag for i, tag in enumerate(tags) if isinstance(tag, Total)}
    first, total = next(iter(totals.items()))
    others = {i: tag for i, tag in enumerate(tags) if i not in totals}
    mixed = next((tag.mixed for tag in totals.values() if tag.mixed), None)
    if op.name == "psum":
        mixed = mixed or Mixed(op.cause("combines the replicas' rows"))
    total = dataclasses.replace(total, mixed=mixed)

    is_whole_number = not jnp.issubdtype(op.eqn.outvars[0].aval.dtype, jnp.inexact)
    rounds = is_whole_number and op.name in ("div", "convert_element_type")
    if rounds or any(op.result_grows(i) for i in range(len(op.eqn.outvars))):
        return blame(total, op.eqn)
    match op.name, first, list(others.values()):
        case "mul", _, [Sized(ratio)]:
            return dataclasses.replace(total, ratio=total.ratio * ratio)
        case "div", 0, [Sized(ratio)]:
            return dataclasses.replace(total, ratio=total.ratio / ratio)
    if not all(isinstance(tag, Same) for tag in others.values()):
        return blame(total, op.eqn)

    if (operands := _ADDING.get(op.name)) is not None:
        terms = operands if isinstance(operands, list) else range(len(tags))[operands]
        linear = all(i in terms for i in totals)
        linear &= all(math.isclose(t.ratio, total.ratio, rel_tol=1e-6) for t in totals.values())
        # A constant would be counted once for each replica, unless they are averaged.
        linear &= total.is_mean or all(others[i] == Same(True) for i in terms if i in others)
    elif op.name == "dot_product_attention_bwd_wrapper":
        linear = list(totals) == [len(tags) - 1]
    else:
        linear = len(totals) == 1 and (op.name in _ANY or (op.name in _FIRST and first == 0))
    return total if linear else blame(total, op.eqn)
