"""The trainer with each kind of model: NNX, linen and plain pytrees."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from tests import models


class Net(nnx.Module):
    def __init__(self, axis_name=None, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(6, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, momentum=0.5, axis_name=axis_name, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        self.second = nnx.Linear(5, 5, rngs=rngs)
        self.third = nnx.Linear(5, 5, rngs=rngs)
        self.third.kernel = self.second.kernel
        self.calls = nnx.Variable(jnp.array(0))

    def __call__(self, x):
        self.calls[...] += 1
        return self.third(jnp.tanh(self.second(self.drop(self.norm(self.first(x))))))


def net_losses(net, batch, key=None):
    return (net(batch["x"]) - batch["y"]) ** 2


class LinenNet(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(False, momentum=0.5, axis_name=self.axis_name)(nn.Dense(5)(x))


def floats(net):
    return nnx.to_pure_dict(nnx.state(net, nnx.Any(nnx.Param, nnx.BatchStat)))


class ModelsTest(parameterized.TestCase):
    @parameterized.parameters("auto", "per_replica")
    def test_nnx_with_shared_statistics_a_tied_weight_and_a_mask(self, view):
        def matrices(params):
            return jax.tree.map(lambda p: p.ndim > 1, params)

        def decayed(mask):
            return optax.chain(optax.add_decayed_weights(0.3, mask), optax.sgd(0.1))

        optimizer = decayed(matrices(nnx.state(Net(), nnx.Param)))
        batches, expected = models.mlp_batches(8, 8), Net()
        reference = nnx.Optimizer(expected, decayed(matrices), wrt=nnx.Param)

        @nnx.jit
        def step(net, reference, batch):
            reference.update(net, nnx.grad(lambda net: net_losses(net, batch).mean())(net))

        given = Net(jaxdist.REPLICA_AXIS)
        trainer = jaxdist.DataParallel(net_losses, optimizer, replicas=4, batch_view=view)
        state, _ = models.train(trainer, given, batches)
        for batch in batches:
            step(expected, reference, batch)

        trained = trainer.model(state)
        models.assert_close(floats(trained), floats(expected))
        self.assertIs(trained.third.kernel, trained.second.kernel)
        self.assertEqual(trained.calls[...], 2)
        models.assert_identical(floats(given), floats(Net()))
        sent = [
            name for bucket in trainer.traffic(state, batches[0]).buckets for name in bucket.names
        ]
        self.assertEqual(
            [name for name in sent if "kernel" in name],
            ["first.kernel", "second.kernel"] if view == "per_replica" else [],
        )

    def test_statistics_of_each_replica_are_averaged(self):
        (batch,), net = models.mlp_batches(8), Net()
        trainer = jaxdist.DataParallel(
            net_losses, optax.sgd(0.1), replicas=2, batch_view="per_replica"
        )
        state, _ = models.train(trainer, net, [batch])
        halves = np.asarray(net.first(batch["x"])).reshape(2, 4, 5)
        models.assert_close(trainer.model(state).norm.var[...], 0.5 + 0.5 * halves.var(1).mean(0))
        self.assertTrue(jaxdist.check_drift(state))

    def test_evaluate_uses_eval_mode_and_changes_nothing(self):
        trainer = jaxdist.DataParallel(net_losses, optax.sgd(0.1), replicas=2)
        (batch,) = models.mlp_batches(7)
        state, _ = models.train(trainer, Net(dropout=0.5), [batch])
        loss = trainer.evaluate(state, [batch])["loss"]
        net = trainer.model(state)
        self.assertEqual((net.drop.deterministic, net.calls[...]), (False, 1))
        net.eval()
        models.assert_close(loss, net_losses(net, batch).mean())

    def test_linen_with_batch_statistics(self):
        (batch,) = models.mlp_batches(8)
        variables = LinenNet().init(jax.random.key(0), batch["x"])

        def apply(module, variables):
            return module.apply(variables, batch["x"], mutable="batch_stats")

        def loss_fn(variables, rows, key):
            module = LinenNet(jaxdist.REPLICA_AXIS)
            out, updated = module.apply(variables, rows["x"], mutable="batch_stats")
            return jaxdist.Loss((out - rows["y"]) ** 2, model={**variables, **updated})

        def objective(params):
            out, updated = apply(LinenNet(), {**variables, "params": params})
            return ((out - batch["y"]) ** 2).mean(), updated

        only_dense = optax.masked(optax.set_to_zero(), {"Dense_0": False, "BatchNorm_0": True})
        trainer = jaxdist.DataParallel(loss_fn, optax.chain(optax.sgd(1.0), only_dense), replicas=4)
        state, _ = models.train(trainer, variables, [batch])
        grads, updated = jax.jit(jax.grad(objective, has_aux=True))(variables["params"])
        params = dict(variables["params"])
        params["Dense_0"] = jax.tree.map(jnp.subtract, params["Dense_0"], grads["Dense_0"])
        models.assert_close(trainer.model(state), {"params": params, **updated})

    def test_pytree_with_settings_and_state(self):
        model = {"w": 1.0, "mean": 0.0, "power": 2, "act": jnp.abs, "seen": np.int32(-70000)}

        def loss_fn(m, x, key):
            new = {**m, "mean": x.mean(), "seen": m["seen"] + x[0].astype(int)}
            return jaxdist.Loss(m["act"](m["w"] * x) ** m["power"], model=new)

        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.1), replicas=3, trainable="w".__eq__)
        state, _ = models.train(trainer, model, [np.array([1.0, 2.0, 3.0])])
        trained = trainer.model(state)
        self.assertEqual((trained["power"], trained["act"]), (2, jnp.abs))
        models.assert_close([trained["w"], trained["mean"]], [1 - 0.2 * 14 / 3, 2.0])
        self.assertEqual(trained["seen"], -69999)
        self.assertTrue(jaxdist.check_drift(state))

    @parameterized.parameters(jaxdist.GradAllReduce(), jaxdist.LocalSGD(3))
    def test_frozen_weights_stay_bit_identical_and_are_not_sent(self, strategy):
        mask = {"w1": True, "w2": True, "b1": False, "b2": False}
        trainer = jaxdist.DataParallel(
            models.mlp_losses,
            optax.adamw(0.1, weight_decay=0.5, mask=mask),
            strategy,
            replicas=3,
            trainable=lambda name: name.endswith("2"),
        )
        batches = models.mlp_batches(*[6] * 10)
        state = trainer.synchronize(models.train(trainer, models.mlp(), batches)[0])
        trained = trainer.model(state)
        for name, initial in models.mlp().items():
            self.assertEqual(np.array_equal(trained[name], initial), name.endswith("1"), name)
        (collective,) = trainer.program(state, batches[0]).collectives
        self.assertBetween(collective.nbytes, 45 * 4, 47 * 4)

    @parameterized.parameters("key", "stream")
    def test_random_draws_differ_by_replica_step_and_micro_batch(self, source):
        class Noisy(nnx.Module):
            def __init__(self):
                self.sums = nnx.Param(jnp.zeros((6, 64)))
                self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def loss_fn(net, row, key):  # Each row leaves its mask in its own row of the gradient.
            rngs = nnx.Rngs(key) if source == "key" else None
            return net.drop(net.sums[...][row], rngs=rngs)

        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(1.0), replicas=3, micro_batches=2)

        def masks(seed):
            state, seen = trainer.init(Noisy(), seed), [np.zeros((6, 64))]
            for _ in range(2):
                state, _ = trainer.step(state, np.arange(6))
                seen.append(np.asarray(trainer.model(state).sums[...]))
            self.assertTrue(jaxdist.check_drift(state))
            return np.diff(seen, axis=0).reshape(12, 64) != 0

        self.assertLen(np.unique(masks(0), axis=0), 12)
        np.testing.assert_array_equal(masks(0), masks(0))
        self.assertEqual(np.array_equal(masks(0), masks(1)), source == "stream")

    def test_one_array_in_two_places_of_a_pytree_is_two_weights(self):
        zeros = jnp.zeros(2)
        trainer = jaxdist.DataParallel(lambda p, x, key: x @ p[0], optax.lamb(1.0), replicas=1)
        state, _ = models.train(trainer, [zeros, zeros], [np.ones((1, 2))] * 2)
        first, second = trainer.model(state)
        self.assertTrue((first != 0).all() and (second == 0).all() and (zeros == 0).all())

    def test_paths_that_spell_alike_stay_apart(self):
        model = {"a.b": 1.0, "a": {"b": 2.0}}
        trainer = jaxdist.DataParallel(lambda p, x, key: x * p["a.b"], optax.sgd(1.0), replicas=2)
        state, _ = models.train(trainer, model, [np.ones(2)])
        self.assertEqual(trainer.model(state), {"a.b": 0.0, "a": {"b": 2.0}})


if __name__ == "__main__":
    absltest.main()
