"""Sends rank 0's arrays to all processes."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import cluster
from jaxdist.placement import _calls
from jaxdist.placement._arrays import SPLIT, WHOLE
from jaxdist.replicas import Replicas, first

_CHUNK_WORDS = 1 << 22  # Bounds the device memory that a broadcast takes to 16 MiB.


@functools.cache
def _sender(words: int) -> tuple[NamedSharding, _calls.Call]:
    mesh = Replicas([jax.local_devices(rank)[0] for rank in range(jax.process_count())]).mesh
    send = _calls.on_replicas(first, mesh, SPLIT, WHOLE)
    return NamedSharding(mesh, SPLIT), _calls.Call("sending rank 0's arrays", mesh, send)


def broadcast(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Returns rank 0's arrays on all ranks, bit for bit."""
    if jax.process_count() == 1:
        return arrays
    listed = [(n, a.shape, a.dtype.name) for n, a in arrays.items() if jax.process_index() == 0]
    layout = cluster.gather("rank 0's arrays", listed)[0]
    sizes = [int(np.prod(shape)) * jnp.dtype(dtype).itemsize for _, shape, dtype in layout]
    chunk = min(_CHUNK_WORDS, 4 ** max((sum(sizes).bit_length() - 1) // 2, 4))  # Few sizes compile.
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
