"""Reads the metrics of training steps without making the devices wait."""

import collections
import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax

from jaxdist import cluster
from jaxdist.placement import numbers
from jaxdist.steps import Details

_T = TypeVar("_T")
Readings = dict[str, tuple[float, float]]  # One step's metrics, each with its weight.

# Metrics are read this many steps late, so the devices always have work queued. A fixed lag, unlike
# polling, makes all ranks find a NaN at the same step.
_LAG = 4
_MOST_UNSHARED = 32  # Steps whose metrics a process keeps to itself under a local strategy.


class HaltedError(Exception):
    """The guard has kept a step, and all that were queued behind it, from changing the state.

    Attributes:
        before: What was passed to `Meter.add` with that step.
    """

    def __init__(self, message: str, before: Any, loss_scale: float | None) -> None:
        super().__init__(message)
        self.before, self.loss_scale = before, loss_scale


class _Queued(NamedTuple):
    step: int
    metrics: Mapping[str, Any]
    details: Details
    before: Any


class _Mark(NamedTuple):
    rows: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class Meter:
    """Finds a step that has halted, shows the loss, and averages the metrics between records.

    Args:
        check_finite: If False, steps that are not finite are counted, and left out of the means.
        are_local: Whether a step's metrics cover only this process's rows.
        show: Called with each step's number and loss, and the rows per second.
    """

    def __init__(
        self, check_finite: bool, are_local: bool, show: Callable[[int, float, float], None] | None
    ) -> None:
        self._check_finite, self._are_local, self._show = check_finite, are_local, show
        self._unread: collections.deque[_Queued] = collections.deque()
        self._unshared: list[tuple[_Queued, Readings]] = []
        self._values: dict[str, list[float]] = {}  # The sum and the count, since the last record.
        self._learning_rate: float | None = None
        self._overflows = self._skipped = 0  # Since the last record.
        self._rows, self._waited, self._origin = 0, 0.0, time.perf_counter()
        self._recorded = _Mark()
        self._compiled: _Mark | None = None  # After the first step.
        self._loader_is_slow = False
        self._timer = concurrent.futures.ThreadPoolExecutor(1, "jaxdist_timer")

    def add(
        self, step: int, rows: int, metrics: Mapping[str, jax.Array], details: Details, before: Any
    ) -> None:
        """Like all methods that check, it raises HaltedError, once, and on every process."""
        self._unread.append(_Queued(step, metrics, details, before))
        self._rows += rows
        self._compiled = self._compiled or self._now()
        self._read(leave=_LAG)
        if len(self._unshared) >= (_MOST_UNSHARED if self._are_local else 1):
            self._count()

    def loading(self, load: Callable[[], _T]) -> _T:
        """Returns `load()`, and counts the part of its time in which the devices had no work."""
        loss = self._unread[-1].metrics["loss"] if self._unread else None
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
        if self._skipped:
            own["skipped_steps"] = self._skipped
        self._values, self._recorded, self._overflows, self._skipped = {}, now, 0, 0
        return means | {name: value for name, value in own.items() if name not in means}

    def pause(self) -> contextlib.ExitStack:
        """Checks all steps so far. The time of the `with` block does not count in the speed."""
        self.check()
        stack, start = contextlib.ExitStack(), time.perf_counter()
        stack.callback(lambda: setattr(self, "_origin", self._origin + time.perf_counter() - start))
        return stack

    def _read(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            step, metrics, details, _ = queued = self._unread.popleft()
            readings = _readings(metrics, details)
            loss, _ = readings["loss"]
            self._overflows += details.overflowed
            self._unshared.append((queued, readings))
            self._learning_rate = details.learning_rate
            if self._show and not details.halted:
                speed = self._speed_since(self._compiled or self._recorded)
                self._show(step, loss, speed or self._speed_since(self._recorded))

    def _count(self) -> None:
        """Adds each step that has a weight to the means, with its value over the whole job."""
        unshared, self._unshared = self._unshared, []
        own = [(queued.details.halted, readings) for queued, readings in unshared]
        everyone = cluster.gather("metrics", own) if self._are_local and own else [own]
        for (queued, _), *same_step in zip(unshared, *everyone, strict=True):
            values = _over_processes([readings for _, readings in same_step])
            loss, norm = (values[name] or 0.0 for name in ("loss", "gradient_norm"))
            if any(has_halted for has_halted, _ in same_step):
                self._halt(queued, loss)
            # The caller has said that the optimizer skips such a step.
            is_skipped = not (self._check_finite or math.isfinite(loss + norm))
            self._skipped += is_skipped
            if not math.isfinite(norm):  # An optimizer may clean it, as `optax.zero_nans` does.
                values["gradient_norm"] = None
            for name, value in values.items():
                sums = self._values.setdefault(name, [0.0, 0])
                if value is not None and not is_skipped:
                    sums[:] = sums[0] + value, sums[1] + 1

    def _halt(self, queued: _Queued, loss: float) -> NoReturn:
        jax.block_until_ready([later.metrics for later in self._unread])  # Peers need this rank.
        self._unread.clear()
        found = "The gradient is not finite" if math.isfinite(loss) else f"The loss is {loss}"
        message = f"{found} at step {queued.step}."
        raise HaltedError(message, queued.before, queued.details.loss_scale)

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


def _over_processes(everyone: list[Readings]) -> dict[str, float | None]:
    """Returns one step's metrics over the whole job, with None for one that has no weight."""
    values = {}
    for name in everyone[0]:
        pairs = [readings[name] for readings in everyone if readings[name][1]]
        values[name] = pairs[0][0] if pairs else None
        if pairs[1:] and (total := sum(weight for _, weight in pairs)):
            values[name] = sum(value * weight for value, weight in pairs) / total
    return values


def _time_when_ready(array: jax.Array) -> float:
    array.block_until_ready()
    return time.perf_counter()
