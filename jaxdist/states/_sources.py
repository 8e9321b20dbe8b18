"""Puts a model's arrays into buffers, from wherever the user has them."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdist import _names, jaxprs, placement
from jaxdist.placement import narrowed, raw
from jaxdist.states._buffers import Buffer, Key, Values
from jaxdist.states._layout import Layout
from jaxdist.states._state import copied
from jaxdist.sync import assign_group_by_size


@dataclasses.dataclass(frozen=True)
class GivenModel:
    """A model as it was given.

    Attributes:
        arrays: Those that `make` computes are shapes only.
        make: Computes arrays by name. It is traced.
        recipe: A digest of that computation, which all processes must agree in.
    """

    skeleton: _names.Skeleton
    arrays: dict[str, Any]
    make: Callable[[], dict[str, jax.Array]] = dict
    recipe: str = ""

    @property
    def specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        def spec(array: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(array.shape, dtype)

        return {name: spec(array) for name, array in self.arrays.items()}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Untraced:
    skeleton: _names.Skeleton
    arrays: dict[str, Any]


def given_model(model: Any, user_mesh: Mesh | None, needs_values: bool = True) -> GivenModel:
    """Takes a model, or a function of no arguments that makes one."""
    if not (callable(model) and jax.tree_util.all_leaves([model])) or _names.modules(model):
        return GivenModel(*_split(model, needs_values))

    def make() -> tuple[dict[str, Any], _Untraced]:
        skeleton, arrays = _split(model(), needs_values)
        traced = {name: a for name, a in arrays.items() if isinstance(a, jax.core.Tracer)}
        # What the function loads, and does not compute, must not become part of the program.
        return traced, _Untraced(skeleton, arrays | dict.fromkeys(traced))

    with placement.tracing_on(user_mesh, "tracing the model's construction"):
        jaxpr, (shapes, rest) = jax.make_jaxpr(make, return_shape=True)()
    digest = hashlib.sha256()
    if jax.process_count() > 1:
        digest.update(without_addresses(str(jaxpr)).encode())
        for constant in jaxpr.consts:
            digest.update(np.asarray(raw(constant)).tobytes())

    def run() -> dict[str, jax.Array]:
        return dict(zip(sorted(shapes), jaxprs.evaluate(jaxpr, []), strict=True))

    return GivenModel(rest.skeleton, rest.arrays | shapes, run, digest.hexdigest()[:16])


def without_addresses(text: str) -> str:
    return re.sub(" at 0x[0-9a-f]+", "", text)


def _split(model: Any, needs_values: bool) -> tuple[_names.Skeleton, dict[str, Any]]:
    if all(hasattr(model, name) for name in ("params", "tx", "opt_state")):
        raise TypeError(
            "The model is a flax TrainState, whose optimizer state would be trained as weights. "
            "Pass {'params': state.params} here, and state.tx as the trainer's optimizer."
        )
    skeleton, arrays = _names.split(_names.with_floats_as_arrays(model))
    if skeleton.constants and not arrays:
        raise TypeError(
            f"The model, a {type(model).__name__}, holds no arrays. Pass an NNX module, the "
            "variables that a linen module's `init` returns, or a pytree of arrays."
        )
    for name, array in arrays.items():
        if isinstance(array, jax.ShapeDtypeStruct):
            if needs_values:
                raise TypeError(
                    f"The weight {name!r} has a shape but no values. Initialize it first."
                )
        elif not isinstance(array, jax.Array):
            narrowed(f"The weight {name!r}", np.empty(0, array.dtype))
    return skeleton, arrays


def given_buffers(layout: Layout, values: Mapping[Key, Any]) -> dict[Buffer, jax.Array]:
    """Returns new buffers of rank 0's arrays, for the buffers that these fill.

    They move a bucket at a time, so the host never needs a copy of the whole model.
    """
    buffers = [b for b in layout.buffers if all(entry.key in values for entry in b.entries)]
    placed = {b: _moved(layout, b, raw(values[b.key])) for b in buffers}
    by_host = [buffer for buffer in buffers if placed[buffer] is None]
    specs = [jax.ShapeDtypeStruct((b.offsets[-1] * b.dtype.itemsize,), np.uint8) for b in by_host]
    for members in assign_group_by_size(specs, [False] * len(specs)):
        bucket = [by_host[i] for i in members]
        host = on_host(layout, {e.key: values[e.key] for b in bucket for e in b.entries})
        for buffer in bucket:
            sharding = layout.topology.sharding(buffer.spec)
            placed[buffer] = placement.place(buffer.join_global(host, np), sharding)
    return {buffer: array for buffer, array in placed.items() if array is not None}


def on_host(layout: Layout, values: Mapping[Key, Any]) -> Values:
    """Returns rank 0's arrays as NumPy's, with random keys as integers."""

    def fetched(key: Key, array: Any) -> np.ndarray:
        if isinstance(array, jax.Array):
            return placement.fetch(raw(array), layout.mesh)
        if array.dtype == layout.entries[key].dtype:
            return np.asarray(array)
        return narrowed(f"The weight {key.name!r}", array)

    host: Mapping[str, Any] = {key.label: fetched(key, array) for key, array in values.items()}
    if host and layout.mesh.is_multi_process:
        host = placement.broadcast(host)
    return {key: host[key.label] for key in values}


def _moved(layout: Layout, buffer: Buffer, array: Any) -> jax.Array | None:
    """Copies an array from device to device, unless it must be packed, padded or broadcast."""
    if buffer.is_flat or buffer.padding or buffer.lead or not isinstance(array, jax.Array):
        return None
    sharding = layout.topology.sharding(buffer.spec)
    is_global = array.sharding.device_set == sharding.device_set and not array.is_fully_replicated
    if array.weak_type or (layout.mesh.is_multi_process and not is_global):
        return None
    # The `may_alias=False` of `device_put` is not always kept.
    return copied(jax.device_put(array, sharding), buffer.dtype)
