"""Lets rank 0 do the file work of all processes. Every process calls these functions."""

import builtins
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import cluster
from jaxdist.placement import _calls
from jaxdist.placement._arrays import SPLIT, WHOLE
from jaxdist.replicas import Replicas, first

_CHUNK_WORDS = 1 << 22  # Bounds the device memory that a broadcast takes to 16 MiB.


def on_rank_zero(what: str, fn: Callable[[], Any]) -> Any:
    """Returns rank 0's `fn()`, a JSON value, on all ranks. All raise its ValueError or OSError."""
    result, error, failure = None, None, None
    if jax.process_index() == 0:
        try:
            with cluster.busy(what):
                result = fn()
        except (ValueError, OSError) as caught:
            kind = next(cls for cls in type(caught).__mro__ if cls.__module__ == "builtins")
            error, failure = caught, (kind.__name__, str(caught))
    result, failure = cluster.gather(what, (result, failure))[0]
    if failure:
        raise error or getattr(builtins, failure[0])(f"On rank 0: {failure[1]}")
    return result


def collect(arrays: Mapping[str, jax.Array]) -> dict[str, np.ndarray]:
    """Returns global arrays as whole NumPy arrays on rank 0, and nothing on other ranks."""
    whole = {}
    for name, array in arrays.items():
        value: Any = array
        if not array.size:
            value = np.zeros(array.shape, array.dtype)
        elif not (array.is_fully_addressable or array.is_fully_replicated):
            value = _calls.fetch(array, array.sharding.mesh)  # type: ignore[attr-defined]
        if jax.process_index() == 0:
            whole[name] = value
    return jax.device_get(whole)


@functools.cache
def _sender(words: int) -> tuple[NamedSharding, _calls.Call]:
    mesh = Replicas([jax.local_devices(rank)[0] for rank in range(jax.process_count())]).mesh
    send = _calls.on_replicas(first, mesh, SPLIT, WHOLE)
    return NamedSharding(mesh, SPLIT), _calls.Call("sending rank 0's arrays", mesh, send)


def broadcast(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Returns rank 0's arrays on all ranks, bit for bit."""
    if jax.process_count() == 1:
        return arrays
    layout = on_rank_zero(
        "listing rank 0's arrays", lambda: [(n, a.shape, a.dtype.name) for n, a in arrays.items()]
    )
    sizes = [int(np.prod(shape)) * jnp.dtype(dtype).itemsize for _, shape, dtype in layout]
    chunk = min(_CHUNK_WORDS, 4 ** (sum(sizes).bit_length() // 2 + 1))  # Few sizes compile.
    words = np.zeros((sum(sizes) // (4 * chunk) + 1, 1, chunk), np.uint32)
    views = np.split(words.reshape(-1).view(np.uint8), np.cumsum(sizes))
    for view, array in zip(views, arrays.values(), strict=False):  # Only rank 0 has any.
        view[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    by_rank, send = _sender(chunk)
    for row in words:
        row[:] = send(jax.make_array_from_process_local_data(by_rank, row))
    return {
        name: view.view(jnp.dtype(dtype)).reshape(shape)
        for view, (name, shape, dtype) in zip(views, layout, strict=False)
    }
