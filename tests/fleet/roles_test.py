"""Role makers, `init`, and the barrier through marker files."""

import concurrent.futures
import os
import pathlib
import subprocess
import sys
import threading
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import fleet
from jaxdist.fleet import PaddleCloudRoleMaker, Role, UserDefinedRoleMaker
from tests.fleet import workers


def place(role=fleet):
    return role.worker_index(), role.worker_num()


class RolesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        workers.isolate(self)

    def test_without_a_launcher_there_is_one_worker(self):
        self.assertEqual(place(), (0, 1))
        fleet.init(is_collective=True)
        fleet.init(PaddleCloudRoleMaker(is_collective=True))
        self.assertEqual(place(), (0, 1))
        self.assertTrue(PaddleCloudRoleMaker().is_first_worker())

    @parameterized.parameters(
        (workers.paddle_worker(2, 3),),
        ({"PADDLE_TRAINER_ID": "2", "PADDLE_TRAINER_ENDPOINTS": "a:1,b:1,c:1"},),
        ({"JAXDIST_RANK": "2", "JAXDIST_SIZE": "3"},),
        ({"RANK": "2", "WORLD_SIZE": "3"},),
    )
    def test_the_launcher_gives_the_place_until_init_is_given_another(self, environment):
        os.environ.update(environment)
        self.assertEqual((place(), place(PaddleCloudRoleMaker())), ((2, 3), (2, 3)))
        self.assertFalse(PaddleCloudRoleMaker().is_first_worker())
        fleet.init(UserDefinedRoleMaker())
        self.assertEqual(place(), (0, 1))

    @parameterized.parameters(
        ({"worker_num": 2, "server_endpoints": ["s:1", "t:2"]}, "s:1"),
        ({"worker_endpoints": "a:3, b:4"}, "a:3"),
        ({"worker_endpoints": ["a:3", "b:4"], "server_endpoints": "s:1"}, "s:1"),
        ({"worker_endpoints": "a:3,a:4"}, "127.0.0.1:3"),
    )
    def test_coordinator(self, settings, coordinator):
        with mock.patch("jaxdist.cluster.initialize") as initialize:
            fleet.init(UserDefinedRoleMaker(current_id=1, **settings), timeout=5)
        initialize.assert_called_once_with(
            jaxdist.ClusterSpec(1, 2, coordinator), timeout=5, auto_detect=False
        )

    def test_several_workers_never_go_on_alone(self):
        with self.assertRaisesRegex(ValueError, "2 workers need a coordinator.*server_endpoints"):
            fleet.init(UserDefinedRoleMaker(0, Role.WORKER, 2))
        os.environ.update(workers.paddle_worker(0, 2))
        with self.assertRaisesRegex(ValueError, "PADDLE_TRAINER_ENDPOINTS is not set"):
            fleet.init()

    def test_a_server_is_told_what_to_use(self):
        with self.assertRaisesRegex(ValueError, "no parameter servers.*shard_optimizer=True"):
            UserDefinedRoleMaker(current_id=0, role=Role.SERVER, worker_num=1)
        os.environ["TRAINING_ROLE"] = "PSERVER"
        with self.assertRaisesRegex(ValueError, "'PSERVER'.*shard_optimizer=True"):
            fleet.init()

    @parameterized.parameters(
        ({"current_id": 2, "worker_num": 2}, ValueError, "current_id=2.*from 0 to 1"),
        ({"worker_num": 0}, ValueError, "worker_num=0.*at least 1"),
        ({"current_id": "0"}, TypeError, "current_id='0'.*must be an int"),
        ({"worker_num": 3, "worker_endpoints": "a:1,b:1"}, ValueError, "lists 2"),
        ({"server_endpoints": [6174]}, ValueError, "server_endpoints must be a list of HOST:PORT"),
    )
    def test_bad_role(self, settings, error, message):
        with self.assertRaisesRegex(error, message):
            UserDefinedRoleMaker(**settings)

    def test_init_wants_a_role_maker(self):
        with self.assertRaisesRegex(TypeError, "Pass a UserDefinedRoleMaker"):
            fleet.init(Role.WORKER)


@pytest.mark.slow
class ImportTest(absltest.TestCase):
    def test_import_starts_no_backend_and_loads_no_training_library(self):
        code = """
import sys, jaxdist.fleet.collective
from jaxdist._compat.cluster import backend_started
print(backend_started(), [name for name in ("flax", "optax", "orbax") if name in sys.modules])
"""
        self.assertEqual(subprocess.check_output([sys.executable, "-c", code]), b"False []\n")


class MarkersTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        workers.isolate(self)
        self.folder = pathlib.Path(self.create_tempdir(), "ready [1]", "*")

    def ready(self, rank, size, epoch=1, timeout=60):
        role = UserDefinedRoleMaker(rank, worker_num=size)
        fleet.check_all_trainers_ready(self.folder, epoch, timeout=timeout, role_maker=role)

    def test_nobody_passes_before_the_last_has_come(self):
        last_came = threading.Event()

        def early(rank):
            self.ready(rank, 3)
            return last_came.is_set()

        with concurrent.futures.ThreadPoolExecutor() as pool:
            waiting = [pool.submit(early, rank) for rank in (0, 2)]
            self.assertEmpty(concurrent.futures.wait(waiting, 0.2).done)
            last_came.set()
            self.ready(1, 3)
            self.assertEqual([future.result() for future in waiting], [True, True])
        self.assertCountEqual(os.listdir(self.folder), [f"ready.1.{r}.done" for r in range(3)])

    def together(self, ranks, call):
        with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
            return [future.exception() for future in [pool.submit(call, rank) for rank in ranks]]

    @parameterized.parameters((0, "rank 1"), (1, "rank 0"))
    def test_markers_of_an_earlier_run_release_nobody(self, rank, missing):
        def run(rank):
            for _ in range(3):  # One name serves again and again.
                self.ready(rank, 2)

        self.assertEqual(self.together([0, 1], run), [None, None])
        with self.assertRaisesRegex(TimeoutError, f"^{missing} did not get ready"):
            self.ready(rank, 2, timeout=0.1)
        self.assertEqual(self.together([0, 1], run), [None, None])

    def test_timeout_names_the_missing_ranks_whatever_else_lies_there(self):
        self.folder.mkdir(parents=True)
        for name in ("1.0", "1.1", "0.1", "11.1", "1.11", "2.3", "1.4"):
            (self.folder / f"ready.{name}.done").touch()
        for error in self.together([0, 2], lambda rank: self.ready(rank, 4, timeout=1)):
            self.assertRegex(repr(error), "^TimeoutError..rank 1 and rank 3 did not .* within 1 s")

    def test_the_launcher_gives_the_place_and_the_timeout(self):
        os.environ.update(workers.paddle_worker(1, 2), JAXDIST_TIMEOUT="0.05")
        with self.assertRaisesRegex(TimeoutError, "^rank 0 did not"):
            fleet.FleetUtil().check_all_trainers_ready(self.folder, "2024/01")
        self.assertEqual(os.listdir(self.folder), ["ready.2024%2F01.1.done"])

    def test_a_url_does_not_become_a_local_folder(self):
        self.folder = "hdfs://cluster/ready"
        with self.assertRaisesRegex(ValueError, "is a URL"):
            self.ready(0, 2)


if __name__ == "__main__":
    absltest.main()
