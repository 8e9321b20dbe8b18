"""A step that is not finite changes nothing, and `fit` hands over the state and the batch."""

import random

import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import jaxdist
from tests.loop import runs
from tests.loop.runs import RATE, batch_at, descend

# What a batch's "z" is, to make each phase fail. Otherwise it is 1, and adds nothing to the loss.
FAULTS = {"input": np.nan, "forward": -1.0, "backward": 0.0}


def loss_fn(w, batch, key):
    unit = 1 + 0 * w.sum()
    return (batch["x"] @ w - batch["y"]) ** 2 + (jnp.sqrt(unit * batch["z"]) - 1)


def batches(count, bad=None, value=None):
    z = [np.where((np.arange(6) == 4) & (step == bad), value or 0, 1.0) for step in range(count)]
    return [{**batch_at(step), "z": np.float32(z[step])} for step in range(count)]


class FaultsTest(runs.TestCase):
    @parameterized.parameters(
        {"batch_view": "per_replica"},
        {"batch_view": "whole"},
        {"shard_weights": True},
        {"micro_batches": 2, "donate": False},
    )
    def test_the_state_before_it_is_saved_with_its_place(self, **options):
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(RATE), replicas=3, **options)
        rng = random.Random(str(options))
        for phase, value in FAULTS.items():
            bad, seen = rng.randrange(1, 12), []
            hooks = rng.choice(
                [{}, {"on_step": lambda state, _, seen=seen: seen.append(state.step)}]
            )
            hooks |= {"on_log": lambda record, seen=seen: seen.append(record["step"])}
            hooks |= {"checkpoints": self.folder / phase, "log_every": rng.choice([1, 5, 99])}
            with self.assertRaisesRegex(FloatingPointError, f"at step {bad + 1}\\.") as caught:
                self.fit(batches(12, bad, value), trainer, **hooks)
            error = caught.exception
            self.assertIn("batch['z']" if phase == "input" else "faults_test.py", str(error))
            self.assertRegex(str(error), "(?s)apply_if_finite.*partial=True.*error.state")
            self.assertEqual(error.state.step, bad)
            np.testing.assert_allclose(trainer.model(error.state), descend(bad)[0], atol=1e-5)
            np.testing.assert_equal(error.batch, batches(12, bad, value)[bad])
            self.assertLessEqual(max(seen, default=0), bad)
            self.assertEqual(jaxdist.Checkpoints(self.folder / phase).steps(), [bad])
            state = self.fit(batches(12), trainer, **hooks)
            np.testing.assert_allclose(trainer.model(state), descend(12)[0], atol=1e-5)

    @parameterized.parameters(False, True)
    def test_another_error_in_the_meantime_does_not_count_the_halted_steps(self, saves):
        def loader():
            yield from batches(5, 3, np.nan)
            raise EOFError

        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(RATE), replicas=2)
        with self.assertRaises(EOFError) as caught:
            self.fit(loader(), trainer, checkpoints=self.checkpoints if saves else None)
        self.assertIn("The loss is nan at step 4", caught.exception.__notes__[0])
        self.assertEqual((caught.exception.state.step, self.checkpoints.steps()), (3, [3] * saves))

    def test_a_local_strategy_raises_by_its_next_sync_with_a_finite_state(self):
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(RATE), jaxdist.LocalSGD(4), replicas=2)
        with self.assertRaisesRegex(FloatingPointError, "at step 7") as caught:
            self.fit(batches(20, 6, -1.0), trainer, checkpoints=self.checkpoints)
        self.assertEqual(self.checkpoints.steps(), [8])
        self.assertTrue(np.isfinite(trainer.model(caught.exception.state)).all())

    def test_an_optimizer_may_clean_its_gradient(self):
        optimizer, seen = optax.chain(optax.zero_nans(), optax.sgd(RATE)), []
        trainer = jaxdist.DataParallel(loss_fn, optimizer, replicas=2)
        self.assertEqual(self.fit(batches(4, 2, 0.0), trainer, on_log=seen.append).step, 4)
        self.assertTrue(np.isfinite(seen[0]["gradient_norm"]))
