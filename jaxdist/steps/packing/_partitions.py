"""Decides along which axes of the mesh each array of a sharded state is split."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdist import _names
from jaxdist.placement import WHOLE, is_key
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._setup import SHARD_AXIS, Setup

# Gathering an array takes a message, which costs more than a smaller one's memory is worth.
_LEAST_SPLIT = 2**13


def axes_of(partition: PartitionSpec, rank: int) -> list[tuple[str, ...]]:
    """Returns the mesh axes that split each axis of an array."""
    parts = [*partition, *[None] * (rank - len(partition))]
    return [(part,) if isinstance(part, str) else tuple(part or ()) for part in parts]


def spec_of(axes: list[tuple[str, ...]]) -> PartitionSpec:
    parts = (names[0] if len(names) == 1 else names or None for names in axes)
    return PartitionSpec(*parts) if any(axes) else WHOLE


def _ways(mesh: Mesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def padding(shape: tuple[int, ...], partition: PartitionSpec, mesh: Mesh) -> tuple[int, ...]:
    pairs = zip(shape, axes_of(partition, len(shape)), strict=True)
    sizes = tuple(-size % _ways(mesh, axes) for size, axes in pairs)
    return sizes if any(sizes) else ()


def split_further(setup: Setup, spec: Any, partition: PartitionSpec = WHOLE) -> PartitionSpec:
    """Splits a large array also over the devices that split the batch."""
    axes = axes_of(partition, len(spec.shape))
    within = (SHARD_AXIS,) if setup.has_wide_replicas else setup.batch_axes
    unused = tuple(axis for axis in within if not any(axis in used for used in axes))
    if spec.size < _LEAST_SPLIT or is_key(spec) or _ways(setup.mesh, unused) == 1:
        return partition

    def merit(i: int) -> tuple[Any, ...]:
        ways = _ways(setup.mesh, axes[i] + unused)
        # The first of several axes may stack the layers of a scan, which would gather them all.
        may_stack = i == 0 and len(axes) > 2
        return not may_stack, -(-spec.shape[i] % ways) / spec.shape[i], not axes[i], spec.shape[i]

    axes[max(range(len(axes)), key=merit)] += unused
    return spec_of(axes)


def carried_partitions(
    skeleton: _names.Skeleton, arrays: Mapping[str, Any]
) -> dict[str, PartitionSpec]:
    """Returns how the arrays are sharded already, or else how flax's annotations want them."""
    found = {}
    for name, (_, box) in skeleton.boxes(dict.fromkeys(arrays, WHOLE)).items():
        sharding = getattr(arrays[name], "sharding", None)
        if isinstance(sharding, NamedSharding) and any(sharding.spec):
            found[name] = sharding.spec
        elif hasattr(box, "get_metadata"):
            found[name] = sys.modules["flax.nnx"].spmd.get_var_pspec(box) or WHOLE
        elif hasattr(box, "rules"):
            found[name] = sys.modules["flax.linen"].logical_to_mesh_axes(box.names, box.rules)
        elif hasattr(box, "get_partition_spec"):
            found[name] = box.get_partition_spec()
    return found


def weight_partition(setup: Setup, name: str, spec: Any, carried: PartitionSpec) -> PartitionSpec:
    """Returns how one of the model's arrays is split."""
    if is_key(spec):
        return WHOLE
    chosen = setup.shard_weights(name, spec) if callable(setup.shard_weights) else None
    if setup.has_wide_replicas and isinstance(chosen, PartitionSpec):
        renamed = jax.tree.map(lambda a: SHARD_AXIS if a == REPLICA_AXIS else a, tuple(chosen))
        chosen = PartitionSpec(*renamed)
    partition = _fitted(name, spec.shape, carried if chosen is None else chosen, setup.mesh)
    return split_further(setup, spec, partition) if setup.shard_weights is True else partition


def _fitted(name: str, shape: tuple[int, ...], partition: Any, mesh: Mesh) -> PartitionSpec:
    if not isinstance(partition, jax.sharding.PartitionSpec):
        raise TypeError(
            f"shard_weights returns {partition!r} for {name!r}. Return a PartitionSpec, or None."
        )
    subject = f"The weight {name!r}, of shape {list(shape)}, cannot be split by {partition}:"
    if len(partition) > len(shape):
        raise ValueError(f"{subject} it has no axis {len(shape)}. Shorten the spec.")
    axes = axes_of(partition, len(shape))
    used = [axis for names in axes for axis in names]
    for axis in used:
        if axis not in mesh.axis_names or used.count(axis) > 1:
            raise ValueError(
                f"{subject} the axis {axis!r} must be used once, and be one of the mesh's "
                f"{mesh.axis_names}."
            )
    for i, (size, names) in enumerate(zip(shape, axes, strict=True)):
        if size % (ways := _ways(mesh, names)):
            raise ValueError(
                f"{subject} the {ways} devices of {' and '.join(map(repr, names))} do not divide "
                f"its axis {i}, of size {size}. Split another axis, or pass shard_weights=True, "
                "which pads."
            )
    return spec_of(axes)
