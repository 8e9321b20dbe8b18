"""Small models, batches and assertions that several test modules share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def mlp(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (6, 8), "b1": (8,), "w2": (8, 5), "b2": (5,)}
    return {name: 0.5 * rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def mlp_losses(p, batch, key=None):
    return (jnp.tanh(batch["x"] @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"] - batch["y"]) ** 2


def mlp_batches(*sizes, seed=1):
    rng = np.random.default_rng(seed)
    return [
        {
            "x": rng.normal(size=(size, 6)).astype(np.float32),
            "y": rng.normal(size=(size, 5)).astype(np.float32),
        }
        for size in sizes
    ]


mlp_loss_and_grad = jax.jit(jax.value_and_grad(lambda p, batch: mlp_losses(p, batch).mean()))


def on_one_device(optimizer, params, batches, loss_and_grad=mlp_loss_and_grad):
    """The oracle: a plain optax loop. Returns the weights and the losses."""
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def update(grads, state, params, loss):
        updates, state = optimizer.update(grads, state, params, value=loss)
        return optax.apply_updates(params, updates), state

    state, losses = optimizer.init(params), []
    for batch in batches:
        loss, grads = loss_and_grad(params, batch)
        params, state = update(grads, state, params, loss)
        losses.append(float(loss))
    return params, losses


def train(trainer, model, batches, seed=0):
    """Returns the final state and the losses."""
    state, losses = trainer.init(model, seed), []
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        losses.append(float(metrics["loss"]))
    return state, losses


def assert_close(actual, expected, tolerance=2e-5):
    def check(path, a, e):
        a, e = np.asarray(a, complex), np.asarray(e, complex)
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, e, tolerance, tolerance, equal_nan=False, err_msg=name)

    jax.tree.map_with_path(check, actual, expected)


def assert_identical(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_array_equal(a, e, strict=True), actual, expected)
