"""Batches, metrics, compilation and errors of the trainer."""

import collections
import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax.training.train_state import TrainState

import jaxdist
from jaxdist import platforms
from tests import models


def make(loss_fn=models.mlp_losses, strategy=None, replicas=4, **settings):
    return jaxdist.DataParallel(loss_fn, optax.sgd(0.1), strategy, replicas=replicas, **settings)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


class BatchesTest(parameterized.TestCase):
    @parameterized.parameters("numpy", "jax", "local", "prefetched")
    def test_short_batches_compile_nothing_new(self, form):
        batches, traces = models.mlp_batches(32, 32, 32, 7, 3), []
        trainer = make(lambda p, batch, key: traces.append(1) or models.mlp_losses(p, batch))
        given = {
            "numpy": lambda: batches,
            "jax": lambda: jax.device_put(batches),
            "local": lambda: map(trainer.local_batch, batches),
            "prefetched": lambda: trainer.prefetch(batches),
        }[form]()
        given = iter(given)
        state, _ = trainer.step(trainer.init(models.mlp()), next(given))
        traces.clear()
        with compilations() as events:
            for batch in given:
                state, _ = trainer.step(state, batch)
        self.assertEqual((len(events), len(traces)), (0, 2))  # The proof traces each new size.
        expected, _ = models.on_one_device(optax.sgd(0.1), models.mlp(), batches)
        models.assert_close(trainer.model(state), expected)

    def test_padding_repeats_real_rows(self):
        trainer = make(lambda p, x, key: jnp.log(p * x))  # A row of zeros would give NaN.
        state, _ = models.train(trainer, 2.0, [np.array([1.0, 2.0, 3.0])])
        models.assert_close(trainer.model(state), 1.95)

    def test_a_batch_may_be_overwritten_at_once(self):
        trainer, rows = make(lambda p, x, key: p * x), np.zeros(4096, np.float32)
        state = trainer.init(0.0)
        for value in range(20):
            rows[:] = value
            state, _ = trainer.step(state, rows)
        models.assert_close(trainer.model(state), -19.0)

    def test_a_long_loop_that_never_waits_ends(self):
        trainer = make(lambda p, x, key: p * x, replicas=8)
        state = trainer.init(0.0)
        for _ in range(400):
            state, _ = trainer.step(state, np.ones(8))
        models.assert_close(trainer.model(state), -40.0)

    def test_keys_in_a_batch_and_a_mesh_of_the_caller(self):
        keys = jax.random.split(jax.random.key(0), 3)
        trainer = make(lambda p, keys, key: p * jax.vmap(jax.random.uniform)(keys))
        expected = jax.vmap(jax.random.uniform)(keys).mean()
        models.assert_close(models.train(trainer, 1.0, [keys])[1], [expected])
        with jax.set_mesh(jax.make_mesh((2,), ("other",))):
            trainer = make()
            state, losses = models.train(trainer, models.mlp(), models.mlp_batches(4))
            trained = jax.device_get(trainer.model(state))
        expected = models.on_one_device(optax.sgd(0.1), models.mlp(), models.mlp_batches(4))
        models.assert_close((trained, losses), expected)

    def test_a_scalar_loss_is_never_padded(self):
        trainer = make(lambda p, batch, key: models.mlp_losses(p, batch).mean())
        batches = models.mlp_batches(16, 8)
        state, losses = models.train(trainer, models.mlp(), batches)
        expected = models.on_one_device(optax.sgd(0.1), models.mlp(), batches)
        models.assert_close((trainer.model(state), losses), expected)
        every_row = np.concatenate([models.mlp_losses(expected[0], batch) for batch in batches])
        models.assert_close(trainer.evaluate(state, batches)["loss"], every_row.mean())
        views = [trainer.explain(state, batch).view for batch in models.mlp_batches(8, 7)]
        self.assertEqual(views, ["per_replica", "whole"])

    def test_any_number_of_lengths_compiles_once_each(self):
        trainer = make(lambda w, x, key: (x - w).sum(axis=1), replicas=1)
        state, batches = trainer.init(0.0), [np.ones((2, length)) for length in range(1, 35)]
        for expected in (len(batches), 0):
            with compilations() as events:
                for batch in batches:
                    state, _ = trainer.step(state, batch)
            self.assertLen(events, expected)

    @parameterized.parameters("auto", "whole", "per_replica")
    def test_a_mapping_with_scalars_and_foreign_arrays(self, view):
        class Foreign:  # Such as a torch tensor.
            shape = (5,)

            def __array__(self, dtype=None, copy=None):
                return np.arange(5)

        trainer = make(lambda w, b, key: w * b["x"] * b["rate"] + b["inner"]["n"], batch_view=view)
        batch = collections.UserDict(x=Foreign(), rate=0.5, inner=collections.UserDict(n=3))
        state, losses = models.train(trainer, 1.0, [batch, trainer.local_batch(batch)])
        models.assert_close((losses, trainer.model(state)), ([4.0, 3.9], 0.8))

    @parameterized.parameters(
        ({"x": np.ones(4), "y": np.ones(3)}, ValueError, r"batch\['y'\] has 3 rows.* 4.*unsplit"),
        ({"x": [0.1, 0.2]}, ValueError, "holds no arrays with a leading axis"),
        ({"x": np.array(["a", "b"])}, TypeError, r"batch\['x'\] holds <U1, not numbers"),
        ({"id": np.array([1, 2**40])}, ValueError, r"\['id'\] holds 1099511627776.*fit int32"),
        ({"x": np.ones(0)}, ValueError, "no rows"),
    )
    def test_bad_batches(self, batch, error, message):
        trainer = make()
        with self.assertRaisesRegex(error, message):
            trainer.step(trainer.init(models.mlp()), batch)


class MetricsTest(parameterized.TestCase):
    @parameterized.product(sizes=((9,), (4, 4, 1), (2, 0, 7)), local=(False, True))
    def test_evaluate_counts_each_row_once(self, sizes, local):
        def loss_fn(p, x, key):
            return jaxdist.Loss(x, metrics={"big": x > 5, "odd": (x, x % 2)})

        trainer = make(loss_fn, replicas=2)
        batches = np.split(np.arange(9.0), np.cumsum(sizes)[:-1])
        scores = trainer.evaluate(
            trainer.init(0.0), map(trainer.local_batch, batches) if local else batches
        )
        models.assert_close(scores, {"loss": 4.0, "big": 1 / 3, "odd": 4.0})

    def test_weights_are_summed_after_broadcasting(self):
        values, rows = np.arange(12.0).reshape(3, 4), np.array([[1.0], [0.0], [3.0]])
        columns = np.array([[1.0, 0, 0, 1]])

        def loss_fn(p, batch, key):
            masked = jnp.where(batch[1] == 0, jnp.inf, batch[0])
            return jaxdist.Loss(masked, batch[1], {"c": (batch[0], columns), "s": (batch[0], 2)})

        trainer = make(loss_fn, replicas=2)
        _, metrics = trainer.step(trainer.init(0.0), (values, rows))
        models.assert_close(metrics, {"loss": (1.5 + 3 * 9.5) / 4, "c": 5.5, "s": 5.5})

    @parameterized.parameters(
        (lambda x: (x, {}), TypeError, "The loss holds a tuple"),
        (lambda x: jaxdist.Loss(x, x[:, 0]), ValueError, r"its weights have shape \(8,\)"),
        (lambda x: jaxdist.Loss(x, metrics={"loss": x}), ValueError, "named 'loss'"),
        (lambda x: jaxdist.Loss(x, model={"v": x}), ValueError, "Loss.model has 'v'"),
        (lambda x: jaxdist.Loss(x, model={"n": 2}), ValueError, "Loss.model has 'n'"),
        (lambda x: jaxdist.Loss(x, model={"w": x}), ValueError, "changes 'w' from float32"),
    )
    def test_bad_results(self, result, error, message):
        trainer = make(lambda p, x, key: result(x))
        with self.assertRaisesRegex(error, message):
            trainer.step(trainer.init({"w": 0.0, "n": 1}), np.ones((8, 3)))


class LoweredStepTest(parameterized.TestCase):
    @parameterized.parameters(
        (None, 1, [(101 + 2) * 4]),
        (None, 4, [(101 + 2) * 4]),
        (0, 1, [5 * 4, 40 * 4, 8 * 4, (48 + 2) * 4]),
        ([20, 170], 1, [5 * 4, 48 * 4, (48 + 2) * 4]),
    )
    def test_one_operand_for_each_bucket_in_backward_order(self, limits, micro_batches, nbytes):
        trainer = make(strategy=jaxdist.GradAllReduce(limits), micro_batches=micro_batches)
        state, (batch,) = trainer.init(models.mlp()), models.mlp_batches(16)
        collectives = trainer.program(state, batch).collectives
        self.assertEqual([c.nbytes for c in collectives], nbytes)  # Two sums ride in the last.
        self.assertEqual({(c.kind, c.conditional) for c in collectives}, {("all_reduce", False)})
        self.assertEqual(str(trainer.jaxpr(state, batch)).count("psum"), len(nbytes))
        traffic = trainer.traffic(state, batch)
        self.assertEqual([b.nbytes for b in traffic.buckets], [1.5 * n for n in nbytes])

    def test_backward_order_is_found_inside_jitted_functions(self):
        @jax.jit
        def chain(p, x, key):
            return jnp.sin(jnp.sin(jnp.sin(x * p["b"]) * p["c"]) * p["a"])

        trainer = make(chain, jaxdist.GradAllReduce(0))
        traffic = trainer.traffic(trainer.init(dict.fromkeys("abc", 1.0)), np.ones(4))
        self.assertEqual([bucket.names for bucket in traffic.buckets], [("a",), ("c",), ("b",)])

    @parameterized.parameters("cuda", "tpu")
    def test_buckets_survive_lowering_for_accelerators(self, platform):
        trainer = make(strategy=jaxdist.GradAllReduce(0))
        state, (batch,) = trainer.init(models.mlp()), models.mlp_batches(16)
        program = jaxdist.Program.from_jaxpr(trainer.jaxpr(state, batch), platforms=[platform])
        self.assertLen(program.collectives, 4)
        # The first bucket leaves without waiting for the gradient of the first layer.
        ancestors = set(next(op for op in program.ops if op.type == "all_reduce").inputs)
        products = 0
        for op in reversed(program.ops):
            if ancestors & set(op.outputs):
                ancestors |= set(op.inputs)
                products += op.type == "dot_general"
        self.assertEqual(products, 2)

    def test_xla_knows_the_gpu_options(self):
        for tuning in ("buckets", "sharded", "plain"):
            options = platforms.platform_named("gpu").compiler_options(tuning)
            self.assertIs(options["xla_gpu_shard_autotuning"], False)  # One rank may compile alone.
            self.assertEqual(jax.jit(jnp.negative).lower(1.0).compile(options)(1.0), -1.0)

    def test_small_weights_share_buffers(self):
        params = {f"w{i}": np.ones(3, "f4") for i in range(50)}
        trainer = jaxdist.DataParallel(lambda p, x, key: x, optax.adamw(0.1), replicas=2)
        self.assertLen(jax.tree.leaves(trainer.init(params)), 6)  # Two counts and a seed besides.


class StateTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_donation(self, donate):
        trainer, (batch,) = make(donate=donate), models.mlp_batches(4)
        given = jax.device_put(models.mlp())
        state = trainer.init(given)
        copy = trainer.model(state)
        trainer.step(state, batch)
        models.assert_identical((given, copy), (models.mlp(), models.mlp()))
        self.assertEqual({leaf.is_deleted() for leaf in jax.tree.leaves(state)}, {donate})
        if donate:
            with self.assertRaisesRegex(RuntimeError, "was donated.*donate=False"):
                trainer.step(state, batch)

    def test_state_is_a_pytree_that_equal_trainers_share(self):
        batches = models.mlp_batches(4, 4)
        state, _ = models.train(make(), models.mlp(), batches[:1])
        copied, _ = make().step(jax.device_get(state), batches[1])
        self.assertEqual(
            repr(copied), "TrainState(step=2, trained=101 numbers in 4 weights, replicas=4)"
        )
        models.assert_identical(copied, models.train(make(), models.mlp(), batches)[0])
        with self.assertRaisesRegex(ValueError, "a trainer with other replicas"):
            make(replicas=2).step(state, batches[1])

    @parameterized.parameters(
        ({"micro_batches": 0}, ValueError, "micro_batches must be at least 1"),
        ({"strategy": jaxdist.LocalSGD}, TypeError, "an instance of a Strategy"),
        ({"trainable": ["w"]}, TypeError, "function of a weight's dotted name"),
        ({"strategy": jaxdist.DiLoCo(2), "shard_optimizer": True}, ValueError, "cannot work"),
        ({"strategy": jaxdist.GradAllReduce(sparse_rows={"w": 4})}, ValueError, "'w'.*'w2'"),
    )
    def test_bad_settings_raise_before_any_step(self, settings, error, message):
        with self.assertRaisesRegex(error, message):
            make(**settings).init(models.mlp())

    @parameterized.named_parameters(
        ("line_search", optax.lbfgs(), TypeError, "line search"),
        ("dp_sgd", optax.contrib.dpsgd(0.1, 1.0, 0.0, 0), ValueError, r"update of 'w' has shape"),
    )
    def test_optimizers_that_need_more_than_the_mean_are_refused(self, optimizer, error, message):
        with self.assertRaisesRegex(error, message):
            jaxdist.DataParallel(models.mlp_losses, optimizer).init({"w": np.ones((3, 2))})

    def test_mistakes_in_porting_a_flax_loop(self):
        with self.assertRaisesRegex(TypeError, r"loss_fn\(model, batch, key\)"):
            make(lambda model, batch: 0)
        state = TrainState.create(apply_fn=None, params=models.mlp(), tx=optax.adam(0.1))
        with self.assertRaisesRegex(TypeError, r"Pass {'params': state.params}"):
            make().init(state)

    @parameterized.named_parameters(
        ("rbg", lambda: jax.default_prng_impl("rbg")), ("disable_jit", jax.disable_jit)
    )
    def test_settings_of_jax_change_nothing(self, setting):
        with setting():
            trainer = make(lambda p, x, key: p * x)
            state = trainer.init(1.0)
            with jax.transfer_guard("disallow"):
                state, _ = trainer.step(state, np.arange(5.0))
        models.assert_close(trainer.model(state), 0.8)

    def test_each_seed_gives_other_keys(self):
        trainer = make(lambda p, x, key: p * jax.random.normal(key, x.shape), replicas=1)
        seeds = (0, 1, np.int64(2), -1, 2**32, 2**32 + 1)
        losses = {float(trainer.step(trainer.init(1.0, s), np.ones(3))[1]["loss"]) for s in seeds}
        self.assertLen(losses, len(seeds))


if __name__ == "__main__":
    absltest.main()
