"""How soon each strategy reaches GradAllReduce's validation loss, over a slow link.

    python -m benchmarks.slow_link [--megabits=100] [--plot=strategies.png]

Two processes train the language model of `jaxdist train`. The clock runs for training steps only,
not for compilation or evaluation.
"""

import sys
import time

import jax
from absl import app, flags

import jaxdist
from benchmarks import link
from jaxdist import recipes

STRATEGIES = {
    "GradAllReduce()": jaxdist.GradAllReduce(),
    "GradAllReduce(wire_dtype='bfloat16')": jaxdist.GradAllReduce(wire_dtype="bfloat16"),
    "LocalSGD(25)": jaxdist.LocalSGD(25),
    "AdaptiveLocalSGD(16)": jaxdist.AdaptiveLocalSGD(16),
    "DiLoCo(25, wire_dtype='bfloat16')": jaxdist.DiLoCo(25, wire_dtype="bfloat16"),
    "PowerSGD(16)": jaxdist.PowerSGD(16),
}
EVAL_EVERY = 50

MEGABITS = flags.DEFINE_integer("megabits", 100, "The speed of the link, each way.")
STEPS = flags.DEFINE_integer("steps", 500, "GradAllReduce's steps. The others get twice as many.")
PLOT = flags.DEFINE_string("plot", None, "Where to save a chart.")


def train(strategy, steps, target):
    """Returns (step, seconds, validation loss) at each evaluation, up to the target."""
    recipe = recipes.language_model()
    trainer = jaxdist.DataParallel(recipe.loss_fn, recipe.optimizer, strategy)
    jax.block_until_ready(trainer.step(trainer.init(recipe.model), recipe.train_batch(0)))
    state, seconds, curve = trainer.init(recipe.model), 0.0, []
    while state.step < steps and not (curve and curve[-1][2] <= target):
        jaxdist.barrier("start")
        start = time.perf_counter()
        for _ in range(EVAL_EVERY):
            state, _ = trainer.step(state, recipe.train_batch(state.step))
        jax.block_until_ready(state)
        seconds += time.perf_counter() - start
        loss = float(trainer.evaluate(state, recipe.test_batches)["loss"])
        curve.append((state.step, seconds, loss))
    return curve


def plot(curves, target, path):
    from matplotlib import pyplot as plt

    figure, axis = plt.subplots(figsize=(8, 4.5))
    for label, curve in curves.items():
        _, seconds, losses = zip(*curve, strict=True)
        axis.plot(seconds, losses, marker=".", label=label)
    axis.axhline(target, color="gray", linestyle=":", label=f"GradAllReduce at step {STEPS.value}")
    axis.set(xlabel="seconds of training", ylabel="validation loss (nats a byte)", xlim=0)
    axis.set_title(f"The language model on 2 processes, over {MEGABITS.value} Mbit/s")
    axis.legend()
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main(_):
    if jaxdist.ClusterSpec.from_environment() is None:
        link.launch("benchmarks.slow_link", sys.argv[1:], MEGABITS.value)
        return
    jaxdist.initialize(cpu_devices=1)
    say = print if jax.process_index() == 0 else lambda *args, **kwargs: None
    say("| strategy | steps | loss | ms a step | seconds | sooner |\n|---|---|---|---|---|---|")
    curves, target, baseline = {}, 0.0, None
    for label, strategy in STRATEGIES.items():
        curves[label] = train(strategy, STEPS.value * (2 if curves else 1), target)
        steps, seconds, loss = curves[label][-1]
        target, baseline = target or loss, baseline or seconds
        sooner = f"{baseline / seconds:.1f}x" if loss <= target else "not reached"
        cells = [
            label,
            steps,
            f"{loss:.3f}",
            f"{1e3 * seconds / steps:.0f}",
            f"{seconds:.0f}",
            sooner,
        ]
        say("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if PLOT.value and jax.process_index() == 0:
        plot(curves, target, PLOT.value)


if __name__ == "__main__":
    app.run(main)
