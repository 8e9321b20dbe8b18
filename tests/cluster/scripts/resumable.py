"""Runs `fit` with a checkpoint at every PERIOD steps: `resumable.py CHECKPOINTS PERIOD`."""

import os
import signal
import sys
import time

import optax

import jaxdist
from tests.cluster.jobs import report
from tests.cluster.scripts import problem

STEPS = 80


def main(folder, period):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    jaxdist.initialize()
    attempt = int(os.environ["JAXDIST_RESTART"])

    def batch(step):
        # The run must not end before the signals that the test has yet to send.
        if attempt < int(os.environ.get("SIGNALS", "0")):
            time.sleep(0.03 if step < 15 * (attempt + 1) else 0.5)
        return problem.batch(step)

    trainer = jaxdist.DataParallel(problem.noisy_losses, optax.adam(0.01), jaxdist.PowerSGD(2))
    state = jaxdist.fit(
        trainer,
        trainer.init(problem.weights()),
        batch,
        steps=STEPS,
        checkpoints=folder,
        checkpoint_every=int(period),
        log_every=1,
        on_log=lambda record: print(f"attempt {attempt} step {record['step']} pid {os.getpid()}"),
        progress=False,
    )
    report(weights=problem.flat(trainer.model(state)))


if __name__ == "__main__":
    main(*sys.argv[1:])
