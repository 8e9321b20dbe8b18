"""What the guard against NaN costs: a step beside the same step with the guard compiled away.

    python -m benchmarks.guard [--workloads=transformer] [--rounds=200]

The two take turns on two CPU devices, and each ratio is the median over the pairs of turns.
"""

import time

import jax
import numpy as np
from absl import app, flags

import jaxdist
from benchmarks import jax_contenders, jax_models
from benchmarks.workloads import WORKLOADS
from jaxdist.placement import Call
from jaxdist.steps import Guard

NAMES = flags.DEFINE_list("workloads", ["transformer"], "The workloads to run.")
ROUNDS = flags.DEFINE_integer("rounds", 200, "Pairs of steps.")


def measure(workload):
    losses = jax_models.losses(workload)
    trainer = jaxdist.DataParallel(lambda p, x, key: losses(p, x), jax_contenders.OPTIMIZER)
    state, batch = (
        trainer.init(workload.weights()),
        trainer.checked(workload.batch(2 * workload.rows)),
    )
    step = trainer._task(state).step(trainer._plan(state, batch.shapes))
    plan, guard = step.plan, step._placed_guard(Guard.ON)

    def unguarded(buffers, rows, table, _):
        return plan.program(plan, buffers, rows, table, np.int32(Guard.OFF))

    shardings = (guard.sharding, plan.layout.shardings)
    options = {"out_shardings": shardings, "donate_argnums": 0}
    calls = [step.call, Call("a step", plan.layout.mesh, unguarded, plan.tuning, **options)]
    buffers, inputs = plan.layout.placed(state._buffers), step._inputs(batch)
    times = np.zeros((ROUNDS.value + 1, 2, 2))
    for turn, pair in enumerate(times):
        for i in (turn % 2, 1 - turn % 2):
            wall, processor = time.perf_counter(), time.process_time()
            _, buffers = jax.block_until_ready(calls[i](buffers, *inputs, guard))
            pair[i] = time.perf_counter() - wall, time.process_time() - processor
    memory = [call.compile().memory_analysis().temp_size_in_bytes for call in calls]
    ratios = np.median(times[1:, 0] / times[1:, 1], axis=0)
    return 1e3 * np.median(times[1:, 0, 0]), *ratios, memory[0] / memory[1]


def main(_):
    jaxdist.initialize(cpu_devices=2)
    print("| workload | ms a step | ratio | of CPU time | of temporaries |\n|---|---|---|---|---|")
    for name in NAMES.value:
        print("| {} | {:.1f} | {:.3f} | {:.3f} | {:.2f} |".format(name, *measure(WORKLOADS[name])))


if __name__ == "__main__":
    app.run(main)
