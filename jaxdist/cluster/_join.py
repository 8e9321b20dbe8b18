"""Connecting the processes of a job, within a deadline and on the right addresses and GPUs."""

import concurrent.futures
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from jaxdist._compat import cluster as compat
from jaxdist.cluster import health
from jaxdist.cluster._gather import gather_before_backend
from jaxdist.cluster._spec import ClusterSpec
from jaxdist.cluster.health import Fault, FaultLog
from jaxdist.cluster.host import gpus, network

# JAX's own deadlines abort the process and explain little, so they come this long after ours.
_BACKSTOP_SECONDS = 30
_POLL_SECONDS = 0.02
_PLACE_TAKEN = "JAXDIST_JOINED"

_joined: ClusterSpec | None = None


def join(cluster: ClusterSpec, timeout: float, *, share_gpus: bool) -> None:
    """Joins a job of several processes. It starts no backend."""
    global _joined
    interface = _interface(cluster.interface)
    coordinator = network.dialled_address(str(cluster.coordinator), interface)
    network.bypass_proxy(coordinator)
    options = {
        "coordinator_address": coordinator,
        "num_processes": cluster.size,
        "process_id": cluster.rank,
        "cluster_detection_method": "deactivate",
    }
    route = None
    if cluster.rank == 0:
        _coordinate(cluster, network.listening_address(coordinator, interface), timeout, options)
    else:
        route = _await_coordinator(coordinator, timeout)
        _connect(timeout, **options)
    _joined = cluster
    os.environ[_PLACE_TAKEN] = repr(cluster)
    health.current(timeout)
    _confine_collectives(cluster.rank, route, interface)
    _share_gpus(cluster, wanted=share_gpus)


def join_detected(timeout: float, local_device_ids: int | Sequence[int] | None) -> None:
    """Joins the TPU pod or Kubernetes job that JAX finds. It starts no backend."""
    interface = _interface(None)

    def dialled(coordinator: str, size: int) -> str:
        if size == 1:
            return network.on_loopback(coordinator)
        return network.dialled_address(coordinator, interface)

    with compat.addresses(dialled, lambda address: network.listening_address(address, interface)):
        _connect(timeout, local_device_ids=local_device_ids)
    if not (watchdog := health.current(timeout)):
        network.confine_nccl(address=network.LOOPBACK)
        return
    rank, coordinator = watchdog.store.rank, watchdog.store.coordinator
    route = _await_coordinator(dialled(coordinator, watchdog.store.size), timeout) if rank else None
    _confine_collectives(rank, route, interface)


def _interface(chosen: str | None) -> str | None:
    if interface := chosen or os.environ.get("JAXDIST_INTERFACE") or None:
        network.require_interface(interface)
    return interface


def _confine_collectives(rank: int, route: tuple[str, str] | None, interface: str | None) -> None:
    routes = gather_before_backend("routes", route)
    address = None if interface else network.reachable_address(rank, routes)
    compat.bind_gloo(address=address, interface=interface)
    network.confine_nccl(address=address, interface=interface)


def own_address() -> str:
    """Returns the IP address at which peers find this process. Every process calls it."""
    store = compat.open_store()
    assert store is not None
    interface = _interface(_joined.interface if _joined else None)
    coordinator = network.dialled_address(store.coordinator, interface)
    routes = gather_before_backend(
        "own routes", network.route_to(coordinator) if store.rank else None
    )
    if interface:
        return network.address_on(interface)
    return network.reachable_address(store.rank, routes)


def launched_as() -> ClusterSpec | None:
    """Returns the place that a launcher gave this process.

    A rank's own children, such as a data loader's workers, inherit its environment and may import
    its script again. They have no place: joining as the same rank would abort the job.
    """
    cluster = ClusterSpec.from_environment()
    return None if repr(cluster) == os.environ.get(_PLACE_TAKEN) and not _joined else cluster


def require_joined(cluster: ClusterSpec) -> None:
    """Raises unless `cluster` is the job that this process is already in."""
    store = compat.open_store()
    rank, size = (store.rank, store.size) if store else (0, 1)
    elsewhere = _joined is not None and _joined.coordinator != cluster.coordinator
    if elsewhere or (rank, size) != (cluster.rank, cluster.size):
        where = f" at {_joined.coordinator}" if _joined else ""
        raise RuntimeError(
            f"This process is already rank {rank} of {size}{where}, and cannot also be {cluster}. "
            "Start a new process for another job."
        )


def _connect(timeout: float, **options: Any) -> None:
    """Calls `jax.distributed.initialize` on a thread, since nothing can interrupt it."""
    import jax

    backstop = math.ceil(timeout) + _BACKSTOP_SECONDS
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def call() -> None:
        try:
            jax.distributed.initialize(
                initialization_timeout=backstop,
                heartbeat_timeout_seconds=backstop,
                shutdown_timeout_seconds=backstop,
                **options,
            )
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, name="jaxdist_connect", daemon=True).start()
    while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
        _leave_if_a_peer_is_gone()
    outcome.result()
    # JAX installs a SIGTERM handler behind Python's back, which only writes a log line.
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _coordinate(
    cluster: ClusterSpec, listening: str, timeout: float, options: dict[str, Any]
) -> None:
    try:
        with compat.roll_call(math.ceil(timeout)):
            _connect(timeout, coordinator_bind_address=listening, **options)
    except TimeoutError:
        late = f"did not join at {listening} within {timeout:g} s"
        listed = Fault((), f'the ranks listed above as "timed out task names" {late}')
        raise _absence(Fault((1,), late) if cluster.size == 2 else listed) from None


def _await_coordinator(coordinator: str, timeout: float) -> tuple[str, str]:
    """Polls, because gRPC backs off for a second or more after a refused connection."""
    deadline = time.monotonic() + timeout
    pause = _POLL_SECONDS
    while (route := network.route_to(coordinator)) is None:
        _leave_if_a_peer_is_gone()
        if time.monotonic() > deadline:
            raise _absence(Fault((0,), f"did not answer at {coordinator} within {timeout:g} s"))
        time.sleep(pause)
        pause = min(1.05 * pause, 0.5)
    return route


def _absence(fault: Fault) -> TimeoutError:
    if log := FaultLog.of_launcher():
        log.add("verdict", fault)
    advice = (
        "Check that every process was started, with the same coordinator and size, and that no "
        "firewall lies between them; or raise `timeout`."
    )
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        advice += (
            " If torchrun has lost the host of rank 0, it may still give out that address: start "
            "it with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
        )
    return TimeoutError(f"{fault}. {advice}")


def _leave_if_a_peer_is_gone() -> None:
    log = FaultLog.of_launcher()
    if log and (fault := log.first("notice")):
        log.add("verdict", fault)
        os._exit(1)  # A normal exit would wait for the connection.


def _share_gpus(cluster: ClusterSpec, *, wanted: bool) -> None:
    """Divides GPUs among the ranks that see the very same ones, whichever launcher began them."""
    visible = gpus.visible_gpus() if wanted else []
    # Under Slurm every task may call its own GPU "0", so the UUIDs are compared as well.
    view = [socket.gethostname(), gpus.installed_gpus(), visible] if visible else None
    order = cluster.rank if cluster.local_rank is None else cluster.local_rank
    everyone = enumerate(gather_before_backend("gpus", [view, order]))
    rivals = sorted((place, rank) for rank, (theirs, place) in everyone if theirs == view)
    if visible and len(rivals) > 1:
        position = rivals.index((order, cluster.rank))
        gpus.select(gpus.share(range(len(visible)), position, len(rivals)))
