"""Each strategy against a simulation, under the trainer and in users' own steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax.sharding import Mesh, PartitionSpec

import jaxdist
from jaxdist import states
from tests import models
from tests.sync import simulation

REPLICAS = 3
BATCHES = models.mlp_batches(*[6] * 12)
OPTIMIZER = optax.sgd(simulation.RATE, momentum=simulation.MOMENTUM)


def decaying(count):
    return 0.1 * 0.6 ** jnp.float32(count)


STRATEGIES = {
    "all_reduce": jaxdist.GradAllReduce(100),
    "bfloat16": jaxdist.GradAllReduce(100, wire_dtype="bfloat16"),
    "float16": jaxdist.GradAllReduce(wire_dtype=jnp.float16),
    "sparse": jaxdist.GradAllReduce(sparse_rows={"w1": 6, "w2": 2}),
    "local_1": jaxdist.LocalSGD(),
    "local": jaxdist.LocalSGD(3, warmup_steps=2),
    "adaptive": jaxdist.AdaptiveLocalSGD(2, warmup_steps=1, max_period=4, learning_rate=decaying),
    "diloco": jaxdist.DiLoCo(5),
    "diloco_as_local": jaxdist.DiLoCo(4, outer=optax.sgd(1.0)),
    "power": jaxdist.PowerSGD(2, warmup_steps=2),
}


def optimizer(name):
    return optax.sgd(decaying, momentum=simulation.MOMENTUM) if name == "adaptive" else OPTIMIZER


@functools.cache
def expected(name):
    """Returns the weights of all replicas, stacked."""
    args = (BATCHES, REPLICAS)
    qs = STRATEGIES["power"].init(jax.device_put(models.mlp())).shared
    simulate = {
        "bfloat16": lambda: simulation.all_reduce(*args, jnp.bfloat16),
        "float16": lambda: simulation.all_reduce(*args, np.float16),
        "local": lambda: simulation.local_sgd(*args, syncs=(1, 2, 5, 8, 11)),
        "adaptive": lambda: simulation.adaptive(*args, 2, 1, 4, decaying)[0],
        "diloco": lambda: simulation.diloco(*args, 5),
        "diloco_as_local": lambda: simulation.local_sgd(*args, syncs=(4, 8, 12)),
        "power": lambda: simulation.power_sgd(*args, jax.device_get(qs), warmup=2),
    }.get(name, lambda: simulation.all_reduce(*args))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *simulate())


def tolerance(name):
    # A last-bit difference can flip the rounding to 16 bits.
    return {"bfloat16": 2e-3, "float16": 3e-4}.get(name, 5e-5)


def make(strategy, loss_fn=models.mlp_losses, optimizer=OPTIMIZER, replicas=REPLICAS):
    return jaxdist.DataParallel(loss_fn, optimizer, strategy, replicas=replicas)


class SimulationTest(parameterized.TestCase):
    @parameterized.parameters(*STRATEGIES)
    def test_trainer_matches_and_resumes_exactly(self, name):
        trainer = make(STRATEGIES[name], optimizer=optimizer(name))
        params = {**models.mlp(), "unused": np.ones((7, 7), "f4")}
        state, _ = models.train(trainer, params, BATCHES[:6])
        resumed = states.from_named(state, jax.device_get(states.to_named(state)))
        for batch in BATCHES[6:]:
            state, resumed = trainer.step(state, batch)[0], trainer.step(resumed, batch)[0]
        models.assert_identical(resumed, state)

        arrays = jax.device_get(states.to_named(state))
        np.testing.assert_array_equal(arrays["model/unused"], 1)
        if name == "power":  # The extra matrix takes other random numbers.
            trainer = make(STRATEGIES[name])
            arrays = states.to_named(models.train(trainer, models.mlp(), BATCHES)[0])
        for weight, stacked in expected(name).items():
            found = np.broadcast_to(arrays[f"model/{weight}"], stacked.shape)
            models.assert_close(found, stacked, tolerance(name))
        for leaf in jax.tree.leaves(state):
            if leaf.is_fully_replicated:
                self.assertLen({np.array(s.data).tobytes() for s in leaf.addressable_shards}, 1)

    @parameterized.parameters(
        *((name, "checked") for name in STRATEGIES if name not in ("float16", "local_1")),
        *((name, "vmap") for name in ("bfloat16", "sparse", "adaptive", "power")),
        ("all_reduce", "unchecked"),
        ("local", "pmap"),
    )
    def test_wrap_matches(self, name, mapping):
        wrapped = STRATEGIES[name].wrap(optimizer(name), "i")

        def step(params, state, batch):
            loss, grads = jax.value_and_grad(lambda p: models.mlp_losses(p, batch).mean())(params)
            updates, state = wrapped.update(grads, state, params, value=loss)
            return optax.apply_updates(params, updates), state

        if mapping == "vmap":
            mapped = jax.jit(jax.vmap(step, axis_name="i"))
        elif mapping == "pmap":
            mapped = jax.pmap(step, axis_name="i")
        else:

            def on_slices(*args):
                return jax.tree.map(lambda x: x[None], step(*jax.tree.map(lambda x: x[0], args)))

            spec, mesh = PartitionSpec("i"), Mesh(jax.devices()[:REPLICAS], "i")
            settings = {"in_specs": spec, "out_specs": spec, "check_vma": mapping == "checked"}
            mapped = jax.jit(jax.shard_map(on_slices, mesh=mesh, **settings))
        start = (models.mlp(), wrapped.init(models.mlp()))
        params, state = jax.tree.map(lambda x: np.stack([x] * REPLICAS), start)
        for batch in BATCHES:
            parts = jax.tree.map(lambda x: x.reshape(REPLICAS, 2, -1), batch)
            params, state = jax.device_get(mapped(params, state, parts))
        models.assert_close(params, expected(name), tolerance(name))


class WrapTest(parameterized.TestCase):
    def checked_step(self, strategy, cast):
        wrapped = strategy.wrap(optax.sgd(1.0), "i")

        def step(w, x):
            own = jax.lax.pcast(w, "i", to="varying") if cast else w
            grads = jax.grad(lambda w: (x @ w["w"]).mean())(own)
            return wrapped.update(grads, wrapped.init(w))[0]

        mesh, whole = Mesh(jax.devices()[:2], "i"), PartitionSpec()
        mapped = jax.shard_map(
            step, mesh=mesh, in_specs=(whole, PartitionSpec("i")), out_specs=whole
        )
        return jax.jit(mapped)({"w": np.zeros(2)}, np.array([[1.0, 0], [3, 0]]))["w"]

    @parameterized.parameters(
        jaxdist.GradAllReduce(wire_dtype="bfloat16"), jaxdist.GradAllReduce(sparse_rows={"w": 1})
    )
    def test_updates_are_typed_as_shared(self, strategy):
        np.testing.assert_array_equal(self.checked_step(strategy, cast=True), [-2, 0])

    def test_gradients_that_jax_has_summed_are_refused(self):
        with self.assertRaisesRegex(ValueError, "'w' does not vary over 'i'.*lax.pcast"):
            self.checked_step(jaxdist.GradAllReduce(), cast=False)

    @parameterized.parameters(
        (jaxdist.LocalSGD(), (), r"update\(grads, state, params\)"),
        (jaxdist.AdaptiveLocalSGD(), (1.0,), "value=loss"),
    )
    def test_missing_arguments(self, strategy, args, message):
        wrapped = strategy.wrap(optax.sgd(1.0), "i")
        with self.assertRaisesRegex(ValueError, message):
            jax.vmap(lambda g: wrapped.update(g, wrapped.init(g), *args), axis_name="i")(np.ones(2))


class LocalStrategiesTest(parameterized.TestCase):
    def test_period_one_equals_all_reduce_on_short_batches(self):
        batches = models.mlp_batches(9, 7, 2)
        trainer = make(jaxdist.LocalSGD())
        state, losses = models.train(trainer, models.mlp(), batches)
        oracle = models.on_one_device(OPTIMIZER, models.mlp(), batches)
        models.assert_close((trainer.model(state), losses), oracle)

    def test_diloco_outer_step(self):
        strategy = jaxdist.DiLoCo(1, outer=optax.sgd(0.7, momentum=0.9, nesterov=True))
        trainer = make(strategy, lambda p, x, key: p * x, optax.sgd(1.0), replicas=2)
        state, _ = models.train(trainer, 1.0, [np.array([0.2, 0.4])])
        models.assert_close(trainer.model(state), 0.601)

    def test_between_syncs(self):
        def loss_fn(model, x, key, *, train):
            changed = {**model, "last": x[0]} if train else None
            return jaxdist.Loss(model["w"] ** 2 * x, model=changed)

        options = {"replicas": 2, "trainable": lambda n: n == "w", "batch_view": "per_replica"}
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.5), jaxdist.LocalSGD(2), **options)
        rows = np.array([0.0, 1.0])
        state, _ = models.train(trainer, {"w": 1.0, "last": 0.0}, [rows])
        self.assertCountEqual(jaxdist.check_drift(state).differences, ["w", "last"])
        self.assertEqual({c.conditional for c in trainer.program(state, rows).collectives}, {True})
        self.assertEqual(trainer.model(state), {"w": 0.5, "last": 0.5})
        self.assertEqual(trainer.evaluate(state, [np.ones(2)])["loss"], 0.25)
        synchronized = trainer.synchronize(state)
        self.assertTrue(jaxdist.check_drift(synchronized))
        self.assertEqual(trainer.model(synchronized), {"w": 0.5, "last": 0.5})
        self.assertTrue(jaxdist.check_drift(trainer.step(state, rows)[0]))

    def test_another_replica_count_starts_from_the_mean(self):
        state, _ = models.train(make(jaxdist.LocalSGD(5)), models.mlp(), BATCHES[:2])
        stored = jax.device_get(states.to_named(state))
        template = make(jaxdist.LocalSGD(5), replicas=2).init(models.mlp())
        restored = states.to_named(states.from_named(template, stored))
        for name in ("model/w1", "optimizer/0.trace.w1"):
            models.assert_close(restored[name], np.stack([stored[name].mean(axis=0)] * 2))

    @parameterized.named_parameters(
        ("rising_loss", lambda t: t**2, lambda count: 1.0, [1, 2, 4, 8]),
        ("negative_loss", lambda t: -t, lambda count: 1.0, range(1, 10)),
        ("rate_from_zero", lambda t: 1, lambda count: 1.0 * count, range(1, 10)),
        ("rate_to_zero", lambda t: 1, lambda count: 1.0 * (count < 1), [1, 2, 7]),
    )
    def test_adaptive_period(self, loss, schedule, syncs):
        def loss_fn(model, x, key):
            return jaxdist.Loss(x[:, 0], model={**model, "replica": x[0, 1]})

        injected = optax.inject_hyperparams(optax.sgd)(schedule)
        strategy = jaxdist.AdaptiveLocalSGD(max_period=5)
        options = {"replicas": 2, "trainable": lambda n: n == "w", "batch_view": "per_replica"}
        trainer = jaxdist.DataParallel(loss_fn, injected, strategy, **options)
        state, seen = trainer.init({"replica": 0.0, "w": 0.0}), []
        for t in range(1, 10):
            state, _ = trainer.step(state, np.array([[loss(t), 0.0], [loss(t), 1.0]]))
            seen += [t] * jaxdist.check_drift(state).ok
        self.assertEqual(seen, list(syncs))


class CompressionTest(parameterized.TestCase):
    def linear(self, strategy, optimizer=None, replicas=2):
        """Returns a trainer whose gradient is the mean of its rows."""
        loss_fn = lambda w, x, key: (w * x).sum(axis=range(1, x.ndim))  # noqa: E731
        return make(strategy, loss_fn, optimizer or optax.sgd(1.0), replicas)

    def test_power_sgd_is_the_same_on_one_replica(self):
        trainers = [make(jaxdist.PowerSGD(1), replicas=n) for n in (1, 3)]
        models.assert_close(*(t.model(models.train(t, models.mlp(), BATCHES)[0]) for t in trainers))

    def test_power_iteration_finds_the_best_approximation(self):
        matrix = np.random.default_rng(0).normal(size=(12, 9)) * np.array([9, 5] + [1] * 7)
        u, s, vt = np.linalg.svd(matrix)
        strategy, grads = jaxdist.PowerSGD(2), {"w": jnp.asarray(matrix.reshape(2, 6, 9))}

        def iterate(state):  # Without the error, which would change the matrix.
            exchange = jaxdist.Exchange(axis_name="i", step=jnp.int32(1))
            means, _, new = strategy.reduce_gradients(grads, {}, state, exchange)
            return jaxdist.StrategyState(new.shared, state.per_replica), means["w"]

        def run(_):
            return jax.lax.scan(lambda s, _: iterate(s), strategy.init(grads), length=20)[1][-1]

        result = jax.vmap(run, axis_name="i")(np.ones(1)).reshape(12, 9)
        models.assert_close(result, u[:, :2] * s[:2] @ vt[:2], 1e-3)

    @parameterized.parameters(0.0, np.nan)
    def test_power_sgd_recovers_from_a_gradient_of(self, value):
        trainer = self.linear(jaxdist.PowerSGD(1), optax.apply_if_finite(optax.sgd(1.0), 5))
        grad = np.outer(np.arange(6), np.arange(5) - 2.0)
        batches = [np.full((2, 6, 5), value), np.stack([grad] * 2)]
        models.assert_close(trainer.model(models.train(trainer, grad, batches)[0]), 0 * grad, 1e-4)

    @parameterized.parameters(0, 3, 4, 20)
    def test_sparse_rows_are_exact_however_many_are_touched(self, touched):
        rng = np.random.default_rng(touched)
        grads = np.zeros((2, 20, 2, 3), "f4")
        grads[0, [0, 19]] = 1
        grads[1, rng.permutation(20)[:touched]] = rng.normal(size=(touched, 2, 3))
        trainer = self.linear(jaxdist.GradAllReduce(sparse_rows={"value": 3}))
        state, _ = models.train(trainer, np.zeros((20, 2, 3)), [grads])
        models.assert_close(trainer.model(state), -grads.mean(axis=0))

    def test_a_narrow_wire_sums_wide_and_keeps_the_loss_exact(self):
        trainer = self.linear(jaxdist.GradAllReduce(wire_dtype="float16"), replicas=4)
        state, losses = models.train(trainer, np.full(1, 1 + 2**-15), [np.full((4, 1), 2.0**15)])
        self.assertEqual(losses, [2**15 + 1])
        models.assert_close(trainer.model(state), np.array([1 - 2.0**15]))

    @parameterized.parameters(
        (jaxdist.GradAllReduce(), 1, 4 * 100 * 60 + 8),
        (jaxdist.GradAllReduce(wire_dtype="bfloat16"), 2, 2 * 100 * 60 + 8),
        (jaxdist.GradAllReduce(sparse_rows={"value": 5}), 2, 5 * (4 + 4 * 60) + 12),
        (jaxdist.LocalSGD(8, warmup_steps=3), 1 / 8, 4 * 100 * 60 / 8),
        (jaxdist.DiLoCo(10, wire_dtype="bfloat16"), 2 / 10, 2 * 100 * 60 / 10),
        (jaxdist.PowerSGD(2, warmup_steps=3), 2, 4 * 2 * (100 + 60) + 8),
    )
    def test_traffic(self, strategy, messages, nbytes):
        trainer = self.linear(strategy)
        traffic = trainer.traffic(trainer.init(np.zeros((100, 60))), np.zeros((2, 100, 60)))
        self.assertAlmostEqual(traffic.messages_per_step, messages)
        self.assertAlmostEqual(traffic.bytes_per_step, nbytes)
        self.assertIn(": value", str(traffic))


class SettingsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: jaxdist.LocalSGD(0), ValueError, "period must be at least 1"),
        (lambda: jaxdist.LocalSGD(2.5), TypeError, "period must be an int"),
        (lambda: jaxdist.LocalSGD(warmup_steps=-1), ValueError, "warmup_steps must be at least 0"),
        (lambda: jaxdist.AdaptiveLocalSGD(20), ValueError, "max_period.*at least 20"),
        (lambda: jaxdist.DiLoCo(2, outer=0.7), TypeError, "outer must be an optax optimizer"),
        (lambda: jaxdist.PowerSGD(0), ValueError, "rank must be at least 1"),
        (lambda: jaxdist.GradAllReduce(-1), ValueError, "bucket_bytes must be at least 0"),
        (lambda: jaxdist.GradAllReduce(wire_dtype="int8"), ValueError, "'bfloat16', 'float16'"),
        (lambda: jaxdist.GradAllReduce(wire_dtype="half?"), ValueError, "'bfloat16', 'float16'"),
        (lambda: jaxdist.GradAllReduce(sparse_rows={"w": 0}), ValueError, r"\['w'\] must be at"),
    )
    def test_bad_settings(self, build, error, message):
        with self.assertRaisesRegex(error, message):
            build()

    def test_strategies_are_values(self):
        def build():
            return jaxdist.GradAllReduce([1, 2], wire_dtype="bfloat16", sparse_rows={"w": 2})

        self.assertLen({build(), build(), jaxdist.GradAllReduce()}, 2)
        self.assertEqual(repr(STRATEGIES["diloco_as_local"]), "DiLoCo(period=4, outer=...)")

    @parameterized.parameters("bfloat16", "sparse", "adaptive", "diloco", "power")
    def test_steps_trace_under_strict_promotion(self, name):
        trainer = make(STRATEGIES[name], lambda p, x, key: x @ p["w1"] @ p["w2"])
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            traffic = trainer.traffic(trainer.init(models.mlp()), BATCHES[0]["x"])
        self.assertNotEmpty(traffic.buckets)

    def test_a_strategy_that_drops_its_riders_is_refused(self):
        class Careless(jaxdist.Strategy):
            def reduce_gradients(self, grads, riders, state, exchange):
                return jax.lax.pmean(grads, exchange.axis_name), riders, state

        with self.assertRaisesRegex(ValueError, "Careless.reduce_gradients must also average"):
            models.train(make(Careless()), models.mlp(), BATCHES)


if __name__ == "__main__":
    absltest.main()
