"""Says what a step will do: its program, its memory and its traffic."""

import dataclasses
import math
from typing import Any, Literal

import jax

from jaxdist.data import BatchShapes
from jaxdist.options import Options
from jaxdist.steps import TrainingStep
from jaxdist.training import _traffic
from jaxdist.training._traffic import Traffic, in_units


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """The bytes that a step needs on each device.

    Attributes:
        state: For the weights, the optimizer's state and the strategy's.
        temporaries: For gradients and activations, as XLA has planned them.
    """

    state: int
    temporaries: int

    def __repr__(self) -> str:
        return f"{in_units(self.state)} of state and {in_units(self.temporaries)} of temporaries"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """How a step runs. `DataParallel.explain` makes it, and it prints as a report.

    Attributes:
        view: What the loss sees: the "whole" batch, or the rows "per_replica".
        reason: Why. For a loss that mixes rows, it names the operation and your line.
        memory: The bytes on each device, as `state` and `temporaries`.
        traffic: What `DataParallel.traffic` reports.
    """

    view: Literal["whole", "per_replica"]
    reason: str
    memory: Memory
    traffic: Traffic

    def __repr__(self) -> str:
        program = "whole-batch" if self.view == "whole" else "per-replica"
        return (
            f"The step uses the {program} program, because {self.reason}.\n"
            f"Each device holds {self.memory}.\n{self.traffic}"
        )


def _memory(step: TrainingStep) -> Memory:
    buffers: Any = step.plan.layout.abstract_buffers
    state = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in buffers)
    return Memory(state, step.call.compile().memory_analysis().temp_size_in_bytes)


def explain(step: TrainingStep, shapes: BatchShapes, reason: str) -> Explanation:
    step.call.compile(*step.abstract_arguments(shapes))
    view: Any = step.plan.view.name
    return Explanation(view, reason, _memory(step), _traffic.measure(step, shapes))


def raise_if_out_of_memory(error: Exception, step: TrainingStep, options: Options) -> None:
    """Raises the error again with the step's sizes, and with the options that would help."""
    if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
        return
    try:
        needs = f"Each device needs {_memory(step)}."
    except jax.errors.JaxRuntimeError:  # It was the compiler that ran out.
        needs = ""
    remedies = {
        "shard_weights=True divides the state and the gradients among the devices": (
            not options.shard_weights and options.strategy.exact and options.replicas.size > 1
        ),
        "more micro_batches or jax.checkpoint on each layer leave fewer activations": True,
        "compute_dtype='bfloat16' halves them": options.compute_dtype is None,
        "donate=True saves a second copy of the state": not options.donate,
    }
    advice = "; ".join(option for option, helps in remedies.items() if helps)
    raise type(error)(
        f"{error}\n\nA step ran out of memory. {needs} To need less: {advice}."
    ) from None
