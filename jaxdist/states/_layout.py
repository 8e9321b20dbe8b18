"""A training state as named arrays, and the layout that turns its buffers into those and back."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdist import _names, placement
from jaxdist.placement import Topology
from jaxdist.states._buffers import (
    Buffer,
    Entry,
    Key,
    Placement,
    Values,
    WeightGroup,
    in_field,
    keyed,
)
from jaxdist.states._update import Update
from jaxdist.sync import StrategyState

Arrays = dict[str, jax.Array]

FIRST_LOSS_SCALE = 2.0**15
# The first values of what only some trainers keep.
FIRST_VALUES = {Key("loss_scale"): (FIRST_LOSS_SCALE, 0), Key("loss_weight"): (0, 0, 0)}

LEAST_MOVED = 2**16  # An array of fewer numbers is never split just for speed.
_MANY = 16  # Weights in one buffer, from which on their kernels take long to compile.


class Tree(NamedTuple):
    """The state inside a step, as one replica sees it.

    Attributes:
        loss_scale: With float16: the scale, and a count of the steps that decide the next one.
        loss_weight: Under a local strategy: what a replica knows of the others' loss weights.
        unpacked: What each buffer was cut into, so that packing the same arrays costs nothing.
    """

    model: Arrays
    optimizer: Arrays
    strategy: StrategyState
    step: jax.Array
    seed: jax.Array
    loss_scale: Any
    loss_weight: Any
    unpacked: Mapping[Buffer, tuple[Values, jax.Array]]

    def values(self) -> Values:
        own = {Key(name): getattr(self, name) for name in _SINGLE_ARRAYS}
        return {
            **{key: array for key, array in own.items() if array is not None},
            **keyed("model", self.model),
            **keyed("optimizer", self.optimizer),
            **strategy_values(self.strategy),
        }

    def with_weights(self, arrays: Mapping[str, jax.Array]) -> "Tree":
        return self._replace(model={**self.model, **arrays})


_SINGLE_ARRAYS = ("step", "seed", "loss_scale", "loss_weight")


def strategy_values(state: StrategyState) -> Values:
    if not isinstance(state, StrategyState):
        raise TypeError(f"A strategy's state must be a jaxdist.StrategyState, but is {state!r}.")
    return keyed("strategy", _names.named_leaves(state))


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """Everything about a training state but its numbers.

    Attributes:
        trained: In the order of their buffers.
        buffers: The first holds the step count.
        narrow: The weights that were given in 16 bits and are stored in 32, with that type.
        update: The trainer's optimizer. Another one with a state like it can take over.
        strategy: The types of the strategy's state.
        non_finite: The labels of the arrays that were not finite at `init`.
    """

    skeleton: _names.Skeleton
    trained: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    groups: tuple[WeightGroup, ...]
    topology: Topology
    narrow: Mapping[str, np.dtype]
    update: Update = dataclasses.field(compare=False)
    strategy: StrategyState = dataclasses.field(compare=False)
    non_finite: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Layout({len(self.entries)} arrays in {len(self.buffers)} buffers)"

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self.entries.values()))

    @functools.cached_property
    def entries(self) -> dict[Key, Entry]:
        return {entry.key: entry for buffer in self.buffers for entry in buffer.entries}

    @functools.cached_property
    def abstract(self) -> Tree:
        """The shape and type of each array, as one replica sees it."""
        return self.tree({key: entry.abstract for key, entry in self.entries.items()})

    @property
    def given_model(self) -> dict[str, Any]:
        """The shapes and types of the model that `init` was given, in its order."""
        specs: dict[str, Any] = self.abstract.model
        specs = specs | {name: specs[name].update(dtype=t) for name, t in self.narrow.items()}
        return {name: specs[name] for name in self.skeleton.names if name in specs}

    @property
    def mesh(self) -> Mesh:
        return self.topology.mesh

    @property
    def replicas(self) -> int:
        return self.topology.replicas

    @property
    def specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(buffer.spec for buffer in self.buffers)

    @property
    def shardings(self) -> tuple[NamedSharding, ...]:
        return tuple(map(self.topology.sharding, self.specs))

    @property
    def abstract_buffers(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        pairs = zip(self.buffers, self.shardings, strict=True)
        return tuple(jax.ShapeDtypeStruct(b.shape, b.dtype, sharding=s) for b, s in pairs)

    @functools.cached_property
    def partitions(self) -> dict[Key, PartitionSpec]:
        """The specs of the arrays that are partitioned."""
        return {buffer.key: buffer.partition for buffer in self.buffers if buffer.partition}

    @property
    def split_weights(self) -> dict[str, PartitionSpec]:
        return in_field("model", self.partitions)

    @functools.cached_property
    def updated(self) -> tuple[Buffer, ...]:
        """The buffers that the optimizer writes."""
        weights = set(keyed("model", dict.fromkeys(self.trained)))
        return tuple(b for b in self.buffers if b.key.field == "optimizer" or b.key in weights)

    @functools.cached_property
    def slices(self) -> dict[Buffer, Buffer]:
        """For each buffer of weights that a replica updates a slice of, one that is cut so."""
        return {group.params: group.sliced for group in self.groups if group.sliced}

    def split_axis(self, weights: Buffer) -> int | None:
        """Returns the axis along which the replicas divide their update, or None if it is flat."""
        if weights in self.slices:
            return self.slices[weights].axis
        return next(i for i, axes in enumerate(weights.partition) if axes)

    def given_dtype(self, buffer: Buffer) -> np.dtype:
        """Returns the type in which the user gave, and gets back, a buffer's arrays."""
        is_narrow = buffer.key.field == "model" and buffer.key.name in self.narrow
        return self.narrow[buffer.key.name] if is_narrow else buffer.dtype

    def keys(self, placement: Placement) -> list[Key]:
        return [e.key for b in self.buffers if b.placement is placement for e in b.entries]

    def tree(self, values: Mapping[Key, Any], unpacked: Any = None) -> Tree:
        """Undoes `Tree.values`. A field that `values` lacks stays empty."""
        leaves = in_field("strategy", values)
        strategy = _names.refill(self.strategy, leaves) if leaves else self.strategy
        step, seed, scale, weight = (values.get(Key(name)) for name in _SINGLE_ARRAYS)
        model, optimizer = in_field("model", values), in_field("optimizer", values)
        return Tree(model, optimizer, strategy, step, seed, scale, weight, unpacked or {})  # type: ignore[arg-type]

    def unpack(self, buffers: Sequence[jax.Array]) -> Tree:
        """Takes one replica's buffers, inside `Topology.map`.

        Shared and partitioned buffers can also be unpacked outside of it, as global arrays.
        """
        own = [x.squeeze(0) if b.lead else x for b, x in zip(self.buffers, buffers, strict=True)]
        unpacked = {}
        for buffer, stored in zip(self.buffers, own, strict=True):
            unpacked[buffer] = buffer.unpack(stored, self._hidden_offsets(buffer, own[0])), stored
        return self._with_unpacked({}, unpacked)

    def unpack_model(self, buffers: Sequence[jax.Array]) -> Tree:
        """Takes global buffers, and leaves out the optimizer and strategy. Replicas must agree."""
        values: Values = {}
        for buffer, stored in zip(self.buffers, buffers, strict=True):
            if buffer.key.field not in ("optimizer", "strategy"):
                values |= buffer.unpack(self.one_copy(buffer, stored))
        return self.tree(values)

    def pack(self, tree: Tree) -> tuple[jax.Array, ...]:
        """Undoes `unpack`."""
        return tuple(x[None] if b.lead else x for b, x in self.packed(tree, self.buffers).items())

    def packed(self, tree: Tree, buffers: Sequence[Buffer]) -> dict[Buffer, jax.Array]:
        """Returns what one replica holds of some buffers. An unchanged one is the same object."""
        values, found = tree.values(), {}
        for buffer in buffers:
            known, stored = tree.unpacked[buffer]
            is_unchanged = all(values[key] is array for key, array in known.items())
            found[buffer] = stored if is_unchanged else buffer.pack(values)
        return found

    def with_packed(self, tree: Tree, new: Mapping[Buffer, jax.Array]) -> Tree:
        """Undoes `packed`."""
        cut = {buffer: (buffer.unpack(stored), stored) for buffer, stored in new.items()}
        return self._with_unpacked(tree.values(), cut)._replace(unpacked={**tree.unpacked, **cut})

    def one_copy(self, buffer: Buffer, stored: jax.Array) -> jax.Array:
        """Drops the replica axis of a buffer in which all replicas are equal. It sends nothing."""
        if not buffer.lead:
            return stored
        first = placement.on_replicas(lambda x: x[0], self.mesh, buffer.spec, buffer.partition)
        return first(stored)

    def placed(self, buffers: Sequence[jax.Array], donate: bool = False) -> tuple[jax.Array, ...]:
        """Returns the buffers as this layout has them. A step may have left large ones split."""
        moved = list(buffers)
        for i, sharding in self._movable.items():
            if moved[i].is_fully_replicated != sharding.is_fully_replicated:
                moved[i] = jax.device_put(moved[i], sharding, donate=donate)
        return tuple(moved)

    @functools.cached_property
    def _movable(self) -> dict[int, NamedSharding]:
        pairs = enumerate(zip(self.buffers, self.shardings, strict=True))
        return {i: sharding for i, (b, sharding) in pairs if b.entries[0].size >= LEAST_MOVED}

    def _with_unpacked(self, values: Values, unpacked: Mapping[Buffer, Any]) -> Tree:
        new = {key: array for cut, _ in unpacked.values() for key, array in cut.items()}
        return self.tree(values | new, unpacked)

    def _hidden_offsets(self, buffer: Buffer, step: jax.Array) -> list[jax.Array] | None:
        """Returns the offsets of many weights such that XLA cannot see them to be constants.

        XLA compiles equal kernels once. A constant offset would make each weight's kernels unique.
        """
        has_many = buffer.key.field == "model" and len(buffer.entries) >= _MANY
        if not (has_many and self.topology.platform.branches_cheaply):
            return None
        starts = np.array(buffer.offsets[:-1], np.uint32)
        return lax.cond(step != -1, lambda: list(starts), lambda: list(0 * starts))
