"""The GPU path. `make gpu` runs the marked tests, and without a GPU they are skipped."""

import contextlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from jax._src.cudnn import fused_attention_stablehlo

import jaxdist
from jaxdist.cluster.host.network import free_port
from tests import models
from tests.cluster import jobs
from tests.steps import catalog

PLATFORM = "cuda"


def attention(p, x, implementation):
    q, k, v = ((x @ p[name]).astype(jnp.bfloat16) for name in "qkv")
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    return mixed.astype(jnp.float32)


def attention_problem():
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.1, (64, 64)).astype(np.float32) for name in "qkv"}
    return weights, rng.normal(size=(4, 64, 2, 64)).astype(np.float32)


class TracedAttentionTest(absltest.TestCase):
    """cuDNN's attention can be traced anywhere, once JAX stops asking for the card."""

    def setUp(self):
        super().setUp()
        checks = {"check_cudnn_version": lambda: 91000, "check_compute_capability": bool}
        self.enter_context(mock.patch.multiple(fused_attention_stablehlo, **checks))

    def test_step_stays_on_buckets(self):
        weights, x = attention_problem()
        trainer = jaxdist.DataParallel(
            lambda p, x, key: attention(p, x, "cudnn"), optax.sgd(1.0), replicas=2
        )
        self.assertIn("psum", str(trainer.jaxpr(trainer.init(weights), x)))  # Or XLA would add it.

    def test_save_names_the_fix(self):
        weights, x = attention_problem()
        path = self.create_tempdir().full_path + "/model"
        with self.assertRaisesRegex(ValueError, 'implementation="xla"'):
            jaxdist.save(lambda p, x: attention(p, x, "cudnn"), path, [x], variables=weights)


@pytest.mark.gpu
class GpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if jax.default_backend() != "gpu":
            self.skipTest("There is no GPU.")
        self.enter_context(jax.default_matmul_precision("float32"))

    @parameterized.named_parameters((name, name) for name in catalog.CASES)
    def test_both_programs_equal_plain_jit(self, name):
        for view in ("auto", "whole"):
            found, _ = catalog.by_jaxdist(name, batch_view=view)
            models.assert_close(found, catalog.by_plain_jit(name), 2e-4)

    def test_cudnn_attention_keeps_rows_apart(self):
        weights, x = attention_problem()

        def losses(p, x, key=None, implementation="cudnn"):
            return attention(p, x, implementation) ** 2

        trainer = jaxdist.DataParallel(losses, optax.sgd(1.0))
        state = trainer.init(weights)
        self.assertEqual(trainer.explain(state, x).view, "per_replica")
        grads = jax.grad(lambda p: losses(p, x, implementation="xla").mean())(weights)
        moves = jax.tree.map(jnp.subtract, weights, trainer.model(trainer.step(state, x)[0]))
        for name, grad in grads.items():
            np.testing.assert_allclose(moves[name], grad, atol=0.05 * abs(grad).max())

    def test_resumed_run_equals_an_unbroken_one(self):
        trainer = jaxdist.DataParallel(models.mlp_losses, optax.adam(0.01))
        batches, folder = models.mlp_batches(*[16] * 6), self.create_tempdir().full_path

        def fit(**options):
            state = trainer.init(models.mlp())
            return trainer.model(jaxdist.fit(trainer, state, batches, progress=False, **options))

        fit(steps=3, checkpoints=folder)
        models.assert_identical(fit(steps=6, checkpoints=folder), fit(steps=6))

    @parameterized.parameters((PLATFORM, "cpu"), ("cpu", PLATFORM))
    def test_bundle_moves(self, source, target):
        weights, x = attention_problem()
        path = self.create_tempdir().full_path + "/model"
        with jax.default_device(device := jax.devices(source)[0]):
            variables = jax.device_put(weights, device)
            jaxdist.save(lambda p, x: jnp.tanh(x @ p["q"]), path, [x], variables=variables)
        with jax.default_device(device := jax.devices(target)[0]):
            found = jaxdist.load(path)(x)
        self.assertEqual(found.devices(), {device})
        np.testing.assert_allclose(found, np.tanh(x @ weights["q"]), atol=1e-5)

    def test_fault_ends_a_job_over_nccl(self):
        port = free_port()
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank in (0, 1):
                # NCCL lets two ranks share a GPU only if it takes them for two hosts.
                env = {"JAX_PLATFORMS": PLATFORM, "NCCL_HOSTID": f"host{rank}"}
                env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "CUDA_VISIBLE_DEVICES": "0"}
                env |= {"RANK": str(rank), "WORLD_SIZE": "2"}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
                command = [sys.executable, jobs.SCRIPTS / "faulty.py", "raise", 1]
                ranks.append(stack.enter_context(jobs.Job(command, env)))
            survivor, culprit = (rank.finish() for rank in ranks)
        self.assertIn("fault_time", culprit.reports(), culprit)  # It took five steps.
        self.assertEqual((survivor.status, survivor.blamed), (1, [1]), survivor)


if __name__ == "__main__":
    absltest.main()
