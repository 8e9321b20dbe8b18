"""Compiles and calls programs on a mesh, and moves arrays to and from it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdist import cluster
from jaxdist.platforms import Tuning, platform_of


def on_replicas(
    fn: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    # With checking on, jax.grad would sum each gradient by itself, ahead of any strategy.
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@contextlib.contextmanager
def tracing_on(mesh: Mesh | None, what: str) -> Iterator[None]:
    """Overrides a mesh or a `disable_jit` of the caller's, and tells peers that this takes long."""
    with cluster.busy(what), jax.set_mesh(mesh), jax.disable_jit(False):
        yield


class Call:
    """A program for one set of argument types, compiled on first use and watched for stalls.

    Attributes:
        max_in_flight: How many calls a loop may leave unfinished.
        runs_alone: Whether a loop should finish those before the next call, to save memory.
    """

    def __init__(
        self,
        what: str,
        mesh: Mesh,
        fn: Callable[..., Any],
        tuning: Tuning = "buckets",
        **jit_args: Any,
    ) -> None:
        self._what, self._mesh, self._tuning = what, mesh, tuning
        self._jitted = jax.jit(fn, **jit_args)
        self._traced: Any = None
        self._compiled: Any = None
        self._has_run = False
        self.max_in_flight, self.runs_alone = 1, False

    def trace(self, *args: Any) -> Any:
        """Returns JAX's `Traced`. The first arguments given, arrays or their types, decide it."""
        if self._traced is None:
            with tracing_on(self._mesh, f"tracing for {self._what}"):
                self._traced = self._jitted.trace(*args)
        return self._traced

    def compile(self, *args: Any) -> Any:
        """Returns JAX's `Compiled`. It does not communicate."""
        if self._compiled is None:
            traced, platform = self.trace(*args), platform_of(self._mesh)
            with tracing_on(self._mesh, f"compiling for {self._what}"):
                options = platform.compiler_options(self._tuning)
                self._compiled = traced.lower().compile(options or None)
            self.max_in_flight, self.runs_alone = platform.queueing(self._compiled)
        return self._compiled

    def __call__(self, *args: Any) -> Any:
        if self._compiled is None:
            self.compile(*args)
        # What a compilation or a restore has freed may have no room for this program's scratch.
        cluster.release_stranded_memory(always=self.runs_alone and not self._has_run)
        self._has_run = True
        with jax.disable_jit(False):
            if self._mesh.is_multi_process:
                return cluster.launch_collective(self._what, self._compiled, *args)
            return self._compiled(*args)


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Puts this process's part of a whole array on its devices."""
    # A CPU device may adopt the memory that it is given, so each gets a copy.
    return from_parts(array.shape, sharding, lambda index: np.array(array[index]))


def from_parts(
    shape: tuple[int, ...], sharding: NamedSharding, part: Callable[[Any], np.ndarray]
) -> jax.Array:
    # This transfer is meant, but JAX counts it as implicit.
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback(shape, sharding, part)


def numbers(array: Any) -> Any:
    """Returns a small array as Python numbers, in a fraction of `jax.device_get`'s time."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(array).tolist()


@functools.lru_cache(maxsize=256)
def _gatherer(mesh: Mesh, *argument_type: Any) -> Call:
    whole = NamedSharding(mesh, PartitionSpec())
    return Call("gathering an array", mesh, lambda x: (x.ravel()[:1], x), out_shardings=whole)


def fetch(array: jax.Array | np.ndarray, mesh: Mesh) -> np.ndarray:
    """Copies a whole array to the host. If it spans processes, they all call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        mesh = getattr(array.sharding, "mesh", mesh)
        _, array = _gatherer(mesh, array.shape, array.dtype, array.sharding)(array)
    return np.array(jax.device_get(array), order="C")
