"""Ends a step, in either program: applies the optimizer, and keeps what the loss changed."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxdist import _names
from jaxdist.losses import Sums, safe_divide
from jaxdist.placement import WHOLE, on_replicas
from jaxdist.steps._loss_trace import Arrays, Task
from jaxdist.steps.packing import LOSS_SCALE, MODEL, OPTIMIZER, Buffer, Packer, Update, update_for
from jaxdist.sync import learning_rate

_GROWTH_STEPS = 2000  # The loss scale doubles after so many steps without an overflow.
# An overflow at the least scale has another cause. Skipping those steps would hide it for ever.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-14, 2.0**24
_LARGE, _MOST_ALIKE = 2**18, 8


class Applied(NamedTuple):
    values: Arrays
    figures: dict[str, jax.Array]  # "gradient_norm", and what there is of the other `Details`.


@dataclasses.dataclass(frozen=True)
class Updater:
    """One step's view of the state: `values` are its arrays by name, as they were before it."""

    task: Task
    packer: Packer
    values: Arrays
    update: Update

    @classmethod
    def of(cls, task: Task, buffers: Sequence[jax.Array]) -> "Updater":
        packer = Packer(task.layout)
        return cls(task, packer, packer.unpack_all(buffers), update_for(task.setup, task.layout))

    def learning_rate(self, values: Mapping[str, jax.Array]) -> jax.Array | None:
        return learning_rate(_names.refill(self.update.state, values, OPTIMIZER))

    def apply(self, grads: Arrays, scale: Any, sums: Sums, changed: Arrays) -> Applied:
        """Steps on `grads * scale`."""
        old, layout = self.values, self.task.layout
        loss = safe_divide(sums["loss"]["total"], sums["loss"]["weight"])
        changed = {MODEL + name: array for name, array in changed.items()}
        with jax.named_scope("optimizer"):
            norm = self._norm(grads) * jnp.abs(scale)
            stored = [self.packer.pack(buffer, old) for buffer in layout.buffers]
            new = old | self.update.apply(grads, scale, loss, old, layout.groups, self.packer)
            new |= _unless_spoilt(changed, old, jnp.isfinite(norm))
        figures = {"gradient_norm": norm}
        if LOSS_SCALE in old:
            new, figures["overflowed"] = self._unless_overflowed(new, stored, jnp.isfinite(norm))
        if (rate := self.learning_rate(new)) is not None:
            figures["learning_rate"] = rate
        return Applied(new | {"step": old["step"] + 1}, figures)

    def _norm(self, grads: Arrays) -> jax.Array:
        layout, arrays = self.task.layout, {MODEL + name: grad for name, grad in grads.items()}
        for group in layout.groups:  # The optimizer packs them too.
            members = {entry.name: arrays.pop(entry.name) for entry in group.params.entries}
            arrays[group.params.entries[0].name] = self.packer.pack(group.params, members)
        if layout.has_wide_replicas:
            return jnp.sqrt(_squares(arrays.values()).sum())
        split = [b for b in layout.buffers if b.partition and b.entries[0].name in arrays]
        parts = [self.packer.pack(buffer, arrays) for buffer in split]
        whole = [array for name, array in arrays.items() if name not in layout.partitions]
        return jnp.sqrt(_sum_of_squares(whole) + _squares_of_parts(layout.mesh, split, parts))

    def _unless_overflowed(
        self, new: Arrays, stored: Sequence[jax.Array], is_finite: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        """Undoes a float16 step whose gradient is not finite, and adjusts the loss scale."""
        scale, calm = self.values[LOSS_SCALE]
        overflowed = ~is_finite & (scale > _LEAST_SCALE)
        streams = {MODEL + name for name in self.task.layout.skeleton.streams}
        for buffer, before in zip(self.task.layout.buffers, stored, strict=True):
            after = self.packer.pack(buffer, new)
            if after is not before and buffer.entries[0].name not in streams:
                new = new | self.packer.unpack(buffer, jnp.where(overflowed, before, after))
        grows = calm + 1 >= _GROWTH_STEPS
        scale = jnp.where(overflowed, scale / 2, jnp.where(grows, scale * 2, scale))
        calm = jnp.where(overflowed | grows, 0, calm + 1)
        return new | {
            LOSS_SCALE: jnp.stack([jnp.minimum(scale, _GREATEST_SCALE), calm])
        }, overflowed


def _square(array: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(array).astype(jnp.float32))


def _squares(arrays: Iterable[jax.Array]) -> jax.Array:
    return jnp.array([_square(array).sum() for array in arrays], jnp.float32)


def _sum_of_squares(arrays: Iterable[jax.Array]) -> jax.Array:
    """Small arrays of one shape share a kernel, to compile sooner. Large ones would take memory."""
    alike = collections.defaultdict(list)
    for i, array in enumerate(arrays):
        alike[array.shape if array.size < _LARGE else i].append(_square(array))
    groups = (g[i : i + _MOST_ALIKE] for g in alike.values() for i in range(0, len(g), _MOST_ALIKE))
    return jnp.array([sum(group[1:], group[0]).sum() for group in groups], jnp.float32).sum()


def _squares_of_parts(mesh: Mesh, buffers: Sequence[Buffer], parts: Sequence[jax.Array]) -> Any:
    """Sums over sharded arrays in one message. XLA would send one for each."""

    def total(*own: jax.Array) -> jax.Array:
        copies = [mesh.size * mine.size / part.size for mine, part in zip(own, parts, strict=True)]
        return lax.psum((_squares(own) / np.array(copies, np.float32)).sum(), mesh.axis_names)

    specs = tuple(buffer.spec for buffer in buffers)
    return on_replicas(total, mesh, specs, WHOLE)(*parts) if parts else 0


def _all_finite(arrays: Iterable[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()


def _unless_spoilt(changed: Arrays, old: Arrays, gradient_is_finite: jax.Array) -> Arrays:
    """Keeps the old statistics where a bad batch, which the optimizer may skip, has spoilt them."""
    floats = [name for name, array in changed.items() if jnp.issubdtype(array.dtype, jnp.inexact)]
    if not floats:
        return changed
    is_sound = gradient_is_finite | _all_finite(changed[name] for name in floats)
    return changed | {name: lax.select(is_sound, changed[name], old[name]) for name in floats}
