"""Reads the metrics of training steps without making the devices wait."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

ADVICE = "Lower the learning rate, clip the gradients, or look for NaN in the data."

# Metrics are read this many steps late, so the devices always have work queued. A fixed lag, unlike
# polling, makes all ranks find a NaN at the same step.
_LAG = 4


class _Mark(NamedTuple):
    rows: int
    seconds: float


class Meter:
    """Checks each step's loss, shows it, and averages the metrics between log records."""

    def __init__(
        self, check_finite: bool, show: Callable[[int, float, float], None] | None
    ) -> None:
        self._check_finite, self._show = check_finite, show
        self._unread: collections.deque[tuple[int, Mapping[str, jax.Array]]] = collections.deque()
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._steps = 0  # In `_sums`.
        self._rows = 0
        self._origin = time.perf_counter()
        self._recorded = _Mark(0, 0.0)
        self._compiled: _Mark | None = None  # After the first step.

    def add(self, step: int, rows: int, metrics: Mapping[str, jax.Array]) -> None:
        self._unread.append((step, metrics))
        self._rows += rows
        self._compiled = self._compiled or self._now()
        self._read(leave=_LAG)

    def take_means(self) -> dict[str, float]:
        """Returns the means since the last call, or nothing if there was no step."""
        self._read()
        if not self._steps:
            return {}
        means = {name: total / self._steps for name, total in self._sums.items()}
        means["rows_per_second"] = self._speed_since(self._recorded)
        self._sums.clear()
        self._steps, self._recorded = 0, self._now()
        return means

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Checks all steps so far, and keeps the time of the block out of the speed."""
        self._read()
        start = time.perf_counter()
        yield
        self._origin += time.perf_counter() - start

    def _read(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            step, metrics = self._unread.popleft()
            values = {name: float(np.asarray(value)) for name, value in metrics.items()}
            if self._check_finite and not math.isfinite(values["loss"]):
                jax.block_until_ready(list(self._unread))  # Peers need this rank to finish those.
                raise FloatingPointError(f"The loss is {values['loss']} at step {step}. {ADVICE}")
            for name, value in values.items():
                self._sums[name] += value
            self._steps += 1
            if self._show:
                speed = self._speed_since(self._compiled or self._recorded)
                self._show(step, values["loss"], speed or self._speed_since(self._recorded))

    def _now(self) -> _Mark:
        return _Mark(self._rows, time.perf_counter() - self._origin)

    def _speed_since(self, mark: _Mark) -> float:
        now = self._now()
        return (now.rows - mark.rows) / max(now.seconds - mark.seconds, 1e-9)
