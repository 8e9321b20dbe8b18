"""The data-parallel trainer."""

import collections
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from jaxdist import _names, cluster, data, placement, states, steps, targets
from jaxdist.data import Batch, BatchShapes, LocalBatch
from jaxdist.options import LossFn, Options, require_loss_fn
from jaxdist.replicas import REPLICA_AXIS, Replicas
from jaxdist.states import Layout, TrainState, live_buffers, placed_buffers
from jaxdist.steps import Details, Guard, Metrics, StepPlan, Task
from jaxdist.sync import GradAllReduce, Strategy
from jaxdist.training import _diagnosis, _evaluation, _explanation, _traffic
from jaxdist.training._diagnosis import Diagnosis
from jaxdist.training._explanation import Explanation
from jaxdist.training._traffic import Traffic

if TYPE_CHECKING:
    from jaxdist.program import Program

_STEPS_BETWEEN_COMPARISONS = 1000  # Of the processes' batches. Each save compares them too.
_NO_ROWS = (
    "The batch has no rows. Skip an empty batch; with `local_batch`, stop once its result is false."
)


class DataParallel:
    """Trains one model on many devices, as `jax.jit` of the loss on the whole batch would.

    Under `GradAllReduce`, N devices give what one device gives, up to rounding and to which random
    numbers are drawn. That holds for any loss, also one that looks across rows.

    In a job of several processes, all call `init`, `step`, `evaluate`, `predict`, `with_model` and
    `synchronize`, in the same order. Reading metrics and calling `model` never communicate.

    Args:
        loss_fn: `loss_fn(model, batch, key)`, written for one device. It returns per-row losses,
            a scalar or a `Loss`. It may declare the keyword-only arguments `train`, which is False
            in `evaluate`, and `step`, the number of steps taken.
        optimizer: An optax transformation. It sees the reduced gradient and the model's own tree
            (None for a frozen weight), and gets the loss as `value=`.
        strategy: How replicas agree. By default `GradAllReduce()`.
        replicas: A `Replicas`, a count or a list of devices. By default all devices.
        micro_batches: A step takes its rows in so many parts, to save memory.
        trainable: Says which weights to train: a function of a weight's dotted name, or an NNX
            filter such as `nnx.LoRAParam`. The optimizer leaves the others bit-identical.
        shard_optimizer: Whether each replica holds only its slice of the optimizer's state.
        donate: Whether `step` reuses the memory of the state that it is given.
        batch_view: What `loss_fn` sees. "auto" gives one device's result by the faster program.
            "whole" is always the whole batch, and "per_replica" always one replica's rows.
        shard_weights: True splits each large weight, its gradient and its optimizer state over
            the devices that split the batch. A function of a weight's name and its
            `ShapeDtypeStruct` returns a `PartitionSpec` for it instead. Under a local strategy,
            each process's devices then form one replica.
        mesh: Your own mesh, in place of `replicas`. Shardings and flax annotations on it are kept.
        batch_axes: The axes of `mesh` that split the rows. By default the first.
        compute_dtype: The type that the weights have in `loss_fn`, such as "bfloat16", and in which
            products with them run. Trained weights are updated in 32 bits. With "float16" the loss
            is scaled, and overflows are skipped.
        axis_name: A second name for `REPLICA_AXIS`, for a model that was written for `pmap`.

    Examples:
        >>> def loss_fn(model, batch, key):
        ...     return (batch["x"] * model["w"] - batch["y"]) ** 2
        >>> trainer = DataParallel(loss_fn, optax.sgd(0.25), replicas=2)
        >>> state = trainer.init({"w": 0.0})
        >>> state, metrics = trainer.step(state, {"x": np.ones(3), "y": np.array([1.0, 2.0, 3.0])})
        >>> state.step, round(float(trainer.model(state)["w"]), 5)
        (1, 1.0)
    """

    def __init__(
        self,
        loss_fn: LossFn,
        optimizer: optax.GradientTransformation,
        strategy: Strategy | None = None,
        *,
        replicas: Replicas | int | Sequence[jax.Device] | None = None,
        micro_batches: int = 1,
        trainable: Any = None,
        shard_optimizer: bool = False,
        donate: bool = True,
        batch_view: Literal["auto", "whole", "per_replica"] = "auto",
        shard_weights: bool | Callable[[str, jax.ShapeDtypeStruct], PartitionSpec | None] = False,
        mesh: Mesh | None = None,
        batch_axes: str | Sequence[str] | None = None,
        compute_dtype: Any = None,
        axis_name: str = REPLICA_AXIS,
    ) -> None:
        if isinstance(mesh, Mesh):
            if replicas is not None:
                raise ValueError("Both mesh and replicas name the devices. Pass only one.")
            replicas = list(mesh.devices.flat)
        self._options = Options(
            loss_fn=loss_fn,
            optimizer=optimizer,
            strategy=GradAllReduce() if strategy is None else strategy,
            replicas=replicas if isinstance(replicas, Replicas) else Replicas(replicas),
            micro_batches=micro_batches,
            trainable=trainable,
            shard_optimizer=shard_optimizer,
            donate=donate,
            batch_view=batch_view,
            shard_weights=shard_weights,
            mesh=mesh,
            batch_axes=batch_axes,
            compute_dtype=compute_dtype,
            axis_name=axis_name,
        )
        self._tasks: dict[Layout, Task] = {}
        # A function given to `evaluate` or `predict` may be a new lambda each time.
        self._evaluation_task = functools.lru_cache(32)(
            functools.partial(Task, self._options, training=False)
        )
        self._compared: set[tuple[str, BatchShapes]] = set()
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._spare_rows: list[Batch] = []
        self._has_warned = False

    @property
    def strategy(self) -> Strategy:
        """How the replicas agree."""
        return self._options.strategy

    @property
    def replicas(self) -> Replicas:
        """The devices, and their mesh."""
        return self._options.replicas

    @property
    def donate(self) -> bool:
        """Whether `step` reuses the memory of the state that it is given."""
        return self._options.donate

    def __repr__(self) -> str:
        options = self._options
        return (
            f"DataParallel({options.strategy}, replicas={options.replicas.size}, "
            f"micro_batches={options.micro_batches}, shard_optimizer={options.shard_optimizer})"
        )

    def init(self, model: Any, seed: int = 0) -> TrainState:
        """Returns the state at step 0, with a copy of rank 0's weights.

        Args:
            model: An NNX module, whose `nnx.Param`s are trained; linen variables, whose "params"
                are; or any pytree, whose floating arrays are. Or a function of no arguments that
                returns one of those: the model is then built in place on its devices.
            seed: Decides the keys that `loss_fn` gets.
        """
        state = states.initial_state(self._options, model, seed)
        task = self._tasks.setdefault(state._layout, Task(self._options, state._layout))
        return TrainState(task.layout, state._buffers, 0, {})

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Takes one step. It returns before the devices have finished.

        Args:
            state: Unless `donate` is False, it cannot be used afterwards.
            batch: A pytree or `Mapping` of arrays with one leading size, of scalars and of
                `unsplit` parts. It is the same on every process, or the result of `local_batch`.

        Returns:
            The new state, and "loss" and the other metrics as scalar arrays.
        """
        return self.detailed_step(state, batch)[:2]

    def detailed_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics, Details]:
        """Does what `step` does, and also returns the details that `fit` logs.

        Those have the attributes `gradient_norm`, `learning_rate`, `overflowed`, `loss_scale` and
        `weights`.
        """
        if jax.debug_nans.value or jax.debug_infs.value:
            return self._debugged_step(state, batch)
        return self._step(state, batch, Guard.OFF)[:3]

    def prepare(self, state: TrainState, batch: Any) -> None:
        """Compiles the step for this batch now, and not at its first use. It changes no result."""
        shapes = self._checked_with_rows(batch).shapes
        step = self._task(state).step(self._plan(state, shapes))
        step.call.compile(*step.abstract_arguments(shapes))

    def evaluate(
        self, state: TrainState, batches: Iterable[Any], loss_fn: LossFn | None = None
    ) -> Metrics:
        """Returns the loss and metrics over every row of `batches`, each counted once.

        An NNX module runs in eval mode, and `train` is False. Under a local strategy, the mean
        model is evaluated.

        Args:
            state: It stays as it is.
            batches: Batches as for `step`. Processes may have unequally many local batches.
            loss_fn: By default the trainer's. Each new function is compiled anew.
        """
        require_loss_fn(loss_fn or self._options.loss_fn)
        state = self._mean_model(state)
        task = self._evaluation_task(self._task(state).layout, fn=loss_fn)
        return _evaluation.evaluate(task, placed_buffers(state), self._all_checked(batches))

    def predict(
        self, state: TrainState, batches: Iterable[Any], fn: Callable[[Any, Any], Any]
    ) -> Any:
        """Returns `fn(model, batch)` for all rows, in order, as NumPy arrays on every process.

        Args:
            state: It stays as it is. An NNX module runs in eval mode.
            batches: Batches as for `evaluate`. The rows of a local batch come in order of rank.
            fn: Returns an array with the rows on its first axis, or a pytree of such.
        """
        state = self._mean_model(state)
        task = self._evaluation_task(self._task(state).layout, fn=fn)
        return _evaluation.predict(task, placed_buffers(state), self._all_checked(batches))

    def synchronize(self, state: TrainState) -> TrainState:
        """Gives every replica the mean model. Only under a local strategy do they differ."""
        live_buffers(state)
        return states.averaged(state, for_training=True) if self.strategy.local else state

    def model(self, state: TrainState, gather: bool = False) -> Any:
        """Returns a copy of the model, of the kind that `init` was given.

        Args:
            state: Sharded weights stay on their devices, and the others go to the default one.
                Under a local strategy they are the mean of this process's replicas.
            gather: If True, which every process must pass, all weights come whole to the host,
                and under a local strategy they are the mean of all replicas.
        """
        arrays = states.read(self._mean_model(state) if gather else state, "model", gather)
        return state._layout.skeleton.merge(arrays)

    def with_model(self, state: TrainState, model: Any) -> TrainState:
        """Returns a copy of the state with rank 0's `model`, and the same optimizer state and step.

        The model must have the arrays, shapes and types of the one that `init` was given.
        """
        return states.with_model(self._options, state, model)

    def optimizer_state(self, state: TrainState, gather: bool = False) -> optax.OptState:
        """Returns a copy of the optimizer's state, as `model` does of the model.

        With `shard_optimizer`, every process must call it.
        """
        arrays = states.read(state, "optimizer", gather)
        return _names.refill(self._task(state).layout.update.state, arrays)

    def checked(self, batch: Any) -> Batch:
        """Checks a global batch and copies it now, and not when the result is given to `step`."""
        return batch if isinstance(batch, Batch) else Batch(batch, self._options.topology.row_mesh)

    def local_batch(self, rows: Any) -> LocalBatch:
        """Wraps rows that only this process has. Processes may have unequally many.

        Args:
            rows: A pytree of arrays with one leading size, or None once this process has run out.

        Returns:
            A batch for `step` or `evaluate`. It is false once every process has run out.
        """
        return LocalBatch(rows, self._options.topology.row_mesh, self._spare_rows)

    def local_batches(self, batches: Any) -> data.LocalBatches:
        """Wraps the batches that this process reads for itself, for `fit`, `evaluate` or a loop.

        The result ends once every process has run out.

        Args:
            batches: An iterable of pytrees, each as for `local_batch`.
        """
        return data.LocalBatches(batches, self.local_batch)

    def prefetch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields the batches, and starts moving each to the devices a step ahead."""
        return data.prefetch(batches, self._options.topology.row_mesh, self._options.micro_batches)

    def explain(self, state: Any, batch: Any) -> Explanation:
        """Says which program a step uses and why, and its memory, traffic and estimated time.

        It compiles the step, but allocates and runs nothing. One process may call it alone.

        Args:
            state: A state, or whatever `init` takes. Any array may be a `ShapeDtypeStruct`.
            batch: As for `step`. Here too, any array may be a `ShapeDtypeStruct`.
        """
        return _explanation.explain(*self._subject(state, batch))

    def diagnose(self, state: TrainState, batch: Any) -> Diagnosis:
        """Says where a step on this batch first gets a NaN or an infinity. All processes call it.

        It replays the step one operation at a time, with the same random numbers, and leaves the
        state as it is. The state and the activations must fit in the host's memory.
        """
        checked = self._checked_with_rows(batch)
        return _diagnosis.diagnose(self._options, self._plan(state, checked.shapes), state, checked)

    def traffic(self, state: Any, batch: Any) -> Traffic:
        """Reports what a step sends: its buckets, and its messages and bytes on average.

        It takes what `explain` takes.
        """
        task, shapes, sizes = self._subject(state, batch)
        with targets.compiling_for(self.replicas.devices):
            return _traffic.measure(task.step(steps.fitted_plan(task, shapes, sizes)), shapes)

    def program(self, state: TrainState, batch: Any) -> "Program":
        """Returns the step as a program. Its weights have the names that they have in a bundle."""
        from jaxdist.program import Program, module_scopes  # Training needs none of it.

        step, variables, spec = self._named_step(state, batch, scopes=module_scopes)
        return Program.trace(step, spec, variables=variables)

    def jaxpr(self, state: TrainState, batch: Any) -> Any:
        """Returns the jaxpr of the step that `program` shows."""
        step, variables, spec = self._named_step(state, batch)
        with placement.tracing_on(self._options.topology.mesh, "tracing a training step"):
            return jax.make_jaxpr(step)(variables, spec)

    def _step(
        self, state: TrainState, batch: Any, guard: Guard | jax.Array
    ) -> tuple[TrainState, Metrics, Details, jax.Array]:
        """Also returns the guard for the next step."""
        buffers, checked = live_buffers(state), self._checked_with_rows(batch)
        number = state.step + 1
        self._compare_once("training", checked)
        task, shapes, form = self._task(state), checked.shapes, checked.shapes.form.name
        step, warning, sizes = steps.next_step(task, shapes, state._sizes.get(form, ()))
        if warning and not self._has_warned:
            self._has_warned = True
            _warn(warning)
        checksum = checked.checksum(state._checksum) if checked.mesh.is_multi_process else 0
        try:
            if step.call.runs_alone:
                self._wait(leave=0)
            report, buffers = step(buffers, checked, guard)
            sizes_by_form = {**state._sizes, form: sizes}
            new = TrainState(task.layout, buffers, number, sizes_by_form, checksum)
            if step.plan.carried:
                new = task.delayed_syncs().serve(state, new)
            self._in_flight.append(report.metrics["loss"])
            self._wait(leave=step.call.max_in_flight)
        except jax.errors.JaxRuntimeError as error:
            _explanation.raise_if_out_of_memory(error, step, self._options)
            raise
        if checksum and number % _STEPS_BETWEEN_COMPARISONS == 0:
            cluster.require_same("the steps so far", states.history(new))
        return new, report.metrics, report.details, report.guard

    def _debugged_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics, Details]:
        """JAX cannot run a compiled step again to find its NaN, so this one keeps the state."""
        with jax.debug_nans(False), jax.debug_infs(False):
            copy = state._holding([states.copied(array) for array in live_buffers(state)])
            new, metrics, details, _ = self._step(copy, batch, Guard.ON)
            halted = any(cluster.gather("whether a step has halted", details.halted))
            if halted or states.newly_non_finite(new):
                found = self.diagnose(state, batch)
                raise FloatingPointError(
                    f"invalid value encountered in {found.operation or 'an input'}. {found}"
                )
        return new, metrics, details

    def _wait(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            if not (oldest := self._in_flight.popleft()).is_deleted():
                oldest.block_until_ready()

    def _mean_model(self, state: TrainState) -> TrainState:
        live_buffers(state)
        return states.averaged(state) if self.strategy.local else state

    def _named_step(self, state: TrainState, batch: Any, **options: Any) -> Any:
        shapes = self._checked_with_rows(batch).shapes
        task = Task(self._options, self._task(state).layout, **options)
        sizes, plan = state._sizes.get(shapes.form.name, ()), self._plan(state, shapes)
        return steps.named_step(task, shapes, sizes, plan.keeps_gathered)

    def _plan(self, state: TrainState, shapes: BatchShapes) -> StepPlan:
        return steps.fitted_plan(self._task(state), shapes, state._sizes.get(shapes.form.name, ()))

    def _subject(self, state: Any, batch: Any) -> tuple[Task, BatchShapes, tuple[int, ...]]:
        """Returns what a step is planned from, given a state or a model."""
        shapes = self._shapes(batch)
        if isinstance(state, TrainState):
            return self._task(state), shapes, state._sizes.get(shapes.form.name, ())
        layout = states.planned_layout(self._options, state)
        return self._tasks.setdefault(layout, Task(self._options, layout)), shapes, ()

    def _shapes(self, batch: Any) -> BatchShapes:
        if isinstance(batch, Batch | LocalBatch):
            return self._checked_with_rows(batch).shapes
        if not (shapes := data.shapes_of(batch, self._options.topology.row_mesh)).size:
            raise ValueError(_NO_ROWS)
        return shapes

    def _task(self, state: TrainState) -> Task:
        """Its layout has this trainer's optimizer, and is one object for all that are equal."""
        live_buffers(state)
        if (known := self._tasks.get(layout := state._layout)) is not None:
            return known
        is_here = layout.mesh == self._options.topology.mesh
        if not is_here or (own := states.planned_again(self._options, layout)) != layout:
            raise ValueError(
                "This state comes from a trainer with other replicas, or another optimizer, "
                "strategy or set of trained weights. To go on from its weights, call "
                "trainer.init(other_trainer.model(state))."
            )
        return self._tasks.setdefault(own, Task(self._options, own))

    def _compare_once(self, purpose: str, batch: Batch) -> None:
        """Processes that run programs for other shapes would hang, or mix up their numbers."""
        if batch.mesh.is_multi_process and (purpose, batch.shapes) not in self._compared:
            cluster.require_same("the batch", batch.facts())
            self._compared.add((purpose, batch.shapes))

    def _unless_empty(self, batch: Any) -> Batch | None:
        checked = batch.rows if isinstance(batch, LocalBatch) else self.checked(batch)
        return checked if checked and checked.size else None

    def _checked_with_rows(self, batch: Any) -> Batch:
        if (checked := self._unless_empty(batch)) is None:
            raise ValueError(_NO_ROWS)
        return checked

    def _all_checked(self, batches: Iterable[Any]) -> Iterator[Batch]:
        """Yields the batches that have rows, and then keeps pace with processes that have more."""
        if isinstance(batches, Mapping | np.ndarray | jax.Array | LocalBatch):
            raise TypeError("batches is one batch. Pass an iterable of them, such as [batch].")
        is_global, checksum = False, 0
        for batch in batches:
            is_global = not isinstance(batch, LocalBatch)
            if checked := self._unless_empty(batch):
                checksum = checked.checksum(checksum) if checked.mesh.is_multi_process else 0
                self._compare_once("evaluation", checked)
                yield checked
        while not is_global and (checked := self.local_batch(None).rows):
            self._compare_once("evaluation", checked)
            yield checked
        if checksum:
            cluster.require_same("the batches", data.checksum_fact(checksum))


def _warn(message: str) -> None:
    """Warns at the first line outside of jaxdist."""
    modules = (frame.frame.f_globals.get("__name__", "") for frame in inspect.stack(0))
    level = next(i for i, name in enumerate(modules, 1) if name.partition(".")[0] != "jaxdist")
    warnings.warn(message, stacklevel=level)
