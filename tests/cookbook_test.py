"""Each recipe of the cookbook gives what a plain loop gives on one device."""

import equinox as eqx
import grain
import jax
import numpy as np
import optax
import pytest
from absl.testing import absltest
from flax import nnx

from tests import docs_test, models

ADAM = optax.adam(0.01)


def stepper(loss_fn, model, optimizer=ADAM, wrt=nnx.Param):
    """Returns a function that trains an NNX model in place on a batch."""
    holder = nnx.Optimizer(model, optimizer, wrt=wrt)
    grad = nnx.grad(lambda m, b: loss_fn(m, b, None).mean(), argnums=nnx.DiffState(0, wrt))
    step = nnx.jit(lambda model, holder, batch: holder.update(model, grad(model, batch)))
    return lambda batch: step(model, holder, batch)


class CookbookTest(absltest.TestCase):
    def assert_trained(self, found, loss_fn, model, batches, **options):
        step = stepper(loss_fn, model, **options)
        for batch in batches:
            step(batch)
        models.assert_close(*(jax.tree.leaves(nnx.state(m)) for m in (found, model)))

    @pytest.mark.slow
    def test_recipes(self):
        page = docs_test.run_examples(self, docs_test.COOKBOOK)
        batches, linear, error = page.batches, page.linear, page.squared_error

        with self.subTest("LoRA"):
            self.assert_trained(page.tuned, error, page.adapted, batches * 3, wrt=nnx.LoRAParam)

        with self.subTest("after a NaN"):
            sound = {name: np.delete(array, 5, axis=0) for name, array in batches[0].items()}
            self.assert_trained(page.mended, error, linear(), [*batches, sound])

        with self.subTest("stages"):
            model = nnx.Dict(body=linear(0), head=linear(1))
            holders = {name: nnx.Optimizer(model[name], ADAM, wrt=nnx.Param) for name in model}
            grad = nnx.jit(nnx.grad(lambda m, batch: page.two_parts(m, batch, None).mean()))
            for i, batch in enumerate(batches * 2):
                grads = grad(model, batch)
                for name in ["head"] if i < 4 else holders:
                    holders[name].update(model[name], grads[name])
            models.assert_close(*(jax.tree.leaves(nnx.state(m)) for m in (page.staged, model)))

        with self.subTest("frozen reference"):
            pair, policy = nnx.Dict(policy=linear(), reference=linear()), nnx.PathContains("policy")
            self.assert_trained(page.distilled, page.distillation, pair, batches, wrt=policy)

        with self.subTest("graph net"):
            graphs = [page.graph | {"edges": page.edges}] * 3
            self.assert_trained(page.graph_net, page.graph_loss, linear(), graphs)

        with self.subTest("Keras"):
            own = page.keras.models.clone_model(page.net)
            first = page.variables["params"] | page.variables["state"]
            own.set_weights([first[v.path] for v in page.net.weights])
            own.compile(page.keras.optimizers.SGD(0.1), "mse")
            for batch in batches:
                own.train_on_batch(batch["x"], batch["y"])
            models.assert_close(page.net.get_weights(), own.get_weights())

        with self.subTest("contrastive"):
            towers, sgd = nnx.List([linear(0), linear(1)]), optax.sgd(0.1)
            self.assert_trained(page.towers, page.contrastive, towers, batches, optimizer=sgd)

        with self.subTest("moving average"):
            model = linear()
            step, average = stepper(error, model), np.array(model.kernel[...])
            for batch in batches:
                step(batch)
                average = 0.9 * average + 0.1 * model.kernel[...]
            models.assert_close(page.average.kernel[...], average)

        with self.subTest("GAN"):
            gan = nnx.Dict(forger=linear(0), critic=linear(1, outputs=1))
            train_critic = stepper(page.critic_loss, gan, wrt=nnx.PathContains("critic"))
            train_forger = stepper(page.forger_loss, gan, wrt=nnx.PathContains("forger"))
            for batch in batches:
                train_critic(batch)
                train_forger(batch)
            models.assert_close(*(jax.tree.leaves(nnx.state(m)) for m in (page.gan, gan)))

        with self.subTest("Equinox"):
            params, rest = eqx.partition(page.mlp, eqx.is_array)

            def objective(params, batch):
                return ((jax.vmap(eqx.combine(params, rest))(batch["x"]) - batch["y"]) ** 2).mean()

            oracle = jax.jit(jax.value_and_grad(objective))
            expected, _ = models.on_one_device(ADAM, params, batches, oracle)
            models.assert_close(eqx.filter(page.trained_mlp, eqx.is_array), expected)

        with self.subTest("Grain"):
            shuffled = grain.MapDataset.source(page.records).shuffle(seed=0).repeat(2).batch(16)
            self.assert_trained(page.from_grain, error, linear(), list(shuffled)[:6])

        with self.subTest("tracker"):
            self.assertEqual([record["step"] for record in page.history], [1, 2, 3, 4])
            models.assert_close(page.history[0]["loss"], error(linear(), batches[0], None).mean())

        if hasattr(page, "torch"):
            with self.subTest("torch"):
                cut = [{"x": page.x[i : i + 24], "y": page.y[i : i + 24]} for i in (0, 24, 48)]
                self.assert_trained(page.from_torch, error, linear(), cut * 2)


if __name__ == "__main__":
    absltest.main()
