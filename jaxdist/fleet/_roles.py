"""Who this worker is: role makers, `init`, and the barrier for workers that have not joined."""

import enum
import os
import re
from collections.abc import Sequence

from jaxdist import cluster
from jaxdist._compat import cluster as compat
from jaxdist.cluster import ClusterSpec
from jaxdist.cluster.host import network
from jaxdist.fleet import _markers

Endpoints = str | Sequence[str]

_NO_SERVERS = (
    "jaxdist has no parameter servers. Make every process a worker (Role.WORKER), and use "
    "`jaxdist.DataParallel(..., shard_optimizer=True)` to spread the optimizer's state over them."
)
# Stands in where only the rank and the size are wanted. Nothing connects to it.
_NO_COORDINATOR = "unused.invalid:1"


class Role(enum.IntEnum):
    """What a process does. Only `WORKER` is accepted: there are no parameter servers."""

    WORKER = 1
    SERVER = 2


def endpoint_list(name: str, endpoints: object) -> list[str]:
    """Returns the endpoints of a list or of a comma-separated string."""
    if isinstance(endpoints, str):
        return re.findall(r"[^,\s]+", endpoints)
    if not isinstance(endpoints, list | tuple) or not all(isinstance(e, str) for e in endpoints):
        raise ValueError(
            f"{name} must be a list of HOST:PORT strings, or one string of them with commas "
            f"between, not {endpoints!r}."
        )
    return [endpoint.strip() for endpoint in endpoints]


class RoleMaker:
    """A worker's place among the workers. Making one contacts nobody."""

    def __init__(self, rank: int, size: int) -> None:
        ClusterSpec(rank, size, _NO_COORDINATOR)  # Checks the numbers.
        self._rank, self._size = rank, size

    def worker_index(self) -> int:
        """Returns this worker's number, from 0."""
        return self._rank

    def worker_num(self) -> int:
        """Returns the number of workers."""
        return self._size

    def is_first_worker(self) -> bool:
        """Returns whether this is worker 0."""
        return self._rank == 0

    def _cluster(self) -> ClusterSpec | None:
        """Returns the job to join, or None for the one that the launcher describes."""
        return None


class UserDefinedRoleMaker(RoleMaker):
    """A place that is given by hand.

    Args:
        current_id: This worker's number, from 0.
        role: `Role.WORKER`.
        worker_num: The number of workers. By default that of `worker_endpoints`, or else 1.
        server_endpoints: The first is the coordinator: a free `HOST:PORT` on worker 0's host.
            The others are unused, and one worker needs none.
        worker_endpoints: One for each worker. Without `server_endpoints`, the first is the
            coordinator.
        is_collective: Unused: training is always collective.
        init_gloo: Unused: the workers can always meet.

    Examples:
        >>> role = UserDefinedRoleMaker(1, Role.WORKER, 4, ["node0:29400"])
        >>> role.worker_index(), role.worker_num()
        (1, 4)
    """

    def __init__(
        self,
        current_id: int = 0,
        role: Role = Role.WORKER,
        worker_num: int | None = None,
        server_endpoints: Endpoints | None = None,
        *,
        worker_endpoints: Endpoints | None = None,
        is_collective: bool = False,
        init_gloo: bool = False,
    ) -> None:
        if role != Role.WORKER:
            raise ValueError(f"role is {role!r}, but {_NO_SERVERS}")
        workers = endpoint_list("worker_endpoints", worker_endpoints or [])
        size = (len(workers) or 1) if worker_num is None else worker_num
        if workers and len(workers) != size:
            raise ValueError(f"worker_num is {size!r}, but worker_endpoints lists {len(workers)}.")
        try:
            super().__init__(current_id, size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"current_id={current_id!r}, worker_num={size!r}: {error}") from None
        self._endpoints = endpoint_list("server_endpoints", server_endpoints or []) or workers
        self._one_host = len({worker.rpartition(":")[0] for worker in workers}) == 1

    def _cluster(self) -> ClusterSpec:
        if self._size == 1:
            return ClusterSpec(0, 1)
        if not self._endpoints:
            raise ValueError(
                f"{self._size} workers need a coordinator. Give the role maker "
                'server_endpoints=["HOST:PORT"], with worker 0\'s host and a free port.'
            )
        first = self._endpoints[0]
        return ClusterSpec(
            self._rank, self._size, network.on_loopback(first) if self._one_host else first
        )


class PaddleCloudRoleMaker(RoleMaker):
    """The place that Paddle's launcher, or any other that `jaxdist.initialize` knows, has given.

    Without a launcher it is worker 0 of 1.

    Args:
        is_collective: Unused: training is always collective.
    """

    def __init__(self, is_collective: bool = False) -> None:
        if (role := os.environ.get("TRAINING_ROLE") or "TRAINER") != "TRAINER":
            raise ValueError(f"TRAINING_ROLE is {role!r}, but {_NO_SERVERS}")
        names = ("JAXDIST_COORDINATOR", "JAX_COORDINATOR_ADDRESS")
        launched = ClusterSpec.from_environment(os.environ | dict.fromkeys(names, _NO_COORDINATOR))
        super().__init__(*((launched.rank, launched.size) if launched else (0, 1)))


_role: RoleMaker | None = None


def init(
    role_maker: RoleMaker | None = None,
    is_collective: bool = False,
    *,
    timeout: float | None = None,
    auto_detect: bool = False,
) -> None:
    """Joins the other workers through `jaxdist.initialize`, so call it before other use of JAX.

    One worker opens no port. A process that has already joined, in the same place, stays as it is.

    Args:
        role_maker: By default a `PaddleCloudRoleMaker`.
        is_collective: Unused: training is always collective.
        timeout: The seconds to wait for a peer, as for `jaxdist.initialize`.
        auto_detect: If neither a role nor a launcher gives the place, lets JAX look for a TPU pod
            or a Kubernetes job. A TPU pod needs it.

    Examples:
        >>> init(UserDefinedRoleMaker(current_id=0, role=Role.WORKER, worker_num=1))
        >>> worker_index(), worker_num()
        (0, 1)
    """
    global _role
    role = PaddleCloudRoleMaker() if role_maker is None else _checked(role_maker)
    store = compat.open_store()
    # A launcher may have chosen another coordinator than the role's for the very same job.
    joined = store is not None and (store.rank, store.size) == (role._rank, role._size)
    cluster.initialize(
        None if joined else role._cluster(), timeout=timeout, auto_detect=auto_detect
    )
    _role = role


def _checked(role_maker: RoleMaker) -> RoleMaker:
    if not isinstance(role_maker, RoleMaker):
        raise TypeError(
            f"role_maker is {role_maker!r}. Pass a UserDefinedRoleMaker() or a "
            "PaddleCloudRoleMaker()."
        )
    return role_maker


def _current() -> RoleMaker:
    """Returns the place in the job that was joined, or else `init`'s, or else the launcher's."""
    if store := compat.open_store():
        import jax

        # On a TPU pod the two differ, and training goes by JAX's number.
        return RoleMaker(
            jax.process_index() if compat.backend_started() else store.rank, store.size
        )
    return _role or PaddleCloudRoleMaker()


def worker_index() -> int:
    """Returns this worker's number, from 0. Before `init`, it is the one that the launcher gave."""
    return _current().worker_index()


def worker_num() -> int:
    """Returns the number of workers, which counts processes and not devices."""
    return _current().worker_num()


def check_all_trainers_ready(
    ready_path: str | os.PathLike[str],
    epoch: int | str,
    *,
    timeout: float | None = None,
    role_maker: RoleMaker | None = None,
) -> None:
    """Returns once every worker has called it with this folder and epoch. It needs no `init`.

    Each worker writes `ready.<epoch>.<rank>.done`. The files stay, and those of an earlier run
    do not count. One worker alone writes nothing. Workers that have joined can use
    `jaxdist.barrier`.

    Args:
        ready_path: A folder that all workers have mounted. It is made if need be.
        epoch: Tells this meeting from others in the folder.
        timeout: In seconds. The default is `JAXDIST_TIMEOUT`, or 600.
        role_maker: This worker's place. By default `worker_index()` of `worker_num()`.

    Raises:
        TimeoutError: Names the missing ranks.
    """
    role = _current() if role_maker is None else _checked(role_maker)
    _markers.file_barrier(ready_path, str(epoch), role.worker_index(), role.worker_num(), timeout)
