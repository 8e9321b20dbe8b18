"""Carries a strategy's delayed syncs between the replicas, while the steps go on.

A state holds all that a sync under way is made from. So a transfer is only a head start: a state
that comes without its transfers, such as a restored one, makes them again, with the same result.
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
from jaxdist.states import Layout, TrainState, Tree
from jaxdist.steps.programs._apply import unless
from jaxdist.steps.programs._hooks import exchange_at
from jaxdist.steps.programs._local import known_after, weight_sums
from jaxdist.sync import WEIGHT_SUMS, Encoding, Received, Stream

Buffers = Sequence[jax.Array]
Departure = tuple[int, int]  # A step and a fragment.

_transfers = weakref.WeakKeyDictionary[TrainState, dict[Departure, cluster.Trip[Received]]]()


class DelayedSyncs:
    """Runs the departures and arrivals that follow each step. Every process makes one."""

    def __init__(self, layout: Layout, stream: Stream, donates: bool) -> None:
        self._layout, self._stream, self._donates = layout, stream, donates
        self._links = cluster.links(layout.mesh.is_multi_process)
        self._replicas_of: dict[int, list[int]] = {}
        for replica, devices in enumerate(layout.mesh.devices.reshape(layout.replicas, -1)):
            self._replicas_of.setdefault(devices[0].process_index, []).append(replica)
        fragments = range(stream.fragments)
        self._encodings = [self._encoding(i) for i in fragments]
        self._departures = [self._call("the start of a sync", self._depart, i) for i in fragments]
        self._arrivals = [self._call("the end of a sync", self._arrive, i) for i in fragments]

    def serve(self, before: TrainState, after: TrainState) -> TrainState:
        """Returns the state that a step made, with all done that is due at its end."""
        step, buffers, known = after.step, after._buffers, _transfers.get(before, {})
        transfers = {}
        for left, i in self._stream.under_way(step):
            if (left, i) in known:
                transfers[left, i] = known[left, i]
            elif self._encodings[i].sections:
                sent, buffers = self._departures[i](buffers, (), np.bool_(left == step))
                travel = functools.partial(self._travel, left, self._encodings[i], sent)
                transfers[left, i] = self._links.launch(f"the sync after step {left}", travel)
        for left, i in [key for key in transfers if key[0] + self._stream.delay == step]:
            sent, means, lost = transfers.pop((left, i)).block_until_ready()
            lost = [placement.place(array, self._layout.topology.sharding(SPLIT)) for array in lost]
            means = placement.place(means, self._layout.topology.sharding(WHOLE))
            _, buffers = self._arrivals[i](buffers, (sent, lost), means)
        state = after._holding(buffers)
        _transfers[state] = transfers
        return state

    def _encoding(self, i: int) -> Encoding:
        found, layout = [], self._layout
        jax.eval_shape(
            lambda state: found.append(self._stream.load(i, state, layout.replicas)[0]),
            layout.abstract.strategy,
        )
        return found[0]

    def _call(self, what: str, fn: Any, i: int) -> Call:
        """Makes a program of `fn(i, tree, own, shared)`, which returns an array and a tree."""
        layout = self._layout

        def body(buffers: Buffers, own: Any, shared: Any) -> Any:
            result, tree = fn(i, layout.unpack(buffers), jax.tree.map(lambda x: x[0], own), shared)
            return result[None], layout.pack(tree)

        return Call(
            what,
            layout.mesh,
            layout.topology.map(body, (layout.specs, SPLIT, WHOLE), (SPLIT, layout.specs)),
            out_shardings=(layout.topology.sharding(SPLIT), layout.shardings),
            donate_argnums=(0,) if self._donates else (),
        )

    def _depart(self, i: int, tree: Tree, _: Any, is_new: jax.Array) -> tuple[jax.Array, Tree]:
        riders = {WEIGHT_SUMS: weight_sums(tree.loss_weight)}
        new = self._stream.depart(i, tree.model, riders, tree.strategy)
        state = unless(~is_new, tree.strategy, new)
        encoding, arrays = self._stream.load(i, state, self._layout.replicas)
        return encoding.pack(arrays), tree._replace(strategy=state)

    def _arrive(self, i: int, tree: Tree, own: Any, means: jax.Array) -> tuple[jax.Array, Tree]:
        (sent, lost), known = own, tree.loss_weight
        params, riders, state = self._stream.arrive(
            i,
            {name: tree.model[name] for name in self._layout.trained},
            {WEIGHT_SUMS: weight_sums(known)},
            tree.strategy,
            exchange_at(self._layout, tree.step),
            Received(sent, means, lost),
        )
        known = known_after(riders[WEIGHT_SUMS], known)
        return jnp.zeros(()), tree.with_weights(params)._replace(strategy=state, loss_weight=known)

    def _travel(self, step: int, encoding: Encoding, sent: jax.Array) -> Received:
        """Runs a sync's two rounds on the host. Only this process's rows of `lost` are filled."""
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
            averaged = [encoding.average(received[:, place]) for place in range(len(own))]

        means = np.empty((count, width), np.uint8)
        means[own] = [row for row, _ in averaged]
        shapes = {rank: (len(theirs), width) for rank, theirs in others.items()}
        for rank, data in self._links.swap(step, dict.fromkeys(others, means[own]), shapes).items():
            means[others[rank]] = data

        lost = [np.zeros((count, *array.shape), array.dtype) for array in averaged[0][1]]
        for section, array in enumerate(lost):
            array[own] = [arrays[section] for _, arrays in averaged]
        return Received(sent, means, lost)
