"""Chooses how a model's state and rows are divided, by compiling its step in several ways."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optax

from jaxdist import cluster, states, steps, targets
from jaxdist.data import BatchShapes
from jaxdist.options import LossFn, Options
from jaxdist.steps import StepPlan
from jaxdist.training import _explanation
from jaxdist.training._traffic import in_units
from jaxdist.training._trainer import DataParallel

_SHARDINGS = (
    {"shard_optimizer": False, "shard_weights": False},
    {"shard_optimizer": True, "shard_weights": False},
    {"shard_optimizer": False, "shard_weights": True},
)


class LayoutTrial(NamedTuple):
    """One setting, and what its step takes on each device.

    Attributes:
        memory: In bytes. If the state alone does not fit, nothing is compiled, and it is that.
        sent: The bytes of a step, or None if it was not compiled.
        seconds: The estimate for a step, if there is one.
    """

    shard_optimizer: bool
    shard_weights: bool
    micro_batches: int
    memory: int
    sent: float | None = None
    seconds: float | None = None

    @property
    def cost(self) -> tuple[float, int]:
        """Without an estimate, the fewest micro-batches count as the fastest."""
        return self.seconds or 0, self.micro_batches

    def fits(self, capacity: int | None) -> bool:
        return capacity is None or self.memory <= capacity


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LayoutChoice(Mapping[str, Any]):
    """Arguments for `DataParallel`. `choose_layout` makes it, and it prints as a table.

    Attributes:
        trials: All that were tried.
        capacity: The bytes that a device has room for, or None if that is unknown.
    """

    _settings: Mapping[str, Any]
    trials: tuple[LayoutTrial, ...]
    capacity: int | None

    def __getitem__(self, name: str) -> Any:
        return self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __repr__(self) -> str:
        chosen = ", ".join(f"{name}={value}" for name, value in self.items())
        return f"{_table(self.trials, self.capacity)}\nChose {chosen}."


def choose_layout(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    model: Any,
    batch: Any,
    *,
    capacity: float | None = None,
    **trainer_options: Any,
) -> LayoutChoice:
    """Returns the `shard_optimizer`, `shard_weights` and `micro_batches` that fit and are fastest.

    It compiles a step for each candidate, and allocates and runs nothing. Times are estimates. On
    devices that have none, it takes the fewest micro-batches, and then the least sharding. A
    setting that would change what a step computes is never chosen.

    On real devices every process calls it, and all get the same answer.

    Args:
        loss_fn: As for `DataParallel`.
        optimizer: As for `DataParallel`.
        model: As for `DataParallel.explain`.
        batch: A batch of the usual size, or its `ShapeDtypeStruct`s.
        capacity: The bytes that each device has room for, in place of its own.
        **trainer_options: The other arguments that `DataParallel` will get, such as
            `replicas=target_devices("h100")`. Any of the three that is among them stays as given.

    Raises:
        ValueError: If nothing fits. It says by how much.

    Examples:
        >>> import numpy as np
        >>> loss_fn = lambda w, x, key: (x - w) ** 2
        >>> dict(choose_layout(loss_fn, optax.sgd(0.1), 0.0, np.ones(8), replicas=1))
        {'shard_optimizer': False, 'shard_weights': False, 'micro_batches': 1}
    """
    if capacity is not None and not (isinstance(capacity, numbers.Real) and 1 <= capacity < 2**63):
        raise ValueError(f"capacity is {capacity!r}. Pass the bytes of a device, such as 60e9.")
    trainer = DataParallel(loss_fn, optimizer, **trainer_options)
    given, devices = trainer._options, trainer.replicas.devices
    has_peers = given.replicas.mesh.is_multi_process and not targets.is_target(devices[0])
    room = targets.capacity(devices) if capacity is None else int(capacity)
    if has_peers:
        room = min(filter(None, cluster.gather("the devices' memory", room)), default=None)

    shapes, counts = trainer._shapes(batch), [given.micro_batches]
    if "micro_batches" not in trainer_options:
        counts = _slice_counts(-(-shapes.size // given.topology.ways(given.topology.batch_axes)))
    trials: list[LayoutTrial] = []
    for options in _shardings(given, trainer_options):
        for trial in _trials(options, model, shapes, room, counts):
            trials.append(trial)
            best = min((t.cost for t in trials if t.fits(room)), default=(math.inf, 0))
            if trial.cost >= best:  # More micro-batches would only be slower.
                break
    if has_peers:  # Each process has tuned its own kernels, so their figures may differ a little.
        trials = [LayoutTrial(*row) for row in cluster.gather("the layouts", trials)[0]]

    if not (fitting := [trial for trial in trials if trial.fits(room)]):
        least = min(trial.memory for trial in trials)
        raise ValueError(
            f"No layout fits: the smallest needs {in_units(least - (room or 0))} more than a "
            f"device has.\n{_table(trials, room)}\nUse more devices or fewer rows, jax.checkpoint "
            "on each layer, or compute_dtype='bfloat16'."
        )
    pick = min(fitting, key=lambda trial: trial.cost)
    names = LayoutTrial._fields[:3]
    settings = {name: trainer_options.get(name, getattr(pick, name)) for name in names}
    return LayoutChoice(settings, tuple(trials), room)


def _shardings(given: Options, pinned: Collection[str]) -> list[Options]:
    """Returns the options with each way of sharding that goes with them and keeps the result."""
    found: dict[Any, Options] = {}
    for sharding in _SHARDINGS if given.replicas.size > 1 else ({},):
        free = {name: value for name, value in sharding.items() if name not in pinned}
        with contextlib.suppress(ValueError):
            options = dataclasses.replace(given, **free)  # type: ignore[arg-type]
            # Under a local strategy, sharded weights would join several replicas into one.
            if options.topology.replicas == given.topology.replicas:
                found.setdefault((options.shard_optimizer, bool(options.shard_weights)), options)
    return list(found.values())


def _trials(
    options: Options, model: Any, shapes: BatchShapes, room: int | None, counts: Sequence[int]
) -> Iterator[LayoutTrial]:
    """Yields one way of sharding with each number of micro-batches that keeps the result."""
    layout = states.planned_layout(options, model)
    settings = options.shard_optimizer, bool(options.shard_weights)
    if room is not None and (state := _explanation.state_bytes(layout)) > room:
        yield LayoutTrial(*settings, counts[0], state)
        return
    for count in counts:
        task = steps.Task(dataclasses.replace(options, micro_batches=count), layout)
        is_given = count == counts[0]
        try:
            with targets.compiling_for(options.replicas.devices):
                plan = steps.plan_step(task, shapes)
        except ValueError:
            if is_given and not options.shard_weights:
                raise
            return  # The loss refuses micro-batches, or the optimizer refuses sharded weights.
        if not is_given and _depends_on_slices(plan):
            return
        report = _explanation.explain(task, shapes)
        sent, seconds = report.traffic.bytes_per_step, report.time.step if report.time else None
        yield LayoutTrial(*settings, count, report.memory.total, sent, seconds)


def _slice_counts(rows: int) -> list[int]:
    """Returns numbers of equal slices, each at least twice the last. Those need no padding."""
    counts = [1]
    for count in range(2, rows + 1):
        if rows % count == 0 and count >= 2 * counts[-1]:
            counts.append(count)
    return counts


def _depends_on_slices(plan: StepPlan) -> bool:
    """Whether the loss looks across rows, or would change the model once for each slice."""
    written = {name for trace in plan.view.traces for name in trace.outputs.changed}
    skeleton = plan.layout.skeleton
    return bool(plan.cause.mixing or written - set(skeleton.streams) or skeleton.overwritten)


def _table(trials: Any, capacity: int | None) -> str:
    rows = [("sharded", "micro-batches", "memory", "fits", "sent a step", "estimated step")]
    for trial in trials:
        sharded = "weights" if trial.shard_weights else "optimizer" * trial.shard_optimizer
        is_compiled = trial.sent is not None
        rows.append(
            (
                sharded or "nothing",
                str(trial.micro_batches),
                ("" if is_compiled else "over ") + in_units(trial.memory),
                "?" if capacity is None else "yes" if trial.fits(capacity) else "no",
                in_units(trial.sent) if is_compiled else "",
                "" if trial.seconds is None else f"{trial.seconds * 1e3:,.1f} ms",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    room = "an unknown amount" if capacity is None else in_units(capacity)
    return "\n".join([f"Each device has room for {room}.", *lines])
