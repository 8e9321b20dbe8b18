"""Divides a training state among the processes, so that each checks and saves its own part.

The buffers are cut into named arrays on the host, so a model of many weights compiles no more than
one of few.
"""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import cluster, placement
from jaxdist.steps._state import TrainState, live_buffers, non_finite_at_init
from jaxdist.steps.packing import MODEL, Buffer, Placement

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


class _Dealer:
    """Gives each shard to the least loaded process that holds it. All processes deal alike."""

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
    layout, dealer = state._layout, _Dealer(only_first)
    dealt = []
    for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
        holders = _holders(stored.sharding, stored.shape)
        shard_shape, shards = stored.shape, dict[Corner, Any]()
        if only_first and _is_elsewhere(stored):
            pass
        elif _cuts_rows(buffer, len(holders)):
            whole = placement.fetch(stored, layout.mesh)
            if dealer.is_mine(sorted(set().union(*holders.values())), whole.nbytes):
                shards = {(0,): whole}
        else:
            shard_shape, shards = stored.sharding.shard_shape(stored.shape), dealer.shards(stored)
            for shard in shards.values():
                shard.copy_to_host_async()
        dealt.append((buffer, stored.shape, shard_shape, shards))
    return {name: parts for arguments in dealt for name, parts in _split(*arguments)}


def gathered_parts(state: TrainState) -> Iterator[dict[str, Parts]]:
    """Yields what `only_first` left out, one buffer at a time. Every process runs through it."""
    for buffer, stored in zip(state._layout.buffers, live_buffers(state), strict=True):
        if _is_elsewhere(stored):
            shards = {(0,) * stored.ndim: placement.fetch(stored, state._layout.mesh)}
            yield dict(_split(buffer, stored.shape, stored.shape, shards))


def _is_elsewhere(array: jax.Array) -> bool:
    """Whether process 0 lacks a shard of the array."""
    return any(found[0] for found in _holders(array.sharding, array.shape).values())


def _cuts_rows(buffer: Buffer, shards: int) -> bool:
    """Whether a flat buffer's shards end anywhere but between the rows of a single array."""
    if not (buffer.is_flat and buffer.placement is Placement.SHARDED) or shards == 1:
        return False
    first, *others = buffer.entries
    return bool(others or not first.shape or not first.size or first.shape[0] % shards)


def _split(
    buffer: Buffer, shape: tuple[int, ...], shard_shape: tuple[int, ...], shards: dict[Corner, Any]
) -> Iterator[tuple[str, Parts]]:
    # On a CPU this is no copy, and JAX does not reuse memory that NumPy still sees.
    with jax.transfer_guard("allow"):
        host = {corner: np.asarray(shard) for corner, shard in shards.items()}
    first = buffer.entries[0]
    lead = shape[:1] if buffer.placement is Placement.PER_REPLICA else ()
    if not buffer.is_flat:
        yield first.name, Parts(lead + first.shape, first.dtype, shard_shape, host)
    elif shard_shape[-1] < shape[-1]:
        width = math.prod(first.shape[1:])
        rows, zeros = (shard_shape[0] // width, *first.shape[1:]), (0,) * (len(first.shape) - 1)
        own = {(start // width, *zeros): flat.reshape(rows) for (start,), flat in host.items()}
        yield first.name, Parts(first.shape, first.dtype, rows, own)
    else:
        pieces = {corner[:-1]: buffer.split(shard) for corner, shard in host.items()}
        for name, true, dtype in ((e.name, e.shape, e.dtype) for e in buffer.entries):
            own = {at + (0,) * len(true): arrays[name] for at, arrays in pieces.items()}
            yield name, Parts(lead + true, dtype, shard_shape[:-1] + true, own)


def frozen_names(state: TrainState) -> frozenset[str]:
    """Returns the model's arrays that the optimizer does not update. A loss may change them."""
    layout = state._layout
    model = {name for name in layout.entries if name.startswith(MODEL)}
    return frozenset(model - {MODEL + name for name in layout.trained})


@jax.jit
def _total(shard: jax.Array) -> jax.Array:
    """Is not finite if an element is not. Unlike `isfinite(shard).all()`, it needs no memory."""
    return shard.sum(dtype=jnp.float32 if shard.dtype.itemsize < 4 else None)


def newly_non_finite(state: TrainState) -> list[str]:
    """Returns the arrays that were finite at `init` and no longer are. Every process calls it.

    The devices do the search. A shard is copied to the host only if its sum is not finite.
    """
    layout, exempt = state._layout, non_finite_at_init(state)
    dealer, totals = _Dealer(), []
    with cluster.busy("checking the weights"), jax.set_mesh(None), jax.disable_jit(False):
        for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
            checked = any(entry.name not in exempt for entry in buffer.entries)
            if checked and jnp.issubdtype(stored.dtype, jnp.inexact):
                totals += [(buffer, at, x, _total(x)) for at, x in dealer.shards(stored).items()]
    own = {
        name
        for buffer, corner, shard, total in totals
        if not np.isfinite(jax.device_get(total))
        for name in _non_finite_in(buffer, corner, np.array(shard))
    }
    return sorted(set().union(*cluster.gather("non-finite arrays", sorted(own - exempt))))


def _non_finite_in(buffer: Buffer, corner: Corner, shard: np.ndarray) -> Iterator[str]:
    """Yields the entries that have an infinity or NaN in one shard, outside the padding."""
    if not buffer.is_flat:
        ends = zip(buffer.entries[0].shape, corner, strict=True) if buffer.padding else ()
        if not np.isfinite(shard[tuple(slice(max(size - at, 0)) for size, at in ends)]).all():
            yield buffer.entries[0].name
        return
    start = -corner[-1]
    for entry in buffer.entries:
        if not np.isfinite(shard[..., max(start, 0) : max(start + entry.size, 0)]).all():
            yield entry.name
        start += entry.size


def require_finite(state: TrainState, consequence: str = "") -> None:
    """Raises FloatingPointError if `newly_non_finite` finds anything. Every process calls it."""
    if names := newly_non_finite(state):
        weights = [name.removeprefix(MODEL) for name in names if name.startswith(MODEL)]
        found = f"The weight {weights[0]!r}" if weights else f"The array {names[0]!r}"
        others = f", nor are {len(names) - 1} more arrays" if names[1:] else ""
        sentences = [f"{found} is not finite after step {state.step}{others}.", consequence]
        raise FloatingPointError(" ".join(filter(None, [*sentences, NON_FINITE_ADVICE])))
