"""How each launcher's environment variables describe a process's place in its job."""

import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxdist.cluster.host import ancestry
from jaxdist.cluster.host.network import LOOPBACK, join_address, on_loopback, split_address

Environment = Mapping[str, str]

_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_PORT = "JAX_COORDINATOR_PORT"
# These launchers number their processes, but do not say enough for them to meet.
_OTHER_RANKS = (
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
    "HOROVOD_RANK",
    "JAX_PROCESS_ID",
    "JSM_NAMESPACE_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "PMIX_RANK",
    "PMI_ID",
)


class Membership(NamedTuple):
    """The fields of a `ClusterSpec`, not yet checked."""

    rank: int
    size: int
    coordinator: str | None
    local_rank: int | None


class Launcher(NamedTuple):
    name: str
    markers: tuple[str, ...]  # The variables that give it away.
    read: Callable[[Environment], Membership | None]


def without_blanks(environ: Environment) -> Environment:
    return {name: value.strip() for name, value in environ.items() if value.strip()}


def find_launcher(env: Environment) -> Launcher | None:
    """Returns the innermost launcher. Raises if there is an unknown one."""
    for launcher in _LAUNCHERS:
        if all(marker in env for marker in launcher.markers):
            return launcher
    for name in _OTHER_RANKS:
        if env.get(name, "0") != "0":
            raise ValueError(
                f"{name}={env[name]} shows that this process is one of several, but jaxdist does "
                "not know their launcher, and each would train alone. Set JAX_PROCESS_ID, "
                f"JAX_NUM_PROCESSES and {_ADDRESS}, or pass `initialize` a ClusterSpec; "
                "ClusterSpec(0, 1) runs alone."
            )
    return None


def paddles_gpus() -> list[int] | None:
    """Returns the GPUs that Paddle's launcher chose for this process, among those visible."""
    env = without_blanks(os.environ)
    chosen = env.get("FLAGS_selected_gpus")
    if not chosen or ((launcher := find_launcher(env)) and launcher.read is not _paddle):
        return None
    if not re.fullmatch(r"\d+(\s*,\s*\d+)*", chosen):
        raise ValueError(f"FLAGS_selected_gpus is {chosen!r}. Give GPU numbers, such as 0,1.")
    return [int(number) for number in chosen.split(",")]


def _number(env: Environment, *names: str) -> int:
    """Returns the first of these variables that is set."""
    name = next((name for name in names if name in env), names[0])
    if not env[name].isdecimal():
        raise ValueError(f"{name} is {env[name]!r}, which is no whole number.")
    return int(env[name])


def _optional(env: Environment, *names: str) -> int | None:
    return _number(env, *names) if any(name in env for name in names) else None


def _coordinator(
    env: Environment,
    size: int,
    *,
    one_host: bool,
    host: Callable[[], str],
    port: Callable[[], int],
) -> str | None:
    """Returns the launcher's `host` and `port`, as far as JAX's own variables leave them open."""
    if size == 1:
        return None
    address = env.get(_ADDRESS)
    if address is None:
        address = join_address(LOOPBACK if one_host else host(), _optional(env, _PORT) or port())
    elif _PORT in env and not re.search(r":\d+$", address):
        address = f"{address}:{_number(env, _PORT)}"
    return on_loopback(address) if one_host else address


def _port_of_job(env: Environment, *identity: object) -> int:
    """Returns a port that a job's ranks agree on unaided, below those that kernels hand out."""
    job = "/".join(map(str, identity))
    return _optional(env, "MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000


def _jaxdist(env: Environment) -> Membership:
    rank, size = _number(env, "JAXDIST_RANK"), _number(env, "JAXDIST_SIZE")
    coordinator = env["JAXDIST_COORDINATOR"] if size > 1 else None
    return Membership(rank, size, coordinator, _optional(env, "JAXDIST_LOCAL_RANK"))


def _torchrun(env: Environment) -> Membership:
    def port() -> int:
        master = _number(env, "MASTER_PORT")
        if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return master
        # torchrun's own store holds MASTER_PORT. Its neighbours may be taken too: by outgoing
        # connections if the kernel chose it, or by the next job if a person did.
        return 10000 + master % 10000 + (10000 if master // 10000 == 1 else 0)

    rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    one_host = _optional(env, "LOCAL_WORLD_SIZE") == size
    address = _coordinator(env, size, one_host=one_host, host=lambda: env["MASTER_ADDR"], port=port)
    return Membership(rank, size, address, _optional(env, "LOCAL_RANK"))


def _paddle(env: Environment) -> Membership:
    endpoints = re.findall(r"[^,\s]+", env.get("PADDLE_TRAINER_ENDPOINTS", ""))
    size = _optional(env, "PADDLE_TRAINERS_NUM") or len(endpoints) or 1
    if endpoints and len(endpoints) != size:
        raise ValueError(
            f"PADDLE_TRAINERS_NUM is {size}, but PADDLE_TRAINER_ENDPOINTS lists {len(endpoints)}."
        )

    def first() -> tuple[str, int]:
        if endpoints:
            return split_address(endpoints[0])
        return split_address(env.get("PADDLE_MASTER") or env["PADDLE_TRAINER_ENDPOINTS"])

    one_host = len({endpoint.rpartition(":")[0] for endpoint in endpoints}) == 1
    address = _coordinator(
        env, size, one_host=one_host, host=lambda: first()[0], port=lambda: first()[1]
    )
    local_rank = _optional(env, "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE")
    return Membership(_number(env, "PADDLE_TRAINER_ID"), size, address, local_rank)


def _unknown_host(flag: str) -> ValueError:
    return ValueError(
        f"It does not say where rank 0 runs. Add `{flag} {_ADDRESS}=HOST:PORT` to mpirun, with "
        "that host and a free port."
    )


def _open_mpi(env: Environment) -> Membership:
    def host() -> str:
        # Up to version 4 it names mpirun's host, as in `17.0;tcp://10.0.0.1,10.1.0.1:34911`.
        uri = env.get("OMPI_MCA_orte_hnp_uri", "")
        found = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", uri)
        if name := env.get("MASTER_ADDR") or (found and (found[1] or found[2])):
            return name
        raise _unknown_host("-x")

    def port() -> int:
        names = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
        return _port_of_job(env, *(env.get(name, "") for name in names))

    rank, size = _number(env, "OMPI_COMM_WORLD_RANK"), _number(env, "OMPI_COMM_WORLD_SIZE")
    one_host = _optional(env, "OMPI_COMM_WORLD_LOCAL_SIZE") == size
    address = _coordinator(env, size, one_host=one_host, host=host, port=port)
    return Membership(rank, size, address, _optional(env, "OMPI_COMM_WORLD_LOCAL_RANK"))


def _mpich(env: Environment) -> Membership | None:
    if _srun_set_pmi(env):
        return _slurm(env)
    rank, size = _number(env, "PMI_RANK"), _number(env, "PMI_SIZE")
    nodes = env.get("SLURM_JOB_NODELIST") or env.get("SLURM_STEP_NODELIST")
    local_size = _optional(env, "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE")
    one_host = local_size == size if local_size else bool(nodes and _is_one_node(nodes))

    def host() -> str:
        if name := env.get("MASTER_ADDR") or (nodes and _first_node(nodes)):
            return name
        raise _unknown_host("-genv")

    def port() -> int:
        # mpiexec gives a job no id, but all of a host's ranks descend from one of its processes.
        job = ancestry.starter_without("PMI_RANK") if one_host else env.get("SLURM_JOB_ID")
        return _number(env, "MASTER_PORT") if job is None else _port_of_job(env, job)

    address = _coordinator(env, size, one_host=one_host, host=host, port=port)
    return Membership(rank, size, address, _optional(env, "MPI_LOCALRANKID", "PMI_LOCAL_RANK"))


def _srun_set_pmi(env: Environment) -> bool:
    """Whether the variables come from `srun --mpi=pmi2`, and not from an mpiexec under Slurm."""
    slurms = env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS")
    pmis = env["PMI_RANK"], env.get("PMI_SIZE", slurms[1])
    return "SLURM_STEP_NODELIST" in env and "MPI_LOCALNRANKS" not in env and slurms == pmis


def _slurm(env: Environment) -> Membership | None:
    rank = _number(env, "SLURM_PROCID")
    # What is typed into the shell of `srun --pty` runs once, whatever the number of tasks. The
    # variable alone does not show that, since an srun that is typed there passes it on.
    if "SLURM_PTY_PORT" in env and rank == 0:
        task = _optional(env, "SLURM_TASK_PID")
        if task is None or not ancestry.is_run_by(task):
            return None
    size = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    nodes = env["SLURM_STEP_NODELIST"]
    address = _coordinator(
        env,
        size,
        one_host=_is_one_node(nodes),
        host=lambda: _first_node(nodes),
        port=lambda: _port_of_job(env, env.get("SLURM_JOB_ID", ""), env.get("SLURM_STEP_ID", "")),
    )
    return Membership(rank, size, address, _optional(env, "SLURM_LOCALID"))


def _first_node(nodes: str) -> str:
    """Returns `rack1n07` for `rack[1-2]n[07,09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _is_one_node(nodes: str) -> bool:
    return _first_node(nodes) == re.sub(r"[\[\]]", "", nodes)


def _kubeflow(env: Environment) -> Membership:
    rank, size = _number(env, "JAX_PROCESS_ID"), _number(env, "JAX_NUM_PROCESSES")
    address = _coordinator(
        env, size, one_host=False, host=lambda: env[_ADDRESS], port=lambda: _number(env, _PORT)
    )
    return Membership(rank, size, address, None)


def _jax_job(env: Environment) -> Membership:
    """Kubeflow's JAXJob gives the same variables no prefix, and the host without its port."""
    rank, size = _number(env, "PROCESS_ID"), _number(env, "NUM_PROCESSES")
    given = env["COORDINATOR_ADDRESS"]
    has_port = re.fullmatch(r"(\[.*\]|[^:]*):\d+", given)
    address = _coordinator(
        env,
        size,
        one_host=False,
        host=lambda: split_address(given)[0] if has_port else given,
        port=lambda: split_address(given)[1] if has_port else _number(env, "COORDINATOR_PORT"),
    )
    return Membership(rank, size, address, None)


# The earlier ones often run inside the later ones.
_LAUNCHERS = (
    Launcher("`jaxdist launch`", ("JAXDIST_RANK",), _jaxdist),
    Launcher("torchrun", ("RANK", "WORLD_SIZE"), _torchrun),
    Launcher("Paddle's launcher", ("PADDLE_TRAINER_ID",), _paddle),
    Launcher("Open MPI", ("OMPI_COMM_WORLD_RANK",), _open_mpi),
    Launcher("MPICH or Intel MPI", ("PMI_RANK",), _mpich),
    # Only srun sets a step's nodes. A batch script has SLURM_NTASKS too, yet runs once.
    Launcher("Slurm's srun", ("SLURM_PROCID", "SLURM_STEP_NODELIST"), _slurm),
    Launcher("Kubeflow", ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES"), _kubeflow),
    Launcher("Kubeflow's JAXJob", ("PROCESS_ID", "NUM_PROCESSES", "COORDINATOR_ADDRESS"), _jax_job),
)
