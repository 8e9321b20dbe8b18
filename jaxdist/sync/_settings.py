"""Checks of settings, so that a bad one raises before any step."""

import math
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


def number(name: str, value: Any, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not (0 <= float(value) <= most and math.isfinite(value)):
        limits = f"from 0 to {most}" if math.isfinite(most) else "finite and at least 0"
        raise ValueError(f"{name} must be {limits}, but is {value}.")


def schedule(period: Any, fragments: Any, delay: Any) -> None:
    count("period", period, 1)
    if count("fragments", fragments, 1) > period:
        raise ValueError(
            f"fragments is {fragments}, but a step sends at most one, and the period is {period}. "
            "Use fewer fragments, or a longer period."
        )
    if count("delay", delay, 0) >= period:
        raise ValueError(
            f"delay is {delay}, but a sync must arrive before the next one leaves, and the period "
            f"is {period}. Use a shorter delay, or a longer period."
        )


def wire_dtype(value: Any, scaled: bool = False) -> np.dtype | None:
    """Returns the type that `value` names, or None for None.

    Only with `scaled` it may be an integer, and only without it float32.
    """
    if value is None:
        return None
    names = ("bfloat16", "float16", *(("int8", "int4") if scaled else ("float32",)))
    for dtype in map(jnp.dtype, names):
        if value in (dtype, dtype.name):
            return dtype
    hint = " Only LocalSGD and DiLoCo send integers." * (not scaled and "int" in str(value))
    raise ValueError(
        f"wire_dtype must be {', '.join(map(repr, names))} or None, but is {value!r}.{hint}"
    )
