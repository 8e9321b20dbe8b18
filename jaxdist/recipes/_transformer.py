"""The language model's layers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

BYTES = 256


def has_fast_bfloat16(device: jax.Device) -> bool:
    """Whether it multiplies in bfloat16: a TPU, or an NVIDIA GPU from Ampere on."""
    if "NVIDIA" in device.device_kind:
        return float(device.compute_capability) >= 8
    return device.platform == "tpu"


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, cudnn: bool) -> jax.Array:
    _, length, heads, size = q.shape
    # Each head favours recent bytes at its own rate (ALiBi), which need not be learnt first.
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    slopes = 2 ** (-8 / heads * np.arange(heads, dtype=np.float32))[:, None, None]
    bias = -slopes * distance.astype(jnp.float32)
    fits_cudnn = q.dtype.itemsize == 2 and size % 8 == 0 and size <= 128 and length % 64 == 0
    if cudnn and fits_cudnn:
        bias = bias[None].astype(q.dtype)
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=True, implementation="cudnn")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * size**-0.5
    scores = jnp.where(distance >= 0, scores + bias, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", nnx.softmax(scores).astype(v.dtype), v)


class _Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            init = nnx.initializers.normal(0.02)
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)

        self.heads = heads
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = linear(width, 3 * width)
        self.out = linear(width, width)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = linear(width, 4 * width)
        self.down = linear(4 * width, width)

    def __call__(self, x: jax.Array, cudnn: bool) -> jax.Array:
        rows, length, width = x.shape
        qkv = self.qkv(self.attention_norm(x))
        qkv = qkv.reshape(rows, length, 3, self.heads, width // self.heads)
        q, k, v = jnp.unstack(qkv, axis=2)
        x = x + self.out(_attend(q, k, v, cudnn).reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    """Maps bytes `[rows, length]` to the logits of each one's successor, `[rows, length, 256]`."""

    def __init__(self, depth: int, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(BYTES, width, rngs=rngs)
        self.embed.dtype = None  # type: ignore[assignment]  # Or it casts its table to float32.
        self.blocks = nnx.List([_Block(width, heads, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, BYTES, rngs=rngs)

    def __call__(self, tokens: jax.Array, *, cudnn: bool = False) -> jax.Array:
        """With `cudnn`, 16-bit weights use its attention, which is fast but cannot be stored."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, cudnn)
        return self.head(self.norm(x))
