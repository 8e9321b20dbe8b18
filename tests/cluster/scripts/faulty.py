"""Trains until one rank commits the fault that is named: `faulty.py FAULT RANK [TIMEOUT]`."""

import os
import signal
import sys
import time

import jaxdist
from tests.cluster.jobs import report


def _leave():
    raise SystemExit


def _raise():
    raise ValueError("a bad\nbatch")


AT_A_STEP = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "stall": lambda: time.sleep(3600),
    "raise": _raise,
    "exit": lambda: sys.exit(3),
    "leave": _leave,
    "none": lambda: None,
}
BEFORE_JOINING = {"never_join": lambda: time.sleep(3600), "never_start": _leave}


def main(fault, culprit, timeout=None):
    guilty = jaxdist.ClusterSpec.from_environment().rank == int(culprit)
    timeout = timeout and float(timeout)
    if fault in BEFORE_JOINING:
        if guilty:
            report(fault_time=time.time())
            BEFORE_JOINING[fault]()
        jaxdist.initialize(timeout=timeout)
    jaxdist.initialize()

    import numpy as np
    import optax

    def loss_fn(model, batch, key):
        return (batch - model["w"].sum()) ** 2

    # As many elements on every rank, which JAX alone would add up without a word.
    model = {"w": np.zeros((3, 2) if guilty and fault == "shape" else (2, 3), np.float32)}
    trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.01))
    if fault == "shape":
        jaxdist.barrier("imported")
        report(fault_time=time.time())
    state = trainer.init(model)
    while True:
        state, metrics = trainer.step(state, np.ones(12, np.float32))
        float(metrics["loss"])
        if state.step == 1:
            report(first_step_time=time.time())
            jaxdist.initialize(timeout=timeout)  # Only now, since ranks import at different speeds.
        if state.step == 5 and guilty:
            report(fault_time=time.time())
            AT_A_STEP[fault]()


if __name__ == "__main__":
    main(*sys.argv[1:])
