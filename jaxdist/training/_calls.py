"""Compiles and calls programs on a mesh, and moves arrays to and from it."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdist import cluster

# XLA would merge the buckets into one all-reduce. On a GPU that could not overlap the backward
# pass, and on a CPU it holds two copies of all gradients at once.
_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"},
    "gpu": {
        "xla_gpu_all_reduce_combine_threshold_bytes": 0,
        "xla_gpu_enable_latency_hiding_scheduler": True,
    },
}


def compiler_options(platform: str) -> dict[str, Any]:
    """Returns our XLA options for a platform, less those that the user has set."""
    options = _OPTIONS.get(platform, {})
    return {name: v for name, v in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def on_replicas(
    fn: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    # With checking on, jax.grad would sum each gradient by itself, ahead of any strategy.
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


class Call:
    """A program for one set of argument types, compiled on first use and watched for stalls."""

    def __init__(self, what: str, mesh: Mesh, fn: Callable[..., Any], **jit_args: Any) -> None:
        self._what, self._mesh = what, mesh
        self._jitted = jax.jit(fn, **jit_args)
        self._traced: Any = None
        self._compiled: Any = None

    def trace(self, *args: Any) -> Any:
        """Returns the jaxpr. The first arguments given, arrays or their types, decide it."""
        if self._traced is None:
            # The caller may have set a mesh of their own.
            with cluster.busy(f"tracing for {self._what}"), jax.set_mesh(self._mesh):
                self._traced = self._jitted.trace(*args)
        return self._traced.jaxpr

    def __call__(self, *args: Any) -> Any:
        if self._compiled is None:
            self.trace(*args)
            options = compiler_options(self._mesh.devices.flat[0].platform)
            with cluster.busy(f"compiling for {self._what}"), jax.set_mesh(self._mesh):
                self._compiled = self._traced.lower().compile(options or None)
        if self._mesh.is_multi_process:
            return cluster.launch_collective(self._what, self._compiled, *args)
        return self._compiled(*args)


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Puts this process's part of a whole array on its devices."""
    # A CPU device may adopt the memory that it is given, so each gets a copy.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


@functools.lru_cache(maxsize=256)
def _gatherer(mesh: Mesh, *argument_type: Any) -> Call:
    whole = NamedSharding(mesh, PartitionSpec())
    return Call("gathering an array", mesh, lambda x: (x.ravel()[:1], x), out_shardings=whole)


def fetch(array: jax.Array | np.ndarray, mesh: Mesh) -> np.ndarray:
    """Copies a whole array to the host. If it spans processes, they all call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        _, array = _gatherer(mesh, array.shape, array.dtype, array.sharding)(array)
    return np.array(array, order="C")
