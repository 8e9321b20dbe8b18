"""Says what a step will do: its program, memory, traffic, arithmetic and time."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax

from jaxdist import jaxprs, steps, targets
from jaxdist.data import BatchShapes
from jaxdist.options import Options
from jaxdist.states import Layout
from jaxdist.steps import Task, TrainingStep
from jaxdist.targets import Time
from jaxdist.training import _traffic
from jaxdist.training._traffic import Traffic, in_units


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """The bytes that a step needs on each device.

    Attributes:
        state: For the weights, the optimizer's state and the strategy's.
        temporaries: For gradients and activations, as XLA has planned them.
        other: For the batch, and for a second state if the trainer does not donate.
        capacity: What JAX takes of the device, by default 75% of a GPU. None if it is unknown.
    """

    state: int
    temporaries: int
    other: int = 0
    capacity: int | None = None

    @property
    def total(self) -> int:
        """The sum of `state`, `temporaries` and `other`."""
        return self.state + self.temporaries + self.other

    @property
    def fits(self) -> bool | None:
        """Whether the total is within the capacity, or None if that is unknown."""
        return None if self.capacity is None else self.total <= self.capacity

    def __repr__(self) -> str:
        text = f"{in_units(self.state)} of state and {in_units(self.temporaries)} of temporaries"
        if self.capacity is None:
            return text
        verdict = "fits" if self.fits else "does not fit"
        return (
            f"{text}: {in_units(self.total)} in all, which {verdict} in {in_units(self.capacity)}"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """How a step runs. `DataParallel.explain` makes it, and it prints as a report.

    Attributes:
        view: What the loss sees: the "whole" batch, or the rows "per_replica".
        reason: Why. For a loss that mixes rows, it names the operation and your line.
        memory: The bytes on each device, and whether they fit.
        traffic: What `DataParallel.traffic` reports.
        flops: Of the products of one step on all devices, by the name of their type.
        time: Estimated seconds, as `computing`, `waiting` and `step`. It is None on devices other
            than the cards that `target_devices` knows.
        compiled: JAX's `Compiled` of the step.
    """

    view: Literal["whole", "per_replica"]
    reason: str
    memory: Memory
    traffic: Traffic
    flops: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    time: Time | None = None
    compiled: Any = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        program = "whole-batch" if self.view == "whole" else "per-replica"
        lines = [
            f"The step uses the {program} program, because {self.reason}.",
            f"Each device holds {self.memory}.",
        ]
        if self.time is not None:
            work = (f"{count / 1e12:,.3g} TFLOP in {name}" for name, count in self.flops.items())
            lines.append(f"Its products are {' and '.join(work) or 'none'}. It takes {self.time}.")
        return "\n".join([*lines, str(self.traffic)])


def state_bytes(layout: Layout) -> int:
    """Returns what each device holds of a state."""
    buffers: Any = layout.abstract_buffers
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in buffers)


def _memory(step: TrainingStep) -> Memory:
    temporaries = step.call.compile().memory_analysis().temp_size_in_bytes
    return Memory(state_bytes(step.plan.layout), temporaries)


def explain(task: Task, shapes: BatchShapes, sizes: tuple[int, ...] = ()) -> Explanation:
    """It allocates nothing, and does not communicate."""
    devices = list(task.layout.mesh.devices.flat)
    with targets.compiling_for(devices):
        plan = steps.fitted_plan(task, shapes, sizes)
        step = task.step(plan)
        total, traffic = step.bytes_needed(shapes), _traffic.measure(step, shapes)
    memory, compiled, time = _memory(step), step.call.compile(), None
    memory = dataclasses.replace(memory, other=max(total - memory.total, 0), capacity=task.capacity)
    if machine := targets.Machine.of(devices):
        time = targets.estimate(targets.Schedule.read(compiled.as_text(), len(devices)), machine)
    view: Any = plan.view.name
    flops = jaxprs.flops(step.call.trace().jaxpr)
    return Explanation(view, plan.cause.reason, memory, traffic, flops, time, compiled)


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
