"""Streaming DiLoCo (Douillard et al., arXiv 2501.18512): the sync of `DiLoCo` and `LocalSGD`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdist.sync import _encoding, _fragments, _wire
from jaxdist.sync._encoding import Encoding, Received
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState

# The one rider whose shape is known at `init`. So the state has room for it, and it can travel.
WEIGHT_SUMS = "weights of the loss since the last sync"
_WEIGHT_SUMS_SIZE = 3
SENT = "sent"
_SUMS_SENT = "tally"  # Checkpoints store the sums under way by this name.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
    """Fragments of the weights depart in turn, and `delay` steps later their outer step arrives.

    The shared state has the "anchor" and the state of the "outer" optimizer. With a delay, each
    replica also has the weights as they were "sent"; with scales, the "error" of their rounding.
    What is under way follows from that state alone, so it can always be sent again.

    Attributes:
        outer: Gives the outer optimizer for the sync of a number, from 1.
    """

    period: int
    fragments: int
    delay: int
    wire_dtype: np.dtype | None
    outer: Callable[[Any], optax.GradientTransformation]
    warmup_steps: int = 0

    def init(self, params: Arrays) -> StrategyState:
        anchor = {name: _wire.widen(param).copy() for name, param in params.items()}
        fragments = _fragments.cut(params, self.fragments)
        outers = [self.outer(1).init(fragment.take(anchor)) for fragment in fragments]
        own: dict[str, Any] = {}
        if self.delay:
            own[SENT] = {name: param.copy() for name, param in params.items()}
            own[_SUMS_SENT] = jnp.zeros(_WEIGHT_SUMS_SIZE, jnp.float32)
        if _encoding.has_scales(self.wire_dtype):
            own["error"] = {name: jnp.zeros_like(array) for name, array in anchor.items()}
        outer = outers if self.fragments > 1 else outers[0]
        return StrategyState({"anchor": anchor, "outer": outer}, own or None)

    def departs(self, i: int, step: Any) -> Any:
        """Whether fragment `i` leaves after this step. The last one leaves as a period ends."""
        since = self._since_first(i, step)
        return (since >= 0) & (since % self.period == 0)

    def under_way(self, step: int) -> list[tuple[int, int]]:
        """Returns (step of departure, fragment) for those that arrive in this step or later."""
        ages = ((self._since_first(i, step) % self.period, i) for i in range(self.fragments))
        return sorted(
            (step - a, i) for a, i in ages if a <= self.delay and self.departs(i, step - a)
        )

    def sends_weight_sums(self, i: int) -> bool:
        return i == self.fragments - 1

    def sync(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        """Does all that is due after a step, but what the trainer carries outside of it."""

        def when(due: jax.Array, fn: Callable[..., HookResult], rate: float) -> HookResult:
            now = params, riders, state
            return exchange.when(due, lambda: fn(*now, exchange), lambda: now, rate)

        step, rate, last = exchange.step, 1 / self.period, self.fragments - 1
        if self.warmup_steps:
            params, riders, state = when(step <= self.warmup_steps, self._sync_all, 0)
        if self.delay and riders.keys() - {WEIGHT_SUMS}:
            due = self.departs(last, step - self.delay)
            params, riders, state = when(due, _sync_statistics, rate)
        for i in () if exchange._syncs_outside else range(self.fragments):
            if self.delay:
                leave = functools.partial(self._leave, i)
                params, riders, state = when(self.departs(i, step), leave, rate)
            carry = functools.partial(self._carry, i)
            params, riders, state = when(self.departs(i, step - self.delay), carry, rate)
        return params, riders, state

    def depart(self, i: int, params: Arrays, riders: Arrays, state: StrategyState) -> StrategyState:
        """Notes the weights of a fragment that leaves."""
        own, fragment = dict(state.per_replica), self._fragment(i, state)
        own[SENT] = fragment.put(own[SENT], fragment.take(params))
        if self.sends_weight_sums(i) and WEIGHT_SUMS in riders:
            own[_SUMS_SENT] = riders[WEIGHT_SUMS].astype(jnp.float32)
        return StrategyState(state.shared, own)

    def load(self, i: int, state: StrategyState, replicas: int) -> tuple[Encoding, list[jax.Array]]:
        """Returns the arrays of a fragment that has departed, and how they are packed."""
        own = state.per_replica
        sums = {WEIGHT_SUMS: own[_SUMS_SENT]} if self.sends_weight_sums(i) else {}
        return self._encoding_of(self._moves(i, own[SENT], state), sums, replicas)

    def arrive(
        self,
        i: int,
        params: Arrays,
        riders: Arrays,
        state: StrategyState,
        exchange: Exchange,
        got: Received,
    ) -> HookResult:
        """Takes the outer step for a fragment that was under way."""
        encoding, _ = self.load(i, state, exchange.size)
        moves = self._moves(i, state.per_replica[SENT], state)
        means, errors, sums = _opened(encoding, got, moves, exchange)
        if sums and WEIGHT_SUMS in riders:
            riders = riders | {WEIGHT_SUMS: sums[0].astype(riders[WEIGHT_SUMS].dtype)}
        params, state = self._outer_step(i, params, state, means, errors, exchange.step)
        return params, riders, state

    def _since_first(self, i: int, step: Any) -> Any:
        return step - self.warmup_steps - (i + 1) * self.period // self.fragments

    def _fragment(self, i: int, state: StrategyState) -> _fragments.Fragment:
        return _fragments.cut(state.shared["anchor"], self.fragments)[i]

    def _moves(self, i: int, weights: Arrays, state: StrategyState) -> Arrays:
        """Returns the gradient of the anchor, with what rounding kept back last time."""
        take = self._fragment(i, state).take
        anchor = take(state.shared["anchor"])
        moves = {name: anchor[name] - _wire.widen(x) for name, x in take(weights).items()}
        if _encoding.has_scales(self.wire_dtype):
            errors = take(state.per_replica["error"])
            moves = {name: move + errors[name] for name, move in moves.items()}
        return moves

    def _encoding_of(
        self, moves: Arrays, exact: Arrays, replicas: int
    ) -> tuple[Encoding, list[Any]]:
        rounded, others = ([x for x in named.values() if x.size] for named in (moves, exact))
        wires = [self.wire_dtype] * len(rounded) + [None] * len(others)
        return Encoding.of(rounded + others, wires, replicas), rounded + others

    def _leave(
        self, i: int, params: Arrays, riders: Arrays, state: StrategyState, _: Exchange
    ) -> HookResult:
        return params, riders, self.depart(i, params, riders, state)

    def _carry(
        self, i: int, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        """Sends a fragment within the step, and takes its outer step."""
        moves = self._moves(i, state.per_replica[SENT] if self.delay else params, state)
        has_peers = exchange.size > 1 and any(move.size for move in moves.values())
        if self.delay and has_peers:
            got = _send(*self.load(i, state, exchange.size), list(moves), exchange)
            return self.arrive(i, params, riders, state, exchange, got)
        along = riders if self.sends_weight_sums(i) and not self.delay else {}
        if has_peers and _encoding.has_scales(self.wire_dtype):
            encoding, arrays = self._encoding_of(moves, along, exchange.size)
            got = _send(encoding, arrays, list(moves), exchange)
            means, errors, exact = _opened(encoding, got, moves, exchange)
            along = dict(zip((name for name in along if along[name].size), exact, strict=True))
        else:
            wire_dtype = self.wire_dtype if has_peers else None
            (means, along), errors = exchange.mean(moves, along, wire_dtype=wire_dtype), {}
        params, state = self._outer_step(i, params, state, means, errors, exchange.step)
        return params, riders | along, state

    def _outer_step(
        self, i: int, params: Arrays, state: StrategyState, means: Arrays, errors: Arrays, step: Any
    ) -> tuple[Arrays, StrategyState]:
        fragment, shared, own = self._fragment(i, state), state.shared, state.per_replica
        outers = list(shared["outer"]) if self.fragments > 1 else [shared["outer"]]
        outer = self.outer(self._since_first(i, step) // self.period + 1)
        anchor = fragment.take(shared["anchor"])
        updates, outers[i] = outer.update(means, outers[i], anchor)
        weights = anchor = optax.apply_updates(anchor, updates)
        if self.delay:  # The steps that were taken meanwhile are kept.
            now, then = fragment.take(params), fragment.take(own[SENT])
            weights = {
                n: x + (_wire.widen(now[n]) - _wire.widen(then[n])) for n, x in anchor.items()
            }
        if errors:
            own = own | {"error": fragment.put(own["error"], errors)}
        shared = {
            "anchor": fragment.put(shared["anchor"], anchor),
            "outer": outers if self.fragments > 1 else outers[0],
        }
        return fragment.put(params, weights), StrategyState(shared, own)

    def _sync_all(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        params, riders = exchange.mean(params, riders)
        anchor = {name: _wire.widen(param) for name, param in params.items()}
        return params, riders, StrategyState(state.shared | {"anchor": anchor}, state.per_replica)


def _sync_statistics(
    params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
) -> HookResult:
    _, means = exchange.mean({}, {name: x for name, x in riders.items() if name != WEIGHT_SUMS})
    return params, riders | means, state


def _send(encoding: Encoding, arrays: list[Any], names: list[str], exchange: Exchange) -> Received:
    with exchange._log.bucket(names):
        sent = encoding.pack(arrays)
        row, lost = encoding.average(exchange._axis.all_to_all(sent))
        return Received(sent, exchange._axis.gather(row), lost)


def _opened(
    encoding: Encoding, got: Received, moves: Mapping[str, jax.Array], exchange: Exchange
) -> tuple[Arrays, Arrays, list[jax.Array]]:
    """Returns the mean moves, what rounding kept back of this replica's, and the other means."""
    names = [name for name, move in moves.items() if move.size]
    means = encoding.means(got)
    counted = encoding.counted(got, lax.axis_index(exchange.axis_name))
    errors = {name: jnp.zeros_like(move) for name, move in moves.items() if counted}
    errors |= {names[place]: moves[names[place]] - array for place, array in counted.items()}
    return {**moves, **dict(zip(names, means, strict=False))}, errors, means[len(names) :]
