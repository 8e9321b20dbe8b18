"""The JAX contenders of `benchmarks.speed`. Arguments: socket, workload, kind, devices."""

import sys

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxdist
from benchmarks import contender, jax_models
from benchmarks.workloads import LEARNING_RATE, WORKLOADS

OPTIMIZER = optax.adam(LEARNING_RATE)
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(jaxdist.REPLICA_AXIS)


def as_module(weights, losses):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.weights = nnx.Dict({name: nnx.Param(w) for name, w in weights.items()})

        def __call__(self, batch):
            return losses({name: w[...] for name, w in self.weights.items()}, batch)

    return Model()


def with_trainer(model, loss_fn, batch, strategy=None):
    trainer = jaxdist.DataParallel(loss_fn, OPTIMIZER, strategy)
    state = trainer.init(model)

    def step():
        nonlocal state
        state, metrics = trainer.step(state, batch)
        return metrics["loss"]

    return step


def one_ahead(step):
    """Keeps one step queued. Without a bound, JAX 0.10.2 can deadlock."""
    previous = None

    def bounded():
        nonlocal previous
        previous, older = step(), previous
        jax.block_until_ready(older)
        return previous

    return bounded


def place(tree, spec):
    sharding = NamedSharding(jaxdist.Replicas().mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.array(x).__getitem__), tree
    )


def with_jit(weights, losses, batch, exchange=True):
    def update(state, batch):
        params, moments = state
        loss, grads = jax.value_and_grad(lambda p: losses(p, batch).mean())(params)
        updates, moments = OPTIMIZER.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    mesh = jaxdist.Replicas().mesh
    if not exchange:
        specs = {"in_specs": (WHOLE, SPLIT), "out_specs": WHOLE}
        update = jax.shard_map(update, mesh=mesh, check_vma=False, **specs)
    compiled = jax.jit(update, donate_argnums=0)
    state = place((weights, OPTIMIZER.init(weights)), WHOLE)
    sharding = NamedSharding(mesh, SPLIT)

    def step():
        nonlocal state
        rows = jax.make_array_from_callback(batch.shape, sharding, batch.__getitem__)
        state, loss = compiled(state, rows)
        return loss

    return one_ahead(step)


def with_nnx_jit(weights, losses, batch):
    from flax import nnx

    model = as_module(place(weights, WHOLE), losses)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    sharding = NamedSharding(jaxdist.Replicas().mesh, SPLIT)

    @nnx.jit
    def update(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda model: model(batch).mean())(model)
        optimizer.update(model, grads)
        return loss

    return one_ahead(lambda: update(model, optimizer, jax.device_put(batch, sharding)))


def main(address, name, kind, devices):
    jaxdist.initialize(cpu_devices=int(devices))
    workload = WORKLOADS[name]
    weights, losses = workload.weights(), jax_models.losses(workload)
    batch = workload.batch(workload.rows * jax.device_count())
    step = {
        "jaxdist": lambda: with_trainer(weights, lambda p, x, key: losses(p, x), batch),
        "jaxdist_nnx": lambda: with_trainer(
            as_module(weights, losses), lambda m, x, _: m(x), batch
        ),
        "jit": lambda: with_jit(weights, losses, batch),
        "nnx_jit": lambda: with_nnx_jit(weights, losses, batch),
        "no_exchange": lambda: with_jit(weights, losses, batch, exchange=False),
    }[kind]()
    contender.serve(address, step, lambda loss: float(np.asarray(jax.block_until_ready(loss))))


if __name__ == "__main__":
    main(*sys.argv[1:])
