"""The three collectives that strategies are made of."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxdist._compat import tracing


@dataclasses.dataclass(frozen=True)
class Axis:
    """The replicas, as a mapped axis.

    Attributes:
        mesh: Given if the axis is a `vmap` over this mesh's first axis, and each replica has the
            devices along the second. Those then share the work, and each sends its own part.
    """

    name: Hashable
    mesh: Mesh | None = None

    @property
    def size(self) -> int:
        return lax.axis_size(self.name)

    def sum(self, flat: jax.Array) -> jax.Array:
        return self._run(lambda x: lax.psum(x, self.name), flat, flat.shape, is_shared=True)

    def all_to_all(self, rows: jax.Array) -> jax.Array:
        """Gives each replica its row of every replica's matrix."""
        return self._run(
            lambda x: lax.all_to_all(x, self.name, 0, 0), rows, rows.shape, is_shared=False
        )

    def gather(self, array: jax.Array) -> jax.Array:
        """Stacks all replicas' arrays; where variance is checked, the result is typed as shared."""

        def gather(array: jax.Array) -> jax.Array:
            to = "invarying" if tracing.checks_variance(self.name) else "varying"
            return lax.all_gather(array, self.name, to=to)

        return self._run(gather, array, (self.size, *array.shape), is_shared=True)

    def _run(
        self, fn: Callable[[Any], Any], array: jax.Array, shape: tuple[int, ...], is_shared: bool
    ) -> jax.Array:
        """Runs a collective that treats the places along the last axis alike."""
        if (mesh := self.mesh) is None:
            return fn(array)
        outer, inner = mesh.axis_names

        # Left to itself, XLA would choose what crosses the link, and in which type.
        @jax.custom_batching.custom_vmap
        def collective(array: jax.Array, replica: jax.Array) -> jax.Array:
            return jnp.zeros(shape, array.dtype)  # `replica` is mapped, so this only gives a shape.

        @collective.def_vmap
        def mapped(
            size: int, is_mapped: list[bool], stacked: jax.Array, _: Any
        ) -> tuple[Any, bool]:
            stacked = stacked if is_mapped[0] else jnp.broadcast_to(stacked, (size, *stacked.shape))
            extra = [(0, 0)] * array.ndim + [(0, -array.shape[-1] % mesh.shape[inner])]
            lead = () if is_shared else (outer,)
            result = jax.shard_map(
                lambda x: fn(x[0]) if is_shared else fn(x[0])[None],
                mesh=mesh,
                in_specs=PartitionSpec(outer, *[None] * (array.ndim - 1), inner),
                out_specs=PartitionSpec(*lead, *[None] * (len(shape) - 1), inner),
                check_vma=False,
            )(jnp.pad(stacked, extra))
            return result[..., : shape[-1]], not is_shared

        return collective(array, lax.axis_index(self.name))
