"""Steps compiled for H100s: their bytes, memory and products. `make planned` runs these."""

import contextlib
import io
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import jaxdist
from benchmarks import planned, planned_models
from jaxdist import recipes
from jaxdist.cli import main
from tests.accelerators import planning

pytestmark = pytest.mark.planned

WIDTH, ROWS = 1024, 64
# Eight cards do not divide the first axis of "up".
WEIGHTS = {
    "up": jax.ShapeDtypeStruct((WIDTH + 4, WIDTH), "float32"),
    "down": jax.ShapeDtypeStruct((WIDTH, WIDTH + 4), "float32"),
}
BATCH = jax.ShapeDtypeStruct((ROWS, WIDTH + 4), "float32")
SIZE = 2 * WIDTH * (WIDTH + 4)
RING = 2 * 7 / 8  # What a card sends for each byte of an all-reduce among eight.
WHOLE = {"batch_view": "whole"}


def loss_fn(w, x, key):
    return (jnp.tanh(x @ w["up"]) @ w["down"] - x) ** 2


class PlannedTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.devices = planning.devices()

    def explain(self, strategy=None, **options):
        options = {"replicas": self.devices, "compute_dtype": "bfloat16", **options}
        trainer = jaxdist.DataParallel(loss_fn, planned_models.OPTIMIZER, strategy, **options)
        return trainer.explain(WEIGHTS, BATCH)

    def assert_step(self, report, sent, dtype="bfloat16", rtol=0.02):
        """Both the report and the compiled program send so much, and multiply in that type."""
        schedule = planning.schedule_of(report.compiled, self.devices)
        np.testing.assert_allclose([schedule.sent, report.traffic.bytes_per_step], sent, rtol=rtol)
        self.assertEqual(list(report.flops), [dtype])
        self.assertEqual(list(schedule.flops), [{"bfloat16": "bf16", "float32": "f32"}[dtype]])

    @parameterized.named_parameters(
        ("per_replica", {}, 2),
        ("whole", WHOLE, 2),
        ("micro_batches", {"micro_batches": 4}, 2),
        ("whole_micro_batches", {"micro_batches": 4, **WHOLE}, 2),
        ("shard_optimizer", {"shard_optimizer": True}, 3),
        ("whole_shard_optimizer", {"shard_optimizer": True, **WHOLE}, 3),
        ("shard_weights", {"shard_weights": True}, 2),
        ("shard_weights_micro_batches", {"shard_weights": True, "micro_batches": 4}, 2),
        ("whole_shard_weights", {"shard_weights": True, "micro_batches": 4, **WHOLE}, 2),
        ("wide_wire", {"strategy": jaxdist.GradAllReduce(wire_dtype="float32")}, 4),
        ("narrow_wire", {"strategy": jaxdist.GradAllReduce(wire_dtype="bfloat16")}, 2),
    )
    def test_bytes_for_each_weight(self, options, nbytes):
        report = self.explain(**options)
        self.assert_step(report, RING * nbytes * SIZE)
        self.assertEqual(report.flops["bfloat16"], 5 * ROWS * SIZE)  # The batch has no gradient.

    def test_a_sharded_optimizer_sends_no_more_in_float32(self):
        report = self.explain(shard_optimizer=True, compute_dtype=None)
        self.assert_step(report, RING * 4 * SIZE, "float32")

    def test_weights_that_do_not_fit_whole_are_gathered_again(self):
        with planning.with_capacity(10**6):
            report = self.explain(shard_weights=True)
        # The backward pass needs only "down".
        self.assert_step(report, RING * 2 * SIZE * 1.25)
        self.assertIs(report.memory.fits, False)

    @parameterized.parameters(
        (jaxdist.LocalSGD(4), 4, 1 / 4),
        (jaxdist.DiLoCo(4, wire_dtype="int8", fragments=2), 1, 1 / 4),
        (jaxdist.DiLoCo(4, delay=1), 4, 1 / 4),
    )
    def test_a_local_strategy(self, strategy, nbytes, rate):
        report = self.explain(strategy)
        sent = RING * nbytes * SIZE * rate
        np.testing.assert_allclose(report.traffic.bytes_per_step, sent, rtol=0.05)
        self.assertEqual(list(planning.schedule_of(report.compiled, self.devices).flops), ["bf16"])

    def test_power_sgd(self):
        report = self.explain(jaxdist.PowerSGD(4))
        factors = 2 * 4 * (2 * WIDTH + 4)
        np.testing.assert_allclose(report.traffic.bytes_per_step, RING * 4 * factors, rtol=0.02)
        self.assertEqual(report.flops["bfloat16"], 5 * ROWS * SIZE)

    def test_a_mesh_of_two_hosts(self):
        devices = planning.devices(hosts=2, per_host=4)
        mesh = Mesh(np.reshape(devices, (2, 4)), ("data", "tensor"))
        specs = {"up": PartitionSpec(None, "tensor"), "down": PartitionSpec("tensor")}
        report = self.explain(replicas=None, mesh=mesh, shard_weights=lambda name, _: specs[name])
        self.assertAlmostEqual(report.memory.state / (3 * 4 * SIZE), 1 / 4, places=3)
        self.assertGreater(report.time.waiting, 2 * SIZE / 45e9)

    @parameterized.parameters("classifier", "language_model")
    def test_recipe(self, name):
        options = {"depth": 1, "device": self.devices[0]} if name == "language_model" else {}
        recipe = getattr(recipes, name)(**options)
        trainer = jaxdist.DataParallel(
            recipe.loss_fn, recipe.optimizer, replicas=self.devices, compute_dtype="bfloat16"
        )
        report = trainer.explain(recipe.make_model, recipe.train_batch(0))
        weights = jax.tree.leaves(nnx.state(nnx.eval_shape(recipe.make_model), nnx.Param))
        # The classifier also sends the statistics of its batch norms.
        self.assert_step(report, RING * 2 * sum(weight.size for weight in weights), rtol=0.06)
        self.assertEqual("cudnn$fmha" in report.compiled.as_text(), name == "language_model")

    def test_a_gpt_on_two_hosts_is_ahead_of_jit(self):
        devices, model = planning.devices(hosts=2), planned_models.gpt(1, 1024, words=8192)
        memory, sent, seconds = planned.figures(planned_models.by_hand(model, devices), devices)
        for options, speed in (({}, 1.0), ({"shard_weights": True}, 1.1)):
            report = planned.explained(model, devices, **options)
            np.testing.assert_allclose(report.traffic.bytes_per_step, sent, rtol=0.02)
            self.assertLess(report.memory.total, 1.05 * memory)
            self.assertLess(report.time.step, seconds / speed)

    def test_24_billion_weights_fit_eight_cards(self):
        model = planned.MODELS["24b"]()
        self.assertGreater(model.size, 24e9)
        report = planned.explained(model, self.devices, shard_weights=True)
        self.assertIs(report.memory.fits, True)
        self.assertBetween(report.traffic.bytes_per_step / (RING * 2 * model.size), 1, 1.51)

    def test_the_fastest_layout_that_fits_is_chosen(self):
        arguments = loss_fn, optax.adam(0.1), WEIGHTS, BATCH
        choice = jaxdist.choose_layout(*arguments, replicas=self.devices, compute_dtype="bfloat16")
        self.assertLen(choice.trials, 3)
        fastest = min(choice.trials, key=lambda trial: trial.seconds)
        self.assertEqual(tuple(choice.values()), fastest[:3])

    def test_the_command_prints_a_plan(self):
        with (
            contextlib.chdir(folder := self.create_tempdir()),
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            status = main.run(
                ["train", "--plan=a100:2x2", "--shard_weights", "--noshard_optimizer"]
            )
        self.assertEqual((status, os.listdir(folder)), (0, []))
        self.assertRegex(out.getvalue(), r"(?s)4 x NVIDIA A100.*estimated step\n *weights .* yes")

    def test_target_devices_take_no_state(self):
        with self.assertRaisesRegex(ValueError, "cannot hold a state"):
            jaxdist.DataParallel(loss_fn, optax.sgd(1), replicas=self.devices).init(1.0)


if __name__ == "__main__":
    absltest.main()
