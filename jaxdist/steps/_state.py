"""The training state."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import placement
from jaxdist.steps.packing import MODEL, OPTIMIZER, STRATEGY, Buffer, Layout, Packer, Placement


@jax.tree_util.register_pytree_node_class
class TrainState:
    """The weights, optimizer state, strategy state and step count of a run, on the replicas.

    `DataParallel.init` makes one. It is an immutable pytree whose leaves are packed buffers: read
    it through `DataParallel.model` and `DataParallel.optimizer_state`.
    """

    _layout: Layout
    _buffers: tuple[jax.Array, ...]
    _step: int | None
    _checksum: int  # Of the global batches that this process has trained it on, if it has peers.

    def __init__(
        self, layout: Layout, buffers: Sequence[Any], step: int | None = None, checksum: int = 0
    ) -> None:
        vars(self).update(_layout=layout, _buffers=tuple(buffers), _step=step, _checksum=checksum)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A TrainState is immutable. Take the new one that `step` returns.")

    @property
    def step(self) -> int:
        """How many steps were taken. Reading it does not wait for the devices."""
        if self._step is None:
            vars(self)["_step"] = placement.numbers(self._buffers[0])
        return vars(self)["_step"]

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], Layout]:
        return self._buffers, self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, buffers: Sequence[Any]) -> "TrainState":
        return cls(layout, buffers)

    def __repr__(self) -> str:
        layout = self._layout
        weights = sum(layout.entries[MODEL + name].size for name in layout.trained)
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
    return {"step": str(state.step), **placement.checksum_fact(state._checksum)}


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


def non_finite_at_init(state: TrainState) -> frozenset[str]:
    """Returns the arrays that held an infinity or NaN from the start, such as a running minimum."""
    return state._layout.non_finite


def one_copy(layout: Layout, buffer: Buffer, stored: jax.Array) -> jax.Array:
    """Drops the replica axis of a buffer in which all replicas are equal. It sends nothing."""
    if buffer.placement is not Placement.PER_REPLICA:
        return stored
    return placement.on_replicas(lambda x: x[0], layout.mesh, buffer.spec, buffer.partition)(stored)


def global_values(layout: Layout, buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
    """Returns the model and the trainer's own arrays inside `jit`. The replicas must agree."""
    packer, values = Packer(layout), {}
    for buffer, stored in zip(layout.buffers, buffers, strict=True):
        if not buffer.entries[0].name.startswith((OPTIMIZER, STRATEGY)):
            values.update(packer.unpack(buffer, one_copy(layout, buffer, stored)))
    return values


def read(state: TrainState, prefix: str, gather: bool = False) -> dict[str, Any]:
    """Copies the arrays under `prefix`, a buffer at a time.

    Per-replica arrays are averaged over this process. Partitioned ones stay where they are, and
    the others go to the default device. With `gather`, which needs every process, all come whole
    to the host.
    """
    layout, arrays = state._layout, dict[str, Any]()
    for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
        name = buffer.entries[0].name
        if not name.startswith(prefix):
            continue
        if buffer.partition and layout.has_wide_replicas:
            stored, buffer = _own_replica(layout, buffer, stored)
        if buffer.is_evenly_split and not gather:
            arrays[name] = copied(stored)
            continue
        if buffer.padding and not (gather or stored.is_fully_addressable):
            raise ValueError(
                f"{name.removeprefix(prefix)!r} is stored padded, in several processes, so this "
                "one cannot put it together alone. Pass gather=True on every process."
            )
        if buffer.placement is Placement.PER_REPLICA:
            shards = sorted(stored.addressable_shards, key=lambda s: s.index[0].start or 0)
            host = mean_of_replicas(np.concatenate([shard.data for shard in shards]))
        else:
            host = placement.fetch(stored, layout.mesh)
        pieces = {name: np.asarray(x) for name, x in buffer.split(host).items()}
        arrays.update(pieces if gather else jax.device_put(pieces))
    return {name: layout.entries[name].typed(array) for name, array in arrays.items()}


def _own_replica(layout: Layout, buffer: Buffer, stored: jax.Array) -> tuple[jax.Array, Buffer]:
    """Returns the sharded array of the replica that this process is."""
    shards = [s.data.reshape(s.data.shape[1:]) for s in stored.addressable_shards]
    sharding = NamedSharding(layout.mesh.local_mesh, buffer.partition)
    own = jax.make_array_from_single_device_arrays(stored.shape[1:], sharding, shards)
    return own, dataclasses.replace(buffer, placement=Placement.PARTITIONED)


def copied(array: jax.Array) -> jax.Array:
    """Copies a global array without any other process."""
    shards = [jax.device_put(s.data, s.device, may_alias=False) for s in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
