"""Reads the weights alone from a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names, placement, states
from jaxdist.checkpoints import _partial
from jaxdist.checkpoints._labels import MODEL, under
from jaxdist.checkpoints._loading import warn
from jaxdist.checkpoints._reading import StoredArrays
from jaxdist.checkpoints._spares import Lender


def by_name(source: StoredArrays) -> dict[str, np.ndarray]:
    """Returns the model's arrays. Where replicas have their own, it is their mean."""
    return {name: _whole(source, MODEL + name) for name in under(MODEL, source.arrays)}


def shaped(like: Any, partial: bool, source: StoredArrays) -> Any:
    """Returns a model like this one. Of a sharded weight, a process reads only its own shards."""
    skeleton, leaves = _names.split(like)
    specs = {MODEL + name: _stored_form(leaf) for name, leaf in leaves.items()}
    if partial:
        kept = [label for label, spec in specs.items() if _partial.fits(source, label, spec)]
        _require_the_rest(kept, leaves, source)
    else:
        _require_fit(specs, source)
        kept = list(specs)
    found = {
        name: _placed(source, MODEL + name, leaves[name])
        for name in under(MODEL, dict.fromkeys(kept))
    }
    stored = (MODEL + name for name in under(MODEL, source.arrays))
    origins = _partial.Origins({label: label for label in kept}, {}, {})
    for note in _partial.changes(specs, list(stored), origins) if partial else ():
        warn(note)
    return skeleton.merge({**leaves, **found})


def _stored_form(leaf: Any) -> jax.ShapeDtypeStruct:
    raw = jax.eval_shape(jax.random.key_data, leaf) if placement.is_key(leaf) else leaf
    return jax.ShapeDtypeStruct(raw.shape, jax.dtypes.canonicalize_dtype(raw.dtype))


def _require_the_rest(
    kept: Collection[str], leaves: Mapping[str, Any], source: StoredArrays
) -> None:
    _partial.require_some_weight(kept, source)
    abstract = (name for name, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct))
    if lacking := [name for name in abstract if MODEL + name not in kept]:
        raise ValueError(
            f"It has no weights {_partial.listed(lacking)} of these shapes, and this model is "
            "abstract. Pass one with values."
        )


def lender(like: Any) -> Lender:
    """Offers the arrays of a model that is not abstract."""
    leaves = {MODEL + name: leaf for name, leaf in _names.split(like)[1].items()}

    def whole(name: str) -> np.ndarray | None:
        if isinstance(leaf := leaves[name], jax.ShapeDtypeStruct):
            return None
        mesh: Any = getattr(getattr(leaf, "sharding", None), "mesh", None)
        values = placement.fetch(placement.raw(leaf), mesh)
        return values.astype(jax.dtypes.canonicalize_dtype(values.dtype))

    return Lender(leaves.__contains__, whole)


def _require_fit(specs: Mapping[str, Any], source: StoredArrays) -> None:
    stored, leaves = under(MODEL, source.arrays), under(MODEL, specs)
    known = leaves.keys() | under(MODEL, dict.fromkeys(source.facts["frozen"]))
    problems = [f"{name!r} is not in this model" for name in stored if name not in known]
    for name, spec in leaves.items():
        if name not in stored:
            problems.append(f"{name!r} is missing")
            continue
        shape, dtype = stored[name].shape[MODEL + name in source.per_replica :], stored[name].dtype
        # Under `compute_dtype`, a weight of 16 bits is trained and stored as float32.
        is_widened = dtype == jnp.float32 and spec.dtype in (jnp.bfloat16, jnp.float16)
        if tuple(shape) != spec.shape or not (dtype == spec.dtype or is_widened):
            problems.append(f"{name!r} is {dtype}{list(shape)}, not {spec.dtype}{list(spec.shape)}")
    if problems:
        more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
        raise ValueError(
            f"The stored weights do not fit this model: {'; '.join(problems[:5])}{more}. Pass the "
            "model that was trained, or no model to get the weights by name. " + _partial.ADVICE
        )


def _whole(source: StoredArrays, name: str) -> np.ndarray:
    array = source.whole([name])[name]
    return np.asarray(states.mean_of_replicas(array)) if name in source.per_replica else array


def _placed(source: StoredArrays, name: str, like: Any) -> jax.Array:
    sharding = getattr(like, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        data = jnp.asarray(_whole(source, name))
    elif name in source.per_replica:
        data = placement.place(_whole(source, name), sharding)
    else:
        data = states.read_sharded(name, source.arrays[name], sharding, source.read)
    if placement.is_key(like):
        return jax.random.wrap_key_data(data, dtype=like.dtype)
    dtype = _stored_form(like).dtype
    return data if data.dtype == dtype else states.copied(data, dtype)
