"""Draws a trainer and a problem at random, and compares a few steps with plain `jit`.

`python -m tests.steps.drawn 0 300` runs many seeds, and prints those that fail. With a third
argument, `gpu`, the steps are planned as for a GPU.
"""

import contextlib
import sys
import tempfile
import traceback
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import jaxdist
from tests import models
from tests.accelerators import planning

WORDS = 12
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(optax.linear_schedule(0.1, 0.01, 3), 0.9),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.02, eps=0.1)),
    "lamb": optax.lamb(0.02, eps=0.1),
    "every_other": optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    "careful": optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(0.02, eps=0.1), 3),
}


class Module(nnx.Module):
    def __init__(self, weights, mean):
        self.weights = nnx.Dict({name: nnx.Param(x) for name, x in weights.items()})
        self.mean = nnx.BatchStat(mean)


class Fields(eqx.Module):
    weights: dict
    mean: jax.Array


def _write(module, mean):
    module.mean[...] = mean


# For each kind of model: how to make one, to read it, and to give it a new mean.
KINDS = {
    "pytree": (lambda w, m: [w, m], tuple, lambda model, mean: [model[0], mean]),
    "linen": (
        lambda w, m: {"params": w, "stats": {"mean": m}},
        lambda model: (model["params"], model["stats"]["mean"]),
        lambda model, mean: {**model, "stats": {"mean": mean}},
    ),
    "nnx": (
        Module,
        lambda model: ({n: w[...] for n, w in model.weights.items()}, model.mean[...]),
        _write,
    ),
    "equinox": (
        Fields,
        lambda model: (model.weights, model.mean),
        lambda model, mean: Fields(model.weights, mean),
    ),
}
ROW_WISE = ("rows", "tokens", "mean", "labels", "unsplit")
MIXING = ("centred", "statistics", "root", "by_size")


def objective(loss, w, mean, batch):
    """Returns the values, their weights, and the new mean."""
    h = w["table"][batch["ids"]].mean(axis=1)
    if loss in ("centred", "statistics"):
        mean, h = (0.9 * mean + 0.1 * h.mean(0) if loss == "statistics" else mean), h - h.mean(0)
    out = jnp.tanh(h @ w["hidden"] + w["bias"]) @ w["head"]
    errors = (out.astype(jnp.float32) - batch["y"]) ** 2
    values = {
        "mean": errors.mean,
        "labels": lambda: optax.softmax_cross_entropy_with_integer_labels(
            out, batch["ids"][:, 0] % 3
        ),
        "unsplit": lambda: errors + (w["bias"][batch["some"]] ** 2).mean(),
        "root": lambda: jnp.sqrt(errors.mean()),
        "by_size": lambda: errors * (1 + len(errors) % 3),
    }.get(loss, lambda: errors)()
    return values, batch["y"] > -0.5 if loss == "tokens" else None, mean


def draw_options(rng, loss, optimizer):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    options = {"donate": pick(True, False), "shard_optimizer": pick(False, False, True)}
    if loss in ROW_WISE:
        options["micro_batches"] = pick(1, 1, 2, 3)
    where = pick("replicas", "replicas", "replicas", "sharded", "mesh", "mesh")
    if where == "mesh":
        shape = pick((2, 2), (3, 2), (2, 4), (4, 1), (1, 2))
        options["mesh"] = Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("d", "t"))
        options["batch_axes"] = pick("d", "d", "t", ("d", "t"))
        specs = {
            "table": pick(None, PartitionSpec("t"), PartitionSpec(None, "t"), PartitionSpec("d")),
            "hidden": pick(None, PartitionSpec("t"), PartitionSpec(None, "t")),
        }
        options["shard_weights"] = pick(False, True, lambda name, _: specs.get(name.split(".")[-1]))
        return options
    options["replicas"] = pick(1, 2, 3, 4, 8)
    if where == "sharded":
        options["shard_weights"] = True
    elif loss in ROW_WISE and loss != "tokens" and optimizer == "sgd" and pick(True, False):
        return options | {"strategy": jaxdist.LocalSGD(1), "shard_optimizer": False}
    else:
        views = ("auto", "auto", "whole", *["per_replica"] * (loss in ROW_WISE))
        options["batch_view"] = pick(*views)
    return options | {"strategy": pick(None, None, jaxdist.GradAllReduce(pick(0, 300)))}


def check(seed):
    rng = np.random.default_rng(seed)
    kind, loss, optimizer = (
        str(rng.choice(list(x))) for x in (KINDS, ROW_WISE + MIXING, OPTIMIZERS)
    )
    width = int(rng.choice([4, 8, 100, 100, 512]))  # Packed, sharded and left in place.
    shapes = {
        "table": (WORDS, width),
        "hidden": (width, width),
        "bias": (width,),
        "head": (width, 3),
    }
    weights = {n: rng.normal(0, s[0] ** -0.5, s).astype("f") for n, s in shapes.items()}
    frozen = str(rng.choice(["nothing", "nothing", "table", "hidden"]))
    dtype = rng.choice([None, None, None, None, "float32", "bfloat16"])
    first, second = (draw_options(rng, loss, optimizer) for _ in range(2))
    if any(getattr(options.get("strategy"), "local", False) for options in (first, second)):
        first, second = (
            (first, first) if getattr(first.get("strategy"), "local", 0) else (second, second)
        )
    large, small = sorted(rng.choice([1, 2, 3, 4, 5, 7, 8, 12, 16, 19], 2), reverse=True)
    batches = [
        {
            "ids": rng.integers(WORDS, size=(size, 2)),
            "y": rng.normal(size=(size, 3)).astype("f"),
            "some": rng.integers(width, size=5),
        }
        for size in rng.permutation([large, small, small])
    ]
    case = f"{seed=} {kind} {loss} {optimizer} {width=} {frozen=} {dtype} "
    case += f"{large} and {small} rows, {first}, then {second}"
    make, read, rewrite = KINDS[kind]

    def loss_fn(model, batch, key):
        values, mask, mean = objective(loss, *read(model), batch)
        return jaxdist.Loss(
            values, mask, model=rewrite(model, mean) if loss == "statistics" else None
        )

    def trainer_of(options):
        def trainable(name):
            return not name.endswith((frozen, "mean")) and name != "1"

        shared = {"trainable": trainable, "compute_dtype": dtype}
        return jaxdist.DataParallel(loss_fn, OPTIMIZERS[optimizer], **shared, **options)

    model, found = make(weights, np.zeros(width, "f")), []
    try:
        trainer = trainer_of(first)
        state = trainer.init(model)
        for i, batch in enumerate(batches):
            if i == 2:
                with tempfile.TemporaryDirectory() as folder:
                    jaxdist.Checkpoints(folder).save(state)
                    trainer = trainer_of(second)
                    state = jaxdist.Checkpoints(folder).restore(trainer.init(model))
            state, metrics = trainer.step(state, batch | {"some": jaxdist.unsplit(batch["some"])})
            found.append(metrics["loss"])
        if seed % 4 == 0:  # The replay takes as long as the steps.
            assert trainer.diagnose(state, batch | {"some": jaxdist.unsplit(batch["some"])}).ok
        expected = with_jit(loss, OPTIMIZERS[optimizer], weights, frozen, batches)
        result = *read(trainer.model(state, gather=True)), found
        models.assert_close(result, expected, 3e-2 if dtype == "bfloat16" else 1e-4)
    except Exception as error:
        error.add_note(case)
        raise


def with_jit(loss, optimizer, weights, frozen, batches):
    """The oracle. Returns the weights, the mean and the losses."""
    fixed = {name: jnp.asarray(x) for name, x in weights.items() if name == frozen}
    params = {name: x for name, x in weights.items() if name != frozen}

    def mean_loss(params, mean, batch):
        values, mask, mean = objective(loss, params | fixed, mean, batch)
        mask = jnp.ones_like(values) if mask is None else mask
        return (values * mask).sum() / jnp.maximum(mask.sum(), 1), mean

    @jax.jit
    def step(params, state, mean, batch):
        (value, mean), grads = jax.value_and_grad(mean_loss, has_aux=True)(params, mean, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, mean, value

    state, mean, losses = jax.jit(optimizer.init)(params), np.zeros(len(weights["bias"]), "f"), []
    for batch in batches:
        params, state, mean, value = step(params, state, mean, batch)
        losses.append(value)
    return params | fixed, mean, losses


def main(start, stop, like="cpu"):
    jaxdist.initialize(cpu_devices=8)
    warnings.simplefilter("error", UserWarning)
    failed = 0
    for seed in range(int(start), int(stop)):
        try:
            with planning.as_on_gpu() if like == "gpu" else contextlib.nullcontext():
                check(seed)
        except Exception:
            failed += 1
            traceback.print_exc(limit=-3, file=sys.stdout)
        if seed % 25 == 24:
            print(f"Seed {seed}: {failed} failed so far", flush=True)
            jax.clear_caches()
    print(f"{int(stop) - int(start) - failed} passed, {failed} failed")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
