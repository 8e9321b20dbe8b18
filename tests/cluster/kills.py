"""Kills the ranks of a checkpointing job at random moments, for the tests and the benchmark."""

import os
import pathlib
import random
import signal
import tempfile
import time

from tests.cluster import jobs

RESUMABLE = jobs.SCRIPTS / "resumable.py"


def run(seed, kills):
    """Returns the job's `Ending`, and how many of the kills interrupted a save."""
    rng = random.Random(seed)
    interrupted = 0
    with tempfile.TemporaryDirectory() as folder:
        command = jobs.command(RESUMABLE, folder, 4, max_restarts=kills)
        with jobs.Job(command, {"SIGNALS": str(kills)}) as job:
            for attempt in range(kills):
                line = rf"\[rank {rng.randrange(2)}\] attempt {attempt} step \d+ pid (\d+)\n"
                pid = int(job.wait_for(line, rng.randint(1, 6))[0])
                time.sleep(rng.uniform(0, 0.3))
                if rng.random() < 0.5:
                    deadline = time.monotonic() + 5
                    while not _is_saving(folder) and time.monotonic() < deadline:
                        time.sleep(0.001)
                interrupted += _is_saving(folder)
                os.kill(pid, signal.SIGKILL)
            return job.finish(), interrupted


def _is_saving(folder):
    return any("tmp" in path.name for path in pathlib.Path(folder).iterdir())
