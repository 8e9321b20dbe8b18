"""Makes the records of a run: means of the metrics, evaluations, and what the hooks add."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxdist import cluster
from jaxdist.data import PATIENCE, is_function
from jaxdist.loop import _logs
from jaxdist.loop._meter import Meter
from jaxdist.loop._plan import Plan
from jaxdist.placement import numbers
from jaxdist.states import TrainState
from jaxdist.training import DataParallel


@dataclasses.dataclass
class StepRecord:
    """What has been done about one step. Its checkpoint keeps it, so that nothing is left out.

    Attributes:
        metrics: The step's own.
        means: The training part of its log record, once that has been taken from the meter.
        evaluation: "owed" from when one is due until its record has been handed out.
        stopped_by: The hook that asked to end the run here.
        score: The value of the metric by which checkpoints are ranked.
    """

    epoch: int | None = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    means: Mapping[str, float] = dataclasses.field(default_factory=dict)
    evaluation: Literal["owed", "done", None] = None
    stopped_by: Literal["on_step", "on_eval", None] = None
    score: float | None = None

    def to_json(self) -> dict[str, Any]:
        """Numbers become text, since JSON has no NaN."""
        metrics = {name: repr(float(numbers(value))) for name, value in self.metrics.items()}
        means = {name: repr(value) for name, value in self.means.items()}
        return {**vars(self), "metrics": metrics, "means": means}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> "StepRecord":
        if fields is None:
            return cls()
        metrics = {name: float(text) for name, text in fields["metrics"].items()}
        means = {
            n: int(text) if text.isdecimal() else float(text) for n, text in fields["means"].items()
        }
        return cls(**{**fields, "metrics": metrics, "means": means})


class Records:
    """Calls the hooks, makes records and hands them out. If one process fails, all raise."""

    def __init__(
        self,
        trainer: DataParallel,
        plan: Plan,
        meter: Meter,
        start: int,
        stack: contextlib.ExitStack,
    ) -> None:
        self._trainer, self._plan, self._meter = trainer, plan, meter
        self._sinks = [plan.on_log] if plan.on_log else []

        def open_files() -> None:
            if plan.logdir is not None and jax.process_index() == 0:
                self._sinks.insert(0, stack.enter_context(_logs.log_files(plan.logdir, start)))

        cluster.everywhere("opening the logs", open_files)

    def ask_on_step(self, state: TrainState, latest: StepRecord) -> bool:
        """Returns whether `on_step` ends the run."""
        if (hook := self._plan.on_step) is None:
            return False
        metrics = {name: jnp.asarray(value) for name, value in latest.metrics.items()}
        stop = any(cluster.everywhere("on_step", lambda: bool(hook(state, metrics)), PATIENCE))
        latest.stopped_by = "on_step" if stop else None
        return stop

    def log(self, state: TrainState, latest: StepRecord) -> None:
        """Writes the record of the steps since the last one, if there were any."""
        if self.take_means(latest):
            with self._meter.pause():
                self._hand_out(state, latest, scores=None)

    def evaluate(self, state: TrainState, latest: StepRecord) -> bool:
        """Returns whether `on_eval` ends the run. Only an evaluation that is owed is recorded."""
        self.take_means(latest)
        with self._meter.pause():
            stop = self._hand_out(state, latest, self._scores(state))
        latest.evaluation = "done"
        if latest.stopped_by != "on_step":
            latest.stopped_by = "on_eval" if stop else None
        return stop

    def take_means(self, latest: StepRecord) -> bool:
        """Moves the means since the last record to `latest`. Returns whether there were any."""
        means = self._meter.take_means()
        if means and (tokens := self._plan.tokens_per_row):
            means["tokens_per_second"] = tokens * means["rows_per_second"]
        if "step" in means:
            means["train/step"] = means.pop("step")
        latest.means = means or latest.means
        return bool(means)

    def _scores(self, state: TrainState) -> dict[str, float]:
        found: dict[str, float] = {}
        for prefix, batches in self._plan.eval_sets.items():
            batches = batches() if is_function(batches) else batches
            scores = self._trainer.evaluate(state, batches, self._plan.eval_loss_fn)
            found |= {prefix + name: float(value) for name, value in scores.items()}
        return found

    def _hand_out(
        self, state: TrainState, latest: StepRecord, scores: Mapping[str, float] | None
    ) -> bool:
        plan, epoch = self._plan, {} if latest.epoch is None else {"epoch": latest.epoch}
        record: dict[str, Any] = {"step": state.step, **epoch, **latest.means, **(scores or {})}

        def hand_out() -> tuple[bool, float | None]:
            stop = bool(scores is not None and plan.on_eval and plan.on_eval(state, record))
            score = self._score(record, is_evaluation=scores is not None)
            for sink in self._sinks if latest.evaluation != "done" else ():
                sink({**record, "step": state.step})
            return stop, score

        answers = cluster.everywhere("on_eval and on_log", hand_out, PATIENCE)
        latest.score = answers[0][1]
        return any(stop for stop, _ in answers)

    def _score(self, record: Mapping[str, Any], is_evaluation: bool) -> float | None:
        plan = self._plan
        if plan.best is None or jax.process_index() > 0:
            return None
        if plan.best not in record and (is_evaluation or plan.eval_batches is None):
            raise ValueError(
                f"The checkpoints keep the best {plan.best!r}, but the record has only "
                f"{sorted(record)}. Pass one of these as best=."
            )
        return float(record[plan.best]) if plan.best in record else None
