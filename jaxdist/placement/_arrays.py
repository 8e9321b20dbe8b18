"""How an array lies on the replicas, and random keys as plain integers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxdist.replicas import REPLICA_AXIS

WHOLE = PartitionSpec()
SPLIT = PartitionSpec(REPLICA_AXIS)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def raw(array: Any) -> Any:
    """Returns the array, or the integers of a random key."""
    return jax.random.key_data(array) if is_key(array) else array
