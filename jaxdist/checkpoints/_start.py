"""Where a run starts, given the state that it was handed and its checkpoints."""

import contextlib
from typing import Any, NamedTuple

from jaxdist.checkpoints import _writing
from jaxdist.checkpoints._checkpoints import Checkpoints
from jaxdist.steps import TrainState


class Start(NamedTuple):
    """Where a run starts.

    Attributes:
        state: The state to go on from.
        was_restored: Whether the caller's own state came from these checkpoints.
        positions: What `Checkpoints.positions` returns for the step of `state`.
    """

    state: TrainState
    was_restored: bool
    positions: list[Any]


def start_run(checkpoints: Checkpoints, state: TrainState, steps: int | None) -> Start:
    """Takes the directory for the open `with` block, and restores any checkpoint after `state`.

    Raises:
        OSError: If the directory cannot be written, or another job has it.
        ValueError: If resuming would jump over `steps`, or undo a restore of an earlier step.
    """
    checkpoints.wait()
    checkpoints._seen = None  # What other jobs have saved until now is this run's past.
    with contextlib.ExitStack() as held:
        draft, _ = checkpoints._begin(state.step, held)
        _writing.is_shared(draft)
        _writing.on_first("ending the trial write", draft.discard)

    directory, given = checkpoints.directory, state.step
    was_restored = checkpoints._was_restored(state)
    saved = checkpoints.steps() if checkpoints._has_any() else []
    if saved and (saved[-1] > given or not (given or was_restored)):
        newest = checkpoints._restore(state, None)
        saved = [step for step in saved if step <= newest.step]
        if newest.step > given and was_restored:
            raise ValueError(
                f"The state was restored from step {given} of {directory}, but `fit` would resume "
                f"from its checkpoint of step {newest.step}. To go on from step {given}, first "
                f"call `checkpoints.rollback({given})`, which sets the later ones aside. Or save "
                "to another directory."
            )
        if newest.step > given or not (given or was_restored):
            state = newest
    if saved and steps is not None and saved[-1] > steps:
        raise ValueError(
            f"{directory} has a checkpoint of step {saved[-1]}, which is beyond steps={steps}. For "
            "a new run, save to another directory. To go back, call `checkpoints.rollback(step)`. "
            "For a run in stages, begin with `state = checkpoints.resume(state)`, and call `fit` "
            "only `if state.step < steps`."
        )
    return Start(
        state, was_restored, checkpoints.positions(state.step) if state.step in saved else []
    )
