"""Four processes train, resume and export a language model whose state fits in none of them.

python -m benchmarks.large_model [--depth=12] [--width=1024]

It runs `jaxdist train --shard_weights` twice, and stops the job if any process's resident memory
reaches the size of the state: the weights and Adam's two moments.
"""

import contextlib
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import psutil
from absl import app, flags

DEPTH = flags.DEFINE_integer("depth", 12, "The model's number of blocks.")
WIDTH = flags.DEFINE_integer("width", 1024, "The model's width.")


def peak_bytes(process):
    status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def run(folder, steps, limit):
    """Returns the peak memory of each process, in the order of their ranks."""
    command = [sys.executable, "-m", "jaxdist", "launch", "--nproc=4", "-m", "jaxdist", "train"]
    command += ["--recipe=language_model", "--shard_weights", "--batch_size=4", "--context=16"]
    command += [f"--depth={DEPTH.value}", f"--width={WIDTH.value}", "--heads=16"]
    command += [f"--data={folder}/text", f"--workdir={folder}/run", f"--steps={steps}"]
    peaks = {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):  # One has just ended.
                peaks |= {child.pid: peak_bytes(child) for child in job.children()}
            if max(peaks.values(), default=0) >= limit:
                job.terminate()
                sys.exit(f"A process went past the limit: {peaks}")
            time.sleep(0.05)
    if job.returncode:
        sys.exit(job.returncode)
    return [peaks[pid] for pid in sorted(peaks)][-4:]  # The first child is the launcher's guard.


def main(_):
    weights = 12 * DEPTH.value * WIDTH.value**2
    state = 3 * 4 * weights
    print(f"{weights / 1e6:.0f} million weights, and {state / 1e6:,.0f} MB of state.")
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "text").write_text(__doc__ * 2)
        for title, steps in (("build, train, save, export", 2), ("resume, train, save, export", 4)):
            peaks = ", ".join(f"{peak / 1e6:,.0f}" for peak in run(folder, steps, limit=state))
            print(f"Peak MB of each process to {title}: {peaks}", flush=True)


if __name__ == "__main__":
    app.run(main)
