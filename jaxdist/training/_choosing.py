"""Chooses the most exact strategy that a job's link is fast enough for."""

import dataclasses
import itertools
import math
import numbers
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import optax

from jaxdist import cluster
from jaxdist.data import map_rows
from jaxdist.options import LossFn
from jaxdist.sync import DiLoCo, GradAllReduce, LocalSGD, Strategy
from jaxdist.training import _link
from jaxdist.training._link import Link
from jaxdist.training._traffic import in_units
from jaxdist.training._trainer import DataParallel

_PERIODS = (*(n * 2**power for power in range(12) for n in (4, 5, 6, 7)),)
_BITS = {"int8": 8.25, "int4": 4.25}  # With their scales.
_LEAST_FOR_DILOCO = 100  # At short periods its momentum makes training slower, or unstable.
_MOST_FRAGMENTS = 4  # Each compiles two programs.
_HARM_OF_DELAY = 3  # A step of delay slows learning about as much as so many more of period.
_MARGIN = 1.2  # A sync gets so much more time than it was measured to need.


@dataclasses.dataclass(frozen=True)
class Measures:
    """What a choice rests on.

    Attributes:
        step: The seconds of a step that sends nothing.
        weights: How many numbers are trained.
        nbytes: Their size.
    """

    step: float
    weights: int
    nbytes: int
    link: Link
    loopback: Link


@dataclasses.dataclass(frozen=True, repr=False)
class Choice:
    """A strategy with the reasons for it, as a report.

    Attributes:
        waits: The strategies that were weighed, each with the share of time it would wait.
    """

    measures: Measures | None
    waits: tuple[tuple[Strategy, float], ...]
    max_wait: float

    @property
    def strategy(self) -> Strategy:
        return self.waits[-1][0]

    def __repr__(self) -> str:
        if (measures := self.measures) is None:
            return f"Chose {self.strategy}: all replicas are in one process, so there is no link."
        link, is_within = measures.link, self.waits[-1][1] <= self.max_wait
        lines = [
            f"A step computes for {1e3 * measures.step:.3g} ms, and its gradients are "
            f"{in_units(measures.nbytes)}. The link carries {8e-6 / link.seconds_per_byte:,.1f} "
            f"Mbit/s, and an exchange takes at least {1e3 * link.latency:.3g} ms.",
            "Share of the time spent waiting for the link, beyond what loopback would cost:",
            *(f"  {wait:4.0%}  {strategy}" for strategy, wait in self._shown()),
            f"Chose {self.strategy}: the most exact that waits at most {self.max_wait:.0%}."
            if is_within
            else f"Chose {self.strategy}: none that fits the trainer's options waits less.",
        ]
        return "\n".join(lines)

    def _shown(self) -> tuple[tuple[Strategy, float], ...]:
        return self.waits[:2] + self.waits[2:][-3:]


def choose_strategy(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    model: Any,
    batch: Any,
    *,
    max_wait: float = 0.1,
    **trainer_options: Any,
) -> Strategy:
    """Times a step and the link, and returns the most exact strategy that the link is fast for.

    It tries `GradAllReduce()`, then its bfloat16 wire, and then syncs by rising period and delay:
    `LocalSGD`, and from a period of 100 `DiLoCo`. Waiting counts only beyond what the exchange
    costs between processes of one host.

    Every process calls it, and all get the same answer. Another call may give another, and a
    checkpoint fits only its own strategy, so store the choice with the run.

    Args:
        loss_fn: As for `DataParallel`.
        optimizer: As for `DataParallel`.
        model: As for `DataParallel.init`. It stays as it is.
        batch: A batch of the usual size, as for `DataParallel.step`.
        max_wait: The share of the time that steps may wait for the link.
        **trainer_options: The other arguments that `DataParallel` will get. Strategies that they
            rule out are not tried.

    Examples:
        >>> import numpy as np
        >>> choose_strategy(lambda w, x, key: (x - w) ** 2, optax.sgd(0.1), 0.0, np.ones(8))
        GradAllReduce()
    """
    return weigh_strategies(
        loss_fn, optimizer, model, batch, max_wait=max_wait, **trainer_options
    ).strategy


def weigh_strategies(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    model: Any,
    batch: Any,
    *,
    max_wait: float = 0.1,
    **options: Any,
) -> Choice:
    """Does what `choose_strategy` does, and also returns the reasons."""
    if not (isinstance(max_wait, numbers.Real) and 0 <= float(max_wait) <= 1):
        raise ValueError(f"max_wait is {max_wait!r}. Pass a share of the time, from 0 to 1.")
    trainer = DataParallel(loss_fn, optimizer, GradAllReduce(), **options)
    if not trainer.replicas.mesh.is_multi_process:
        return Choice(None, ((trainer.strategy, 0.0),), max_wait)

    def fits(strategy: Strategy) -> bool:
        try:
            DataParallel(loss_fn, optimizer, strategy, **options)
        except ValueError:
            return False
        return True

    cluster.require_same("the choice of a strategy", {"max_wait": str(max_wait)})
    step, weights, nbytes = _time_step(trainer, model, batch, options)
    step = max(cluster.gather("the time of a step", step))
    measures = Measures(step, weights, nbytes, *_link.measure(trainer.replicas))
    rounds = 2 if options.get("shard_weights") else 1.5 if options.get("shard_optimizer") else 1
    return choose(measures, max_wait, fits, rounds)


def choose(measures: Measures, max_wait: float, fits: Any, rounds: float = 1) -> Choice:
    """`rounds` says how many times over a step of `GradAllReduce` sends the weights."""
    waits = []
    for strategy, wait in _candidates(measures, rounds):
        if fits(strategy):
            waits.append((strategy, wait / (wait + measures.step)))
            if waits[-1][1] <= max_wait:
                break
    return Choice(measures, tuple(waits), max_wait)


def _candidates(measures: Measures, rounds: float) -> Iterator[tuple[Strategy, float]]:
    """Yields the strategies from the most exact on, each with the seconds that a step waits."""
    link, step = measures.link, measures.step

    def beyond_loopback(nbytes: float) -> float:
        return max(link.seconds(rounds * nbytes) - measures.loopback.seconds(rounds * nbytes), 0)

    yield GradAllReduce(), beyond_loopback(measures.nbytes)
    yield GradAllReduce(wire_dtype="bfloat16"), beyond_loopback(2 * measures.weights)
    delayed = []
    for period, (wire_dtype, bits) in itertools.product(_PERIODS, _BITS.items()):
        local = DiLoCo if period >= _LEAST_FOR_DILOCO else LocalSGD
        sending = measures.weights * bits / 8 * link.seconds_per_byte
        for fragments in range(1, min(_MOST_FRAGMENTS, period // 2) + 1):
            # Fragments travel one after the other, so each adds its latency.
            trip = _MARGIN * (sending / fragments + link.latency)
            delay = min(math.ceil(trip / step), period - 1)
            wait = max(fragments * trip - period * step, trip - delay * step, 0) / period
            strategy = local(period, fragments=fragments, delay=delay, wire_dtype=wire_dtype)
            delayed.append((period + _HARM_OF_DELAY * delay, strategy, wait))
    for _, strategy, wait in sorted(delayed, key=lambda candidate: candidate[0]):
        yield strategy, wait


def _time_step(
    trainer: DataParallel, model: Any, batch: Any, options: dict[str, Any]
) -> tuple[float, int, int]:
    """Trains on this process alone, on its share of the rows. Also returns the weights' sizes."""
    given, devices = trainer._options, trainer.replicas.local_devices
    own = {"replicas": devices} if given.mesh is None else {"mesh": given.topology.mesh.local_mesh}
    alone = DataParallel(given.loss_fn, given.optimizer, **options | own)
    rows = trainer._checked_with_rows(batch)
    share = rows.shapes.least_share() * len(devices)
    state, batch = alone.init(model), map_rows(lambda x: x[:share], rows.on_host())
    times: list[float] = []
    with cluster.busy("timing a step"):
        state = jax.block_until_ready(alone.step(state, batch)[0])
    cluster.barrier("timing a step")  # Processes that share a host slow each other down.
    with cluster.busy("timing a step"):
        while len(times) < 3 or (len(times) < 20 and sum(times) < 1):
            start = time.perf_counter()
            state = jax.block_until_ready(alone.step(state, batch)[0])
            times.append(time.perf_counter() - start)
    entries = [state._layout.abstract.model[name] for name in state._layout.trained]
    nbytes = sum(entry.size * entry.dtype.itemsize for entry in entries)
    return statistics.median(times), sum(entry.size for entry in entries), nbytes
