"""The steps that a GPU gets, run on CPU devices and compared with a plain loop."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import jaxprs
from tests import models
from tests.accelerators import planning
from tests.steps import drawn

CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.02, eps=0.1))
# Four replicas divide the second axis of `a`, and no axis of `b`. The others share a buffer.
SHAPES = {"a": (131, 256), "b": (257, 131), "c": (131,), "d": (3, 5)}
_RNG = np.random.default_rng(0)
WEIGHTS = {name: _RNG.normal(0, 0.1, shape).astype("f") for name, shape in SHAPES.items()}
BATCHES = [_RNG.normal(size=(rows, 257)).astype("f") for rows in (16, 13)]
SIZE = sum(weight.size for weight in WEIGHTS.values())


def loss_fn(w, x, key=None):
    y = (jnp.tanh(x.astype(w["b"].dtype) @ w["b"] + w["c"]) @ w["a"])[:, :3] @ w["d"]
    return jaxdist.Loss((y.astype("f") - 1) ** 2, weights=x[:, :5] > -0.5)


@jax.jit
@jax.value_and_grad
def loss_and_grad(w, x):
    loss = loss_fn(w, x)
    return jnp.average(loss.values, weights=loss.weights)


def sent(trainer):
    """Returns how many numbers of each type go into each kind of collective."""
    found = collections.Counter()
    for kind, operand, _, times in jaxprs.collectives(
        trainer.jaxpr(trainer.init(WEIGHTS), BATCHES[0])
    ):
        found[kind, operand.dtype.name] += operand.size * times
    return {key: count for key, count in found.items() if count > 100}


class StepsTest(parameterized.TestCase):
    def assert_equals_a_loop(self, optimizer, **options):
        trainer = jaxdist.DataParallel(loss_fn, optimizer, replicas=4, **options)
        state, losses = models.train(trainer, WEIGHTS, BATCHES)
        expected = models.on_one_device(optimizer, WEIGHTS, BATCHES, loss_and_grad)
        models.assert_close((trainer.model(state, gather=True), losses), expected)
        return trainer, state

    @parameterized.named_parameters(
        ("scattered", {"shard_optimizer": True}),
        ("whole", {"shard_optimizer": True, "batch_view": "whole", "micro_batches": 2}),
        ("gathered_once", {"shard_weights": True, "micro_batches": 2}),
        ("gathered_ahead", {"shard_weights": True, "batch_view": "whole", "micro_batches": 2}),
    )
    def test_equals_a_loop(self, options):
        with planning.as_on_gpu():
            trainer, state = self.assert_equals_a_loop(CLIPPED, **options)
            expected, _ = loss_and_grad(trainer.model(state, gather=True), BATCHES[0])
            models.assert_close(trainer.evaluate(state, BATCHES[:1])["loss"], expected)

    @parameterized.named_parameters(
        ("global_norm", CLIPPED, 1.0),
        ("two_norms", optax.chain(optax.clip_by_global_norm(2.0), CLIPPED), 1.5),
    )
    def test_a_cpu_scatters_if_the_optimizer_needs_only_slices(self, optimizer, times):
        trainer, state = self.assert_equals_a_loop(optimizer, shard_optimizer=True)
        found = trainer.traffic(state, BATCHES[0]).bytes_per_step
        np.testing.assert_allclose(found, times * 2 * 3 / 4 * 4 * SIZE, rtol=0.01)

    @parameterized.parameters((None, "bfloat16"), ("float32", "float32"))
    def test_gradients_travel_in(self, wire_dtype, expected):
        strategy = jaxdist.GradAllReduce(wire_dtype=wire_dtype)
        options = {"replicas": 4, "compute_dtype": "bfloat16", "micro_batches": 2}
        with planning.as_on_gpu():
            found = sent(jaxdist.DataParallel(loss_fn, CLIPPED, strategy, **options))
        self.assertEqual(list(found), [("all_reduce", expected)])
        self.assertBetween(found["all_reduce", expected], SIZE, SIZE + 10)

    def test_bfloat16_on_the_wire_errs_no_more_than_jit(self):
        x = _RNG.normal(size=(64, 257)).astype("f")
        exact = loss_and_grad(WEIGHTS, x)[1]

        def error(grads):
            return float(optax.global_norm(jax.tree.map(np.subtract, grads, exact)))

        narrow = jax.jit(lambda w, x: loss_and_grad(optax.tree.cast(w, "bfloat16"), x)[1])
        by_jit = optax.tree.cast(narrow(WEIGHTS, jax.device_put(x, _rows(8))), "f")
        with planning.as_on_gpu():
            trainer = jaxdist.DataParallel(loss_fn, optax.sgd(1.0), compute_dtype="bfloat16")
            stepped = trainer.model(models.train(trainer, WEIGHTS, [x])[0])
        self.assertLess(error(jax.tree.map(np.subtract, WEIGHTS, stepped)), 1.1 * error(by_jit))

    @parameterized.parameters((2**40, "per_replica"), (1000, "whole"))
    def test_weights_stay_gathered_only_if_they_fit(self, capacity, view):
        with planning.as_on_gpu(capacity):
            trainer = jaxdist.DataParallel(loss_fn, CLIPPED, replicas=4, shard_weights=True)
            self.assertEqual(trainer.explain(WEIGHTS, BATCHES[0]).view, view)

    @parameterized.parameters((False, False), (True, False), (True, True))
    def test_sharded_weights_leave_a_checkpoint_its_savings(self, scanned, on_gpu):
        if on_gpu:
            self.enter_context(planning.as_on_gpu(capacity=1000))

        def layer(h, w):
            for _ in range(4):
                h = jnp.sin(h @ w["free"] * w["frozen"])
            return h, h.argmax()

        def losses(w, x, key=None, wrap=jax.checkpoint):
            if scanned:
                return jax.lax.scan(wrap(layer), x, w)[0]
            for i in range(3):
                x, _ = wrap(layer)(x, {name: stack[i] for name, stack in w.items()})
            return x

        def trainer_of(fn):
            options = {"replicas": 2, "shard_weights": True, "trainable": lambda n: n == "free"}
            return jaxdist.DataParallel(fn, optax.sgd(1.0), **options)

        w = {"free": _RNG.normal(0, 0.1, (3, 64, 64)).astype("f"), "frozen": np.ones((3, 64), "f")}
        x, trainer = _RNG.normal(size=(2048, 64)).astype("f"), trainer_of(losses)
        grad = jax.jit(jax.grad(lambda w: losses(w, x).mean()))(w)["free"]
        stepped = trainer.model(models.train(trainer, w, [x])[0], gather=True)
        models.assert_close(w["free"] - stepped["free"], grad, 1e-6)
        plain = trainer_of(lambda w, x, key: losses(w, x, wrap=lambda fn: fn))
        forward = 12 * 2 * 2048 * 64 * 64
        work = [t.explain(w, x).flops["float32"] for t in (trainer, plain)]
        self.assertEqual(work[0] - work[1], forward)

    @pytest.mark.slow
    def test_a_nan_is_found_and_changes_nothing(self):
        bad = np.where(np.arange(16)[:, None] == 5, np.inf, BATCHES[0])
        with planning.as_on_gpu():
            trainer = jaxdist.DataParallel(loss_fn, CLIPPED, replicas=4, shard_weights=True)
            with self.assertRaisesRegex(FloatingPointError, "row 5") as caught:
                jaxdist.fit(trainer, trainer.init(WEIGHTS), [bad], progress=False)
            models.assert_identical(trainer.model(caught.exception.state, gather=True), WEIGHTS)

    def test_attention_on_one_row_a_replica_stays_on_buckets(self):
        def attend(w, x, key):
            return jax.nn.dot_product_attention(x * w, x, x, is_causal=True)

        trainer = jaxdist.DataParallel(attend, optax.sgd(0.1), replicas=2)
        self.assertEqual(trainer.explain(1.0, np.ones((2, 4, 3, 8), "f")).view, "per_replica")


@pytest.mark.contract
class DrawnForGpuTest(parameterized.TestCase):
    @parameterized.parameters(range(12, 18))
    def test_drawn_options(self, seed):
        with planning.as_on_gpu():
            drawn.check(seed)


def _rows(count):
    mesh = jax.sharding.Mesh(jax.devices()[:count], "d")
    return jax.NamedSharding(mesh, jax.P("d"))


if __name__ == "__main__":
    absltest.main()
