"""Replays a step one operation at a time, to say where its numbers stop being finite."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxdist import data, jaxprs, placement, states, steps
from jaxdist._nans import Culprit, Followed
from jaxdist.data import Batch, RowSplit
from jaxdist.options import Options, call_loss
from jaxdist.placement import Simulated
from jaxdist.replicas import Replicas
from jaxdist.states import TrainState
from jaxdist.steps import Guard, StepPlan, Task

Phase = Literal["input", "forward", "backward", "optimizer"]

_ROW_NUMBERS = "jaxdist: row numbers"
_MOST_SHOWN = 8


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """Where a step's numbers stop being finite. `DataParallel.diagnose` makes it.

    It prints as one line.

    Attributes:
        phase: "input", "forward", "backward" or "optimizer", or None if all is finite.
        operation: JAX's name for it, such as "log". For a derivative, it is the operation that
            was differentiated.
        where: Its module and your line or, for an input, the array.
        rows: The indices of the rows at fault, or None if those are not known.
    """

    phase: Phase | None = None
    operation: str | None = None
    where: str | None = None
    rows: tuple[int, ...] | None = None

    @property
    def ok(self) -> bool:
        """Whether the loss, the gradient and the new state are finite."""
        return self.phase is None

    def __repr__(self) -> str:
        if self.ok:
            return "Run one operation at a time, the step is finite."
        rows = ""
        if self.rows:
            more = len(self.rows) - _MOST_SHOWN
            rows = f", in row{'s' * (len(self.rows) > 1)} "
            rows += ", ".join(map(str, self.rows[:_MOST_SHOWN])) + f" and {more} more" * (more > 0)
        if self.phase == "input":
            return f"The step is given a NaN or an infinity: in {self.where}{rows}."
        part = "optimizer" if self.phase == "optimizer" else f"{self.phase} pass"
        place = f", {self.where}" if self.where else ""
        return f"In the {part}, `{self.operation}` first gives a NaN or an infinity{rows}{place}."


def diagnose(options: Options, plan: StepPlan, state: TrainState, batch: Batch) -> Diagnosis:
    """`plan` is that of the step itself. Every process gathers all arrays, and replays them."""
    rows = _whole_rows(batch)
    stored = {n: placement.fetch(x, plan.layout.mesh) for n, x in states.to_named(state).items()}
    sizes = state._sizes.get(batch.shapes.form.name, ())
    with placement.tracing_on(None, "diagnosing a step"):
        replay, split, table = _replay(options, plan, batch, sizes)
        layout, numbers = replay.layout, _row_numbers(split, batch.size)
        numbers = numbers if batch.shapes.form.has_rows else numbers[0]
        buffers = [_whole_buffer(buffer, stored) for buffer in layout.buffers]
        given = data.map_rows(lambda x: x[numbers], rows), numbers
        guard = np.full((layout.replicas,) * len(replay.report_spec), Guard.OFF, np.int32)
        args = (tuple(buffers), given, table, guard)
        with jax.set_mesh(options.user_mesh):
            jaxpr, shapes = jax.make_jaxpr(
                lambda *a: replay.program(replay, *a), return_shape=True
            )(*args)

        inputs = [*_state_inputs(layout, buffers), *_batch_inputs(given[0], numbers)]
        inputs += map(Followed, jax.tree.leaves((numbers, table, guard)))
        watcher = _Watcher(replay, batch.shapes.form.has_rows)
        found = jaxprs.search(jaxpr, inputs, watcher.blame, watcher.see)
    report, new = jax.tree.unflatten(jax.tree.structure(shapes), found)
    return _first_fault(layout, report, new)


def _whole_rows(batch: Batch) -> Any:
    """Returns the rows of all processes, in order, on the host."""
    split = batch.shapes.split(batch.shapes.least_share())
    places = split.real_rows()
    whole = Batch(batch.place(split), batch.mesh).on_host()
    return data.map_rows(lambda x: x[: batch.size] if places is None else x[places], whole)


def _replay(
    options: Options, plan: StepPlan, batch: Batch, sizes: tuple[int, ...]
) -> tuple[StepPlan, RowSplit, Any]:
    """Plans the same step for one device, with each weight by itself and each row numbered."""
    from jaxdist.program import module_scopes  # Training needs nothing else of that package.

    topology = plan.layout.topology

    def loss_fn(model: Any, numbered: Any, key: Any, *, train: bool, step: Any) -> Any:
        checkpoint_name(numbered[1], _ROW_NUMBERS)
        return call_loss(options.loss_fn, model, numbered[0], key, train=train, step=step)

    plain = dataclasses.replace(
        options,
        loss_fn=loss_fn,
        replicas=Replicas(list(topology.mesh.devices.flat[:: topology.width])),
        shard_weights=False,
        shard_optimizer=False,
        batch_view="whole" if plan.view.name == "whole" else options.batch_view,
    )
    layout = states.plan_layout(plain, plan.layout.skeleton, plan.layout.given_model, {}, False)
    layout = dataclasses.replace(
        layout,
        topology=Simulated(layout.mesh, layout.topology.batch_axes),
        non_finite=plan.layout.non_finite,
    )
    own = batch.shapes.by_replica(topology.width)
    treedef = jax.tree.structure((own.form.abstract(1), 0))
    form = data.Form(treedef, (*own.form.leaves, (own.form.has_rows, (), np.dtype(np.int32))))
    shapes = data.BatchShapes(form, own.groups)
    replay = steps.plan_step(Task(plain, layout, scopes=module_scopes), shapes, sizes)
    return replay, *replay.view.assign(shapes, layout.topology)


def _row_numbers(split: RowSplit, size: int) -> np.ndarray:
    """Returns, for each place in the padded batch, the index of its row in the whole batch."""
    counts = [split.counts[device] for device in split.order]
    first = dict(zip(split.order, np.cumsum([0, *counts]), strict=False))
    runs = [first[device] + np.arange(split.share) for device in sorted(first)]
    return (np.concatenate(runs) % size).astype(np.int32)


def _whole_buffer(buffer: states.Buffer, stored: dict[str, np.ndarray]) -> np.ndarray:
    array = stored[buffer.key.label]
    return array if buffer.lead else buffer.join({buffer.key: array}, np)


def _state_inputs(layout: states.Layout, buffers: list[np.ndarray]) -> Iterator[Followed]:
    for buffer, array in zip(layout.buffers, buffers, strict=True):
        key = buffer.key
        where = f"the weight {key.name!r}" if key.field == "model" else repr(key.label)
        culprit = Culprit(-1, Diagnosis("input", where=where), key.label in layout.non_finite)
        yield Followed(array, None if jaxprs.is_finite(array) else culprit)


def _batch_inputs(batch: Any, numbers: np.ndarray) -> Iterator[Followed]:
    leaves = zip(jax.tree.leaves_with_path(data.bare(batch)), data.row_marks(batch), strict=True)
    for (path, array), has_rows in leaves:
        culprit = None
        if not jaxprs.is_finite(array):
            rows = _rows_at_fault(array, numbers) if has_rows else None
            where = f"batch{jax.tree_util.keystr(path)}"
            culprit = Culprit(-1, Diagnosis("input", where=where, rows=rows))
        yield Followed(array, culprit)


def _rows_at_fault(array: np.ndarray, numbers: np.ndarray) -> tuple[int, ...] | None:
    if array.shape[: numbers.ndim] != numbers.shape:
        return None
    is_bad = ~np.isfinite(array).reshape(*numbers.shape, -1).all(axis=-1)
    return tuple(np.unique(numbers[is_bad]).tolist())


class _Watcher:
    """Describes the operations that the search blames."""

    def __init__(self, plan: StepPlan, has_rows: bool) -> None:
        self._has_rows = has_rows
        self._numbers: np.ndarray | None = None  # Of the rows that the loss is running on.
        # A derivative's equations have the very traceback of the one that they come from.
        self._written = {
            id(eqn.source_info.traceback): eqn
            for traces in getattr(plan.view, "slices", [plan.view.traces])
            for trace in traces
            for eqn in jaxprs.all_equations(trace.jaxpr)
            if not jaxprs.bodies(eqn)
        }

    def see(self, path: tuple[Any, ...], array: np.ndarray) -> None:
        if path[-1].params["name"] == _ROW_NUMBERS and self._has_rows:
            self._numbers = array

    def blame(self, path: tuple[Any, ...], array: np.ndarray) -> Diagnosis:
        from jaxdist.program import enter

        modules: tuple[str, ...] = ()
        for eqn in path:
            modules, _ = enter(modules, str(eqn.source_info.name_stack))
        operation = self._written.get(id(path[-1].source_info.traceback), path[-1]).primitive.name
        line = jaxprs.line_of(path)
        if modules[:1] == ("optimizer",):
            return Diagnosis("optimizer", operation, line and f"at {line}")
        where = [f"in {'.'.join(modules)!r}" if modules else "", line and f"at {line}"]
        rows = None if self._numbers is None else _rows_at_fault(array, self._numbers)
        return Diagnosis("forward", operation, " ".join(filter(None, where)), rows)


def _first_fault(layout: states.Layout, report: Any, new: Any) -> Diagnosis:
    """The loss comes before the gradient, and that before the state."""
    if isinstance(report.details, dict):  # Each replica's own.
        loss, gradient = report.metrics["loss"]["total"], report.details["gradient_norm"]
    else:
        loss, gradient = report.metrics["loss"], report.details._vector
    if loss.culprit:
        return loss.culprit.details or Diagnosis("forward", "constant")
    if gradient.culprit:
        found = gradient.culprit.details or Diagnosis("forward", "constant")
        return found if found.phase == "input" else dataclasses.replace(found, phase="backward")
    pairs = zip(layout.buffers, new, strict=True)
    culprits = [x.culprit for b, x in pairs if x.culprit and b.key.label not in layout.non_finite]
    if not culprits:
        return Diagnosis()
    return min(culprits, key=lambda culprit: culprit.order).details or Diagnosis(
        "optimizer", "constant"
    )
