"""Each strategy in NumPy, replica by replica, on SGD with momentum."""

import math

import jax
import numpy as np

from tests import models

RATE, MOMENTUM = 0.1, 0.9


def _mean(trees):
    return jax.tree.map(lambda *arrays: np.mean(arrays, axis=0), *trees)


def _run(batches, replicas, reduce=lambda t, grads: grads, sync=lambda t, ps, loss: ps, rate=None):
    """Returns each replica's weights."""
    params = [models.mlp()] * replicas
    traces = [dict.fromkeys(params[0], 0.0)] * replicas
    for t, batch in enumerate(batches, 1):
        parts = [{n: np.split(x, replicas)[i] for n, x in batch.items()} for i in range(replicas)]
        results = [models.mlp_loss_and_grad(p, part) for p, part in zip(params, parts, strict=True)]
        losses, grads = zip(*jax.device_get(results), strict=True)
        traces = jax.tree.map(lambda m, g: MOMENTUM * m + g, traces, list(reduce(t, grads)))
        step = rate(t - 1) if rate else RATE
        params = jax.tree.map(lambda p, m, step=step: p - step * m, params, traces)
        params = sync(t, params, np.mean(losses))
    return params


def all_reduce(batches, replicas, wire_dtype=np.float32):
    def narrow(tree):
        return jax.tree.map(lambda x: x.astype(wire_dtype).astype(np.float32), tree)

    return _run(batches, replicas, lambda t, grads: [narrow(_mean(narrow(grads)))] * replicas)


def local_sgd(batches, replicas, syncs):
    return _run(batches, replicas, sync=lambda t, p, _: [_mean(p)] * replicas if t in syncs else p)


def adaptive(batches, replicas, period, warmup, max_period, rate):
    """Also returns the steps that ended in a sync."""
    syncs, first_loss, current = [], None, period

    def sync(t, params, loss):
        nonlocal first_loss, current
        first_loss = first_loss or loss
        if t > warmup and t - (syncs or [0])[-1] != current:
            return params
        syncs.append(t)
        if t > warmup:
            ideal = math.sqrt(period * (rate(0) / rate(t - 1)) * (loss / first_loss))
            current = min(max(math.ceil(ideal), 1), max_period)
        return [_mean(params)] * replicas

    return _run(batches, replicas, sync=sync, rate=rate), syncs


def diloco(batches, replicas, period):
    anchor, trace = models.mlp(), dict.fromkeys(models.mlp(), 0.0)

    def sync(t, params, loss):
        if t % period:
            return params
        for name, mean in _mean(params).items():
            move = anchor[name] - mean
            trace[name] = 0.9 * trace[name] + move
            anchor[name] = anchor[name] - 0.7 * (move + 0.9 * trace[name])
        return [dict(anchor)] * replicas

    return _run(batches, replicas, sync=sync)


def power_sgd(batches, replicas, qs, warmup):
    qs, errors = dict(qs), dict.fromkeys(qs, 0.0)

    def reduce(t, grads):
        result = _mean(grads)
        for name in qs if t > warmup else ():
            matrices = np.array([grad[name] for grad in grads], float) + errors[name]
            p = np.linalg.svd((matrices @ qs[name]).mean(axis=0), full_matrices=False).U
            qs[name] = (matrices.mT @ p).mean(axis=0)
            result[name] = p @ qs[name].T
            errors[name] = matrices - result[name]
        return [result] * replicas

    return _run(batches, replicas, reduce)
