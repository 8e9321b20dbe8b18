"""The data-parallel trainer."""

import collections
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from jaxdist import _names, cluster, placement, steps
from jaxdist.placement import LocalBatch, Rows
from jaxdist.program import Program, module_scopes
from jaxdist.replicas import Replicas
from jaxdist.steps import (
    MODEL,
    OPTIMIZER,
    Details,
    Layout,
    LossFn,
    Metrics,
    Setup,
    Step,
    Steps,
    Task,
    TrainState,
    live_buffers,
    placed_buffers,
    under,
)
from jaxdist.sync import GradAllReduce, Strategy
from jaxdist.training import _evaluation, _explanation, _traffic
from jaxdist.training._explanation import Explanation
from jaxdist.training._traffic import Traffic

_STEPS_BETWEEN_COMPARISONS = 1000  # Of the processes' batches. Each save compares them too.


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
        compute_dtype: The type that the weights have in `loss_fn`, such as "bfloat16". The stored
            weights keep theirs. With "float16" the loss is scaled, and overflows are skipped.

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
    ) -> None:
        if isinstance(mesh, Mesh):
            if replicas is not None:
                raise ValueError("Both mesh and replicas name the devices. Pass only one.")
            replicas = list(mesh.devices.flat)
        self._setup = Setup(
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
            given_mesh=mesh,
            given_batch_axes=batch_axes,
            compute_dtype=compute_dtype,
        )
        self._layouts: dict[Layout, Layout] = {}
        self._training: dict[Hashable, Steps] = {}
        # The programs of each function given to `evaluate` or `predict`, which may be a new lambda.
        self._by_function: Callable[[Any], dict[Hashable, Any]] = functools.lru_cache(32)(
            lambda fn: {}
        )
        self._courier = functools.cache(functools.partial(steps.Courier, self._setup))
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._spare_rows: list[Rows] = []
        self._has_warned = False

    @property
    def strategy(self) -> Strategy:
        """How the replicas agree."""
        return self._setup.strategy

    @property
    def replicas(self) -> Replicas:
        """The devices, and their mesh."""
        return self._setup.replicas

    @property
    def donate(self) -> bool:
        """Whether `step` reuses the memory of the state that it is given."""
        return self._setup.donate

    def __repr__(self) -> str:
        setup = self._setup
        return (
            f"DataParallel({setup.strategy}, replicas={setup.replicas.size}, "
            f"micro_batches={setup.micro_batches}, shard_optimizer={setup.shard_optimizer})"
        )

    def init(self, model: Any, seed: int = 0) -> TrainState:
        """Returns the state at step 0, with a copy of rank 0's weights.

        Args:
            model: An NNX module, whose `nnx.Param`s are trained; linen variables, whose "params"
                are; or any pytree, whose floating arrays are. Or a function of no arguments that
                returns one of those: the model is then built in place on its devices.
            seed: Decides the keys that `loss_fn` gets.
        """
        state = steps.initial_state(self._setup, model, seed)
        return TrainState(self._layouts.setdefault(state._layout, state._layout), state._buffers, 0)

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Takes one step. It returns before the devices have finished.

        Args:
            state: Unless `donate` is False, it cannot be used afterwards.
            batch: A pytree or `Mapping` of arrays with one leading size, and of scalars. It is the
                same on every process, or the result of `local_batch`.

        Returns:
            The new state, and "loss" and the other metrics as scalar arrays.
        """
        return self.detailed_step(state, batch)[:2]

    def detailed_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics, Details]:
        """Does what `step` does, and also returns the details that `fit` logs.

        Those have the attributes `gradient_norm`, `learning_rate`, `overflowed` and `weights`.
        """
        buffers, rows, number = live_buffers(state), self._rows(batch), state.step + 1
        known = self._steps(state, rows)
        step = known.take(rows)
        checksum = rows.checksum(state._checksum) if rows.mesh.is_multi_process else 0
        try:
            if step.call.runs_alone:
                self._wait(leave=0)
            report, buffers = step.train(buffers, rows)
            new = TrainState(known.task.layout, buffers, number, checksum)
            if step.without_syncs:
                new = self._courier(step.task.layout).serve(state, new)
            self._in_flight.append(report.metrics["loss"])
            self._wait(leave=step.call.max_in_flight)
        except jax.errors.JaxRuntimeError as error:
            _explanation.raise_if_out_of_memory(error, step, state)
            raise
        if checksum and number % _STEPS_BETWEEN_COMPARISONS == 0:
            cluster.require_same("the steps so far", steps.history(new))
        return new, report.metrics, report.details

    def prepare(self, state: TrainState, batch: Any) -> None:
        """Registers this batch size. Later, smaller batches are padded to it where that is exact.

        Padding decides rounding and random draws. So a resumed run whose first batch may be a
        short one calls this with a full batch. Every process calls it.
        """
        rows = self._rows(batch)
        self._steps(state, rows).take(rows)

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
        steps.require_loss_fn(loss_fn or self._setup.loss_fn)
        state = self._mean_model(state)
        task = Task(self._setup, self._own_layout(state), training=False, loss_fn=loss_fn)
        known = self._by_function(loss_fn)

        def step_for(rows: Rows) -> Step:
            if (key := (task.layout, rows.signature)) not in known:
                known[key] = Steps(task, rows)
            return known[key].take(rows)

        return _evaluation.evaluate(step_for, placed_buffers(state), self._all_rows(batches))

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
        task = Task(self._setup, self._own_layout(state), training=False)
        known, buffers = self._by_function(fn), placed_buffers(state)
        return _evaluation.predict(task, fn, known, buffers, self._all_rows(batches))

    def synchronize(self, state: TrainState) -> TrainState:
        """Gives every replica the mean model. Only under a local strategy do they differ."""
        live_buffers(state)
        return steps.averaged(state, for_training=True) if self.strategy.local else state

    def model(self, state: TrainState, gather: bool = False) -> Any:
        """Returns a copy of the model, of the kind that `init` was given.

        Args:
            state: Sharded weights stay on their devices, and the others go to the default one.
                Under a local strategy they are the mean of this process's replicas.
            gather: If True, which every process must pass, all weights come whole to the host,
                and under a local strategy they are the mean of all replicas.
        """
        arrays = steps.read(self._mean_model(state) if gather else state, MODEL, gather)
        return state._layout.skeleton.merge(under(MODEL, arrays))

    def with_model(self, state: TrainState, model: Any) -> TrainState:
        """Returns a copy of the state with rank 0's `model`, and the same optimizer state and step.

        The model must have the arrays, shapes and types of the one that `init` was given.
        """
        return steps.with_model(self._setup, state, model)

    def optimizer_state(self, state: TrainState, gather: bool = False) -> optax.OptState:
        """Returns a copy of the optimizer's state, as `model` does of the model.

        With `shard_optimizer`, every process must call it.
        """
        arrays, layout = steps.read(state, OPTIMIZER, gather), state._layout
        specs = under(MODEL, layout.abstract())
        params = layout.skeleton.param_tree({name: specs[name] for name in layout.trained})
        return _names.refill(jax.eval_shape(self._setup.optimizer.init, params), arrays, OPTIMIZER)

    def checked(self, batch: Any) -> Rows:
        """Checks a global batch and copies it now, and not when the result is given to `step`."""
        return batch if isinstance(batch, Rows) else Rows(batch, self._setup.row_mesh)

    def local_batch(self, rows: Any) -> LocalBatch:
        """Wraps rows that only this process has. Processes may have unequally many.

        Args:
            rows: A pytree of arrays with one leading size, or None once this process has run out.

        Returns:
            A batch for `step` or `evaluate`. It is false once every process has run out.
        """
        return LocalBatch(rows, self._setup.row_mesh, self._spare_rows)

    def local_batches(self, batches: Any) -> placement.LocalBatches:
        """Wraps the batches that this process reads for itself, for `fit`, `evaluate` or a loop.

        The result ends once every process has run out.

        Args:
            batches: An iterable of pytrees, each as for `local_batch`.
        """
        return placement.LocalBatches(batches, self.local_batch)

    def prefetch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields the batches, and starts moving each to the devices a step ahead."""
        return placement.prefetch(batches, self._setup.row_mesh, self._setup.micro_batches)

    def explain(self, state: TrainState, batch: Any) -> Explanation:
        """Says which program a step on this batch uses and why, and its memory and traffic.

        It compiles the step, but does not take it.
        """
        rows = self._rows(batch)
        return _explanation.explain(self._steps(state, rows).peek(rows), live_buffers(state), rows)

    def traffic(self, state: TrainState, batch: Any) -> Traffic:
        """Reports what a step sends: its buckets, and its messages and bytes on average."""
        rows = self._rows(batch)
        return _traffic.measure(self._steps(state, rows).peek(rows), live_buffers(state), rows)

    def program(self, state: TrainState, batch: Any) -> Program:
        """Returns the step as a program. Its weights have the names that they have in a bundle."""
        step, variables, spec = self._named_step(state, batch, scopes=module_scopes)
        return Program.trace(step, spec, variables=variables)

    def jaxpr(self, state: TrainState, batch: Any) -> Any:
        """Returns the jaxpr of the step that `program` shows."""
        step, variables, spec = self._named_step(state, batch)
        with placement.tracing_on(self._setup.mesh, "tracing a training step"):
            return jax.make_jaxpr(step)(variables, spec)

    def _wait(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            if not (oldest := self._in_flight.popleft()).is_deleted():
                oldest.block_until_ready()

    def _mean_model(self, state: TrainState) -> TrainState:
        live_buffers(state)
        return steps.averaged(state) if self.strategy.local else state

    def _named_step(self, state: TrainState, batch: Any, **options: Any) -> Any:
        rows, task = self._rows(batch), Task(self._setup, self._own_layout(state), **options)
        return steps.named_step(task, self._steps(state, rows), rows)

    def _steps(self, state: TrainState, rows: Rows) -> Steps:
        layout = self._own_layout(state)
        if (known := self._training.get(key := (layout, rows.signature))) is None:
            known = self._training[key] = Steps(Task(self._setup, layout), rows, self._warn_once)
        return known

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=7)

    def _own_layout(self, state: TrainState) -> Layout:
        """Returns the one object kept for all equal layouts, which compares at no cost."""
        live_buffers(state)
        if (known := self._layouts.get(layout := state._layout)) is not None:
            return known
        if layout.mesh != self._setup.mesh or steps.planned_again(self._setup, layout) != layout:
            raise ValueError(
                "This state comes from a trainer with other replicas, or another optimizer, "
                "strategy or set of trained weights. To go on from its weights, call "
                "trainer.init(other_trainer.model(state))."
            )
        return self._layouts.setdefault(layout, layout)

    def _optional_rows(self, batch: Any) -> Rows | None:
        rows = batch.rows if isinstance(batch, LocalBatch) else self.checked(batch)
        return rows if rows and rows.size else None

    def _rows(self, batch: Any) -> Rows:
        if (rows := self._optional_rows(batch)) is None:
            raise ValueError(
                "The batch has no rows. Skip an empty batch; with `local_batch`, stop once its "
                "result is false."
            )
        return rows

    def _all_rows(self, batches: Iterable[Any]) -> Iterator[Rows]:
        """Yields the rows of the batches, and then keeps pace with processes that have more."""
        if isinstance(batches, Mapping | np.ndarray | jax.Array | LocalBatch):
            raise TypeError("batches is one batch. Pass an iterable of them, such as [batch].")
        is_global, checksum = False, 0
        for batch in batches:
            is_global = not isinstance(batch, LocalBatch)
            if rows := self._optional_rows(batch):
                checksum = rows.checksum(checksum) if rows.mesh.is_multi_process else 0
                yield rows
        while not is_global and (rows := self.local_batch(None).rows):
            yield rows
        if checksum:
            cluster.require_same("the batches", placement.checksum_fact(checksum))
