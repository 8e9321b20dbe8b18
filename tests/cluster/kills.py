"""Brings accidents on a checkpointing job at random moments, for the tests and the benchmark."""

import dataclasses
import os
import random
import re
import resource
import signal
import tempfile
import time

from tests.cluster import jobs

RESUMABLE = jobs.SCRIPTS / "resumable.py"
ACCIDENTS = ("SIGKILL", "SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "write error")


@dataclasses.dataclass(frozen=True)
class Outcome:
    ending: jobs.Ending
    accidents: list[str]
    during_saves: int
    lost_a_checkpoint: bool  # An attempt began before a step that had been saved, or found damage.


def run(seed, count, kinds=ACCIDENTS):
    """Runs a job that meets `count` accidents, each on a random rank and followed by a restart."""
    rng = random.Random(seed)
    accidents, saved, during_saves = [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        command = jobs.command(RESUMABLE, folder, 4, max_restarts=count)
        with jobs.Job(command, {"SIGNALS": str(count)}) as job:
            for attempt in range(count):
                line = rf"\[rank {rng.randrange(2)}\] attempt {attempt} step \d+ pid (\d+)\n"
                pid = int(job.wait_for(line, rng.randint(1, 6))[0])
                time.sleep(rng.uniform(0, 0.1))
                if rng.random() < 0.5:
                    deadline = time.monotonic() + 5
                    while not _is_saving(folder) and time.monotonic() < deadline:
                        time.sleep(0.001)
                during_saves += _is_saving(folder)
                saved.append(max((int(n) for n in os.listdir(folder) if n.isdigit()), default=0))
                accidents.append(rng.choice(kinds))
                _strike(pid, accidents[-1])
            ending = job.finish()
    starts = [re.search(rf"attempt {n + 1} step (\d+)", ending.stdout) for n in range(count)]
    went_back = any(not m or int(m[1]) <= step for m, step in zip(starts, saved, strict=True))
    return Outcome(ending, accidents, during_saves, went_back or "damaged" in ending.stderr)


def _strike(pid, accident):
    if accident == "write error":  # From now on the system refuses to let its files grow.
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (200, 200))
    else:
        os.kill(pid, signal.Signals[accident])


def _is_saving(folder):
    return any("tmp" in name for name in os.listdir(folder))
