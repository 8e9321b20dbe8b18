"""Small models for the tests of programs, export and the program tools."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import jaxdist


class Mlp(nnx.Module):
    def __init__(self, hidden=8):
        rngs = nnx.Rngs(0)
        self.l1 = nnx.Linear(4, hidden, rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.l2 = nnx.Linear(hidden, 3, rngs=rngs)

    def __call__(self, x):
        return self.l2(self.drop(jax.nn.relu(self.norm(self.l1(x)))))


def mlp_in_numpy(model, x):
    """What `Mlp` computes in eval mode."""
    l1, norm, l2 = model.l1, model.norm, model.l2
    h = np.asarray(x) @ np.asarray(l1.kernel[...]) + np.asarray(l1.bias[...])
    h = (h - np.asarray(norm.mean[...])) / np.sqrt(np.asarray(norm.var[...]) + 1e-5)
    h = np.maximum(h * np.asarray(norm.scale[...]) + np.asarray(norm.bias[...]), 0)
    return h @ np.asarray(l2.kernel[...]) + np.asarray(l2.bias[...])


class ConvNet(linen.Module):
    @linen.compact
    def __call__(self, images):
        h = linen.max_pool(linen.relu(linen.Conv(4, (3, 3), name="conv")(images)), (2, 2), (2, 2))
        return linen.Dense(3, name="head")(h.mean((1, 2)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, x):
        return x + self.attention(self.norm(x))


class Transformer(nnx.Module):
    """It has a scan, a cond, and an embedding that is also its output layer."""

    def __init__(self, layers=2):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(16, 8, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(layers))

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        x, _ = jax.lax.scan(lambda h, _: (jnp.tanh(h), None), x, length=3)
        return self.embed.attend(jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x))


ROWS = jaxdist.InputSpec([None, 4], name="x")
TOKENS = jaxdist.InputSpec([None, None], "int32", name="tokens")


def rows(count, width=4):
    return np.random.default_rng(count).normal(size=(count, width)).astype(np.float32)


def training_step(model, replicas=2):
    def loss_fn(model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])

    trainer = jaxdist.DataParallel(
        loss_fn, optax.adam(1e-2), replicas=replicas, batch_view="per_replica"
    )
    return trainer.program(trainer.init(model), {"x": rows(8), "y": np.zeros(8, np.int32)})
