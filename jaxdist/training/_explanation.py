"""Says what a step will do: its program, its memory and its traffic."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax

from jaxdist.placement import Rows
from jaxdist.steps import Step, TrainState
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


def _memory(step: Step, buffers: Sequence[jax.Array]) -> Memory:
    pairs = zip(buffers, step.task.layout.shardings, strict=True)
    state = sum(math.prod(s.shard_shape(x.shape)) * x.dtype.itemsize for x, s in pairs)
    return Memory(state, step.call.compile().memory_analysis().temp_size_in_bytes)


def explain(step: Step, buffers: Sequence[jax.Array], rows: Rows) -> Explanation:
    step.call.compile(*step.abstract_arguments(buffers, rows))
    traffic = _traffic.measure(step, buffers, rows)
    return Explanation(step.view, step.reason, _memory(step, buffers), traffic)


def raise_if_out_of_memory(error: Exception, step: Step, state: TrainState) -> None:
    """Raises the error again with the step's sizes, and with the options that would help."""
    if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
        return
    setup = step.task.setup
    try:
        needs = f"Each device needs {_memory(step, state._buffers)}."
    except jax.errors.JaxRuntimeError:  # It was the compiler that ran out.
        needs = ""
    options = {
        "shard_weights=True divides the state and the gradients among the devices": (
            not setup.shard_weights and setup.is_exact and setup.mesh.size > 1
        ),
        "more micro_batches or jax.checkpoint on each layer leave fewer activations": True,
        "compute_dtype='bfloat16' halves them": setup.compute_dtype is None,
        "donate=True saves a second copy of the state": not setup.donate,
    }
    advice = "; ".join(option for option, helps in options.items() if helps)
    raise type(error)(
        f"{error}\n\nA step ran out of memory. {needs} To need less: {advice}."
    ) from None
