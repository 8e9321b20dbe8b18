"""GPT-2, ResNet-50 and `deep` from host batches, beside hand-written `jit` and PyTorch DDP.

    CUDA_VISIBLE_DEVICES=0 python -m benchmarks.accelerator --peak_tflops=989
    python -m benchmarks.accelerator --tiny  # On a CPU.

Each contender has a process of its own, and their first losses must agree. PyTorch uses one device.
"""

import concurrent.futures
import importlib
import multiprocessing
import os
import resource
import statistics
import time

import numpy as np
from absl import app, flags

from benchmarks import accelerator_models

WORKLOADS = flags.DEFINE_list("workloads", ["gpt2", "resnet", "deep"], "The models.")
ONLY = flags.DEFINE_list("only", ["fit", "jit", "ddp", "ddp_compiled"], "The contenders.")
TINY = flags.DEFINE_bool("tiny", False, "Whether to shrink the models, as for a CPU.")
PEAK = flags.DEFINE_float("peak_tflops", None, "The card's dense bfloat16 TFLOP/s.")
_TURNS, _SECONDS_A_TURN = 5, 2.0


def measure(kind, name, tiny):
    """Returns the first loss, the seconds to the first step and of a step, and the peak bytes."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    library = "torch" if kind.startswith("ddp") else "jax"
    module = importlib.import_module(f"benchmarks.accelerator_{library}")
    workload = accelerator_models.make(name, tiny)
    weights = workload.weights()
    batch = workload.batch(np.random.default_rng(1), workload.rows * module.devices())
    started = time.perf_counter()
    run = module.start(kind, workload, weights, batch)
    loss, first = run(1), time.perf_counter() - started

    def a_step(steps):
        started = time.perf_counter()
        run(steps)
        return (time.perf_counter() - started) / steps

    run(3)
    steps = max(10, int(_SECONDS_A_TURN / a_step(10)))
    seconds = statistics.median(a_step(steps) for _ in range(_TURNS))
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return loss, first, seconds, module.peak_bytes() or resident


def main(_):
    print(
        "| model | contender | ms a step | of peak | peak MB | first step, s |\n" + "|---" * 6 + "|"
    )
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        for name in WORKLOADS.value:
            workload, losses = accelerator_models.make(name, TINY.value), []
            for kind in ONLY.value:
                loss, first, seconds, peak = pool.submit(measure, kind, name, TINY.value).result()
                rate = workload.rows * workload.flops / seconds
                share = f"{rate / PEAK.value / 1e12:.1%}" if PEAK.value else ""
                cells = [name, kind, f"{1e3 * seconds:.2f}", share, f"{peak / 1e6:,.0f}"]
                print("|", " | ".join([*cells, f"{first:.1f}"]), "|", flush=True)
                losses.append(loss)
            np.testing.assert_allclose(losses, losses[0], rtol=0.02)


if __name__ == "__main__":
    app.run(main)
