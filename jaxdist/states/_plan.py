"""Decides, from shapes and options, how a model's training state is laid out."""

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
from jaxdist._memo import memoized
from jaxdist.options import Options, trained_names
from jaxdist.placement import WHOLE, Topology, is_key
from jaxdist.states._buffers import Buffer, Entry, Key, Placement, WeightGroup, keyed
from jaxdist.states._layout import FIRST_VALUES, LEAST_MOVED, Layout, strategy_values
from jaxdist.states._partitions import carried_partitions, fitted, padding, split_further
from jaxdist.states._update import Update
from jaxdist.sync import StrategyState, assign_group_by_size

# A packed weight is copied out at every step. Above this size that costs more than it saves.
_SMALL_BYTES = 2**17
_BUFFER_BYTES = 2**25


def seed_key(seed: int) -> jax.Array:
    """Returns a key of one fixed kind, so that checkpoints do not depend on JAX's settings."""
    # `jax.random.key` would compile two programs, and without x64 drop the upper 32 bits.
    words: Any = np.array(divmod(operator.index(seed) % 2**64, 2**32), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def plan_layout(
    options: Options,
    skeleton: _names.Skeleton,
    model: Mapping[str, Any],
    partitions: Mapping[str, PartitionSpec],
    pack: bool = True,
) -> Layout:
    """Lays out the state for a model.

    Args:
        options: The trainer's.
        skeleton: The model, but for its arrays.
        model: The shapes and types of those.
        partitions: How they are split, if they are.
        pack: If False, arrays share a buffer only if the optimizer is sharded.
    """
    topology, trained = options.topology, trained_names(options.trainable, skeleton, model)
    narrow = {n: model[n].dtype for n in trained if options.dtype and model[n].dtype.itemsize == 2}
    model = {**model, **{name: model[name].update(dtype=jnp.float32) for name in narrow}}
    params = {name: jax.ShapeDtypeStruct(model[name].shape, model[name].dtype) for name in trained}
    update = _update(options, skeleton, tuple(params.items()))
    strategy = jax.eval_shape(options.strategy.init, params)
    is_kept = {"loss_scale": options.dtype == jnp.float16, "loss_weight": options.strategy.local}
    specs = {
        Key("step"): jax.ShapeDtypeStruct((), jnp.int32),
        Key("seed"): jax.eval_shape(lambda: seed_key(0)),
        **{k: np.array(first, np.float32) for k, first in FIRST_VALUES.items() if is_kept[k.field]},
        **keyed("model", model),
        **keyed("optimizer", _names.named_leaves(update.state)),
        **strategy_values(strategy),
    }
    entries = {key: Entry.of(key, spec) for key, spec in specs.items()}
    own = set(strategy_values(StrategyState(per_replica=strategy.per_replica)))
    if options.strategy.local:
        own |= {key for key in specs if key.field not in ("step", "seed", "strategy")}
    is_global = options.shard_weights or options.mesh is not None
    split = _state_partitions(options, update, specs, partitions) if is_global else {}

    def buffer(keys: list[Key], sliced: bool = False) -> Buffer:
        members, partition = tuple(entries.pop(key) for key in keys), split.get(keys[0], WHOLE)
        if sliced and (axis := _slicing_axis(members, topology)) is not None:
            return Buffer(members, Placement.SLICED, axis=axis)
        if sliced:
            extra = -sum(entry.size for entry in members) % topology.replicas
            return Buffer(members, Placement.SLICED, padding=(extra,) if extra else ())
        extras = padding(members[0].shape, partition, topology)
        if keys[0] in own:
            return Buffer(members, Placement.PER_REPLICA, (topology.replicas,), partition, extras)
        placement = Placement.PARTITIONED if partition else Placement.SHARED
        return Buffer(members, placement, (), partition, extras)

    def group(weights: list[str]) -> WeightGroup:
        slots = update.slots
        state = {
            kind: [Key("optimizer", slots[w][kind]) for w in weights] for kind in slots[weights[0]]
        }
        return WeightGroup(
            buffer([Key("model", weight) for weight in weights]),
            tuple((kind, buffer(keys, slices)) for kind, keys in state.items()),
        )

    slices = options.shard_optimizer and topology.replicas > 1 and not is_global
    whole = {n: s for n, s in params.items() if not any(map(split.get, update.keys(n).values()))}
    groups = list(map(group, _alike(update, whole, narrow, slices))) if pack or slices else []
    buffers = [buffer([key]) for key in list(entries)]
    buffers += [b for g in groups for b in (g.params, *dict(g.slots).values())]
    stored = (entry.key for b in buffers for entry in b.entries if b.key.field == "model")
    ordered = tuple(key.name for key in stored if key.name in params)
    return Layout(
        skeleton, ordered, tuple(buffers), tuple(groups), topology, narrow, update, strategy
    )


def planned_again(options: Options, layout: Layout, pack: bool = True) -> Layout:
    """Returns the layout that these options give to the same model."""
    again = plan_layout(options, layout.skeleton, layout.given_model, layout.split_weights, pack)
    return dataclasses.replace(again, non_finite=layout.non_finite)


def weight_partitions(
    options: Options, skeleton: _names.Skeleton, arrays: Mapping[str, Any], specs: Mapping[str, Any]
) -> dict[str, PartitionSpec]:
    """Returns how each of the model's arrays is split, given those and their types."""
    if options.mesh is None and not options.shard_weights:
        return {}
    topology, rule = options.topology, options.shard_weights
    carried = {} if options.mesh is None else carried_partitions(skeleton, arrays)

    def partition(name: str, spec: Any) -> PartitionSpec:
        chosen = rule(name, spec) if callable(rule) else None
        found = fitted(
            name, spec.shape, carried.get(name, WHOLE) if chosen is None else chosen, topology
        )
        return split_further(topology, spec, found) if rule is True else found

    return {name: WHOLE if is_key(spec) else partition(name, spec) for name, spec in specs.items()}


def with_split_weights(layout: Layout, weights: Iterable[str]) -> Layout:
    """Returns the same buffers, with those weights split, and the optimizer's state for them."""
    keys = {Key("model", name) for name in weights}
    shapes = {layout.entries[key].shape for key in keys}
    state = {name: x for name, x in layout.abstract.optimizer.items() if x.shape in shapes}
    return _with_split(layout, {*keys, *keyed("optimizer", state)})


def with_split_state(layout: Layout) -> Layout:
    """Returns the same buffers, with the optimizer's large, element-wise state split."""
    specs, update = layout.abstract.model, layout.update
    # Each weight costs a message, which takes longer among more devices.
    large = (n for n in layout.trained if specs[n].size >= LEAST_MOVED * layout.mesh.size // 2)
    names = (name for n in large if update.kind(n)[1] for name in update.slots[n].values())
    return _with_split(layout, {Key("optimizer", name) for name in names})


@memoized
def _update(options: Options, skeleton: _names.Skeleton, params: tuple[Any, ...]) -> Update:
    axes = [(name, options.topology.replicas) for name in options.axis_names]
    return Update(options.optimizer, skeleton, dict(params), axes)


def _with_split(layout: Layout, keys: Container[Key]) -> Layout:
    """Splits those arrays that divide evenly. `placed` moves a state between the two layouts."""

    def split(buffer: Buffer) -> Buffer:
        if buffer.is_flat or buffer.key not in keys:
            return buffer
        partition = split_further(layout.topology, buffer.entries[0].abstract)
        if padding(buffer.shape, partition, layout.topology):
            return buffer
        return dataclasses.replace(buffer, placement=Placement.PARTITIONED, partition=partition)

    return dataclasses.replace(layout, buffers=tuple(map(split, layout.buffers)))


def _slicing_axis(members: tuple[Entry, ...], topology: Topology) -> int | None:
    """XLA scatters a gradient of the whole batch only along one of the weight's own axes."""
    if len(members) > 1 or not topology.platform.compiler_scatters:
        return None
    return next((i for i, n in enumerate(members[0].shape) if n % topology.replicas == 0), None)


def _state_partitions(
    options: Options, update: Update, specs: Mapping[Key, Any], weights: Mapping[str, PartitionSpec]
) -> dict[Key, PartitionSpec]:
    """Splits the optimizer's state as its weights are split, and further if that was asked for."""
    split = keyed("model", weights)
    for weight in update.slots:
        split |= dict.fromkeys(update.keys(weight).values(), weights.get(weight, WHOLE))
    is_further = options.shard_weights is True or options.shard_optimizer
    for key, spec in specs.items():
        if key.field == "strategy" or (key.field == "optimizer" and is_further):
            split[key] = split_further(options.topology, spec, split.get(key, WHOLE))
    return split


def _alike(
    update: Update, params: Mapping[str, Any], narrow: Mapping[str, Any], slices: bool
) -> Iterator[list[str]]:
    """Yields runs of weights that the optimizer treats alike."""
    alike: dict[Hashable, list[str]] = collections.defaultdict(list)
    for name, spec in params.items():
        types, formulas = update.kind(name)
        if spec.size and (formulas or slices):
            alike[types, formulas, str(narrow.get(name))].append(name)
    for names in alike.values():
        specs = [params[name] for name in names]
        large = [spec.size * spec.dtype.itemsize > _SMALL_BYTES for spec in specs]
        for members in assign_group_by_size(specs, large, _BUFFER_BYTES):
            if slices or len(members) > 1:
                yield [names[i] for i in members]
