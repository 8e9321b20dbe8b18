"""The data-parallel trainer."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxdist import _names, placement, steps, sync
from jaxdist.placement import GlobalRows, LocalBatch, Rows
from jaxdist.program import Program
from jaxdist.replicas import Replicas
from jaxdist.steps import (
    MODEL,
    OPTIMIZER,
    LossFn,
    Setup,
    TrainState,
    live_buffers,
    read,
    require_loss_fn,
    under,
)
from jaxdist.sync import GradAllReduce, Strategy
from jaxdist.training._runner import Runner
from jaxdist.training._traffic import Traffic

Metrics = dict[str, jax.Array]


class DataParallel:
    """Trains one model on many replicas, each on its own rows of every batch.

    Under `GradAllReduce`, N replicas give what one device gives on the whole batch, up to
    rounding. The exceptions are random draws, and layers that mix rows, such as BatchNorm.

    In a job of several processes, all call `init`, `step`, `evaluate` and `synchronize`, in the
    same order. Reading metrics and calling `model` never communicate.

    Args:
        loss_fn: `loss_fn(model, batch, key)`, written for one device. It returns per-row losses,
            shaped `[rows, ...]`, or a `Loss`. `key` differs by step, replica and micro-batch.
        optimizer: An optax transformation. It sees the reduced gradient and the model's own tree
            (None for a frozen weight), and gets the loss as `value=`.
        strategy: How replicas agree. By default `GradAllReduce()`.
        replicas: A `Replicas`, a count or a list of devices. By default all devices.
        micro_batches: Each replica takes its rows in so many parts, to save memory.
        trainable: Given a weight's dotted name, says whether to train it. The others stay
            bit-identical and are never sent.
        shard_optimizer: Whether each replica holds only its slice of the optimizer's state.
        donate: Whether `step` reuses the memory of the state that it is given.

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
        trainable: Callable[[str], bool] | None = None,
        shard_optimizer: bool = False,
        donate: bool = True,
    ) -> None:
        self._setup = Setup(
            loss_fn,
            optimizer,
            GradAllReduce() if strategy is None else strategy,
            replicas if isinstance(replicas, Replicas) else Replicas(replicas),
            sync.count("micro_batches", micro_batches, 1),
            trainable,
            shard_optimizer,
            donate,
        )
        self._runner = Runner(self._setup)
        self._spare_rows: list[Any] = []

    @property
    def strategy(self) -> Strategy:
        """How the replicas agree."""
        return self._setup.strategy

    @property
    def replicas(self) -> Replicas:
        """The devices, and their mesh."""
        return self._setup.replicas

    def __repr__(self) -> str:
        setup = self._setup
        return (
            f"DataParallel({setup.strategy}, replicas={setup.replicas.size}, "
            f"micro_batches={setup.micro_batches}, shard_optimizer={setup.shard_optimizer})"
        )

    def init(self, model: Any, seed: int = 0) -> TrainState:
        """Returns the state at step 0, with a copy of rank 0's weights on every replica.

        Args:
            model: An NNX module, whose `nnx.Param`s are trained; linen variables, whose
                "params" are; or any pytree, whose floating leaves are.
            seed: Decides the keys that `loss_fn` gets.
        """
        return self._runner.init(model, seed)

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Takes one step. It returns before the devices have finished.

        Args:
            state: Unless `donate` is False, it cannot be used afterwards.
            batch: A pytree of arrays with one leading size, the same on every process, or the
                result of `local_batch`. A short batch is padded to a size already compiled.

        Returns:
            The new state, and "loss" and the other metrics as scalar arrays.
        """
        return self._runner.step(state, self._required_rows(batch))

    def prepare(self, state: TrainState, batch: Any) -> None:
        """Has shorter batches padded to the size of this one, as if a step had been taken on it.

        Padding decides rounding, random draws and what BatchNorm sees. So a resumed run whose
        first batch may be a short one calls this with a full batch. Every process calls it.
        """
        self._runner.prepare(state, self._required_rows(batch))

    def evaluate(
        self, state: TrainState, batches: Iterable[Any], loss_fn: LossFn | None = None
    ) -> Metrics:
        """Returns the loss and metrics over every row of `batches`, each counted once.

        An NNX module runs in eval mode. Under a local strategy, the mean model is evaluated.

        Args:
            state: It stays as it is.
            batches: Batches as for `step`. Processes may have unequally many local batches.
            loss_fn: By default the trainer's. Each new function is compiled anew.
        """
        if isinstance(batches, Mapping | np.ndarray | jax.Array | LocalBatch):
            raise TypeError("batches is one batch. Pass an iterable of them, such as [batch].")
        require_loss_fn(loss_fn := loss_fn or self._setup.loss_fn)
        state = self.synchronize(state)
        return self._runner.evaluate(state, self._all_rows(batches), loss_fn)

    def synchronize(self, state: TrainState) -> TrainState:
        """Gives every replica the mean model. Only under a local strategy do they differ."""
        live_buffers(state)
        return steps.averaged(state) if self.strategy.local else state

    def model(self, state: TrainState) -> Any:
        """Returns a copy of the model, of the kind that `init` was given, on the default device.

        Under a local strategy it is the mean of this process's replicas.
        """
        arrays = under(MODEL, read(state, MODEL))
        return state._layout.skeleton.merge(arrays)

    def optimizer_state(self, state: TrainState) -> optax.OptState:
        """Returns a copy of the optimizer's state, as `model` does of the model.

        With `shard_optimizer`, every process must call it.
        """
        arrays, layout = read(state, OPTIMIZER), state._layout
        specs = under(MODEL, layout.abstract())
        params = layout.skeleton.param_tree({name: specs[name] for name in layout.trained})
        return _names.refill(jax.eval_shape(self._setup.optimizer.init, params), arrays, OPTIMIZER)

    def local_batch(self, rows: Any) -> LocalBatch:
        """Wraps rows that only this process has. Processes may have unequally many.

        Args:
            rows: A pytree of arrays with one leading size, or None once this process has run out.

        Returns:
            A batch for `step` or `evaluate`. It is false once every process has run out.
        """
        return LocalBatch(rows, self.replicas.mesh, self._spare_rows)

    def prefetch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields the batches, and starts moving each to the devices a step ahead."""
        ahead: collections.deque[Any] = collections.deque()
        for batch in batches:
            if not isinstance(batch, LocalBatch):
                batch = self._runner.place_early(GlobalRows(batch, self.replicas.mesh))
            ahead.append(batch)
            if len(ahead) > 1:
                yield ahead.popleft()
        yield from ahead

    def traffic(self, state: TrainState, batch: Any) -> Traffic:
        """Reports what a step sends: its buckets, and its messages and bytes on average."""
        return self._runner.traffic(state, self._required_rows(batch))

    def program(self, state: TrainState, batch: Any) -> Program:
        """Returns the step as a program. Its weights have the names that they have in a bundle."""
        step, variables, spec = self._runner.named_step(state, self._required_rows(batch))
        return Program.trace(step, spec, variables=variables)

    def jaxpr(self, state: TrainState, batch: Any) -> Any:
        """Returns the jaxpr of the step that `program` shows."""
        step, variables, spec = self._runner.named_step(state, self._required_rows(batch))
        with placement.tracing_on(self.replicas.mesh, "tracing a training step"):
            return jax.make_jaxpr(step)(variables, spec)

    def _rows(self, batch: Any) -> Rows | None:
        if isinstance(batch, LocalBatch):
            return batch.rows
        rows = GlobalRows(batch, self.replicas.mesh)
        return rows if rows.size else None

    def _required_rows(self, batch: Any) -> Rows:
        if (rows := self._rows(batch)) is None:
            raise ValueError(
                "The batch has no rows. Skip an empty batch; with `local_batch`, stop once its "
                "result is false."
            )
        return rows

    def _all_rows(self, batches: Iterable[Any]) -> Iterator[Rows]:
        """Yields the rows of the batches, and then keeps pace with processes that have more."""
        is_global = False
        for batch in batches:
            is_global = not isinstance(batch, LocalBatch)
            if rows := self._rows(batch):
                yield rows
        while not is_global and (rows := self.local_batch(None).rows):
            yield rows
