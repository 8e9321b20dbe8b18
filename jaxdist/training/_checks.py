"""Checks that users run on their own model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import _names, placement, steps
from jaxdist.placement import GlobalRows
from jaxdist.steps import MODEL, TrainState, per_replica_names
from jaxdist.training._trainer import DataParallel

_RANDOM = (
    "Random draws, such as dropout, differ by replica. That is as it should be; check again with "
    "the rate at 0 to see the rest."
)
_MIXES_ROWS = (
    "A layer or loss that mixes rows, such as BatchNorm, sees one replica's rows only. Pass "
    "axis_name=jaxdist.REPLICA_AXIS to BatchNorm for statistics of the whole batch."
)
_SCALAR = (
    "The loss is a scalar. If it is a masked mean, replicas with few tokens weigh too much: return "
    "jaxdist.Loss(per_token_losses, weights=mask)."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """The result of a check. It prints as a report, and is true if nothing differs.

    Attributes:
        subject: What was compared.
        differences: Says, for each array of the model that differs, how.
        causes: The likely causes.
    """

    subject: str
    differences: Mapping[str, str]
    causes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"{self.subject} agree."
        lines = [f"{self.subject} differ in:"]
        lines += [f"  {name}: {how}" for name, how in self.differences.items()]
        return "\n".join(lines + [f"Likely cause: {cause}" for cause in self.causes])


def check_equivalence(
    trainer: DataParallel, model: Any, batch: Any, *, tolerance: float = 1e-3
) -> Findings:
    """Takes one step on the trainer's replicas and one on one device, and compares the models.

    It checks the model and loss, not the strategy or optimizer: both steps use `GradAllReduce` and
    plain SGD, since Adam would hide a wrong scale. Every process calls it.

    Args:
        trainer: Gives the loss function, the replicas, the micro-batches and what is trained.
        model: As for `DataParallel.init`. It stays as it is.
        batch: A global batch.
        tolerance: The largest difference that counts as rounding, as a share of the step. A model
            that computes in bfloat16 needs about 0.05.

    Examples:
        >>> masked_mean = lambda w, x, key: (w * x).sum() / (x != 0).sum()
        >>> trainer = DataParallel(masked_mean, optax.adam(0.1), replicas=2)
        >>> list(check_equivalence(trainer, 1.0, np.array([9.0, 0.0, 1.0, 1.0])).differences)
        ['value']
    """
    setup, mesh = trainer._setup, trainer.replicas.mesh

    def probe(**settings: Any) -> DataParallel:
        return DataParallel(setup.loss_fn, optax.sgd(1.0), trainable=setup.trainable, **settings)

    many = probe(replicas=setup.replicas, micro_batches=setup.micro_batches, donate=False)
    one = probe(replicas=setup.replicas.local_devices[:1], donate=False)
    state = many.init(model)
    model = many.model(state)  # Rank 0's.
    start, one_state = _floats(model), one.init(model)
    batch = jax.tree.map(lambda x: placement.fetch(x, mesh), batch)

    def compare(many_batch: Any, one_batch: Any) -> dict[str, str]:
        expected = _floats(one.model(one.step(one_state, one_batch)[0]))
        found = _floats(many.model(many.step(state, many_batch)[0]))
        return _differences(start, expected, found, tolerance)

    subject = f"{setup.replicas.size} replicas and one device"
    differences = compare(batch, batch)
    if not differences:
        return Findings(subject, {})

    # If every part of the batch holds the same rows, only random draws can make a difference.
    rows, parts = GlobalRows(batch, mesh), setup.replicas.size * setup.micro_batches
    size = -(-rows.size // parts)
    tiled = jax.tree.map(lambda x: np.concatenate([x[:size]] * parts), batch)
    has_statistics = any(name not in state._layout.trained for name in differences)
    statistics_are_shared = any(not b.names for b in many.traffic(state, batch).buckets)
    is_random = bool(compare(tiled, tiled))
    is_scalar = "The loss" in many._runner.scalars(state, rows)
    causes = [_RANDOM] * is_random + [_SCALAR] * is_scalar
    if not causes or (has_statistics and not statistics_are_shared):
        causes.append(_MIXES_ROWS)
    return Findings(subject, differences, tuple(causes))


def _floats(model: Any) -> dict[str, np.ndarray]:
    _, arrays = _names.split(model)
    return {n: np.asarray(a) for n, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.inexact)}


def _differences(
    start: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    found: Mapping[str, np.ndarray],
    tolerance: float,
) -> dict[str, str]:
    def distance(a: np.ndarray, b: np.ndarray) -> float:
        unequal = a != b  # Equal infinities are no distance apart.
        return float(np.abs(a[unequal].astype(complex) - b[unequal].astype(complex)).max(initial=0))

    steps = {name: distance(expected[name], start[name]) for name in start}
    # A gradient that should be zero is noise, at the scale of the others.
    floor = 0.01 * max(steps.values(), default=0)
    differences = {}
    for name, step in steps.items():
        error, size = distance(found[name], expected[name]), max(step, floor)
        rounding = jnp.finfo(start[name].dtype).eps * np.abs(start[name]).max(initial=0)
        if error and not error <= tolerance * size + 2 * float(rounding):
            differences[name] = f"by {error:.2g}, in a step of {step:.2g}"
    return differences


def check_drift(state: TrainState) -> Findings:
    """Names the weights whose bits differ between replicas. Every process calls it.

    Under a local strategy they differ between syncs. Otherwise none should.

    Examples:
        >>> trainer = DataParallel(lambda w, x, key: w * x, optax.sgd(0.1), replicas=2)
        >>> check_drift(trainer.step(trainer.init(1.0), np.arange(4.0))[0])
        The 2 replicas agree.
    """
    differences = {
        name.removeprefix(MODEL): f"replica{'s' * (len(others) > 1)} "
        f"{', '.join(map(str, others))} against replica 0"
        for name, others in steps.differing(state).items()
    }
    cause = (
        "The strategy is local, and the replicas have stepped since the last sync."
        if any(name.startswith(MODEL) for name in per_replica_names(state))
        else "A strategy returned gradients or shared state that it had not averaged, the "
        "processes' optimizers differ, or a device is faulty."
    )
    subject = f"The {state._layout.mesh.size} replicas"
    return Findings(subject, differences, (cause,) if differences else ())
