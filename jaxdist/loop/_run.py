"""One call of `fit`: its steps, what is due between them, and its endings."""

import contextlib
import logging
import signal
from typing import NoReturn

import jax

from jaxdist import cluster, states
from jaxdist.checkpoints import Start, start_run
from jaxdist.loop import _logs, _resume
from jaxdist.loop._feed import Feed
from jaxdist.loop._meter import Meter
from jaxdist.loop._plan import Plan, is_due
from jaxdist.loop._profile import Profiler
from jaxdist.loop._records import Records
from jaxdist.loop._saver import Saver
from jaxdist.states import TrainState
from jaxdist.training import DataParallel

_logger = logging.getLogger("jaxdist")
_RESCUE_SECONDS = 5.0  # How long a process with an error waits for the others to have one too.


class Run:
    """Trains as a `Plan` says. Every process makes the same calls.

    Attributes:
        state: The latest state.
    """

    def __init__(self, trainer: DataParallel, state: TrainState) -> None:
        self.state, self._trainer = state, trainer
        self._speaks = jax.process_index() == 0
        self._is_last = False  # Whether no step is left to take.

    def train(self, plan: Plan) -> None:
        """Returns at the end of the run. After a signal it saves, and raises."""
        self._plan = plan
        with contextlib.ExitStack() as stack:
            self._stop = stack.enter_context(cluster.stop_on_signals(signal.SIGINT, signal.SIGHUP))
            try:
                self._resume(stack)
            except InterruptedError:
                if self._stop.received:
                    self._leave(self._stop.received)
                raise
            self._open(stack)
            try:
                self._take_steps()
                if self._saver:
                    self._saver.wait()
            except cluster.SecondKeyboardInterrupt:
                raise
            except BaseException as error:
                if not (number := self._rescue(error)):
                    raise
                _logger.warning("After the signal came %s: %s", type(error).__name__, error)
            else:
                number = self._stop.answer()
        if number:
            self._leave(number)

    def _resume(self, stack: contextlib.ExitStack) -> None:
        plan, given = self._plan, self.state.step
        start, self._saver = Start(self.state, False, []), None
        if checkpoints := plan.checkpoints:
            stack.enter_context(checkpoints)
            start = start_run(checkpoints, self.state, plan.steps, self._trainer.donate)
            if start.state is not self.state and self._speaks:
                _logs.say(f"Resuming from step {start.state.step} in {checkpoints.directory}.")
            self.state = start.state
            self._saver = Saver(checkpoints, plan.checkpoint_every, self.state.step)
        keeps_places = checkpoints is not None
        self._feed = Feed(self._trainer, plan.batches, plan.epochs, self._stop, keeps_places)
        self._origin = given
        if plan.steps_left(self.state.step) != 0:
            self._origin = _resume.find_place(self._feed, plan.kind, given, start, self._stop)

    def _open(self, stack: contextlib.ExitStack) -> None:
        plan, step, show = self._plan, self.state.step, None
        if self._speaks and plan.progress and plan.steps_left(step) != 0:
            show = stack.enter_context(_logs.progress_bar(step, plan.steps))
        are_local = self._trainer.strategy.local and jax.process_count() > 1
        self._meter = Meter(plan.check_finite, are_local, show)
        self._records = Records(self._trainer, plan, self._meter, step, stack)
        self._profiler = stack.enter_context(Profiler(plan.profile, plan.logdir))
        self._place = self._feed.place  # After the batch that made `state`.

    def _take_steps(self) -> None:
        has_more = self._load()
        while has_more:
            if self._stop.should_stop(self.state.step):
                self._records.log(self.state, self._place.epoch, evaluate=False)
                self._save(None, finished=False)
                return
            self._step()
            has_more = self._load()  # While the devices work.
            self._is_last = not has_more
            if self._do_what_is_due(self._is_last):
                return
        if self._plan.steps_left(self.state.step) and self._speaks:
            _logger.warning(
                "The batches ended at step %d, before steps=%d.", self.state.step, self._plan.steps
            )

    def _load(self) -> bool:
        most = self._plan.steps_left(self.state.step)
        return self._meter.loading(lambda: self._feed.has_more(most))

    def _step(self) -> None:
        batch = self._feed.take()
        result = self._profiler.step(self._trainer.detailed_step, self.state, batch.value)
        (self.state, metrics, details), self._place = result, self._feed.place
        self._meter.add(self.state.step, batch.rows.size, metrics, details)

    def _do_what_is_due(self, is_last: bool) -> bool:
        """Evaluates, logs and saves. Returns whether `on_eval` ends the run."""
        plan, step, saver = self._plan, self.state.step, self._saver
        evaluate = plan.eval_batches is not None and (is_last or is_due(plan.eval_every, step))
        stop, score = False, None
        if evaluate or is_last or is_due(plan.log_every, step):
            stop, score = self._records.log(self.state, self._place.epoch, evaluate)
        is_save_due = saver and (saver.is_due(step, self._feed.clock) or saver.is_best(score))
        if stop or is_last or is_save_due:
            self._save(score, finished=stop or is_last)
        return stop

    def _save(self, score: float | None, finished: bool) -> None:
        """Saves before `synchronize`, so that a run continued from here equals an unbroken one."""
        plan, feed = self._plan, self._feed
        with self._meter.pause():
            if self._saver:
                position = _resume.Position(
                    plan.kind,
                    self._origin,
                    finished,
                    feed.is_local,
                    self._place,
                    {},
                    feed.opening,
                )
                self._saver.save(self.state, score, position.to_json(), feed.clock)
            elif plan.check_finite:  # The loss is from before the update, so it does not tell.
                states.require_finite(self.state)

    def _rescue(self, error: BaseException) -> signal.Signals | None:
        """Saves after an error, if all processes are at one step. Returns any signal that came."""
        if self._saver is None:
            return self._stop.answer() if jax.process_count() == 1 else None
        with cluster.keeping_the_blame():
            if not cluster.all_arrive("the end of fit", self.state.step, _RESCUE_SECONDS):
                error.add_note("Nothing was saved for this error: not all processes had stopped.")
                return None
            try:
                self._saver.forget_failed_write()
                self._save(None, finished=self._is_last)
                self._saver.wait()
            except Exception as failure:
                if type(failure) is not type(error):
                    error.add_note(f"Step {self.state.step} could not be saved: {failure}")
                return None
            return self._stop.answer()

    def _leave(self, number: signal.Signals) -> NoReturn:
        fate = "Its checkpoint is saved." if self._saver else "There are no checkpoints to save."
        message = f"Stopped by {number.name} at step {self.state.step}. {fate}"
        if self._speaks:
            _logger.warning("%s", message)
        if number == signal.SIGINT:
            raise KeyboardInterrupt(message)
        raise SystemExit(128 + number)
