"""Runs two models side by side: pairs their inputs, and makes feeds that suit both."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.inspection._random import choose_sizes, trial_feeds
from jaxdist.inspection._sides import Arrays, Side, interface_of
from jaxdist.program import Program, Variable, check_shapes, conform, holds, is_key, mlir, symbols
from jaxdist.program.trials import Domain, Trial

_SIZES = ((1, 32), (3, 45))  # The batch size and other sizes. An image must survive its pooling.


def _partners(lead: Side, other: Side) -> list[Variable]:
    """Returns the input of `other` for each of `lead`: by name, or else by position."""
    ours, theirs = lead.interface.inputs, other.interface.inputs
    by_name = {variable.name: variable for variable in theirs}
    names = [variable.name for variable in ours]
    if by_name.keys() == set(names):
        return [by_name[name] for name in names]
    if len(ours) == len(theirs) and by_name.keys().isdisjoint(names):
        return list(theirs)
    raise ValueError(
        f"{lead.path} takes the inputs {names}, but {other.path} takes {list(by_name)}, so they "
        "cannot be given the same feeds. Compare models with the same inputs."
    )


def _common_interface(lead: Side, other: Side) -> Program:
    """Returns the inputs of `lead`, with the fixed sizes and the constraints of both sides."""
    inputs, constraints = lead.interface.inputs, list(lead.interface.constraints)
    fixed: dict[Any, int] = {}
    for ours, theirs in zip(inputs, _partners(lead, other), strict=True):
        for size, their_size in zip(ours.dims, theirs.dims, strict=False):
            if isinstance(size, str) and isinstance(their_size, int):
                fixed[size] = their_size
    names = set(symbols(size for variable in inputs for size in variable.dims))
    constraints += [rule for rule in other.interface.constraints if names >= set(symbols([rule]))]
    constraints += [f"{size} {sign} {n}" for size, n in fixed.items() for sign in (">=", "<=")]
    return interface_of(inputs, list(dict.fromkeys(constraints)))


def _trial_sizes(program: Program) -> list[dict[str, int]]:
    """Returns two sets of sizes that are allowed, and that differ wherever the constraints let."""
    leading = symbols(size for variable in program.inputs for size in variable.dims[:1])
    least = choose_sizes(program, None, None)
    chosen: list[dict[str, int]] = []
    for batch_size, length in _SIZES:
        sizes = least.copy()
        for i, name in enumerate(sizes):
            wanted = batch_size if name in leading else length + i  # Unequal, to show a mix-up.
            nearest = sorted(range(1, sizes[name] + 2 * length), key=lambda n: abs(n - wanted))
            taken = [each[name] for each in chosen]
            for size in (*(n for n in nearest if n not in taken), sizes[name]):
                sizes[name] = size
                if all(holds(rule, sizes) for rule in program.constraints):
                    break
        chosen.append(sizes)
    return chosen


def _given_to(side: Side, variables: Sequence[Variable], values: Sequence[Any]) -> Arrays:
    """Converts feeds that were made for the other side, whose floats or integers may be wider."""
    feeds = {}
    for variable, value in zip(variables, values, strict=True):
        if not is_key(variable.dtype) and value.dtype != variable.dtype:
            value = np.asarray(mlir.to_physical(value))
            for kind, widest in ((jnp.floating, np.float64), (jnp.integer, np.int64)):
                value = value.astype(widest) if jnp.issubdtype(value.dtype, kind) else value
        feeds[variable.name] = value
    try:
        feeds = {variable.name: conform(variable, feeds[variable.name]) for variable in variables}
        check_shapes(variables, [x.shape for x in feeds.values()], side.interface.constraints)
    except ValueError as error:
        raise ValueError(f"{side.path} does not take the feeds. {error}") from None
    return feeds


@dataclasses.dataclass(frozen=True)
class PairedRun:
    """What each side was given and gave. Outputs paired by position have the first's names."""

    feeds: Sequence[Arrays]
    states: Sequence[Arrays]
    outputs: Sequence[Arrays]
    trial: Trial | None


class Pair:
    """Two models. Each carries its state from one run to the next.

    Attributes:
        lead: The one whose inputs the feeds are made for. It is a bundle if either is.
        interface: A program with those inputs, and the constraints of both.
        domain: The inputs that suit both.
        coarse: Whether either may compute with fewer digits than float32 has.
    """

    def __init__(self, sides: Sequence[Side]) -> None:
        self.sides = list(sides)
        self.lead, other = sorted(sides, key=lambda side: not side.is_bundle)
        self.interface = _common_interface(self.lead, other)
        self.coarse = self.lead.coarse or other.coarse
        self._states: list[Arrays] = [{}, {}]
        tables = {}
        for ours, theirs in zip(self.interface.inputs, _partners(self.lead, other), strict=True):
            lengths = [self.lead.domain.tables.get(ours.name), other.domain.tables.get(theirs.name)]
            if any(lengths) or self.lead.is_foreign or other.is_foreign:
                tables[ours.name] = min(filter(None, lengths), default=2)
        a, b = self.lead.domain, other.domain
        self.domain = Domain(tables, a.may_hang or b.may_hang, a.picks or b.picks)

    def sizes(
        self, batch_size: int | None, sizes: Mapping[str, int] | None, *, has_feeds: bool
    ) -> list[dict[str, int]]:
        """Returns the sets of dynamic sizes to make random feeds for."""
        if batch_size is None and not sizes:
            return [] if has_feeds else _trial_sizes(self.interface)
        if has_feeds:
            raise ValueError("Sizes are for random feeds only: a feed that is given is used whole.")
        return [choose_sizes(self.interface, batch_size, sizes)]

    def run(self, inputs: Sequence[Any], trial: Trial | None = None) -> PairedRun:
        feeds = [_given_to(side, _partners(self.lead, side), inputs) for side in self.sides]
        states = self._states
        a, b = (side.run(*given) for side, *given in zip(self.sides, feeds, states, strict=True))
        self._states = [
            {name: outputs[output] for name, output in side.new_state.items()}
            for side, outputs in zip(self.sides, (a, b), strict=True)
        ]
        if len(a) == len(b) and a.keys().isdisjoint(b):
            b = dict(zip(a, b.values(), strict=True))
        return PairedRun(feeds, states, (a, b), trial)

    def trial_runs(
        self, trials: Sequence[Trial], sizes: Sequence[Mapping[str, int]], seed: int
    ) -> Iterator[PairedRun]:
        """Each trial starts from the saved state, and runs at each of the sizes in turn."""
        generator = np.random.default_rng(seed)
        for trial in trials:
            self._states = [{}, {}]
            for each in sizes:
                feeds = trial_feeds(self.interface, each, trial, generator, self.domain.tables)
                yield self.run(list(feeds.values()), trial)
