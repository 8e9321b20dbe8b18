"""How soon each strategy reaches GradAllReduce's validation loss, over a slow link.

    python -m benchmarks.slow_link [--case="10 0 LocalSGD(25)" ...] [--seeds=3] [--plot=FILE]

Two hosts, which are network namespaces, train the language model of `jaxdist train`. For each seed
the target is the loss of GradAllReduce after 500 steps, and the baseline its time on an unthrottled
link. A run copies its model every 10 steps, and scores the copies later. So no sync gets a head
start while the clock stops for an evaluation.
"""

import functools
import json
import pathlib
import pickle
import statistics
import sys
import tempfile
import time
from unittest import mock

import jax
from absl import app, flags

import jaxdist
from benchmarks import link
from jaxdist import cluster, recipes

READ_EVERY, STRETCH = 10, 100
EXACT = "GradAllReduce()"
BY_HAND = "LocalSGD(8, fragments=4, delay=2, wire_dtype='int4')"

CASES = flags.DEFINE_multi_string(
    "case",
    ["10 0 auto", "10 50 auto", "100 0 auto", "0 0 auto", f"10 0 {BY_HAND}"],
    "Mbit/s each way (0 for no limit), ms added to each packet, and Python for a strategy or auto.",
)
STEPS = flags.DEFINE_integer("steps", 500, "GradAllReduce's steps. The others get twice as many.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Runs of each case.")
PLOT = flags.DEFINE_string("plot", None, "Where to save a chart of the first seed.")
JOB = flags.DEFINE_string("job", None, "What the two hosts are to do. The benchmark sets it.")


class Race:
    """One host's side of a run against the clock.

    Attributes:
        points: The step, the seconds, those spent waiting for a sync, and the validation loss.
    """

    def __init__(self, trainer, recipe, folder):
        self.trainer, self.recipe, self.folder = trainer, recipe, pathlib.Path(folder)
        self.points, self.seconds, self.waited = [], 0.0, 0.0
        self.loss = jax.jit(lambda model, batch: recipe.loss_fn(model, batch, None).values.sum())
        state = trainer.init(recipe.make_model)
        for _ in range(2 * getattr(trainer.strategy, "period", 1)):  # Compiles all programs.
            state, _ = trainer.step(state, recipe.train_batch(0))
        trainer.model(state)
        self.state = trainer.init(recipe.make_model)

    def train(self, until, read_from):
        """Takes steps without a break. Returns the copies of the model, each with its clocks."""
        wait, copies = cluster.Trip.block_until_ready, []

        def timed(trip):
            jax.block_until_ready(jax.live_arrays())  # Waiting for the step is not for the link.
            before = time.perf_counter()
            result = wait(trip)
            self.waited += time.perf_counter() - before
            return result

        time.sleep(2)  # The link empties.
        jaxdist.barrier("start")
        origin = time.perf_counter() - self.seconds
        with mock.patch.object(cluster.Trip, "block_until_ready", timed):
            for step in range(self.state.step + 1, until + 1):
                self.state, _ = self.trainer.step(self.state, self.recipe.train_batch(step - 1))
                if step % (READ_EVERY if step >= read_from else STRETCH) == 0 or step == until:
                    model = jax.block_until_ready(self.trainer.model(self.state))
                    self.seconds = time.perf_counter() - origin
                    copies.append((model, step, self.seconds, self.waited))
        return copies

    def score(self, model, step, seconds, waited):
        """Scores the mean of the hosts' models, which meet in a folder to spare the link."""
        leaves, tree = jax.tree.flatten(model)
        (self.folder / f"{step}.{jax.process_index()}").write_bytes(pickle.dumps(leaves))
        jaxdist.barrier("written")
        both = [pickle.loads(path.read_bytes()) for path in sorted(self.folder.glob(f"{step}.*"))]
        model = tree.unflatten((a + b) / 2 for a, b in zip(*both, strict=True))
        batches = self.recipe.test_batches
        own = sum(float(self.loss(model, batch)) for batch in batches[jax.process_index() :: 2])
        sums, seconds, waited = zip(*cluster.gather("loss", (own, seconds, waited)), strict=True)
        loss = sum(sums) / sum(batch["y"].size for batch in batches)
        self.points.append((step, max(seconds), max(waited), loss))
        return loss


def host(strategy, seed, folder, target=None):
    jaxdist.initialize(cpu_devices=1)
    recipe = recipes.language_model(seed=seed)
    if strategy == "auto":
        arguments = recipe.loss_fn, recipe.optimizer, recipe.make_model, recipe.train_batch(0)
        return repr(jaxdist.choose_strategy(*arguments))
    trainer = jaxdist.DataParallel(recipe.loss_fn, recipe.optimizer, eval(f"jaxdist.{strategy}"))
    race, steps = Race(trainer, recipe, folder), STEPS.value
    for until in range(steps, 2 * steps + 1 if target else steps + 1, STRETCH):
        for copy in race.train(until, read_from=0.8 * steps if target else steps):
            if race.score(*copy) <= (target or 0):
                return race.points
    return race.points


@functools.cache
def on_hosts(megabits, delay_ms, **job):
    with tempfile.TemporaryDirectory() as folder:
        arguments = [f"--steps={STEPS.value}", f"--job={json.dumps(job | {'folder': folder})}"]
        output = link.launch("benchmarks.slow_link", arguments, megabits, delay_ms)
    return json.loads(output.rpartition("RESULT")[2])


def baseline(seed):
    return on_hosts(0, 0, strategy=EXACT, seed=seed)


def curve(shape, strategy, seed):
    if (shape, strategy) == ((0, 0), EXACT):
        return baseline(seed)
    return on_hosts(*shape, strategy=strategy, seed=seed, target=baseline(seed)[-1][3])


def measure(shape, strategy, seed):
    """Returns the steps, the seconds, their ratio to the baseline's, and the share of waiting."""
    _, base, _, target = baseline(seed)[-1]
    steps, seconds, waited, loss = curve(shape, strategy, seed)[-1]
    ratio = seconds / base if loss <= target else float("inf")
    print(f"{strategy}, seed {seed}: {steps} steps, {ratio:.2f}x", file=sys.stderr, flush=True)
    return steps, seconds, ratio, waited / seconds


def plot(curves, path):
    from matplotlib import pyplot as plt

    figure, axis = plt.subplots(figsize=(8, 4.5))
    for label, points in curves.items():
        axis.plot([p[1] for p in points], [p[3] for p in points], marker=".", label=label)
    axis.axhline(baseline(0)[-1][3], color="gray", linestyle=":", label="the target")
    axis.set(xlabel="seconds of training", ylabel="validation loss (nats a byte)", xlim=0)
    axis.set_title("The language model on 2 hosts")
    axis.legend(fontsize=8)
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main(_):
    if JOB.value:
        result = host(**json.loads(JOB.value))
        if jax.process_index() == 0:
            print("RESULT", json.dumps(result))
        return
    print("| link | strategy | steps | seconds | times the baseline | waiting |")
    print("|---" * 6 + "|")
    curves = {}
    for case in [f"0 0 {EXACT}", *CASES.value]:
        megabits, delay, given = case.split(maxsplit=2)
        shape = int(megabits), int(delay)
        name = on_hosts(*shape, strategy=given, seed=0) if given == "auto" else given
        runs = [measure(shape, name, seed) for seed in range(SEEDS.value)]
        steps, seconds, ratio, wait = map(statistics.median, zip(*runs, strict=True))
        where = f"{megabits} Mbit/s" if shape[0] else "unthrottled"
        where += f", {delay} ms" if shape[1] else ""
        curves[f"{where}: {name}"] = curve(shape, name, 0)
        cells = [where, f"{'auto: ' * (given == 'auto')}`{name}`", f"{steps}", f"{seconds:.0f}"]
        cells += [f"{ratio:.2f}", f"{wait:.1%}" if "delay" in name else ""]
        print("|", " | ".join(cells), "|", flush=True)
    if PLOT.value:
        plot(curves, PLOT.value)


if __name__ == "__main__":
    app.run(main)
