"""What a replica is: one device, or all the devices of a process."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdist._compat import tracing
from jaxdist.placement._arrays import WHOLE, squares
from jaxdist.placement._calls import on_replicas
from jaxdist.platforms import Platform, platform_of
from jaxdist.replicas import REPLICA_AXIS

_SHARD_AXIS = "replica_shard"  # The devices of a replica that is a whole process.


@dataclasses.dataclass(frozen=True)
class Topology:
    """Devices on a mesh, each of which is a replica.

    Attributes:
        batch_axes: The axes of the mesh that split the rows of a whole batch.
    """

    mesh: Mesh
    batch_axes: tuple[str, ...]

    @property
    def replicas(self) -> int:
        return self.mesh.size

    @property
    def width(self) -> int:
        """The devices of a replica. They are adjacent in `row_mesh`."""
        return self.mesh.size // self.replicas

    @property
    def shard_axes(self) -> tuple[str, ...]:
        """The axes over which weights are sharded."""
        return self.batch_axes

    @property
    def vmapped_mesh(self) -> Mesh | None:
        """The mesh, if `map` is a `vmap` over its first axis."""
        return None

    @functools.cached_property
    def row_mesh(self) -> Mesh:
        """The same devices on one axis, over which batches are placed."""
        return Mesh(self.mesh.devices.reshape(-1), (REPLICA_AXIS,))

    @functools.cached_property
    def platform(self) -> Platform:
        return platform_of(self.mesh)

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def ways(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def translated(self, spec: PartitionSpec) -> PartitionSpec:
        """Returns a user's spec in the names of this mesh."""
        return spec

    def map(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Runs a function on each replica, as a `shard_map` over `REPLICA_AXIS` does."""
        return on_replicas(fn, self.mesh, in_specs, out_specs)

    def split_rows(self, array: jax.Array, axes: tuple[str, ...], axis: int = 0) -> jax.Array:
        """Asks XLA to split an array's rows, which lie along `axis`, over those of the mesh."""
        if tracing.MISCOUNTS_UNEVEN_SHARDS and self.ways(axes) < self.mesh.size:
            while array.shape[axis] % self.ways(axes):
                axes = axes[:-1]
        spec = PartitionSpec(*[None] * axis, axes)
        return lax.with_sharding_constraint(array, self.sharding(spec))

    def split_own_rows(self, array: jax.Array) -> jax.Array:
        """Inside `map`, splits a replica's rows over its devices."""
        return array

    def sum_of_squares(self, arrays: Sequence[jax.Array], specs: Sequence[PartitionSpec]) -> Any:
        """Sums over sharded arrays in one message. XLA would send one for each."""

        def total(*own: jax.Array) -> jax.Array:
            copies = [self.mesh.size * a.size / b.size for a, b in zip(own, arrays, strict=True)]
            shares = squares(own) / np.array(copies, np.float32)
            return lax.psum(shares.sum(), self.mesh.axis_names)

        return on_replicas(total, self.mesh, tuple(specs), WHOLE)(*arrays)


def _axis(spec: PartitionSpec) -> int | None:
    """Returns the axis that `vmap` maps for an array with that spec."""
    return 0 if tuple(spec)[:1] == (REPLICA_AXIS,) else None


class _Vmapped(Topology):
    """Maps by `vmap`, and leaves the rest to XLA."""

    def map(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        def where_split(change: Callable[[Any], Any], specs: Any, tree: Any) -> Any:
            return jax.tree.map(
                lambda spec, part: part if _axis(spec) is None else jax.tree.map(change, part),
                specs,
                tree,
            )

        def split(x: jax.Array) -> jax.Array:
            return x.reshape(self.replicas, len(x) // self.replicas, *x.shape[1:])

        # A `shard_map` that leaves some axes to XLA aborts the process on common models.
        mapped = jax.vmap(
            fn,
            jax.tree.map(_axis, in_specs),
            jax.tree.map(_axis, out_specs),
            axis_name=REPLICA_AXIS,
            axis_size=self.replicas,
            spmd_axis_name=None if self.vmapped_mesh is None else REPLICA_AXIS,
        )
        return lambda *args: where_split(
            lambda x: lax.collapse(x, 0, 2), out_specs, mapped(*where_split(split, in_specs, args))
        )

    def sum_of_squares(self, arrays: Sequence[jax.Array], specs: Sequence[PartitionSpec]) -> Any:
        return squares(arrays).sum()


class Simulated(_Vmapped):
    """All replicas on one device, where a step can be followed one operation at a time."""

    @functools.cached_property
    def platform(self) -> Platform:
        return Platform()

    def map(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        # Only a collective shows `vmap` that replicas agree, and a lone replica sends nothing.
        def shared(spec: PartitionSpec, part: Any) -> Any:
            if _axis(spec) is None:
                return jax.tree.map(lambda x: lax.all_gather(x, REPLICA_AXIS)[0], part)
            return part

        return super().map(lambda *a: jax.tree.map(shared, out_specs, fn(*a)), in_specs, out_specs)

    def split_rows(self, array: jax.Array, axes: tuple[str, ...], axis: int = 0) -> jax.Array:
        return array


class ProcessReplicas(_Vmapped):
    """Each process is one replica, and XLA divides its work among its devices."""

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "ProcessReplicas":
        ranks = sorted({device.process_index for device in devices})
        rows = [[device for device in devices if device.process_index == rank] for rank in ranks]
        if len({len(row) for row in rows}) > 1:
            raise ValueError(
                "With shard_weights and a local strategy each process is one replica, but the "
                f"processes have {[len(row) for row in rows]} devices. Give each equally many."
            )
        axes = (REPLICA_AXIS, _SHARD_AXIS)
        return cls(Mesh(np.array(rows), axes), axes)

    @property
    def replicas(self) -> int:
        return self.mesh.shape[REPLICA_AXIS]

    @property
    def shard_axes(self) -> tuple[str, ...]:
        return (_SHARD_AXIS,)

    @property
    def vmapped_mesh(self) -> Mesh:
        return self.mesh

    def translated(self, spec: PartitionSpec) -> PartitionSpec:
        axes = jax.tree.map(lambda axis: _SHARD_AXIS if axis == REPLICA_AXIS else axis, tuple(spec))
        return PartitionSpec(*axes)

    def split_own_rows(self, array: jax.Array) -> jax.Array:
        return self.split_rows(array, self.shard_axes)
