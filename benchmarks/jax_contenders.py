"""The JAX contenders of `benchmarks.speed`. Arguments: socket, workload, kind, devices."""

import functools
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


def with_fit(model, loss_fn, batch, optimizer=OPTIMIZER, **options):
    trainer = jaxdist.DataParallel(loss_fn, optimizer, **options)
    state = trainer.init(model)

    def run(steps):
        nonlocal state
        records = []
        state = jaxdist.fit(trainer, state, [batch] * steps, on_log=records.append, progress=False)
        return records[-1]["loss"]

    return run


def in_a_loop(step):
    """Keeps one step queued. Without a bound, JAX 0.10.2 can deadlock."""

    def run(steps):
        loss = None
        for _ in range(steps):
            loss, older = step(), loss
            jax.block_until_ready(older)
        return float(np.asarray(loss))

    return run


def place(tree, split=False):
    """Copies arrays to every device. With `split`, each gets a part of the matrices."""

    def one(x):
        sharding = NamedSharding(jaxdist.Replicas().mesh, SPLIT if split and x.ndim > 1 else WHOLE)
        return jax.make_array_from_callback(x.shape, sharding, np.array(x).__getitem__)

    return jax.tree.map(one, tree)


def with_jit(weights, losses, batch, optimizer=OPTIMIZER, exchange=True, split=False):
    def update(state, batch):
        params, moments = state
        loss, grads = jax.value_and_grad(lambda p: losses(p, batch).mean())(params)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    mesh = jaxdist.Replicas().mesh
    if not exchange:
        specs = {"in_specs": (WHOLE, SPLIT), "out_specs": WHOLE}
        update = jax.shard_map(update, mesh=mesh, check_vma=False, **specs)
    state = place((weights, optimizer.init(weights)), split)
    shardings = (jax.tree.map(lambda x: x.sharding, state), NamedSharding(mesh, WHOLE))
    compiled = jax.jit(update, donate_argnums=0, out_shardings=shardings)
    sharding = NamedSharding(mesh, SPLIT)

    def step():
        nonlocal state
        rows = jax.make_array_from_callback(batch.shape, sharding, batch.__getitem__)
        state, loss = compiled(state, rows)
        return loss

    return in_a_loop(step)


def with_nnx_jit(weights, losses, batch):
    from flax import nnx

    model = as_module(place(weights), losses)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    sharding = NamedSharding(jaxdist.Replicas().mesh, SPLIT)

    @nnx.jit
    def update(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda model: model(batch).mean())(model)
        optimizer.update(model, grads)
        return loss

    return in_a_loop(lambda: update(model, optimizer, jax.device_put(batch, sharding)))


def main(address, name, kind, devices):
    jaxdist.initialize(cpu_devices=int(devices))
    workload = WORKLOADS[name]
    weights, losses = workload.weights(), jax_models.losses(workload)
    batch = workload.batch(workload.rows * jax.device_count())
    with_pytree = functools.partial(with_fit, weights, lambda p, x, key: losses(p, x), batch)
    run = {
        "jaxdist": with_pytree,
        "shard_optimizer": lambda: with_pytree(shard_optimizer=True),
        "shard_weights": lambda: with_pytree(shard_weights=True),
        "jaxdist_nnx": lambda: with_fit(as_module(weights, losses), lambda m, x, _: m(x), batch),
        "jit": lambda: with_jit(weights, losses, batch),
        "sharded_jit": lambda: with_jit(weights, losses, batch, split=True),
        "nnx_jit": lambda: with_nnx_jit(weights, losses, batch),
        "no_exchange": lambda: with_jit(weights, losses, batch, exchange=False),
    }[kind]()
    contender.serve(address, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
