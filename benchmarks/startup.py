"""Seconds to the end of the first step: beside plain `jit`, and with a filled compilation cache.

python -m benchmarks.startup [--weights=60,400] [--recipes=classifier,language_model]

Each run is a new process. The first table counts from a transformer on the host, and trains it with
clipped AdamW on two CPU devices. The second counts from the start of `jaxdist train`, so it
includes the imports.
"""

import concurrent.futures
import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
from absl import app, flags

RUNS = flags.DEFINE_integer("runs", 3, "Each figure is the median of so many.")
WEIGHTS = flags.DEFINE_list("weights", ["60", "400"], "About how many weight arrays.")
RECIPES = flags.DEFINE_list("recipes", ["classifier", "language_model"], "For `jaxdist train`.")


def first_step(kind, count):
    """Returns the seconds on the clock, and those that the processors worked."""
    import optax

    import jaxdist
    from benchmarks import jax_contenders, jax_models, workloads

    jaxdist.initialize(cpu_devices=2, tune=kind == "jaxdist")
    workload = workloads.transformer(blocks=round(count / 12), width=64)
    weights, batch, losses = workload.weights(), workload.batch(16), jax_models.losses(workload)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    assert jaxdist.fit  # Imports it.
    wall, processor = time.perf_counter(), time.process_time()
    if kind == "jaxdist":
        jax_contenders.with_fit(weights, lambda p, x, key: losses(p, x), batch, optimizer)(1)
    else:
        jax_contenders.with_jit(weights, losses, batch, optimizer)(1)
    return time.perf_counter() - wall, time.process_time() - processor


def two_starts(recipe):
    """Yields the seconds until `jaxdist train` has logged one step, in two new workdirs."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first", "second"):
            log = pathlib.Path(folder, name, "metrics.jsonl")
            command = [sys.executable, "-m", "jaxdist", "train", f"--recipe={recipe}"]
            command += [f"--workdir={log.parent}", "--log_every=1"]
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            started = time.perf_counter()
            with subprocess.Popen(
                command, env=os.environ | {"XDG_CACHE_HOME": folder}, **quiet
            ) as job:
                while not (log.exists() and log.stat().st_size):
                    if job.poll() is not None:
                        sys.exit(f"This command failed: {command}")
                    time.sleep(0.02)
                yield time.perf_counter() - started
                job.kill()


def main(_):
    print(
        "| weights | jaxdist, s | plain jit, s | ratio | ratio of CPU time |\n|---|---|---|---|---|"
    )
    kinds = ["jaxdist", "jit"] * RUNS.value
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        for count in map(int, WEIGHTS.value):
            runs = list(pool.map(first_step, kinds, [count] * len(kinds)))
            ours, theirs = np.median(np.reshape(runs, (-1, 2, 2)), axis=0)
            ratios = " | ".join(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
            print(f"| {count} | {ours[0]:.1f} | {theirs[0]:.1f} | {ratios} |", flush=True)
    print("\n| recipe | first start, s | second start, s | ratio |\n|---|---|---|---|")
    for recipe in RECIPES.value:
        first, second = np.median([list(two_starts(recipe)) for _ in range(RUNS.value)], axis=0)
        print(f"| {recipe} | {first:.1f} | {second:.1f} | {second / first:.2f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
