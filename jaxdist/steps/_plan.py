"""Plans a step from shapes and options. Nothing that it calls tests an option."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxdist import cluster, jaxprs, targets
from jaxdist._memo import memoized
from jaxdist.data import BatchShapes, Form
from jaxdist.options import LossFn, Options, keywords_of
from jaxdist.placement import SPLIT, WHOLE
from jaxdist.platforms import Tuning
from jaxdist.states import Layout, with_split_state
from jaxdist.steps import _in_place, programs
from jaxdist.steps._step import EvaluationStep, TrainingStep
from jaxdist.steps.loss import (
    LossTrace,
    Objective,
    Padded,
    TrueSizes,
    View,
    Whole,
    judge,
    require_plain_mean,
    slice_sizes,
    trace_loss,
)
from jaxdist.steps.programs import Cause, DelayedSyncs, StepPlan
from jaxdist.sync import GradAllReduce

_IN_PLACE = (
    "its large weights outweigh the activations: they stay split over the devices, and the "
    "activations travel instead of the gradients"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What steps are to compute. It remembers all that is traced, planned and compiled for it.

    Attributes:
        fn: A function to use in place of the trainer's loss.
        scopes: As for `Objective`.
    """

    options: Options
    layout: Layout
    training: bool = True
    fn: LossFn | None = None
    scopes: Callable[[Any], Any] = contextlib.nullcontext

    @functools.cached_property
    def objective(self) -> Objective:
        options = self.options
        return Objective(
            fn=self.fn or options.loss_fn,
            layout=self.layout,
            training=self.training,
            knows_mode=self.fn is not None or "train" in keywords_of(options.loss_fn),
            dtype=options.dtype,
            mesh=options.user_mesh,
            axis_names=options.axis_names,
            scopes=self.scopes,
        )

    @functools.cached_property
    def capacity(self) -> int | None:
        """The bytes that each device has room for, if that is known."""
        return targets.capacity(self.options.replicas.devices)

    @memoized
    def step(self, plan: StepPlan) -> Any:
        """Returns the one `TrainingStep` or `EvaluationStep` of all equal plans."""
        return TrainingStep(plan) if self.training else EvaluationStep(plan)

    @memoized
    def delayed_syncs(self) -> DelayedSyncs:
        stream = self.options.strategy._delayed
        assert stream is not None
        return DelayedSyncs(self.layout, stream, self.options.donate)


@memoized
def plan_step(
    task: Task, shapes: BatchShapes, sizes: tuple[int, ...] = (), has_room: bool = False
) -> StepPlan:
    """Returns the step for a batch. It traces the loss, and needs no array and no real device.

    Args:
        task: What to compute.
        shapes: Of the batch.
        sizes: The numbers of rows, rising, that a smaller batch may be padded to.
        has_room: Whether a device can hold all the sharded weights whole.
    """
    options, topology = task.options, task.layout.topology
    # A short batch follows a larger one, so that the state need not be moved for it.
    size = next((n for n in sizes if n >= shapes.size), shapes.size)
    if layout := _with_weights_in_place(task, shapes.form, size):
        return _on_whole_batch(task, shapes, Cause(_IN_PLACE), layout)
    if options.whole_option and not (task.training and options.replicas_are_processes):
        cause = Cause(f"the trainer was given {options.whole_option}")
        gathered = _with_gathered_weights(task, shapes, sizes) if has_room else None
        return gathered or _on_whole_batch(task, shapes, cause, keeps_gathered=has_room)

    # In an evaluation the strategy has no part.
    is_exact = options.batch_view == "auto" and (options.strategy.exact or not task.training)
    own, parts = shapes.by_replica(topology.width), options.micro_batches
    if isinstance(found := _padding(task, own, sizes, is_exact), StepPlan):
        return found
    if is_exact:
        return _on_whole_batch(task, shapes, found)
    # Only one row is treated otherwise.
    if own.least_share() <= parts and not _objection(task, own, 2, is_exact):
        return _padded(task, own, 2)
    return _true_sizes(task, own, found)


@memoized
def next_step(
    task: Task, shapes: BatchShapes, sizes: tuple[int, ...]
) -> tuple[Any, str | None, tuple[int, ...]]:
    """Returns the step for a batch, any warning that goes with it, and the sizes after it."""
    plan = fitted_plan(task, shapes, sizes, agrees=task.layout.mesh.is_multi_process)
    return task.step(plan), plan.cause.warning, _sizes_after(task, plan, shapes, sizes)


def fitted_plan(
    task: Task, shapes: BatchShapes, sizes: tuple[int, ...], agrees: bool = False
) -> StepPlan:
    """Returns the plan that gathers sharded weights once or, if that does not fit, twice.

    Only the compiler can tell. If it `agrees`, every process calls it, and all get the same.
    """
    # Where the devices' memory is unknown, sharded weights are taken to be short of it.
    if not (task.layout.split_weights and task.capacity):
        return plan_step(task, shapes, sizes)
    plan = plan_step(task, shapes, sizes, True)
    fits = not plan.keeps_gathered or task.step(plan).bytes_needed(shapes) <= task.capacity
    if agrees:
        fits = all(cluster.gather("whether the gathered weights fit", fits))
    return plan if fits else plan_step(task, shapes, sizes)


def _sizes_after(
    task: Task, plan: StepPlan, shapes: BatchShapes, sizes: tuple[int, ...]
) -> tuple[int, ...]:
    """Adds a batch's size if it is the largest so far, or was padded to a size of its own."""
    size, known = shapes.even_size, {_part(task, size) for size in sizes}
    is_own = isinstance(plan.view, Padded) and plan.view.traces[0].rows not in known
    return tuple(sorted({*sizes, size})) if is_own or size > max(sizes, default=0) else sizes


def _part(task: Task, size: int) -> int:
    """Returns the rows of a replica's micro-batch, in a batch of that size."""
    return -(-size // (task.layout.replicas * task.options.micro_batches))


def _padding(
    task: Task, own: BatchShapes, sizes: tuple[int, ...], is_exact: bool
) -> StepPlan | Cause:
    """Returns the step that pads the batch, if it can to one of `sizes`, or why there is none."""
    least = -(-own.least_share() // task.options.micro_batches)
    for part in sorted({_part(task, size) for size in sizes}):
        if part >= least and not _objection(task, own, part, is_exact):
            return _padded(task, own, part)
    return _objection(task, own, least, is_exact) or _padded(task, own, least)


def _with_gathered_weights(
    task: Task, shapes: BatchShapes, sizes: tuple[int, ...]
) -> StepPlan | None:
    """Returns the per-replica step on sharded weights, if the loss and the options allow it."""
    options, layout = task.options, task.layout
    is_plain = (
        options.mesh is None and options.batch_view == "auto" and options.strategy._is_plain_mean
    )
    if not (is_plain and _may_scatter(layout)) or layout.update.uses_replica_axis:
        return None
    if isinstance(plan := _padding(task, shapes, sizes, is_exact=True), Cause):
        return None
    trace = plan.view.traces[0]
    # The layers of a scan are better gathered one at a time, while the one before computes.
    names, stacked = sorted(trace.inputs.model), jaxprs.scanned_inputs(trace.jaxpr)
    others = {*(names[i] for i in stacked if i < len(names)), *trace.outputs.changed}
    if (others | set(layout.skeleton.overwritten)) & layout.split_weights.keys():
        return None
    split = (b for b in layout.updated if b.partition and b.key.field == "model")
    return dataclasses.replace(
        plan,
        program=programs.gathered_step,
        tuning="buckets",
        scattered=tuple(split),
        keeps_gathered=True,
    )


def _may_scatter(layout: Layout) -> bool:
    """Whether a sum of gradients can leave each replica only its part. float16 sums overflow."""
    types = layout.abstract.model
    return all(types[name].dtype != jnp.float16 for name in layout.trained)


def _objection(task: Task, own: BatchShapes, part: int, is_exact: bool) -> Cause | None:
    """Says why the batch cannot be padded to micro-batches of `part` rows on each replica."""
    if not own.form.has_rows:
        return Cause("the batch has no rows")
    verdict = judge(task.objective, own.form, own.size, part, task.layout.replicas)
    if verdict.mixing:
        return Cause(f"the loss may mix rows: {verdict.mixing}", verdict.mixing)
    counts = own.split(part * task.options.micro_batches).counts
    if verdict.mean and any(count % part for count in counts):
        return Cause(f"{verdict.mean.lower()} is a mean, and {own.size} rows do not split evenly")
    if is_exact and not verdict.has_shared_key:
        return Cause("each replica has one row, and the loss draws random numbers")
    return None


def _padded(task: Task, own: BatchShapes, part: int) -> StepPlan:
    options, replicas = task.options, task.layout.replicas
    verdict = judge(task.objective, own.form, own.size, part, replicas)
    shares_keys = verdict.has_shared_key and options.batch_view == "auto"
    trace = trace_loss(task.objective, own.form, part, replicas)
    trace = trace.with_own_draws(verdict.own_draws, replicas) if shares_keys else trace
    pools_divisor = trace.summary.is_weighted and _gradient_dtype(task) == jnp.bfloat16
    view = Padded((trace,) * options.micro_batches, shares_keys, pools_divisor)
    return _on_own_rows(task, view, Cause("the loss treats each row by itself"))


def _true_sizes(task: Task, own: BatchShapes, objection: Cause) -> StepPlan:
    options, replicas = task.options, task.layout.replicas
    counts = own.split(own.least_share(), spread=True).counts
    parts = options.micro_batches if task.training or not objection.mixing else 1
    slices = tuple(_slices(task, own.form, n, parts, replicas) for n in sorted(set(counts)))
    view, is_forced = TrueSizes(slices, parts), options.batch_view == "per_replica"
    setting = "batch_view='per_replica'" if is_forced else str(options.strategy)
    if view.is_uneven and view.traces[0].uses_replica_axis:
        raise ValueError(
            f"The replicas would have {list(counts)} rows, but the loss uses REPLICA_AXIS, so "
            f"under {setting} they need equally many. Drop or fill up this batch."
        )
    reason = f"{setting} shows the loss one replica's rows, although {objection.reason}"
    warning = None
    if objection.mixing and not is_forced and replicas > 1:
        warning = (
            f"{reason}. So the result depends on the number of replicas. GradAllReduce() gives "
            "one device's result; batch_view='per_replica' accepts this one."
        )
    elif objection.mixing and not is_forced and len(view.traces) > 1:
        warning = _micro_batch_warning(parts, objection.mixing)
    return _on_own_rows(task, view, Cause(reason, objection.mixing, warning))


def _on_own_rows(task: Task, view: View, cause: Cause) -> StepPlan:
    strategy, layout = task.options.strategy, task.layout
    tuning: Tuning = "sharded" if layout.split_weights else "buckets"
    if not task.training:
        return StepPlan(programs.evaluate_own_rows, view, layout, tuning, strategy, cause)
    program, spec = (
        (programs.local_step, SPLIT) if strategy.local else (programs.shared_step, WHOLE)
    )
    carried = strategy._delayed if layout.replicas > 1 else None
    plan = StepPlan(program, view, layout, tuning, strategy, cause, spec, task.options.donate)
    scatters = strategy._is_plain_mean and _may_scatter(layout)
    scattered = layout.update.scatterable(layout.groups) if scatters else ()
    return dataclasses.replace(
        plan, carried=carried, gradient_dtype=_gradient_dtype(task), scattered=scattered
    )


def _on_whole_batch(
    task: Task,
    shapes: BatchShapes,
    cause: Cause,
    in_place: Layout | None = None,
    keeps_gathered: bool = False,
) -> StepPlan:
    options, layout, share = task.options, in_place or task.layout, shapes.least_share()
    traces, mixing = _whole_slices(task, shapes.form, shapes.size)
    if mixing and task.training:
        cause = Cause(cause.reason, mixing, _micro_batch_warning(options.micro_batches, mixing))
    if not (in_place or options.shard_weights) and _may_stay_split(task):
        layout = with_split_state(layout)
    row_axes = () if in_place else layout.topology.batch_axes
    has_gaps = shapes.split(share).real_rows() is not None
    adds_unscaled = layout.topology.platform.hoists_sums and all(map(_has_wide_range, set(traces)))
    view = Whole(traces, share, row_axes, has_gaps, not keeps_gathered, adds_unscaled)
    # State that is split only for speed is faster with XLA's merged all-reduce.
    is_sharded = layout.split_weights or (layout.partitions and options.shard_optimizer)
    tuning: Tuning = "sharded" if is_sharded else "plain"
    if not task.training:
        return StepPlan(programs.evaluate_whole, view, layout, tuning, options.strategy, cause)
    is_global = layout.partitions or options.mesh is not None
    if is_global and layout.update.uses_replica_axis:
        raise ValueError(
            "The optimizer uses REPLICA_AXIS, which it does not have with shard_weights or a mesh. "
            "Remove that collective: the gradient already covers all rows."
        )
    program = programs.sharded_step if is_global else programs.whole_step
    has_axis = {weights for weights, cut in layout.slices.items() if cut.axis is not None}
    scattered = layout.update.scatterable(layout.groups) if has_axis else ()
    return StepPlan(
        program,
        view,
        layout,
        tuning,
        options.strategy,
        cause,
        donates=options.donate,
        scattered=tuple(weights for weights in scattered if weights in has_axis),
        keeps_gathered=keeps_gathered,
    )


def _has_wide_range(trace: LossTrace) -> bool:
    """Whether all the loss's floats have float32's range, so that their scale does not matter."""
    results = (var.aval for eqn in jaxprs.all_equations(trace.jaxpr) for var in eqn.outvars)
    types = {getattr(aval, "dtype", bool) for aval in results}
    return all(jnp.finfo(t).nexp >= 8 for t in types if jnp.issubdtype(t, jnp.floating))


def _gradient_dtype(task: Task) -> Any:
    """Returns the type in which replicas sum the gradients of an exact strategy, or None."""
    options, strategy = task.options, task.options.strategy
    if not (task.training and strategy.exact and isinstance(strategy, GradAllReduce)):
        return None
    is_narrow = task.layout.topology.platform.sums_bfloat16 and options.dtype == jnp.bfloat16
    return options.dtype if is_narrow and strategy.wire_dtype is None else strategy.wire_dtype


def _whole_slices(task: Task, form: Form, size: int) -> tuple[tuple[LossTrace, ...], str | None]:
    """Returns the loss for each micro-batch, and how it mixes rows if that makes them matter."""
    parts = task.options.micro_batches
    sliced = sorted(set(slice_sizes(size, parts)) - {size})
    verdicts = (judge(task.objective, form, size, part, 1) for part in sliced)
    mixing = next((verdict.mixing for verdict in verdicts if verdict.mixing), None)
    return _slices(task, form, size, 1 if mixing and not task.training else parts, 1), mixing


def _slices(task: Task, form: Form, rows: int, parts: int, replicas: int) -> tuple[LossTrace, ...]:
    sizes = slice_sizes(rows, parts)
    if len(sizes) > 1:
        require_plain_mean(task.objective, form, sizes[0])
    return tuple(trace_loss(task.objective, form, size, replicas) for size in sizes)


def _micro_batch_warning(parts: int, mixing: str) -> str:
    return (
        f"micro_batches={parts} shows the loss one slice of the batch at a time, although the loss "
        f"may mix rows: {mixing}. So the result depends on micro_batches. With 1 it is that of the "
        "whole batch; jax.checkpoint saves memory without changing it."
    )


@memoized
def _with_weights_in_place(task: Task, form: Form, size: int) -> Layout | None:
    if not _may_stay_split(task):
        return None
    are_sharded = bool(task.options.shard_weights)
    return _in_place.in_place(task.layout, are_sharded, lambda: _whole_slices(task, form, size)[0])


def _may_stay_split(task: Task) -> bool:
    """Whether the step may leave large arrays split over the devices, just for speed."""
    options, layout = task.options, task.layout
    suits = layout.topology.platform.leaves_weights_split and options.strategy._is_plain_mean
    if layout.mesh.size == 1 or options.mesh is not None or not suits:
        return False
    if options.shard_weights:
        return options.shard_weights is True
    is_default = options.batch_view != "per_replica" and not options.shard_optimizer
    # Across processes `trainer.model` would need the others.
    is_local = not (layout.mesh.is_multi_process or layout.update.uses_replica_axis)
    return task.training and is_default and is_local
