"""Small models of the common kinds. Each entry returns a model, its input specs and constraints."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdist import InputSpec, recipes

VOCAB, WIDTH, HEADS, CONTEXT = 40, 16, 2, 24
TOKENS = InputSpec([None, "t"], "int32", name="tokens")
IMAGES = InputSpec([None, "h", "w", 3], name="images")
SERIES = InputSpec([None, "t", 4], name="series")
MODELS = {}


def model(make):
    MODELS[make.__name__] = make
    return make


def _linen(module, *shapes):
    variables = jax.jit(module.init)(jax.random.key(0), *(np.ones(s, np.float32) for s in shapes))
    return module.bind(variables)


@model
def mlp(rngs):
    layers = nnx.Linear(8, 16, rngs=rngs), nnx.gelu, nnx.Linear(16, 3, rngs=rngs), nnx.log_softmax
    return nnx.Sequential(*layers), [InputSpec([None, 8], name="x")], []


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.conv = nnx.Conv(8, 8, (3, 3), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(8, 5, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.norm(self.stem(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), "SAME")
        return self.head(self.dropout(nnx.relu(x + self.conv(x)).mean((1, 2))))


@model
def cnn_with_batch_norm(rngs):
    net = ResNet(rngs)
    net.norm.mean[...], net.norm.var[...] = np.linspace([-1, 0.5], [1, 2], 8, dtype="f").T
    net.eval()
    return net, [IMAGES], ["h >= 4", "w >= 4"]


@model
def depthwise_cnn_with_pooling(rngs):
    net = nnx.Sequential(
        nnx.Conv(3, 6, (3, 3), feature_group_count=3, kernel_dilation=2, rngs=rngs),
        nnx.GroupNorm(6, num_groups=2, rngs=rngs),
        jax.nn.hard_swish,
        functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2)),
        functools.partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2)),
        lambda x: x.reshape(x.shape[0], -1),
        nnx.Linear(54, 4, rngs=rngs),
    )
    return net, [InputSpec([None, 12, 12, 3], name="images")], []


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.down = nnx.Conv(3, 4, (3, 3), strides=2, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (4, 4), strides=2, rngs=rngs)
        self.head = nnx.Conv(11, 2, (3, 3), padding="REFLECT", rngs=rngs)

    def __call__(self, images):
        low = nnx.silu(self.down(images))
        resized = jax.image.resize(low, (*images.shape[:3], 4), "bilinear")
        return nnx.sigmoid(self.head(jnp.concatenate([images, self.up(low), resized], -1)))


@model
def transposed_convolution(rngs):
    return UNet(rngs), [InputSpec([None, "2*h", 8, 3], name="images")], ["h >= 2"]


class Lstm(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(4, 8, rngs=rngs), rngs=False)
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, series):
        zeros = jnp.zeros((series.shape[0], 8))
        return self.head(self.rnn(series, initial_carry=(zeros, zeros))[:, -1])


@model
def lstm(rngs):
    return Lstm(rngs), [SERIES], []


class BiGru(nn.Module):
    @nn.compact
    def __call__(self, series, lengths):
        both = nn.Bidirectional(nn.RNN(nn.GRUCell(6)), nn.RNN(nn.GRUCell(6)))
        lengths = lengths.astype(jnp.int32) % series.shape[1] + 1
        return nn.Dense(3)(both(series, seq_lengths=lengths))


@model
def bidirectional_gru(rngs):
    return _linen(BiGru(), (1, 2, 4), (1,)), [SERIES, InputSpec([None], "int32")], []


class Vit(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(WIDTH, (4, 4), strides=4)(images).reshape(images.shape[0], -1, WIDTH)
        first = self.param("cls", nn.initializers.normal(), (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(first, (x.shape[0], 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x)), approximate=False))
        return nn.Dense(5)(x[:, 0])


@model
def vision_transformer(rngs):
    return _linen(Vit(), (1, 8, 8, 3)), [InputSpec([None, 8, 8, 3], name="images")], []


def _rotate(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Llama(nnx.Module):
    """One block, with rotary positions, grouped queries, a gated MLP and a tied embedding."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.query = nnx.LinearGeneral(WIDTH, (4, 4), use_bias=False, rngs=rngs)
        self.key_value = nnx.LinearGeneral(WIDTH, (2, HEADS, 4), use_bias=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def _block(self, tokens, start, extend):
        x, positions = self.embed(tokens), start + jnp.arange(tokens.shape[1])
        key, value = jnp.unstack(self.key_value(self.norm(x)), axis=2)
        cache = extend(jnp.stack([_rotate(key, positions), value], 2))
        mask = jnp.arange(cache.shape[1]) <= positions[:, None]
        query = _rotate(self.query(self.norm(x)), positions)
        attended = jax.nn.dot_product_attention(query, *jnp.unstack(cache, axis=2), mask=mask)
        x += attended.reshape(x.shape)
        gate, up = jnp.split(self.up(self.norm(x)), 2, -1)
        return {"logits": self.embed.attend(x + self.down(nnx.silu(gate) * up)), "cache": cache}

    def __call__(self, tokens):
        return self._block(tokens, 0, lambda new: new)["logits"]

    def prefill(self, tokens):
        empty = jnp.zeros((tokens.shape[0], CONTEXT, 2, HEADS, 4))
        out = self._block(tokens, 0, lambda new: jax.lax.dynamic_update_slice(empty, new, [0] * 5))
        return {"logits": out["logits"][:, -1], "cache": out["cache"]}

    def decode(self, token, position, cache):
        def extend(new):
            return jax.lax.dynamic_update_slice_in_dim(cache, new, position, axis=1)

        out = self._block(token[:, None], position, extend)
        return {"logits": out["logits"][:, 0], "cache": out["cache"]}

    def grow(self, token, past):
        return self._block(token[:, None], past.shape[1], lambda new: jnp.hstack([past, new]))


CACHE = InputSpec([None, CONTEXT, 2, HEADS, 4])
DECODE = [InputSpec([None], "int32"), InputSpec([], "int32"), CACHE]


@model
def llama_block(rngs):
    return Llama(rngs), [TOKENS], []


@model
def prefill(rngs):
    return Llama(rngs).prefill, [TOKENS], [f"t <= {CONTEXT}"]


@model
def decode(rngs):
    return Llama(rngs).decode, DECODE, []


@model
def decode_with_a_growing_cache(rngs):
    return Llama(rngs).grow, [DECODE[0], InputSpec([None, "t", 2, HEADS, 4])], []


class Experts(nnx.Module):
    def __init__(self, rngs):
        self.router = nnx.Linear(4, 6, rngs=rngs)
        self.experts = nnx.Param(rngs.normal((6, 4, 4)))

    def __call__(self, series):
        scores, chosen = jax.lax.top_k(self.router(series), 2)
        outputs = jnp.einsum("btd,btkde->btke", series, self.experts[...][chosen])
        mixed = (nnx.softmax(scores)[..., None] * nnx.relu(outputs)).sum(2)
        return {"mixed": mixed, "load": jnp.zeros(6, jnp.int32).at[chosen].add(1)}


@model
def experts_with_top_k(rngs):
    return Experts(rngs), [SERIES], []


class Ranker(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(VOCAB, 8, rngs=rngs), nnx.Linear(12, 5, rngs=rngs)

    def __call__(self, features):
        present = (features["ids"] > 0)[..., None]
        pooled = (self.embed(features["ids"]) * present).sum(1) / jnp.maximum(present.sum(1), 1)
        scores = self.head(jnp.concatenate([pooled, features["dense"]], -1))
        return {"shares": nnx.softmax(scores), "best": scores.argmax(-1), "order": scores.argsort()}


@model
def dicts_in_and_out(rngs):
    features = {"ids": InputSpec([None, "t"], "int32"), "dense": InputSpec([None, 4])}
    return Ranker(rngs), [features], []


def _recipe(recipe):
    recipe.model.eval()
    return recipe.model, [recipe.input_spec], recipe.constraints


@model
def classifier_recipe(rngs):
    return _recipe(recipes.classifier())


@model
def language_model_recipe(rngs):
    return _recipe(recipes.language_model(__file__))
