"""TPU pods, through mocks: detection, swapped ranks, and a pod that has not joined."""

import os
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist._compat import cluster as compat
from jaxdist.cli import main
from jaxdist.cluster.host import network
from tests.cluster import jobs

SHORT_DEADLINE = "--xla_cpu_collective_timeout_seconds=1"  # Stands for XLA's own 30 minutes.


@pytest.mark.slow
class TwoHostsTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.flags = f"{os.environ.get('XLA_FLAGS', '')} {SHORT_DEADLINE}"
        args = network.free_port(), cls.enterClassContext(tempfile.TemporaryDirectory())
        script, env = [sys.executable, jobs.SCRIPTS / "pod.py"], {"XLA_FLAGS": cls.flags}
        with jobs.Job([*script, 0, *args], env) as a, jobs.Job([*script, 1, *args], env) as b:
            cls.workers = [job.finish().succeeded().reports() for job in (a, b)]

    def each(self, key):
        return [worker[key] for worker in self.workers]

    def test_gather_is_in_the_order_of_jax(self):
        self.assertEqual(self.each("index"), [1, 0])
        self.assertEqual(self.each("gathered"), [[0, 1], [0, 1]])

    def test_fleet_numbers_workers_as_jax_does(self):
        self.assertEqual(self.each("worker_index"), [1, 0])

    def test_a_jaxpr_keeps_the_lines_of_the_script(self):
        for files in self.each("files"):
            self.assertIn(str(jobs.SCRIPTS / "pod.py"), files)

    def test_uneven_local_batches_and_checkpoints(self):
        self.assertEqual(self.each("mean"), [np.mean([1, 2, 9, 0])] * 2)
        self.assertEqual(self.each("restored"), self.each("mean"))

    def test_trainer_of_a_pod_without_a_coordinator_raises(self):
        for error in self.each("unjoined"):
            self.assertRegex(error, "2 processes.*auto_detect=True")

    def test_busy_outlasts_the_deadline_of_xla(self):
        np.testing.assert_allclose(self.each("loss_after_wait"), [np.var([1, 2, 9, 0])] * 2)
        self.assertEqual(self.each("flags"), [self.flags] * 2)

    def test_detected_coordinator_listens_on_its_address_alone(self):
        self.assertEqual(self.each("listening"), [["127.0.0.1"]] * 2)


class DetectionTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_runs_only_on_request(self, auto_detect):
        self.enter_context(mock.patch.dict(os.environ, {"KUBERNETES_SERVICE_HOST": "none"}))
        self.enter_context(mock.patch.object(compat, "backend_started", return_value=False))
        fake = self.enter_context(mock.patch.object(jax.distributed, "initialize", autospec=True))
        jaxdist.initialize(auto_detect=auto_detect, tune=False)
        self.assertEqual(fake.call_count, int(auto_detect))
        for call in fake.call_args_list:
            self.assertNoCommonElements(call.kwargs, ["coordinator_address", "process_id"])

    def test_a_coordinator_that_jax_made_in_another_way_is_refused(self):
        self.enter_context(mock.patch.object(compat._state(), "service", object()))
        with self.assertRaisesRegex(RuntimeError, "choose the coordinator's"), compat.roll_call(1):
            pass

    @parameterized.parameters(([], False), (["--auto_detect"], True))
    def test_train_command_can_ask(self, flags, expected):
        with mock.patch.object(jaxdist, "initialize", side_effect=ValueError("Enough.")) as fake:
            main.run(["train", f"--workdir={self.create_tempdir().full_path}", *flags])
        self.assertIs(fake.call_args.kwargs["auto_detect"], expected)

    def test_pod_that_has_not_joined_is_told_how_to(self):
        jax.devices()
        self.enter_context(mock.patch.object(jax, "process_count", return_value=2))
        for call in (
            lambda: jaxdist.initialize(tune=False),
            lambda: jaxdist.barrier("start"),
            lambda: jaxdist.cluster.gather("rows", 1),
        ):
            with self.assertRaisesRegex(RuntimeError, "2 processes.*auto_detect=True"):
                call()


if __name__ == "__main__":
    absltest.main()
