"""A step is `jit`'s also where the loss, the state or the strategy does something unusual."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from tests import models
from tests.steps.rows_test import chosen

SGD = optax.sgd(0.1)
RNG = np.random.default_rng(0)
W = RNG.normal(size=(4, 3)).astype("f")


def assert_equals_jit(loss_fn, model, batches, **options):
    trainer = jaxdist.DataParallel(loss_fn, SGD, **{"replicas": 4} | options)
    state, losses = models.train(trainer, model, batches)
    oracle = jax.jit(jax.value_and_grad(lambda m, batch: loss_fn(m, batch, None).mean()))
    expected = models.on_one_device(SGD, model, batches, oracle)
    models.assert_close((trainer.model(state), losses), expected)


def squeezing(w, x, key):
    return jax.nn.log_softmax(x.squeeze() @ w, axis=1)[..., 0].reshape(len(x), -1)


def centred_by_vjp(z):
    fn = jax.custom_vjp(lambda z: z)
    fn.defvjp(lambda z: (z - z.mean(0), None), lambda _, g: (g,))
    return fn(z)


def centred_by_jvp(z):
    fn = jax.custom_jvp(lambda z: z)
    fn.defjvp(lambda primals, tangents: (primals[0] - primals[0].mean(0), tangents[0]))
    return fn(z)


def scaled_by_rows_in_its_rule(w, rows):
    fn = jax.custom_jvp(lambda w: w)
    fn.defjvp(lambda primals, tangents: (primals[0], rows * tangents[0]))
    return fn(w)


class ProofTest(parameterized.TestCase):
    @parameterized.parameters(
        ((4,), {}),
        ((8, 1), {}),
        ((8,), {"micro_batches": 2, "strategy": jaxdist.LocalSGD(1)}),
        ((4,), {"batch_view": "per_replica"}),
    )
    def test_one_row_that_the_loss_squeezes(self, sizes, options):
        batches = [RNG.normal(size=(size, 1, 5, 4)).astype("f") for size in sizes]
        assert_equals_jit(squeezing, W, batches, **options)

    @parameterized.parameters(((30,), 30), ((32, 13), 13), ((32,), 8), ((8, 1), 1))
    def test_a_branch_on_the_number_of_rows(self, sizes, special):
        def loss_fn(w, x, key):
            return (x @ w) ** 2 * (3 if len(x) == special else 1)

        assert_equals_jit(loss_fn, W, [RNG.normal(size=(n, 4)).astype("f") for n in sizes])

    @parameterized.parameters(
        lambda w, x, key: centred_by_vjp(x @ w) ** 2,
        lambda w, x, key: centred_by_jvp(x @ w) ** 2,
        lambda w, x, key: (x @ scaled_by_rows_in_its_rule(w, len(x))) ** 2,
    )
    def test_a_custom_rule_that_does_more_than_its_function(self, loss_fn):
        assert_equals_jit(loss_fn, W, [RNG.normal(size=(12, 4)).astype("f")])

    def test_one_row_on_each_replica_keeps_the_buckets(self):
        def loss_fn(m, x, key):
            first = jnp.broadcast_to(m["first"], (len(x), 1, 4))
            logits = jax.nn.relu(jnp.concatenate([first, x], axis=1) @ m["w"]).mean(axis=1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, x[:, 0].argmax(1) % 3)

        step = chosen(loss_fn, {"w": W, "first": np.ones((1, 1, 4))}, np.ones((4, 2, 4)))
        self.assertEqual(step.view, "per_replica", step.reason)

    def test_a_table_on_a_mesh_whose_rows_do_not_divide(self):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "tensor"))
        batches = [RNG.integers(11, size=(7, 2))]
        for parts in (1, 2):
            options = {"replicas": None, "mesh": mesh, "micro_batches": parts}
            assert_equals_jit(
                lambda t, ids, key: t[ids], np.zeros((11, 5), "f"), batches, **options
            )


class WritesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("transpose", lambda s: s.T),
        ("rounding", lambda s: s.astype(jnp.bfloat16).astype(jnp.float32)),
        ("reordered", lambda s: s.T.reshape(4).reshape(2, 2)),
        ("in_a_loop", lambda s: jax.lax.fori_loop(0, 3, lambda _, s: s.T, s)),
        ("swapped", lambda s: jax.lax.fori_loop(0, 3, lambda _, p: p[::-1], (s, 2 * s))[0]),
        ("constant", lambda s: np.eye(2, dtype="f")),
    )
    def test_a_write_that_looks_like_a_copy_is_kept(self, change):
        def loss_fn(v, x, key):
            return jaxdist.Loss(
                v["params"] * x, model={**v, "stats": {"s": change(v["stats"]["s"])}}
            )

        s = np.array([[1.001, 2.0], [3.0, 4.0]], np.float32)
        trainer = jaxdist.DataParallel(loss_fn, SGD, replicas=2)
        state, _ = models.train(trainer, {"params": 1.0, "stats": {"s": s}}, [np.ones(4)])
        models.assert_identical(trainer.model(state)["stats"]["s"], change(jnp.asarray(s)))

    @parameterized.parameters("whole", "per_replica")
    def test_a_constant_boolean(self, view):
        def loss_fn(m, x, key):
            return jaxdist.Loss((m["params"] - x) ** 2, model={**m, "first": jnp.array(False)})

        trainer = jaxdist.DataParallel(loss_fn, SGD, replicas=2, batch_view=view)
        state, losses = models.train(
            trainer, {"params": 0.0, "first": np.array(True)}, [np.ones(4)]
        )
        self.assertEqual((losses, bool(trainer.model(state)["first"])), ([1.0], False))

    def test_the_batch_norm_of_equinox(self):
        def loss_fn(m, x, key):
            y, state = jax.vmap(m[0], (0, None), (0, None), axis_name="b")(x, m[1])
            return jaxdist.Loss((y - x) ** 2, model=(m[0], state))

        model = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "b", mode="ema")
        x = RNG.normal(size=(8, 3)).astype("f")
        trainer = jaxdist.DataParallel(loss_fn, SGD, trainable=lambda name: name.startswith("0."))
        (state, losses), expected = models.train(trainer, model, [x]), loss_fn(model, x, None)
        models.assert_close(losses, [expected.values.mean()])
        models.assert_close(*map(jax.tree.leaves, (trainer.model(state)[1], expected.model[1])))

    @parameterized.parameters(
        lambda name: not name.startswith("ref"),
        lambda name: name.startswith("ref"),
        nnx.PathContains("policy"),
    )
    def test_one_weight_cannot_be_trained_and_frozen(self, trainable):
        net = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
        trainer = jaxdist.DataParallel(lambda m, x, key: m["policy"](x), SGD, trainable=trainable)
        with self.assertRaisesRegex(
            ValueError, r"picks '\w+.layers.0.bias' and freezes.*nnx.clone"
        ):
            trainer.init({"policy": net, "ref": net})
        trainer.init({"policy": net, "ref": nnx.clone(net)})


class Empty(jaxdist.GradAllReduce):
    pass


class Halving:
    def reduce_gradients(self, grads, riders, state, exchange):
        return *exchange.mean({name: grad / 2 for name, grad in grads.items()}, riders), state


class Mixed(Halving, jaxdist.GradAllReduce):
    pass


class Declared(jaxdist.Strategy):
    exact = True

    def reduce_gradients(self, grads, riders, state, exchange):
        return *exchange.mean(grads, riders, bucket_bytes=0), state


def centred(w, x, key):
    return (w * x - (w * x).mean()) ** 2


class PurityTest(parameterized.TestCase):
    @parameterized.parameters(Empty(), Declared(), jaxdist.Strategy())
    def test_a_strategy_says_that_it_is_exact(self, strategy):
        assert_equals_jit(centred, 1.0, [np.arange(8.0)], strategy=strategy)

    def test_another_hook_withdraws_that(self):
        self.assertFalse(Mixed().exact or Empty(wire_dtype="bfloat16").exact)
        trainer = jaxdist.DataParallel(lambda w, x, key: w * x, SGD, Mixed(), replicas=2)
        models.assert_close(trainer.model(models.train(trainer, 1.0, [np.ones(4)])[0]), 0.95)

    def test_a_step_depends_on_its_state_and_batch_alone(self):
        def loss_fn(w, x, key):
            return (w * x * jax.random.bernoulli(key, 0.5, x.shape) - 1) ** 2

        def make():
            return jaxdist.DataParallel(loss_fn, optax.sgd(0.0), replicas=2, donate=False)

        used, x, large = make(), np.arange(8.0), np.ones(64)
        first = used.init(0.5)
        second, _ = used.step(first, large)
        used.prepare(first, np.ones(16))
        used.evaluate(first, [large])
        checkpoints = jaxdist.Checkpoints(self.create_tempdir())
        checkpoints.save(second)
        pairs = [
            (first, first),
            (second, checkpoints.restore(first)),
            (second, jax.device_get(second)),
        ]
        for state, same in pairs:
            self.assertEqual(used.step(state, x)[1], make().step(same, x)[1])
        self.assertEqual(used.evaluate(first, [x]), make().evaluate(first, [x]))
        self.assertEqual(jax.tree.structure(first), jax.tree.structure(second))

    @parameterized.parameters({}, {"shard_weights": True})
    def test_micro_batches_say_once_that_rows_mix_and_evaluation_is_whole(self, **options):
        trainer, x = (
            jaxdist.DataParallel(centred, optax.sgd(0.0), micro_batches=2, **options),
            np.arange(16.0),
        )
        with warnings.catch_warnings(record=True, action="always") as caught:
            state, losses = models.train(trainer, 1.0, [x, x])
            scores = trainer.evaluate(state, [x])
        self.assertEqual([warning.filename for warning in caught], [models.__file__])
        self.assertRegex(str(caught[0].message), "micro_batches=2 .*`reduce_sum`.*seams_test")
        models.assert_close((losses[0], scores["loss"]), (x[:8].var(), x.var()))


if __name__ == "__main__":
    absltest.main()
