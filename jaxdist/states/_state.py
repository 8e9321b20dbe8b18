"""The training state."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import data, placement
from jaxdist.states._buffers import Buffer, Placement, Values, in_field
from jaxdist.states._layout import Layout

# For each `Form.name`, the numbers of rows that smaller batches of that form are padded to.
Sizes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class _Static:
    """All states of one run have one tree structure, whatever batches they have seen."""

    layout: Layout
    sizes: Sizes = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_node_class
class TrainState:
    """The weights, optimizer state, strategy state and step count of a run, on the replicas.

    `DataParallel.init` makes one. It is an immutable pytree whose leaves are packed buffers: read
    it through `DataParallel.model` and `DataParallel.optimizer_state`.
    """

    _layout: Layout
    _buffers: tuple[jax.Array, ...]
    _step: int | None
    _sizes: Sizes
    _checksum: int  # Of the global batches that this process has trained it on, if it has peers.

    def __init__(
        self,
        layout: Layout,
        buffers: Sequence[Any],
        step: int | None,
        sizes: Sizes,
        checksum: int = 0,
    ) -> None:
        vars(self).update(_layout=layout, _buffers=tuple(buffers))
        vars(self).update(_step=step, _sizes=sizes, _checksum=checksum)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A TrainState is immutable. Take the new one that `step` returns.")

    @property
    def step(self) -> int:
        """How many steps were taken. Reading it does not wait for the devices."""
        if self._step is None:
            vars(self)["_step"] = placement.numbers(self._buffers[0])
        return vars(self)["_step"]

    def _holding(self, buffers: Sequence[jax.Array]) -> "TrainState":
        return TrainState(self._layout, buffers, self._step, self._sizes, self._checksum)

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], Any]:
        return self._buffers, _Static(self._layout, self._sizes)

    @classmethod
    def tree_unflatten(cls, static: Any, buffers: Sequence[Any]) -> "TrainState":
        return cls(static.layout, buffers, None, static.sizes)

    def __repr__(self) -> str:
        layout = self._layout
        weights = sum(layout.abstract.model[name].size for name in layout.trained)
        is_donated = getattr(self._buffers[0], "is_deleted", bool)()
        return (
            f"TrainState(step={'?' if self._step is None else self._step}, "
            f"trained={weights:,} numbers in {len(layout.trained)} weights, "
            f"replicas={layout.replicas}{', donated' * is_donated})"
        )


def live_buffers(state: TrainState) -> tuple[jax.Array, ...]:
    """Returns a state's buffers, or says why it has none."""
    if not isinstance(state, TrainState):
        raise TypeError(
            f"Expected a TrainState, not a {type(state).__name__}. `trainer.init(model)` makes "
            "one, and `trainer.step` returns the pair (state, metrics)."
        )
    first = state._buffers[0]
    if not isinstance(first, jax.Array):  # It went through jax.device_get.
        return jax.device_put(state._buffers, state._layout.shardings, may_alias=False)
    if first.is_deleted():
        raise RuntimeError(
            "This state was donated to a step, which reuses its memory. Use the state that the "
            "step returned, or build the trainer with donate=False."
        )
    return state._buffers


def history(state: TrainState) -> dict[str, str]:
    """Returns facts that are equal on all processes if they have taken the same steps."""
    return {"step": str(state.step), **data.checksum_fact(state._checksum)}


def placed_buffers(state: TrainState) -> tuple[jax.Array, ...]:
    """Returns the buffers with the shardings of the state's layout, as a program needs them."""
    buffers = live_buffers(state)
    return state._layout.placed(buffers)


def mean_of_replicas(stacked: np.ndarray) -> np.ndarray:
    """Averages over the first axis, exactly where replicas agree. Integers are the first's."""
    if len(stacked) == 1 or not jnp.issubdtype(stacked.dtype, jnp.inexact):
        return stacked[0]
    mean = stacked.mean(axis=0, dtype=complex if np.iscomplexobj(stacked) else float)
    return np.where((stacked == stacked[0]).all(axis=0), stacked[0], mean.astype(stacked.dtype))


def read(state: TrainState, field: str, gather: bool = False) -> dict[str, Any]:
    """Copies the arrays of a field of `Tree`, a buffer at a time, in the types that were given.

    Per-replica arrays are averaged over this process. Partitioned ones stay where they are, and
    the others go to the default device. With `gather`, which needs every process, all come whole
    to the host.
    """
    layout, values = state._layout, Values()
    for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
        if buffer.key.field != field:
            continue
        dtype = layout.given_dtype(buffer)
        if buffer.lead and buffer.partition:
            stored, buffer = _own_replica(layout, buffer, stored)
        if buffer.is_evenly_split and not gather:
            values[buffer.key] = copied(stored, dtype)
            continue
        if buffer.partition and not (gather or stored.is_fully_addressable):
            raise ValueError(
                f"{buffer.key.name!r} is stored padded, in several processes, so this one cannot "
                "put it together alone. Pass gather=True on every process."
            )
        if buffer.lead:
            rows = {shard.index[0].start or 0: shard.data for shard in stored.addressable_shards}
            host = mean_of_replicas(np.concatenate([rows[i] for i in sorted(rows)]))
        else:
            host = placement.fetch(stored, layout.mesh)
        pieces = {key: np.asarray(x, dtype) for key, x in buffer.split(host).items()}
        values.update(pieces if gather else jax.device_put(pieces))
    return in_field(field, {key: layout.entries[key].typed(x) for key, x in values.items()})


def _own_replica(layout: Layout, buffer: Buffer, stored: jax.Array) -> tuple[jax.Array, Buffer]:
    """Returns the sharded array of the replica that this process is."""
    shards = [s.data.reshape(s.data.shape[1:]) for s in stored.addressable_shards]
    sharding = NamedSharding(layout.mesh.local_mesh, buffer.partition)
    own = jax.make_array_from_single_device_arrays(stored.shape[1:], sharding, shards)
    return own, dataclasses.replace(buffer, placement=Placement.PARTITIONED, lead=())


def copied(array: jax.Array, dtype: Any = None) -> jax.Array:
    """Copies a global array, perhaps into another type, without any other process."""
    shards = [
        jax.device_put(s.data, s.device, may_alias=False)
        if dtype is None or dtype == array.dtype
        else s.data.astype(dtype)
        for s in array.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
