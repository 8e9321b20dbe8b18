"""A step that is not finite changes nothing under the guard, and `diagnose` says why."""

import inspect
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import training
from tests import models
from tests.cluster import jobs

ADAM = optax.adam(0.01, eps=1e-3)
RNG = np.random.default_rng(0)
MODEL = {"w": RNG.normal(size=(6, 1400)).astype("f") / 9, "b": np.full(1400, 0.1, "f")}
SETTINGS = (
    ("per_replica", {}),
    ("whole", {"batch_view": "whole"}),
    ("shard_weights", {"shard_weights": True}),
    ("micro_batches", {"micro_batches": 2, "shard_optimizer": True}),
)


def loss_fn(m, batch, key=None):
    h = batch["x"] @ m["w"] + m["b"]
    h += jnp.log(batch["positive"])[:, None]  # forward
    return h**2 + jnp.sqrt((m["b"] * batch["nonzero"][:, None]) ** 2)  # backward


def line(marker):
    source, first = inspect.getsourcelines(loss_fn)
    return f"{__file__}:{first + next(i for i, text in enumerate(source) if marker in text)}"


FAULTS = {
    "input": ("x", np.nan, None, "batch['x']"),
    "forward": ("positive", -1, "log", line("# forward")),
    "backward": ("nonzero", 0, "sqrt", line("# backward")),
}


def batches_with(phase, step, row):
    rng = np.random.default_rng(step)
    batches = [
        {name: rng.random(shape, "f") + 0.5 for name, shape in shapes.items()}
        for shapes in [{"x": (11, 6), "positive": 11, "nonzero": 11}] * 6
    ]
    batches[step][FAULTS[phase][0]][row] = FAULTS[phase][1]
    return batches


def until_halted(trainer, model, batches):
    """Queues all steps before it reads any. Returns the first that halted, and the state."""
    guarded, states, details = training.GuardedSteps(trainer), [trainer.init(model)], []
    for batch in batches:
        state, _, found = guarded.step(states[-1], batch)
        states.append(state)
        details.append(found)
    first = [found.halted for found in details].index(True)
    return first, guarded.state_at_fault(states[first], states[-1])


class PlantedFaultsTest(parameterized.TestCase):
    @parameterized.named_parameters(*SETTINGS)
    @pytest.mark.slow
    def test_the_state_stays_and_the_operation_is_named(self, options):
        trainer = jaxdist.DataParallel(loss_fn, ADAM, replicas=3, **options)
        oracle = jax.jit(jax.value_and_grad(lambda m, batch: loss_fn(m, batch).mean()))
        for phase, (_, _, operation, where) in FAULTS.items():
            step, row = RNG.integers(5), int(RNG.integers(11))
            batches = batches_with(phase, step, row)
            first, state = until_halted(trainer, MODEL, batches)
            self.assertEqual((first, state.step, jax.device_get(state).step), (step,) * 3)
            expected, _ = models.on_one_device(ADAM, MODEL, batches[:step], oracle)
            models.assert_close(trainer.model(state, gather=True), expected)
            found = trainer.diagnose(state, batches[step])
            self.assertEqual((found.phase, found.operation, found.rows), (phase, operation, (row,)))
            self.assertIn(where, found.where)
            self.assertRegex(str(found), f"^[^\n]*row {row}[^\n]*$")
        self.assertTrue(trainer.diagnose(state, batches[5]).ok)

    @pytest.mark.contract
    def test_under_fit_in_two_processes(self):
        jobs.launch(pathlib.Path(__file__).with_name("faulty_job.py"), patience=300).succeeded()

    @parameterized.parameters(jaxdist.AdaptiveLocalSGD(2), jaxdist.PowerSGD(1))
    def test_other_strategies_keep_a_finite_state(self, strategy):
        trainer = jaxdist.DataParallel(loss_fn, ADAM, strategy, replicas=3)
        batches = batches_with("forward", 0, 9)
        first, state = until_halted(trainer, MODEL, batches)
        self.assertEqual(first, 0)
        self.assertTrue(all(np.isfinite(x).all() for x in jax.tree.leaves(state)))
        found = trainer.diagnose(state, batches[0])
        self.assertEqual((found.operation, found.rows), ("log", (9,)))

    def test_an_optimizer_that_cleans_its_gradient_goes_on(self):
        optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
        trainer = jaxdist.DataParallel(lambda w, x, key: jnp.sqrt(w * x), optimizer, replicas=2)
        batches = [np.array([0.0, 1.0]), np.ones(2), -np.ones(2)]
        first, state = until_halted(trainer, 1.0, batches)
        self.assertEqual(first, 2)
        models.assert_close(trainer.model(state), 0.95)

    def test_an_infinity_that_the_optimizer_lets_through_halts(self):
        optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
        trainer = jaxdist.DataParallel(lambda w, x, key: x * jnp.sqrt(w), optimizer, replicas=2)
        first, state = until_halted(trainer, 0.0, [np.ones(2)])
        self.assertEqual((first, trainer.model(state)), (0, 0))

    def test_a_step_alone_does_what_jit_does(self):
        trainer = jaxdist.DataParallel(lambda w, x, key: w * jnp.log(x), ADAM, replicas=2)
        state, _ = trainer.step(trainer.init(1.0), np.array([1.0, -1.0]))
        self.assertTrue(np.isnan(trainer.model(state)))


class DiagnosisTest(parameterized.TestCase):
    @parameterized.parameters(
        {"replicas": 1},
        {"replicas": 1, "strategy": jaxdist.DiLoCo(1)},
        {"replicas": 2, "strategy": jaxdist.GradAllReduce(wire_dtype="bfloat16")},
        {"replicas": 2, "strategy": jaxdist.GradAllReduce(sparse_rows={"w": 1})},
        {"replicas": 1, "compute_dtype": "float16"},
    )
    def test_on_one_replica_and_any_wire(self, **options):
        trainer = jaxdist.DataParallel(lambda m, x, key: m["w"] * jnp.log(x), ADAM, **options)
        found = trainer.diagnose(trainer.init({"w": np.ones(4)}), np.float32([[1], [-1]]))
        self.assertEqual((found.phase, found.operation, found.rows), ("forward", "log", (1,)))

    def test_a_fault_in_the_optimizer(self):
        def inverted(grads, params):
            return jax.tree.map(lambda grad: 1 / grad, grads)

        optimizer = optax.chain(optax.stateless(inverted), ADAM)
        trainer = jaxdist.DataParallel(lambda m, x, key: m[0] * x, optimizer, replicas=2)
        found = trainer.diagnose(trainer.init([1.0, 2.0]), np.ones(4))
        self.assertEqual((found.phase, found.operation, found.rows), ("optimizer", "div", None))
        self.assertEndsWith(found.where, f"{__file__}:{inverted.__code__.co_firstlineno + 1}")

    def test_the_module_is_named_and_a_mask_is_not_blamed(self):
        class Root(nnx.Module):
            def __call__(self, x):
                masked = jax.nn.softmax(jnp.where(jnp.arange(3) > 0, x, -jnp.inf))
                return jax.lax.scan(lambda h, _: (jnp.sqrt(h - 0.3), None), masked + 0.35, None, 2)[
                    0
                ]

        model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), Root())
        trainer = jaxdist.DataParallel(lambda m, x, key: m(x), ADAM, replicas=2)
        found = trainer.diagnose(trainer.init(model), np.ones((4, 3)))
        self.assertEqual((found.phase, found.operation), ("forward", "sqrt"))
        self.assertStartsWith(found.where, f"in 'layers.1' at {__file__}:")

    def test_a_custom_backward_rule_is_searched_too(self):
        def backward(_, cotangent):
            return (jnp.log(-cotangent),)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), backward)
        trainer = jaxdist.DataParallel(lambda w, x, key: identity(w * x), ADAM, replicas=2)
        found = trainer.diagnose(trainer.init(1.0), np.ones(4))
        self.assertEqual((found.phase, found.operation), ("backward", "log"))
        self.assertIn(__file__, found.where)

    def test_the_replay_draws_the_steps_own_random_numbers(self):
        def draws(w, row, key):
            return w[row] * jnp.log(jax.random.uniform(key, row.shape) - 0.3)

        trainer = jaxdist.DataParallel(draws, optax.sgd(1.0), replicas=4, donate=False)
        state, rows = trainer.init(np.ones(16)), np.arange(16)
        spoilt = np.flatnonzero(np.isnan(trainer.model(trainer.step(state, rows)[0])))
        self.assertNotEmpty(spoilt)
        self.assertEqual(trainer.diagnose(state, rows).rows, tuple(spoilt))

    def test_debug_nans_names_the_operation(self):
        trainer = jaxdist.DataParallel(lambda w, x, key: (w - jnp.log(x)) ** 2, ADAM, replicas=2)
        with jax.debug_nans(True):
            state, _ = trainer.step(trainer.init(0.0), np.ones(4))
            with self.assertRaisesRegex(FloatingPointError, "encountered in log.*row 2"):
                trainer.step(state, np.array([1.0, 2.0, -1.0, 3.0]))
        self.assertEqual(trainer.step(state, np.ones(4))[0].step, 2)


if __name__ == "__main__":
    absltest.main()
