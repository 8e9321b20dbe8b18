"""Decides how a model's training state is laid out."""

import collections
import dataclasses
import operator
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxdist import _names
from jaxdist.placement import WHOLE
from jaxdist.steps._setup import Setup
from jaxdist.steps._trainable import trained_names
from jaxdist.steps.packing._layout import (
    LEAST_MOVED,
    LOSS_SCALE,
    LOSS_WEIGHT,
    MODEL,
    OPTIMIZER,
    OWN_FIRST,
    STRATEGY,
    Buffer,
    Entry,
    Group,
    Layout,
    Placement,
    under,
)
from jaxdist.steps.packing._partitions import padding, split_further
from jaxdist.steps.packing._update import Update
from jaxdist.sync import StrategyState, assign_group_by_size

# A packed weight is copied out at every step. Above this size that costs more than it saves.
_SMALL_BYTES = 2**17
_BUFFER_BYTES = 2**25


def seed_key(seed: int) -> jax.Array:
    """Returns a key of one fixed kind, so that checkpoints do not depend on JAX's settings."""
    # `jax.random.key` would compile two programs, and without x64 drop the upper 32 bits.
    words: Any = np.array(divmod(operator.index(seed) % 2**64, 2**32), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def strategy_leaves(state: StrategyState) -> dict[str, Any]:
    if not isinstance(state, StrategyState):
        raise TypeError(f"A strategy's state must be a jaxdist.StrategyState, but is {state!r}.")
    return _names.named_leaves(state, STRATEGY)


def plan_layout(
    setup: Setup,
    skeleton: _names.Skeleton,
    model: Mapping[str, Any],
    partitions: Mapping[str, PartitionSpec],
    pack: bool = True,
) -> Layout:
    """Lays out the state for a model.

    Args:
        setup: The trainer's settings.
        skeleton: The model, but for its arrays.
        model: The shapes and types of those.
        partitions: How they are split, if they are.
        pack: If False, arrays share a buffer only if the optimizer is sharded.
    """
    params = {name: model[name] for name in trained_names(setup.trainable, skeleton, model)}
    update = Update.of(setup, skeleton, params)
    specs = {
        "step": jax.ShapeDtypeStruct((), jnp.int32),
        "seed": seed_key(0),
        **own_leaves(setup),
        **{MODEL + name: spec for name, spec in model.items()},
        **_names.named_leaves(update.state, OPTIMIZER),
        **strategy_leaves(jax.eval_shape(setup.strategy.init, params)),
    }
    entries = {name: Entry.of(name, spec) for name, spec in specs.items()}
    own: tuple[str, ...] = (f"{STRATEGY}per_replica",)
    if setup.strategy.local:
        own += (MODEL, OPTIMIZER, LOSS_SCALE, LOSS_WEIGHT)
    is_global = setup.shard_weights or setup.given_mesh is not None
    split = _state_partitions(setup, update, specs, partitions) if is_global else {}

    def buffer(names: list[str], sharded: bool = False) -> Buffer:
        members = tuple(entries.pop(name) for name in names)
        placement = Placement.PER_REPLICA if names[0].startswith(own) else Placement.SHARED
        if partition := split.get(names[0]):
            placement = placement if names[0].startswith(own) else Placement.PARTITIONED
            extra = padding(members[0].shape, partition, setup.mesh)
            return Buffer(members, placement, partition, extra)
        return Buffer(members, Placement.SHARDED if sharded else placement)

    shard = setup.shard_optimizer and setup.replicas.size > 1 and not is_global
    whole = {
        name: spec
        for name, spec in params.items()
        if not any(split.get(n) for n in (MODEL + name, *update.slots[name].values()))
    }
    groups = [
        Group(
            buffer([MODEL + weight for weight in weights]),
            tuple(
                (slot, buffer([update.slots[weight][slot] for weight in weights], shard))
                for slot in update.slots[weights[0]]
            ),
        )
        for weights in (_group(update, whole, shard) if pack or shard else ())
    ]
    buffers = [buffer([name]) for name in list(entries)]
    buffers += [b for group in groups for b in (group.params, *dict(group.slots).values())]
    stored = (entry.name for b in buffers for entry in b.entries if entry.name.startswith(MODEL))
    trained = tuple(n for name in stored if (n := name.removeprefix(MODEL)) in params)
    return Layout(skeleton, trained, tuple(buffers), tuple(groups), setup.mesh)


def planned_again(setup: Setup, layout: Layout, pack: bool = True) -> Layout:
    """Returns the layout that these settings give to the same model."""
    specs = under(MODEL, layout.abstract())
    model = {name: specs[name] for name in layout.skeleton.names if name in specs}
    partitions = under(MODEL, layout.partitions)
    again = plan_layout(setup, layout.skeleton, model, partitions, pack)
    return dataclasses.replace(again, non_finite=layout.non_finite)


def update_for(setup: Setup, layout: Layout) -> Update:
    entries = under(MODEL, layout.entries)
    return Update.of(setup, layout.skeleton, {name: entries[name] for name in layout.trained})


def with_split_weights(setup: Setup, layout: Layout, weights: Iterable[str]) -> Layout:
    """Returns the same buffers, with those weights split, and the optimizer's state for them."""
    names = {MODEL + name for name in weights}
    shapes = {layout.entries[name].shape for name in names}
    state = (e.name for e in under(OPTIMIZER, layout.entries).values() if e.shape in shapes)
    return _with_split(setup, layout, {*names, *state})


def with_split_state(setup: Setup, layout: Layout) -> Layout:
    """Returns the same buffers, with the optimizer's large, element-wise state split."""
    specs, update = under(MODEL, layout.entries), update_for(setup, layout)
    # Each weight costs a message, which takes longer among more devices.
    large = (n for n in layout.trained if specs[n].size >= LEAST_MOVED * layout.mesh.size // 2)
    state = {name for n in large if update.kind(n)[1] for name in update.slots[n].values()}
    return _with_split(setup, layout, state)


def _with_split(setup: Setup, layout: Layout, names: Container[str]) -> Layout:
    """Splits those arrays that divide evenly. `placed` moves a state between the two layouts."""

    def split(buffer: Buffer) -> Buffer:
        entry = buffer.entries[0]
        if buffer.is_flat or entry.name not in names:
            return buffer
        partition = split_further(setup, jax.ShapeDtypeStruct(entry.shape, entry.dtype))
        if padding(entry.shape, partition, setup.mesh):
            return buffer
        return dataclasses.replace(buffer, placement=Placement.PARTITIONED, partition=partition)

    return dataclasses.replace(layout, buffers=tuple(map(split, layout.buffers)))


def own_leaves(setup: Setup) -> dict[str, np.ndarray]:
    """Returns the first values of what the trainer itself keeps from step to step."""
    is_kept = {LOSS_SCALE: setup.scales_loss, LOSS_WEIGHT: setup.strategy.local}
    return {name: np.array(first, np.float32) for name, first in OWN_FIRST.items() if is_kept[name]}


def _state_partitions(
    setup: Setup, update: Update, specs: Mapping[str, Any], weights: Mapping[str, PartitionSpec]
) -> dict[str, PartitionSpec]:
    """Splits the optimizer's state as its weights are split, and further if that was asked for."""
    split = {MODEL + name: partition for name, partition in weights.items()}
    for weight, slots in update.slots.items():
        split.update(dict.fromkeys(slots.values(), weights.get(weight, WHOLE)))
    if setup.shard_weights is True or setup.shard_optimizer:
        for name in (name for name in specs if name.startswith(OPTIMIZER)):
            split[name] = split_further(setup, specs[name], split.get(name, WHOLE))
    return split | {n: split_further(setup, specs[n]) for n in specs if n.startswith(STRATEGY)}


def _group(update: Update, params: Mapping[str, Any], shard: bool) -> Iterator[list[str]]:
    """Yields runs of weights that the optimizer treats alike."""
    alike: dict[Hashable, list[str]] = collections.defaultdict(list)
    for name, spec in params.items():
        types, formulas = update.kind(name)
        if spec.size and (formulas or shard):
            alike[types, formulas].append(name)
    for names in alike.values():
        specs = [params[name] for name in names]
        large = [spec.size * spec.dtype.itemsize > _SMALL_BYTES for spec in specs]
        for members in assign_group_by_size(specs, large, _BUFFER_BYTES):
            if shard or len(members) > 1:
                yield [names[i] for i in members]
