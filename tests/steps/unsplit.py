"""A graph net and a PINN, whose batches are not just rows. As a script, it checks them in a job."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist
from tests import models

OPTIMIZER = optax.adam(0.01, eps=1e-3)


def graph_loss(p, graph, key=None):
    h = jnp.tanh(graph["nodes"] @ p["w1"] + p["b1"])
    h += jax.ops.segment_sum(h[graph["edges"][:, 0]], graph["edges"][:, 1], len(h))
    return (h @ p["w2"] + p["b2"]) ** 2


def pinn_loss(p, points, key=None):
    def u(x):
        return (jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"]).sum()

    laplacians = jax.vmap(lambda x: jnp.trace(jax.hessian(u)(x)))(points["interior"])
    return (laplacians**2).mean() + ((jax.vmap(u)(points["boundary"]) - 1) ** 2).mean()


def problems():
    """Yields a loss, its batch, and the name of the part that is not rows."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(12, 6)).astype("f")
    yield graph_loss, {"nodes": rows, "edges": rng.integers(12, size=(17, 2))}, "edges"
    yield pinn_loss, {"interior": rows, "boundary": rng.normal(size=(5, 6)).astype("f")}, "boundary"


def check(replicas=None, locally=False):
    for loss_fn, batch, name in problems():
        trainer = jaxdist.DataParallel(loss_fn, OPTIMIZER, replicas=replicas)
        marked = batch | {name: jaxdist.unsplit(batch[name])}
        given = [marked, jaxdist.unsplit(batch)]
        if locally:  # Rank 0 has all rows, and the others borrow what they lack.
            given.append(trainer.local_batch(None if jax.process_index() else marked))
        state, losses = models.train(trainer, models.mlp(), given)
        oracle = jax.jit(jax.value_and_grad(lambda p, b, loss_fn=loss_fn: loss_fn(p, b).mean()))
        expected = models.on_one_device(OPTIMIZER, models.mlp(), [batch] * len(given), oracle)
        models.assert_close((trainer.model(state), losses), expected, 1e-4)


if __name__ == "__main__":
    jaxdist.initialize()
    check(locally=True)
