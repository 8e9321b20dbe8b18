"""Measures what a loader costs `fit`: a slow one while training, and Grain when resuming.

python -m benchmarks.loaders [--steps=60] [--rounds=3]
jaxdist launch --nproc=2 -m benchmarks.loaders
"""

import statistics
import tempfile
import time

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags

import jaxdist

_STEPS = flags.DEFINE_integer("steps", 60, "Steps in each timing.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timings of each kind.")


def _say(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def sleeping_loader(width: int, steps: int, share: float) -> None:
    """The loader sleeps for `share` of the time that a step computes."""
    trainer = jaxdist.DataParallel(lambda w, x, key: jnp.tanh(x @ w) @ w, optax.sgd(1e-6))
    batch = np.ones((width, width), np.float32)
    state, _ = trainer.step(trainer.init(np.eye(width, dtype=np.float32)), batch)
    results = []
    for _ in range(_ROUNDS.value):
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = trainer.step(state, batch)
        jax.block_until_ready(state)
        own = time.perf_counter() - start

        def loader(pause: float = share * own / steps):
            for _ in range(steps):
                if pause:
                    time.sleep(pause)
                yield batch

        records, start = [], time.perf_counter()
        state = jaxdist.fit(trainer, state, loader(), on_log=records.append, progress=False)
        ratio = (time.perf_counter() - start) / own
        results.append((1000 * own / steps, ratio, records[-1]["data_wait"]))
    step, ratio, wait = map(statistics.median, zip(*results, strict=True))
    _say(
        f"A step of {step:.2f} ms, a loader that sleeps {share:g}x that: fit takes {ratio:.2f}x "
        f"the steps' own time, with data_wait {wait:.0%}."
    )


class _Records:
    reads = 0

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> np.ndarray:
        self.reads += 1
        return np.float32(index % 7)


def resuming_grain(step: int) -> None:
    trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.1))
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # So the count is exact.
    with tempfile.TemporaryDirectory() as folder:
        for end in (step, step + 5):
            records = _Records()
            pipeline = grain.MapDataset.source(records).shuffle(0).batch(4).to_iter_dataset(options)
            state = trainer.init(0.0)
            jaxdist.fit(trainer, state, pipeline, steps=end, checkpoints=folder, progress=False)
    _say(f"Resuming at step {step:,} for 5 steps of 4 records reads {records.reads} records.")


def main(_: list[str]) -> None:
    jaxdist.initialize()
    for share in (1, 2):
        sleeping_loader(768, _STEPS.value, share)
    sleeping_loader(16, 30 * _STEPS.value, share=0)
    for step in (10, 10_000):
        resuming_grain(step)


if __name__ == "__main__":
    app.run(main)
