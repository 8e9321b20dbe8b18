"""Brings accidents on jobs at random, and counts those that end bit for bit as an unbroken one.

    python -m benchmarks.restarts [--runs=20] [--accidents=2] [--seed=0]

Each job runs `fit` in two processes with PowerSGD, Adam and dropout, so the optimizer's state,
each replica's own state, the random keys and the data order must all be restored. Each process
writes its own shards. An accident is SIGKILL, SIGTERM, SIGHUP, SIGINT or a disk that refuses
writes, on one rank. Half of them wait for a save to be under way. It needs Linux.
"""

import collections

from absl import app, flags

from tests.cluster import kills

_RUNS = flags.DEFINE_integer("runs", 20, "Jobs to run, each with its own seed.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "The first job's seed.")
_ACCIDENTS = flags.DEFINE_integer("accidents", 2, "In each job.", lower_bound=1, upper_bound=3)


def main(_: list[str]) -> int:
    unbroken = kills.run(seed=0, count=0).ending.succeeded().reports(0)["weights"]
    identical = lost = during_saves = 0
    kinds: collections.Counter[str] = collections.Counter()
    for seed in range(_SEED.value, _SEED.value + _RUNS.value):
        outcome = kills.run(seed, _ACCIDENTS.value)
        ending = outcome.ending
        restarts = ending.stderr.count("jaxdist launch: restart")
        same = (ending.status, ending.leftovers, restarts) == (0, [], _ACCIDENTS.value) and all(
            ending.reports(rank)["weights"] == unbroken for rank in (0, 1)
        )
        verdict = "identical" if same and not outcome.lost_a_checkpoint else f"FAILED; {ending}"
        print(f"seed {seed}, {' and '.join(outcome.accidents)}: {verdict}", flush=True)
        identical += same
        lost += outcome.lost_a_checkpoint
        during_saves += outcome.during_saves
        kinds.update(outcome.accidents)
    print(
        f"{identical} of {_RUNS.value} jobs ended bit-identical, and {lost} lost a checkpoint. Of "
        f"{kinds.total()} accidents ({dict(kinds)}), {during_saves} came during a save."
    )
    return int(identical < _RUNS.value or lost > 0)


if __name__ == "__main__":
    app.run(main)
