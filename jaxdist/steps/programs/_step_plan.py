"""All that is decided about a step, as one value."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.sharding import PartitionSpec

from jaxdist import jaxprs
from jaxdist.data import batch_specs
from jaxdist.placement import WHOLE
from jaxdist.platforms import Tuning
from jaxdist.states import Buffer, Layout
from jaxdist.steps.loss import View
from jaxdist.sync import Strategy, Stream


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why a step has its view.

    Attributes:
        reason: In words that follow "because".
        mixing: How the loss may mix rows, if it was found to.
        warning: What the user should hear, once, if the step is not one device's.
    """

    reason: str
    mixing: str | None = None
    warning: str | None = None


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """A step for batches of some shapes. Equal plans share one compiled program.

    Attributes:
        program: `program(plan, buffers, batch, table, guard)` returns a `StepReport` and the new
            buffers. That of an evaluation takes the batch's number in place of the guard, and
            returns the sums of the loss and the metrics.
        layout: How the step takes and leaves the state.
        report_spec: Whether each replica has a report and a guard of its own.
        donates: Whether the step reuses the state's memory.
        carried: The strategy's sync, if it travels outside of the step.
        gradient_dtype: The type in which the replicas sum plain gradients, if not the weights'.
        scattered: The buffers of weights of whose gradient a replica gets only its own part.
        keeps_gathered: Whether sharded weights stay whole until the backward pass has used them.
    """

    program: Callable[..., Any]
    view: View
    layout: Layout
    tuning: Tuning
    strategy: Strategy = dataclasses.field(hash=False)  # A user's own may not be hashable.
    cause: Cause = dataclasses.field(compare=False)
    report_spec: PartitionSpec = WHOLE
    donates: bool = False
    carried: Stream | None = dataclasses.field(default=None, compare=False)
    gradient_dtype: Any = None
    scattered: tuple[Buffer, ...] = ()
    keeps_gathered: bool = False

    def on_each_replica(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        named = jaxprs.with_axis_names(fn, self.view.traces[0].axis_names)
        return self.layout.topology.map(named, in_specs, out_specs)

    def argument_specs(self, batch: Any) -> tuple[Any, ...]:
        return self.layout.specs, batch_specs(batch), self.view.table_spec, self.report_spec
