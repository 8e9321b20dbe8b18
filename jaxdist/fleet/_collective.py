"""The collective transpilers: each joins the workers and builds a trainer with one strategy."""

from typing import TYPE_CHECKING, ClassVar

from jaxdist.fleet import _roles, _train_program
from jaxdist.fleet._train_program import Startup, TrainProgram

if TYPE_CHECKING:
    from jaxdist.states import TrainState
    from jaxdist.training import DataParallel


class Collective:
    """What the transpilers share."""

    _averages_weights: ClassVar[bool] = False
    _needs_peers: ClassVar[bool] = True

    def __init__(self, nrings: int = 2) -> None:
        self.nrings = nrings

    def transpile(
        self,
        startup_program: Startup,
        main_program: TrainProgram | None,
        rank: int,
        endpoints: _roles.Endpoints,
        current_endpoint: str,
        wait_port: object = True,
    ) -> tuple["DataParallel", "TrainState"]:
        """Joins the workers, builds the model, and returns `(trainer, state)`.

        Every worker calls it, before other use of JAX or after `init`. All start from rank 0's
        weights.

        Args:
            startup_program: A function without arguments that returns the model.
            main_program: The loss and the optimizer.
            rank: This worker's number, from 0.
            endpoints: A `HOST:PORT` for each worker, as a list or with commas between. Rank 0
                listens on the first, and the others are only counted.
            current_endpoint: This worker's, which must be among them.
            wait_port: Unused: joining always waits, for `JAXDIST_TIMEOUT` or 600 seconds.

        Raises:
            ValueError: There are too few endpoints, or `rank` or `current_endpoint` does not fit
                them. Nothing has been opened.
            TimeoutError: A worker did not join.
        """
        from jaxdist import sync  # It loads optax.

        role = self._role(rank, _roles.endpoint_list("endpoints", endpoints), current_endpoint)
        build, main = _train_program.checked(startup_program, main_program)
        _roles.init(role)
        strategy = sync.LocalSGD() if self._averages_weights else sync.GradAllReduce()
        return _train_program.start(build(), main, strategy)

    def _role(self, rank: int, endpoints: list[str], current_endpoint: str) -> _roles.RoleMaker:
        if self._needs_peers and len(endpoints) < 2:
            raise ValueError(
                f"{type(self).__name__} needs more than one endpoint, but got {endpoints}. List "
                "one for each worker; for the devices of one process, use "
                "collective_mode='single_process_multi_thread' or `jaxdist.DataParallel`."
            )
        if current_endpoint not in endpoints:
            raise ValueError(
                f"current_endpoint {current_endpoint!r} is not among the endpoints {endpoints}. "
                "Pass this worker's own."
            )
        if not 0 <= rank < len(endpoints):
            raise ValueError(
                f"rank is {rank}, but with the endpoints {endpoints} it must be from 0 to "
                f"{len(endpoints) - 1}."
            )
        return _roles.UserDefinedRoleMaker(rank, worker_endpoints=endpoints)


class GradAllReduce(Collective):
    """Averages gradients before the optimizer, with `jaxdist.GradAllReduce()`.

    Args:
        nrings: Unused: XLA chooses the channels.
    """


class LocalSGD(Collective):
    """Averages weights after every step, with `jaxdist.LocalSGD(period=1)`.

    Args:
        nrings: Unused: XLA chooses the channels. It is not the period.
    """

    _averages_weights = True


class SingleProcessMultiThread(Collective):
    """Like `GradAllReduce`, but one endpoint is enough: then this process's devices train alone."""

    _needs_peers = False
