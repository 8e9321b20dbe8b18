"""Starting one node's share of a job, and seeing it to an end: success, a restart or one cause."""

import contextlib
import dataclasses
import os
import pathlib
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from jaxdist._compat import cluster as compat
from jaxdist.cluster.health import LOG_VARIABLE, LOST_COORDINATOR, Fault, FaultLog, checked_timeout
from jaxdist.cluster.host import gpus, network, tuning
from jaxdist.cluster.launch._output import write
from jaxdist.cluster.launch._workers import Worker, WorkerGroup

if not hasattr(signal, "SIGQUIT"):
    raise ImportError("Windows is not supported by `jaxdist launch`. Run one process, or use WSL.")

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """How to run a job. The fields are the flags of `jaxdist launch`, whose help explains them."""

    nproc: int = 1
    nnodes: int = 1
    node_rank: int = 0
    coordinator: str | None = None
    interface: str | None = None
    max_restarts: int = 0
    timeout: float | None = None
    grace: float = 30.0
    tune: bool = True

    def __post_init__(self) -> None:
        for name, least in (("nproc", 1), ("nnodes", 1), ("max_restarts", 0), ("grace", 0)):
            if not getattr(self, name) >= least:
                raise ValueError(f"--{name} must be at least {least}, not {getattr(self, name)}.")
        if not 0 <= self.node_rank < self.nnodes:
            raise ValueError(
                f"--node_rank is {self.node_rank}, but with --nnodes={self.nnodes} it must be "
                f"from 0 to {self.nnodes - 1}."
            )
        if self.coordinator is not None:
            network.split_address(self.coordinator)
        elif self.nnodes > 1:
            raise ValueError(
                f"--nnodes={self.nnodes} needs --coordinator=HOST:PORT, the same on every node: "
                "an address of node 0 and a free port."
            )
        checked_timeout(self.timeout)


def launch(command: Sequence[str], config: LaunchConfig) -> int:
    """Runs `command` once for each of this node's ranks. Call it on the main thread.

    Output goes to this process's own, tagged by rank, and signals go to the workers. After a
    failure the last line on stderr names the rank at fault and the cause.

    Returns:
        0 if every worker succeeded, 1 if one failed or output was lost, or 128 plus the number
        of the signal that ended the job from outside.

    Raises:
        ValueError: The host lacks the GPUs or the interface.
        OSError: The coordinator's port is taken.
    """
    if config.interface:
        network.require_interface(config.interface)
    if config.coordinator and config.nnodes == 1:
        config = dataclasses.replace(config, coordinator=network.on_loopback(config.coordinator))
    if config.coordinator and config.node_rank == 0:
        interface = config.interface or os.environ.get("JAXDIST_INTERFACE") or None
        network.listening_address(config.coordinator, interface)
    with _caught_signals() as signals:
        restart = 0
        while True:
            outcome = _attempt(command, config, restart, signals)
            if isinstance(outcome, int):
                return outcome
            if restart == config.max_restarts:
                _say(str(outcome))
                return 1
            restart += 1
            _say(f"restart {restart} of {config.max_restarts}, because {outcome}")
            if config.nnodes > 1:
                time.sleep(1)  # New workers must not meet the old coordinator as it shuts down.


def _say(message: str) -> None:
    write(f"jaxdist launch: {message}\n".encode(errors="backslashreplace"), 2)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (*_ENDING_SIGNALS, *_OTHER_SIGNALS)
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)  # Under nohup.
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _attempt(
    command: Sequence[str], config: LaunchConfig, restart: int, signals: list[int]
) -> Fault | int:
    """Returns the fault, or the exit status if there is nothing to restart."""
    descriptor, path = tempfile.mkstemp(prefix="jaxdist-faults-")
    os.close(descriptor)
    log = FaultLog(pathlib.Path(path))
    with WorkerGroup(log.path) as group:
        _start(group, command, config, {LOG_VARIABLE: path, "JAXDIST_RESTART": str(restart)})
        outcome, farewell = _see_out(group, log, signals, config.grace)
    if not group.flush(until=lambda: _ending(signals) is not None):
        return 128 + (_ending(signals) or 0)  # A message would wait for the same reader.
    if error := group.write_error():
        _say(f"some of the output was lost: {error.strerror}")
        outcome = outcome or 1
    if farewell:
        _say(farewell)
    return outcome


def _ending(signals: list[int]) -> int | None:
    return next((number for number in signals if number in _ENDING_SIGNALS), None)


def _see_out(
    group: WorkerGroup, log: FaultLog, signals: list[int], grace: float
) -> tuple[Fault | int, str | None]:
    """Returns how the workers ended, and what to say if that was by a signal."""
    if failed := _supervise(group, log, signals):
        # The others learn of the fault within a second, and then flush and tell other nodes.
        _wait(group, 1.0)
        group.send(signal.SIGTERM)
        _wait(group, 0.3)
        return _diagnose(failed, group, log), None
    if not signals:
        return 0, None
    number = signals.pop(0)
    group.send(number)
    _wait(group, grace, until=lambda: _ending(signals) is not None)
    if second := _ending(signals):
        signals.remove(second)  # It kills the workers. Only another one cuts their output short.
    if all(worker.process.poll() == 0 for worker in group.workers):
        return 0, None
    killed = "; workers that were still running have been killed" if group.running() else ""
    return 128 + number, f"ended by {signal.Signals(number).name}{killed}"


def _start(
    group: WorkerGroup, command: Sequence[str], config: LaunchConfig, extra: dict[str, str]
) -> None:
    coordinator = config.coordinator or network.join_address(network.LOOPBACK, network.free_port())
    shared = {"PYTHONUNBUFFERED": "1", **os.environ, **extra}
    shared |= {
        "JAXDIST_SIZE": str(config.nproc * config.nnodes),
        "JAXDIST_COORDINATOR": coordinator,
    }
    if config.interface:
        shared["JAXDIST_INTERFACE"] = config.interface
    if config.timeout is not None:
        shared["JAXDIST_TIMEOUT"] = str(config.timeout)
    if not config.tune:
        shared["JAXDIST_TUNE"] = "0"
    accelerated = gpus.uses_accelerators(os.environ.get("JAX_PLATFORMS"))
    visible = gpus.visible_gpus()
    share_gpus = visible and config.nproc > 1 and (accelerated or len(visible) >= config.nproc)
    # Several nodes on one host, as in a rehearsal, would all take the same cores.
    rehearsal = config.nnodes > 1 and network.is_loopback(network.split_address(coordinator)[0])
    pin = config.tune and tuning.enabled() and not (accelerated and visible) and not rehearsal
    for local_rank in range(config.nproc):
        rank = config.node_rank * config.nproc + local_rank
        env = shared | {"JAXDIST_RANK": str(rank), "JAXDIST_LOCAL_RANK": str(local_rank)}
        if share_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.share(visible, local_rank, config.nproc))
        cores = tuning.share_of_cores(local_rank, config.nproc) if pin else ()
        group.start(rank, command, env, cores)


def _supervise(group: WorkerGroup, log: FaultLog, signals: list[int]) -> Worker | None:
    """Returns the first worker to fail, or None if all succeed or a signal ends the job."""
    running = list(group.workers)
    while running:
        ended = [worker for worker in running if worker.process.poll() is not None]
        # After polling: a scheduler signals the workers together with the launcher.
        while signals and signals[0] in _OTHER_SIGNALS:
            group.send(signals.pop(0))
        if signals:
            return None
        if failed := [worker for worker in ended if worker.process.returncode]:
            # JAX aborts the others when rank 0 dies, so any other end is the likelier cause.
            worker = min(failed, key=lambda worker: worker.process.returncode == -signal.SIGABRT)
            worker.stderr.wait(0.2)
            log.add("notice", _diagnose(worker, group, log))
            return worker
        for worker in ended:
            # At a proper end all ranks leave together, so only one that still needs it reads this.
            log.add("notice", Fault((worker.rank,), "exited early, while the others needed it"))
            running.remove(worker)
        time.sleep(_POLL_SECONDS)
    return None


def _wait(group: WorkerGroup, seconds: float, until: Callable[[], bool] = bool) -> None:
    deadline = time.monotonic() + seconds
    while group.running() and time.monotonic() < deadline and not until():
        time.sleep(_POLL_SECONDS)


def _diagnose(failed: Worker, group: WorkerGroup, log: FaultLog) -> Fault:
    """Returns the first cause, of which the end of `failed` may be just an effect."""
    errors = {worker.rank: worker.stderr.recent(5) for worker in group.workers}
    if absent := compat.absent_ranks("".join(errors.values())):
        return Fault(tuple(absent), "did not join within the timeout")
    status = failed.process.returncode
    if status == 128 + signal.SIGTERM and (stop := log.first("sigterm")):
        return stop
    if status == -signal.SIGABRT and compat.lost_coordinator(errors[failed.rank]):
        own = LOST_COORDINATOR
    elif status < 0:
        own = Fault((failed.rank,), f"was killed by {_signal_name(-status)}")
    else:
        own = Fault((failed.rank,), f"exited with status {status}")
    fault = log.first("verdict") or own
    said = errors.get(fault.ranks[0], "").strip() if fault.ranks else ""
    if said and fault.cause.startswith("exited with status") and fault.cause[-1].isdigit():
        return Fault(fault.ranks, f'{fault.cause} after "{said.splitlines()[-1][:400]}"')
    return fault


def _signal_name(number: int) -> str:
    name = {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")
    return f"{name}, perhaps for lack of memory" if number == signal.SIGKILL else name
