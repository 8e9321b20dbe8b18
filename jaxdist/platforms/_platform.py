"""Each platform's choices, as one value."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from jaxdist._compat import cuda

# What a program is made of: buckets of our own, sharded weights, or neither.
Tuning = Literal["buckets", "sharded", "plain"]

# JAX 0.10.2 deadlocks on CPU if collectives queue up without bound.
_MOST_QUEUED = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Platform:
    """How to compile and run for one kind of device. The defaults suit an accelerator.

    Attributes:
        options: XLA's options for each kind of program.
        branches_cheaply: Whether a branch costs next to nothing. An accelerator waits for its host.
        uncopied_bytes: From this size on, a message of its own costs less than the copy of an
            array into a bucket.
        merged_bytes: From this size on, an array stays in its bucket but is not copied there: XLA
            merges its collective with the bucket's.
        splits_first_axis: Whether a weight is best split along its first long axis. To gather along
            another one costs a transposition.
        widens_bfloat16: Whether XLA sends float32 for a collective of bfloat16.
        adopts_host_memory: Whether a device may keep the NumPy memory that it is given.
        leaves_weights_split: Whether large weights may stay split for speed alone.
        sums_bfloat16: Whether gradients that were computed in bfloat16 are also summed in it.
        overlaps: Whether collectives travel while the device computes, if they are put in order.
        scatters_soundly: Whether its reduce-scatter can be trusted. If not, an all-to-all serves.
        compiler_scatters: Whether XLA makes a reduce-scatter of a sum that is only used in parts.
        hoists_sums: Whether XLA moves a collective out of a loop that only adds up its results.
        queued_bytes: The most scratch memory of the calls that wait in a queue, if they hold it.
    """

    options: Mapping[Tuning, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    branches_cheaply: bool = False
    uncopied_bytes: float = math.inf
    merged_bytes: float = math.inf
    splits_first_axis: bool = False
    widens_bfloat16: bool = False
    adopts_host_memory: bool = False
    leaves_weights_split: bool = False
    sums_bfloat16: bool = False
    overlaps: bool = False
    scatters_soundly: bool = True
    hoists_sums: bool = False
    compiler_scatters: bool = True
    queued_bytes: int | None = None

    def compiler_options(self, tuning: Tuning) -> dict[str, Any]:
        """Returns our options for XLA, less those that the user has set."""
        own = os.environ.get("XLA_FLAGS", "")
        return {name: v for name, v in self.options.get(tuning, {}).items() if name not in own}

    def queueing(self, compiled: Any) -> tuple[int, bool]:
        """Returns how many calls may be unfinished, and whether all must end before the next."""
        if self.queued_bytes is None:
            return _MOST_QUEUED, False
        scratch = compiled.memory_analysis().temp_size_in_bytes
        depth = min(1 + self.queued_bytes // (scratch + 1), _MOST_QUEUED)
        return depth, scratch > 4 * self.queued_bytes


# XLA would merge the buckets into one all-reduce, which holds two copies of all gradients at once.
_NO_MERGING = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}
_ANY_GPU = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Shared tuning makes a compilation wait for all other processes, so one alone would hang.
    "xla_gpu_shard_autotuning": False,
}

_PLATFORMS = {
    "cpu": Platform(
        options={
            "buckets": _NO_MERGING,
            # By default a CPU gathers every sharded weight before it uses the first.
            "sharded": {
                "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
                **_NO_MERGING,
            },
        },
        branches_cheaply=True,
        uncopied_bytes=2**20,
        widens_bfloat16=True,
        adopts_host_memory=True,
        leaves_weights_split=True,
        compiler_scatters=False,
        queued_bytes=2**24,
    ),
    "gpu": Platform(
        options={
            # Each bucket waits for the one before it, so XLA can merge only within one.
            "buckets": {
                **_ANY_GPU,
                # XLA's model of Hopper and later cards starts sums too late for a slow network.
                # The simple model starts each one about five products ahead.
                "xla_gpu_enable_analytical_sol_latency_estimator": False,
                "xla_gpu_all_reduce_combine_threshold_bytes": 2**33,
                "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**33,
                # Smaller gathers leave a slow link idle, and larger ones hold up the first layers.
                "xla_gpu_all_gather_combine_threshold_bytes": 40 * 2**20,
                "xla_disable_hlo_passes": "all-reduce-contiguous",
            },
            # XLA would merge all scatters into one, after the backward pass. The limits count the
            # bytes of the result, which for a scatter is one device's part.
            "sharded": {
                **_ANY_GPU,
                "xla_gpu_all_gather_combine_threshold_bytes": 2**22,
                "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**18,
            },
            "plain": _ANY_GPU,
        },
        merged_bytes=2**20,
        splits_first_axis=True,
        sums_bfloat16=True,
        overlaps=True,
        hoists_sums=True,
    ),
}
_OTHER = Platform()
# Gloo's reduce-scatter has returned wrong numbers now and then, and has a deadline of its own.
_GLOO = dataclasses.replace(_PLATFORMS["cpu"], scatters_soundly=False)
_TARGET = dataclasses.replace(
    _PLATFORMS["gpu"],
    options={
        name: {**own, **cuda.STAND_IN_OPTIONS} for name, own in _PLATFORMS["gpu"].options.items()
    },
)


def platform_named(name: str) -> Platform:
    return _PLATFORMS.get(name, _OTHER)


def platform_of(mesh: Mesh | None) -> Platform:
    """Returns the platform of a mesh's devices, or of the default ones."""
    device = jax.devices()[0] if mesh is None else mesh.devices.flat[0]
    if device.platform == "cpu" and jax.distributed.is_initialized():
        return _GLOO
    return _TARGET if cuda.is_compile_only(device) else platform_named(device.platform)
