"""Makes the records of a run: means of the metrics, evaluations, and what the hooks add."""

import contextlib
from typing import Any, NamedTuple

import jax

from jaxdist import cluster
from jaxdist.loop import _logs
from jaxdist.loop._feed import PATIENCE
from jaxdist.loop._meter import Meter
from jaxdist.loop._passes import is_function
from jaxdist.loop._plan import Plan
from jaxdist.states import TrainState
from jaxdist.training import DataParallel


class Verdict(NamedTuple):
    """What a record means for the run. It is the same on every process.

    Attributes:
        stop: Whether `on_eval` asked to stop.
        score: The value of the metric by which checkpoints are ranked, if the record has it.
    """

    stop: bool = False
    score: float | None = None


class Records:
    """Makes records and hands them out. If a hook fails on one process, all raise."""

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

    def log(self, state: TrainState, epoch: int | None, evaluate: bool) -> Verdict:
        """Writes the record of the steps since the last one, if there were any."""
        record: dict[str, Any] = self._meter.take_means()
        if not record:
            return Verdict()
        if tokens := self._plan.tokens_per_row:
            record["tokens_per_second"] = tokens * record["rows_per_second"]
        if "step" in record:
            record["train/step"] = record.pop("step")
        record = {"step": state.step, **({} if epoch is None else {"epoch": epoch}), **record}

        def hand_out() -> Verdict:
            verdict = self._judge(state, record, evaluate)
            for sink in self._sinks:
                sink({**record, "step": state.step})
            return verdict

        with self._meter.pause():
            if evaluate:
                record.update(self._scores(state))
            verdicts = cluster.everywhere("on_eval and on_log", hand_out, PATIENCE)
        stops, scores = zip(*verdicts, strict=True)
        return Verdict(any(stops), scores[0])

    def _scores(self, state: TrainState) -> dict[str, float]:
        batches = self._plan.eval_batches
        batches = batches() if is_function(batches) else batches
        scores = self._trainer.evaluate(state, batches, self._plan.eval_loss_fn)
        return {f"eval/{name}": float(value) for name, value in scores.items()}

    def _judge(self, state: TrainState, record: dict[str, Any], evaluated: bool) -> Verdict:
        plan = self._plan
        stop = bool(evaluated and plan.on_eval and plan.on_eval(state, record))
        if plan.best is None or jax.process_index() > 0:
            return Verdict(stop)
        if plan.best not in record and (evaluated or plan.eval_batches is None):
            raise ValueError(
                f"The checkpoints keep the best {plan.best!r}, but the record has only "
                f"{sorted(record)}. Pass one of these as best=."
            )
        return Verdict(stop, float(record[plan.best]) if plan.best in record else None)
