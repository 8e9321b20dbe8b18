"""The right arrays move, and what a loss changes is kept."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx
from flax.training import train_state

import jaxdist
from tests import models

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
DECAYING = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))


def trained(loss_fn, model, optimizer=DECAYING, batches=(X, X), **options):
    trainer = jaxdist.DataParallel(loss_fn, optimizer, replicas=4, **options)
    return trainer.model(models.train(trainer, model, batches)[0])


def squares(model, x, key):
    return model(x) ** 2


def linear():
    return nnx.Linear(4, 3, rngs=nnx.Rngs(0))


class WhatIsTrainedTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("dict", lambda v: {"a": v, "b": 1.0}, lambda m: m["a"]),
        ("tuple", lambda v: ([v], v), lambda m: m[0][0]),
        ("beside_nnx", lambda v: (v, linear()), lambda m: m[0]),
    )
    def test_nested_linen_statistics_stay(self, nest, pick):
        net = nn.BatchNorm(use_running_average=True)
        variables = net.init(KEY, X)
        found = pick(trained(lambda m, x, key: net.apply(pick(m), x) ** 2, nest(variables)))
        models.assert_identical(found["batch_stats"], variables["batch_stats"])
        self.assertTrue((found["params"]["scale"] < 1).all())

    def test_numbers_in_fields_are_settings_and_in_containers_weights(self):
        def loss_fn(model, x, key):
            attend = jax.vmap(lambda x: model["attention"](x, x, x))
            return model["drop"](attend(x[:, None]), key=key) * model["gain"][0]

        attention = eqx.nn.MultiheadAttention(2, 4, key=KEY)
        found = trained(
            loss_fn, {"attention": attention, "drop": eqx.nn.Dropout(0.1), "gain": [1.0]}
        )
        self.assertEqual((type(found["drop"].p), found["drop"].p), (float, 0.1))
        self.assertNotEqual(found["gain"][0], 1.0)

    @parameterized.parameters(
        (nnx.LoRAParam,), (nnx.PathContains("lora"),), (nnx.All(nnx.Param, nnx.LoRAParam),)
    )
    def test_an_nnx_filter(self, trainable):
        model = nnx.LoRALinear(4, 3, lora_rank=2, rngs=nnx.Rngs(0))
        found = trained(squares, model, trainable=trainable)
        np.testing.assert_array_equal(found.kernel[...], model.kernel[...])
        self.assertTrue(found.lora.lora_b[...].all())

    @parameterized.parameters((nnx.LoRAParam,), (lambda name: "Kernel" in name,))
    def test_picking_nothing_raises(self, trainable):
        with self.assertRaisesRegex(ValueError, "picks none of the model's 2 weights.*'kernel'"):
            trained(squares, linear(), trainable=trainable)

    @parameterized.product(beside=("params", "module"), scale=(2.0, np.float32(2)))
    def test_a_bare_array_needs_trainable(self, beside, scale):
        model = {"scale": scale, beside: np.ones(4) if beside == "params" else linear()}

        def loss_fn(m, x, key):
            return m["scale"] + 0 * (x @ m["params"] if beside == "params" else m["module"](x))

        with self.assertRaisesRegex(ValueError, "'scale' stands beside.*trainable"):
            trained(loss_fn, model)
        for wanted, expected in ((True, 1.8), (False, 2.0)):
            found = trained(
                loss_fn, model, optax.sgd(0.1), trainable=lambda n, w=wanted: w or n != "scale"
            )
            models.assert_close(found["scale"], expected)


class ChangesTest(parameterized.TestCase):
    @parameterized.parameters({}, {"batch_view": "whole"}, {"compute_dtype": "bfloat16"})
    def test_a_teacher_follows_its_student(self, **options):
        def loss_fn(pair, x, key):
            nnx.update(pair[1], optax.incremental_update(*map(nnx.state, pair), 0.5))
            return pair[0].bias[...].sum() + 0 * x

        student, teacher = trained(
            loss_fn, [linear(), linear()], optax.sgd(1.0), [X] * 3,
            trainable=lambda name: name.startswith("0."), **options,
        )  # fmt: skip
        models.assert_close((student.bias[0], teacher.bias[0]), (-3.0, -1.25))
        with self.assertRaisesRegex(ValueError, "writes to '1.bias', which the optimizer also"):
            trained(loss_fn, [linear(), linear()], **options)

    def test_flax_transforms_write_nothing(self):
        def loss_fn(model, x, key):
            return nnx.remat(nnx.vmap(lambda model, row: model(row), in_axes=(None, 0)))(model, x)

        expected = trained(lambda model, x, key: model(x), linear())
        models.assert_close(nnx.state(trained(loss_fn, linear())), nnx.state(expected))

    @parameterized.parameters((0,), (np.zeros((), jnp.bfloat16),))
    def test_model_state_that_widens_is_named(self, start):
        def loss_fn(model, x, key):
            model.baseline.set_value(0.9 * model.baseline.get_value() + 0.1 * x.mean())
            return model(x)

        model = linear()
        model.baseline = nnx.BatchStat(start)
        with self.assertRaisesRegex(ValueError, r"changes 'baseline' from .* to float32\[\]"):
            trained(loss_fn, model)

    def test_optimizer_state_that_widens_stays_wide(self):
        widen = optax.stateless(lambda grads, _: jax.tree.map(jnp.float32, grads))
        optimizer = optax.chain(widen, optax.sgd(1e-3, momentum=0.999))
        trainer = jaxdist.DataParallel(lambda w, x, key: x * w, optimizer, replicas=2)
        state, _ = models.train(trainer, jnp.zeros((), jnp.bfloat16), [np.ones(4)] * 400)
        (momentum,) = jax.tree.leaves(trainer.optimizer_state(state))
        np.testing.assert_allclose(momentum, (1 - 0.999**400) / 0.001, rtol=1e-4)

    def test_float8_scales_follow_flax(self):
        module, x = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp), X * 1e-4
        variables = module.init(KEY, x)

        def loss_fn(variables, x, key=None):
            return (module.apply(variables, x) - 1) ** 2

        oracle = train_state.TrainState.create(apply_fn=None, params=variables, tx=optax.sgd(0.1))
        grad = jax.jit(jax.grad(lambda variables: loss_fn(variables, x).mean()))
        for _ in range(3):
            oracle = oracle.apply_gradients(grads=grad(oracle.params))
        models.assert_close(trained(loss_fn, variables, optax.sgd(0.1), [x] * 3), oracle.params)

    @parameterized.parameters("auto", "per_replica")
    def test_a_skipped_step_spoils_no_statistics(self, view):
        bad, optimizer = X.copy(), optax.apply_if_finite(optax.sgd(0.1), 5)
        bad[1, 1] = np.inf
        found, expected = (
            trained(squares, nnx.BatchNorm(4, rngs=nnx.Rngs(0)), optimizer, b, batch_view=view)
            for b in ([X, bad, X], [X, X])
        )
        models.assert_close(nnx.state(found), nnx.state(expected))


if __name__ == "__main__":
    absltest.main()
