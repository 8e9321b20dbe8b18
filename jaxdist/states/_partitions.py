"""Decides along which axes of the mesh each array of a sharded state is split."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxdist import _names
from jaxdist.placement import WHOLE, Topology, is_key

# Gathering an array takes a message, which costs more than a smaller one's memory is worth.
_LEAST_SPLIT = 2**13
_LONG = 256  # A shorter axis may count layers.


def axes_of(partition: PartitionSpec, rank: int) -> list[tuple[str, ...]]:
    """Returns the mesh axes that split each axis of an array."""
    parts = [*partition, *[None] * (rank - len(partition))]
    return [(part,) if isinstance(part, str) else tuple(part or ()) for part in parts]


def spec_of(axes: list[tuple[str, ...]]) -> PartitionSpec:
    parts = (names[0] if len(names) == 1 else names or None for names in axes)
    return PartitionSpec(*parts) if any(axes) else WHOLE


def padding(
    shape: tuple[int, ...], partition: PartitionSpec, topology: Topology
) -> tuple[int, ...]:
    pairs = zip(shape, axes_of(partition, len(shape)), strict=True)
    sizes = tuple(-size % topology.ways(axes) for size, axes in pairs)
    return sizes if any(sizes) else ()


def split_further(topology: Topology, spec: Any, partition: PartitionSpec = WHOLE) -> PartitionSpec:
    """Splits a large array also over the devices that split the batch."""
    axes = axes_of(partition, len(spec.shape))
    unused = tuple(axis for axis in topology.shard_axes if not any(axis in used for used in axes))
    if spec.size < _LEAST_SPLIT or is_key(spec) or topology.ways(unused) == 1:
        return partition

    def merit(i: int) -> tuple[Any, ...]:
        ways = topology.ways(axes[i] + unused)
        # The first of several axes may stack the layers of a scan, which would gather them all.
        may_stack = i == 0 and len(axes) > 2
        size = spec.shape[i]
        length = min(size, _LONG) if topology.platform.splits_first_axis else size
        return not may_stack, -(-size % ways) / size, not axes[i], length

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


def fitted(name: str, shape: tuple[int, ...], partition: Any, topology: Topology) -> PartitionSpec:
    """Returns a user's spec for the mesh, or says why it cannot split this weight."""
    if not isinstance(partition, jax.sharding.PartitionSpec):
        raise TypeError(
            f"shard_weights returns {partition!r} for {name!r}. Return a PartitionSpec, or None."
        )
    mesh, partition = topology.mesh, topology.translated(partition)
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
        if size % (ways := topology.ways(names)):
            raise ValueError(
                f"{subject} the {ways} devices of {' and '.join(map(repr, names))} do not divide "
                f"its axis {i}, of size {size}. Split another axis, or pass shard_weights=True, "
                "which pads."
            )
    return spec_of(axes)
