"""What `compute_dtype` rounds, and what it must not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import jaxprs
from tests import models

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype("f") for shape in ((8, 4), (3, 4, 4)))
FREQUENCIES = (1e4 ** -np.linspace(0, 1, 16, endpoint=False)).astype("f")
POSITIONS = np.arange(500, 4500, 512, dtype="f")


def mixed(loss_fn, optimizer=None, dtype="bfloat16", **options):
    optimizer = optimizer or optax.sgd(1.0)
    return jaxdist.DataParallel(loss_fn, optimizer, replicas=2, compute_dtype=dtype, **options)


def product_types(trainer, state, batch):
    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if jaxprs.terms(eqn):
                yield from (var.aval.dtype.name for var in eqn.invars)
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return set(walk(trainer.jaxpr(state, batch).jaxpr))


def layer(h, w):
    return jnp.tanh(h @ w.astype(h.dtype))


class ProductsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("promoted", lambda w, x: x @ w[0]),
        ("widened", lambda w, x: layer(x, w[1].T)),
        ("batched", lambda w, x: jnp.einsum("bi,lij->blj", x, w)),
        ("merged", lambda w, x: x @ (w[0] + 0.5 * w[1] @ w[2].astype("f"))),
        ("remat", lambda w, x: jax.checkpoint(jax.jit(layer))(x, w[0])),
        ("scan", lambda w, x: jax.lax.scan(lambda h, w: (layer(h, w), None), x, w)[0]),
        ("convolution", lambda w, x: jax.lax.conv(x[..., None], w.astype("f"), (1,), "SAME")),
    )
    def test_products_with_a_weight_are_narrow_both_ways(self, apply):
        def loss_fn(w, x, key):
            self.assertEqual((w.dtype, (y := apply(w, x)).dtype), (jnp.bfloat16, jnp.float32))
            return y**2

        trainer = mixed(loss_fn)
        self.assertEqual(product_types(trainer, trainer.init(W), X), {"bfloat16"})
        state, losses = models.train(trainer, W, [X])
        loss, grad = jax.value_and_grad(lambda w: (apply(w, X) ** 2).mean())(W)
        models.assert_close((losses[0], W - trainer.model(state)), (loss, grad), 0.05)

    def test_a_model_that_starts_with_an_embedding(self):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Embed(8, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
        trainer = mixed(lambda m, ids, key: m(ids) ** 2)
        self.assertEqual(product_types(trainer, trainer.init(model), np.arange(8)), {"bfloat16"})

    @parameterized.parameters(
        lambda w, x, key: jnp.matmul(x, w[0].astype("f"), precision="highest"),
        lambda w, x, key: x[:, None] @ (x * w[0, 0])[..., None],
    )
    def test_other_products_stay(self, loss_fn):
        trainer = mixed(loss_fn)
        self.assertEqual(product_types(trainer, trainer.init(W), X), {"float32"})

    def test_a_wide_result_keeps_its_digits(self):
        trainer, x = mixed(lambda w, x, key: x @ w), np.array([[1024.0, 1.0]] * 2)
        self.assertEqual(models.train(trainer, np.ones(2), [x])[1], [1025.0])


class StoredValuesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("cast", lambda f, at: at[:, None] * f.astype("f")),
        ("promoted", lambda f, at: at[:, None] * f[None]),
        ("as_a_product", lambda f, at: at[:, None] @ f[None].astype("f")),
        ("picked", lambda f, at: jnp.outer(at, jnp.take(f, jnp.arange(16)))),
        ("remat", lambda f, at: jax.checkpoint(jnp.outer)(at, f)),
        ("scan", lambda f, at: jax.lax.scan(lambda _, one: (_, at * one), None, f)[1].T),
    )
    def test_a_frozen_array_that_is_widened_is_not_rounded(self, angles):
        def cosines(m, at):
            self.assertEqual(m["frequencies"].dtype, jnp.bfloat16)
            return jnp.cos(angles(m["frequencies"], at))

        trainer = mixed(lambda m, at, key: m["gain"] * cosines(m, at), trainable="gain".__eq__)
        model = {"gain": np.zeros(16), "frequencies": FREQUENCIES}
        state, _ = models.train(trainer, model, [POSITIONS])
        expected = np.cos(np.outer(POSITIONS, FREQUENCIES))
        models.assert_close(trainer.predict(state, [POSITIONS], cosines), expected, 1e-3)
        models.assert_close(16 * trainer.model(state)["gain"], -expected.mean(axis=0), 0.02)

    @parameterized.parameters({}, {"shard_weights": True}, {"strategy": jaxdist.DiLoCo(2)})
    def test_narrow_weights_are_trained_in_32_bits(self, **options):
        trainer = mixed(
            lambda m, x, key: x * sum(w.sum() for w in m.values()), optax.sgd(2**-11), **options
        )
        shapes = {"a": 3, "b": 2, "large": (128, 512)}
        model = {name: np.ones(shape, jnp.bfloat16) for name, shape in shapes.items()}
        plain = {name: x.astype("f") for name, x in model.items()}
        checkpoints, state = jaxdist.Checkpoints(self.create_tempdir()), trainer.init(model)
        for i in range(8):  # No step alone changes a bfloat16.
            state, _ = trainer.step(state, np.ones(2))
            if i == 1:
                checkpoints.save(state)
                state = checkpoints.restore(trainer.init(model))
            elif i == 3 and "strategy" not in options:
                state = trainer.with_model(state, trainer.model(state))
        expected = trainer.model(models.train(trainer, plain, [np.ones(2)] * 8)[0])
        self.assertLess(expected["a"].astype(jnp.bfloat16)[0], 1)
        models.assert_identical(
            trainer.model(state), jax.tree.map(lambda x: x.astype(jnp.bfloat16), expected)
        )

    def test_a_checkpoint_of_narrow_weights_is_widened(self):
        def loss_fn(w, x, key):
            return w * x

        model, checkpoints = jnp.ones(3, jnp.bfloat16), jaxdist.Checkpoints(self.create_tempdir())
        narrow, wide = (mixed(loss_fn, optax.sgd(1.5, 0.5), dtype) for dtype in (None, "bfloat16"))
        checkpoints.save(models.train(narrow, model, [np.ones((2, 3))])[0])
        state, _ = wide.step(checkpoints.restore(wide.init(model)), np.ones((2, 3)))
        models.assert_close(wide.model(state), np.full(3, -0.25), 0.01)


class LossScaleTest(parameterized.TestCase):
    @parameterized.product(bad=(1e5, 0.0), order=("b" * 27 + "g" * 60, ("g" * 4 + "b") * 30 + "g"))
    def test_bad_batches_do_not_make_good_gradients_vanish(self, bad, order):
        def loss_fn(w, x, key):  # The first bad value overflows, and the second has no derivative.
            return 1e-5 * jnp.sqrt((x.astype(w.dtype) * w).astype("f"))

        trainer = mixed(loss_fn, optax.sgd(0.0), "float16")
        state = trainer.init(np.ones(64))
        for kind in order:
            state, _, details = trainer.detailed_step(
                state, np.full((2, 64), 1.0 if kind == "g" else bad)
            )
            self.assertEqual(details.overflowed, kind == "b")
        self.assertAlmostEqual(details.gradient_norm / (1e-5 / 16), 1, delta=0.02)


if __name__ == "__main__":
    absltest.main()
