"""Child processes whose output is tagged, and which cannot outlive their launcher."""

import collections
import contextlib
import io
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

from jaxdist.cluster.host import tuning

# It waits for the end of its stdin, which comes however the launcher ends, and kills its group.
_GUARD = 'trap "" HUP INT TERM; read _; rm -f -- "$1"; kill -s KILL 0'
_MAX_LINE = 1 << 22
_writing = threading.Lock()


class Worker:
    """One rank's process. Each line that it writes reaches our own stream whole, with a tag."""

    def __init__(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        self.rank = rank
        self.process = process
        self._errors: collections.deque[tuple[float, bytes]] = collections.deque(maxlen=200)
        self._copiers = [
            threading.Thread(target=self._copy, args=ends, daemon=True)
            for ends in ((self.process.stdout, 1), (self.process.stderr, 2))
        ]
        for copier in self._copiers:
            copier.start()

    def drain(self, seconds: float) -> None:
        """Waits for the end of the output, which a child of the worker may be holding open."""
        deadline = time.monotonic() + seconds
        for copier in self._copiers:
            copier.join(max(0, deadline - time.monotonic()))

    def last_errors(self, seconds: float) -> str:
        """Returns the end of stderr, as far as it was written in the last `seconds`."""
        since = time.monotonic() - seconds
        lines = [line + b"\n" for at, line in self._errors.copy() if at >= since]
        return b"".join(lines).decode(errors="replace")

    def _copy(self, source: io.BufferedReader, descriptor: int) -> None:
        rest = b""
        with source:
            while chunk := source.read1():
                text = rest + chunk
                # A final "\r" may be half of "\r\n", so it stays behind with the unfinished line.
                cut = max(text.rfind(b"\n"), text.rstrip(b"\r").rfind(b"\r")) + 1
                if len(text) - cut > _MAX_LINE:
                    text, cut = text + b"\n", len(text) + 1
                self._write(text[:cut], descriptor)
                rest = text[cut:]
        if rest.strip():
            self._write(rest + b"\n", descriptor)

    def _write(self, text: bytes, descriptor: int) -> None:
        tag = b"[rank %d] " % self.rank
        terminal = os.isatty(descriptor)
        tagged = []
        for line, end in re.findall(rb"([^\r\n]*)(\r*\n|\r)", text):
            if end == b"\r" and not line:
                continue
            if descriptor == 2:
                self._errors.append((time.monotonic(), line))
            # A progress bar redraws itself on a terminal, and leaves a line each time in a file.
            ending = b"\x1b[K" + (end if end == b"\r" else b"\n") if terminal else b"\n"
            tagged.append(tag + line + ending)
        write(b"".join(tagged), descriptor)


def write(text: bytes, descriptor: int) -> None:
    """Writes in one piece. A reader that has gone, such as `head`, does not stop the job."""
    with _writing, contextlib.suppress(OSError):
        while text:
            text = text[os.write(descriptor, text) :]


class Group:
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

    def __enter__(self) -> "Group":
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
        self.workers.append(Worker(rank, process))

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
            worker.drain(1)
