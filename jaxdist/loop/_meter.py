"""Reads the metrics of training steps without making the devices wait."""

import collections
import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax

from jaxdist import cluster
from jaxdist.placement import numbers
from jaxdist.states import NON_FINITE_ADVICE
from jaxdist.steps import Details

_T = TypeVar("_T")
Readings = dict[str, tuple[float, float]]  # One step's metrics, each with its weight.

# Metrics are read this many steps late, so the devices always have work queued. A fixed lag, unlike
# polling, makes all ranks find a NaN at the same step.
_LAG = 4
_MOST_UNSHARED = 100  # Steps whose metrics a process keeps to itself under a local strategy.


class _Mark(NamedTuple):
    rows: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class Meter:
    """Checks each step's loss, shows it, and averages the metrics between log records.

    Args:
        check_finite: Whether a loss that is not finite raises.
        are_local: Whether a step's metrics cover only this process's rows.
        show: Called with each step's number and loss, and the rows per second.
    """

    def __init__(
        self, check_finite: bool, are_local: bool, show: Callable[[int, float, float], None] | None
    ) -> None:
        self._check_finite, self._are_local, self._show = check_finite, are_local, show
        self._unread: collections.deque[tuple[int, Mapping[str, Any], Any]] = collections.deque()
        self._unshared: list[tuple[int, Readings]] = []
        self._values: dict[str, list[float]] = {}  # The sum and the count, since the last record.
        self._learning_rate: float | None = None
        self._overflows = 0  # Since the last record.
        self._rows, self._waited, self._origin = 0, 0.0, time.perf_counter()
        self._recorded = _Mark()
        self._compiled: _Mark | None = None  # After the first step.
        self._loader_is_slow = False
        self._failure: str | None = None
        self._timer = concurrent.futures.ThreadPoolExecutor(1, "jaxdist_timer")

    def add(self, step: int, rows: int, metrics: Mapping[str, jax.Array], details: Details) -> None:
        self._unread.append((step, metrics, details))
        self._rows += rows
        self._compiled = self._compiled or self._now()
        self._read(leave=_LAG)
        if len(self._unshared) >= (_MOST_UNSHARED if self._are_local else 1):
            self._count()

    def loading(self, load: Callable[[], _T]) -> _T:
        """Returns `load()`, and counts the part of its time in which the devices had no work."""
        loss = self._unread[-1][1]["loss"] if self._unread else None
        start, finish = time.perf_counter(), None
        if loss is not None and self._loader_is_slow and not loss.is_ready():
            finish = self._timer.submit(_time_when_ready, loss)
        result = load()
        end = time.perf_counter()
        self._loader_is_slow = end - start > 1e-3
        if loss is None or loss.is_ready():
            self._waited += max(end - (finish.result() if finish else start), 0.0)
        return result

    def check(self) -> None:
        """Waits for all steps so far, and checks their losses. Every process calls it."""
        self._read()
        self._count()

    def take_means(self) -> dict[str, float]:
        """Returns the means since the last call, or nothing if there was no step."""
        self.check()
        if not self._values:
            return {}
        means = {name: total / n if n else math.nan for name, (total, n) in self._values.items()}
        now, then = self._now(), self._recorded
        own = {"rows_per_second": self._speed_since(then)}
        own["data_wait"] = min(
            (now.waited - then.waited) / max(now.seconds - then.seconds, 1e-9), 1
        )
        if self._learning_rate is not None:
            own["learning_rate"] = self._learning_rate
        if self._overflows:
            own["overflows"] = self._overflows
        self._values, self._recorded, self._overflows = {}, now, 0
        return means | {name: value for name, value in own.items() if name not in means}

    def pause(self) -> contextlib.ExitStack:
        """Checks all steps so far. The time of the `with` block does not count in the speed."""
        self.check()
        stack, start = contextlib.ExitStack(), time.perf_counter()
        stack.callback(lambda: setattr(self, "_origin", self._origin + time.perf_counter() - start))
        return stack

    def _read(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            step, metrics, details = self._unread.popleft()
            readings = _readings(metrics, details)
            loss, _ = readings["loss"]
            self._overflows += details.overflowed
            self._unshared.append((step, readings))
            self._learning_rate = details.learning_rate
            if self._show:
                speed = self._speed_since(self._compiled or self._recorded)
                self._show(step, loss, speed or self._speed_since(self._recorded))

    def _count(self) -> None:
        """Adds each step that has a weight to the means, with its value over the whole job."""
        own, self._unshared = self._unshared, []
        everyone = cluster.gather("metrics", own) if self._are_local and own else [own]
        for same_step in zip(*everyone, strict=True):
            step, names = same_step[0]
            for name in names:
                pairs = [readings[name] for _, readings in same_step if readings[name][1]]
                sums = self._values.setdefault(name, [0.0, 0])
                if not pairs:
                    continue
                value = pairs[0][0]
                if pairs[1:] and (total := sum(weight for _, weight in pairs)):
                    value = sum(value * weight for value, weight in pairs) / total
                if name == "loss" and self._check_finite and not math.isfinite(value):
                    self._failure = self._failure or f"The loss is {value} at step {step}."
                sums[:] = sums[0] + value, sums[1] + 1
        if self._failure:
            jax.block_until_ready([m for _, m, _ in self._unread])  # Peers need this rank there.
            raise FloatingPointError(f"{self._failure} {NON_FINITE_ADVICE}")

    def _now(self) -> _Mark:
        return _Mark(self._rows, time.perf_counter() - self._origin, self._waited)

    def _speed_since(self, mark: _Mark) -> float:
        now = self._now()
        return (now.rows - mark.rows) / max(now.seconds - mark.seconds, 1e-9)


def _readings(metrics: Mapping[str, Any], details: Details) -> Readings:
    weights = details.weights
    readings = {name: (float(numbers(x)), weights.get(name, 1.0)) for name, x in metrics.items()}
    readings.setdefault("gradient_norm", (details.gradient_norm, readings["loss"][1]))
    if details.overflowed:  # The step changed nothing, so what overflowed in it does not count.
        return {name: (x, w if math.isfinite(x) else 0) for name, (x, w) in readings.items()}
    return readings


def _time_when_ready(array: jax.Array) -> float:
    array.block_until_ready()
    return time.perf_counter()
