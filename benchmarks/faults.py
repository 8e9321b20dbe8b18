"""Seconds from each fault to the end of a job of two processes, and from launch to first step.

    python -m benchmarks.faults [--repeats=3] [--timeout=3] [--parts=sudden,stalls,startup]

The start-up comparison needs PyTorch, and Linux's network namespaces: torchrun's store listens
on every interface, so both launchers run in a network of their own.
"""

import importlib.util
import os
import platform
import signal
import statistics
import sys
import tempfile
import time
from importlib import metadata

from absl import app, flags

from tests.cluster import jobs

_REPEATS = flags.DEFINE_integer("repeats", 3, "Runs of each row.", lower_bound=1)
_TIMEOUT = flags.DEFINE_float("timeout", 3, "The job's timeout, for the faults that need one.")
_PARTS = flags.DEFINE_list("parts", ["sudden", "stalls", "startup"], "What to measure.")

_FAULTY = jobs.SCRIPTS / "faulty.py"
# The fault's name in the script, the rank that commits it, and whether only the timeout finds it.
_FAULTS = {
    "a rank is killed": ("kill", 1, False),
    "rank 0 is killed": ("kill", 0, False),
    "a rank gets SIGTERM": ("terminate", 1, False),
    "a rank raises": ("raise", 1, False),
    "a rank calls sys.exit(3)": ("exit", 1, False),
    "a rank takes fewer steps": ("leave", 1, False),
    "a rank exits before joining": ("never_start", 1, False),
    "shapes differ": ("shape", 1, False),
    "a rank is stuck": ("stall", 1, True),
    "a rank is frozen": ("freeze", 1, True),
    "rank 0 is frozen": ("freeze", 0, True),
    "a rank never joins": ("never_join", 1, True),
}
_DDP = """
import time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
model(torch.ones(6, 6)).square().mean().backward()
optimizer.step()
print(f"first_step_time {time.time()};", end="", flush=True)
torch.distributed.destroy_process_group()
"""


def _fault(name: str, rank: int, slow: bool) -> tuple[float, str]:
    ending = jobs.launch(_FAULTY, name, rank, *[_TIMEOUT.value] * slow)
    if (ending.status, ending.blamed, ending.leftovers) != (1, [rank], []):
        raise RuntimeError(f"The fault {name!r} on rank {rank} ended wrongly: {ending}")
    return ending.time - ending.reports()["fault_time"], ending.last_line


def _signal_to_launcher(number: int) -> tuple[float, str]:
    with jobs.Job(jobs.command(_FAULTY, "none", 0)) as job:
        job.wait_for("first_step_time", 2)
        sent = time.time()
        job.process.send_signal(number)
        ending = job.finish()  # It returns once the workers are gone too.
        if ending.leftovers:
            raise RuntimeError(f"Processes outlived the launcher: {ending}")
        return time.time() - sent, ending.last_line


def _first_step(command: list[object]) -> float:
    started = time.time()
    with jobs.Job(command) as job:
        times = job.wait_for(r"first_step_time\W+(\d+\.\d+)", 2)
        job.process.terminate()
        job.finish()
    return max(map(float, times)) - started


def _print_row(label: str, seconds: list[float], note: str = "") -> None:
    print(f"{label:<30}{statistics.median(seconds):7.1f}{max(seconds):7.1f}  {note}", flush=True)


def _faults(slow: bool) -> None:
    runs = {label: (_fault, fault) for label, fault in _FAULTS.items() if fault[2] == slow}
    for number in () if slow else (signal.SIGTERM, signal.SIGKILL):
        runs[f"the launcher gets {number.name}"] = _signal_to_launcher, (number,)
    title = f"stall, with timeout={_TIMEOUT.value:g}" if slow else "sudden fault"
    print(f"\n{title:<30} median  worst  last line")
    for label, (run, args) in runs.items():
        seconds, lines = zip(*(run(*args) for _ in range(_REPEATS.value)), strict=True)
        _print_row(label, list(seconds), lines[-1].removeprefix("jaxdist launch: "))


def _startup() -> None:
    print(f"\n{'launch to first step':<30} median  worst")
    with jobs.hosts(2) as (inside, _), tempfile.NamedTemporaryFile("w", suffix=".py") as ddp:
        commands = {"jaxdist launch": jobs.command(_FAULTY, "none", 0)}
        if importlib.util.find_spec("torch"):
            ddp.write(_DDP)
            ddp.flush()
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            label = f"torchrun {metadata.version('torch')} and DDP"
            commands[label] = [*torchrun, "--master-addr=127.0.0.1", ddp.name]
        rounds = [
            [_first_step([*inside, *command]) for command in commands.values()]
            for _ in range(1 + _REPEATS.value)
        ]
    for label, *seconds in zip(commands, *rounds[1:], strict=True):  # The first fills the caches.
        _print_row(label, seconds)


def main(_: list[str]) -> None:
    print(f"JAX {metadata.version('jax')}, {os.cpu_count()} {platform.machine()} cores")
    parts = {"sudden": lambda: _faults(False), "stalls": lambda: _faults(True), "startup": _startup}
    if unknown := set(_PARTS.value) - set(parts):
        raise app.UsageError(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    for part in _PARTS.value:
        parts[part]()


if __name__ == "__main__":
    app.run(main)
