"""However `fit` ends, the last sound state is saved and handed back."""

import errno
import multiprocessing
import os
import signal
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import jaxdist
from jaxdist.checkpoints import _chunks
from jaxdist.cluster import _sigterm
from tests.loop import runs
from tests.loop.runs import RATE, batch_at, descend, loss_fn


def poisoned_at(bad):
    return lambda step: (
        {**batch_at(step), "y": np.full(6, np.nan, "f")} if step == bad else batch_at(step)
    )


def batches_that(act, at):
    def batches(step):
        if step == at:
            act()
        return batch_at(step)

    return batches


class EndingsTest(runs.TestCase):
    def setUp(self):
        super().setUp()
        # A test runner in the background may ignore these.
        for number in (signal.SIGINT, signal.SIGHUP):
            self.addCleanup(
                signal.signal, number, signal.signal(number, signal.default_int_handler)
            )

    def assert_rescued(self, error, step):
        self.assert_trained(error.state, step)
        self.assertIn("`error.state`", " ".join([str(error), *getattr(error, "__notes__", [])]))
        self.assertEqual(self.checkpoints.steps()[-1], step)
        self.assert_trained(self.fit(steps=9, checkpoints=self.checkpoints), 9)

    @parameterized.product(
        name=("SIGTERM", "SIGHUP", "SIGINT"), loader=("lives", "raises", "hangs")
    )
    def test_a_signal_saves_whatever_becomes_of_the_loader(self, name, loader):
        self.enter_context(mock.patch.object(_sigterm, "_GRACE", 0 if loader == "hangs" else 60))

        def act():
            signal.raise_signal(signal.Signals[name])
            if loader == "raises":
                raise EOFError("The worker is dead.")
            if loader == "hangs":
                threading.Event().wait(60)
                self.fail("The loader was never interrupted.")

        kind = KeyboardInterrupt if name == "SIGINT" else SystemExit
        with self.assertRaises(kind) as caught, self.assertLogs("jaxdist") as logs:
            self.fit(batches_that(act, at=3), steps=9, checkpoints=self.checkpoints)
        self.assertIn(f"{name} at step 3. Its checkpoint is saved", logs.output[-1])
        if kind is SystemExit:
            self.assertEqual(caught.exception.code, 128 + signal.Signals[name])
        self.assertIs(signal.getsignal(signal.SIGINT), signal.default_int_handler)
        self.assert_rescued(caught.exception, 3)

    def test_a_second_ctrl_c_ends_at_once(self):
        def twice():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

        with self.assertRaises(KeyboardInterrupt) as caught:
            self.fit(batches_that(twice, at=3), steps=9, checkpoints=self.checkpoints)
        self.assert_trained(caught.exception.state, 3)
        self.assertEmpty(self.checkpoints.steps())

    def test_sighup_stays_ignored_under_nohup(self):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self.assert_trained(
            self.fit(batches_that(lambda: signal.raise_signal(signal.SIGHUP), 1), steps=3), 3
        )

    @parameterized.parameters("loader", "batch", "on_log", "eval_batches")
    def test_an_error_saves(self, where):
        def fail(*_):
            raise TypeError("Broken.")

        options = {
            "loader": {"batches": batches_that(fail, at=4)},
            "batch": {
                "batches": lambda step: batch_at(step) if step < 4 else {"x": np.ones((6, 2))}
            },
            "on_log": {"on_log": fail, "log_every": 4},
            "eval_batches": {"eval_batches": fail, "eval_every": 4},
        }[where]
        with self.assertRaises(TypeError) as caught:
            self.fit(steps=9, checkpoints=self.checkpoints, **options)
        self.assert_rescued(caught.exception, 4)

    def test_a_failed_write_is_tried_again(self):
        write, failures = _chunks.write_file, [OSError(errno.EIO, "Transient.")]

        def flaky(*args):
            if failures:
                raise failures.pop()
            return write(*args)

        with mock.patch.object(_chunks, "write_file", flaky), self.assertRaises(OSError) as caught:
            self.fit(steps=4, checkpoints=self.checkpoints)
        self.assert_rescued(caught.exception, 4)

    @parameterized.parameters("checkpoints", "logdir")
    def test_a_folder_that_cannot_be_written_is_found_before_the_first_step(self, argument):
        (self.folder / "file").touch()
        with self.assertRaises(OSError) as caught:
            self.fit(self.fail, steps=9, **{argument: self.folder / "file" / "folder"})
        self.assert_trained(caught.exception.state, 0)

    @pytest.mark.filterwarnings("ignore:.*fork")
    def test_a_forked_worker_still_dies_of_sigterm(self):
        def act():
            worker = multiprocessing.get_context("fork").Process(target=signal.pause)
            worker.start()
            self.addCleanup(worker.kill)
            os.kill(worker.pid, signal.SIGTERM)
            worker.join(30)
            self.assertEqual(worker.exitcode, -signal.SIGTERM)

        self.assert_trained(self.fit(batches_that(act, at=1), steps=2), 2)

    @parameterized.parameters(True, False)
    def test_a_state_that_the_optimizer_has_spoilt_is_not_saved(self, check_finite):
        trainer = jaxdist.DataParallel(
            lambda m, x, key: m["w"] * x + jnp.exp(m["mask"]),
            optax.sgd(lambda step: jnp.where(step == 1, np.inf, 0.1)),
            trainable=lambda name: name == "w",
        )
        state = trainer.init({"w": 1.0, "mask": -np.inf})
        options = {"checkpoints": self.checkpoints, "check_finite": check_finite}
        with self.assertRaisesRegex(FloatingPointError, "'w' is not finite after step 2"):
            jaxdist.fit(trainer, state, [np.ones(8)] * 4, checkpoint_every=1, **options)
        self.assertEqual(self.checkpoints.steps(), [1])

    def test_a_float16_overflow_is_no_failure(self):
        def loss(w, x, key):
            return (w * x.astype(w.dtype)).astype(jnp.float32)

        trainer, seen = jaxdist.DataParallel(loss, optax.sgd(0.5), compute_dtype="float16"), []
        # The first overflows the scaled gradient, and the second the loss itself.
        batches = [np.full(8, x) for x in (1024, 1e6, 0.5, 0.5)]
        options = {"checkpoints": self.checkpoints, "checkpoint_every": 1, "progress": False}
        state = jaxdist.fit(
            trainer, trainer.init(1.0), batches, log_every=3, on_log=seen.append, **options
        )
        self.assertEqual(trainer.model(state), 0.5)
        self.assertDictContainsSubset(
            {"loss": 512.25, "gradient_norm": 0.5, "overflows": 2}, seen[0]
        )
        self.assertNotIn("overflows", seen[1])
        with self.assertRaisesRegex(FloatingPointError, "The loss is nan"):
            jaxdist.fit(trainer, state, [np.full(8, np.nan)] * 50, progress=False)

    def test_an_optimizer_may_skip_bad_steps(self):
        trainer = jaxdist.DataParallel(loss_fn, optax.apply_if_finite(optax.sgd(RATE), 3))
        state = self.fit(poisoned_at(3), trainer, steps=4, check_finite=False, logdir=self.folder)
        np.testing.assert_allclose(trainer.model(state), descend(3)[0], atol=1e-5)
        (record,) = self.records()
        self.assertAlmostEqual(record["loss"], np.mean(descend(3)[1]), places=4)
        self.assertEqual(record["skipped_steps"], 1)
        self.assertIsNotNone(record["gradient_norm"])
