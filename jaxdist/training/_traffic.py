"""What a step sends."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jaxdist import jaxprs, targets
from jaxdist.data import BatchShapes
from jaxdist.placement import Topology
from jaxdist.steps import TrainingStep


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Arrays that travel together.

    Attributes:
        names: The weights in it. Empty for a collective of the model, of a sharded optimizer, or
            that XLA adds to the whole-batch program.
        collectives: The kind of each of its messages.
        nbytes: What one replica sends when it travels, if collectives run as a ring.
        rate: How often it travels, for each step, in the long run.
    """

    names: tuple[str, ...]
    collectives: tuple[str, ...]
    nbytes: float
    rate: float


@dataclasses.dataclass(frozen=True, repr=False)
class Traffic:
    """The buckets of a step. `DataParallel.traffic` makes it, and it prints as a table."""

    strategy: str
    replicas: int
    buckets: tuple[Bucket, ...]

    @property
    def bytes_per_step(self) -> float:
        """What one replica sends, averaged over a period, after any warm-up."""
        return sum(bucket.nbytes * bucket.rate for bucket in self.buckets)

    @property
    def messages_per_step(self) -> float:
        """The number of collectives, averaged in the same way."""
        return sum(len(bucket.collectives) * bucket.rate for bucket in self.buckets)

    def __repr__(self) -> str:
        lines = [
            f"{self.strategy} on {self.replicas} replica{'s' * (self.replicas > 1)}: each sends "
            f"{in_units(self.bytes_per_step)} in {self.messages_per_step:.3g} "
            f"message{'s' * (self.messages_per_step != 1)} a step"
        ]
        alike = collections.defaultdict(list)
        for bucket in self.buckets:
            alike[bucket.names, bucket.collectives, bucket.rate].append(bucket.nbytes)
        for (names, kinds, rate), sizes in alike.items():
            what = ", ".join(names[:3]) or f"{len(sizes)} of the model or optimizer"
            what += f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"  {in_units(sum(sizes)):>9}  {_when(rate)}  {' + '.join(kinds)}: {what}")
        return "\n".join(lines)


def in_units(nbytes: float) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 3)
    return f"{nbytes / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB')[power]}"


def _when(rate: float) -> str:
    if rate == 0:
        return "in warm-up or as a fallback"
    if rate < 1:
        return f"every {1 / rate:.3g} steps"
    return "every step" if rate == 1 else f"{rate:.3g} times a step"


def measure(step: TrainingStep, shapes: BatchShapes) -> Traffic:
    topology, args = step.plan.layout.topology, step.abstract_arguments(shapes)
    buckets: Iterable[Bucket] = ()
    is_compilers = step.plan.view.name == "whole" or step.plan.keeps_gathered
    if topology.mesh.size > 1 and is_compilers:  # XLA adds collectives of its own.
        found = targets.Schedule.read(step.call.compile(*args).as_text(), topology.mesh.size)
        buckets = (Bucket((), (c.kind,), c.sent, times) for c, times in found.collectives)
    elif topology.replicas > 1:
        buckets = _traced_buckets(step.with_all_syncs.call.trace(*args), topology)
    return Traffic(repr(step.plan.strategy), topology.replicas, tuple(buckets))


def _traced_buckets(traced: Any, topology: Topology) -> Iterable[Bucket]:
    """Reads the collectives that the per-replica program spells out."""
    noted = dict(traced.out_info[0].buckets)
    buckets: dict[Any, Bucket] = {}
    for i, (kind, operand, scopes, times) in enumerate(jaxprs.collectives(traced.jaxpr)):
        key: Any = next((scope for scope in scopes if scope in noted), i)
        names, rate = noted.get(key, ((), 1.0))
        known = buckets.get(key, Bucket(names, (), 0, rate * times))
        is_widened = topology.platform.widens_bfloat16 and operand.dtype == jnp.bfloat16
        nbytes = operand.size * (4 if is_widened else operand.dtype.itemsize)
        total = known.nbytes + targets.bytes_sent(kind, nbytes * topology.width, topology.replicas)
        buckets[key] = Bucket(names, (*known.collectives, kind), total, known.rate)
    return buckets.values()
