"""Times checkpoints against plain asynchronous Orbax, and measures their memory. It needs Linux.

    python -m benchmarks.checkpoints [--megabytes=1000] [--weights=1000] [--rounds=5]
    jaxdist launch --nproc=2 -m benchmarks.checkpoints

The state is Adam's, sharded over the processes. "Blocks" is how much longer a save and the step
after it take than a step alone, since on a CPU that step copies what is still being written.
Each library's earlier checkpoint is removed before its turn, outside the timing.
"""

import gc
import os
import pathlib
import re
import shutil
import statistics
import tempfile
import time

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging

import jaxdist
from jaxdist import states

_MEGABYTES = flags.DEFINE_integer("megabytes", 1000, "The size of the large state.")
_WEIGHTS = flags.DEFINE_integer("weights", 1000, "The number of weights in the other state.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Saves of the large state, for each library.")


def _say(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def _seconds(fn) -> float:
    jaxdist.barrier("timing")
    start = time.perf_counter()
    fn()
    return max(jaxdist.cluster.gather("seconds", time.perf_counter() - start))


def _peak_rise(fn) -> int:
    def read(field: str) -> int:
        status = pathlib.Path("/proc/self/status").read_text()
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])

    gc.collect()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read("VmRSS")
    fn()
    return max(jaxdist.cluster.gather("memory", read("VmHWM") - before))


def _trainer() -> jaxdist.DataParallel:
    def loss_fn(model, x, key):
        # Moments that are all alike would compress to nothing, which no real ones do.
        return x * sum((w**2).sum() for w in model)

    return jaxdist.DataParallel(loss_fn, optax.adam(1e-3), shard_optimizer=True)


def large_state(folder: pathlib.Path) -> None:
    random, trainer, batch = np.random.default_rng(0), _trainer(), np.ones(jax.device_count())
    shape = (_MEGABYTES.value * 10**6 // (3 * 20 * 4 * 1024) // 8 * 8, 1024)
    state = trainer.init([random.standard_normal(shape, np.float32) for _ in range(20)])

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(trainer.step(state, batch)[0])

    step()
    own = sum(s.data.nbytes for leaf in jax.tree.leaves(state) for s in leaf.addressable_shards)
    with jaxdist.Checkpoints(folder / "ours", keep=1) as ours, ocp.StandardCheckpointer() as plain:
        saved = _peak_rise(lambda: (ours.save(state), step(), ours.wait()))
        usual = _peak_rise(step)
        restored = _peak_rise(lambda: jax.block_until_ready(ours.restore(state)))
        _say(
            f"A process holds {own / 1e6:.0f} MB. A save raises its peak memory by "
            f"{(saved - usual) / own:.2f}x that, and a restore by {restored / own:.2f}x."
        )

        def save_plainly() -> None:
            plain.save(folder / "plain", jax.tree.leaves(state), force=True)

        contenders = {
            "jaxdist": (lambda: ours.save(state), ours.wait),
            "Orbax": (save_plainly, plain.wait_until_finished),
        }
        times = {name: [] for name in contenders}
        for _ in range(_ROUNDS.value):
            for name, (save, wait) in contenders.items():
                if jax.process_index() == 0:
                    for earlier in [folder / "plain", *(folder / "ours").glob("[0-9]*")]:
                        shutil.rmtree(earlier, ignore_errors=True)
                    os.sync()
                alone, call, after, rest = map(_seconds, (step, save, step, wait))
                times[name].append((call, call + after - alone, call + after + rest))
    for name, rounds in times.items():
        call, blocks, total = map(statistics.median, zip(*rounds, strict=True))
        _say(f"{name}: returns in {call:.2f} s, blocks {blocks:.2f} s, on disk in {total:.2f} s.")


def many_weights(folder: pathlib.Path) -> None:
    random, trainer = np.random.default_rng(0), _trainer()
    state = trainer.init([random.normal(size=(8 + i % 50, 16)) for i in range(_WEIGHTS.value)])
    ours = _seconds(lambda: jaxdist.Checkpoints(folder / "many").save(state))
    arrays = jax.block_until_ready(list(states.to_named(state).values()))
    with ocp.StandardCheckpointer() as plain:
        theirs = _seconds(
            lambda: (plain.save(folder / "many_plain", arrays), plain.wait_until_finished())
        )
    _say(f"First save of {_WEIGHTS.value} weights: jaxdist {ours:.2f} s, Orbax {theirs:.2f} s.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # Orbax logs each stage of a save.
    jaxdist.initialize()
    with tempfile.TemporaryDirectory() as own:
        folder = pathlib.Path(jaxdist.cluster.gather("the folder", own)[0])
        many_weights(folder)
        large_state(folder)
        jaxdist.barrier("done")


if __name__ == "__main__":
    app.run(main)
