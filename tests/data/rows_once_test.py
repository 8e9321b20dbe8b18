"""However a run is stopped and resumed, it has each row and each evaluation once.

`RESUME_SEEDS=20 pytest tests/data` tries more runs for each kind of loader.
"""

import json
import logging
import os
import pathlib
import random
import shutil
from unittest import mock

import numpy as np
import pytest
from absl.testing import parameterized

import jaxdist
from jaxdist.data import _encoding
from tests.data import loaders
from tests.data.loaders import KINDS, ROWS

SEEDS = int(os.environ.get("RESUME_SEEDS", "1"))
STORED = pathlib.Path(__file__).parent / "data"


class Crash(Exception):
    pass


def raising_at(step):
    def hook(state, _):
        if state.step == step:
            raise Crash

    return hook


def passes(batches, count):
    """Returns the rows in the order that a plain loop meets them."""
    rows = []
    for epoch in range(count):
        if callable(batches):
            loader = batches(epoch)
        else:
            sampler = getattr(getattr(loader := batches, "batch_sampler", None), "sampler", loader)
            getattr(sampler, "set_epoch", lambda _: None)(epoch)
        rows += [row for batch in loader for row in batch["id"].tolist()]
    return rows


class TestCase(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.trainer = loaders.counter()

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.trained, step = [], self.trainer._step

        def noting(state, batch, guard):
            self.trained += getattr(batch, "own", batch).batch["id"].tolist()
            return step(state, batch, guard)

        self.enter_context(mock.patch.object(self.trainer, "_step", noting))

    def fit(self, batches, restored=False, **options):
        state = self.trainer.init(loaders.no_visits())
        state = jaxdist.Checkpoints(self.folder).resume(state) if restored else state
        options |= {"checkpoints": self.folder, "progress": False}
        return jaxdist.fit(self.trainer, state, batches, **options)


class RandomStopsTest(TestCase):
    @parameterized.product(kind=tuple(KINDS), seed=tuple(range(SEEDS)))
    @pytest.mark.slow
    def test_each_row_and_each_evaluation_once(self, kind, seed):
        self.enter_context(mock.patch.object(logging.getLogger("jaxdist"), "disabled", True))
        rng = random.Random(f"{kind} {seed}")
        epochs, is_local = rng.choice([None, 2, 3]), rng.random() < 0.5
        sizes = rng.choice([[8], [5], [5, 8, 7]])

        def batches():
            made = KINDS[kind](rng.choice(sizes))
            wrap = self.trainer.local_batches if is_local else lambda own: own
            if not callable(made):
                return wrap(made)
            return (lambda epoch: wrap(made(epoch))) if epochs else wrap(made(0))

        evaluated, step, is_done = [], 0, False
        options = {
            "epochs": epochs,
            "eval_batches": loaders.batched(range(8), 8),
            "eval_every": 2,
            "on_log": lambda r: evaluated.append(r["step"]) if "eval/loss" in r else None,
            "logdir": self.folder / "logs",
        }
        due, restored = set(), False
        for _ in range(3):
            stop, how = step + rng.randint(1, 7), rng.choice(["steps", "on_step", "on_eval"])
            stop += stop % 2 if how == "on_eval" else 0
            ending = {how: stop if how == "steps" else raising_at(stop)}
            try:
                step = self.fit(batches(), restored, **options, **ending).step
                due.add(step)
                if is_done := len(self.trained) == ROWS * (epochs or 1):
                    break
            except Crash:
                step = stop
            # After its `steps`, a state that is passed in begins a new pass over an iterable.
            restored = rng.random() < 0.5 and bool(epochs or how != "steps")
        state = self.fit(batches(), restored and not is_done, **options)

        self.assertEqual(self.trained, passes(KINDS[kind](8), epochs or 1))
        np.testing.assert_allclose(self.trainer.model(state), epochs or 1, atol=1e-4)
        lines = (self.folder / "logs" / "metrics.jsonl").read_text().splitlines()
        expected = sorted({*range(2, state.step, 2), state.step, *due})
        self.assertEqual([json.loads(line)["step"] for line in lines], expected)
        self.assertEqual(evaluated, expected)


class LoadersTest(TestCase):
    @parameterized.product(
        kind=("grain_dataset", "grain_pipeline", "torchdata_loader"), stop=("steps", "on_step")
    )
    def test_a_sound_state_spares_reading_the_earlier_records(self, kind, stop):
        try:
            self.fit(KINDS[kind](8), epochs=2, **{stop: 9 if stop == "steps" else raising_at(9)})
        except Crash:
            self.assertEqual(stop, "on_step")
        with self.assertNoLogs("jaxdist"):
            self.fit(KINDS[kind](8, records := loaders.Records()), epochs=2)
        self.assertCountEqual(records.reads, self.trained[9 * 8 :])
        self.assertLen(self.trained, 2 * ROWS)

    @parameterized.parameters("pooled", "hugging_face_shuffled")
    def test_a_loader_that_has_been_used_before(self, kind):
        loader = KINDS[kind](8)
        self.fit(loader, steps=3)
        with self.assertLogs("jaxdist") as logs:
            self.fit(loader)
        self.assertIn("state does not lead to the batches that came next", logs.output[0])
        self.assertCountEqual(self.trained, range(ROWS))

    @parameterized.parameters("order", "buffer")
    def test_unseeded_noise_does_not_hide_whether_the_state_is_sound(self, flaw):
        class Noisy(loaders.Pooled):
            def __iter__(self):
                return ({**batch, "x": noise.random(8)} for batch in super().__iter__())

        class Unseeded(Noisy):
            """Reading it again gives another order, and its state is sound."""

            def state_dict(self):
                return {"read": self.read, "epoch": self.epoch}

            def load_state_dict(self, state):
                self.start, self.epoch = state["read"], state["epoch"]

            def rows(self):
                self.read, self.start = self.start, 0
                for row in loaders.order(self.epoch)[self.read :]:
                    self.read += 1
                    yield row

        noise = np.random.default_rng(0)
        first, second = ({"order": Unseeded, "buffer": Noisy}[flaw](8) for _ in range(2))
        second.epoch = int(flaw == "order")
        self.fit(first, steps=2)
        with self.assertLogs("jaxdist") as logs:
            self.fit(second)
        self.assertIn("Seed their order", logs.output[-1])
        self.assertCountEqual(self.trained, range(ROWS))

    def test_the_callers_iterator_is_not_read_beyond_steps(self):
        iterator = iter(loaders.grain_pipeline(8))
        self.fit(iterator, steps=4)
        self.fit(iter(loaders.grain_pipeline(8)))
        self.assertEqual(self.trained, passes(loaders.grain_pipeline(8), 1))
        self.assertEqual(passes(iterator, 1), self.trained[32:])

    def test_every_sampler_is_told_the_epoch_once(self):
        sampler = mock.Mock(spec=["set_epoch"])
        inner = type("Inner", (), {"sampler": sampler})()
        loader = type("Loader", (list,), {"batch_sampler": inner, "dataset": inner})
        self.fit(loader(loaders.a_list(24)), epochs=3)
        self.assertEqual(sampler.set_epoch.call_args_list, [mock.call(e) for e in range(3)])

    @parameterized.product(name=sorted(path.name for path in STORED.iterdir()), size=(8, 5))
    def test_a_stored_position_of_each_version(self, name, size):
        """Each is of step 8 of three epochs with batches of 8 rows."""
        _, _, kind = name.split("_", 2)
        self.enter_context(mock.patch.object(logging.getLogger("jaxdist"), "disabled", True))
        shutil.copytree(STORED / name, self.folder, dirs_exist_ok=True)
        state = self.fit(KINDS[kind](size), epochs=3)
        self.assertEqual(self.trained, passes(KINDS[kind](8), 3)[64:])
        np.testing.assert_allclose(self.trainer.model(state), 3, atol=1e-4)

    def test_a_loaders_state_survives_json(self):
        state = {1: (b"\xff", [None, 2**70]), "tuple": random.getstate(), "x": np.float32(0.1)}
        state["arrays"] = np.random.RandomState(0).get_state()
        decoded = _encoding.decode(json.loads(json.dumps(_encoding.encode(state))))
        self.assertEqual(repr(decoded), repr(state))
        with self.assertRaisesRegex(TypeError, "holds a Random"):
            _encoding.encode([random.Random()])
