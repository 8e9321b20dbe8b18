import json
import pathlib
import shutil
import threading
from unittest import mock

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from etils import epath
from flax import nnx

import jaxdist
from jaxdist.checkpoints import _writing
from tests.checkpoints import runs
from tests.checkpoints.runs import contents, flip_a_bit, new_model, new_trainer, train

DATA = pathlib.Path(__file__).parent / "data"


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(8, 8, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


class CheckpointsTest(runs.TestCase):
    @parameterized.named_parameters(
        ("all_reduce", jaxdist.GradAllReduce(wire_dtype="bfloat16")),
        ("local_sgd", jaxdist.LocalSGD(3, warmup_steps=4)),
        ("adaptive", jaxdist.AdaptiveLocalSGD(3, warmup_steps=4)),
        ("diloco", jaxdist.DiLoCo(3)),
        ("power_sgd", jaxdist.PowerSGD(1, warmup_steps=4)),
    )
    @pytest.mark.slow
    def test_a_resumed_run_equals_an_unbroken_one(self, strategy):
        trainer = new_trainer(strategy, loss=lambda m, x, key: m(x) ** 2, batch_view="per_replica")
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

    def test_local_replicas_restore_on_another_count_as_their_mean(self):
        four, three = (new_trainer(jaxdist.LocalSGD(10), replicas=n) for n in (4, 3))
        state = train(four, four.init(new_model()), 3)
        jaxdist.Checkpoints(self.folder).save(state)
        restored = jaxdist.Checkpoints(self.folder).restore(three.init(new_model()))
        expected = four.model(four.synchronize(state))["w"]
        np.testing.assert_allclose(three.model(restored)["w"], expected, atol=1e-6)
        np.testing.assert_allclose(
            jaxdist.Checkpoints(self.folder).model()["w"], expected, atol=1e-6
        )
        self.assertEqual(self.read_with_orbax(3), contents(state))

    def test_every_dtype_shape_and_name(self):
        odd_names = ["../../out", "W", "w/0", "x" * 300, "nul\0", "mlp/~/linear [1]", "é"]

        def model(fill):
            return {
                **new_model(),
                "a/b": jnp.full((2, 3), fill, jnp.bfloat16),
                "a": {"b": np.full((), fill, np.int8), "..": np.full(2, bool(fill))},
                "empty": np.zeros((0, 4), np.float32),
                "complex": np.full(2, fill * 1j, np.complex64),
                **{name: np.full(2, fill + i) for i, name in enumerate(odd_names)},
                "eight": jnp.full(3, fill, jnp.float8_e5m2),
                "key": jax.random.key(fill),
            }

        trainer = new_trainer(trainable=lambda name: name == "w")
        state = trainer.init(model(3))
        checkpoints = jaxdist.Checkpoints(self.folder)
        checkpoints.save(state)
        self.assertEqual(contents(checkpoints.restore(trainer.init(model(0)))), contents(state))
        plain = self.read_with_orbax(0)
        self.assertCountEqual(plain.values(), contents(state).values())
        self.assertContainsSubset(["model/a/b", "model/mlp/~/linear [1]", "model/é"], plain)
        self.assertEqual([path.name for path in self.folder.parent.iterdir()], ["checkpoints"])

    def test_the_loss_scale_is_kept_and_compute_dtype_may_change(self):
        half, checkpoints = new_trainer(compute_dtype="float16"), jaxdist.Checkpoints(self.folder)
        first = contents(half.init(new_model()))["loss_scale"]
        state, _ = half.step(half.init(new_model()), np.full((8, 8), np.inf))
        checkpoints.save(state)
        self.assertNotEqual(contents(state)["loss_scale"], first)
        self.assertEqual(contents(checkpoints.restore(half.init(new_model()))), contents(state))
        checkpoints.save(plain := checkpoints.restore(self.fresh))
        again = checkpoints.restore(half.init(new_model()))
        self.assertEqual(contents(again), {**contents(plain), "loss_scale": first})

    def test_a_donated_state_is_freed_only_if_the_checkpoint_is_intact(self):
        saved, checkpoints = self.save(1, 2), jaxdist.Checkpoints(self.folder)
        flip_a_bit(self.folder / "2" / "model" / "w" / "0.0")
        with self.assertRaises(FileNotFoundError):
            checkpoints.restore(self.fresh, 2, donate=True)
        self.assertFalse(any(array.is_deleted() for array in jax.tree.leaves(self.fresh)))
        self.assertEqual(contents(checkpoints.restore(self.fresh, 1, donate=True)), saved[1])
        self.assertTrue(all(array.is_deleted() for array in jax.tree.leaves(self.fresh)))

    def test_a_step_reuses_the_memory_of_a_restored_state(self):
        def places(state):
            large = (array for array in jax.tree.leaves(state) if array.size > 1000)
            return {s.data.unsafe_buffer_pointer() for x in large for s in x.addressable_shards}

        trainer, checkpoints = new_trainer(), jaxdist.Checkpoints(self.folder)
        state = trainer.init({"w": np.ones((8, 5000), np.float32)})
        checkpoints.save(state)
        state = checkpoints.restore(state, donate=True)
        self.assertEqual(places(state), places(train(trainer, state, 1)))

    def test_a_user_without_a_name_as_in_containers(self):
        with mock.patch("pwd.getpwuid", side_effect=KeyError):
            saved = self.save(1)
            restored = jaxdist.Checkpoints(self.folder).resume(self.fresh)
        self.assertEqual(contents(restored), saved[1])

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

    def test_saving_a_step_again_replaces_it(self):
        self.save(0)
        other = self.trainer.init({"w": np.ones((8, 6), np.float32)})
        checkpoints = jaxdist.Checkpoints(self.folder)
        checkpoints.save(other)
        self.assertEqual(self.listing(), ["0.1"])
        self.assertEqual(contents(checkpoints.restore(self.fresh)), contents(other))

    def test_save_returns_before_the_files_are_written(self):
        release, write = threading.Event(), _writing.write

        def held(*args, **options):
            self.assertTrue(release.wait(60))
            write(*args, **options)

        self.enter_context(mock.patch.object(_writing, "write", held))
        with jaxdist.Checkpoints(self.folder) as checkpoints:
            checkpoints.save(self.fresh)
            self.assertEmpty(jaxdist.Checkpoints(self.folder).steps())
            expected = contents(self.fresh)
            train(self.trainer, self.fresh, 2)
            release.set()
        self.assertEqual(self.listing(), ["0"])
        self.assertEqual(self.read_with_orbax(0), expected)

    def test_another_model_is_refused_by_name(self):
        self.save(1)
        state = self.trainer.init({"w": np.zeros((8, 5), np.float32)})
        with self.assertRaisesRegex(ValueError, r"(?s)Cannot restore .*/1\. .*model/w"):
            jaxdist.Checkpoints(self.folder).resume(state)

    def test_a_newer_format_is_refused_and_not_skipped(self):
        self.save(1, 2)
        path = self.folder / "2" / "_CHECKPOINT_METADATA"
        path.write_text(json.dumps({"custom_metadata": {"format": 3}}))
        with self.assertRaisesRegex(ValueError, "has format 3.*Upgrade jaxdist"):
            jaxdist.Checkpoints(self.folder).resume(self.fresh)

    @parameterized.parameters(1, 2)
    def test_a_stored_file_of_each_format(self, version):
        """The file is step 3 of this run: it must hold these weights, and go on as the run does."""
        shutil.copytree(DATA / f"checkpoint_format_{version}", self.folder)
        trainer = new_trainer(jaxdist.DiLoCo(2, outer=optax.sgd(0.7, 0.9, nesterov=True)))
        checkpoints = jaxdist.Checkpoints(self.folder, 1)
        self.assertEqual(
            checkpoints.restore(new_trainer(jaxdist.DiLoCo(2)).init(new_model())).step, 3
        )
        restored = checkpoints.restore(trainer.init(new_model()))
        self.assertEqual(restored.step, 3)
        np.testing.assert_allclose(
            checkpoints.model()["w"], trainer.model(restored)["w"], atol=1e-6
        )
        expected = train(trainer, trainer.init(new_model()), 6)
        actual = train(trainer, restored, 6)
        np.testing.assert_allclose(
            trainer.model(actual)["w"], trainer.model(expected)["w"], atol=1e-5
        )
        checkpoints.save(actual)
        self.assertEqual(self.listing(), ["6"])

    def test_a_weight_of_16_bits_comes_back_in_its_type(self):
        like = {"w": jnp.asarray(new_model()["w"], jnp.bfloat16)}
        trainer, checkpoints = (
            new_trainer(compute_dtype="bfloat16"),
            jaxdist.Checkpoints(self.folder),
        )
        checkpoints.save(trainer.init(like))
        np.testing.assert_array_equal(checkpoints.model(like)["w"], like["w"], strict=True)

    def test_the_weights_alone(self):
        trainer = new_trainer(loss=lambda model, x, key: model(x) ** 2)
        state, checkpoints = trainer.init(Tied(nnx.Rngs(0))), jaxdist.Checkpoints(self.folder)
        checkpoints.save(state)
        flip_a_bit(self.folder / "0" / "optimizer" / "0.count" / "0")  # It is not read.
        model = checkpoints.model(nnx.eval_shape(lambda: Tied(nnx.Rngs(1))))
        x = np.arange(32.0).reshape(4, 8)
        np.testing.assert_array_equal(model(x), Tied(nnx.Rngs(0))(x))  # With the same dropout.
        np.testing.assert_array_equal(checkpoints.model()["first.kernel"], model.second.kernel[...])
        with self.assertRaisesRegex(ValueError, "'first.bias' is not in this model"):
            checkpoints.model(new_model())

    @parameterized.parameters(("min", 2), ("max", 3))
    def test_the_best_outlives_restarts_even_without_best(self, mode, best):
        state, saved = self.fresh, {}
        for step, value in enumerate([5, 1, 9, np.nan, 1, 9, None, None], 1):
            options = {"best": "error", "best_mode": mode} if step < 8 else {}
            state = train(self.trainer, state, step)
            saved[step], checkpoints = (
                contents(state),
                jaxdist.Checkpoints(self.folder, 1, **options),
            )
            checkpoints.save(state, None if value is None else {"error": value})
        self.assertEqual(checkpoints.steps(), [best, 8])
        self.assertEqual(checkpoints.scores(), {best: {"min": 1, "max": 9}[mode]})
        self.assertEqual(contents(checkpoints.restore(state, "best")), saved[best])

    def test_frozen_weights_take_their_space_once_unless_they_change(self):
        def loss(model, x, key):
            written = {**model, "written": model["written"] + 1}
            return jaxdist.Loss(runs.loss_fn(model, x, key), model=written)

        trainer = new_trainer(loss=loss, trainable=lambda name: name == "w")
        model = {**new_model(), "base": np.arange(5000.0), "written": np.zeros(5000)}
        state, checkpoints = trainer.init(model), jaxdist.Checkpoints(self.folder, keep=2)

        def links(name):
            checkpoints.save(state)
            return (self.folder / str(state.step) / "model" / name / "0").stat().st_nlink

        for step in (1, 2, 3):
            state = train(trainer, state, step)
            self.assertEqual(links("base"), min(step, 2))
        self.assertEqual(self.read_with_orbax(3), contents(state))
        flip_a_bit(self.folder / "3" / "model" / "base" / "0")
        state = train(trainer, state, 4)
        self.assertEqual(links("base"), 1)  # Damage is not handed on.
        self.assertEqual(self.read_with_orbax(4), contents(state))

    @parameterized.parameters("layers=[64,64]", "a*b?{c} #1%20", "~/home", "x~")
    def test_any_local_name(self, name):
        self.enter_context(mock.patch.dict("os.environ", HOME=str(self.folder)))
        given = name if name[0] == "~" else self.folder / name
        jaxdist.Checkpoints(given).save(self.fresh)
        found = jaxdist.Checkpoints((self.folder / name.removeprefix("~/")).as_uri())
        self.assertEqual(contents(found.restore(self.fresh)), contents(self.fresh))

    def test_an_object_store(self):
        """epath sends every call for this URL to the mock, and nothing else sees the URL."""
        store = type("Store", (fsspec.get_filesystem_class("memory"),), {"store": {}})()
        store._strip_protocol = lambda path: "/" + str(path).removeprefix("s3://").strip("/")
        self.enter_context(
            mock.patch.object(epath.backend.fsspec_backend, "fs", return_value=store)
        )
        self.enter_context(mock.patch.dict("os.environ", EPATH_USE_TF="false"))
        self.folder = epath.Path("s3://mock/run")
        saved = self.save(1, 2, 3, keep=2)
        with (
            mock.patch.object(_writing.Draft, "discard"),  # As if the job were killed.
            mock.patch.object(_writing._manifest, "opened", side_effect=OSError("Lost.")),
            self.assertRaises(OSError),
        ):
            self.save(4)
        checkpoints = jaxdist.Checkpoints(self.folder)
        self.assertEqual(contents(checkpoints.restore(self.fresh)), saved[3])
        checkpoints.rollback(2)
        self.assertEqual(self.listing(), ["2", "3.rolled-back"])

    def test_bad_arguments(self):
        for options, message in [
            ({"keep": 0}, "keep is 0"),
            ({"best_mode": "low"}, "best_mode is 'low'"),
            ({"directory": "memory://bucket"}, "cannot be kept at 'memory://bucket'"),
            ({"directory": pathlib.Path("memory://bucket")}, "a string that begins with"),
        ]:
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                jaxdist.Checkpoints(**{"directory": self.folder, **options})
