"""A resumed run gets the batches that an unbroken one would, without reading the earlier ones."""

import contextlib
import io
import itertools
import pathlib
import shutil

import grain
import jax
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import jaxdist
from tests.loop import runs
from tests.loop.runs import RATE, batch_at, descend

STORED = pathlib.Path(__file__).parent / "data"


class Crash(Exception):
    pass


def crash_at(step):
    def on_log(record):
        if record["step"] == step:
            raise Crash

    return {"on_log": on_log, "log_every": 1}


class Indexed:
    def __init__(self, numbers, reads):
        self.numbers, self.reads = list(numbers), reads

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        self.reads.append(self.numbers[index])
        return batch_at(self.numbers[index])


class StatefulLoader:
    """Behaves as torchdata's: a loaded state applies to the next iterator, and only to that."""

    def __init__(self, numbers, reads):
        self.source, self.index, self.loaded = Indexed(numbers, reads), 0, 0

    def __iter__(self):
        self.index, self.loaded = self.loaded, 0
        while self.index < len(self.source):
            self.index += 1
            yield self.source[self.index - 1]

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.loaded = state["index"]


def grain_pipeline(numbers, reads):
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.source(Indexed(numbers, reads)).to_iter_dataset(options)


def generator(numbers, reads):
    yield from Indexed(numbers, reads)


SOURCES = {f.__name__: f for f in (Indexed, StatefulLoader, grain_pipeline, generator)}


class ResumingTest(runs.TestCase):
    def crash(self, batches, step, **options):
        with self.assertRaises(Crash) as caught:
            self.fit(batches, checkpoints=self.checkpoints, **crash_at(step), **options)
        return caught.exception.state

    def resumed(self):
        return self.checkpoints.resume(self.trainer.init(np.zeros(3, np.float32)))

    def go_on(self, state, batches, **options):
        options = {"checkpoints": self.checkpoints, "progress": False, **options}
        return jaxdist.fit(self.trainer, state, batches, **options)

    @parameterized.product(source=tuple(SOURCES), local=(False, True), stop=(4, 6))
    def test_inside_an_epoch_and_at_its_end(self, source, local, stop):
        reads = []

        def batches(epoch):
            own = SOURCES[source](range(4 * epoch, 4 * epoch + 4), reads)
            return self.trainer.local_batches(own) if local else own

        self.crash(batches, stop, epochs=3)
        reads.clear()
        for _ in range(2):  # The second finds nothing left to do.
            self.assert_trained(self.fit(batches, epochs=3, checkpoints=self.checkpoints), 12)
        self.assertEqual(reads, list(range(4 if source == "generator" else stop, 12)))

    @parameterized.parameters("Indexed", "StatefulLoader", "grain_pipeline")
    def test_one_loader_for_all_epochs(self, source):
        self.crash(SOURCES[source](range(3), []), 4, epochs=3)
        state = self.fit(SOURCES[source](range(3), []), epochs=3, checkpoints=self.checkpoints)
        self.assert_trained(state, [0, 1, 2] * 3)

    @parameterized.product(source=(*SOURCES, "function"), saved_by_fit=(True, False))
    def test_without_epochs_the_logs_have_each_step_once(self, source, saved_by_fit):
        def batches():
            return batch_at if source == "function" else SOURCES[source](range(12), [])

        options = {"steps": 10, "logdir": self.folder}
        state = self.crash(batches(), 4, **options)
        if not saved_by_fit:  # So it has no position, like one of format 1.
            self.checkpoints.save(state)
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 5, "loss": 0}\n{"step": 6, "lo')
        options.update(checkpoints=self.checkpoints.directory, checkpoint_every=4, log_every=1)
        for step in (4, 10):
            with contextlib.redirect_stderr(io.StringIO()) as stream:
                self.assert_trained(self.fit(batches(), **options), 10)
            self.assertStartsWith(stream.getvalue(), f"Resuming from step {step} in ")
        np.testing.assert_allclose([r["loss"] for r in self.records()], descend(10)[1], rtol=1e-4)
        self.assertEqual(self.checkpoints.steps(), [4, 8, 10])

    @parameterized.product(source=tuple(SOURCES), sliced=(False, True))
    def test_a_run_in_stages(self, source, sliced):
        def script(**options):
            state = self.resumed()
            for end in (4, 8, 12):
                if state.step < end:
                    numbers = range(state.step if sliced else end - 4, end)
                    state = self.go_on(state, SOURCES[source](numbers, []), steps=end, **options)
            return state

        with self.assertRaises(Crash):
            script(**crash_at(6))
        with self.assertRaisesRegex(
            ValueError, r"step 6, which is beyond steps=4.*state.step < steps"
        ):
            self.fit(steps=4, checkpoints=self.checkpoints)
        self.assert_trained(script(), 12)

    def test_a_second_call_passes_over_the_same_batches_again(self):
        epoch, options = [batch_at(0), batch_at(1)], {"checkpoint_every": 2}
        state = self.go_on(self.go_on(self.resumed(), epoch, **options), epoch, **options)
        self.assert_trained(self.go_on(state, epoch, epochs=1), [0, 1] * 3)
        self.assertCountEqual([p.name for p in self.checkpoints.directory.iterdir()], "246")

    @parameterized.parameters("returned", "restored", "new")
    def test_with_checkpoints_epochs_is_the_total_of_the_run(self, source):
        def pick(state):
            new = self.trainer.init(np.zeros(3, np.float32))
            return {"returned": state, "restored": self.resumed(), "new": new}[source]

        epoch = [batch_at(0), batch_at(1)]
        state = self.go_on(self.resumed(), epoch, epochs=2)
        self.assert_trained(state := self.go_on(pick(state), epoch, epochs=5), [0, 1] * 5)
        if source != "new":
            with self.assertRaisesRegex(ValueError, "all of epochs=1: .* pass epochs=6") as caught:
                self.go_on(pick(state), epoch, epochs=1)
            state = caught.exception.state
        state = self.go_on(pick(state), [batch_at(7)], epochs=6)  # A stage with other data.
        self.assert_trained(state, [0, 1] * 5 + [7])
        self.assertEqual(self.go_on(state, epoch, epochs=1, checkpoints=None).step, 13)

    def test_going_back_needs_a_rollback(self):
        self.fit(steps=6, checkpoints=self.checkpoints, checkpoint_every=2)
        state = jaxdist.Checkpoints(self.checkpoints.directory).restore(self.resumed(), 2)
        with self.assertRaisesRegex(ValueError, r"restored from step 2.*rollback\(2\)"):
            self.go_on(state, batch_at, steps=9)
        self.checkpoints.rollback(2)
        state = self.go_on(state, lambda step: batch_at(10 + step), steps=4)
        self.assert_trained(state, [0, 1, 12, 13])

    def test_a_damaged_later_checkpoint_is_no_reason_to_refuse(self):
        self.fit(steps=6, checkpoints=self.checkpoints, checkpoint_every=3)
        (self.checkpoints.directory / "6" / "step" / "0").write_bytes(b"1234")
        with self.assertLogs("jaxdist"):
            self.assert_trained(self.go_on(self.resumed(), batch_at, steps=5), 5)

    @parameterized.product(kind=(list, iter), restored=(False, True))
    def test_one_generator_that_shuffles_all_epochs(self, kind, restored):
        def shuffled():
            random = np.random.default_rng(0)
            return lambda epoch: kind([batch_at(i) for i in random.permutation(5)])

        self.crash(shuffled(), 12, epochs=4)
        state = self.resumed() if restored else self.trainer.init(np.zeros(3, np.float32))
        random = np.random.default_rng(0)
        expected = np.concatenate([random.permutation(5) for _ in range(4)])
        self.assert_trained(self.go_on(state, shuffled(), epochs=4), expected)

    def test_epochs_in_an_unseeded_order_are_not_begun_again(self):
        self.crash([batch_at(0), batch_at(1)], 3, epochs=3)
        with self.assertLogs("jaxdist"):
            state = self.go_on(self.resumed(), [batch_at(1), batch_at(0)], epochs=3)
        self.assert_trained(state, [0, 1, 0, 0, 1, 0])

    def test_the_given_state_makes_room_for_the_checkpoint(self):
        self.fit(steps=2, checkpoints=self.checkpoints)
        given = self.trainer.init(np.zeros(3, np.float32))
        with self.assertRaisesRegex(ValueError, "beyond steps") as caught:
            self.go_on(given, batch_at, steps=1)
        self.assert_trained(caught.exception.state, 0)
        self.assert_trained(self.go_on(given, batch_at, steps=3), 3)
        self.assertIn("donated", repr(given))

    def test_another_order_is_reported(self):
        self.crash(map(batch_at, itertools.count()), 2)
        with self.assertLogs("jaxdist") as logs:
            self.fit(map(batch_at, itertools.count(1)), steps=3, checkpoints=self.checkpoints)
        self.assertIn("do not begin as they did", logs.output[0])

    @parameterized.parameters(list, iter)
    def test_batches_that_end_before_the_checkpoint(self, kind):
        self.fit(kind([batch_at(i) for i in range(6)]), checkpoints=self.checkpoints)
        with self.assertRaisesRegex(ValueError, "step 6, but the batches end at step 2"):
            self.fit(kind([batch_at(0), batch_at(1)]), checkpoints=self.checkpoints)

    @parameterized.parameters("none", "unsplit")
    def test_batches_without_rows_resume_by_step(self, kind):
        trainer = jaxdist.DataParallel(
            lambda w, batch, key, *, step: -w * (step if batch is None else batch.sum()),
            optax.sgd(1.0),
        )
        listed = [jaxdist.unsplit(np.full(1 + i % 2, i / (1 + i % 2))) for i in range(8)]
        for steps in (5, 8):
            batches = (lambda step: None) if kind == "none" else iter(listed)
            options = {"steps": steps, "checkpoints": self.checkpoints, "progress": False}
            state = jaxdist.fit(trainer, trainer.init(0.0), batches, **options)
        self.assertEqual(trainer.model(state), sum(range(8)))

    @parameterized.product(local=(False, True), is_version_1=(False, True))
    @pytest.mark.slow
    def test_resuming_on_a_short_batch_pads_it_as_before(self, local, is_version_1):
        def loss(w, x, key):  # The draws show how the rows were padded and dealt.
            return (w.sum() - x * jax.random.uniform(key, x.shape)) ** 2

        def run(**options):
            trainer = jaxdist.DataParallel(loss, optax.sgd(RATE), replicas=2)
            batches = [np.arange(1.0, 1 + rows) for rows in (4, 8, 5)]
            batches = trainer.local_batches(batches) if local else batches
            return trainer.model(self.fit(batches, trainer, **options))

        if is_version_1:  # It kept the sizes in its position.
            shutil.copytree(
                STORED / f"padded_{'local' if local else 'global'}", self.folder / "checkpoints"
            )
        else:
            run(steps=2, checkpoints=self.checkpoints)
        np.testing.assert_allclose(run(checkpoints=self.checkpoints), run(), 1e-6 * is_version_1)
