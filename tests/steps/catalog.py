"""Losses of many kinds, the batches to try them on, and what plain `jit` makes of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdist
from jaxdist import Loss

RATE = 0.1
SIZES = (24, 12, 7, 7)  # Full, short, uneven, and uneven again as a local batch.
entropy = optax.softmax_cross_entropy_with_integer_labels


class Case(NamedTuple):
    loss_fn: Callable
    model: Callable
    view: str  # Of a full batch.


CASES = {}


def batches():
    rng = np.random.default_rng(0)
    return [
        {
            "x": rng.normal(size=(size, 4)).astype(np.float32),
            "other": rng.normal(size=(size, 4)).astype(np.float32),
            "y": rng.permutation(size).astype(np.int32) % 3,
            "mask": (rng.random((size, 3)) < np.linspace(1, 0.2, size)[:, None]).astype(np.float32),
        }
        for size in SIZES
    ]


def variables():
    rng = np.random.default_rng(1)
    shapes = {"w": (4, 3), "v": (4, 3), "experts": (3, 4, 3)}
    params = {name: rng.normal(size=shape).astype(np.float32) / 2 for name, shape in shapes.items()}
    state = {"counts": np.zeros(3, np.int32), "total": np.float32(0), "queue": np.ones((9, 3), "f")}
    return {"params": params, "state": state}


def case(view, model=variables):
    return lambda fn: CASES.setdefault(fn.__name__, Case(fn, model, view)).loss_fn


def hidden(m, b):
    return b["x"] @ m["params"]["w"]


def per_row(m, b):
    return entropy(hidden(m, b), b["y"])


def with_state(m, **new):
    return m | {"state": m["state"] | new}


class Normed(nnx.Module):
    def __init__(self, axis_name=None):
        self.dense = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(3, momentum=0.5, axis_name=axis_name, rngs=nnx.Rngs(0))


class LinenNormed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train, momentum=0.5)(nn.Dense(3)(x))


@case("whole", Normed)
def batch_norm_in_nnx(m, b, key):
    logits = m.norm(m.dense(b["x"]))
    return Loss(entropy(logits, b["y"]), metrics={"right": logits.argmax(1) == b["y"]})


@case("whole", lambda: Normed(jaxdist.REPLICA_AXIS))
def batch_norm_with_an_axis_name(m, b, key):
    return entropy(m.norm(m.dense(b["x"])), b["y"])


@case("whole", lambda: LinenNormed().init(jax.random.key(0), np.ones((1, 4)), False))
def batch_norm_in_linen(m, b, key, *, train):
    logits, updated = LinenNormed().apply(m, b["x"], train, mutable="batch_stats")
    return Loss(entropy(logits, b["y"]), model=m | updated)


@case("whole")
def contrastive(m, b, key):
    scores = hidden(m, b) @ (b["other"] @ m["params"]["v"]).T
    return entropy(scores, jnp.arange(len(scores)))


@case("whole")
def contrastive_by_all_gather(m, b, key):
    own, axis = hidden(m, b), jaxdist.REPLICA_AXIS
    scores = own @ jax.lax.all_gather(b["other"] @ m["params"]["v"], axis, tiled=True).T
    return entropy(scores, jnp.arange(len(own)) + len(own) * jax.lax.axis_index(axis))


@case("whole")
def mixup_with_the_neighbour(m, b, key):
    return per_row(m, b | {"x": 0.7 * b["x"] + 0.3 * jnp.roll(b["x"], 1, axis=0)})


@case("whole")
def mixup_at_random(m, b, key, *, step):
    order = jnp.argsort(jnp.sin(jnp.arange(len(b["x"])) * (step + 1.7)))
    return per_row(m, b | {"x": 0.7 * b["x"] + 0.3 * b["x"][order]})


@case("whole")
def experts_with_a_capacity(m, b, key):
    gates = jax.nn.softmax(hidden(m, b))
    chosen = jax.nn.one_hot(gates.argmax(1), 3)
    admitted = chosen * (chosen.cumsum(0) <= 3)
    logits = jnp.einsum("be,bd,edc->bc", admitted * gates, b["x"], m["params"]["experts"])
    return Loss(entropy(logits, b["y"]), metrics={"admitted": admitted.sum(1)})


@case("whole")
def load_balancing(m, b, key):
    return per_row(m, b) + (jax.nn.softmax(hidden(m, b)).mean(0) ** 2).sum()


@case("whole")
def masked_mean(m, b, key):
    return (hidden(m, b) ** 2 * b["mask"]).sum() / b["mask"].sum()


@case("whole")
def mean_where(m, b, key):
    return per_row(m, b).mean(where=b["y"] > 0)


@case("whole")
def scalar_sum(m, b, key):
    return per_row(m, b).sum() / 10


@case("whole")
def divided_by_the_length(m, b, key):
    return per_row(m, b) / len(b["x"])


@case("whole")
def root_mean_square(m, b, key):
    return jnp.sqrt((hidden(m, b) ** 2).mean())


@case("whole")
def pairwise_ranking(m, b, key):
    scores = hidden(m, b)[:, 0]
    return Loss(jax.nn.softplus(scores - scores[:, None]), b["y"][:, None] > b["y"])


@case("whole")
def hardest_rows(m, b, key):
    return jax.lax.top_k(per_row(m, b), 3)[0]


@case("whole")
def normalized_advantages(m, b, key):
    return per_row(m, b) * jax.nn.standardize(b["other"][:, 0])


@case("whole")
def covariance(m, b, key):
    return (jnp.cov(hidden(m, b).T) ** 2).sum() / 10


@case("whole")
def weights_from_the_batch(m, b, key):
    return Loss(per_row(m, b), 1 / jnp.bincount(b["y"], length=3)[b["y"]])


@case("whole")
def largest_as_a_metric(m, b, key):
    return Loss(per_row(m, b), metrics={"most": b["x"].max(), "sum": b["mask"].sum()})


@case("whole")
def codebook_counts(m, b, key):
    counts = m["state"]["counts"] + jnp.bincount(hidden(m, b).argmax(1), length=3)
    new = with_state(m, counts=counts, total=m["state"]["total"] + len(b["x"]))
    return Loss(per_row(m, b), model=new)


@case("whole")
def queue_of_negatives(m, b, key):
    own, queue = hidden(m, b), m["state"]["queue"]
    new = with_state(m, queue=jnp.concatenate([queue, own])[-len(queue) :])
    return Loss(jax.nn.logsumexp(own @ queue.T, axis=1), model=new)


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity


@case("whole")
def backward_pass_that_mixes(m, b, key):
    return entropy(with_backward(lambda g: g - g.mean(0))(hidden(m, b)), b["y"])


@case("whole")
def backward_pass_that_clips(m, b, key):
    return entropy(with_backward(lambda g: g.clip(-0.02, 0.02))(hidden(m, b)), b["y"])


@case("per_replica")
def reversed_gradient(m, b, key):
    return entropy(with_backward(jnp.negative)(hidden(m, b)), b["y"])


@case("per_replica")
def scalar_mean_with_a_penalty(m, b, key, *, step):
    return per_row(m, b).mean() + step * (m["params"]["v"] ** 2).sum()


@case("per_replica")
def tokens_with_a_mask(m, b, key):
    return Loss(hidden(m, b) ** 2, b["mask"], {"positive": (hidden(m, b) > 0, b["mask"])})


@case("per_replica")
def picked_by_position(m, b, key):
    logits = jax.nn.log_softmax(hidden(m, b))
    new = with_state(m, total=m["state"]["total"] + 1)
    return Loss(-logits[jnp.arange(len(logits)), b["y"]], model=new)


def mean(values, weights=None):
    weights = jnp.broadcast_to(1.0 if weights is None else weights, jnp.shape(values))
    return (values * weights).sum() / weights.sum()


def arrays(model):
    return jax.tree.leaves(nnx.state(model) if isinstance(model, nnx.Module) else model)


@functools.cache
def by_plain_jit(name):
    """Returns each step's metrics, and the model's arrays at the end."""
    loss_fn, make_model, _ = CASES[name]
    code, model = loss_fn.__code__, make_model()
    keywords = code.co_varnames[3 : 3 + code.co_kwonlyargcount]
    is_nnx = isinstance(model, nnx.Module)
    if is_nnx:
        graph, params, state = nnx.split(model, nnx.Param, ...)
        model = {"params": params, "state": state}

    def objective(params, model, batch, step):
        model = model | {"params": params}
        live = nnx.merge(graph, *model.values(), copy=True) if is_nnx else model
        given = {"train": True, "step": step}
        loss = loss_fn(live, batch, None, **{word: given[word] for word in keywords})
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        metrics = {"loss": (loss.values, loss.weights), **(loss.metrics or {})}
        metrics = {n: mean(*m) if isinstance(m, tuple) else mean(m) for n, m in metrics.items()}
        new = model | {"state": nnx.state(live, nnx.BatchStat)} if is_nnx else loss.model or model
        return metrics["loss"], (metrics, new)

    @jax.jit
    def step(model, batch, number):
        def alone():  # One device is an axis of size 1.
            return jax.grad(objective, has_aux=True)(model["params"], model, batch, number)

        stacked = jax.vmap(alone, axis_name=jaxdist.REPLICA_AXIS, axis_size=1)()
        grads, (metrics, new) = jax.tree.map(lambda x: x[0], stacked)
        params = jax.tree.map(lambda p, g: p - RATE * g, model["params"], grads)
        return new | {"params": params}, metrics

    history = []
    for number, batch in enumerate(batches()):
        model, metrics = step(model, batch, number)
        history.append(metrics)
    return history, arrays(nnx.merge(graph, *model.values()) if is_nnx else model)


def by_jaxdist(name, own_rows=slice(None), **options):
    """Returns what `by_plain_jit` does, and the view of the first step."""
    trainer = jaxdist.DataParallel(CASES[name].loss_fn, optax.sgd(RATE), **options)
    state, history, (*common, last) = trainer.init(CASES[name].model()), [], batches()
    view = trainer.explain(state, common[0]).view
    for batch in (*common, trainer.local_batch({n: x[own_rows] for n, x in last.items()})):
        state, metrics = trainer.step(state, batch)
        history.append(metrics)
    return (history, arrays(trainer.model(state))), view
