"""The models of `benchmarks.planned`, and the steps that one would write for them by hand."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import accelerator_jax, accelerator_models

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


@dataclasses.dataclass(frozen=True)
class Model:
    weights: dict[str, jax.ShapeDtypeStruct]
    loss_fn: Callable
    batch: Callable  # (devices) -> the shapes of a batch.
    trains: Callable = lambda name: True

    @property
    def size(self):
        return sum(weight.size for weight in self.weights.values())


def _array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def _norm(h, scale, bias):
    return jax.nn.standardize(h.astype(jnp.float32)).astype(h.dtype) * (1 + scale) + bias


def _block_shapes(width):
    matrices = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    shapes = {name: (a * width, b * width) for name, (a, b) in matrices.items()}
    shapes |= {f"{name}_bias": shape[1:] for name, shape in shapes.items()}
    return shapes | {f"norm{i}_{part}": (width,) for i in (1, 2) for part in ("scale", "bias")}


def _block(h, p, attention):
    def linear(name, x):
        y = x @ p[name] + p[f"{name}_bias"]
        return y + x @ p[f"{name}_lora_a"] @ p[f"{name}_lora_b"] if f"{name}_lora_a" in p else y

    qkv = linear("qkv", _norm(h, p["norm1_scale"], p["norm1_bias"]))
    q, k, v = jnp.unstack(qkv.reshape(*h.shape[:2], 3, -1, 128), axis=2)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=attention)
    h = h + linear("out", mixed.reshape(h.shape))
    return h + linear(
        "down", jax.nn.gelu(linear("up", _norm(h, p["norm2_scale"], p["norm2_bias"])))
    )


def gpt(
    depth=6, width=1536, rows=4, context=1024, words=32768, rank=0, scanned=False, attention="xla"
):
    """With a `rank`, only LoRA's matrices train. `scanned` layers are also rematerialised."""
    shapes = _block_shapes(width)
    for name in ("qkv", "out", "up", "down") if rank else ():
        shapes |= {f"{name}_lora_a": (shapes[name][0], rank)}
        shapes |= {f"{name}_lora_b": (rank, shapes[name][1])}
    weights = {"embed": (words, width), "place": (context, width), "head": (width, words)}
    if scanned:
        weights |= {name: (depth, *shape) for name, shape in shapes.items()}
    else:
        weights |= {f"{i}_{name}": shape for i in range(depth) for name, shape in shapes.items()}

    def trains(name):
        return not rank or "lora" in name

    def loss_fn(p, tokens, key):
        h = p["embed"][tokens[:, :-1]] + p["place"]
        if scanned:
            layer = jax.checkpoint(lambda h, own: (_block(h, own, attention), None))
            h, _ = jax.lax.scan(layer, h, {name: p[name] for name in shapes})
        else:
            for i in range(depth):
                h = _block(h, {name: p[f"{i}_{name}"] for name in shapes}, attention)
        logits = (h @ p["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])

    return Model(
        {n: _array(*s, dtype="float32" if trains(n) else "bfloat16") for n, s in weights.items()},
        loss_fn,
        lambda devices: _array(rows * devices, context + 1, dtype="int32"),
        trains,
    )


def resnet(rows=128, **sizes):
    workload = accelerator_models.resnet(**sizes)
    one = workload.batch(np.random.default_rng(0), 1)
    return Model(
        {name: _array(*shape) for name, shape in workload.shapes.items()},
        lambda p, batch, key: workload.losses(accelerator_jax.OPS, p, batch),
        lambda n: {name: _array(rows * n, *x.shape[1:], dtype=x.dtype) for name, x in one.items()},
    )


def by_hand(model, devices, dtype="bfloat16", sharded=False):
    """Compiles plain `jit`. If `sharded`, each matrix is split along its first axis."""
    mesh = Mesh(np.array(devices), ("data",))
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("data",)))
    trained = {name: w for name, w in model.weights.items() if model.trains(name)}
    frozen = {name: w for name, w in model.weights.items() if name not in trained}

    def step(state, frozen, batch):
        def loss_fn(params):
            return model.loss_fn(optax.tree.cast(params | frozen, dtype), batch, None).mean()

        params, moments = state
        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    def sharding(x):
        return split if sharded and x.ndim > 1 and len(x) % mesh.size == 0 else whole

    arrays = (trained, jax.eval_shape(OPTIMIZER.init, trained)), frozen
    shardings = jax.tree.map(sharding, arrays)
    jitted = jax.jit(
        step,
        in_shardings=(*shardings, split),
        out_shardings=(shardings[0], whole),
        donate_argnums=0,
    )
    lowered = jitted.lower(*arrays, model.batch(mesh.size))
    return lowered.compile({"xla_gpu_enable_latency_hiding_scheduler": True})
