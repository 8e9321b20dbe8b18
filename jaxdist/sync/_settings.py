"""Checks of settings, so that a bad one raises before any step."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np


def count(name: str, value: Any, minimum: int) -> int:
    """Returns `value` if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int of at least {minimum}, but is {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def byte_limits(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """Returns one bucket limit, or several, as a tuple."""
    limits = tuple(count(name, limit, 0) for limit in np.array(value, object, ndmin=1))
    if not limits:
        raise ValueError(f"{name} is empty. Give at least one size in bytes.")
    return limits


def wire_dtype(value: Any) -> np.dtype | None:
    """Returns the 16-bit type that `value` names, or None for None."""
    if value is None:
        return None
    for dtype in map(jnp.dtype, (jnp.bfloat16, jnp.float16)):
        if value in (dtype, dtype.name):
            return dtype
    raise ValueError(f"wire_dtype must be 'bfloat16', 'float16' or None, but is {value!r}.")
