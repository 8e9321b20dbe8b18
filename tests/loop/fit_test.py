"""The periods, records and hooks of `fit`."""

import contextlib
import datetime
import gzip
import io
import itertools
import json
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist
from jaxdist.data import _feed
from jaxdist.loop import _meter
from tests.loop import runs
from tests.loop.runs import RATE, batch_at, descend, loss_fn


class FitTest(runs.TestCase):
    def test_stops_at_steps_or_at_the_end_of_the_batches(self):
        self.assert_trained(self.fit(steps=7), 7)
        self.assert_trained(self.fit(steps=0), 0)
        self.assert_trained(self.fit([batch_at(i) for i in range(5)]), 5)
        with self.assertLogs("jaxdist") as logs:
            self.assert_trained(self.fit([batch_at(i) for i in range(5)], steps=9), 5)
        self.assertIn("The batches ended at step 5, before steps=9", logs.output[0])

    def test_reads_no_batch_beyond_steps(self):
        stream = map(batch_at, itertools.count())
        state = jaxdist.fit(
            self.trainer, self.fit(stream, steps=3), stream, steps=8, progress=False
        )
        self.assert_trained(state, 8)

    def test_epochs(self):
        seen = []
        state = self.fit([batch_at(0), batch_at(1)], epochs=3, log_every=1, on_log=seen.append)
        self.assert_trained(state, [0, 1] * 3)
        self.assertEqual([record["epoch"] for record in seen], [0, 0, 1, 1, 2, 2])
        self.assert_trained(
            self.fit(lambda e: map(batch_at, range(e)), epochs=4), [0, 0, 1, 0, 1, 2]
        )
        self.assert_trained(self.fit([batch_at(0)], epochs=9, steps=2), [0, 0])
        self.assert_trained(self.fit([batch_at(0)], epochs=0), 0)

    def test_an_empty_local_batch_is_skipped_and_none_ends(self):
        empty = {name: rows[:0] for name, rows in batch_at(0).items()}
        own = [batch_at(0), empty, batch_at(1)]
        stream = map(self.trainer.local_batch, itertools.chain(own, itertools.repeat(None)))
        self.assert_trained(self.fit(stream), 2)
        self.assert_trained(self.fit(self.trainer.local_batches(own), epochs=2), [0, 1, 0, 1])
        self.assertLen(list(self.trainer.local_batches(own)), 2)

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
        scalars = [(e.step, v) for e in runs.read_events(path) for v in e.summary.value]
        shown = [(step, v.simple_value) for step, v in scalars if v.tag == "loss"]
        np.testing.assert_allclose(shown, np.transpose([[4, 6, 8, 10], expected]), rtol=1e-4)

    def test_progress_into_a_pipe_is_whole_lines(self):
        with contextlib.redirect_stderr(io.StringIO()) as stream:
            self.fit(steps=5, progress=True)
        self.assertNotIn("\r", stream.getvalue())
        last = stream.getvalue().splitlines()[-1]
        self.assertRegex(last, rf"100%.* step 5/5 .*loss {descend(5)[1][-1]:.4g}, [\d,]+ rows/s")

    def test_records_leave_out_weightless_steps_and_keep_their_own_step(self):
        def loss(w, batch, key):
            x, known = batch
            return jaxdist.Loss((w - x) ** 2, known, {"step": x, "never": (x, 0 * known)})

        optimizer = optax.inject_hyperparams(optax.sgd)(lambda step: 0.0 * step)
        trainer, seen = jaxdist.DataParallel(loss, optimizer, replicas=2), []
        batches = [(np.full(2, 3.0), np.full(2, float(i % 4 == 0))) for i in range(8)]
        jaxdist.fit(trainer, trainer.init(0.0), batches, on_log=seen.append, progress=False)
        expected = {"step": 8, "loss": 9, "train/step": 3, "gradient_norm": 6, "learning_rate": 0}
        self.assertDictContainsSubset(expected, seen[0])
        self.assertTrue(np.isnan(seen[0]["never"]))

    def test_the_loader_runs_and_metrics_are_read_while_later_steps_are_queued(self):
        events, step = [], self.trainer._step

        def spied(*args):
            state, metrics, *rest = step(*args)
            events.append(("step", state.step))

            def read(self, dtype=None, copy=None):
                events.append(("read", state.step))
                return np.zeros(())

            return state, {**metrics, "error": type("Spy", (), {"__array__": read})()}, *rest

        def batches(number):
            events.append(("load", number + 1))
            return batch_at(number)

        with mock.patch.object(self.trainer, "_step", spied):
            self.fit(batches, steps=12, log_every=10)
        at = events.index
        for number in range(1, 8):
            self.assertLess(at(("step", number + 2)), at(("read", number)))
        self.assertTrue(at(("step", 10)) < at(("load", 11)) < at(("read", 10)))

    def test_data_wait_is_the_share_of_time_in_which_the_devices_had_no_batch(self):
        clock, seen = [0.0], []
        self.enter_context(
            mock.patch.object(_meter, "time", mock.Mock(perf_counter=lambda: clock[0]))
        )
        step = self.trainer._step

        def slow_step(*args):
            clock[0] += 1
            result = step(*args)
            result[1]["loss"].block_until_ready()
            return result

        def slow_batch(number):
            clock[0] += 3
            return batch_at(number)

        with mock.patch.object(self.trainer, "_step", slow_step):
            self.fit(slow_batch, steps=5, on_log=seen.append)
        self.assertEqual((seen[0]["data_wait"], seen[0]["rows_per_second"]), (0.75, 1.5))

    def test_on_eval_adds_to_the_record_and_stops_and_the_best_is_kept(self):
        marks = {2: 5.0, 4: 1.0, 6: 3.0, 8: 2.0, 10: 0.5}

        def on_eval(state, record):
            record["mark"] = jnp.float32(marks[state.step])
            return state.step == last

        options = {"eval_batches": [batch_at(99)], "eval_every": 2, "on_eval": on_eval, "steps": 99}
        for last, kept in [(6, [4, 6]), (8, [4, 8]), (10, [10])]:
            checkpoints = jaxdist.Checkpoints(self.checkpoints.directory, keep=1, best="mark")
            self.assert_trained(
                self.fit(checkpoints=checkpoints, logdir=self.folder, **options), last
            )
            self.assertEqual(checkpoints.steps(), kept)
            np.testing.assert_allclose(
                checkpoints.model(np.zeros(3), "best"), descend(kept[0])[0], atol=1e-5
            )
        self.assertEqual({r["step"]: r["mark"] for r in self.records()}, marks)

    def test_checkpoints_by_time(self):
        clock = mock.Mock(monotonic=lambda: now)
        self.enter_context(mock.patch.object(_feed, "time", clock))
        now, checkpoints = 0.0, jaxdist.Checkpoints(self.folder, keep=None)

        def batches(step):
            nonlocal now
            now = 25.0 * step
            return batch_at(step)

        every = datetime.timedelta(minutes=1)
        self.fit(batches, steps=8, checkpoints=checkpoints, checkpoint_every=every)
        self.assertEqual(checkpoints.steps(), [3, 6, 8])

    @pytest.mark.slow
    def test_a_profile_marks_its_steps(self):
        self.fit(steps=6, logdir=self.folder, profile=range(2, 4))
        (path,) = self.folder.glob("plugins/profile/*/*.trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        marked = [e["args"]["step_num"] for e in events if "step_num" in e.get("args", ())]
        self.assertCountEqual(marked, ["2", "3"])

    def test_a_second_run_erases_no_record(self):
        self.fit(steps=3, logdir=self.folder, log_every=1)
        first = self.records()
        self.fit([], logdir=self.folder)
        self.assertEqual(self.records(), first)
        self.fit(steps=1, logdir=self.folder)
        self.assertLen(self.records(), 1)
        self.assertEqual(self.records("metrics.superseded.jsonl"), first)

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

    def test_bad_arguments(self):
        for options, error, message in [
            ({}, ValueError, "never ends.*steps="),
            ({"steps": -1}, ValueError, "steps is -1"),
            ({"steps": 1, "log_every": 0}, ValueError, "log_every is 0"),
            ({"batches": batch_at(0)}, TypeError, "batches is one batch"),
            ({"steps": 1, "eval_batches": iter([])}, TypeError, "only the first evaluation"),
            ({"batches": iter([]), "epochs": 2}, TypeError, "only the first epoch"),
            ({"epochs": 1.5}, ValueError, "epochs is 1.5"),
            ({"epochs": 1}, TypeError, r"With epochs=, batches\(0\) is one batch"),
            ({"steps": 1, "on_eval": print}, ValueError, "Pass eval_batches"),
            ({"steps": 1, "profile": range(1)}, ValueError, "Pass logdir"),
            ({"steps": 1, "logdir": "memory://bucket"}, ValueError, "need a local folder"),
            ({"steps": 1, "log_every": datetime.timedelta(1)}, TypeError, "log_every is a time"),
            (
                {"steps": 1, "checkpoints": jaxdist.Checkpoints(self.folder, best="lost")},
                ValueError,
                "best 'lost', but the record has only .*'loss'",
            ),
        ]:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                self.fit(**options)
