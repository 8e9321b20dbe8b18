"""How jaxdist's own costs grow with the number of weights, and its memory with the steps.

python -m benchmarks.scaling
"""

import pathlib
import resource
import time

import jax
import optax

import jaxdist
from benchmarks import jax_models, workloads


def trainer_for(loss_fn):
    return jaxdist.DataParallel(lambda p, x, key: loss_fn(p, x), optax.adam(1e-3))


def costs(leaves):
    """Times a model whose loss is nearly free, so that what remains is jaxdist's and XLA's."""
    workload = workloads.residual(blocks=leaves // 2, width=64, rows=32)
    weights, batch = workload.weights(), workload.batch(64)
    trainer = trainer_for(lambda p, x: x @ p["w000"])
    clock = [time.perf_counter()]

    def lap(result=None):
        jax.block_until_ready(result)
        clock.append(time.perf_counter())
        return clock[-1] - clock[-2]

    state = trainer.init(weights)
    result = {"init, s": lap(state)}
    state, _ = trainer.step(state, batch)
    result["first step, s"] = lap(state)
    calls, steps = [], []
    for _ in range(200):
        state, _ = trainer.step(state, batch)
        calls.append(lap())
        steps.append(calls[-1] + lap(state))
    result["call of step, ms"] = 1e3 * sorted(calls)[100]
    result["whole step, ms"] = 1e3 * sorted(steps)[100]
    return result


def resident_megabytes():
    return (
        int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
    )


def memory(steps=5000):
    workload = workloads.WORKLOADS["deep"]
    trainer, batch = trainer_for(jax_models.residual_loss), workload.batch(64)
    state = trainer.init(workload.weights())
    while state.step < steps:
        state, metrics = trainer.step(state, batch)
        if state.step == 100 or state.step % 1000 == 0:
            metrics["loss"].block_until_ready()
            print(f"deep, step {state.step}: {resident_megabytes():.1f} MB resident")


def main():
    jaxdist.initialize(cpu_devices=2)
    memory()
    few, many = costs(120), costs(1200)
    print("| | 120 weights | 1,200 weights | growth |\n|---|---|---|---|")
    for name in few:
        print(f"| {name} | {few[name]:.3g} | {many[name]:.3g} | {many[name] / few[name]:.1f}x |")


if __name__ == "__main__":
    main()
