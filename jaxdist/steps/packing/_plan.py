"""Decides how a model's training state is laid out."""

import collections
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist import _names
from jaxdist.steps._setup import Setup
from jaxdist.steps.packing._layout import (
    MODEL,
    OPTIMIZER,
    STRATEGY,
    Buffer,
    Entry,
    Group,
    Layout,
    Placement,
)
from jaxdist.steps.packing._update import Update
from jaxdist.sync import StrategyState, assign_group_by_size

# A packed weight is copied out at every step. Above this size that costs more than it saves.
_SMALL_BYTES = 2**17
_BUFFER_BYTES = 2**25


def seed_key(seed: int) -> jax.Array:
    """Returns a key of one fixed kind, so that checkpoints do not depend on JAX's settings."""
    return jax.random.key(seed, impl="threefry2x32")


def strategy_leaves(state: StrategyState) -> dict[str, Any]:
    if not isinstance(state, StrategyState):
        raise TypeError(f"A strategy's state must be a jaxdist.StrategyState, but is {state!r}.")
    return _names.named_leaves(state, STRATEGY)


def plan_layout(
    setup: Setup, skeleton: _names.Skeleton, model: Mapping[str, Any], pack: bool = True
) -> Layout:
    """Lays out the state for a model, given the shapes and types of its arrays.

    Without `pack`, arrays share a buffer only if the optimizer is sharded.
    """
    params = {
        name: spec
        for name, spec in model.items()
        if name in skeleton.params and (setup.trainable is None or setup.trainable(name))
    }
    update = Update(setup.optimizer, skeleton, params, setup.replicas.size)
    strategy_state = jax.eval_shape(setup.strategy.init, params)
    specs = {
        "step": jax.ShapeDtypeStruct((), jnp.int32),
        "seed": jax.eval_shape(seed_key, 0),
        **{MODEL + name: spec for name, spec in model.items()},
        **_names.named_leaves(update.state, OPTIMIZER),
        **strategy_leaves(strategy_state),
    }
    entries = {name: Entry.of(name, spec) for name, spec in specs.items()}
    own = (f"{STRATEGY}per_replica", *((MODEL, OPTIMIZER) if setup.strategy.local else ()))

    def buffer(names: list[str], sharded: bool = False) -> Buffer:
        placement = Placement.PER_REPLICA if names[0].startswith(own) else Placement.SHARED
        members = tuple(entries.pop(name) for name in names)
        return Buffer(members, Placement.SHARDED if sharded else placement)

    shard = setup.shard_optimizer and setup.replicas.size > 1
    groups = [
        Group(
            buffer([MODEL + weight for weight in weights]),
            tuple(
                (slot, buffer([update.slots[weight][slot] for weight in weights], shard))
                for slot in update.slots[weights[0]]
            ),
        )
        for weights in (_group(update, params, shard) if pack or shard else ())
    ]
    buffers = [buffer([name]) for name in list(entries)]
    buffers += [b for group in groups for b in (group.params, *dict(group.slots).values())]
    stored = (entry.name for b in buffers for entry in b.entries if entry.name.startswith(MODEL))
    trained = tuple(n for name in stored if (n := name.removeprefix(MODEL)) in params)
    return Layout(skeleton, trained, tuple(buffers), tuple(groups), setup.replicas.mesh)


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
