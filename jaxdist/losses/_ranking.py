"""Ranking metrics that are no mean of rows: AUC and the click-through figures.

Each keeps a histogram of the scores of either class. Histograms add up over replicas and
batches, so the figures cover all rows at once; a mean of per-batch AUCs would not.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdist.losses._statistic import Statistic

# A pool of bins spans this range of scores at most, and is judged once its rate is known to
# within this relative standard error.
_POOL_SPAN = 0.01
_POOL_ERROR = 0.05
_LOGIT_RANGE = 88.0  # That of the least normal float32.


def auc(
    scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, bins: int = 4096
) -> Statistic:
    """The area under the ROC curve over all rows, for `Loss.metrics`.

    Scores in one bin count as ties. With only one class present the result is 0.5. A score or
    label outside [0, 1], such as a logit, makes it NaN.

    Args:
        scores: Probabilities of the positive class, `[rows, ...]`.
        labels: 1 for positive and 0 for negative, in the shape of `scores`.
        weights: A weight or mask: a scalar, or an array with the rank of `scores`.
        bins: [0, 1] is cut into so many equal parts, and as often again at places that lie
            closer together near 0 and 1. Replicas exchange `4 * bins` numbers.

    Examples:
        >>> import jaxdist, optax
        >>> def loss_fn(scale, batch, key):
        ...     logits = scale * batch["x"]
        ...     losses = optax.sigmoid_binary_cross_entropy(logits, batch["y"])
        ...     ranking = jaxdist.auc(jax.nn.sigmoid(logits), batch["y"])
        ...     return jaxdist.Loss(losses, metrics={"auc": ranking})
        >>> trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.1))
        >>> batch = {"x": jnp.array([-2.0, 0.0, -1.0, 1.0]), "y": jnp.array([0.0, 0.0, 1.0, 1.0])}
        >>> float(trainer.evaluate(trainer.init(jnp.ones(())), [batch])["auc"])
        0.75
    """
    return _Auc(*_checked(scores, labels, weights, bins), bins)


def click_through(
    scores: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, bins: int = 4096
) -> Statistic:
    """The usual figures of a click-through model over all rows, for `Loss.metrics`.

    It takes the arguments of `auc`. Given as `metrics={"ctr": ...}`, it reports:

    - `ctr/auc`;
    - `ctr/mae` and `ctr/rmse`, of the scores against the labels;
    - `ctr/actual_ctr` and `ctr/predicted_ctr`, the mean label and the mean score;
    - `ctr/copc`, their ratio, which is 1 for a calibrated model;
    - `ctr/bucket_error`, the mean relative error of the rate within narrow ranges of scores.
    """
    return _ClickThrough(*_checked(scores, labels, weights, bins), bins)


def auc_from_histograms(positives: ArrayLike, negatives: ArrayLike) -> jax.Array:
    """Returns the AUC from each class's counts by rising score, or 0.5 if a class is empty."""
    positives, negatives = _floats(positives), _floats(negatives)
    # Shares, not counts: the product of two large counts would overflow.
    positive_shares = _ratio(positives, positives.sum())
    negative_shares = _ratio(negatives, negatives.sum())
    beaten = jnp.cumsum(negative_shares) - negative_shares / 2
    one_class = (positives.sum() == 0) | (negatives.sum() == 0)
    return jnp.where(one_class, 0.5, jnp.sum(positive_shares * beaten))


def bucket_error(positives: ArrayLike, negatives: ArrayLike) -> jax.Array:
    """Returns the mean of `|observed / predicted rate - 1|` over pools of neighbouring bins.

    Bin `i` of `B` predicts `i / B`. Pools that never hold enough rows to judge are left out.
    """
    positives, negatives = _floats(positives), _floats(negatives)
    bins = len(positives)
    # Whole numbers, so that rounding cannot move a pool's edge.
    span = int(_POOL_SPAN * bins)

    def visit(
        carry: tuple[jax.Array, jax.Array], item: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        (first, pool), (index, clicks, rows) = carry, item
        afresh = index - first > span
        first = jnp.where(afresh, index, first)
        prediction = index.astype(rows.dtype) / bins
        pool = jnp.where(afresh, 0, pool) + jnp.stack([rows, clicks, rows * prediction])
        rows, clicks, expected = pool
        judged = 1 - _ratio(expected, rows) < _POOL_ERROR**2 * expected
        weight = jnp.where(judged, rows, 0)
        error = jnp.abs(_ratio(clicks, expected) - 1)
        return (jnp.where(judged, -bins - 1, first), pool), jnp.stack([weight * error, weight])

    # Made from the data, so that under `shard_map` the carry varies as the data does.
    empty = jnp.zeros_like(positives, shape=3)
    start = (jnp.full_like(positives, -bins - 1, dtype=jnp.int32, shape=()), empty)
    items = (jnp.arange(bins, dtype=jnp.int32), positives, positives + negatives)
    error, weight = jax.lax.scan(visit, start, items)[1].sum(axis=0)
    return _ratio(error, weight)


def click_through_figures(
    positives: ArrayLike,
    negatives: ArrayLike,
    *,
    absolute_error: ArrayLike,
    squared_error: ArrayLike,
    predicted: ArrayLike,
    clicks: ArrayLike,
    total: ArrayLike,
) -> dict[str, jax.Array]:
    """Returns the figures of `click_through` from the histograms and from sums over the rows."""
    total = _floats(total)
    actual_ctr = _ratio(_floats(clicks), total)
    predicted_ctr = _ratio(_floats(predicted), total)
    return {
        "auc": auc_from_histograms(positives, negatives),
        "bucket_error": bucket_error(positives, negatives),
        "mae": _ratio(_floats(absolute_error), total),
        "rmse": jnp.sqrt(_ratio(_floats(squared_error), total)),
        "actual_ctr": actual_ctr,
        "predicted_ctr": predicted_ctr,
        "copc": jnp.where(predicted_ctr <= 1e-6, 0.0, _ratio(actual_ctr, predicted_ctr)),
    }


@dataclasses.dataclass(frozen=True, eq=False)
class _Scored(Statistic):
    scores: jax.Array
    labels: jax.Array
    weights: jax.Array
    bins: int

    def _flat(self, real: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns scores, labels and weights; a counted value out of range has weight NaN."""
        if len(real) != len(self.scores):
            raise ValueError(
                f"scores has shape {self.scores.shape}, but loss_fn was given {len(real)} rows. "
                "Keep the rows as the first axis."
            )
        weights = jnp.where(real.reshape(-1, *[1] * (self.scores.ndim - 1)), self.weights, 0)
        valid = (self.scores >= 0) & (self.scores <= 1) & (self.labels >= 0) & (self.labels <= 1)
        return (
            jnp.where(valid, self.scores, 0).ravel(),
            jnp.where(valid, self.labels, 0).ravel(),
            jnp.where(valid | (weights == 0), weights, jnp.nan).ravel(),
        )

    def _equal_bin(self, scores: jax.Array) -> jax.Array:
        return jnp.minimum((scores * self.bins).astype(jnp.int32), self.bins - 1)

    def _fine_bin(self, scores: jax.Array) -> jax.Array:
        """Tells apart the scores of rare events too, which all fall into the first equal bin."""
        logits = jnp.clip(jax.scipy.special.logit(scores), -_LOGIT_RANGE, _LOGIT_RANGE)
        stretched = (jnp.arcsinh(logits) / math.asinh(_LOGIT_RANGE) + 1) / 2
        return self._equal_bin(scores) + self._equal_bin(stretched)


def _histograms(index: jax.Array, labels: jax.Array, weights: jax.Array, bins: int) -> jax.Array:
    """Returns the weight of the positives in each bin, and that of the negatives."""
    shares = (labels, 1 - labels)
    return jnp.stack([jax.ops.segment_sum(weights * share, index, bins) for share in shares])


class _Auc(_Scored):
    def sums(self, real: jax.Array) -> dict[str, jax.Array]:
        scores, labels, weights = self._flat(real)
        return {"fine": _histograms(self._fine_bin(scores), labels, weights, 2 * self.bins)}

    @staticmethod
    def finish(sums: Mapping[str, jax.Array]) -> jax.Array:
        return auc_from_histograms(*sums["fine"])


class _ClickThrough(_Scored):
    def sums(self, real: jax.Array) -> dict[str, jax.Array]:
        scores, labels, weights = self._flat(real)
        return {
            "fine": _histograms(self._fine_bin(scores), labels, weights, 2 * self.bins),
            "equal": _histograms(self._equal_bin(scores), labels, weights, self.bins),
            "absolute_error": jnp.sum(weights * jnp.abs(scores - labels)),
            "squared_error": jnp.sum(weights * jnp.square(scores - labels)),
            "predicted": jnp.sum(weights * scores),
            "clicks": jnp.sum(weights * labels),
            "total": jnp.sum(weights),
        }

    @staticmethod
    def finish(sums: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        totals = {name: total for name, total in sums.items() if not total.ndim}
        figures = click_through_figures(*sums["equal"], **totals)
        figures["auc"] = auc_from_histograms(*sums["fine"])
        return {
            name: jnp.where(jnp.isnan(sums["total"]), jnp.nan, x) for name, x in figures.items()
        }


def _checked(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, bins: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    scores = jax.lax.stop_gradient(_floats(scores))
    labels = jnp.asarray(labels).astype(scores.dtype)
    weights = jnp.asarray(1 if weights is None else weights).astype(scores.dtype)
    if not isinstance(bins, int) or bins < 2:
        raise ValueError(f"bins must be a whole number of at least 2, not {bins!r}.")
    if scores.ndim == 0 or scores.shape != labels.shape:
        raise ValueError(
            f"scores has shape {scores.shape} and labels {labels.shape}, but they need one shape, "
            "with the rows first. Of a two-class softmax, pass `probabilities[..., 1]`."
        )
    if weights.ndim and not (
        weights.ndim == scores.ndim
        and all(size in (1, full) for size, full in zip(weights.shape, scores.shape, strict=True))
    ):
        raise ValueError(
            f"weights has shape {weights.shape}, which does not fit scores of shape "
            f"{scores.shape}. Pass a scalar, or an array of the same rank that broadcasts."
        )
    return scores, labels, jnp.broadcast_to(weights, scores.shape)


def _floats(values: ArrayLike) -> jax.Array:
    """Converts straight to the widest float, since int64 counts would wrap in an int32."""
    return jnp.asarray(values, dtype=jax.dtypes.canonicalize_dtype(jnp.float64))


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))
