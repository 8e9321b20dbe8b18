"""One of the two processes of processes_test.py: `worker.py FOLDER`."""

import datetime
import pathlib
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist
from tests.cluster.jobs import report
from tests.data import loaders

ROWS = [[3, 0, 0, 1, 2], [1, 0, 2]]  # The sizes of each rank's own batches.


def own_batches(rank, epoch):
    return [np.arange(size) + 10.0 * rank + epoch + i for i, size in enumerate(ROWS[rank])]


def main(root):
    jaxdist.initialize(timeout=120)
    rank, ones = jax.process_index(), np.ones(4)
    trainer, local = (
        jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.25), strategy)
        for strategy in (None, jaxdist.LocalSGD(8))
    )

    def run(name, batches, trainer=trainer, **options):
        checkpoints = jaxdist.Checkpoints(pathlib.Path(root, name), keep=None)
        ending = None
        try:
            state = jaxdist.fit(
                trainer,
                trainer.init(0.0),
                batches,
                checkpoints=checkpoints,
                progress=False,
                **options,
            )
        except BaseException as error:
            state, ending = error.state, f"{type(error).__name__}: {error}"
        result = {"step": state.step, "saved": checkpoints.steps(), "ending": ending}
        report(**{name: {**result, "w": float(trainer.model(state))}})

    def on_rank_one(at, act):
        def batches(step):
            return act() if (rank, step) == (1, at) else ones

        return batches

    def fail(*_):
        raise EOFError("Broken.")

    def killed_with_its_loader():
        signal.raise_signal(signal.SIGTERM)
        fail()

    run("values", on_rank_one(37, lambda: 2 * ones), steps=50)
    run("jax arrays", [jnp.ones(4) * (1 + rank * (step == 2)) for step in range(4)])
    run("size", on_rank_one(5, lambda: ones[:2]), steps=50)
    run("short", [ones] * (12 - rank))
    run("short and local", [ones] * (12 - 2 * rank), local)
    run("loader", on_rank_one(21, fail), local, steps=50)
    run("group signal", on_rank_one(13, killed_with_its_loader), steps=50)
    run("on_log", [ones] * 9, on_log=fail if rank else None, log_every=3)
    run("on_eval", [ones] * 9, eval_batches=[ones], eval_every=4, on_eval=lambda *_: rank)
    run("time", [ones] * 3, checkpoint_every=datetime.timedelta(0))
    run("nan", [ones, ones, ones, np.array([1, 1, 1, np.nan]), ones, ones])
    run(
        "own nan",
        trainer.local_batches([ones * (np.nan if rank and i == 2 else 1) for i in range(9)]),
    )
    run("local nan", [np.array([1, 1, 1, np.nan])] * 20, local)

    def after_a_shuffle(act):
        batches = [jnp.ones(4), jnp.ones(4) * (1 + rank)]
        try:
            act(batches)
        except ValueError as error:
            return str(error)

    def own_loop(batches):
        state = trainer.init(0.0)
        for batch in batches:
            state, _ = trainer.step(state, batch)
        jaxdist.Checkpoints(pathlib.Path(root, "own loop")).save(state)

    report(own_loop=after_a_shuffle(own_loop))
    report(evaluate=after_a_shuffle(lambda batches: trainer.evaluate(trainer.init(0.0), batches)))

    records = []
    run("local loss", [np.array([0.0, 0.0, 10.0, 10.0])], local, on_log=records.append)
    report(loss=records[0]["loss"])

    def epoch(number):
        return trainer.local_batches(own_batches(rank, number))

    run("own rows", epoch, epochs=2, steps=7)
    run("own rows", epoch, epochs=3)
    run("on_step", [ones] * 9, on_step=lambda state, _: rank and state.step == 3)
    report(evaluated=float(trainer.evaluate(trainer.init(0.0), epoch(0))["loss"]))

    # One process began this epoch, with batches of another size, and will end it.
    counter = loaders.counter()
    own = counter.local_batches(loaders.Pooled(4, rank, 2))
    options = {"epochs": 3, "steps": 14, "progress": False}
    folder = pathlib.Path(root, "dealt")
    jaxdist.fit(counter, counter.init(loaders.no_visits()), own, checkpoints=folder, **options)

    run("disk0", [ones] * 2)
    try:  # The hosts, each with its own disk, have changed ranks.
        jaxdist.fit(trainer, trainer.init(0.0), [ones], checkpoints=f"{root}/disk{1 - rank}")
    except FileNotFoundError as error:
        report(swapped=str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
