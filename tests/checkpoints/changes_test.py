"""Going on from a checkpoint after the code has changed, against a loop that does it by hand."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from flax import nnx

import jaxdist
from tests.checkpoints import runs
from tests.checkpoints.runs import batch_at, train

STORED = pathlib.Path(__file__).parent / "data" / "adam_with_a_frozen_weight"
DECAY = optax.linear_schedule(0.05, 0.0, 8)


def loss_fn(model, x, key=None):
    hidden = jnp.tanh(x @ model["w"] + model["base"])
    return ((hidden * model.get("head", 1) - 1) ** 2).sum(axis=-1)


def new_model(**more):
    return {**runs.new_model(), "base": np.linspace(-1, 1, 6, dtype=np.float32), **more}


def new_trainer(optimizer, frozen=("base",), **options):
    options = {"replicas": 2, "trainable": lambda name: name not in frozen, **options}
    return jaxdist.DataParallel(loss_fn, optimizer, **options)


def plain_steps(optimizer, model, trained, state, steps):
    @jax.jit
    def step(params, state, x):
        grads = jax.grad(lambda params: loss_fn({**model, **params}, x).mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {name: model[name] for name in trained}
    for number in steps:
        params, state = step(params, state, batch_at(number))
    return {**model, **params}, state


CHANGES = {
    "clipping": (optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.05)), {}, ("base",)),
    "schedule": (optax.adam(DECAY), {}, ("base",)),
    "injected": (optax.inject_hyperparams(optax.adam)(DECAY), {}, ("base",)),
    "head": (optax.adam(0.05), {"head": np.full(6, 0.5, np.float32)}, ("base",)),
    "unfreezing": (optax.adam(0.05), {}, ()),
}


class PartialTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.checkpoints = jaxdist.Checkpoints(self.folder, partial=True)

    def save(self, optimizer, model=None, **options):
        trainer = new_trainer(optimizer, **options)
        self.checkpoints.save(state := train(trainer, trainer.init(model or new_model()), 3))
        return trainer, state

    @parameterized.parameters(
        ("clipping", {"replicas": 3}),
        ("schedule", {"replicas": 1}),
        ("injected", {"replicas": 4, "shard_weights": True}),
        ("head", {"replicas": 3, "shard_optimizer": True}),
        ("unfreezing", {"replicas": 4}),
    )
    def test_a_changed_run_equals_a_loop_that_carries_the_moments_over(self, change, options):
        """The stored run took three steps of Adam on two devices, through `fit`."""
        optimizer, more, frozen = CHANGES[change]
        first = optax.adam(0.05)
        model, (adam, _) = plain_steps(
            first, new_model(), ["w"], first.init(runs.new_model()), range(3)
        )
        model |= more
        trained = [name for name in model if name not in frozen]
        state = optimizer.init({name: model[name] for name in trained})
        moments = {k: optax.tree.get(state, k) | getattr(adam, k) for k in ("mu", "nu")}
        state = jax.tree.map(lambda x: x + 3 if x.dtype == jnp.int32 else x, state)
        state = optax.tree.set(state, **moments)
        expected, _ = plain_steps(optimizer, model, trained, state, range(3, 6))

        shutil.copytree(STORED, self.folder, dirs_exist_ok=True)
        trainer, batches = new_trainer(optimizer, frozen, **options), list(map(batch_at, range(6)))
        with self.assertRaisesRegex(ValueError, "do not fit.*partial=True") as caught:
            jaxdist.fit(trainer, trainer.init(new_model(**more)), batches, checkpoints=self.folder)
        with self.assertLogs("jaxdist") as logs:
            state = jaxdist.fit(
                trainer, caught.exception.state, batches, checkpoints=self.checkpoints
            )
        self.assertRegex(logs.output[0], r"Kept: model \('base', 'w'\).* New: .* Dropped: nothing")
        self.assertEqual(state.step, 6)
        for name, weight in trainer.model(state, gather=True).items():
            np.testing.assert_allclose(weight, expected[name], atol=1e-5, err_msg=name)

    def test_a_weight_with_its_own_adam_starts_its_own_count(self):
        def adams():
            both = {name: optax.adam(DECAY) for name in ("w", "base")}
            return optax.partition(both, lambda weights: jax.tree.map_with_path(group, weights))

        def group(path, _):
            return path[0].key

        self.save(adams())
        trainer = new_trainer(adams(), frozen=())
        with self.assertLogs("jaxdist"):
            state = self.checkpoints.restore(trainer.init(new_model()))
        inner = trainer.optimizer_state(state).inner_states
        counts = {name: [int(x.count) for x in inner[name].inner_state] for name in inner}
        self.assertEqual(counts, {"w": [3, 3], "base": [0, 3]})

    def test_an_ambiguous_match_and_a_foreign_model_are_refused(self):
        self.save(optax.sgd(0.1, 0.9))
        twice = new_trainer(optax.chain(optax.trace(0.5), optax.sgd(0.1, 0.9)))
        with self.assertRaisesRegex(ValueError, "ambiguous.*'0.trace.w'.*'1.0.trace.w'"):
            self.checkpoints.restore(twice.init(new_model()))
        with self.assertRaisesRegex(ValueError, r"None of its weights, such as \('base', 'w'\)"):
            self.checkpoints.restore(twice.init({"other": np.ones(2)}))

    @parameterized.parameters(False, True)
    def test_what_begins_as_a_weight_begins_as_the_restored_one(self, is_from_local):
        """DiLoCo and a schedule-free optimizer would else pull it back to its first value."""
        before, saved = self.save(
            optax.sgd(0.1), strategy=jaxdist.LocalSGD(9) if is_from_local else None
        )
        optimizer = optax.contrib.schedule_free_sgd(0.1)
        trainer = new_trainer(optimizer, strategy=None if is_from_local else jaxdist.DiLoCo(2))
        with self.assertLogs("jaxdist"):
            state = self.checkpoints.restore(trainer.init(new_model()))
        expected = runs.contents(trainer.init(before.model(saved)))
        for name, (dtype, shape, data) in runs.contents(state).items():
            if name != "step" and "count" not in name:
                self.assertEqual((dtype, shape), expected[name][:2], name)
                np.testing.assert_allclose(
                    *(np.frombuffer(x, dtype) for x in (data, expected[name][2])), atol=1e-6
                )

    def test_a_module_with_a_head_of_another_shape(self):
        def module(classes, seed):
            rngs = nnx.Rngs(seed)
            return nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.Linear(4, classes, rngs=rngs))

        trainer = runs.new_trainer(loss=lambda model, x, key: model(x) ** 2)
        self.checkpoints.save(saved := train(trainer, trainer.init(module(2, 0)), 2))
        with self.assertLogs("jaxdist") as logs:
            state = self.checkpoints.restore(trainer.init(module(3, 1)))
            alone = self.checkpoints.model(module(3, 1))
        for line in logs.output:
            self.assertIn("New: model ('layers.1.bias', 'layers.1.kernel')", line)
        for model in (trainer.model(state), alone):
            for layer, source in enumerate([trainer.model(saved), module(3, 1)]):
                np.testing.assert_array_equal(
                    model.layers[layer].kernel[...], source.layers[layer].kernel[...]
                )
        old, new = (trainer.optimizer_state(s)[0].mu["layers"] for s in (saved, state))
        np.testing.assert_array_equal(new[0]["kernel"][...], old[0]["kernel"][...])
        np.testing.assert_array_equal(new[1]["kernel"][...], np.zeros((4, 3)))
        with self.assertRaisesRegex(ValueError, "'layers.1.bias'.*abstract"):
            self.checkpoints.model(nnx.eval_shape(lambda: module(3, 1)))


class SettingsTest(runs.TestCase):
    @parameterized.parameters(None, jaxdist.LocalSGD(1))
    def test_an_injected_constant_comes_from_the_code(self, strategy):
        def run(rate, steps, replicas):
            optimizer = optax.inject_hyperparams(optax.sgd)(rate)
            trainer = jaxdist.DataParallel(
                lambda w, x, key: -w * x, optimizer, strategy, replicas=replicas
            )
            options = {"checkpoints": self.folder, "progress": False}
            state = jaxdist.fit(trainer, trainer.init(0.0), [np.ones(4)] * steps, **options)
            return float(trainer.model(state))

        run(1.0, 1, replicas=2)
        with self.assertLogs("jaxdist") as logs:
            self.assertAlmostEqual(run(0.01, 2, replicas=4), 1.01, places=6)
        (line,) = logs.output
        self.assertRegex(line, r"learning_rate' is 0.01, .* checkpoint has 1.0")

    def test_restoring_says_what_else_differs(self):
        def restore(optimizer=None, model=None, seed=0, **options):
            trainer = new_trainer(optimizer or optax.adam(DECAY), **options)
            return checkpoints.restore(trainer.init(model or new_model(), seed))

        checkpoints, trainer = jaxdist.Checkpoints(self.folder), new_trainer(optax.adam(DECAY))
        checkpoints.save(saved := train(trainer, trainer.init(new_model()), 1))
        with self.assertNoLogs("jaxdist"):
            restore(replicas=3, shard_optimizer=True, compute_dtype="bfloat16")
        for change, message in [
            ({"optimizer": optax.adamax(DECAY)}, "arithmetic is not the checkpoint's"),
            ({"optimizer": optax.adam(DECAY, b2=0.9)}, "arithmetic is not the checkpoint's"),
            ({"optimizer": optax.adam(DECAY, nesterov=True)}, "arithmetic is not the checkpoint's"),
            ({"seed": 1}, "seed is not the checkpoint's"),
            ({"model": new_model(base=np.ones(6))}, r"frozen weights \('base'\) are not"),
        ]:
            with self.subTest(message), self.assertLogs("jaxdist") as logs:
                self.assertEqual(runs.contents(restore(**change)), runs.contents(saved))
            self.assertRegex("\n".join(logs.output), f"^[^\n]*{message}[^\n]*$")

    def test_other_trained_weights_are_named_even_without_optimizer_state(self):
        checkpoints = jaxdist.Checkpoints(self.folder)
        checkpoints.save(new_trainer(optax.sgd(0.1)).init(new_model()))
        with self.assertLogs("jaxdist") as logs:
            checkpoints.restore(new_trainer(optax.sgd(0.1), frozen=()).init(new_model()))
        self.assertRegex(logs.output[0], r"trained weights are not .* \('base'\)")
