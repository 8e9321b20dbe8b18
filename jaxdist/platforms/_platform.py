"""Each platform's choices, as one value."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import jax
from jax.sharding import Mesh

# What a program is made of: buckets of our own, sharded weights, or neither.
Tuning = Literal["buckets", "sharded", "plain"]

# JAX 0.10.2 deadlocks on CPU if collectives queue up without bound.
_MOST_QUEUED = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Platform:
    """How to compile and run for one kind of device. The defaults suit an accelerator.

    Attributes:
        options: XLA's options for each kind of program.
        branches_cheaply: Whether a `cond` costs next to nothing. An accelerator waits for its host.
        uncopied_bytes: From this size on, a message of its own costs less than the copy of an
            array into a bucket.
        widens_bfloat16: Whether XLA sends float32 for a collective of bfloat16.
        adopts_host_memory: Whether a device may keep the NumPy memory that it is given.
        leaves_weights_split: Whether large weights may stay split for speed alone.
        queued_bytes: The most scratch memory of the calls that wait in a queue, if they hold it.
    """

    options: Mapping[Tuning, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    branches_cheaply: bool = False
    uncopied_bytes: float = math.inf
    widens_bfloat16: bool = False
    adopts_host_memory: bool = False
    leaves_weights_split: bool = False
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


# XLA would merge the buckets into one all-reduce. On a GPU that could not overlap the backward
# pass, and on a CPU it holds two copies of all gradients at once.
_NO_MERGING = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}
_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}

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
        queued_bytes=2**24,
    ),
    "gpu": Platform(
        options={
            "buckets": {"xla_gpu_all_reduce_combine_threshold_bytes": 0, **_OVERLAP},
            "sharded": _OVERLAP,
        },
    ),
}
_OTHER = Platform()


def platform_named(name: str) -> Platform:
    return _PLATFORMS.get(name, _OTHER)


def platform_of(mesh: Mesh | None) -> Platform:
    """Returns the platform of a mesh's devices, or of the default ones."""
    return platform_named(jax.default_backend() if mesh is None else mesh.devices.flat[0].platform)
