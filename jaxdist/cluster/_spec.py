"""A process's place in its job, and how each launcher's environment describes it."""

import dataclasses
import os
import re
import zlib
from collections.abc import Mapping

from jaxdist.cluster.host.network import LOOPBACK, join_address, split_address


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
        """Reads the variables of `jaxdist launch`, torchrun, Paddle, Open MPI or Slurm.

        They are tried in that order, since the earlier ones often run inside the later ones.
        No host is contacted.

        Returns:
            The spec, or None if no launcher started this process.

        Examples:
            >>> spec = ClusterSpec.from_environment(
            ...     {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
            ... )
            >>> spec.rank, spec.size, spec.coordinator
            (3, 4, 'node0:29500')
        """
        env = {k: v for k, v in (os.environ if environ is None else environ).items() if v.strip()}
        for launcher, markers, read in _LAUNCHERS:
            if all(marker in env for marker in markers):
                try:
                    return read(env)
                except KeyError as error:
                    problem = f"{error.args[0]} is not set."
                except ValueError as error:
                    problem = str(error)
                raise ValueError(
                    f"{' and '.join(markers)} in the environment suggest {launcher}, but the rest "
                    f"does not fit. {problem}"
                )
        return None


_Environment = Mapping[str, str]
_OVERRIDE = "JAX_COORDINATOR_ADDRESS"


def _number(env: _Environment, *names: str) -> int:
    """Returns the first of these variables that is set."""
    name = next((name for name in names if name in env), names[0])
    if not env[name].strip().isdecimal():
        raise ValueError(f"{name} is {env[name]!r}, which is no whole number.")
    return int(env[name])


def _optional(env: _Environment, *names: str) -> int | None:
    return _number(env, *names) if any(name in env for name in names) else None


def _port_of_job(env: _Environment, *identity: str) -> int:
    """Returns a port that a job's ranks agree on unaided, below those that kernels hand out."""
    job = "/".join(env.get(name, "") for name in identity)
    return _optional(env, "MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000


def _jaxdist(env: _Environment) -> ClusterSpec:
    rank, size = _number(env, "JAXDIST_RANK"), _number(env, "JAXDIST_SIZE")
    coordinator = env["JAXDIST_COORDINATOR"] if size > 1 else None
    return ClusterSpec(rank, size, coordinator, _optional(env, "JAXDIST_LOCAL_RANK"))


def _torchrun(env: _Environment) -> ClusterSpec:
    rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    coordinator = env.get(_OVERRIDE)
    if size > 1 and not coordinator:
        one_host = _optional(env, "LOCAL_WORLD_SIZE") == size
        port = _number(env, "MASTER_PORT")
        if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # torchrun's own store holds MASTER_PORT. Its neighbours may be taken too: by outgoing
            # connections if the kernel chose it, or by the next job if a person did.
            port = 10000 + port % 10000 + (10000 if port // 10000 == 1 else 0)
        coordinator = join_address(LOOPBACK if one_host else env["MASTER_ADDR"], port)
    return ClusterSpec(rank, size, coordinator, _optional(env, "LOCAL_RANK"))


def _paddle(env: _Environment) -> ClusterSpec:
    endpoints = re.findall(r"[^,\s]+", env.get("PADDLE_TRAINER_ENDPOINTS", ""))
    size = _optional(env, "PADDLE_TRAINERS_NUM") or len(endpoints) or 1
    if endpoints and len(endpoints) != size:
        raise ValueError(
            f"PADDLE_TRAINERS_NUM is {size}, but PADDLE_TRAINER_ENDPOINTS lists {len(endpoints)}."
        )
    coordinator = env.get(_OVERRIDE)
    if size > 1 and not coordinator:
        if endpoints:
            hosts, ports = zip(*map(split_address, endpoints), strict=True)
            coordinator = join_address(LOOPBACK if len(set(hosts)) == 1 else hosts[0], ports[0])
        else:
            coordinator = env.get("PADDLE_MASTER") or env["PADDLE_TRAINER_ENDPOINTS"]
    local_rank = _optional(env, "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE")
    return ClusterSpec(_number(env, "PADDLE_TRAINER_ID"), size, coordinator, local_rank)


def _open_mpi(env: _Environment) -> ClusterSpec:
    rank, size = _number(env, "OMPI_COMM_WORLD_RANK"), _number(env, "OMPI_COMM_WORLD_SIZE")
    coordinator = env.get(_OVERRIDE)
    if size > 1 and not coordinator:
        one_host = _optional(env, "OMPI_COMM_WORLD_LOCAL_SIZE") == size
        if not one_host and "MASTER_ADDR" not in env:
            raise ValueError(
                "Open MPI does not say where rank 0 runs. Add "
                f"`-x {_OVERRIDE}=HOST:PORT` to mpirun, with its host and a free port."
            )
        port = _port_of_job(env, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
        coordinator = join_address(LOOPBACK if one_host else env["MASTER_ADDR"], port)
    return ClusterSpec(rank, size, coordinator, _optional(env, "OMPI_COMM_WORLD_LOCAL_RANK"))


def _slurm(env: _Environment) -> ClusterSpec:
    rank = _number(env, "SLURM_PROCID")
    size = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    coordinator = env.get(_OVERRIDE)
    if size > 1 and not coordinator:
        nodes = env["SLURM_STEP_NODELIST"].strip()
        # The first node of `rack[1-2]n[07,09],login`: the start of every range, up to a comma.
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
        one_host = first == re.sub(r"[\[\]]", "", nodes)
        port = _port_of_job(env, "SLURM_JOB_ID", "SLURM_STEP_ID")
        coordinator = join_address(LOOPBACK if one_host else first, port)
    return ClusterSpec(rank, size, coordinator, _optional(env, "SLURM_LOCALID"))


_LAUNCHERS = (
    ("`jaxdist launch`", ("JAXDIST_RANK",), _jaxdist),
    ("torchrun", ("RANK", "WORLD_SIZE"), _torchrun),
    ("Paddle's launcher", ("PADDLE_TRAINER_ID",), _paddle),
    ("Open MPI", ("OMPI_COMM_WORLD_RANK",), _open_mpi),
    # Only srun sets a step's nodes. A batch script has SLURM_NTASKS too, yet runs once.
    ("Slurm's srun", ("SLURM_PROCID", "SLURM_STEP_NODELIST"), _slurm),
)
