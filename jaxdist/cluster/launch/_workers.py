"""Child processes that cannot outlive their launcher."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxdist.cluster.host import tuning
from jaxdist.cluster.launch._output import Relay

# It waits for the end of its stdin, which comes however the launcher ends, and kills its group.
_GUARD = 'trap "" HUP INT TERM; read _; rm -f -- "$1"; kill -s KILL 0'


class Worker(NamedTuple):
    """One rank's process, and the relays of its two streams."""

    rank: int
    process: subprocess.Popen[bytes]
    stdout: Relay
    stderr: Relay


class WorkerGroup:
    """A process group that ends, grandchildren included, with the block or with this process.

    Args:
        scratch_file: Is removed when the group ends.
    """

    def __init__(self, scratch_file: os.PathLike[str]) -> None:
        self.workers: list[Worker] = []
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "jaxdist-guard", scratch_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def __enter__(self) -> "WorkerGroup":
        return self

    def start(
        self, rank: int, command: Sequence[str], env: Mapping[str, str], cores: Sequence[int]
    ) -> None:
        with tuning.pinned(cores):
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=self._guard.pid,
            )
        relays = Relay(rank, process.stdout, 1), Relay(rank, process.stderr, 2)
        self.workers.append(Worker(rank, process, *relays))

    def running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.process.poll() is None]

    def send(self, number: int) -> None:
        """Signals the workers alone: their data loaders are needed until the last checkpoint."""
        for worker in self.running():
            worker.process.send_signal(number)

    def __exit__(self, *_: object) -> None:
        self._guard.communicate()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)  # In case the guard itself was killed.
        self.send(signal.SIGKILL)  # Also those that have left the group.
        for worker in self.workers:
            worker.process.wait()

    def flush(self, until: Callable[[], bool]) -> bool:
        """After the block, passes on all output, however slow its reader. `until` gives up."""
        for relay in self._relays():
            relay.finish()
        for relay in self._relays():
            while not relay.wait(0.05):
                if until():
                    return False
        return True

    def write_error(self) -> OSError | None:
        """Returns why some output could not be written, if so."""
        return next((relay.error for relay in self._relays() if relay.error), None)

    def _relays(self) -> list[Relay]:
        return [relay for worker in self.workers for relay in (worker.stdout, worker.stderr)]
