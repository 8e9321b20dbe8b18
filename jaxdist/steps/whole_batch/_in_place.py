"""Decides which large arrays stay split over the devices, so that a step has less to do.

If the weights do, every device sees all rows. It multiplies by its own part of each large weight
and updates only that part, so no gradient travels. But it repeats all the other work. That pays
where the weights outweigh the activations. Otherwise the optimizer's state alone can stay split.
The costs were measured on CPUs, so no other platform uses this.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdist import jaxprs
from jaxdist.steps._loss_trace import LossTrace, Task
from jaxdist.steps.packing import MODEL, under, update_for, with_split_state, with_split_weights
from jaxdist.sync import GradAllReduce

_LEAST_IN_PLACE = 2**18  # Numbers in a weight. Below `LEAST_MOVED`, a state cannot follow.
# Costs are in the time that it takes to compute one more number of an activation.
_WEIGHT = 1.5  # Sending and updating a weight on every device. It is 2.3, less a margin.
_MESSAGE = 2**16
_PRODUCT = 1 / 32  # A multiplication and addition within a matrix product.
_MOST_ACTIVATIONS = 4  # For each number of the weights that a device holds, if memory is the aim.


class _Work(NamedTuple):
    cost: float  # If every device does all of it.
    weight: str | None = None  # The large weight that it reads, and which it is divided by.


def in_place(task: Task, traces: Callable[[], Sequence[LossTrace]]) -> Task | None:
    """Returns the task with large weights that stay in place, or None if that would be slower.

    `traces` gives the loss for each micro-batch of the whole batch.
    """
    setup, layout = task.setup, task.layout
    sizes = {
        n: e.size for n, e in under(MODEL, layout.entries).items() if e.size >= _LEAST_IN_PLACE
    }
    if not (sizes and _is_allowed(task)):
        return None
    split = layout if setup.shard_weights else with_split_weights(setup, layout, sizes)
    sizes = {name: size for name, size in sizes.items() if MODEL + name in split.partitions}
    # Sharded weights would be gathered, frozen or not.
    saved = sum(size for n, size in sizes.items() if setup.shard_weights or n in layout.trained)
    if not saved:
        return None
    work = [item for trace in traces() for item in _work(trace.jaxpr, _places(trace, sizes), 1)]
    cost, limit = sum(item.cost for item in work), _WEIGHT * saved
    if setup.shard_weights:
        limit = min(limit, _MOST_ACTIVATIONS * saved / layout.mesh.size)
    # A weight that is read in another way, as by a convolution, would be gathered after all.
    if cost > limit or not sizes.keys() <= {item.weight for item in work}:
        return None
    return dataclasses.replace(task, layout=split, moves_activations=True)


def sharing_the_update(task: Task) -> Task:
    """Returns the task in which each device updates only its part of the large weights."""
    if task.setup.shard_weights or not _is_allowed(task):
        return task
    return dataclasses.replace(task, layout=with_split_state(task.setup, task.layout))


def _is_allowed(task: Task) -> bool:
    setup, mesh = task.setup, task.layout.mesh
    if mesh.size == 1 or mesh.devices.flat[0].platform != "cpu" or setup.given_mesh is not None:
        return False
    if setup.strategy != GradAllReduce():
        return False
    if setup.shard_weights:
        return setup.shard_weights is True
    if update_for(setup, task.layout).uses_replica_axis:
        return False
    # Across processes `trainer.model` would need the others.
    is_default = setup.batch_view != "per_replica" and not setup.shard_optimizer
    return task.training and is_default and not mesh.is_multi_process


def _places(trace: LossTrace, names: Mapping[str, int]) -> dict[int | None, str]:
    return {i: name for i, name in enumerate(sorted(trace.inputs.model)) if name in names}


def _work(jaxpr: Any, weights: Mapping[int | None, str], times: int) -> Iterator[_Work]:
    """`weights` names the inputs that are large weights, by their place."""
    origin = jaxprs.origins(jaxpr)
    for eqn in jaxprs.equations(jaxpr):
        kind = eqn.primitive.name
        names = [weights.get(found.place) if found else None for found in map(origin, eqn.invars)]
        for body in jaxprs.bodies(eqn):
            own = names[len(names) - len(jaxprs.opened(body)[0].invars) :]
            inner: dict[int | None, str] = {i: name for i, name in enumerate(own) if name}
            yield from _work(body, inner, times * eqn.params.get("length", 1))
        if kind == "while":  # Its number of rounds is not known.
            yield _Work(math.inf)
        if jaxprs.bodies(eqn) or jaxprs.is_copy(eqn):
            continue
        size = sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
        if kind in ("dot_general", "gather") and any(names):
            yield _Work(times * (size + _MESSAGE), next(filter(None, names)))
        else:
            yield _Work(times * size * (1 + _PRODUCT * _terms(eqn)))


def _terms(eqn: Any) -> int:
    """Returns how many products make one number of the result."""
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    if eqn.primitive.name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        return kernel.size // kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    return 0
