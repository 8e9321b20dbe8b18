"""How an array lies on the replicas, and the types that it has there."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxdist.replicas import REPLICA_AXIS

WHOLE = PartitionSpec()
SPLIT = PartitionSpec(REPLICA_AXIS)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def raw(array: Any) -> Any:
    """Returns the array, or the integers of a random key."""
    return jax.random.key_data(array) if is_key(array) else array


def narrowed(label: str, leaf: Any) -> np.ndarray:
    """Returns a copy of a host array in the type that JAX computes with."""
    array = np.asarray(leaf)
    if not (array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(f"{label} holds {array.dtype}, not numbers. Encode it, or leave it out.")
    result = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    if array.dtype.kind in "iu" and result.dtype != array.dtype and (result != array).any():
        raise ValueError(
            f"{label} holds {array[result != array].flat[0]}, which does not fit {result.dtype}. "
            "Map it to a smaller range, or enable jax_enable_x64."
        )
    return result


def square(array: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(array).astype(jnp.float32))


def squares(arrays: Iterable[jax.Array]) -> jax.Array:
    """Returns the squared norm of each array."""
    return jnp.array([square(array).sum() for array in arrays], jnp.float32)
