"""What strategies and the trainer need to know of traced values and jaxprs."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

# The primitives that run one jaxpr once. Their names change between the versions of JAX.
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_DERIVATIVES | {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_vmap_call"}

# Where shards are uneven and a mesh has further axes, XLA's scatter also adds their padding.
MISCOUNTS_UNEVEN_SHARDS = jax.__version_info__ < (0, 12, 1)


def varies(value: Any, axis_name: Hashable) -> bool:
    """Whether the type of a tracer or abstract value says that it differs along the axis."""
    typed = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return axis_name in getattr(typed.manual_axis_type, "varying", ())


def checks_variance(axis_name: Hashable) -> bool:
    """Whether the axis belongs to a `shard_map` with `check_vma=True`."""
    return varies(jax.lax.axis_index(axis_name), axis_name)


def kept_apart(array: jax.Array, natural: jax.Array) -> jax.Array:
    """Has a CPU store the array, and not compute it in each kernel that reads it.

    `natural` is any traced number that is not negative.
    """
    if jax.__version_info__ >= (0, 12, 1):
        return jax.lax.optimization_barrier(array)
    # The older compiler drops a barrier before it fuses kernels.
    return jax.lax.cond(natural >= 0, lambda x: x, lambda x: -x, array)


def live(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Returns the jaxpr without its dead code, and which of its inputs that one still takes."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
