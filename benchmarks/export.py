"""Times a loaded model's call against `jax.jit`, and measures the memory of `save` and `load`.

python -m benchmarks.export calls
python -m benchmarks.export memory
"""

import multiprocessing
import resource
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

import jaxdist

_MODELS = {"small": (2, 64, 8), "deep": (60, 64, 32), "wide": (8, 1024, 64)}  # Blocks, width, rows.
_ROUNDS = 30
_ROUND_SECONDS = 0.05


def _residual(blocks, x):
    for block in blocks:
        x = x + jnp.tanh(x @ block["w"] + block["b"])
    return x


def _microseconds(contenders):
    """Returns each one's median time. They take turns, so that noise falls on all alike."""
    times = [[] for _ in contenders]
    for _ in range(_ROUNDS):
        for call, samples in zip(contenders, times, strict=True):
            end = time.perf_counter() + _ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call().block_until_ready()
                samples.append(time.perf_counter() - start)
    return [1e6 * np.median(samples) for samples in times]


def _time_calls(count, width, rows):
    keys = jax.random.split(jax.random.key(0), count)
    blocks = [
        {"w": jax.random.normal(key, (width, width)) / width, "b": jnp.zeros(width)} for key in keys
    ]
    x, original = jnp.ones((rows, width)), jax.jit(_residual)
    with tempfile.TemporaryDirectory() as path:
        jaxdist.save(_residual, path, [jaxdist.InputSpec([None, width])], variables=blocks)
        loaded = jaxdist.load(path)
    np.testing.assert_allclose(loaded(x), original(blocks, x), rtol=1e-5)
    return _microseconds([lambda: original(blocks, x), lambda: loaded(x)])


def calls():
    print("model   jax.jit us  loaded us  ratio")
    for name, sizes in _MODELS.items():
        original, loaded = _time_calls(*sizes)
        print(f"{name:<7}{original:>11.1f}{loaded:>11.1f}{loaded / original:>7.2f}")


def _peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB.


def _measure(action, path, arrays):
    """Runs in a fresh process, whose baseline is JAX started and no weight made."""
    jnp.zeros(1).block_until_ready()
    baseline = _peak_gigabytes()
    if action == "save":
        weights = [jnp.full(250_000_000 // arrays, i + 1.0) for i in range(arrays)]
        jax.block_until_ready(weights)
        start = time.perf_counter()
        jaxdist.save(lambda ws: sum(w.max() for w in ws), path, [], variables=weights)
    else:
        start = time.perf_counter()
        jaxdist.load(path)().block_until_ready()
    seconds, peak = time.perf_counter() - start, _peak_gigabytes() - baseline
    print(f"{action:<7}{arrays:>7}{peak:>9.2f}{seconds:>9.1f}", flush=True)


def memory():
    print("1 GB    arrays  peak GB  seconds", flush=True)
    for arrays in (1, 50):
        with tempfile.TemporaryDirectory() as path:
            for action in ("save", "load"):
                context = multiprocessing.get_context("spawn")
                with context.Pool(1) as pool:
                    pool.apply(_measure, (action, path, arrays))


def main(argv):
    for name in argv[1:] or ("calls", "memory"):
        {"calls": calls, "memory": memory}[name]()


if __name__ == "__main__":
    app.run(main)
