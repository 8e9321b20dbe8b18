"""No accident deletes a good checkpoint, or has a bad one restored."""

import concurrent.futures
import errno
import logging
import os
import pathlib
import resource
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import parameterized
from etils import epath

import jaxdist
from jaxdist.checkpoints import _chunks, _writing
from tests.checkpoints import runs
from tests.checkpoints.runs import contents, flip_a_bit, train

FORMAT_1 = pathlib.Path(__file__).parent / "data" / "checkpoint_format_1"


class DamageTest(runs.TestCase):
    def test_no_damage_to_any_file_restores_wrong_values(self):
        saved = self.save(1, 2)
        random = np.random.default_rng(0)
        self.enter_context(mock.patch.object(logging.getLogger("jaxdist"), "disabled", True))
        for path in sorted(p for p in (self.folder / "2").rglob("*") if p.is_file()):
            whole = path.read_bytes()
            flipped = bytearray(whole)
            flipped[random.integers(len(whole))] ^= 1 << random.integers(8)
            for damaged in (flipped, whole[: len(whole) // 2], None):
                path.unlink() if damaged is None else path.write_bytes(damaged)
                state = jaxdist.Checkpoints(self.folder).resume(self.fresh)
                self.assertEqual(contents(state), saved[state.step], path)
                if path.name not in ("commit_success.txt", "_CHECKPOINT_METADATA"):
                    self.assertEqual(state.step, 1, path)
            path.write_bytes(whole)

    @parameterized.parameters((2, "2"), (3, "3"))
    def test_a_damaged_checkpoint_is_skipped_and_set_aside(self, step, name):
        self.save(1, 2)
        flip_a_bit(self.folder / "2" / "model" / "w" / "0.0")
        checkpoints = jaxdist.Checkpoints(self.folder, keep=2)
        with self.assertRaisesRegex(FileNotFoundError, "does not match its checksum"):
            checkpoints.restore(self.fresh, step=2)
        with self.assertLogs("jaxdist", "WARNING") as logs:
            checkpoints.save(train(self.trainer, checkpoints.resume(self.fresh), step))
        self.assertRegex(logs.output[0], "2 is damaged: the array '.*w'.* Restoring step 1 instead")
        self.assertCountEqual(self.listing(), ["1", "2.damaged", name])

    def test_a_truncated_checkpoint_does_not_count_as_kept(self):
        self.save(1, 2)
        (self.folder / "2" / "model" / "w" / "0.0").write_bytes(b"")
        with self.assertLogs("jaxdist"):
            self.save(3, keep=2)
        self.assertEqual(self.listing(), ["1", "2.damaged", "3"])

    def test_resume_never_starts_afresh_if_none_is_intact(self):
        self.save(1, 2)
        shutil.copytree(FORMAT_1 / "3", self.folder / "3")
        shutil.rmtree(self.folder / "1" / "model")
        (self.folder / "2" / "_CHECKPOINT_METADATA").unlink()
        (self.folder / "3" / "manifest.ocdbt").write_bytes(b"")
        with self.assertRaisesRegex(FileNotFoundError, "intact.*3 is dam.*2 is dam.*1 is damaged"):
            jaxdist.Checkpoints(self.folder).resume(self.fresh)


class FrozenDamageTest(runs.TestCase):
    """Checkpoints share a frozen weight's files, so the damage is in all of them."""

    @parameterized.product(is_cut=(False, True), options=({}, {"shard_weights": True}))
    def test_it_costs_no_trained_weight(self, is_cut, options):
        trainer = runs.new_trainer(replicas=3, trainable=lambda name: name == "w", **options)
        model = {**runs.new_model(), "base": np.arange(70001.0)}
        checkpoints, state = jaxdist.Checkpoints(self.folder), trainer.init(model)
        for step in (1, 2):
            checkpoints.save(state := train(trainer, state, step))
        file = max((self.folder / "1" / "model" / "base").glob("[0-9]"))
        file.write_bytes(b"cut") if is_cut else flip_a_bit(file)
        trained = trainer.model(state)["w"]

        with self.assertLogs("jaxdist") as logs:
            self.assertEqual(contents(checkpoints.restore(trainer.init(model))), contents(state))
            np.testing.assert_array_equal(checkpoints.model(model)["base"], model["base"])
            self.assertEqual(list(checkpoints.model()), ["w"])
            for like in (None, runs.new_model()):
                np.testing.assert_array_equal(checkpoints.model(like)["w"], trained)
        self.assertRegex(logs.output[0], f"2/model/base/{file.name}.* comes from the given model")
        with self.assertRaisesRegex(FileNotFoundError, "2/model/base/.*original frozen") as caught:
            checkpoints.restore(trainer.init({**model, "base": model["base"] + 1}))
        self.assertNotIn("afresh", str(caught.exception))

        for step in (3, 4):
            checkpoints.save(state := train(trainer, state, step))
        self.assertEqual(self.listing(), ["2", "3", "4"])
        self.assertEqual(self.read_with_orbax(4)["model/w"], contents(state)["model/w"])
        np.testing.assert_array_equal(checkpoints.model()["base"], model["base"])


class SystemErrorsTest(runs.TestCase):
    @parameterized.product(
        file=("_CHECKPOINT_METADATA", ".zarray", "0.0"), code=(errno.EIO, errno.EACCES, None)
    )
    def test_one_bad_reading_raises_and_condemns_nothing(self, file, code):
        saved, kind = self.save(1, 2), type(epath.Path())
        read, failures = kind.read_bytes, [code]

        def flaky(path):
            if path.name == file and failures:
                if failures.pop():
                    raise OSError(code, os.strerror(code))
                return read(path)[::-1]
            return read(path)

        checkpoints = jaxdist.Checkpoints(self.folder, keep=None)
        expected = os.strerror(code) if code else "second reading found it intact"
        with (
            mock.patch.object(kind, "read_bytes", flaky),
            self.assertRaisesRegex(OSError, expected),
        ):
            checkpoints.resume(self.fresh)
        self.assertEqual(contents(state := checkpoints.resume(self.fresh)), saved[2])
        checkpoints.save(train(self.trainer, state, 3))
        self.assertEqual(self.listing(), ["1", "2", "3"])

    @parameterized.parameters(1, 2)
    def test_too_few_file_descriptors(self, version):
        checkpoints = jaxdist.Checkpoints(FORMAT_1.with_name(f"checkpoint_format_{version}"))
        expected, limits = checkpoints.model()["w"], resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(6) if version > 1 else range(4, 8):  # Orbax needs 4 to start.
            handles = [os.open(os.devnull, os.O_RDONLY) for _ in range(spare + 1)]
            for handle in handles:
                os.close(handle)
            resource.setrlimit(resource.RLIMIT_NOFILE, (handles[-1], limits[1]))
            try:
                np.testing.assert_array_equal(checkpoints.model()["w"], expected)
                self.assertGreater(spare, 0)
            except OSError as error:
                self.assertIn("Too many open files", str(error))
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    @parameterized.product(step=(1, 2), silent=(False, True))
    def test_a_failed_write_raises_and_loses_nothing(self, step, silent):
        saved, write = self.save(1), _chunks.write_file

        def broken(path, data):
            if not silent:
                raise OSError(errno.ENOSPC, "No space left")
            return write(path, data if path.name[0] == "." else data[:-1])

        message = f"Could not save step {step} .*({'has lost' if silent else 'No space left'})"
        with (
            mock.patch.object(_chunks, "write_file", broken),
            self.assertRaisesRegex(OSError, message),
        ):
            self.save(step, keep=1)
        self.assertEqual(self.listing(), ["1"])
        self.assertEqual(contents(jaxdist.Checkpoints(self.folder).resume(self.fresh)), saved[1])


class MountsTest(runs.TestCase):
    @parameterized.parameters(0, 2)
    def test_a_mount_that_cannot_rename_a_folder_of_more_entries_than(self, most):
        def rename(source, target, real=os.rename):
            if os.path.isdir(source) and len(os.listdir(source)) > most:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), str(source))
            real(source, target)

        self.enter_context(mock.patch.object(os, "rename", rename))
        saved = self.save(1, 2, 3, keep=2)
        self.assertEqual(self.listing(), ["2", "3"])
        with (
            mock.patch.object(_writing.Draft, "discard"),  # As if the job were killed.
            mock.patch.object(_writing.Draft, "commit", side_effect=OSError("Lost.")),
            self.assertRaises(OSError),
        ):
            self.save(4)
        checkpoints = jaxdist.Checkpoints(self.folder)
        self.assertEqual(contents(checkpoints.restore(self.fresh)), saved[3])
        checkpoints.rollback(2)
        self.assertEqual(self.listing(), ["2", "3.rolled-back"])
        self.assertEqual(self.read_with_orbax("3.rolled-back"), saved[3])

    def test_a_link_to_another_runs_checkpoint_is_pruned_and_that_run_keeps_it(self):
        saved, other = self.save(1), self.folder
        self.folder = other.with_name("new")
        self.folder.mkdir()
        (self.folder / "1").symlink_to(other / "1")
        checkpoints = jaxdist.Checkpoints(self.folder, keep=1)
        checkpoints.save(train(self.trainer, checkpoints.resume(self.fresh), 2))
        self.assertEqual(self.listing(), ["2"])
        self.assertEqual(contents(jaxdist.Checkpoints(other).restore(self.fresh)), saved[1])

    def test_a_full_disk_is_named(self):
        self.enter_context(
            mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "Full"))
        )
        with self.assertRaisesRegex(OSError, f"Full: '{self.folder}/"):
            self.save(1)
        self.assertEmpty(self.listing())


class KeepingTest(runs.TestCase):
    def test_what_turned_non_finite_is_not_saved(self):
        def loss(model, x, key):
            return x * model["w"] + np.float32(0) * model["huge"][0]

        trainer = jaxdist.DataParallel(loss, optax.adam(0.1), trainable=lambda name: name == "w")
        model = {"w": 1.0, "mask": np.array([0, -np.inf]), "huge": np.full(4, 3e38, np.float32)}
        checkpoints = jaxdist.Checkpoints(self.folder, keep=1)
        state, _ = trainer.step(trainer.init(model), np.ones(8))
        checkpoints.save(state)
        for x, found in ((1e30, "The array 'optimizer/0.nu.w'"), (np.nan, "The weight 'w'")):
            state, _ = trainer.step(state, np.full(8, x))
            with self.assertRaisesRegex(FloatingPointError, f"{found} is not finite.*not saved"):
                checkpoints.save(state)
        self.assertEqual(self.listing(), ["1"])

    def test_folders_of_others_are_neither_resumed_nor_removed(self):
        with ocp.CheckpointManager(self.folder) as manager:
            manager.save(1, args=ocp.args.StandardSave({"w": np.ones(3)}))
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(self.folder / "2", {"step": np.ones(3), "seed": np.ones(3)})
        for name in ("0", "3.orbax-checkpoint-tmp"):
            (self.folder / name).mkdir()
        with self.assertLogs("jaxdist") as logs:
            self.assertIs(jaxdist.Checkpoints(self.folder).resume(self.fresh), self.fresh)
        self.assertIn("another program", logs.output[0])
        self.save(1, 2, 5, keep=1)
        self.assertEqual(self.listing(), ["0", "1", "2", "3.orbax-checkpoint-tmp", "5"])

    def test_a_later_step_stays_until_a_rollback_sets_it_aside(self):
        self.save(5)
        with self.assertLogs("jaxdist") as logs:
            self.save(2, keep=1)
        self.assertRegex(logs.output[0], r"`resume` will take the later checkpoint.*rollback\(2\)")
        checkpoints = jaxdist.Checkpoints(self.folder)
        with self.assertRaisesRegex(FileNotFoundError, r"It has steps \[2, 5\]"):
            checkpoints.rollback(3)
        checkpoints.rollback(2)
        self.save(5)
        checkpoints.rollback(2)
        self.assertEqual(self.listing(), ["2", "5.rolled-back", "5.rolled-back-2"])
        self.assertEqual(checkpoints.resume(self.fresh).step, 2)

    def test_a_second_process_is_refused_until_the_first_is_killed(self):
        self.save(1)
        code = (
            "import os, sys; from jaxdist import _files\n"
            "with _files.locked(sys.argv[1]):\n"
            "    if os.fork() == 0: print(flush=True)  # A worker that outlives the job.\n"
            "    input()"
        )
        (self.folder / "2.jaxdist-tmp-0a").mkdir()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", code, self.folder], **pipes) as job:
            job.stdout.readline()
            with self.assertRaisesRegex(BlockingIOError, "Another job is saving"):
                self.save(2)
            self.assertEqual(jaxdist.Checkpoints(self.folder).resume(self.fresh).step, 1)
            self.assertEqual(self.listing(), [".lock", "1", "2.jaxdist-tmp-0a"])
            job.kill()
            job.wait()
            self.save(2)
            job.stdin.write(b"\n")
        self.assertEqual(self.listing(), ["1", "2"])

    def test_a_second_thread_is_refused(self):
        with (
            jaxdist.Checkpoints(self.folder) as first,
            concurrent.futures.ThreadPoolExecutor() as pool,
        ):
            first.save(self.fresh)
            first.wait()
            error = pool.submit(jaxdist.Checkpoints(self.folder).save, self.fresh).exception()
        self.assertIsInstance(error, BlockingIOError)

    def test_another_job_between_two_saves_is_noticed(self):
        checkpoints = jaxdist.Checkpoints(self.folder, keep=1)
        checkpoints.save(self.fresh)
        with mock.patch.object(_writing, "this_job", return_value="another"):
            self.save(1)
        with self.assertRaisesRegex(BlockingIOError, "Another job is saving"):
            checkpoints.save(train(self.trainer, self.fresh, 2))
        self.assertEqual(self.listing(), ["0", "1"])
