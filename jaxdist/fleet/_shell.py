"""Runs a shell command once, or again and again within a budget."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil


class CommandError(subprocess.CalledProcessError):
    """A `CalledProcessError` whose message also shows stderr."""

    def __str__(self) -> str:
        return super().__str__() + _shown(self.stderr)


def _shown(stderr: str) -> str:
    return f" Its stderr:\n{stderr.rstrip()}" if stderr.strip() else ""


def run_once(command: str, timeout: float | None = None) -> str:
    """Returns the stdout of a command in bash with `pipefail`, and passes its stderr on."""
    # Not a pipe, which a daemon that the command starts would hold open.
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            process_group=None if timeout is None else 0,
        ) as process,
    ):
        output = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=timeout)[0].decode(errors="replace")
        finally:
            if output is None or process.returncode:
                _kill(process, group=timeout is not None)
        errors.seek(0)
        stderr = errors.read().decode(errors="replace")
    if output is None:
        raise TimeoutError(
            f"Command {command!r} did not finish within {timeout:g} s, and was killed."
            + _shown(stderr)
        )
    if process.returncode:
        raise CommandError(process.returncode, command, output, stderr)
    sys.stderr.write(stderr)
    return output


def run_until(command: str, budget: float, pause: float) -> str:
    """Repeats `run_once` until it succeeds or `budget` seconds have passed."""
    deadline, left = time.monotonic() + budget, budget
    failures = 0
    while left > 0:
        try:
            return run_once(command, left)
        except CommandError as error:
            failure, failures = error, failures + 1
        except TimeoutError:
            if not failures:
                raise
            break  # The budget cut this attempt short, so the one before it says more.
        time.sleep(max(0, min(pause, deadline - time.monotonic())))
        left = deadline - time.monotonic()
    failure.add_note(f"It failed {failures} time(s) before its {budget:g} s ran out.")
    raise failure


def _kill(process: subprocess.Popen[bytes], *, group: bool) -> None:
    """Kills the descendants, which may have left the group, and the group, which keeps orphans."""
    descendants = []
    if process.poll() is None:
        descendants = psutil.Process(process.pid).children(recursive=True)
    if group:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
