import json
import logging
import pathlib
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import parameterized
from flax import nnx

import jaxdist
from jaxdist import steps
from jaxdist.checkpoints import _files
from tests.cluster import jobs

FORMAT_1 = pathlib.Path(__file__).parent / "data" / "checkpoint_format_1"


def loss_fn(model, x, key):
    return jnp.sum(jnp.tanh(x @ model["w"] - 1) ** 2, axis=-1)


def new_model():
    return {"w": np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)}


def new_trainer(strategy=None, replicas=2, loss=loss_fn, **options):
    return jaxdist.DataParallel(
        loss, optax.adam(0.05), strategy, replicas=jaxdist.Replicas(replicas), **options
    )


def train(trainer, state, until):
    while state.step < until:
        x = np.random.default_rng(state.step).normal(size=(8, 8)).astype(np.float32)
        state, _ = trainer.step(state, x)
    return state


def contents(state):
    arrays = jax.device_get(steps.to_named(state))
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}


def data_file(folder):
    return max(folder.glob("ocdbt.*/d/*"), key=lambda path: path.stat().st_size)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(8, 8, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


class CheckpointsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.trainer = new_trainer()

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir()) / "checkpoints"
        self.fresh = self.trainer.init(new_model())

    def save(self, *steps, keep=3):
        """Returns the contents of the states that it saved, by step."""
        saved, state = {}, self.trainer.init(new_model())
        with jaxdist.Checkpoints(self.folder, keep) as checkpoints:
            for step in steps:
                state = train(self.trainer, state, step)
                saved[step] = contents(state)
                checkpoints.save(state)
        return saved

    def listing(self):
        return sorted(path.name for path in self.folder.iterdir())

    @parameterized.named_parameters(
        ("all_reduce", jaxdist.GradAllReduce(wire_dtype="bfloat16")),
        ("local_sgd", jaxdist.LocalSGD(3, warmup_steps=4)),
        ("adaptive", jaxdist.AdaptiveLocalSGD(3, warmup_steps=4)),
        ("diloco", jaxdist.DiLoCo(3)),
        ("power_sgd", jaxdist.PowerSGD(1, warmup_steps=4)),
    )
    def test_a_resumed_run_equals_an_unbroken_one(self, strategy):
        trainer = new_trainer(strategy, loss=lambda model, x, key: model(x) ** 2)
        with jaxdist.Checkpoints(self.folder) as checkpoints:
            state = train(trainer, trainer.init(Tied(nnx.Rngs(0)), seed=1), 5)
            checkpoints.save(state)
            unbroken = train(trainer, state, 12)  # Donates the state while it is being written.
        resumed = jaxdist.Checkpoints(self.folder).resume(trainer.init(Tied(nnx.Rngs(2)), seed=3))
        self.assertEqual(resumed.step, 5)
        resumed = train(trainer, resumed, 12)
        self.assertEqual(contents(resumed), contents(unbroken))
        model = trainer.model(resumed)
        self.assertIs(model.first.kernel, model.second.kernel)

    def test_a_sharded_optimizer_restores_on_fewer_replicas(self):
        trainer = new_trainer(replicas=4, shard_optimizer=True)
        jaxdist.Checkpoints(self.folder).save(train(trainer, trainer.init(new_model()), 3))
        expected = self.trainer.model(train(self.trainer, self.fresh, 4))["w"]
        for replicas in (2, 1):
            other = new_trainer(replicas=replicas, shard_optimizer=True)
            state = jaxdist.Checkpoints(self.folder).restore(other.init(new_model()))
            self.assertEqual(state.step, 3)
            np.testing.assert_allclose(
                other.model(train(other, state, 4))["w"], expected, atol=1e-5
            )

    def test_local_replicas_restore_on_another_count_as_their_mean(self):
        four, three = (new_trainer(jaxdist.LocalSGD(10), replicas=n) for n in (4, 3))
        state = train(four, four.init(new_model()), 3)
        jaxdist.Checkpoints(self.folder).save(state)
        restored = jaxdist.Checkpoints(self.folder).restore(three.init(new_model()))
        expected = four.model(four.synchronize(state))["w"]
        np.testing.assert_allclose(three.model(restored)["w"], expected, atol=1e-6)

    def test_every_dtype_shape_and_name(self):
        def model(fill):
            return {
                **new_model(),
                "a/b": jnp.full((2, 3), fill, jnp.bfloat16),
                "a": {"b": np.full((), fill, np.int8), "..": np.full(2, bool(fill))},
                "empty": np.zeros((0, 4), np.float32),
                "complex": np.full(2, fill * 1j, np.complex64),
                "key": jax.random.key(fill),
            }

        trainer = new_trainer(trainable=lambda name: name == "w")
        state = trainer.init(model(3))
        checkpoints = jaxdist.Checkpoints(self.folder)
        checkpoints.save(state)
        self.assertEqual(contents(checkpoints.restore(trainer.init(model(0)))), contents(state))

    def test_an_empty_directory(self):
        checkpoints = jaxdist.Checkpoints(self.folder)
        self.assertIs(checkpoints.resume(self.fresh), self.fresh)
        with self.assertRaisesRegex(FileNotFoundError, "checkpoints has no checkpoint"):
            checkpoints.restore(self.fresh)
        self.assertFalse(self.folder.exists())

    @parameterized.parameters((1, [11]), (3, [3, 10, 11]), (None, [1, 2, 3, 10, 11]))
    def test_keeps_the_newest(self, keep, expected):
        saved = self.save(1, 2, 3, 10, 11, keep=keep)
        checkpoints = jaxdist.Checkpoints(self.folder)
        self.assertEqual(checkpoints.steps(), expected)
        self.assertEqual(contents(checkpoints.restore(self.fresh)), saved[11])
        self.assertEqual(contents(checkpoints.restore(self.fresh, expected[0])), saved[expected[0]])
        with self.assertRaisesRegex(FileNotFoundError, r"of step 7. It has steps \[.*11\]"):
            checkpoints.restore(self.fresh, 7)

    def test_never_removes_a_users_folder_or_a_later_step(self):
        self.save(5)
        (self.folder / "1").mkdir()
        (self.folder / "1" / "notes.txt").write_text("mine")
        with self.assertLogs("jaxdist") as logs:
            self.save(2, keep=1)
        self.assertIn("`resume` will take the later checkpoint", logs.output[0])
        self.assertEqual(self.listing(), ["1", "2", "5"])

    def test_saving_a_step_again_replaces_it(self):
        self.save(0)
        other = self.trainer.init({"w": np.ones((8, 6), np.float32)})
        checkpoints = jaxdist.Checkpoints(self.folder)
        checkpoints.save(other)
        self.assertEqual(self.listing(), ["0.1"])
        self.assertEqual(contents(checkpoints.restore(self.fresh)), contents(other))

    def test_save_returns_before_the_files_are_written(self):
        release, write = threading.Event(), _files.write

        def held(*args):
            self.assertTrue(release.wait(60))
            write(*args)

        with mock.patch.object(_files, "write", held):
            with jaxdist.Checkpoints(self.folder) as checkpoints:
                checkpoints.save(self.fresh)
                self.assertEqual(self.listing(), [])
                release.set()
            self.assertEqual(self.listing(), ["0"])

    @parameterized.parameters(1, 2)
    def test_a_failed_write_raises_and_loses_nothing(self, step):
        saved = self.save(1)
        full = mock.patch.object(
            ocp.PyTreeCheckpointHandler, "finalize", side_effect=ValueError("No space left")
        )
        with full, self.assertRaisesRegex(OSError, f"Could not save step {step} .*No space left"):
            self.save(step, keep=1)
        self.assertEqual(contents(jaxdist.Checkpoints(self.folder).resume(self.fresh)), saved[1])
        self.save(3)
        self.assertEqual(self.listing(), ["1", "3"])

    def test_no_damage_to_any_file_restores_wrong_values(self):
        saved = self.save(1, 2)
        random, skipped = np.random.default_rng(0), 0
        self.enter_context(mock.patch.object(logging.getLogger("jaxdist"), "disabled", True))
        for path in sorted(p for p in (self.folder / "2").rglob("*") if p.is_file()):
            whole = path.read_bytes()
            flipped = bytearray(whole)
            flipped[random.integers(len(whole))] ^= 1 << random.integers(8)
            for damaged in (flipped, whole[: len(whole) // 2], None):
                path.unlink() if damaged is None else path.write_bytes(damaged)
                if (
                    damaged is not None
                    and b'"format": ' in damaged
                    and b'"format": 1' not in damaged
                ):
                    continue  # That reads as a newer format, which is refused.
                state = jaxdist.Checkpoints(self.folder).resume(self.fresh)
                self.assertEqual(contents(state), saved[state.step], path)
                skipped += state.step == 1
            path.write_bytes(whole)
        self.assertGreater(skipped, 6)

    def test_a_flipped_bit_is_found_and_the_step_can_be_saved_again(self):
        model = {"w": np.random.default_rng(0).normal(size=(8, 512)).astype(np.float32)}
        checkpoints = jaxdist.Checkpoints(self.folder, keep=2)
        state = self.trainer.init(model)
        for step in (1, 2):
            state = train(self.trainer, state, step)
            checkpoints.save(state)
        path = data_file(self.folder / "2")
        data = bytearray(path.read_bytes())
        data[len(data) // 2 + 1000] ^= 1
        path.write_bytes(data)

        with self.assertRaisesRegex(FileNotFoundError, "does not match its checksum"):
            checkpoints.restore(state, step=2)
        with self.assertLogs("jaxdist", "WARNING") as logs:
            resumed = checkpoints.resume(state)
        self.assertRegex(logs.output[0], "2 is damaged: the array '.*w'.* Restoring step 1 instead")
        checkpoints.save(train(self.trainer, resumed, 2))
        self.assertEqual(self.listing(), ["1", "2"])
        self.assertEqual(contents(checkpoints.restore(state)), contents(state))

    def test_a_damaged_checkpoint_does_not_count_as_kept(self):
        self.save(1, 2)
        (self.folder / "2" / "_CHECKPOINT_METADATA").write_text("{}")
        checkpoints = jaxdist.Checkpoints(self.folder, keep=2)
        with self.assertLogs("jaxdist"):
            checkpoints.save(train(self.trainer, checkpoints.resume(self.fresh), 3))
        self.assertEqual(self.listing(), ["1", "3"])

    def test_resume_never_starts_afresh_if_none_is_intact(self):
        self.save(1, 2)
        (self.folder / "1" / "manifest.ocdbt").write_bytes(b"")
        (self.folder / "2" / "_CHECKPOINT_METADATA").unlink()
        with self.assertRaisesRegex(FileNotFoundError, "intact.*2 is damaged.*1 is damaged"):
            jaxdist.Checkpoints(self.folder).resume(self.fresh)

    def test_another_model_is_refused_by_name(self):
        self.save(1)
        state = self.trainer.init({"w": np.zeros((8, 5), np.float32)})
        with self.assertRaisesRegex(ValueError, r"(?s)Cannot restore .*/1\. .*model/w"):
            jaxdist.Checkpoints(self.folder).resume(state)

    def test_a_newer_format_is_refused_and_not_skipped(self):
        self.save(1, 2)
        path = self.folder / "2" / "_CHECKPOINT_METADATA"
        path.write_text(json.dumps({"custom_metadata": {"format": 2}}))
        with self.assertRaisesRegex(ValueError, "has format 2.*Upgrade jaxdist"):
            jaxdist.Checkpoints(self.folder).resume(self.fresh)

    def test_format_1(self):
        """The file is step 3 of this run: it must hold these weights, and go on as the run does."""
        trainer = new_trainer(jaxdist.DiLoCo(2))
        restored = jaxdist.Checkpoints(FORMAT_1).restore(trainer.init(new_model()))
        self.assertEqual(restored.step, 3)
        expected = train(trainer, trainer.init(new_model()), 6)
        actual = train(trainer, restored, 6)
        np.testing.assert_allclose(
            trainer.model(actual)["w"], trainer.model(expected)["w"], atol=1e-5
        )

    def test_bad_keep(self):
        with self.assertRaisesRegex(ValueError, "keep is 0"):
            jaxdist.Checkpoints(self.folder, keep=0)

    def test_across_processes_without_a_shared_disk(self):
        local, sharded = (
            new_trainer(jaxdist.LocalSGD(4), 4),
            new_trainer(None, 4, shard_optimizer=True),
        )
        trainers = {"local": local, "sharded": sharded}
        for name, trainer in trainers.items():
            state = train(trainer, trainer.init(new_model()), 3)
            jaxdist.Checkpoints(self.folder / "0" / name).save(state)
        jobs.launch(pathlib.Path(__file__).with_name("resume_worker.py"), self.folder).succeeded()
        self.assertEqual(self.listing(), ["0"])
        for name, trainer in trainers.items():
            restored = jaxdist.Checkpoints(self.folder / "0" / name).restore(
                trainer.init(new_model())
            )
            self.assertEqual(restored.step, 6)
            expected = steps.to_named(train(trainer, trainer.init(new_model()), 6))
            for key, array in steps.to_named(restored).items():
                np.testing.assert_allclose(array, expected[key], atol=1e-5, err_msg=key)
