"""One of two workers that no launcher started: `worker.py TASK RANK ENDPOINTS [FOLDER]`."""

import sys

import numpy as np
import optax

import jaxdist
from jaxdist import fleet
from tests.cluster.jobs import report

STEPS = 5
RATE, MOMENTUM, CLIP = 0.1, 0.9, 0.5


def weights(rank):
    return np.random.default_rng(rank).normal(size=3).astype(np.float32)


def rows(rank, step):
    rng = np.random.default_rng([rank, step])
    x = rng.normal(size=(4, 3)).astype(np.float32)
    return {"x": x, "y": x.sum(axis=1) + rng.normal(size=4).astype(np.float32)}


def clicks(rank):
    rng = np.random.default_rng(rank)
    scores = rng.integers(0, 32, 300 + 200 * rank) / 32 + 0.25 * rank
    return scores / 2, rng.random(len(scores)) < scores / 2


def counters(scores, labels, bins=64):
    """Returns a scope under Paddle's default names."""

    def histogram(chosen):
        return np.bincount((scores[chosen] * bins).astype(int), minlength=bins)[None]

    return {
        "_generated_var_2": histogram(labels),
        "_generated_var_3": histogram(~labels),
        "sqrerr": [np.square(scores - labels).sum()],
        "abserr": [np.abs(scores - labels).sum()],
        "prob": [scores.sum()],
        "q": [3 * scores.sum()],
        "pos": [labels.sum()],
        "total": [len(scores)],
    }


def train(mode, rank, endpoints):
    # Clipping is not linear, so averaging gradients and averaging weights come out differently.
    optimizer = optax.chain(optax.clip(CLIP), optax.sgd(RATE, MOMENTUM))
    config = fleet.DistributeTranspilerConfig()
    config.mode, config.collective_mode = "collective", mode
    trainer, state = fleet.DistributeTranspiler(config=config).transpile(
        trainer_id=rank,
        program=fleet.TrainProgram(lambda w, b, key: (b["x"] @ w - b["y"]) ** 2, optimizer),
        trainers=endpoints,
        startup_program=lambda: weights(rank),
        current_endpoint=endpoints.split(",")[rank],
    )
    history = []
    for step in range(STEPS):
        state, _ = trainer.step(state, trainer.local_batch(rows(rank, step)))
        history.append(trainer.model(state).tolist())
    report(history=history, place=[fleet.worker_index(), fleet.worker_num()])


def meet(rank, endpoints, folder):
    role = fleet.UserDefinedRoleMaker(rank, fleet.Role.WORKER, 2, endpoints.split(",")[:1])
    fleet.check_all_trainers_ready(folder, 0, role_maker=role)
    fleet.init(role)
    fleet.init(fleet.UserDefinedRoleMaker(rank, worker_num=2))  # Joined: it needs no endpoint.
    util, scope = fleet.FleetUtil(), counters(*clicks(rank))
    util.check_all_trainers_ready(folder, 1)
    util.print_global_auc(scope, print_prefix="day 1")
    report(
        metrics=util.get_global_metrics(scope),
        absent_on_one=util.get_global_auc({} if rank else scope),
    )
    try:
        util.get_global_auc(counters(*clicks(rank), bins=64 << rank))
    except ValueError as error:
        report(unequal_bins=str(error))
    try:
        fleet.init(fleet.UserDefinedRoleMaker())
    except RuntimeError as error:
        report(other_place=str(error))


def main(task, rank, endpoints, *folder):
    jaxdist.initialize(cpu_devices=1)
    if task == "meet":
        meet(int(rank), endpoints, *folder)
    else:
        train(task, int(rank), endpoints)


if __name__ == "__main__":
    main(*sys.argv[1:])
