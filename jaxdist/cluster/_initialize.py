"""`initialize`: joining the job, if there is one, and setting this process up for training."""

import os
from collections.abc import Sequence

from jaxdist._compat import cluster as compat
from jaxdist.cluster import _backend, _environment, _join, health
from jaxdist.cluster._gather import require_alone
from jaxdist.cluster._spec import ClusterSpec
from jaxdist.cluster.host import gpus, network, tuning

_TOO_LATE = "Call `jaxdist.initialize` before any other use of JAX; in a notebook, restart first."


def initialize(
    cluster: ClusterSpec | None = None,
    *,
    cpu_devices: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    auto_detect: bool = False,
    timeout: float | None = None,
    tune: bool = True,
) -> None:
    """Joins the job that this process was launched in, if any. Call it before other use of JAX.

    With peers, a fault on any rank from here on ends all of them and names that rank. A repeated
    call with the same arguments does nothing.

    Args:
        cluster: This process's place in the job. By default it is read from the environment of
            `jaxdist launch`, torchrun, Paddle, Open MPI, MPICH, Intel MPI, Slurm or Kubeflow;
            without one the process stays alone and opens no port.
        cpu_devices: How many CPU devices this process has.
        local_device_ids: The GPUs of this process, among those visible. By default they are
            those that Paddle's launcher chose, or else an equal share of the host's.
        auto_detect: If no launcher is found, lets JAX look for a TPU pod or a Kubernetes job,
            which queries their metadata services. A TPU pod needs it.
        timeout: The seconds to wait for a peer, in joining and ever after. The default is
            `JAXDIST_TIMEOUT`, or 600.
        tune: Whether to set the allocator and, with peers, the scheduling policy for speed when
            training on CPU. `JAXDIST_TUNE=0` also leaves them alone.

    Raises:
        TimeoutError: A rank did not join.
        OSError: The coordinator's port is taken.
        RuntimeError: JAX is already running, with other devices or in another job.

    Examples:
        >>> import jax
        >>> initialize(tune=False)
        >>> jax.process_index(), jax.process_count()
        (0, 1)
    """
    import jax

    if not isinstance(cluster, ClusterSpec | None):
        raise TypeError(
            f"cluster must be a jaxdist.ClusterSpec, not {cluster!r}. The number of devices is "
            "passed as `cpu_devices=`."
        )
    seconds = health.checked_timeout(timeout)
    _set_cpu_devices(cpu_devices)
    chosen = local_device_ids is not None or "JAX_LOCAL_DEVICE_IDS" in os.environ
    if not chosen and not compat.backend_started():
        local_device_ids = _environment.paddles_gpus()
        chosen = local_device_ids is not None
    _set_gpus(local_device_ids)
    accelerated = gpus.uses_accelerators(jax.config.values["jax_platforms"])
    if tune := tune and tuning.enabled() and not accelerated:
        tuning.keep_freed_memory()

    if jax.distributed.is_initialized():
        if cluster:
            _join.require_joined(cluster)
        if (watchdog := health.current(seconds)) and timeout is not None:
            watchdog.timeout = seconds
        return
    cluster = cluster or _join.launched_as()
    has_peers = cluster.size > 1 if cluster else auto_detect
    if not has_peers:
        require_alone()
        if accelerated:  # NCCL also opens sockets between the GPUs of one process.
            network.confine_nccl(address=network.LOOPBACK)
        return
    if compat.backend_started():
        raise RuntimeError(f"JAX has already started, so this process cannot join. {_TOO_LATE}")
    if tune:
        tuning.stop_preempting()
    if cluster:
        _join.join(cluster, seconds, share_gpus=accelerated and not chosen)
    else:
        _join.join_detected(seconds, local_device_ids)
    if health.current(seconds):
        compat.cache_programs_of_every_rank()
        _backend.start(seconds)


def _set_cpu_devices(count: int | None) -> None:
    import jax

    if count is None:
        return
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise ValueError(f"cpu_devices must be a whole number of at least 1, not {count!r}.")
    if not compat.backend_started():
        jax.config.update("jax_num_cpu_devices", count)
    elif (found := len(jax.local_devices(backend="cpu"))) != count:
        raise RuntimeError(
            f"JAX has already started with {found} CPU device(s), not {count}. {_TOO_LATE}"
        )


def _set_gpus(ids: int | Sequence[int] | None) -> None:
    import jax

    if ids is None:
        return
    ids = [ids] if isinstance(ids, int) else list(ids)
    if not ids or not all(isinstance(index, int) and index >= 0 for index in ids):
        raise ValueError(f"local_device_ids must be GPU numbers such as [0, 1], not {ids!r}.")
    current = jax.config.values["jax_cuda_visible_devices"]
    if compat.backend_started() and current != ",".join(map(str, ids)):
        raise RuntimeError(f"JAX has already started, with other GPUs than {ids}. {_TOO_LATE}")
    gpus.select(ids)
