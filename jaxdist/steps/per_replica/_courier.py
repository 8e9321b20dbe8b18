"""Carries a strategy's delayed syncs between the replicas, while the steps go on.

A state holds all that a sync under way is made from. So a trip is only a head start: for a state
that comes without its trips, such as a restored one, they are made again, with the same result.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import cluster, placement
from jaxdist.placement import SPLIT, WHOLE, Call
from jaxdist.steps._setup import Setup
from jaxdist.steps._state import TrainState
from jaxdist.steps.packing import LOSS_WEIGHT, MODEL, Layout, Packer, strategy_leaves, under
from jaxdist.steps.per_replica._hooks import exchange_at, strategy_state
from jaxdist.steps.per_replica._local import known_after, tally_of
from jaxdist.steps.per_replica._mapping import each_replica
from jaxdist.sync import TALLY, Parcel, Receipt, delayed_stream

Buffers = Sequence[jax.Array]
Departure = tuple[int, int]  # A step and a fragment.

_trips = weakref.WeakKeyDictionary[TrainState, dict[Departure, cluster.Trip[Receipt]]]()


class Courier:
    """Runs the departures and arrivals that follow each step. Every process makes one."""

    def __init__(self, setup: Setup, layout: Layout) -> None:
        stream = delayed_stream(setup.strategy)
        assert stream is not None
        self._setup, self._stream, self._layout = setup, stream, layout
        self._links = cluster.links(layout.mesh.is_multi_process)
        self._replicas_of: dict[int, list[int]] = {}
        for replica, devices in enumerate(layout.mesh.devices.reshape(layout.replicas, -1)):
            self._replicas_of.setdefault(devices[0].process_index, []).append(replica)
        fragments = range(stream.fragments)
        self._parcels = [self._parcel(i) for i in fragments]
        self._departures = [self._call("the start of a sync", self._depart, i) for i in fragments]
        self._arrivals = [self._call("the end of a sync", self._arrive, i) for i in fragments]

    def serve(self, before: TrainState, after: TrainState) -> TrainState:
        """Returns the state that a step made, with all done that is due at its end."""
        step, buffers, known = after.step, after._buffers, _trips.get(before, {})
        trips = {}
        for left, i in self._stream.under_way(step):
            if (left, i) in known:
                trips[left, i] = known[left, i]
            elif self._parcels[i].sections:
                sent, buffers = self._departures[i](buffers, (), np.bool_(left == step))
                travel = functools.partial(self._travel, left, self._parcels[i], sent)
                trips[left, i] = self._links.launch(f"the sync after step {left}", travel)
        for left, i in [key for key in trips if key[0] + self._stream.delay == step]:
            sent, means, lost = trips.pop((left, i)).block_until_ready()
            lost = [placement.place(array, self._layout.sharding(SPLIT)) for array in lost]
            means = placement.place(means, self._layout.sharding(WHOLE))
            _, buffers = self._arrivals[i](buffers, (sent, lost), means)
        state = TrainState(self._layout, buffers, step, after._checksum)
        _trips[state] = trips
        return state

    def _parcel(self, i: int) -> Parcel:
        found = []

        def plan(values: dict[str, Any]) -> None:
            state = strategy_state(self._setup, self._layout, values)
            found.append(self._stream.load(i, state, self._layout.replicas)[0])

        jax.eval_shape(plan, self._layout.abstract())
        return found[0]

    def _call(self, what: str, fn: Any, i: int) -> Call:
        """Makes a program of `fn(i, values, own, shared)`, which returns an array and values."""
        layout = self._layout

        def body(buffers: Buffers, own: Any, shared: Any) -> Any:
            packer, own = Packer(layout), jax.tree.map(lambda x: x[0], own)
            result, values = fn(i, packer.unpack_all(buffers), own, shared)
            return result[None], packer.pack_all(values)

        return Call(
            what,
            layout.mesh,
            each_replica(body, layout, (layout.specs, SPLIT, WHOLE), (SPLIT, layout.specs)),
            out_shardings=(layout.sharding(SPLIT), layout.shardings),
            donate_argnums=(0,) if self._setup.donate else (),
        )

    def _depart(self, i: int, values: dict[str, Any], _: Any, is_new: jax.Array) -> Any:
        old = strategy_state(self._setup, self._layout, values)
        new = self._stream.depart(
            i, under(MODEL, values), {TALLY: tally_of(values[LOSS_WEIGHT])}, old
        )
        state = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_new, a, b), new, old)
        parcel, arrays = self._stream.load(i, state, self._layout.replicas)
        return parcel.pack(arrays), values | strategy_leaves(state)

    def _arrive(self, i: int, values: dict[str, Any], own: Any, means: jax.Array) -> Any:
        (sent, lost), known = own, values[LOSS_WEIGHT]
        params, riders, state = self._stream.arrive(
            i,
            {name: values[MODEL + name] for name in self._layout.trained},
            {TALLY: tally_of(known)},
            strategy_state(self._setup, self._layout, values),
            exchange_at(self._layout, values["step"]),
            Receipt(sent, means, lost),
        )
        new = {MODEL + name: array for name, array in params.items()} | strategy_leaves(state)
        return jnp.zeros(()), values | new | {LOSS_WEIGHT: known_after(riders[TALLY], known)}

    def _travel(self, step: int, parcel: Parcel, sent: jax.Array) -> Receipt:
        """Runs a parcel's two rounds on the host. Only this process's rows of `lost` are filled."""
        count, others = self._layout.replicas, dict(self._replicas_of)
        own = others.pop(jax.process_index())
        with jax.transfer_guard("allow"):
            held = {shard.index[0].start or 0: shard.data for shard in sent.addressable_shards}
            rows = np.concatenate([np.asarray(held[replica]) for replica in own])
        width = rows.shape[-1]

        received = np.empty((count, len(own), width), np.uint8)
        received[own] = rows[:, own]
        messages = {rank: rows[:, theirs] for rank, theirs in others.items()}
        shapes: dict[int, tuple[int, ...]]
        shapes = {rank: (len(theirs), len(own), width) for rank, theirs in others.items()}
        for rank, data in self._links.swap(step, messages, shapes).items():
            received[others[rank]] = data
        with np.errstate(all="ignore"):  # What is not finite stays so, and `fit` reports it.
            averaged = [parcel.average(received[:, place]) for place in range(len(own))]

        means = np.empty((count, width), np.uint8)
        means[own] = [row for row, _ in averaged]
        shapes = {rank: (len(theirs), width) for rank, theirs in others.items()}
        for rank, data in self._links.swap(step, dict.fromkeys(others, means[own]), shapes).items():
            means[others[rank]] = data

        lost = [np.zeros((count, *array.shape), array.dtype) for array in averaged[0][1]]
        for section, array in enumerate(lost):
            array[own] = [arrays[section] for _, arrays in averaged]
        return Receipt(sent, means, lost)
