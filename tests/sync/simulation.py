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


def default_outer(sync):
    """Returns DiLoCo's outer rate and momentum at the sync of this number, from 1."""
    return np.interp(sync, [1, 51], [1, 0.7]), np.interp(sync, [1, 51], [0, 0.9])


def diloco(batches, replicas, period):
    anchor, trace = models.mlp(), dict.fromkeys(models.mlp(), 0.0)

    def sync(t, params, loss):
        if t % period:
            return params
        for name, mean in _mean(params).items():
            move = anchor[name] - mean
            rate, momentum = default_outer(t // period)
            trace[name] = momentum * trace[name] + move
            anchor[name] = anchor[name] - rate * (move + momentum * trace[name])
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


def _through(values, wire):
    """Returns numbers as they come off the wire. Integers have a scale for every 64."""
    if wire not in ("int8", "int4"):
        return values.astype(wire or np.float32).astype(np.float32)
    top, result = {"int8": 127, "int4": 7}[wire], np.zeros_like(values)
    for start in range(0, len(values), 64):
        block = values[start : start + 64]
        if scale := np.float32((np.abs(block).max() / np.float32(top)).astype("bfloat16")):
            result[start : start + 64] = np.clip(np.rint(block / scale), -top, top) * scale
    return result


def streamed(batches, replicas, period, fragments=1, delay=0, wire=None, outer=None, warmup=0):
    """Streaming DiLoCo on one flat vector. Without `outer` it is Local SGD."""
    first = models.mlp()
    names = sorted(first)
    owner = np.concatenate([[i] * first[name].size for i, name in enumerate(names)])

    def flat(tree):
        return np.concatenate([np.ravel(tree[name]) for name in names]).astype(np.float32)

    anchor = flat(first)
    trace, errors, due = np.zeros_like(anchor), np.zeros((replicas, len(anchor)), "f4"), {}

    def mean_on_the_wire(moves, part):
        # Each weight's elements begin a new block, and each replica averages a run of blocks.
        runs = [np.flatnonzero(owner[part] == i) for i in np.unique(owner[part])]
        starts = np.cumsum([0] + [-(-len(run) // 64) * 64 for run in runs])
        places = np.concatenate([s + np.arange(len(r)) for s, r in zip(starts, runs, strict=False)])
        padded = np.zeros((replicas, starts[-1]), "f4")
        padded[:, places] = moves + errors[:, part]
        sent = np.array([_through(row, wire) for row in padded])
        mean = _through(sent.mean(axis=0), wire)
        if wire in ("int8", "int4"):
            averager = np.arange(starts[-1]) // (64 * math.ceil(starts[-1] / 64 / replicas))
            lost = replicas * (sent.mean(axis=0) - mean) * (averager == np.c_[:replicas])
            errors[:, part] = (padded - sent + lost)[:, places]
        return mean[places]

    def sync(t, params, loss):
        weights = np.array([flat(tree) for tree in params])
        if t <= warmup:
            weights[:] = anchor[:] = weights.mean(axis=0)
        for i in range(fragments):
            number, late = divmod(t - warmup - (i + 1) * period // fragments, period)
            part = slice(len(anchor) * i // fragments, len(anchor) * (i + 1) // fragments)
            if number >= 0 and not late:
                then = weights[:, part].copy()
                due[t + delay] = number + 1, part, then, mean_on_the_wire(anchor[part] - then, part)
        if t in due:
            number, part, then, move = due.pop(t)
            rate, momentum = outer(number) if outer else (1, 0)
            trace[part] = momentum * trace[part] + move
            anchor[part] -= rate * (move + momentum * trace[part])
            weights[:, part] = anchor[part] + (weights[:, part] - then)
        return [
            {name: row[owner == i].reshape(first[name].shape) for i, name in enumerate(names)}
            for row in weights
        ]

    return _run(batches, replicas, sync=sync)
