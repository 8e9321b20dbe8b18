"""Kills jobs at random moments, and counts those that end bit for bit as an unbroken one.

    python -m benchmarks.restarts [--runs=20] [--kills=2] [--seed=0]

Each job runs `fit` in two processes with PowerSGD, Adam and dropout, so the optimizer's state,
each replica's own state, the random keys and the data order must all be restored. Half of the
kills wait for a save to be under way.
"""

from absl import app, flags

from tests.cluster import kills

_RUNS = flags.DEFINE_integer("runs", 20, "Jobs to run, each with its own seed.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "The first job's seed.")
_KILLS = flags.DEFINE_integer("kills", 2, "Kills in each job.", lower_bound=1, upper_bound=3)


def main(_: list[str]) -> int:
    unbroken = kills.run(seed=0, kills=0)[0].succeeded().reports(0)["weights"]
    identical = in_saves = 0
    for seed in range(_SEED.value, _SEED.value + _RUNS.value):
        ending, interrupted = kills.run(seed, _KILLS.value)
        restarts = ending.stderr.count("jaxdist launch: restart")
        same = (ending.status, ending.leftovers, restarts) == (0, [], _KILLS.value) and all(
            ending.reports(rank)["weights"] == unbroken for rank in (0, 1)
        )
        print(f"seed {seed}: {'identical' if same else f'DIFFERENT; {ending}'}", flush=True)
        identical += same
        in_saves += interrupted
    print(
        f"{identical} of {_RUNS.value} jobs ended bit-identical. Of {_RUNS.value * _KILLS.value} "
        f"kills, {in_saves} came during a save."
    )
    return int(identical < _RUNS.value)


if __name__ == "__main__":
    app.run(main)
