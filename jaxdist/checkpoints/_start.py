"""Where a run starts, given the state that it was handed and its checkpoints."""

import contextlib
from typing import Any, NamedTuple

from jaxdist.checkpoints import _writing
from jaxdist.checkpoints._checkpoints import Checkpoints
from jaxdist.states import TrainState


class RunStart(NamedTuple):
    """Where a run starts.

    Attributes:
        state: The state to go on from.
        positions: What `Checkpoints.positions` returns for the step of `state`.
    """

    state: TrainState
    positions: list[Any]


def start_run(
    checkpoints: Checkpoints, state: TrainState, steps: int | None, donate: bool
) -> RunStart:
    """Takes the directory for the open `with` block, and restores any checkpoint after `state`.

    With `donate`, that checkpoint replaces `state` on the devices.

    Raises:
        OSError: If the directory cannot be written, or another job has it.
        ValueError: If resuming would jump over `steps`, or undo a restore of an earlier step.
    """
    _take_directory(checkpoints, state.step)
    directory, given = checkpoints.directory, state.step
    was_restored = checkpoints._was_restored(state)
    saved = checkpoints.steps() if checkpoints._has_any() else []
    # A fresh state also gives way to a checkpoint of step 0.
    least = given + 1 if given or was_restored else 0
    newest = checkpoints._read(state, None) if saved and saved[-1] >= least else None
    saved = [step for step in saved if not newest or step <= newest.step]  # Later ones are damaged.
    if saved and saved[-1] > given and was_restored:
        raise ValueError(
            f"The state was restored from step {given} of {directory}, but `fit` would resume "
            f"from its checkpoint of step {saved[-1]}. To go on from step {given}, first call "
            f"`checkpoints.rollback({given})`, which sets the later ones aside. Or save to "
            "another directory."
        )
    if saved and steps is not None and saved[-1] > steps:
        raise ValueError(
            f"{directory} has a checkpoint of step {saved[-1]}, which is beyond steps={steps}. For "
            "a new run, save to another directory. To go back, call `checkpoints.rollback(step)`. "
            "For a run in stages, begin with `state = checkpoints.resume(state)`, and call `fit` "
            "only `if state.step < steps`."
        )
    start = max([given, *saved])
    positions = checkpoints.positions(start) if start in saved else []
    if newest and newest.step >= least:
        state = newest.place(replacing=state if donate else None)
    return RunStart(state, positions)


def _take_directory(checkpoints: Checkpoints, step: int) -> None:
    """Locks the directory, and tries writing to it."""
    checkpoints.wait()
    checkpoints._seen = None  # What other jobs have saved until now is this run's past.
    with contextlib.ExitStack() as held:
        draft, _ = checkpoints._begin(step, held)
        _writing.is_shared(draft)
        _writing.on_first("ending the trial write", draft.discard)
