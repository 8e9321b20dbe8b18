"""A small click model and its data, which depend on nothing but seeds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist


def weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"table": (40, 8), "hidden": (8, 16), "bias": (16,), "out": (16,)}
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def batch(seed, rows=8):
    ids = np.random.default_rng(seed).integers(0, 40, rows, dtype=np.int32)
    return {"id": ids, "clicked": (ids % 3 == 0).astype(np.float32)}


def logits(model, rows):
    return jnp.tanh(model["table"][rows["id"]] @ model["hidden"] + model["bias"]) @ model["out"]


def losses(model, rows, key=None):
    return optax.sigmoid_binary_cross_entropy(logits(model, rows), rows["clicked"])


def losses_with_auc(model, rows, key):
    ranking = jaxdist.auc(jax.nn.sigmoid(logits(model, rows)), rows["clicked"])
    return jaxdist.Loss(losses(model, rows), metrics={"auc": ranking})


def noisy_losses(model, rows, key):
    kept = jax.random.bernoulli(key, 0.8, model["out"].shape)
    return losses({**model, "out": model["out"] * kept}, rows)


def flat(model):
    """Returns all weights as a list, which JSON carries without loss."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(model)]).tolist()
