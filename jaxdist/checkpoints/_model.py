"""Reads the weights alone from a checkpoint."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names, placement, states
from jaxdist.checkpoints._labels import MODEL, under
from jaxdist.checkpoints._reading import Source


def by_name(source: Source) -> dict[str, np.ndarray]:
    """Returns the model's arrays. Where replicas have their own, it is their mean."""
    return {name: _whole(source, MODEL + name) for name in under(MODEL, source.arrays)}


def shaped(like: Any, source: Source) -> Any:
    """Returns a model like this one. Of a sharded weight, a process reads only its own shards."""
    skeleton, leaves = _names.split(like)
    _require_fit(leaves, source)
    return skeleton.merge({n: _placed(source, MODEL + n, leaf) for n, leaf in leaves.items()})


def _require_fit(leaves: Mapping[str, Any], source: Source) -> None:
    stored, stacked = under(MODEL, source.arrays), set(source.per_replica)
    problems = [f"{name!r} is not in this model" for name in stored if name not in leaves]
    for name, leaf in leaves.items():
        raw = jax.eval_shape(jax.random.key_data, leaf) if placement.is_key(leaf) else leaf
        wanted = f"{jax.dtypes.canonicalize_dtype(raw.dtype)}{list(raw.shape)}"
        if name not in stored:
            problems.append(f"{name!r} is missing")
            continue
        shape = stored[name].shape[MODEL + name in stacked :]
        if (found := f"{stored[name].dtype}{list(shape)}") != wanted:
            problems.append(f"{name!r} is {found}, not {wanted}")
    if problems:
        more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
        raise ValueError(
            f"The stored weights do not fit this model: {'; '.join(problems[:5])}{more}. Pass the "
            "model that was trained, or no model to get the weights by name."
        )


def _whole(source: Source, name: str) -> np.ndarray:
    array = source.whole([name])[name]
    return np.asarray(states.mean_of_replicas(array)) if name in source.per_replica else array


def _placed(source: Source, name: str, like: Any) -> jax.Array:
    sharding = getattr(like, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        data = jnp.asarray(_whole(source, name))
    elif name in source.per_replica:
        data = placement.place(_whole(source, name), sharding)
    else:
        data = states.read_sharded(name, source.arrays[name], sharding, source.read)
    return jax.random.wrap_key_data(data, dtype=like.dtype) if placement.is_key(like) else data
