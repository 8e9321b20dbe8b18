"""The training loop that most users want."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxdist.checkpoints import Checkpoints
from jaxdist.loop import _logs
from jaxdist.loop._plan import Plan
from jaxdist.loop._run import Run
from jaxdist.states import TrainState, live_buffers
from jaxdist.training import DataParallel

_EvalSet = Iterable[Any] | Callable[[], Iterable[Any]]


def fit(
    trainer: DataParallel,
    state: TrainState,
    batches: Iterable[Any] | Callable[[int], Any],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    eval_batches: _EvalSet | Mapping[str, _EvalSet] | None = None,
    eval_every: int | None = 1000,
    eval_loss_fn: Callable[..., Any] | None = None,
    on_eval: Callable[[TrainState, dict[str, Any]], Any] | None = None,
    on_step: Callable[[TrainState, dict[str, Any]], Any] | None = None,
    checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
    checkpoint_every: int | datetime.timedelta | None = 1000,
    logdir: str | os.PathLike[str] | None = None,
    log_every: int | None = 100,
    on_log: Callable[[Mapping[str, Any]], None] | None = None,
    tokens_per_row: int | None = None,
    profile: range | None = None,
    progress: bool = True,
    check_finite: bool = True,
) -> TrainState:
    """Trains until `steps` or the end of `batches`, and returns the synchronized state.

    Every process calls it; rank 0 shows the progress and writes the logs. Evaluation, a log record
    and a checkpoint each come at their own period, if that is not None, and at the end.

    Whatever ends it early carries the last state as `error.state`. That state is also saved, if it
    is finite and every process has stopped at the same step.

    Args:
        trainer: The trainer.
        state: Where to start, unless `checkpoints` has a later step. It is donated, as in `step`.
        batches: An iterable, or a function from the number of steps taken to the next batch. To
            resume, pass the batches of the whole run: `fit` finds its place in them.
        steps: The value of `state.step` to stop at. A function of the step needs it.
        epochs: How many times to pass over `batches`: with `checkpoints` in the whole run, and
            without them in this call. If `batches` is a function, it takes the epoch, counted from
            0, and returns that epoch's batches.
        eval_batches: Batches for `trainer.evaluate`, or a function that returns them. A dict of
            such sets is logged as "eval/<name>/<metric>".
        eval_every: Steps between evaluations.
        eval_loss_fn: The `loss_fn` for `trainer.evaluate`.
        on_eval: `on_eval(state, record)` runs on every process after each evaluation, and may add
            keys to the record. A true result on any process ends the run, with a checkpoint.
            A resumed run first repeats an evaluation that failed, or that ended it.
        on_step: `on_step(state, metrics)` runs on every process after each step, and may end the
            run as `on_eval` does. `fit` then waits for each step before it queues the next.
        checkpoints: Where to resume from and save to: a `Checkpoints`, or its directory.
        checkpoint_every: Steps, or the time, between checkpoints.
        logdir: A local folder for `metrics.jsonl` and TensorBoard events.
        log_every: Steps between records. A record has "step", each metric's mean since the record
            before, "gradient_norm", "rows_per_second", "data_wait", and where they apply "epoch",
            "learning_rate", "overflows", "skipped_steps" and "eval/<metric>".
        on_log: Called with each record, on every process.
        tokens_per_row: If given, the records also hold "tokens_per_second".
        profile: The values of `state.step` whose steps go into a profiler trace in `logdir`.
        progress: Whether to show a progress bar on stderr.
        check_finite: Pass False if the optimizer skips bad steps, as `optax.apply_if_finite` does.

    Raises:
        FloatingPointError: If a loss or a gradient is not finite. That step changes nothing, and
            its batch is `error.batch`. A state that the optimizer has spoilt is not saved.
        KeyboardInterrupt: On Ctrl-C, after all processes have saved at one step.
        SystemExit: Likewise, with status 143 on SIGTERM and 129 on SIGHUP.
        ValueError: If the newest checkpoint is beyond `steps`, if `state` was restored from an
            earlier checkpoint than the newest or has done all `epochs`, or if the processes'
            batches differ.

    Examples:
        >>> import jaxdist, numpy as np, optax
        >>> trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.25))
        >>> state = fit(trainer, trainer.init(0.0), [np.full(8, 4.0)], epochs=3, progress=False)
        >>> state.step, float(trainer.model(state))
        (3, 3.5)
    """
    live_buffers(state)
    run = Run(trainer, state)
    with _errors_carry_the_state(run):
        if isinstance(checkpoints, str | os.PathLike):
            checkpoints = Checkpoints(checkpoints)
        plan = Plan(
            batches=batches,
            steps=steps,
            epochs=epochs,
            eval_batches=eval_batches,
            eval_every=eval_every,
            eval_loss_fn=eval_loss_fn,
            on_eval=on_eval,
            on_step=on_step,
            checkpoints=checkpoints,
            checkpoint_every=checkpoint_every,
            logdir=None if logdir is None else _logs.local_folder(logdir),
            log_every=log_every,
            on_log=on_log,
            tokens_per_row=tokens_per_row,
            profile=profile,
            progress=progress,
            check_finite=check_finite,
        )
        plan.require_same_everywhere()
        run.train(plan)
        return trainer.synchronize(run.state)


@contextlib.contextmanager
def _errors_carry_the_state(run: Run) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        note = f"The state at step {run.state.step} is in `error.state`."
        try:
            live_buffers(run.state)
        except RuntimeError:
            note = f"`error.state` was donated to step {run.state.step + 1}, which did not return."
        vars(error)["state"] = run.state
        if type(error) in (FloatingPointError, KeyboardInterrupt) and len(error.args) == 1:
            error.args = (f"{error} {note}",)
        else:
            error.add_note(note)
        raise
