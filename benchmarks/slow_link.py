"""How soon each strategy reaches GradAllReduce's validation loss, over a slow link.

    python -m benchmarks.slow_link [--megabits=10] [--delay_ms=0] [--seeds=3] [--plot=FILE]

Two hosts, which are network namespaces, train the language model of `jaxdist train`. For each seed
the target is the loss of GradAllReduce after 500 steps, and the baseline its time on an unthrottled
link. A run is taken twice: once with an evaluation every 10 steps, which gives the steps that it
needs, and once straight through against the clock, so that no sync travels while the clock stops.
"""

import functools
import json
import statistics
import sys
import time
from unittest import mock

import jax
from absl import app, flags

import jaxdist
from benchmarks import link
from jaxdist import cluster, recipes

EVAL_EVERY = 10

MEGABITS = flags.DEFINE_integer("megabits", 10, "The link's speed each way, or 0 for no limit.")
DELAY = flags.DEFINE_integer("delay_ms", 0, "Is added to each packet, each way.")
STEPS = flags.DEFINE_integer("steps", 500, "GradAllReduce's steps. The others get twice as many.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Runs of each strategy.")
STRATEGIES = flags.DEFINE_multi_string(
    "strategy",
    ["auto", "DiLoCo(10, fragments=2, delay=5, wire_dtype='int4')"],
    "Python for a strategy, or auto.",
)
PLOT = flags.DEFINE_string("plot", None, "Where to save a chart of the first seed.")
JOB = flags.DEFINE_string("job", None, "What the two hosts are to do. The benchmark sets it.")


def curve(trainer, recipe, steps, target):
    """Returns (step, validation loss) at each evaluation, up to the target."""
    state, points = trainer.init(recipe.make_model), []
    own_batches = recipe.test_batches[jax.process_index() :: 2]
    loss_of = jax.jit(lambda model, batch: recipe.loss_fn(model, batch, None).values.sum())
    tokens = sum(batch["y"].size for batch in recipe.test_batches)
    while state.step < steps and not (points and points[-1][1] <= target):
        for _ in range(EVAL_EVERY):
            state, _ = trainer.step(state, recipe.train_batch(state.step))
        if state.step % 100 == 0 or (target and state.step >= 0.8 * STEPS.value):
            model = jax.device_put(trainer.model(state, gather=True))
            total = sum(float(loss_of(model, batch)) for batch in own_batches)
            points.append((state.step, sum(cluster.gather("loss", total)) / tokens))
    return points


def clock(trainer, recipe, steps):
    """Returns the seconds after each step, and the share of them spent waiting for a sync."""
    state = trainer.init(recipe.make_model)
    for _ in range(2 * getattr(trainer.strategy, "period", 1)):  # Compiles all programs.
        state, _ = trainer.step(state, recipe.train_batch(0))
    state, times, waits = trainer.init(recipe.make_model), [], [0.0]
    time.sleep(2)  # The link empties.
    result = cluster.Trip.block_until_ready

    def timed(trip):
        before = time.perf_counter()
        try:
            return result(trip)
        finally:
            waits.append(time.perf_counter() - before)

    jaxdist.barrier("start")
    start = time.perf_counter()
    with mock.patch.object(cluster.Trip, "block_until_ready", timed):
        while state.step < steps:
            state, _ = trainer.step(state, recipe.train_batch(state.step))
            times.append(time.perf_counter() - start)
    jax.block_until_ready(state)
    times[-1] = time.perf_counter() - start
    return times, max(cluster.gather("waits", sum(waits) / times[-1]))


def host(task, seed, strategy, steps=None, target=0.0):
    jaxdist.initialize(cpu_devices=1)
    recipe = recipes.language_model(seed=seed)
    if strategy == "auto":
        arguments = recipe.loss_fn, recipe.optimizer, recipe.make_model, recipe.train_batch(0)
        return repr(jaxdist.choose_strategy(*arguments))
    trainer = jaxdist.DataParallel(recipe.loss_fn, recipe.optimizer, eval(f"jaxdist.{strategy}"))
    return (
        curve(trainer, recipe, steps, target) if task == "curve" else clock(trainer, recipe, steps)
    )


def on_hosts(throttled=False, **job):
    shape = (MEGABITS.value, DELAY.value) if throttled else ()
    arguments = [*sys.argv[1:], f"--job={json.dumps(job)}"]
    return json.loads(
        link.launch("benchmarks.slow_link", arguments, *shape).rpartition("RESULT")[2]
    )


@functools.cache
def baseline(seed):
    job = {"seed": seed, "strategy": "GradAllReduce()", "steps": STEPS.value}
    return on_hosts(task="curve", **job), on_hosts(task="clock", **job)[0]


def measure(strategy, seed):
    """Returns the steps, seconds, ratio to the baseline and waiting share, and the curve."""
    points, times = baseline(seed)
    job, target = {"seed": seed, "strategy": strategy}, points[-1][1]
    if strategy != "GradAllReduce()":  # No result depends on the link's speed.
        points = on_hosts(task="curve", steps=2 * STEPS.value, target=target, **job)
    steps = points[-1][0]
    own, waiting = on_hosts(throttled=True, task="clock", steps=steps, **job)
    ratio = own[-1] / times[-1] if points[-1][1] <= target else float("inf")
    print(f"{strategy}, seed {seed}: {steps} steps, {ratio:.2f}x", file=sys.stderr, flush=True)
    return (steps, own[-1], ratio, waiting), [(own[step - 1], loss) for step, loss in points]


def plot(curves, path):
    from matplotlib import pyplot as plt

    points, times = baseline(0)
    figure, axis = plt.subplots(figsize=(8, 4.5))
    unthrottled = [(times[step - 1], loss) for step, loss in points]
    for label, own in {"GradAllReduce(), unthrottled": unthrottled, **curves}.items():
        axis.plot(*zip(*own, strict=True), marker=".", label=label)
    axis.axhline(points[-1][1], color="gray", linestyle=":", label="the target")
    axis.set(xlabel="seconds of training", ylabel="validation loss (nats a byte)", xlim=0)
    axis.set_title(f"The language model on 2 hosts, over {MEGABITS.value} Mbit/s")
    axis.legend()
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main(_):
    if JOB.value:
        result = host(**json.loads(JOB.value))
        if jax.process_index() == 0:
            print("RESULT", json.dumps(result))
        return
    seconds = statistics.median(baseline(seed)[1][-1] for seed in range(SEEDS.value))
    print("| strategy | steps | seconds | times the baseline | waiting |\n|---|---|---|---|---|")
    print(f"| `GradAllReduce()`, unthrottled | {STEPS.value} | {seconds:.0f} | | |", flush=True)
    curves = {}
    for given in STRATEGIES.value:
        name = on_hosts(True, task="choose", seed=0, strategy=given) if given == "auto" else given
        runs = [measure(name, seed) for seed in range(SEEDS.value)]
        steps, seconds, ratio, wait = map(
            statistics.median, zip(*(r[0] for r in runs), strict=True)
        )
        label, curves[name] = f"{'auto: ' * (given == 'auto')}`{name}`", runs[0][1]
        waiting = f"{wait:.1%}" if "delay" in name else ""
        print(f"| {label} | {steps} | {seconds:.0f} | {ratio:.2f} | {waiting} |", flush=True)
    if PLOT.value:
        plot(curves, PLOT.value)


if __name__ == "__main__":
    app.run(main)
