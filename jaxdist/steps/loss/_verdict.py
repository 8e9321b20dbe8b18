"""Judges whether replicas that each run the loss on their own rows get one device's result."""

import dataclasses
import math
from typing import Any

import jax

from jaxdist._memo import memoized
from jaxdist.data import Form, row_marks
from jaxdist.jaxprs import rows
from jaxdist.jaxprs.rows import SAME, Mixed, Rows, Same, Tag, Total
from jaxdist.losses import Part
from jaxdist.steps.loss._trace import LossTrace, Objective, trace_loss

_UNTRACEABLE = "it cannot be traced with another number of rows"


@dataclasses.dataclass(frozen=True)
class RowVerdict:
    """What the row analysis found.

    Attributes:
        mixing: Why the rows cannot be split, or None if they can.
        mean: The label of a result that is a mean over the rows, and so must see no padding.
        own_draws: The draws that must differ between replicas which have the same random keys.
        has_shared_key: Whether those are known. One row does not show what is drawn for each row.
    """

    mixing: str | None
    mean: str | None = None
    own_draws: frozenset[Any] = frozenset()
    has_shared_key: bool = False


@memoized
def judge(objective: Objective, form: Form, size: int, part: int, replicas: int) -> RowVerdict:
    """Compares the trace that would run, on `part` rows, with the one that defines the step.

    The loss may branch on `len(x)` or squeeze an axis of one row, so no other size can stand in for
    those two. Others are traced only where they do not give two different sizes above 1.
    """
    running, defining = (part, replicas), (size, 1)
    first = running if part > 1 else (2, replicas)
    second = defining if size not in (1, first[0]) else (3 + (first[0] == 3), 1)
    pairs = [(first, second)]
    for other in (running, defining):
        if other not in (first, second):
            pairs.append((first, other) if other[0] == 1 else (other, second))
    try:
        traced = [[trace_loss(objective, form, *sizes) for sizes in pair] for pair in pairs]
    except Exception as error:  # If the true size fails, the user sees that error.
        reason = str(error).partition("\n")[0]
        return RowVerdict(f"{_UNTRACEABLE} ({reason})")
    found = []
    for a, b in traced:
        found.append(_follow(a, b, derivatives=True))
        if mixing := _objection(a, b, found[-1]):
            return RowVerdict(mixing)
    a, b = traced[0]
    parts = zip(a.summary.parts, found[0].summed.parts, strict=True)
    means = (label for (label, kind), tag in parts if kind is Part.SCALAR and type(tag) is Total)
    draws = rows.growing_draws(a.jaxpr, b.jaxpr) if replicas > 1 else frozenset()
    return RowVerdict(None, next(means, None), draws, first == running or not draws)


def require_plain_mean(objective: Objective, form: Form, size: int) -> None:
    """Raises if the loss is a scalar that micro-batches cannot be shown to add up to."""
    if trace_loss(objective, form, size, 1).summary.parts[0][1] is not Part.SCALAR:
        return
    try:
        first, second = (trace_loss(objective, form, max(size, 2) + more, 1) for more in (0, 2))
        tag = _follow(first, second, derivatives=False).summed.parts[0]
    except Exception:
        tag = Mixed(rows.Blame(_UNTRACEABLE))
    if not (isinstance(tag, Same) or (isinstance(tag, Total) and tag.is_mean)):
        cause = getattr(tag, "cause", "it depends on their number")
        raise ValueError(
            "With micro_batches, a scalar loss must be a plain mean over its rows, or the parts "
            f"do not add up to the whole. Here {cause}. Return per-row losses, or "
            "jaxdist.Loss(token_losses, weights=mask) for a masked mean."
        )


def _follow(first: LossTrace, second: LossTrace, derivatives: bool) -> Any:
    """Returns `Outputs` that hold tags in place of arrays."""
    model, batch, real, key, step = first.inputs
    marks = [*[False] * len(model), *row_marks((batch, real, key, step))]
    tags = [Rows(0) if has_rows else SAME for has_rows in marks]
    sizes = first.rows, second.rows
    found = rows.follow_rows(first.jaxpr, second.jaxpr, sizes, tags, first.axis_names, derivatives)
    return jax.tree.unflatten(jax.tree.structure(first.outputs), found)


def _objection(first: LossTrace, second: LossTrace, tags: Any) -> str | None:
    size, other = first.rows, second.rows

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
