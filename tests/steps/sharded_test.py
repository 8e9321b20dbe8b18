"""Sharded weights and a caller's mesh give what one device gives, in less memory."""

import itertools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdist
from jaxdist import placement
from tests import models
from tests.cluster import jobs
from tests.steps import sharded, sharded_worker

LAYOUTS = ("sharded_3", "sharded_4", "sharded_8", "tensor_1x3", "tensor_2x2", "tensor_2x4")
# Every model meets every optimizer, and each of them meets layouts of either kind.
PAIRS = list(itertools.product(sharded.OPTIMIZERS, sharded.MODELS))
RUNS = [(m, o, LAYOUTS[(i + i // 6) % 6]) for i, (o, m) in enumerate(PAIRS)]
RUNS += [("pytree", "adamw", layout) for layout in LAYOUTS[1:]]


def make(optimizer=sharded.OPTIMIZERS["adamw"], **options):
    return jaxdist.DataParallel(sharded.pytree_loss, optimizer, **options)


def own_shape(array):
    return array.sharding.shard_shape(array.shape)


class EqualsOneDeviceTest(parameterized.TestCase):
    @parameterized.parameters(RUNS)
    @pytest.mark.contract
    def test_in_one_process(self, model, optimizer, layout):
        found = sharded.by_jaxdist(model, optimizer, layout)
        models.assert_close(found, sharded.on_one_device(model, optimizer), 1e-4)

    @parameterized.parameters("sharded_3", "tensor_2x2")
    def test_the_norm_of_the_gradient(self, layout):
        trainer, model, x = make(**sharded.layout(layout)), sharded.pytree(), sharded.batches()[0]
        grads = jax.grad(lambda m: sharded.pytree_loss(m, x, None).mean())(model)
        details = trainer.detailed_step(trainer.init(model), x)[2]
        models.assert_close(details.gradient_norm, optax.tree.norm(grads))

    def test_with_micro_batches(self):
        found = sharded.by_jaxdist("pytree", "adamw", "sharded_4", micro_batches=2)
        models.assert_close(found, sharded.on_one_device("pytree", "adamw"), 1e-4)

    @pytest.mark.contract
    def test_in_two_processes(self):
        ending = jobs.launch(sharded_worker.__file__, patience=400).succeeded()
        x, model = np.concatenate(sharded.batches()[::2]), sharded.pytree()
        for found in map(ending.reports, (0, 1)):
            for run in sharded_worker.RUNS:
                expected = jax.tree.leaves(sharded.on_one_device(*run[:2]))
                arrays = list(map(np.array, found[str(run)]))
                models.assert_close(arrays, [np.ravel(x)[::37] for x in expected], 1e-4)
            for used in (found["whole"], found["sharded"]):
                self.assertLen(used["rows"], 37)
                models.assert_close(np.array(used["rows"]), x @ model["odd"][:, 0])
                models.assert_close(used["loss"], sharded.pytree_loss(model, x, None).mean())
            self.assertRegex(found["sharded"]["error"], "'odd' is stored padded.*gather=True")
            self.assertRegex(found["saved"]["error"], r"'w' is split.*model\(state, gather=True\)")
            self.assertTrue(found["saved"]["equal"])


class PlacementTest(parameterized.TestCase):
    def test_large_arrays_are_split_frozen_or_not_and_small_ones_stay_whole(self):
        trainer = make(replicas=4, shard_weights=True, trainable=lambda name: name != "layers")
        state, _ = models.train(trainer, sharded.pytree(), sharded.batches()[:1])
        model, moments = trainer.model(state), trainer.optimizer_state(state)[0].mu
        shapes = {"odd": (97, 101), "bias": (101,), "up": (101, 24), "layers": (2, 24, 96)}
        self.assertEqual(jax.tree.map(own_shape, model), shapes)  # "odd" is put together.
        self.assertEqual(own_shape(moments["up"]), (101, 24))
        np.testing.assert_array_equal(model["layers"], sharded.pytree()["layers"])
        whole = sum(x.nbytes for x in jax.tree.leaves((model, moments, moments)))
        found = trainer.explain(state, sharded.batches()[0])
        self.assertBetween(found.memory.state / whole, 0.25, 0.27)
        self.assertIn(("all_gather",), [bucket.collectives for bucket in found.traffic.buckets])
        x = np.concatenate(sharded.batches()[1:])
        rows = trainer.predict(state, sharded.batches()[1:], lambda m, x: x @ m["odd"])
        models.assert_close(rows, x @ model["odd"])

    @parameterized.parameters("array", "nnx", "linen", "logical")
    def test_a_mesh_keeps_shardings_and_annotations(self, kind):
        mesh = jax.make_mesh((2, 2, 2), ("data", "shard", "tensor"))
        x, names, ones = sharded.batches()[2][:, :4], ("shard", "tensor"), nn.initializers.ones
        if kind == "array":
            model = jax.device_put(np.ones((4, 6), "f"), NamedSharding(mesh, P(*names)))
            apply = lambda w, x: x @ w  # noqa: E731
        elif kind == "nnx":
            options = {"kernel_init": nnx.with_partitioning(ones, names), "use_bias": False}
            model = lambda: nnx.Linear(4, 6, rngs=nnx.Rngs(0), **options)  # noqa: E731
            apply = nnx.Linear.__call__
        else:
            boxed = nn.with_partitioning(ones, names)
            if kind == "logical":
                boxed = nn.with_logical_partitioning(ones, ("in", "out"))
                self.enterContext(
                    nn.logical_axis_rules(tuple(zip(("in", "out"), names, strict=True)))
                )
            dense = nn.Dense(6, use_bias=False, kernel_init=boxed)
            model, apply = dense.init(jax.random.key(0), x), dense.apply
        trainer = jaxdist.DataParallel(
            lambda m, x, key: apply(m, x), optax.sgd(6.0), mesh=mesh, batch_axes=("data", "shard")
        )
        (kernel,) = sharded.arrays(trainer.model(models.train(trainer, model, [x])[0]))
        self.assertEqual(own_shape(kernel), (2, 3))
        models.assert_close(kernel, np.ones((4, 6)) - x.mean(0)[:, None])

    @parameterized.parameters(nn.with_partitioning, nn.with_logical_partitioning)
    def test_annotations_do_no_harm_without_a_mesh(self, annotate):
        dense = nn.Dense(3, kernel_init=annotate(nn.initializers.ones, (None, "model")))
        trainer = jaxdist.DataParallel(lambda v, x, key: dense.apply(v, x), optax.sgd(0.1))
        x = np.ones((8, 4))
        self.assertEqual(models.train(trainer, dense.init(jax.random.key(0), x), [x])[1], [4.0])

    @parameterized.parameters(
        (P("tensor"), r"'bias'.*2 devices of 'tensor' do not divide its axis 0, of size 101"),
        (P("model"), "'bias'.*the axis 'model' must be"),
        (P(None, "tensor"), "'bias'.*no axis 1"),
    )
    def test_a_spec_that_does_not_fit(self, spec, message):
        options = sharded.layout("tensor_2x2") | {"shard_weights": lambda name, _: spec}
        with self.assertRaisesRegex(ValueError, message):
            make(**options).init(sharded.pytree())

    @parameterized.parameters(
        ({"strategy": jaxdist.PowerSGD(2)}, "shard_weights cannot work with PowerSGD"),
        ({"batch_view": "per_replica"}, "cannot work with batch_view='per_replica'"),
        ({"batch_axes": "data"}, "batch_axes is 'data', but the mesh has"),
    )
    def test_settings_that_cannot_work(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            make(shard_weights=True, **options)

    def test_running_out_of_memory_gives_sizes_and_options(self):
        trainer, (x, *_) = make(), sharded.batches()
        state, _ = models.train(trainer, sharded.pytree(), [x])
        error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        message = r"needs 45\d.\d kB of state and .* of temporaries.*shard_weights=True"
        with (
            mock.patch.object(placement.Call, "__call__", side_effect=error),
            self.assertRaisesRegex(type(error), message),
        ):
            trainer.step(state, x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, _=None):
        h += nn.MultiHeadAttention(4)(nn.LayerNorm()(h))
        return h + nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(h)))), None


class Transformer(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(256, 256)(tokens)
        if self.scanned:
            h, _ = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=8)()(h, None)
        for _ in range(0 if self.scanned else 8):
            h, _ = Block()(h)
        return optax.softmax_cross_entropy_with_integer_labels(nn.Dense(256)(h), tokens)


class MemoryTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    @pytest.mark.contract
    def test_a_transformer_needs_a_sixth_on_eight_devices(self, scanned):
        module, tokens = Transformer(scanned), np.zeros((8, 8), np.int32)
        shapes = jax.eval_shape(module.init, jax.random.key(0), tokens)

        def needs(**options):
            trainer = jaxdist.DataParallel(
                lambda v, x, key: module.apply(v, x), optax.adam(1e-3), replicas=8, **options
            )
            state = trainer.init(lambda: jax.tree.map(jnp.zeros_like, shapes))
            return trainer.explain(state, tokens).memory

        sharded = needs(shard_weights=True)
        self.assertLess(sharded.total, needs().total / 6)
        self.assertLess(sharded.temporaries, 1.2 * sharded.state)  # No second state for the guard.


if __name__ == "__main__":
    absltest.main()
