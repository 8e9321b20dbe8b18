"""Takes steps that stop at the first loss or gradient that is not finite."""

from typing import Any

from jaxdist.states import TrainState
from jaxdist.steps import Details, Guard, Metrics
from jaxdist.training._trainer import DataParallel


class GuardedSteps:
    """The steps of one loop. Once one has halted, neither it nor any later one changes the state.

    The flag goes from step to step on the devices, so the loop need not wait for it.
    `Details.halted` shows it.
    """

    def __init__(self, trainer: DataParallel) -> None:
        self._trainer = trainer
        self._guard: Any = Guard.ON

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics, Details]:
        new, metrics, details, self._guard = self._trainer._step(state, batch, self._guard)
        return new, metrics, details

    def state_at_fault(self, given: TrainState, latest: TrainState) -> TrainState:
        """Returns the last finite state.

        Under a local strategy the other replicas have gone on, so that is the latest one.

        Args:
            given: What the first step that halted was given. It may have been donated.
            latest: What the last step returned.
        """
        return latest if self._trainer.strategy.local else given._holding(latest._buffers)
