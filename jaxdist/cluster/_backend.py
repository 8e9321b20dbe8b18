"""Starting the devices of a process that has joined, so that only jaxdist's deadlines apply."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

from jaxdist.cluster import health
from jaxdist.cluster._gather import barrier


def start(timeout: float) -> None:
    """Runs a tiny collective now: the first one gives a late peer 30 s, whatever `timeout` is."""
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    with health.busy("starting its devices"), _gloo_deadline(2 * health.patience(timeout)):
        mesh = Mesh(np.array(jax.devices()), ("all",))
        everywhere = PartitionSpec()
        one = jax.make_array_from_callback(
            (), NamedSharding(mesh, everywhere), lambda _: np.float32(1)
        )
        total = jax.shard_map(
            lambda x: jax.lax.psum(x, "all"),
            mesh=mesh,
            in_specs=everywhere,
            out_specs=everywhere,
            check_vma=False,
        )
        compiled = jax.jit(total).lower(one).compile()
    barrier("jaxdist.initialize")
    with _without_stdout():
        health.launch_collective("the first collective", compiled, one).block_until_ready()


@contextlib.contextmanager
def _gloo_deadline(seconds: float) -> Iterator[None]:
    """Replaces XLA's 30 minutes for a collective. XLA reads its flags once, inside the block.

    They are then put back, because another copy of XLA, such as TensorFlow's, aborts on a flag
    that it does not know.
    """
    before = os.environ.get("XLA_FLAGS")
    flags = (before or "").strip()
    if flags and not flags.startswith("-"):  # XLA takes this for the name of a file of flags.
        with open(flags) as file:
            flags = file.read()
    os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_collective_timeout_seconds={math.ceil(seconds)}"
    try:
        yield
    finally:
        if before is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = before


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """Hides Gloo's greeting, which calls each device a rank and would spoil piped output."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
