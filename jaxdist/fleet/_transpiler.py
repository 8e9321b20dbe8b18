"""`DistributeTranspiler`: chooses a collective transpiler by a config."""

import dataclasses
from typing import TYPE_CHECKING

from jaxdist.fleet import _collective, _roles
from jaxdist.fleet._train_program import Startup, TrainProgram

if TYPE_CHECKING:
    from jaxdist.states import TrainState
    from jaxdist.training import DataParallel

_MODES = {
    "grad_allreduce": _collective.GradAllReduce,
    "local_sgd": _collective.LocalSGD,
    "single_process_multi_thread": _collective.SingleProcessMultiThread,
}


@dataclasses.dataclass(kw_only=True)
class DistributeTranspilerConfig:
    """Settings of a `DistributeTranspiler`, given as keywords or assigned afterwards.

    Attributes:
        mode: `"collective"`, the only one.
        collective_mode: `"grad_allreduce"`, `"local_sgd"` or `"single_process_multi_thread"`.
        nccl_comm_num: Unused: XLA chooses the channels.
        wait_port: Unused: joining always waits for all workers.
    """

    mode: str = "collective"
    collective_mode: str | None = None
    nccl_comm_num: int = 1
    wait_port: bool = True


class DistributeTranspiler:
    """Turns a program for one device into a trainer for all workers.

    Examples:
        >>> import numpy as np, optax
        >>> main = TrainProgram(lambda w, y, key: (w - y) ** 2, optax.sgd(0.5))
        >>> config = DistributeTranspilerConfig(collective_mode="single_process_multi_thread")
        >>> trainer, state = DistributeTranspiler(config).transpile(
        ...     0, main, trainers="127.0.0.1:6174", startup_program=lambda: 0.0
        ... )
        >>> state, metrics = trainer.step(state, np.arange(8.0))
        >>> round(float(trainer.model(state)), 5)
        3.5
    """

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = DistributeTranspilerConfig() if config is None else config

    def transpile(
        self,
        trainer_id: int,
        program: TrainProgram | None = None,
        pservers: str = "127.0.0.1:6174",
        trainers: _roles.Endpoints | int = 1,
        sync_mode: bool = True,
        startup_program: Startup = None,
        current_endpoint: str = "127.0.0.1:6174",
    ) -> tuple["DataParallel", "TrainState"]:
        """Joins the workers and returns `(trainer, state)`. See `collective.GradAllReduce`.

        Args:
            trainer_id: This worker's number, from 0.
            program: The loss and the optimizer.
            pservers: Unused: it is for parameter servers.
            trainers: A `HOST:PORT` for each worker, as a list or with commas between.
            sync_mode: Unused: it is for parameter servers.
            startup_program: A function without arguments that returns the model.
            current_endpoint: This worker's, which must be among `trainers`.

        Raises:
            ValueError: The mode is unknown, or the rank and the endpoints do not fit it.
        """
        if self.config.mode != "collective":
            raise ValueError(
                f"config.mode is {self.config.mode!r}, but jaxdist has only 'collective'. In place "
                "of parameter servers, use `jaxdist.DataParallel(..., shard_optimizer=True)`."
            )
        if (mode := self.config.collective_mode) not in _MODES:
            raise ValueError(f"config.collective_mode is {mode!r}. Choose one of {list(_MODES)}.")
        endpoints = _roles.endpoint_list("trainers", trainers)
        transpiler = _MODES[mode]()
        return transpiler.transpile(
            startup_program, program, trainer_id, endpoints, current_endpoint
        )
