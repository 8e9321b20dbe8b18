"""Divides a training state among the processes, so that each checks and saves its own part.

The buffers are cut into named arrays on the host, so a model of many weights compiles no more than
one of few.
"""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import cluster, placement
from jaxdist.states._buffers import Box, Buffer, Key, Placement, box_shape, whole_box
from jaxdist.states._state import Sizes, TrainState, live_buffers

Corner = tuple[int, ...]  # The index of a shard's first element.
NON_FINITE_ADVICE = "Lower the learning rate, clip the gradients, or look for NaN in the data."


class Parts(NamedTuple):
    """One named array, and the shards of it that fall to this process."""

    shape: tuple[int, ...]
    dtype: np.dtype
    shard_shape: tuple[int, ...]  # Shards may reach beyond `shape`, into padding.
    shards: dict[Corner, np.ndarray]


@functools.lru_cache(maxsize=1024)
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[Corner, list[int]]:
    """Returns the processes that hold each distinct shard."""
    found = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        found[_corner(index)].add(device.process_index)
    return {corner: sorted(found[corner]) for corner in sorted(found)}


def _corner(index: tuple[slice, ...]) -> Corner:
    return tuple(s.start or 0 for s in index)


class _Assigner:
    """Gives each shard to the least loaded process that holds it. All do so alike."""

    def __init__(self, only_first: bool = False) -> None:
        self._load: collections.Counter[int] = collections.Counter()
        self._only_first = only_first

    def is_mine(self, candidates: list[int], size: int) -> bool:
        chosen = 0 if self._only_first else min(candidates, key=self._load.__getitem__)
        self._load[chosen] += size
        return chosen == jax.process_index()

    def shards(self, array: jax.Array) -> dict[Corner, jax.Array]:
        holders = _holders(array.sharding, array.shape)
        local = {_corner(shard.index): shard.data for shard in array.addressable_shards}
        size = array.nbytes // len(holders)
        return {at: local[at] for at, found in holders.items() if self.is_mine(found, size)}


def to_parts(state: TrainState, *, only_first: bool = False) -> dict[str, Parts]:
    """Returns every named array, with this process's shards in host memory. All must call it.

    Each element falls to exactly one process. Donating the state does not change the result.

    Args:
        state: The state.
        only_first: Whether everything falls to process 0. An array that it does not hold whole
            then has no shards here: `gathered_parts` yields them.
    """
    layout, assigner = state._layout, _Assigner(only_first)
    assigned = []
    for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
        holders = _holders(stored.sharding, stored.shape)
        shard_shape, shards = stored.shape, dict[Corner, Any]()
        if only_first and _is_elsewhere(stored):
            pass
        elif _cuts_rows(buffer, len(holders)):
            whole = placement.fetch(stored, layout.mesh)
            if assigner.is_mine(sorted(set().union(*holders.values())), whole.nbytes):
                shards = {(0,): whole}
        else:
            shard_shape, shards = stored.sharding.shard_shape(stored.shape), assigner.shards(stored)
            for shard in shards.values():
                shard.copy_to_host_async()
        assigned.append((buffer, shard_shape, shards))
    return {name: parts for arguments in assigned for name, parts in _split(*arguments)}


def gathered_parts(state: TrainState) -> Iterator[dict[str, Parts]]:
    """Yields what `only_first` left out, one buffer at a time. Every process runs through it."""
    for buffer, stored in zip(state._layout.buffers, live_buffers(state), strict=True):
        if _is_elsewhere(stored):
            shards = {(0,) * stored.ndim: placement.fetch(stored, state._layout.mesh)}
            yield dict(_split(buffer, stored.shape, shards))


def _is_elsewhere(array: jax.Array) -> bool:
    """Whether process 0 lacks a shard of the array."""
    return any(found[0] for found in _holders(array.sharding, array.shape).values())


def _cuts_rows(buffer: Buffer, shards: int) -> bool:
    """Whether a flat buffer's shards end anywhere but between the rows of a single array."""
    if buffer.placement is not Placement.SLICED or not buffer.is_flat or shards == 1:
        return False
    first, *others = buffer.entries
    return bool(others or not first.shape or first.shape[0] % shards)


def _box_at(corner: Corner, shape: tuple[int, ...]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def _split(
    buffer: Buffer, shard_shape: tuple[int, ...], shards: dict[Corner, Any]
) -> Iterator[tuple[str, Parts]]:
    # On a CPU this is no copy, and JAX does not reuse memory that NumPy still sees.
    with jax.transfer_guard("allow"):
        host = {corner: np.asarray(shard) for corner, shard in shards.items()}
    shapes, own = {buffer.entries[0]: shard_shape}, {buffer.entries[0]: host}
    if buffer.is_flat:  # Each of its shards has one box of an entry.
        shapes = {p.entry: box_shape(p.box) for p in buffer.pieces(whole_box(shard_shape))}
        own = {entry: {} for entry in shapes}
        for corner, shard in host.items():
            for piece in buffer.pieces(_box_at(corner, shard_shape)):
                own[piece.entry][_corner(piece.box)] = piece.of(shard)
    for entry, shape in shapes.items():
        yield entry.key.label, Parts(buffer.lead + entry.shape, entry.dtype, shape, own[entry])


def frozen_names(state: TrainState) -> frozenset[str]:
    """Returns the model's arrays that the optimizer does not update. A loss may change them."""
    names = state._layout.abstract.model.keys() - set(state._layout.trained)
    return frozenset(Key("model", name).label for name in names)


def padded_sizes(state: TrainState) -> Sizes:
    """Returns the sizes that the state's batches are padded to. JSON can hold them."""
    return state._sizes


@jax.jit
def _total(shard: jax.Array) -> jax.Array:
    """Is not finite if an element is not. Unlike `isfinite(shard).all()`, it needs no memory."""
    return shard.sum(dtype=jnp.float32 if shard.dtype.itemsize < 4 else None)


def newly_non_finite(state: TrainState) -> list[Key]:
    """Returns the arrays that were finite at `init` and no longer are. Every process calls it.

    The devices do the search. A shard is copied to the host only if its sum is not finite.
    """
    layout, exempt = state._layout, state._layout.non_finite
    assigner, totals = _Assigner(), []
    with cluster.busy("checking the weights"), jax.set_mesh(None), jax.disable_jit(False):
        for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
            checked = any(entry.key.label not in exempt for entry in buffer.entries)
            if checked and jnp.issubdtype(stored.dtype, jnp.inexact):
                totals += [(buffer, at, x, _total(x)) for at, x in assigner.shards(stored).items()]
    own = set()
    for buffer, corner, shard, total in totals:
        if not np.isfinite(jax.device_get(total)):
            host, pieces = np.array(shard), buffer.pieces(_box_at(corner, shard.shape))
            own |= {p.entry.key for p in pieces if not np.isfinite(p.of(host)).all()}
    everyone = cluster.gather("non-finite arrays", sorted(k for k in own if k.label not in exempt))
    return sorted({Key(*key) for keys in everyone for key in keys})


def require_finite(state: TrainState, consequence: str = "") -> None:
    """Raises FloatingPointError if `newly_non_finite` finds anything. Every process calls it."""
    if names := newly_non_finite(state):
        weights = [key.name for key in names if key.field == "model"]
        found = f"The weight {weights[0]!r}" if weights else f"The array {names[0].label!r}"
        others = f", nor are {len(names) - 1} more arrays" if names[1:] else ""
        sentences = [f"{found} is not finite after step {state.step}{others}.", consequence]
        raise FloatingPointError(" ".join(filter(None, [*sentences, NON_FINITE_ADVICE])))
