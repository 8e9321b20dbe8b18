"""Judges whether replicas that each run the loss on their own rows get one device's result."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxdist.jaxprs import rows
from jaxdist.jaxprs.rows import SAME, Mixed, Rows, Same, Tag, Total
from jaxdist.losses import Part
from jaxdist.placement import map_rows
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._loss_trace import Inputs, LossTrace

# Gives the loss for a number of rows and a size of `REPLICA_AXIS`.
Tracer = Callable[[int, int], LossTrace]

_FEW_ROWS = 3  # A short batch is padded without a trace of its own, so one small size is tried.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the row analysis found.

    Attributes:
        mixing: Why the rows cannot be split among replicas, or None if they can.
        mean: The label of a result that is a mean over the rows, and so must see no padding.
        shared_key: The loss for replicas that all have the same random keys, if there is one.
    """

    mixing: str | None
    mean: str | None = None
    shared_key: LossTrace | None = None


def judge(tracer: Tracer, part: int, replicas: int) -> Verdict:
    """Compares the loss on one replica's `part` rows with that on all rows, and on a few."""
    own = max(part, 2)
    others = [size for size in dict.fromkeys((part * replicas, _FEW_ROWS)) if size not in (1, own)]
    for i, size in enumerate(others or [own + 2]):
        try:
            second, first = tracer(size, 1), tracer(own, replicas)
            used = tracer(part, replicas)
        except Exception as error:  # If the true size fails too, the user sees that error.
            reason = str(error).partition("\n")[0]
            return Verdict(f"it cannot be traced with another number of rows ({reason})")
        tags = _follow(first, second, derivatives=i == 0)
        if mixing := _objection(first, second, tags):
            return Verdict(mixing)
    parts = zip(first.summary.parts, tags.summed.parts, strict=True)
    means = (label for (label, kind), tag in parts if kind is Part.SCALAR and type(tag) is Total)
    drawing = rows.with_own_draws(first.jaxpr, second.jaxpr, (REPLICA_AXIS, replicas))
    if replicas == 1 or drawing is first.jaxpr:
        return Verdict(None, next(means, None), used)
    # With one row there is no telling which of the draws are made for each row.
    shared_key = dataclasses.replace(first, jaxpr=drawing) if used is first else None
    return Verdict(None, next(means, None), shared_key)


def require_plain_mean(tracer: Tracer, size: int) -> None:
    """Raises if the loss is a scalar that micro-batches cannot be shown to add up to."""
    if tracer(size, 1).summary.parts[0][1] is not Part.SCALAR:
        return
    try:
        pair = tracer(max(size, 2), 1), tracer(max(size, 2) + 2, 1)
        tag = _follow(*pair, derivatives=False).summed.parts[0]
    except Exception:
        tag = Mixed(rows.Blame("it cannot be traced with another number of rows"))
    if not (isinstance(tag, Same) or (isinstance(tag, Total) and tag.is_mean)):
        cause = getattr(tag, "cause", "it depends on their number")
        raise ValueError(
            "With micro_batches, a scalar loss must be a plain mean over its rows, or the parts "
            f"do not add up to the whole. Here {cause}. Return per-row losses, or "
            "jaxdist.Loss(token_losses, weights=mask) for a masked mean."
        )


def _sizes(first: LossTrace, second: LossTrace) -> tuple[int, int]:
    return len(first.inputs.real), len(second.inputs.real)


def _follow(first: LossTrace, second: LossTrace, derivatives: bool) -> Any:
    """Returns `Outputs` that hold tags in place of arrays."""
    model, batch, _, key, step = first.inputs
    marked = Inputs(model, map_rows(lambda _: Rows(0), batch), Rows(0), key, step)
    tags = [tag if isinstance(tag, Rows) else SAME for tag in jax.tree.leaves(marked)]
    found = rows.follow_rows(
        first.jaxpr, second.jaxpr, _sizes(first, second), tags, [REPLICA_AXIS], derivatives
    )
    return jax.tree.unflatten(jax.tree.structure(first.outputs), found)


def _objection(first: LossTrace, second: LossTrace, tags: Any) -> str | None:
    size, other = _sizes(first, second)

    def fits(kind: Part, tag: Tag) -> bool:
        match kind, tag:
            case Part.PER_ROW | Part.WEIGHTS, Rows(axis=0, inner=1 | None):
                return True
            case Part.WEIGHTS | Part.SCALAR, Same():
                return True
            case Part.SCALAR, Total(mixed=None) as total:
                return total.is_mean
            case Part.SUM, Total(mixed=None, ratio=ratio):
                return math.isclose(ratio, size / other, rel_tol=1e-6)
        return kind is Part.SUM and tag == Same(zero=True)

    def cause(tag: Tag, otherwise: str) -> str:
        return str(getattr(getattr(tag, "mixed", None) or tag, "cause", otherwise))

    for (label, kind), tag in zip(first.summary.parts, tags.summed.parts, strict=True):
        if not fits(kind, tag):
            return cause(tag, f"{label.lower()} has no value for each row that is its own")
    for name, tag in tags.changed.items():
        if not isinstance(tag, Same):
            return f"the new {name!r} depends on the rows: {cause(tag, 'it holds them')}"
    return None
