"""One call of `fit`: its steps, what is due between them, and its endings."""

import contextlib
import logging
import signal
from typing import Any, NoReturn

import jax

from jaxdist import cluster, data, states
from jaxdist.checkpoints import RunStart, start_run
from jaxdist.loop import _logs
from jaxdist.loop._fault import BeforeStep, described
from jaxdist.loop._meter import HaltedError, Meter
from jaxdist.loop._plan import Plan, is_due
from jaxdist.loop._profile import Profiler
from jaxdist.loop._records import Records, StepRecord
from jaxdist.loop._saver import Saver
from jaxdist.states import TrainState
from jaxdist.training import DataParallel, GuardedSteps

_logger = logging.getLogger("jaxdist")
_RESCUE_SECONDS = 5.0  # How long a process with an error waits for the others to have one too.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGHUP") if hasattr(signal, name)]


class Run:
    """Trains as a `Plan` says. Every process makes the same calls.

    Attributes:
        state: The latest state.
    """

    def __init__(self, trainer: DataParallel, state: TrainState) -> None:
        self.state, self._trainer = state, trainer
        self._speaks = jax.process_index() == 0
        self._given, self._guarded = state.step, GuardedSteps(trainer)
        self._ending = "running"  # As in `DataPosition`.
        self._latest = StepRecord()  # Of the step that made `state`.

    def train(self, plan: Plan) -> None:
        """Returns at the end of the run. After a signal it saves, and raises."""
        self._plan = plan
        with contextlib.ExitStack() as stack:
            self._stop = stack.enter_context(cluster.stop_on_signals(*_SIGNALS))
            try:
                self._resume(stack)
            except InterruptedError:
                if self._stop.received:
                    self._leave(self._stop.received)
                raise
            self._open(stack)
            try:
                self._take_finite_steps()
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
        plan, trainer = self._plan, self._trainer
        start, self._saver = RunStart(self.state, []), None
        if checkpoints := plan.checkpoints:
            stack.enter_context(checkpoints)
            start = start_run(checkpoints, self.state, plan.steps, trainer.donate)
            if start.state is not self.state and self._speaks:
                _logs.say(f"Resuming from step {start.state.step} in {checkpoints.directory}.")
            self.state = start.state
            self._saver = Saver(checkpoints, plan.checkpoint_every, self.state.step)
        step, self._origin = self.state.step, self._given
        self._stored = data.stored_positions(start.positions)
        if self._stored:
            self._latest = StepRecord.from_json(start.positions[0].get("record"))
        keeps_places = checkpoints is not None
        intake = data.Intake(
            trainer.checked, trainer.local_batch, self._stop.interruptible, keeps_places
        )
        self._feed = data.Feed(plan.batches, plan.epochs, intake)
        may_save_again = self._stored and self._stored[0].ending == "running" and plan.eval_sets
        if plan.steps_left(step) != 0 or may_save_again:
            self._origin = data.find_place(self._feed, plan.kind, self._stored, self._given, step)

    def _open(self, stack: contextlib.ExitStack) -> None:
        plan, step, show = self._plan, self.state.step, None
        if self._speaks and plan.progress and plan.steps_left(step) != 0:
            show = stack.enter_context(_logs.progress_bar(step, plan.steps))
        are_local = self._trainer.strategy.local and jax.process_count() > 1
        self._meter = Meter(plan.check_finite, are_local, show)
        self._records = Records(self._trainer, plan, self._meter, step, stack)
        self._profiler = stack.enter_context(Profiler(plan.profile, plan.logdir))

    def _take_finite_steps(self) -> None:
        try:
            self._take_steps()
        except HaltedError as halt:
            self._go_back(halt)
            states.require_finite(self.state)  # The optimizer may have spoilt it a step earlier.
            self._save()  # Before the search for the cause, which may take long.
            raise described(self._trainer, self.state, halt) from None

    def _take_steps(self) -> None:
        has_more = self._load()
        if self._stored and self._make_up(is_last=not has_more):
            return
        while has_more:
            if self._stop.should_stop(self.state.step):
                self._records.log(self.state, self._latest)
                self._save()
                return
            self._step()
            has_more = self._load()  # While the devices work.
            if self._do_what_is_due(is_last=not has_more):
                return
        if self._plan.steps_left(self.state.step) and self._speaks:
            _logger.warning(
                "The batches ended at step %d, before steps=%d.", self.state.step, self._plan.steps
            )

    def _make_up(self, is_last: bool) -> bool:
        """Repeats what failed at the checkpoint's step, or stopped the run. Returns a new stop."""
        plan, latest, ending = self._plan, self._latest, self._stored[0].ending
        if is_last and ending == "running" and latest.evaluation is None and latest.metrics:
            latest.evaluation = "owed"  # The loader failed where it would have ended.
        is_owed = latest.evaluation == "owed" and plan.eval_batches is not None
        stop = latest.stopped_by == "on_step" and self._records.ask_on_step(self.state, latest)
        if is_owed or (latest.stopped_by == "on_eval" and plan.eval_sets):
            stop |= self._records.evaluate(self.state, latest)
        if is_owed and self._saver:
            self._ending = _ending(is_last, stop)
            self._saver.forget_start()
            self._save()
        elif is_last and not stop:
            self._require_epochs_left(self._stored[0])
        return stop

    def _require_epochs_left(self, stored: data.DataPosition) -> None:
        plan, step = self._plan, self.state.step
        if not plan.epochs or stored.kind != "epochs" or plan.steps_left(step) == 0:
            return
        done = max((stored.bookmark.epoch or 0) + 1, plan.epochs)
        # A run that failed just before its end may find that nothing is left.
        if step == self._given and (stored.ending != "running" or done > plan.epochs):
            raise ValueError(
                f"The state at step {step} has done all of epochs={plan.epochs}: with checkpoints, "
                f"that is the total of the run. For one more, pass epochs={done + 1}. For a new "
                "run, save to another directory. To only restore a finished run, pass a new state."
            )

    def _load(self) -> bool:
        most = self._plan.steps_left(self.state.step)
        return self._meter.loading(lambda: self._feed.has_more(most))

    def _step(self) -> None:
        batch, size = self._feed.peek()
        feed = self._feed
        take = self._guarded.step if self._plan.check_finite else self._trainer.detailed_step
        place = feed.epochs.snapshot() if self._saver else None
        before = BeforeStep(self.state, batch, self._latest, place)
        self.state, metrics, details = self._profiler.step(take, self.state, batch)
        self._ending, self._latest = "running", StepRecord(feed.epochs.epoch, metrics)
        feed.advance()
        self._meter.add(self.state.step, size, metrics, details, before)

    def _go_back(self, halt: HaltedError) -> None:
        """Returns to where the run stood before the step that halted."""
        before: BeforeStep = halt.before
        self.state = self._guarded.state_at_fault(before.state, self.state)
        if self.state.step == before.state.step:
            self._latest, self._feed.epochs = before.record, before.epochs or self._feed.epochs
        self._ending = "running"

    def _do_what_is_due(self, is_last: bool) -> bool:
        """Asks the hooks, evaluates, logs and saves. Returns whether a hook ends the run."""
        plan, step, saver, latest = self._plan, self.state.step, self._saver, self._latest
        evaluates = plan.eval_batches is not None
        if evaluates and (is_last or is_due(plan.eval_every, step)):
            latest.evaluation = "owed"
        if plan.check_finite and (plan.on_step or _has_synced(self._trainer.strategy, step)):
            self._meter.check()
        stop = self._records.ask_on_step(self.state, latest)
        if evaluates and stop:
            latest.evaluation = "owed"
        if latest.evaluation:
            stop |= self._records.evaluate(self.state, latest)
        elif stop or is_last or is_due(plan.log_every, step):
            self._records.log(self.state, latest)
        self._ending = _ending(is_last, stop)
        is_best = saver and saver.is_best(latest.score)
        if stop or is_last or is_best or (saver and saver.is_due(step, self._feed.clock)):
            self._save()
        return stop

    def _save(self) -> None:
        """Saves before `synchronize`, so that a run continued from here equals an unbroken one."""
        plan, feed = self._plan, self._feed
        if self._latest.evaluation == "owed":  # The run that makes up for it also logs these.
            self._records.take_means(self._latest)
        with self._meter.pause():
            if self._saver:
                place = data.DataPosition(
                    plan.kind, self._origin, self._ending, feed.is_local, feed.epochs.bookmark()
                )
                position = {"fit": place.to_json(), "record": self._latest.to_json()}
                self._saver.save(self.state, self._latest.score, position, feed.clock)
            elif plan.check_finite:  # The loss is from before the update, so it does not tell.
                states.require_finite(self.state)

    def _rescue(self, error: BaseException) -> signal.Signals | None:
        """Saves after an error, if all processes are at one step. Returns any signal that came."""
        if self._saver is None:
            if not (self._trainer.strategy.local and jax.process_count() > 1):
                with contextlib.suppress(Exception):  # It must not hide the first error.
                    self._settle(error)
            return self._stop.answer() if jax.process_count() == 1 else None
        with cluster.keeping_the_blame():
            if not cluster.all_arrive("the end of fit", self.state.step, _RESCUE_SECONDS):
                error.add_note("Nothing was saved for this error: not all processes had stopped.")
                return None
            try:
                self._settle(error)
                self._saver.forget_failed_write()
                self._save()
                self._saver.wait()
            except Exception as failure:
                if type(failure) is not type(error):
                    error.add_note(f"Step {self.state.step} could not be saved: {failure}")
                return None
            return self._stop.answer()

    def _settle(self, error: BaseException) -> None:
        """A step that is still unread may have halted, and then the later ones do not count."""
        try:
            self._meter.check()
        except HaltedError as halt:
            self._go_back(halt)
            error.add_note(f"Before this error: {halt}")

    def _leave(self, number: signal.Signals) -> NoReturn:
        fate = "Its checkpoint is saved." if self._saver else "There are no checkpoints to save."
        message = f"Stopped by {number.name} at step {self.state.step}. {fate}"
        if self._speaks:
            _logger.warning("%s", message)
        if number == signal.SIGINT:
            raise KeyboardInterrupt(message)
        raise SystemExit(128 + number)


def _has_synced(strategy: Any, step: int) -> bool:
    """Under a local strategy, only then must the others hear of a replica that has halted."""
    period, warmup = getattr(strategy, "period", 1), getattr(strategy, "warmup_steps", 0)
    return strategy.local and (step <= warmup or (step - warmup) % period == 0)


def _ending(is_last: bool, is_stopped: bool) -> str:
    return "finished" if is_last else "stopped" if is_stopped else "running"
