"""The JAX contenders of `benchmarks.accelerator`."""

import types

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxdist
from benchmarks.jax_contenders import OPTIMIZER, in_a_loop, with_fit


def _attend(qkv):
    fused = "cudnn" if jax.default_backend() == "gpu" else "xla"
    q, k, v = jnp.unstack(qkv, axis=2)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=fused)


def _convolve(x, kernel, stride):
    padding, layout = [(kernel.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)


def _standard(x, axis):
    return jax.nn.standardize(x.astype(jnp.float32), axis).astype(x.dtype)


def _pool(x):
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


OPS = types.SimpleNamespace(
    attend=_attend,
    convolve=_convolve,
    pool=_pool,
    embed=lambda table, ids: table[ids],
    images=lambda x, dtype: x.astype(dtype) / 255,
    layer_norm=lambda x, scale: _standard(x, -1) * scale,
    batch_norm=lambda x, scale, bias: _standard(x, (0, 1, 2)) * scale + bias,
    average=lambda x: x.mean((1, 2)),
    entropy=lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x.astype(jnp.float32), y),
    gelu=jax.nn.gelu,
    relu=jax.nn.relu,
    tanh=jnp.tanh,
)


def devices():
    return jax.device_count()


def peak_bytes():
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def start(kind, workload, weights, batch):
    """Returns a function that takes so many steps, and returns the last loss."""
    if kind == "jit":
        return _by_hand(workload, weights, batch)
    dtype = None if workload.dtype == "float32" else workload.dtype
    return with_fit(
        weights, lambda p, x, key: workload.losses(OPS, p, x), batch, compute_dtype=dtype
    )


def _by_hand(workload, weights, batch):
    def loss_fn(p, batch):
        return workload.losses(OPS, optax.tree.cast(p, workload.dtype), batch).mean()

    @jax.jit(donate_argnums=0)
    def update(state, batch):
        params, moments = state
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, moments = OPTIMIZER.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    mesh = jaxdist.Replicas().mesh
    state = jax.device_put((weights, OPTIMIZER.init(weights)), NamedSharding(mesh, PartitionSpec()))
    split = NamedSharding(mesh, PartitionSpec(jaxdist.REPLICA_AXIS))

    def step():
        nonlocal state
        state, loss = update(state, jax.device_put(batch, split))
        return loss

    return in_a_loop(step)
