"""The row analysis never misses mixing, and leaves ordinary models on the per-replica program."""

import collections
import itertools
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from flax import nnx
from jax.extend import core

import jaxdist
from jaxdist import data, states, steps
from jaxdist.options import Options
from tests.steps import programs

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).normal(size=(16, 4, 6))


def chosen(loss_fn, model, batch=ROWS, **options):
    """Plans a step from shapes, without a trainer or a state."""
    settings = {"optimizer": optax.sgd(0.1), "replicas": jaxdist.Replicas(4)}
    options = Options(loss_fn=loss_fn, **settings | options)
    task = steps.Task(options, states.planned_layout(options, model))
    plan = steps.plan_step(task, data.Batch(batch, options.topology.row_mesh).shapes)
    return types.SimpleNamespace(view=plan.view.name, reason=plan.cause.reason)


def mixes(program):
    """NumPy's judgement: whether four replicas would get anything else than one device."""
    whole, parts = program(np, ROWS), [program(np, part) for part in np.split(ROWS, 4)]
    if not whole.ndim:
        return not np.allclose(whole, np.mean(parts))
    return parts[0].shape[1] != whole.shape[1] or not np.allclose(whole, np.concatenate(parts))


@pytest.mark.contract
class RandomProgramsTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_no_mixing_is_missed(self):
        tally, seeds = collections.Counter(), itertools.count()
        while tally.total() < 600:
            program = programs.program(seed := next(seeds))
            try:
                truth = mixes(program)
            except (ValueError, IndexError):  # The shapes do not fit.
                continue
            step = chosen(lambda w, x, key, program=program: w * program(jnp, x), 1.0)
            self.assertFalse(truth and step.view == "per_replica", f"Seed {seed}")
            tally[truth, step.view] += 1
        self.assertGreater(tally[True, "whole"], 200)
        self.assertGreater(tally[False, "per_replica"], 2 * tally[False, "whole"], tally)


def in_nnx(kind):
    rngs = nnx.Rngs(0)
    layers = {
        "mlp": lambda: [nnx.Linear(6, 4, rngs=rngs), nnx.gelu, nnx.LayerNorm(4, rngs=rngs)],
        "cnn": lambda: [nnx.Conv(6, 4, 3, rngs=rngs), nnx.relu, lambda x: nnx.max_pool(x, (2,))],
        "lstm": lambda: [nnx.RNN(nnx.OptimizedLSTMCell(6, 4, rngs=rngs), rngs=rngs)],
        "transformer": lambda: [
            nnx.MultiHeadAttention(2, 6, dropout_rate=0.1, decode=False, rngs=rngs),
            nnx.RMSNorm(6, rngs=rngs),
        ],
    }[kind]()
    model = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs))
    model.train()
    return model, lambda model, x, key: model(x)


def in_linen(kind):
    layers = {
        "mlp": [nn.Dense(4), nn.gelu, nn.LayerNorm()],
        "cnn": [nn.Conv(4, 3), nn.GroupNorm(2), nn.relu, lambda x: nn.avg_pool(x, (2,))],
        "lstm": [nn.Bidirectional(nn.RNN(nn.LSTMCell(4)), nn.RNN(nn.GRUCell(4)))],
        "transformer": [
            nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False),
            nn.remat(nn.Dense)(4),
        ],
    }[kind]
    module = nn.Sequential([*layers, nn.Dropout(0.1, deterministic=False)])
    variables = jax.tree.map(lambda x: np.ones(x.shape), jax.eval_shape(module.init, KEY, ROWS))
    return variables, lambda variables, x, key: module.apply(variables, x, rngs={"dropout": key})


def in_equinox(kind):
    def recur(cell, x, key):
        return jax.lax.scan(lambda h, row: (cell(row, h), h[0]), (jnp.zeros(4),) * 2, x)[1]

    def convolve(conv, x, key):
        return eqx.nn.MaxPool1d(2)(jax.nn.relu(conv(x)))

    layer, apply = {
        "mlp": lambda: (eqx.nn.MLP(6, 4, 8, 1, key=KEY), lambda mlp, x, key: jax.vmap(mlp)(x)),
        "cnn": lambda: (eqx.nn.Conv1d(4, 4, 3, key=KEY), convolve),
        "lstm": lambda: (eqx.nn.LSTMCell(6, 4, key=KEY), recur),
        "transformer": lambda: (
            eqx.nn.MultiheadAttention(2, 6, dropout_p=0.1, key=KEY),
            lambda attend, x, key: attend(x, x, x, key=key),
        ),
    }[kind]()

    def forward(model, x, key):
        def one(x, key):
            return model[1](apply(model[0], x, key), key=key)

        return jax.vmap(one)(x, jax.random.split(key, len(x)))

    return (layer, eqx.nn.Dropout(0.1)), forward


class ModelsTest(parameterized.TestCase):
    @parameterized.product(
        library=(in_nnx, in_linen, in_equinox), kind=("mlp", "cnn", "lstm", "transformer")
    )
    def test_ordinary_models_keep_the_buckets(self, library, kind):
        model, forward = library(kind)

        def loss_fn(model, x, key):
            logits = forward(model, x, key).reshape(len(x), -1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, x[:, 0].argmax(1) % 3)

        step = chosen(loss_fn, model)
        self.assertEqual(step.view, "per_replica", step.reason)

    @parameterized.named_parameters(
        ("attention", lambda x, key: jax.nn.dot_product_attention(*[x[..., None]] * 3)),
        ("two_views", lambda x, key: jnp.subtract(*jnp.split(jnp.concatenate([x, x * x]), 2))),
        ("resize", lambda x, key: jax.image.resize(x, (len(x), 8, 8), "bilinear")),
        ("top_k", lambda x, key: jax.lax.top_k(x, 2)[0]),
        ("noise", lambda x, key: x - jax.random.normal(key, x.shape)),
        ("interleaved", lambda x, key: x.at[..., ::2].set(x[..., 1::2])),
        ("auc", lambda x, key: jaxdist.Loss(x, metrics={"auc": jaxdist.auc(x, x > 0)})),
    )
    def test_operations_that_keep_the_rows_apart(self, fn):
        step = chosen(lambda w, x, key: fn(w * x, key), 1.0)
        self.assertEqual(step.view, "per_replica", step.reason)

    def test_the_reason_names_the_operation_and_the_line(self):
        norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
        loss_fn = lambda norm, x, key: norm(x)  # noqa: E731
        line = f"{__file__}:{loss_fn.__code__.co_firstlineno}"
        self.assertRegex(chosen(loss_fn, norm).reason, f"`reduce_sum` in BatchNorm .* at {line}$")

    def test_what_is_not_known_counts_as_mixing(self):
        def loss_fn(w, x, key):
            return w * jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        self.assertIn("pure_callback", chosen(loss_fn, 1.0).reason)
        self.assertEqual(chosen(loss_fn, 1.0, batch_view="per_replica").view, "per_replica")

    @parameterized.parameters((0.0, "per_replica"), (0.1, "whole"))
    def test_fused_attention_by_a_stand_in(self, rate, view):
        attention = core.Primitive("dot_product_attention_fwd_wrapper")
        attention.def_abstract_eval(lambda query, *_, **__: query)
        step = chosen(lambda w, x, key: attention.bind(x, x, w * x, dropout_rate=rate), 1.0)
        self.assertEqual(step.view, view, step.reason)


if __name__ == "__main__":
    absltest.main()
