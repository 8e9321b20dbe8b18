"""Syncs in fragments, with a delay and in integers, against a simulation and by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import Mesh, PartitionSpec

import jaxdist
from jaxdist import states
from tests import models
from tests.sync import simulation

REPLICAS = 3
BATCHES = models.mlp_batches(*[6] * 14)
OPTIMIZER = optax.sgd(simulation.RATE, momentum=simulation.MOMENTUM)
STRATEGIES = {
    "fragments": jaxdist.LocalSGD(5, fragments=2),
    "delay": jaxdist.LocalSGD(3, delay=2, warmup_steps=2),
    "int8": jaxdist.LocalSGD(3, wire_dtype="int8"),
    "bfloat16": jaxdist.DiLoCo(3, delay=1, wire_dtype="bfloat16"),
    "all": jaxdist.DiLoCo(4, fragments=2, delay=3, wire_dtype=jnp.int4),
}


def simulated(strategy, batches=BATCHES, replicas=REPLICAS):
    """Returns the weights of all replicas, stacked."""
    wire = getattr(strategy.wire_dtype, "name", None)
    settings = (strategy.period, strategy.fragments, strategy.delay, wire)
    outer = simulation.default_outer if isinstance(strategy, jaxdist.DiLoCo) else None
    warmup = getattr(strategy, "warmup_steps", 0)
    weights = simulation.streamed(batches, replicas, *settings, outer, warmup)
    return jax.tree.map(lambda *arrays: np.stack(arrays), *weights)


def weights_of(state):
    named = jax.device_get(states.to_named(state))
    return {
        name.removeprefix("model/"): x for name, x in named.items() if name.startswith("model/")
    }


def linear(strategy, replicas=2, **options):
    """Returns a trainer that moves a replica's weights by minus its row."""

    def loss_fn(w, x, key):
        return (w * x).real.sum(axis=range(1, x.ndim))

    return jaxdist.DataParallel(loss_fn, optax.sgd(1.0), strategy, replicas=replicas, **options)


class SimulationTest(parameterized.TestCase):
    @parameterized.parameters(*STRATEGIES)
    def test_trainer_matches_and_resumes_exactly_from_every_step(self, name):
        strategy = STRATEGIES[name]
        trainer = jaxdist.DataParallel(models.mlp_losses, OPTIMIZER, strategy, replicas=REPLICAS)
        state, broken = trainer.init(models.mlp()), trainer.init(models.mlp())
        for batch in BATCHES:
            stored = jax.device_get(states.to_named(broken))
            broken = trainer.step(states.from_named(broken, stored), batch)[0]
            state = trainer.step(state, batch)[0]
        models.assert_identical(broken, state)
        # A last-bit difference can flip the rounding to 16 bits.
        tolerance = 1e-3 if name == "bfloat16" else 5e-5
        models.assert_close(weights_of(state), simulated(strategy), tolerance)

    @parameterized.parameters("delay", "all")
    def test_wrap_matches(self, name):
        wrapped = STRATEGIES[name].wrap(OPTIMIZER, "i")

        def step(*args):
            params, state, batch = jax.tree.map(lambda x: x[0], args)
            grads = jax.grad(lambda p: models.mlp_losses(p, batch).mean())(params)
            updates, state = wrapped.update(grads, state, params)
            return jax.tree.map(lambda x: x[None], (optax.apply_updates(params, updates), state))

        spec, mesh = PartitionSpec("i"), Mesh(jax.devices()[:REPLICAS], "i")
        mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec))
        start = (models.mlp(), wrapped.init(models.mlp()))
        params, state = jax.tree.map(lambda x: np.stack([x] * REPLICAS), start)
        for batch in BATCHES:
            parts = jax.tree.map(lambda x: x.reshape(REPLICAS, 2, -1), batch)
            params, state = jax.device_get(mapped(params, state, parts))
        models.assert_close(params, simulated(STRATEGIES[name]), 5e-5)


class WireTest(parameterized.TestCase):
    @parameterized.parameters(0, 1)
    def test_what_rounding_keeps_back_arrives_later(self, delay):
        """A move of a hundredth of its block's largest rounds to nothing in 4 bits."""
        moves = np.random.default_rng(0).uniform(0.005, 0.015, (3, 200)).astype("f4")
        moves[:, ::64] = 1
        trainer = linear(jaxdist.LocalSGD(2, delay=delay, wire_dtype="int4"), replicas=3)
        state, _ = models.train(trainer, np.zeros(200), [moves] * 200)
        error = trainer.model(state) + 200 * moves.mean(axis=0)
        self.assertLess(np.abs(error).max(), 0.5)  # Of about 2.
        self.assertEqual(jaxdist.check_drift(state).ok, not delay)

    def test_weights_of_every_type_and_size_have_their_own_scales(self):
        model = {
            "large": np.zeros(70, "f4"),
            "tiny": np.zeros((), "f4"),
            "narrow": np.zeros(3, jnp.bfloat16),
            "complex": np.zeros(2, "c8"),
            "empty": np.zeros((0, 2), "f4"),
            "unused": np.ones(5, "f4"),
        }
        rates = {"large": 1e20, "tiny": 1e-20, "narrow": 1.0, "complex": 1 + 2j}

        def loss_fn(model, x, key):
            return x * sum((model[n] * rate).real.sum().astype("f4") for n, rate in rates.items())

        strategy = jaxdist.LocalSGD(2, delay=1, wire_dtype="int8")
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(1.0), strategy, replicas=2)
        state, _ = models.train(trainer, model, [np.array([1.0, 3.0]), np.zeros(2), np.zeros(2)])
        found = weights_of(state)
        for name, rate in rates.items():
            np.testing.assert_allclose(found[name].astype(complex), -2 * np.conj(rate), rtol=0.01)
        np.testing.assert_array_equal(found["unused"], 1)

    @parameterized.parameters(0, 1)
    def test_a_weight_that_is_not_finite_stays_so(self, delay):
        moves = np.ones((2, 130), "f4")
        moves[1, 5], moves[0, 70] = np.nan, np.inf
        trainer = linear(jaxdist.LocalSGD(2, delay=delay, wire_dtype="int4"))
        state, _ = models.train(trainer, np.zeros(130), [moves] * (2 + delay))
        found = np.isfinite(weights_of(state)["value"][:, [5, 70, 129]])
        self.assertEqual(found.tolist(), [[False, False, True]] * 2)

    @parameterized.parameters((None, 32), ("bfloat16", 16), ("int8", 8.25), ("int4", 4.25))
    def test_traffic_and_its_peak(self, wire_dtype, bits):
        trainer = linear(jaxdist.DiLoCo(8, fragments=4, delay=2, wire_dtype=wire_dtype))
        traffic = trainer.traffic(trainer.init(np.zeros((64, 128))), np.zeros((2, 64, 128)))
        sizes = [bucket.nbytes for bucket in traffic.buckets]
        np.testing.assert_allclose(sizes, [64 * 128 / 4 * bits / 8] * 4, atol=16)
        self.assertAlmostEqual(traffic.bytes_per_step, sum(sizes) / 8)
        self.assertEqual(traffic.messages_per_step, 1)


class UnderWayTest(parameterized.TestCase):
    """Replicas at -1 and -3 have sent their weights, which arrive after two more steps."""

    STILL = np.zeros(2)

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.trainer = linear(jaxdist.DiLoCo(3, delay=2), donate=False)
        cls.state, _ = models.train(cls.trainer, 0.0, [cls.STILL] * 2 + [np.array([1.0, 3.0])])

    def after(self, state, *batches, trainer=None):
        for batch in batches:
            state, _ = (trainer or self.trainer).step(state, batch)
        return weights_of(state)["value"].tolist()

    def test_the_steps_taken_meanwhile_are_kept_and_the_state_can_be_used_again(self):
        moves = np.array([10.0, 20.0])
        self.assertEqual(self.after(self.state, moves), [-11, -23])
        self.assertEqual(self.after(self.state, moves, self.STILL), [-12, -22])

    def test_with_model_is_not_undone(self):
        state = self.trainer.with_model(self.state, 7.0)
        self.assertEqual(self.after(state, *[self.STILL] * 6), [7, 7])

    def test_synchronize_is_not_undone(self):
        state = self.trainer.synchronize(self.state)
        self.assertEqual(self.after(state, self.STILL, self.STILL), [-2, -2])

    @parameterized.parameters(1, 3)
    def test_on_another_number_of_replicas(self, replicas):
        trainer = linear(self.trainer.strategy, replicas)
        state = states.from_named(trainer.init(0.0), jax.device_get(states.to_named(self.state)))
        found = self.after(state, *[np.ones(3)] * 2, trainer=trainer)
        self.assertEqual(found, [-4] * replicas)

    def test_a_subclass_keeps_its_hook(self):
        @dataclasses.dataclass(frozen=True)
        class Clipped(jaxdist.LocalSGD):
            def sync_parameters(self, params, *args):
                return super().sync_parameters(jax.tree.map(jnp.sign, params), *args)

        trainer = linear(Clipped(2, delay=1))
        moves = [np.array([5.0, -5.0]), self.STILL, self.STILL]
        self.assertEqual(self.after(trainer.init(0.0), *moves[:2], trainer=trainer), [-1, 1])
        self.assertEqual(self.after(trainer.init(0.0), *moves, trainer=trainer), [0, 0])


class RidersTest(parameterized.TestCase):
    @parameterized.parameters(0, 1)
    def test_statistics_and_token_weights_are_synced_once_a_period(self, delay):
        def loss_fn(model, tokens, key):
            changed = {**model, "last": tokens[0]}
            return jaxdist.Loss(model["w"] * jnp.ones_like(tokens), weights=tokens, model=changed)

        strategy = jaxdist.LocalSGD(4, fragments=2, delay=delay, wire_dtype="int8")
        options = {"replicas": 2, "trainable": lambda n: n == "w", "batch_view": "per_replica"}
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(1.0), strategy, **options)
        tokens = np.array([1.0, 3.0])
        state, _ = models.train(trainer, {"w": 0.0, "last": 0.0}, [tokens] * (4 + delay))
        before = weights_of(state)
        self.assertEqual(before["last"].tolist(), [2, 2])
        after = weights_of(trainer.step(state, tokens)[0])
        models.assert_close(before["w"] - after["w"], tokens / tokens.mean())


class DefaultOuterStepTest(parameterized.TestCase):
    def errors(self, strategy, rate, steps):
        """Returns the distance to the optimum after each step, from 1. Rows are noiseless."""
        wrapped = strategy.wrap(optax.sgd(rate), "i")

        def step(carry, _):
            updates, state = wrapped.update(carry[0], carry[1], carry[0])
            return (carry[0] + updates, state), carry[0] + updates

        def run(w):
            return jax.lax.scan(step, (w, wrapped.init(w)), length=steps)[1]

        return np.asarray(jax.vmap(run, axis_name="i")(np.ones(2, "f4"))[0])

    @parameterized.parameters(0, 20)
    def test_a_problem_that_one_period_solves_stays_solved(self, delay):
        errors = self.errors(jaxdist.DiLoCo(25, delay=delay), 0.2, 25 * 200)
        self.assertLess(np.abs(errors[24:]).max(), 0.01)

    def test_a_long_run_gains_what_full_momentum_gains(self):
        full = jaxdist.DiLoCo(5, outer=optax.sgd(0.7, momentum=0.9, nesterov=True))
        strategies = (jaxdist.DiLoCo(5), full, jaxdist.LocalSGD(5))
        ours, theirs, plain = (np.argmax(self.errors(s, 1e-4, 25_000) < 0.1) for s in strategies)
        self.assertLess(ours, 1.1 * theirs)
        self.assertLess(ours, plain / 5)


class SettingsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: jaxdist.LocalSGD(4, delay=4), "delay is 4.*period is 4"),
        (lambda: jaxdist.DiLoCo(4, delay=-1), "delay must be at least 0"),
        (lambda: jaxdist.DiLoCo(4, fragments=5), "fragments is 5.*period is 4"),
        (lambda: jaxdist.LocalSGD(4, fragments=0), "fragments must be at least 1"),
        (lambda: jaxdist.LocalSGD(4, wire_dtype="int2"), "'int8', 'int4' or None"),
        (lambda: jaxdist.GradAllReduce(wire_dtype="int4"), "Only LocalSGD and DiLoCo"),
        (lambda: jaxdist.DiLoCo(4, outer_momentum=1.5), "outer_momentum must be from 0 to 1"),
        (lambda: jaxdist.DiLoCo(4, outer=optax.sgd(1), outer_momentum=0), "leave out `outer`"),
    )
    def test_bad_settings(self, build, message):
        with self.assertRaisesRegex(ValueError, message):
            build()

    @pytest.mark.slow
    def test_more_fragments_than_numbers_under_strict_promotion(self):
        trainer = linear(jaxdist.DiLoCo(3, fragments=3, delay=1, wire_dtype="int8"))
        batches = [np.array([1.0, 3.0], "f4")] + [np.zeros(2, "f4")] * 3
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            state, _ = models.train(trainer, 0.0, batches)
        models.assert_close(weights_of(state)["value"], np.array([-2.0, -2.0]), 0.01)


if __name__ == "__main__":
    absltest.main()
