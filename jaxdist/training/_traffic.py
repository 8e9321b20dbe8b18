"""What a step sends."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jaxdist._compat import tracing
from jaxdist.sync import Ledger


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Arrays that travel together.

    Attributes:
        names: The weights in it. Empty for a collective of the model or of a sharded optimizer.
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
            f"{_size(self.bytes_per_step)} in {self.messages_per_step:.3g} "
            f"message{'s' * (self.messages_per_step != 1)} a step"
        ]
        for bucket in self.buckets:
            names = ", ".join(bucket.names[:3]) or "(model or optimizer)"
            more = f" and {len(bucket.names) - 3} more" if len(bucket.names) > 3 else ""
            kinds = " + ".join(bucket.collectives)
            lines.append(
                f"  {_size(bucket.nbytes):>9}  {_when(bucket.rate)}  {kinds}: {names}{more}"
            )
        return "\n".join(lines)


def _size(nbytes: float) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 3)
    return f"{nbytes / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB')[power]}"


def _when(rate: float) -> str:
    if rate == 0:
        return "in warm-up or as a fallback"
    if rate < 1:
        return f"every {1 / rate:.3g} steps"
    return "every step" if rate == 1 else f"{rate:.3g} times a step"


def _sent(kind: str, operand: Any, replicas: int, platform: str) -> float:
    itemsize = operand.dtype.itemsize
    if platform == "cpu" and operand.dtype == jnp.bfloat16:
        itemsize = 4  # XLA's CPU compiler widens it.
    others = (replicas - 1) / replicas
    shares = {"all_reduce": 2 * others, "all_gather": replicas - 1, "collective_permute": 1}
    return operand.size * itemsize * shares.get(kind, others)


def measure(jaxpr: Any, ledger: Ledger, strategy: str, replicas: int, platform: str) -> Traffic:
    """Reads the collectives of a traced step."""
    buckets: dict[Any, Bucket] = {}
    found = tracing.collectives(jaxpr) if replicas > 1 else ()
    for i, (kind, operand, scopes, times) in enumerate(found):
        key: Any = next((scope for scope in scopes if scope in ledger.buckets), i)
        names, rate = ledger.buckets.get(key, ((), 1.0))
        known = buckets.get(key, Bucket(names, (), 0, rate * times))
        nbytes = known.nbytes + _sent(kind, operand, replicas, platform)
        buckets[key] = Bucket(names, (*known.collectives, kind), nbytes, known.rate)
    return Traffic(strategy, replicas, tuple(buckets.values()))
