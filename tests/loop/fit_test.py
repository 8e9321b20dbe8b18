import contextlib
import io
import itertools
import json
import pathlib
import signal
import struct
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from tensorboardX.proto import event_pb2

import jaxdist

RATE = 0.05


def loss_fn(w, batch, key):
    error = batch["x"] @ w - batch["y"]
    return jaxdist.Loss(error**2, metrics={"error": jnp.abs(error)})


def batch_at(step):
    x = np.random.default_rng(step).normal(size=(6, 3)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([1, 2, 3])}


def poisoned_at(bad):
    return lambda step: (
        {**batch_at(step), "y": np.full(6, np.nan, "f")} if step == bad else batch_at(step)
    )


def descend(steps):
    """Returns the weights after so many steps of SGD, and each step's loss."""
    w, losses = np.zeros(3), []
    for batch in map(batch_at, range(steps)):
        error = batch["x"] @ w - batch["y"]
        losses.append(np.mean(error**2))
        w = w - RATE * 2 * batch["x"].T @ error / len(error)
    return w, losses


def read_events(path):
    """Reads TensorBoard's framing: a length and its checksum, then the data and its checksum."""
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        yield event_pb2.Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


class FitTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.trainer = jaxdist.DataParallel(loss_fn, optax.sgd(RATE), replicas=jaxdist.Replicas(2))

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.checkpoints = jaxdist.Checkpoints(self.folder / "checkpoints")

    def fit(self, batches=batch_at, trainer=None, **options):
        trainer = trainer or self.trainer
        state = trainer.init(np.zeros(3, np.float32))
        return jaxdist.fit(trainer, state, batches, **{"progress": False, **options})

    def assert_trained(self, state, steps):
        self.assertEqual(state.step, steps)
        np.testing.assert_allclose(self.trainer.model(state), descend(steps)[0], atol=1e-5)

    def records(self):
        return [json.loads(x) for x in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def test_stops_at_steps_or_at_the_end_of_the_batches(self):
        self.assert_trained(self.fit(steps=7), 7)
        self.assert_trained(self.fit(steps=0), 0)
        self.assert_trained(self.fit([batch_at(i) for i in range(5)]), 5)
        self.assert_trained(self.fit([batch_at(i) for i in range(5)], steps=9), 5)

    def test_reads_no_batch_beyond_steps(self):
        stream = map(batch_at, itertools.count())
        state = jaxdist.fit(
            self.trainer, self.fit(stream, steps=3), stream, steps=8, progress=False
        )
        self.assert_trained(state, 8)

    def test_a_local_stream_ends_with_none(self):
        rows = itertools.chain(map(batch_at, range(4)), itertools.repeat(None))
        self.assert_trained(self.fit(map(self.trainer.local_batch, rows)), 4)

    def test_logs_hold_means_and_evaluations(self):
        seen, held_out = [], batch_at(99)
        options = {"eval_batches": lambda: iter([held_out]), "eval_every": 6, "log_every": 4}
        self.fit(steps=10, logdir=self.folder, on_log=seen.append, **options)

        records, losses = self.records(), descend(10)[1]
        self.assertEqual(records, seen)
        self.assertEqual([r["step"] for r in records], [4, 6, 8, 10])
        expected = [np.mean(part) for part in np.split(losses, [4, 6, 8])]
        np.testing.assert_allclose([r["loss"] for r in records], expected, rtol=1e-4)
        self.assertEqual([r["step"] for r in records if "eval/loss" in r], [6, 10])
        error = held_out["x"] @ descend(6)[0] - held_out["y"]
        self.assertAlmostEqual(records[1]["eval/error"], np.abs(error).mean(), places=4)
        self.assertGreater(records[0]["rows_per_second"], 0)

        (path,) = self.folder.glob("events.out.tfevents.*")
        scalars = [(e.step, v) for e in read_events(path) for v in e.summary.value]
        shown = [(step, v.simple_value) for step, v in scalars if v.tag == "loss"]
        np.testing.assert_allclose(shown, np.transpose([[4, 6, 8, 10], expected]), rtol=1e-4)

    def test_progress_into_a_pipe_is_whole_lines(self):
        with contextlib.redirect_stderr(io.StringIO()) as stream:
            self.fit(steps=5, progress=True)
        self.assertNotIn("\r", stream.getvalue())
        last = stream.getvalue().splitlines()[-1]
        self.assertRegex(last, rf"100%.* step 5/5 .*loss {descend(5)[1][-1]:.4g}, [\d,]+ rows/s")

    def test_reads_metrics_only_once_later_steps_are_queued(self):
        events, step = [], self.trainer.step

        class Spy:
            def __init__(self, number):
                self.number = number

            def __array__(self, dtype=None, copy=None):
                events.append(("read", self.number))
                return np.zeros(())

        def spied(state, batch):
            state, _ = step(state, batch)
            events.append(("step", state.step))
            return state, {"loss": Spy(state.step)}

        self.fit(trainer=mock.Mock(wraps=self.trainer, step=spied), steps=12)
        for number in range(1, 10):
            self.assertLess(events.index(("step", number + 2)), events.index(("read", number)))

    @parameterized.parameters(True, False)
    def test_resumes_with_the_right_batches_and_logs(self, as_function):
        def batches():
            return batch_at if as_function else map(batch_at, itertools.count())

        def crash(record):
            if record["step"] == 7:
                raise KeyboardInterrupt

        options = {"steps": 10, "logdir": self.folder, "log_every": 1, "checkpoint_every": 4}
        with self.assertRaises(KeyboardInterrupt):
            self.fit(batches(), checkpoints=self.checkpoints, on_log=crash, **options)
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 7, "lo')
        seen = []
        state = self.fit(
            batches(), checkpoints=self.checkpoints.directory, on_log=seen.append, **options
        )
        self.assert_trained(state, 10)
        self.assertEqual(seen[0]["step"], 5)
        np.testing.assert_allclose([r["loss"] for r in self.records()], descend(10)[1], rtol=1e-4)
        self.assertEqual(self.checkpoints.steps(), [4, 8, 10])

        self.assert_trained(self.fit(batches(), checkpoints=self.checkpoints, **options), 10)
        self.assertLen(self.records(), 10)

    def test_a_longer_run_continues_exactly_and_ends_synchronized(self):
        trainer = jaxdist.DataParallel(
            loss_fn, optax.adam(RATE), jaxdist.LocalSGD(4), replicas=jaxdist.Replicas(2)
        )
        self.fit(trainer=trainer, steps=6, checkpoints=self.checkpoints)
        continued = self.fit(trainer=trainer, steps=11, checkpoints=self.checkpoints)
        unbroken = trainer.init(np.zeros(3, np.float32))
        for step in range(11):
            unbroken, _ = trainer.step(unbroken, batch_at(step))
        unbroken = trainer.synchronize(unbroken)
        continued, _ = trainer.step(continued, batch_at(11))
        unbroken, _ = trainer.step(unbroken, batch_at(11))
        np.testing.assert_array_equal(trainer.model(continued), trainer.model(unbroken))

    @parameterized.parameters(True, False)
    def test_resuming_on_a_short_batch_pads_it_as_before(self, as_function):
        epoch = [np.arange(8.0) ** 2, np.arange(3.0)]
        batches = (lambda step: epoch[step % 2]) if as_function else epoch * 2

        def run(**options):
            # The mean mixes rows, so the result shows how they were padded and dealt.
            trainer = jaxdist.DataParallel(
                lambda w, x, key: (w.sum() - x.mean() * x) ** 2, optax.sgd(RATE), replicas=2
            )
            return trainer.model(self.fit(batches, trainer, **options))

        run(steps=1, checkpoints=self.checkpoints)
        np.testing.assert_array_equal(run(steps=4, checkpoints=self.checkpoints), run(steps=4))

    def test_batches_that_end_before_the_checkpoint(self):
        self.fit(steps=6, checkpoints=self.checkpoints)
        with self.assertRaisesRegex(ValueError, "step 6, but the batches end at step 2"):
            self.fit([batch_at(0), batch_at(1)], checkpoints=self.checkpoints)

    def test_sigterm_saves_and_exits(self):
        def terminate(record):
            if record["step"] == 3:
                signal.raise_signal(signal.SIGTERM)

        options = {"steps": 9, "checkpoints": self.checkpoints, "log_every": 1}
        with self.assertRaises(SystemExit) as caught, self.assertLogs("jaxdist") as logs:
            self.fit(on_log=terminate, **options)
        self.assertEqual(caught.exception.code, 143)
        self.assertIn("SIGTERM at step 3", logs.output[0])
        self.assertEqual(self.checkpoints.steps(), [3])
        self.assert_trained(self.fit(**options), 9)

    @parameterized.parameters(4, 5, 7)
    def test_a_nan_is_named_and_never_saved(self, bad):
        checkpoints = jaxdist.Checkpoints(self.folder, keep=1)
        with self.assertRaisesRegex(FloatingPointError, f"The loss is nan at step {bad + 1}\\."):
            self.fit(poisoned_at(bad), steps=8, checkpoints=checkpoints, checkpoint_every=2)
        restored = checkpoints.restore(self.trainer.init(np.zeros(3, np.float32)))
        self.assert_trained(restored, bad // 2 * 2)

    def test_nan_weights_behind_a_finite_loss_are_not_saved(self):
        trainer = jaxdist.DataParallel(
            lambda m, x, key: jnp.sqrt(m["w"] * x) + jnp.exp(m["mask"]),
            optax.sgd(0.1),
            trainable=lambda name: name == "w",
        )
        state = trainer.init({"w": 1.0, "mask": -np.inf})
        with self.assertRaisesRegex(FloatingPointError, "'w' is not finite after step 2"):
            jaxdist.fit(
                trainer,
                state,
                [np.ones(8), np.zeros(8)],
                checkpoints=self.checkpoints,
                checkpoint_every=1,
                progress=False,
            )
        self.assertEqual(self.checkpoints.steps(), [1])

    def test_an_optimizer_may_skip_bad_steps(self):
        trainer = jaxdist.DataParallel(loss_fn, optax.apply_if_finite(optax.sgd(RATE), 3))
        state = self.fit(poisoned_at(3), trainer, steps=4, check_finite=False, logdir=self.folder)
        np.testing.assert_allclose(trainer.model(state), descend(3)[0], atol=1e-5)
        self.assertIsNone(self.records()[0]["loss"])

    def test_bad_arguments(self):
        for options, error, message in [
            ({}, ValueError, "never ends.*steps="),
            ({"steps": -1}, ValueError, "steps is -1"),
            ({"steps": 1, "log_every": 0}, ValueError, "log_every is 0"),
            ({"batches": batch_at(0)}, TypeError, "batches is one batch"),
            ({"steps": 1, "eval_batches": iter([])}, TypeError, "only the first evaluation"),
        ]:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                self.fit(**options)
