"""The training loop that most users want, built on the trainer's public methods."""

import contextlib
import itertools
import logging
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import _names, cluster
from jaxdist.checkpoints import Checkpoints
from jaxdist.loop import _logs
from jaxdist.loop._meter import ADVICE, Meter
from jaxdist.placement import LocalBatch
from jaxdist.steps import TrainState
from jaxdist.training import DataParallel

_logger = logging.getLogger("jaxdist")


def _non_finite(model: Any) -> set[str]:
    _, arrays = _names.split(model)
    floating = {n: a for n, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.inexact)}
    return {name for name, array in floating.items() if not np.isfinite(np.asarray(array)).all()}


def _is_function(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable)


def _until_all_run_out(trainer: DataParallel, batches: Iterable[Any]) -> Iterator[Any]:
    """Yields the batches and, after local ones, keeps pace with processes that have more."""
    is_global = False
    for batch in batches:
        is_global = not isinstance(batch, LocalBatch)
        if not (is_global or batch):
            return
        yield batch
    while not is_global and (batch := trainer.local_batch(None)):
        yield batch


def _batches_for(
    state: TrainState, trainer: DataParallel, batches: Any, first: int
) -> Iterator[Any]:
    """Yields the batches that `state` has not seen, of a run that began at step `first`."""
    earlier = range(first, state.step)
    if _is_function(batches):
        earlier = earlier[:1]
        batches = map(batches, itertools.chain(earlier, itertools.count(state.step)))
    stream = _until_all_run_out(trainer, batches)
    with cluster.busy("skipping the batches of earlier steps"):
        for step in earlier:
            if (batch := next(stream, None)) is None:
                raise ValueError(
                    f"The checkpoint is of step {state.step}, but the batches end at step {step}. "
                    "To resume, pass the batches of the whole run."
                )
            trainer.prepare(state, batch)  # So a short batch is padded as in an unbroken run.
    yield from stream


def _rows(batch: Any) -> int:
    if isinstance(batch, LocalBatch):
        return sum(batch.rows.counts(batch.rows.least_share())) if batch.rows else 0
    return len(jax.tree.leaves(batch)[0])


def _check_arguments(
    batches: Any, steps: int | None, eval_batches: Any, **every: int | None
) -> None:
    for name, source in (("batches", batches), ("eval_batches", eval_batches)):
        if isinstance(source, Mapping):
            raise TypeError(f"{name} is one batch. Pass an iterable of them, such as [batch].")
    if isinstance(eval_batches, Iterator):
        raise TypeError(
            "eval_batches is an iterator, which only the first evaluation could read. Pass a "
            "list, or a function that returns a new iterator."
        )
    if steps is None and _is_function(batches):
        raise ValueError("batches is a function, so it never ends. Say when to stop with steps=.")
    if steps is not None and steps < 0:
        raise ValueError(f"steps is {steps}. Pass the step to stop at, or None for all batches.")
    for name, period in every.items():
        if period is not None and period < 1:
            raise ValueError(f"{name} is {period}. Pass at least 1, or None for the end only.")


def fit(
    trainer: DataParallel,
    state: TrainState,
    batches: Iterable[Any] | Callable[[int], Any],
    *,
    steps: int | None = None,
    eval_batches: Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
    eval_every: int | None = 1000,
    eval_loss_fn: Callable[..., Any] | None = None,
    checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = 1000,
    logdir: str | os.PathLike[str] | None = None,
    log_every: int | None = 100,
    on_log: Callable[[Mapping[str, float]], None] | None = None,
    progress: bool = True,
    check_finite: bool = True,
) -> TrainState:
    """Trains until `steps` or the end of `batches`, and returns the synchronized state.

    Every process calls it; rank 0 shows the progress and writes the files. Evaluation, a log record
    and a checkpoint each come at their own period, if that is not None, and at the end.

    Args:
        trainer: The trainer.
        state: Where to start, unless `checkpoints` has a later step. It is donated, as in `step`.
        batches: An iterable, or a function from the number of steps taken to the next batch. On
            resuming, an iterable's batches for the steps already taken are read and dropped, and so
            is a function's first.
        steps: The value of `state.step` to stop at. A function of the step needs it.
        eval_batches: Batches for `trainer.evaluate`, or a function that returns them.
        eval_every: Steps between evaluations.
        eval_loss_fn: The `loss_fn` for `trainer.evaluate`.
        checkpoints: Where to resume from and save to: a `Checkpoints`, or its directory.
        checkpoint_every: Steps between checkpoints.
        logdir: A local folder for `metrics.jsonl` and TensorBoard events. Records that it has of
            steps after the starting one are dropped.
        log_every: Steps between records. A record has "step", each metric's mean since the record
            before, "rows_per_second", and after an evaluation "eval/<metric>".
        on_log: Called with each record, on every process.
        progress: Whether to show a progress bar on stderr.
        check_finite: Pass False if the optimizer skips bad steps, as `optax.apply_if_finite` does.

    Raises:
        FloatingPointError: If the loss or a weight stops being finite. That state is not saved.
        SystemExit: With status 143 on SIGTERM, after all processes have saved at one step.

    Examples:
        >>> import jaxdist, optax
        >>> trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.25))
        >>> state = fit(trainer, trainer.init(0.0), [np.full(8, 4.0)] * 3, progress=False)
        >>> state.step, float(trainer.model(state))
        (3, 3.5)
    """
    periods = {"eval_every": eval_every, "checkpoint_every": checkpoint_every}
    _check_arguments(batches, steps, eval_batches, log_every=log_every, **periods)
    # Each of these decides when ranks meet, so a difference would leave one waiting.
    plan = {"steps": steps, "eval_batches": eval_batches is not None, **periods}
    plan["checkpoints"] = checkpoints is not None
    cluster.require_same("the arguments of fit", {name: str(v) for name, v in plan.items()})
    if isinstance(checkpoints, str | os.PathLike):
        checkpoints = Checkpoints(checkpoints)
    speaks = jax.process_index() == 0

    with contextlib.ExitStack() as stack:
        should_stop = stack.enter_context(cluster.stop_on_sigterm())
        # A model may hold infinities on purpose, in a mask for instance.
        exempt = _non_finite(trainer.model(state))
        first, saved = state.step, None
        if checkpoints is not None:
            stack.enter_context(checkpoints)
            # At an equal step `state` wins, as when a second call goes on from the first one's.
            if any(step > first or first == 0 for step in checkpoints.steps()):
                state = max(checkpoints.restore(state), state, key=lambda s: s.step)
            if state.step > first:
                saved = state.step
                if speaks and progress:
                    _logs.say(f"Resuming from step {saved} in {checkpoints.directory}.")
        remaining = None if steps is None else max(steps - state.step, 0)
        stream = itertools.islice(_batches_for(state, trainer, batches, first), remaining)
        sinks = [on_log] if on_log else []
        if speaks and logdir is not None:
            with cluster.busy("opening the logs"):
                sinks.append(stack.enter_context(_logs.log_files(logdir, state.step)))
        show = None
        if speaks and progress and remaining != 0:
            show = stack.enter_context(_logs.progress_bar(state.step, steps))
        meter = Meter(check_finite, show)
        evaluated = start = state.step

        def log(state: TrainState, evaluate: bool) -> None:
            nonlocal evaluated
            record = meter.take_means()
            with meter.paused():
                if evaluate and eval_batches is not None and evaluated != state.step:
                    source: Any = eval_batches
                    source = source() if _is_function(source) else source
                    scores = trainer.evaluate(state, source, eval_loss_fn)
                    record.update({f"eval/{name}": float(v) for name, v in scores.items()})
                    evaluated = state.step
                for sink in sinks if record else ():
                    sink({"step": state.step, **record})

        def check_and_save(state: TrainState) -> None:
            nonlocal saved
            if state.step == saved:
                return
            with meter.paused():
                # The loss is from before the update, so it does not vouch for the new weights.
                if check_finite and (bad := _non_finite(trainer.model(state)) - exempt):
                    raise FloatingPointError(
                        f"The weight {min(bad)!r} is not finite after step {state.step}. {ADVICE}"
                    )
                if checkpoints is not None:
                    checkpoints.save(state)
                    saved = state.step

        def due(period: int | None) -> bool:
            return period is not None and state.step % period == 0

        stopped = False
        for batch in trainer.prefetch(stream):
            state, metrics = trainer.step(state, batch)
            meter.add(state.step, _rows(batch), metrics)
            if state.step == steps:
                break
            evaluate = eval_batches is not None and due(eval_every)
            if evaluate or due(log_every):
                log(state, evaluate)
            if stopped := should_stop(state.step):
                break
            if checkpoints is not None and due(checkpoint_every):
                check_and_save(state)
        if state.step > start:
            log(state, evaluate=not stopped)
            # Before `synchronize`, so that a run continued from here equals an unbroken one.
            check_and_save(state)

    if stopped:
        if speaks:
            fate = (
                "Its checkpoint is saved." if checkpoints else "There are no checkpoints to save."
            )
            _logger.warning("Stopped by SIGTERM at step %d. %s", state.step, fate)
        raise SystemExit(128 + signal.SIGTERM)
    return trainer.synchronize(state)
