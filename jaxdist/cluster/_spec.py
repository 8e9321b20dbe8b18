"""A process's place in its job."""

import dataclasses
import os
from collections.abc import Mapping

from jaxdist.cluster import _environment
from jaxdist.cluster.host.network import split_address


@dataclasses.dataclass(frozen=True)
class ClusterSpec:
    """One process's place in a job.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes on all hosts together.
        coordinator: `HOST:PORT`, where rank 0 listens. A job of one process needs none.
        local_rank: This process's number on its host, which decides its share of the GPUs.
            By default the processes of a host take their shares in the order of their ranks.
        interface: The network interface that carries gradients, such as `"ib0"`. By default it
            is `JAXDIST_INTERFACE`, or else the one that leads to the coordinator.

    Examples:
        >>> ClusterSpec(1, 2, "node0:29400")
        ClusterSpec(rank=1, size=2, coordinator='node0:29400', local_rank=None, interface=None)
    """

    rank: int
    size: int
    coordinator: str | None = None
    local_rank: int | None = None
    interface: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        local_rank = 0 if self.local_rank is None else self.local_rank
        for name, value in (("size", self.size), ("rank", self.rank), ("local_rank", local_rank)):
            if not isinstance(value, int) or isinstance(value, bool):
                raise TypeError(f"{name} must be an int, not {value!r}.")
            if self.size < 1:
                raise ValueError(f"size must be at least 1, not {self.size}.")
            if name != "size" and not 0 <= value < self.size:
                raise ValueError(
                    f"{name} is {value}, but in a job of size {self.size} it must be from 0 to "
                    f"{self.size - 1}."
                )
        if self.coordinator is not None:
            split_address(self.coordinator)
        elif self.size > 1:
            raise ValueError(
                f"A job of {self.size} processes needs a coordinator: HOST:PORT on rank 0's host."
            )

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] | None = None) -> "ClusterSpec | None":
        """Reads the variables that a launcher has set. No host is contacted.

        It tries `jaxdist launch`, torchrun, Paddle, Open MPI, MPICH or Intel MPI, Slurm and
        Kubeflow in that order, since the earlier ones often run inside the later ones.

        Returns:
            The spec, or None if no launcher started this process.

        Raises:
            ValueError: The variables are incomplete, or are those of an unknown launcher.

        Examples:
            >>> spec = ClusterSpec.from_environment(
            ...     {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
            ... )
            >>> spec.rank, spec.size, spec.coordinator
            (3, 4, 'node0:29500')
        """
        env = _environment.without_blanks(os.environ if environ is None else environ)
        if (launcher := _environment.find_launcher(env)) is None:
            return None
        try:
            place = launcher.read(env)
            return cls(*place) if place else None
        except KeyError as error:
            problem = f"{error.args[0]} is not set."
        except ValueError as error:
            problem = str(error)
        raise ValueError(
            f"{' and '.join(launcher.markers)} in the environment suggest {launcher.name}, but the "
            f"rest does not fit. {problem}"
        )
