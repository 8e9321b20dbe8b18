"""The training state, and its arrays by name."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.training import _calls
from jaxdist.training._layout import MODEL, SPLIT, WHOLE, Layout, Placement


@jax.tree_util.register_pytree_node_class
class TrainState:
    """The weights, optimizer state, strategy state and step count of a run, on the replicas.

    `DataParallel.init` makes one. It is an immutable pytree whose leaves are packed buffers: read
    it through `DataParallel.model` and `DataParallel.optimizer_state`.
    """

    _layout: Layout
    _buffers: tuple[jax.Array, ...]
    _step: int | None

    def __init__(self, layout: Layout, buffers: Sequence[Any], step: int | None = None) -> None:
        vars(self).update(_layout=layout, _buffers=tuple(buffers), _step=step)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A TrainState is immutable. Take the new one that `step` returns.")

    @property
    def step(self) -> int:
        """How many steps were taken. Reading it does not wait for the devices."""
        if self._step is None:
            vars(self)["_step"] = int(np.array(self._buffers[0]))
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
            f"replicas={layout.mesh.size}{', donated' * is_donated})"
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
        shardings = tuple(map(state._layout.sharding, state._layout.specs))
        return jax.device_put(state._buffers, shardings, may_alias=False)
    if first.is_deleted():
        raise RuntimeError(
            "This state was donated to a step, which reuses its memory. Use the state that the "
            "step returned, or build the trainer with donate=False."
        )
    return state._buffers


def mean_of_replicas(stacked: np.ndarray) -> np.ndarray:
    """Averages over the first axis, exactly where replicas agree. Integers are the first's."""
    if len(stacked) == 1 or not jnp.issubdtype(stacked.dtype, jnp.inexact):
        return stacked[0]
    mean = stacked.mean(axis=0, dtype=complex if np.iscomplexobj(stacked) else float)
    return np.where((stacked == stacked[0]).all(axis=0), stacked[0], mean.astype(stacked.dtype))


def read(state: TrainState, prefix: str) -> dict[str, jax.Array]:
    """Copies the arrays under `prefix` to the default device.

    Per-replica arrays are averaged over this process. Only sharded ones need the other processes.
    """
    layout, arrays = state._layout, {}
    for buffer, stored in zip(layout.buffers, live_buffers(state), strict=True):
        if not buffer.entries[0].name.startswith(prefix):
            continue
        if buffer.placement is Placement.PER_REPLICA:
            shards = sorted(stored.addressable_shards, key=lambda shard: shard.index[0].start)
            host = mean_of_replicas(np.concatenate([shard.data for shard in shards]))
        elif buffer.placement is Placement.SHARDED:
            host = _calls.fetch(stored, layout.mesh)
        else:
            host = np.array(stored)
        arrays.update(buffer.split(host))
    return {name: layout.entries[name].typed(jnp.array(array)) for name, array in arrays.items()}


def per_replica_names(state: TrainState) -> list[str]:
    """Returns the names in `to_named` that have a leading replica axis."""
    return state._layout.names(Placement.PER_REPLICA)


def split_buffers(layout: Layout, buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
    pairs = zip(layout.buffers, buffers, strict=True)
    return {name: array for buffer, stored in pairs for name, array in buffer.split(stored).items()}


@functools.lru_cache(maxsize=8)
def _copier(layout: Layout) -> Any:
    specs = dict.fromkeys(layout.entries, WHOLE)
    specs.update(dict.fromkeys(layout.names(Placement.PER_REPLICA), SPLIT))
    for name in layout.names(Placement.SHARDED):
        shape = layout.entries[name].shape
        specs[name] = SPLIT if shape and shape[0] % layout.mesh.size == 0 else WHOLE

    def copy(buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return jax.tree.map(jnp.copy, split_buffers(layout, buffers))

    shardings = {name: layout.sharding(spec) for name, spec in specs.items()}
    return _calls.Call("copying the state", layout.mesh, copy, out_shardings=shardings)


def to_named(state: TrainState) -> dict[str, jax.Array]:
    """Returns a copy of every array by name, with keys as integers. Every process calls it."""
    return _copier(state._layout)(live_buffers(state))


def from_named(template: TrainState, arrays: Mapping[str, np.ndarray]) -> TrainState:
    """Undoes `to_named`, for a state like `template`. Every process passes the whole arrays.

    If the number of replicas differs, each replica starts from the mean of the stored ones.
    """
    layout, size = template._layout, template._layout.mesh.size
    own = set(per_replica_names(template))
    problems = [f"{name!r} is not in this state" for name in arrays if name not in layout.entries]
    fitted = {}
    for name, entry in layout.entries.items():
        if name not in arrays:
            problems.append(f"{name!r} is missing")
            continue
        array = np.asarray(arrays[name])
        lead = (array.shape[:1] or (size,)) if name in own else ()
        if (array.shape, array.dtype) != ((*lead, *entry.shape), entry.dtype):
            problems.append(
                f"{name!r} is {array.dtype}{list(array.shape)}, not "
                f"{entry.dtype}{list(entry.shape)}{' for each replica' if lead else ''}"
            )
        elif lead and lead != (size,):
            array = np.broadcast_to(mean_of_replicas(array), (size, *entry.shape))
        fitted[name] = array
    if problems:
        more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
        raise ValueError(
            f"The stored arrays do not fit this state: {'; '.join(problems[:5])}{more}. Use the "
            "model, optimizer and strategy that they were saved with."
        )
    buffers = [
        _calls.place(buffer.join(fitted, size, np), layout.sharding(buffer.spec))
        for buffer in layout.buffers
    ]
    return TrainState(layout, buffers, int(fitted["step"]))
