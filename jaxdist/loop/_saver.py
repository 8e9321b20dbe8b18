"""Decides when a run saves."""

import datetime
import math
from typing import Any

from jaxdist.checkpoints import Checkpoints
from jaxdist.loop._plan import is_due
from jaxdist.states import TrainState


class Saver:
    """Saves at a period of steps or of time, and at each new best score. All processes agree."""

    def __init__(
        self, checkpoints: Checkpoints, every: int | datetime.timedelta | None, start: int
    ) -> None:
        self._checkpoints, self._every = checkpoints, every
        self._saved: int | None = None
        self._start: int | None = start  # It has its checkpoint, or needs none.
        self._saved_at = 0.0
        self._sign = 1 if checkpoints.best_mode == "min" else -1
        scores = checkpoints.scores().values() if checkpoints.best else ()
        self._lowest = min((self._sign * score for score in scores), default=math.inf)

    def is_due(self, step: int, clock: float) -> bool:
        if isinstance(self._every, datetime.timedelta):
            return clock - self._saved_at >= self._every.total_seconds()
        return is_due(self._every, step)

    def is_best(self, score: float | None) -> bool:
        return score is not None and math.isfinite(score) and self._sign * score < self._lowest

    def save(self, state: TrainState, score: float | None, position: Any, clock: float) -> None:
        if state.step in (self._saved, self._start):
            return
        metrics = None if score is None else {self._checkpoints.best or "": score}
        self._checkpoints.save(state, metrics, position=position)
        self._saved, self._saved_at = state.step, clock
        if score is not None and self.is_best(score):
            self._lowest = self._sign * score

    def forget_start(self) -> None:
        """Has `save` write the step that the run began at again."""
        self._start = None

    def forget_failed_write(self) -> None:
        """Waits for the disk, so that `save` tries again if the latest checkpoint is not there."""
        try:
            self._checkpoints.wait()
        except OSError:
            self._saved = None
        if self._saved not in self._checkpoints.steps():
            self._saved = None

    def wait(self) -> None:
        self._checkpoints.wait()
