"""AUC and the click-through figures, against exact computations in NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist.losses import _ranking


def exact_auc(scores, labels, weights=None):
    """The chance that a positive outranks a negative, with ties as half."""
    weights = np.ones(len(scores)) if weights is None else weights
    wins = (np.sign(scores[:, None] - scores) + 1) / 2
    return np.average(wins, weights=np.outer(weights * labels, weights * (1 - labels)))


def exact_bucket_error(positives, negatives):
    bins, first, scored = len(positives), None, []
    for i in range(bins):
        if first is None or i / bins - first / bins > 0.01:
            first = i
        rows = (positives + negatives)[first : i + 1]
        if rows.sum() == 0:
            continue
        p = np.average(np.arange(first, i + 1) / bins, weights=rows)
        if p > 0 and math.sqrt((1 - p) / (p * rows.sum())) < 0.05:
            scored.append((abs(positives[first : i + 1].sum() / rows.sum() / p - 1), rows.sum()))
            first = None
    return np.average([e for e, _ in scored], weights=[n for _, n in scored]) if scored else 0.0


def clicks(seed, rows):
    rng = np.random.default_rng(seed)
    scores = rng.beta(2, 3, rows).astype(np.float32)
    return scores, (rng.random(rows) < 0.8 * scores).astype(np.float32)


def finish(statistic, real=None):
    real = np.ones(len(statistic.scores), bool) if real is None else real
    return jax.tree.map(float, statistic.finish(statistic.sums(jnp.asarray(real))))


class AucTest(parameterized.TestCase):
    @parameterized.parameters(range(5))
    def test_is_exact_where_bins_hold_only_ties(self, seed):
        rng = np.random.default_rng(seed)
        scores, labels = rng.integers(0, 21, 200) / 20, rng.integers(0, 2, 200)
        weights, real = rng.random(200), rng.random(200) < 0.8
        found = finish(jaxdist.auc(scores, labels, weights=weights), real)
        self.assertAlmostEqual(found, exact_auc(scores, labels, weights * real), places=5)

    def test_is_close_for_continuous_scores(self):
        scores, labels = clicks(0, 2000)
        self.assertAlmostEqual(finish(jaxdist.auc(scores, labels)), exact_auc(scores, labels), 4)

    @parameterized.parameters(1e-4, 1e-8, 1e-20)
    def test_rare_events_are_told_apart(self, scale):
        scores, labels = clicks(0, 2000)
        for found in (scores * scale, 1 - (1 - scores) * max(scale, 1e-4)):
            auc = finish(jaxdist.auc(found, labels))
            self.assertAlmostEqual(auc, exact_auc(scores, labels), delta=2e-3)

    @parameterized.parameters(0, 1)
    def test_one_class_gives_a_half(self, label):
        self.assertEqual(finish(jaxdist.auc(np.array([0.1, 0.9]), np.full(2, label))), 0.5)

    def test_counts_beyond_32_bits(self):
        found = _ranking.auc_from_histograms(np.array([1, 3]) << 40, np.array([3, 1]) << 40)
        self.assertAlmostEqual(float(found), 0.75)

    def test_token_mask_and_bfloat16(self):
        scores = jnp.array([[0.25, 0.5, 0.0], [0.375, 1.0, 1.0]], jnp.bfloat16)
        labels = np.array([[False, False, True], [True, True, False]])
        self.assertEqual(finish(jaxdist.auc(scores, labels, weights=np.array([[1, 1, 0]]))), 0.75)

    @parameterized.parameters((-0.5, 1), (1.5, 1), (np.nan, 1), (0.5, -1), (0.5, 2))
    def test_value_out_of_range_gives_nan_unless_it_is_masked(self, score, label):
        scores, labels = np.array([0.2, 0.7, score]), np.array([0, 1, label])
        self.assertTrue(math.isnan(finish(jaxdist.auc(scores, labels))))
        self.assertTrue(
            all(map(math.isnan, finish(jaxdist.click_through(scores, labels)).values()))
        )
        self.assertEqual(finish(jaxdist.auc(scores, labels), real=[True, True, False]), 1.0)

    @parameterized.parameters(
        ((4, 1), (4,), {}, r"shape \(4, 1\) and labels \(4,\)"),
        ((), (), {}, "rows first"),
        ((4, 4), (4, 4), {"weights": np.ones(4)}, r"weights has shape \(4,\)"),
        ((4,), (4,), {"bins": 1}, "at least 2"),
    )
    def test_refuses(self, scores, labels, options, message):
        with self.assertRaisesRegex(ValueError, message):
            jaxdist.auc(np.zeros(scores), np.zeros(labels), **options)


class ClickThroughTest(parameterized.TestCase):
    @parameterized.parameters((50, 400), (128, 90), (1024, 60), (4096, 9), (4096, 0))
    def test_bucket_error(self, bins, rows_per_bin):
        rng = np.random.default_rng(bins)
        rows = rng.poisson(rows_per_bin, bins) * (rng.random(bins) < 0.9)
        positives = rng.binomial(rows, 0.8 * np.arange(bins) / bins)
        found = float(_ranking.bucket_error(positives, rows - positives))
        self.assertAlmostEqual(found, exact_bucket_error(positives, rows - positives), places=5)

    def test_no_prediction_gives_no_ratio(self):
        self.assertEqual(finish(jaxdist.click_through(np.zeros(2), np.ones(2)))["copc"], 0)

    @parameterized.parameters((1, 1), (3, 2), (8, 1))
    def test_figures_cover_all_rows_of_all_replicas_and_batches(self, replicas, micro_batches):
        def loss_fn(scale, batch, key):
            scores, labels = scale * batch[0], batch[1]
            metrics = {
                "auc": jaxdist.auc(scores, labels),
                "ctr": jaxdist.click_through(scores, labels, bins=64),
            }
            return jaxdist.Loss((scores - labels) ** 2, metrics=metrics)

        scores, labels = clicks(1, 3001)
        scores = 0.7 + 0.3 * scores  # High rates, of which a bin holds enough rows to be judged.
        index = (scores * 64).astype(int)
        histograms = [np.bincount(index, weights, 64) for weights in (labels, 1 - labels)]
        expected = {
            "loss": np.mean((scores - labels) ** 2),
            "auc": exact_auc(scores, labels),
            "ctr/auc": exact_auc(scores, labels),
            "ctr/bucket_error": exact_bucket_error(*histograms),
            "ctr/mae": np.mean(np.abs(scores - labels)),
            "ctr/rmse": np.sqrt(np.mean((scores - labels) ** 2)),
            "ctr/actual_ctr": labels.mean(),
            "ctr/predicted_ctr": scores.mean(),
            "ctr/copc": labels.mean() / scores.mean(),
        }
        self.assertGreater(expected["ctr/bucket_error"], 0)
        trainer = jaxdist.DataParallel(
            loss_fn, optax.sgd(0.1), replicas=replicas, micro_batches=micro_batches
        )
        state = trainer.init(np.float32(1))
        batches = [(scores[i : i + 1200], labels[i : i + 1200]) for i in (0, 1200, 2400)]
        for found in (trainer.evaluate(state, batches), trainer.step(state, (scores, labels))[1]):
            self.assertCountEqual(found, expected)
            for name, value in expected.items():
                delta = 3e-3 if name == "ctr/auc" else 5e-5  # Its scores fall into 20 bins.
                self.assertAlmostEqual(float(found[name]), value, delta=delta, msg=name)


if __name__ == "__main__":
    absltest.main()
