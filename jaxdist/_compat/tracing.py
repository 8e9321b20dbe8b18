"""What strategies and the trainer need to know of traced values and jaxprs."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

# The primitives that run one jaxpr once. Their names change between the versions of JAX.
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_DERIVATIVES | {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_vmap_call"}


def varies(value: Any, axis_name: Hashable) -> bool:
    """Whether the type of a tracer or abstract value says that it differs along the axis."""
    typed = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return axis_name in getattr(typed.manual_axis_type, "varying", ())


def checks_variance(axis_name: Hashable) -> bool:
    """Whether the axis belongs to a `shard_map` with `check_vma=True`."""
    return varies(jax.lax.axis_index(axis_name), axis_name)


def live(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Returns the jaxpr without its dead code. It keeps all inputs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
