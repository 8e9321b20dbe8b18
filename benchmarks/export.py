"""Times a loaded model's call against `jax.jit`, and measures the memory of `save` and `load`.

python -m benchmarks.export calls
python -m benchmarks.export decode
python -m benchmarks.export memory
"""

import functools
import itertools
import multiprocessing
import resource
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import app
from flax import nnx

import jaxdist
from examples import gpt2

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


def _write_row(w, x, position, cache):
    cache = jax.lax.dynamic_update_slice(cache, (x @ w)[:, None], (0, position, 0))
    return {"logits": cache[:, position], "cache": cache}


def _decoder(step, token, cache, positions):
    """Returns a function that takes the next step, and hands the cache on."""
    out, counter = {"cache": cache}, itertools.cycle(map(np.int32, range(positions)))

    def call():
        out.update(step(token, next(counter), out["cache"]))
        return out["logits"]

    return call


def _time_decode(name, path, fn, weights, token, make_cache, positions):
    """`fn(weights, token, position, cache)` is the source of the bundle's `decode`."""
    by_hand = functools.partial(jax.jit(fn, donate_argnums=3), weights)
    steps = by_hand, jaxdist.load(path, donate=["cache"]).decode, jaxdist.load(path).decode
    contenders = [_decoder(step, token, make_cache(), positions) for step in steps]
    expected, _, compiled = contenders[0](), contenders[2](), []

    def count(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    np.testing.assert_allclose(contenders[1](), expected, atol=1e-4)
    original, donated = _microseconds(contenders[:2])
    jax.monitoring.unregister_event_duration_listener(count)
    (copied,) = _microseconds(contenders[2:])
    megabytes = sum(array.nbytes for array in jax.tree.leaves(make_cache())) / 1e6
    print(
        f"{name:<9}{megabytes:>9.0f}{original:>12.1f}{donated:>11.1f}{donated / original:>7.2f}"
        f"{sum(compiled):>10}{copied:>16.1f}"
    )


def decode():
    print("model     cache MB  jax.jit us  loaded us  ratio  compiles  not donated us")
    spec = jaxdist.InputSpec
    with tempfile.TemporaryDirectory() as path:
        w, specs = jnp.eye(256), [spec([None, 256]), spec([], "int32"), spec([None, 16384, 256])]
        jaxdist.save(None, path, functions={"decode": (_write_row, specs)}, variables=w)
        cache = functools.partial(jnp.zeros, (4, 16384, 256))
        _time_decode("one row", path, _write_row, w, jnp.ones((4, 256)), cache, 16384)

        model = gpt2.Gpt2(vocab=1000, context=256, width=256, heads=4, layers=4)
        gpt2.save(model, path)
        graph, state = nnx.split(model)
        weights, treedef = jax.tree.flatten(state)  # A list is quicker to pass than NNX's state.

        def step(weights, *inputs):
            return nnx.merge(graph, treedef.unflatten(weights)).decode(*inputs)

        def prefilled():
            return jaxdist.load(path).prefill(np.ones((4, 1), np.int32))["cache"]

        _time_decode("GPT-2", path, step, weights, jnp.ones(4, jnp.int32), prefilled, 256)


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
    for name in argv[1:] or ("calls", "decode", "memory"):
        {"calls": calls, "decode": decode, "memory": memory}[name]()


if __name__ == "__main__":
    app.run(main)
