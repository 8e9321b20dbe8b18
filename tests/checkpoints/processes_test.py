"""Checkpoints of one process go on in two, with and without a shared disk, and come back."""

import pathlib
import tempfile

import numpy as np
import pytest
from absl.testing import parameterized

import jaxdist
from jaxdist import states
from tests.checkpoints import runs, worker
from tests.checkpoints.runs import new_model, new_trainer, train
from tests.cluster import jobs


@pytest.mark.slow
class TwoProcessesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.root = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.trainers = {n: new_trainer(replicas=4, **o) for n, o in worker.OPTIONS.items()}
        cls.unbroken = {}
        for name, trainer in cls.trainers.items():
            state = train(trainer, trainer.init(new_model()), 3)
            for disk in ("shared", "own0"):
                jaxdist.Checkpoints(cls.root / disk / name).save(state)
            cls.unbroken[name] = train(trainer, state, 6)
        cls.whole = runs.large_trainer(1)
        state = jaxdist.fit(
            cls.whole, cls.whole.init(runs.large_model()), [np.ones(4)] * 2, progress=False
        )
        for disk in ("shared", "own0"):
            jaxdist.Checkpoints(cls.root / disk / "large").save(state)
        ending = jobs.launch(worker.__file__, cls.root).succeeded()
        cls.ranks = [ending.reports(rank) for rank in (0, 1)]

    @parameterized.product(name=tuple(worker.OPTIONS), disk=("shared", "own0"))
    def test_the_run_equals_one_in_a_single_process(self, name, disk):
        restored = jaxdist.Checkpoints(self.root / disk / name).restore(self.unbroken[name])
        expected = states.to_named(self.unbroken[name])
        for key, array in states.to_named(restored).items():
            np.testing.assert_allclose(array, expected[key], atol=1e-5, err_msg=key)

    @parameterized.product(name=tuple(worker.OPTIONS), action=("read", "written"))
    def test_on_a_shared_disk_each_handles_its_own_shards(self, name, action):
        for rank, own in enumerate(["01", "23"]):
            files = self.ranks[rank][f"{name} shared"][action]
            moments = [file.split("/")[1][0] for file in files if file.startswith("0.mu.w/")]
            self.assertEqual("".join(moments), own)
        self.assertNoCommonElements(*(rank[f"{name} shared"]["written"] for rank in self.ranks))

    @parameterized.parameters("shared", "own0")
    def test_no_process_holds_all_of_the_sharded_weights(self, disk):
        first = runs.large_model()
        size = sum(weight.nbytes for weight in first.values())
        for rank in self.ranks:
            on_host, on_devices = rank[f"large {disk.rstrip('0')}"]
            self.assertBetween(on_host / size, 0.5, 0.95)
            self.assertBetween(on_devices / size, 0.5, 0.6)
        state = jaxdist.Checkpoints(self.root / disk / "large").restore(self.whole.init(first))
        for name, weight in self.whole.model(state).items():
            np.testing.assert_array_equal(weight, first[name] - 4)

    def test_without_one_rank_zero_does_all(self):
        self.assertFalse((self.root / "own1").exists())
        self.assertEqual(self.ranks[1]["sharded own"], {"read": [], "written": []})
        expected = self.trainers["sharded"].model(self.unbroken["sharded"])["w"][0, 0]
        np.testing.assert_allclose([rank["weight"] for rank in self.ranks], expected, atol=1e-5)

    def test_an_accident_on_one_rank_is_one_on_all(self):
        for rank in self.ranks:
            self.assertRegex(rank["none"], "FileNotFoundError.*has no checkpoint")
            self.assertRegex(rank["full"], "OSError: Could not save step 7.*No space left")
            self.assertEqual((rank["after_full"], rank["after_damage"]), ([6], 6))
            self.assertRegex(rank["own_full"], "OSError: Could not save step 7.*No space left")
            self.assertEqual(rank["own_after_damage"], 6)
            self.assertRegex(rank["nan"], "FloatingPointError: The weight 'w'")
