"""Checks that users run on their own model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import _names, states
from jaxdist.losses import Loss
from jaxdist.options import LossFn, call_loss
from jaxdist.states import Placement, TrainState
from jaxdist.training._trainer import DataParallel

_RANDOM = (
    "The loss draws random numbers, such as for dropout, and several replicas draw other ones than "
    "one device. That is as it should be; check again with the rate at 0 to see the rest."
)
_MICRO_BATCHES = "With micro_batches, a loss that mixes rows sees one slice of the batch at a time."
_NUDGE, _NOISE_MARGIN = 1.011, 4
_ROUNDING = "Rounding that the model amplifies: raise `tolerance`."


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
    """Takes one step with the trainer's settings and one on one device, and compares the models.

    It checks the model and loss, not the optimizer or what the strategy sends: both steps use the
    exact mean gradient and plain SGD, since Adam would hide a wrong scale. Every process calls it.

    Args:
        trainer: Gives the loss function, the devices, and what the loss sees of a batch.
        model: As for `DataParallel.init`. It stays as it is, and must fit on one device.
        batch: A global batch.
        tolerance: The largest difference that counts as rounding, as a share of the step. What
            one device is seen to round, as in bfloat16 or on a TPU, is allowed on top of that.

    Examples:
        >>> masked_mean = lambda w, x, key: (w * x).sum() / (x != 0).sum()
        >>> batch = np.array([9.0, 0.0, 1.0, 1.0])
        >>> check_equivalence(DataParallel(masked_mean, optax.adam(0.1), replicas=2), 1.0, batch)
        2 replicas and one device agree.
        >>> apart = DataParallel(masked_mean, optax.adam(0.1), replicas=2, batch_view="per_replica")
        >>> list(check_equivalence(apart, 1.0, batch).differences)
        ['value']
    """
    options = trainer._options
    topology = options.topology

    def probe(loss_fn: LossFn = options.loss_fn, rate: float = 1, **settings: Any) -> DataParallel:
        kept = {
            name: getattr(options, name) for name in ("trainable", "compute_dtype", "axis_name")
        }
        return DataParallel(loss_fn, optax.sgd(rate), **kept, **settings)

    # Where a process is one replica, one of its devices stands for it.
    replicas = list(topology.mesh.devices.flat[:: topology.width])
    many = probe(
        replicas=None if options.mesh else replicas,
        mesh=options.mesh,
        batch_axes=options.batch_axes,
        shard_weights=options.shard_weights if options.strategy.exact else False,
        micro_batches=options.micro_batches,
        batch_view=options.batch_view if options.strategy.exact else "per_replica",
    )
    alone: dict[str, Any] = {"replicas": options.replicas.local_devices[:1], "batch_view": "whole"}
    one = probe(**alone)
    state = many.init(model)
    model = many.model(state, gather=True)  # Rank 0's.
    batch = trainer.checked(batch).on_host()
    plan = many._plan(state, many.checked(batch).shapes)

    def stepped(trainer: DataParallel, state: TrainState) -> dict[str, np.ndarray]:
        overflowed = True
        while overflowed:  # Until the loss scale has settled.
            state, _, details = trainer.detailed_step(state, batch)
            overflowed = details.overflowed
        return _floats(trainer.model(state, gather=True))

    is_random = "random_bits" in str(many.jaxpr(state, batch))
    expected, found = stepped(one, one.init(model)), stepped(many, state)
    differences = _differences(_floats(model), expected, found, expected, tolerance)
    if differences:  # The same step with other last digits shows how much the device rounds.
        nudged = probe(_times(options.loss_fn, _NUDGE), 1 / _NUDGE, **alone)
        again = stepped(nudged, nudged.init(model))
        differences = _differences(_floats(model), expected, found, again, tolerance)
    causes = [_RANDOM] * is_random
    if plan.cause.mixing:
        causes += [f"{plan.cause.reason}."] * (plan.view.name == "per_replica")
        causes += [_MICRO_BATCHES] * (options.micro_batches > 1)
    subject = f"{topology.replicas} replicas and one device"
    return Findings(subject, differences, tuple(causes or [_ROUNDING]) if differences else ())


def _times(loss_fn: LossFn, factor: float) -> LossFn:
    def scaled(*args: Any, train: bool, step: Any) -> Loss:
        loss = call_loss(loss_fn, *args, train=train, step=step)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        values = jnp.asarray(loss.values)
        values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
        return dataclasses.replace(loss, values=factor * values)

    return scaled


def _floats(model: Any) -> dict[str, np.ndarray]:
    _, arrays = _names.split(model)
    return {n: np.asarray(a) for n, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.inexact)}


def _differences(
    start: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    found: Mapping[str, np.ndarray],
    again: Mapping[str, np.ndarray],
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
        noise = _NOISE_MARGIN * distance(again[name], expected[name])
        if not np.isfinite(found[name][np.isfinite(start[name])]).all():
            differences[name] = "by not being finite"
        elif error and not error <= tolerance * size + 2 * float(rounding) + noise:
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
        name: f"replica{'s' * (len(others) > 1)} {', '.join(map(str, others))} against replica 0"
        for name, others in states.differing(state).items()
    }
    cause = (
        "The strategy is local, and the replicas have stepped since the last sync."
        if any(key.field == "model" for key in state._layout.keys(Placement.PER_REPLICA))
        else "A strategy returned gradients or shared state that it had not averaged, the "
        "processes' optimizers differ, or a device is faulty."
    )
    subject = f"The {state._layout.replicas} replicas"
    return Findings(subject, differences, (cause,) if differences else ())
