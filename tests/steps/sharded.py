"""Models for the tests of sharded weights, and what one device makes of them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import jaxdist

WIDTH = 96
# A large epsilon keeps the rounding of gradients near zero from growing into whole steps.
OPTIMIZERS = {
    "adamw": optax.adamw(0.01, eps=1e-3, weight_decay=0.1),
    "clipping": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.9)),
    "lamb": optax.lamb(0.01, eps=1e-3),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=64, eps=1e-6),
    "muon": optax.contrib.muon(0.01, eps=1e-3),
}


def batches():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(size, 97)).astype(np.float32) for size in (24, 24, 13)]


def pytree():
    rng = np.random.default_rng(1)
    shapes = {"odd": (97, 101), "bias": (101,), "up": (101, WIDTH), "layers": (2, WIDTH, WIDTH)}
    return {name: rng.normal(size=shape).astype(np.float32) / 10 for name, shape in shapes.items()}


def pytree_loss(m, x, key):
    hidden = jnp.tanh(x @ m["odd"] + m["bias"]) @ m["up"]
    hidden, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), hidden, m["layers"])
    return (hidden - x[:, :WIDTH]) ** 2


class InNnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(97, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)
        make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(rngs(), 2))


def nnx_loss(m, x, key):
    layers = nnx.scan(lambda h, layer: jnp.tanh(layer(h)), out_axes=nnx.Carry)
    return (layers(m.norm(jnp.tanh(m.up(x))), m.layers) - x[:, :WIDTH]) ** 2


class Layer(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        return jnp.tanh(nn.Dense(WIDTH)(h)), None


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.BatchNorm(False, momentum=0.5)(jnp.tanh(nn.Dense(WIDTH)(x)))
        scanned = nn.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=2)
        return scanned()(hidden, None)[0]


def linen_loss(variables, x, key):
    y, updated = InLinen().apply(variables, x, mutable="batch_stats")
    return jaxdist.Loss((y - x[:, :WIDTH]) ** 2, model=variables | updated)


MODELS = {
    "pytree": (pytree, pytree_loss),
    "nnx": (InNnx, nnx_loss),
    "linen": (lambda: InLinen().init(jax.random.key(0), np.ones((1, 97))), linen_loss),
}


def columns(name, spec):
    """Tensor parallelism: the last axis of each matrix over "tensor"."""
    is_split = spec.ndim > 1 and spec.shape[-1] == WIDTH
    return PartitionSpec(*[None] * (spec.ndim - 1), "tensor") if is_split else PartitionSpec()


def layout(name):
    """Returns the trainer's options for a name such as "sharded_3" or "tensor_2x2"."""
    kind, shape = name.split("_")
    shape = tuple(map(int, shape.split("x")))
    devices = np.array(jax.devices()[: np.prod(shape)])
    if kind == "sharded":
        return {"shard_weights": True, "replicas": list(devices)}
    return {"shard_weights": columns, "mesh": Mesh(devices.reshape(shape), ("data", "tensor"))}


def arrays(model):
    return jax.tree.leaves(nnx.state(model) if isinstance(model, nnx.Module) else model)


@functools.cache
def on_one_device(model_name, optimizer_name):
    """Returns the losses and the model's arrays after a plain loop."""
    (make, loss_fn), optimizer = MODELS[model_name], OPTIMIZERS[optimizer_name]
    model = make()
    graph, params, rest = {
        "pytree": lambda: (None, model, {}),
        "linen": lambda: (None, model["params"], {"batch_stats": model["batch_stats"]}),
        "nnx": lambda: nnx.split(model, nnx.Param, ...),
    }[model_name]()

    def merged(params, rest):
        if graph:
            return nnx.merge(graph, params, rest, copy=True)
        return {"params": params, **rest} if rest else params

    def objective(params, rest, x):
        loss = loss_fn(live := merged(params, rest), x, None)
        if isinstance(loss, jaxdist.Loss):
            return loss.values.mean(), {"batch_stats": loss.model["batch_stats"]}
        return loss.mean(), nnx.state(live, nnx.BatchStat) if graph else rest

    @jax.jit
    def step(params, rest, state, x):
        (loss, rest), grads = jax.value_and_grad(objective, has_aux=True)(params, rest, x)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), rest, state, loss

    state, losses = optimizer.init(params), []
    for x in batches():
        params, rest, state, loss = step(params, rest, state, x)
        losses.append(loss)
    return losses, arrays(merged(params, rest))


def by_jaxdist(model_name, optimizer_name, layout_name, **options):
    make, loss_fn = MODELS[model_name]
    options |= layout(layout_name)
    trainer = jaxdist.DataParallel(loss_fn, OPTIMIZERS[optimizer_name], **options)
    state, losses = trainer.init(make), []
    for x in batches():
        state, metrics = trainer.step(state, x)
        losses.append(metrics["loss"])
    return losses, arrays(trainer.model(state, gather=True))
