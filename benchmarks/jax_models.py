"""The workloads' per-row losses in JAX."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import HEADS


def _residual(p, h):
    for i in range(len(p) // 2):
        h = h + jnp.tanh(h @ p[f"w{i:03}"] + p[f"b{i:03}"])
    return h


def residual_loss(p, h):
    return _residual(p, h) ** 2


def contrastive_loss(p, x):
    scores = _residual(p, x) @ x[:, ::-1].T / x.shape[1] ** 0.5
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(x)))


def convnet_loss(p, h):
    layout = ("NHWC", "HWIO", "NHWC")
    for i in range(len(p) // 3):
        h = jax.lax.conv_general_dilated(h, p[f"kernel{i}"], (1, 1), "SAME", None, None, layout)
        h = jax.nn.relu(jax.nn.standardize(h, axis=(0, 1, 2)) * p[f"scale{i}"] + p[f"bias{i}"])
    return (h.mean(axis=(1, 2)) - 1) ** 2


def transformer_loss(p, tokens):
    def dense(name, x):
        return x @ p[f"{name}_w"] + p[f"{name}_b"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}_w"] + p[f"{name}_b"]

    h = p["embed"][tokens[:, :-1]] + p["position"]
    rows, length, width = h.shape
    causal = jnp.tril(jnp.ones((length, length), bool))
    for i in range(len(p) // 12):
        qkv = dense(f"qkv{i}", norm(f"first{i}", h)).reshape(rows, length, 3, HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scores = jnp.where(causal, q @ k.mT / (width // HEADS) ** 0.5, -jnp.inf)
        mixed = (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(h.shape)
        h = h + dense(f"out{i}", mixed)
        h = h + dense(f"down{i}", jax.nn.relu(dense(f"up{i}", norm(f"second{i}", h))))
    return optax.softmax_cross_entropy_with_integer_labels(h @ p["head"], tokens[:, 1:])


def losses(workload):
    return globals()[f"{workload.loss}_loss"]
