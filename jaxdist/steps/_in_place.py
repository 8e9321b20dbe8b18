"""Estimates whether a step has less to do if large weights stay split over the devices.

If they do, every device sees all rows. It multiplies by its own part of each large weight
and updates only that part, so no gradient travels. But it repeats all the other work. That pays
where the weights outweigh the activations. The costs were measured on CPUs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdist import jaxprs
from jaxdist.states import Layout, with_split_weights
from jaxdist.steps.loss import LossTrace

_LEAST_IN_PLACE = 2**18  # Numbers in a weight. Below `LEAST_MOVED`, a state cannot follow.
# Costs are in the time that it takes to compute one more number of an activation.
_WEIGHT = 1.5  # Sending and updating a weight on every device. It is 2.3, less a margin.
_MESSAGE = 2**16
_PRODUCT = 1 / 32  # A multiplication and addition within a matrix product.
_MOST_ACTIVATIONS = 4  # For each number of the weights that a device holds, if memory is the aim.


class _Work(NamedTuple):
    cost: float  # If every device does all of it.
    weight: str | None = None  # The large weight that it reads, and which it is divided by.


def in_place(
    layout: Layout, are_sharded: bool, traces: Callable[[], Sequence[LossTrace]]
) -> Layout | None:
    """Returns the layout with large weights that stay in place, or None if that would be slower.

    Args:
        layout: That of the state.
        are_sharded: Whether its weights are split already, to save memory.
        traces: Gives the loss for each micro-batch of the whole batch.
    """
    sizes = {n: x.size for n, x in layout.abstract.model.items() if x.size >= _LEAST_IN_PLACE}
    split = with_split_weights(layout, sizes) if sizes and not are_sharded else layout
    sizes = {name: size for name, size in sizes.items() if name in split.split_weights}
    # Sharded weights would be gathered, frozen or not.
    saved = sum(size for name, size in sizes.items() if are_sharded or name in layout.trained)
    if not saved:
        return None
    work = [item for trace in traces() for item in _work(trace.jaxpr, _places(trace, sizes), 1)]
    cost, limit = sum(item.cost for item in work), _WEIGHT * saved
    if are_sharded:
        limit = min(limit, _MOST_ACTIVATIONS * saved / layout.mesh.size)
    # A weight that is read in another way, as by a convolution, would be gathered after all.
    return split if cost <= limit and sizes.keys() <= {item.weight for item in work} else None


def _places(trace: LossTrace, names: Mapping[str, int]) -> dict[int, str]:
    return {i: name for i, name in enumerate(sorted(trace.inputs.model)) if name in names}


def _work(jaxpr: Any, weights: Mapping[int, str], times: int) -> Iterator[_Work]:
    """`weights` names the inputs that are large weights, by their place."""
    origin = jaxprs.origins(jaxpr)
    for eqn in jaxprs.equations(jaxpr):
        kind = eqn.primitive.name
        names = [weights.get(found.place) if found else None for found in map(origin, eqn.invars)]
        for body, places in jaxprs.bodies_with_places(eqn):
            inner = {i: name for i, place in enumerate(places) if (name := names[place])}
            yield from _work(body, inner, times * eqn.params.get("length", 1))
        if kind == "while":  # Its number of rounds is not known.
            yield _Work(math.inf)
        if jaxprs.bodies(eqn) or jaxprs.is_copy(eqn):
            continue
        size = sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
        if kind in ("dot_general", "gather") and any(names):
            yield _Work(times * (size + _MESSAGE), next(filter(None, names)))
        else:
            yield _Work(times * size * (1 + _PRODUCT * jaxprs.terms(eqn)))
