"""Equalities between dynamic sizes, and sizes at which they hold."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdist._compat import sizes as compat

_LARGEST_TRIED = 2**15  # Besides the numbers that the equalities and bounds name.
_TRIES_FOR_A_NAME = 24
_MAX_STEPS = 200

Sizes = dict[str, int]


@dataclasses.dataclass(frozen=True, order=True)
class Equality:
    """`a == b`, which depends on the sizes. It is the same equality as `b == a`."""

    key: str
    text: str = dataclasses.field(compare=False)
    difference: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, a: Any, b: Any) -> "Equality":
        return cls(max(str(a - b), str(b - a)), f"{a} == {b}", a - b)

    @property
    def joins_names(self) -> bool:
        """Whether it only says that two named sizes are equal."""
        return re.fullmatch(r"(?!\d)\w+ == (?!\d)\w+", self.text) is not None

    def holds(self, sizes: Any) -> Any:
        return compat.value_at(self.difference, sizes) == 0


def excluding(equalities: Collection[Equality]) -> str:
    """Returns the constraint that is broken where all of the equalities hold."""
    # They come from several traces, and sizes add up only within one scope.
    differences = jax.export.symbolic_shape(", ".join(each.key for each in equalities))
    return f"{sum(map(compat.magnitude, differences))} >= 1"


def solve(
    wanted: Collection[Equality], unwanted: Collection[Equality], bounds: Sequence[Any], near: Sizes
) -> Sizes | None:
    """Returns sizes at which the `wanted` equalities hold, or None if none are found.

    Args:
        wanted: What must hold.
        unwanted: What should not hold, where there is a choice.
        bounds: Expressions that must not be negative.
        near: The preferred value of each size.
    """
    rules = [*bounds, *(sign * each.difference for each in wanted for sign in (1, -1))]
    named = [int(number) for number in re.findall(r"\b\d{1,9}\b", str(rules))]
    values = np.union1d(np.arange(1, _LARGEST_TRIED), np.array([1, *filter(None, named)]))

    def choices(name: str, chosen: Sizes) -> list[int]:
        sizes = chosen | {name: values}

        def decided(size: Any) -> bool:
            return name in compat.names_in(size) and compat.names_in(size) <= sizes.keys()

        allowed, cost = np.ones(len(values), bool), abs(values - near[name] - 0.25)
        for rule in filter(decided, rules):
            allowed &= compat.value_at(rule, sizes) >= 0
        for equality in (each for each in unwanted if decided(each.difference)):
            cost += _LARGEST_TRIED * equality.holds(sizes)
        return values[allowed][np.argsort(cost[allowed])[:_TRIES_FOR_A_NAME]].tolist()

    def attempts(names: Sequence[str], chosen: Sizes) -> Iterator[Sizes]:
        yield chosen
        for value in choices(names[0], chosen) if names else ():
            yield from attempts(names[1:], chosen | {names[0]: value})

    tied = sorted(set().union(*(compat.names_in(each.difference) for each in wanted)))
    free = [name for name in near if name not in tied]
    for first in range(len(tied) or 1):  # The size that is chosen last can reach any value.
        names = [*tied[first:], *tied[:first], *free]
        for sizes in itertools.islice(attempts(names, {}), _MAX_STEPS + len(names)):
            if len(sizes) == len(names):
                return sizes
    return None
