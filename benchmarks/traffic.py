"""Bytes counted on a link between two processes, beside the trainer's traffic report.

python -m benchmarks.traffic
"""

import time

import jax
import numpy as np
import optax

import jaxdist
from benchmarks import jax_models, link
from benchmarks.workloads import WORKLOADS

STEPS = 20
PERIOD = 10


def transformer():
    workload = WORKLOADS["transformer"]
    return workload.weights(), workload.batch(2), lambda p, x, _: jax_models.transformer_loss(p, x)


def embedding():
    rng = np.random.default_rng(0)
    weights = {"table": rng.normal(size=(100_000, 32)), "head": rng.normal(size=32)}
    ids = rng.integers(100_000, size=1024)
    return weights, ids, lambda p, ids, _: (p["table"][ids] @ p["head"]) ** 2


CASES = {
    "GradAllReduce()": (transformer, jaxdist.GradAllReduce()),
    "GradAllReduce(wire_dtype='bfloat16')": (
        transformer,
        jaxdist.GradAllReduce(wire_dtype="bfloat16"),
    ),
    "shard_optimizer=True": (transformer, jaxdist.GradAllReduce()),
    f"LocalSGD({PERIOD})": (transformer, jaxdist.LocalSGD(PERIOD)),
    f"DiLoCo({PERIOD})": (transformer, jaxdist.DiLoCo(PERIOD)),
    f"DiLoCo({PERIOD}, wire_dtype='int8')": (
        transformer,
        jaxdist.DiLoCo(PERIOD, wire_dtype="int8"),
    ),
    f"DiLoCo({PERIOD}, fragments=2, delay=3, wire_dtype='int4')": (
        transformer,
        jaxdist.DiLoCo(PERIOD, fragments=2, delay=3, wire_dtype="int4"),
    ),
    "shard_weights=True": (transformer, jaxdist.GradAllReduce()),
    "PowerSGD(4)": (transformer, jaxdist.PowerSGD(4)),
    "embedding: GradAllReduce()": (embedding, jaxdist.GradAllReduce()),
    "embedding: sparse_rows=512": (embedding, jaxdist.GradAllReduce(sparse_rows={"table": 512})),
}


def counter(state):
    """Reads the link's counter at a moment when both processes are idle."""
    jax.block_until_ready(state)
    jaxdist.barrier("idle")
    time.sleep(0.05)
    count = link.bytes_sent()
    time.sleep(0.05)
    return count


def measure(label, make, strategy):
    weights, batch, loss_fn = make()
    options = {label.partition("=")[0]: True} if label.startswith("shard") else {}
    trainer = jaxdist.DataParallel(loss_fn, optax.adam(1e-3), strategy, **options)
    state = trainer.init(weights)

    def sent_in(steps):
        nonlocal state
        before = counter(state)
        for _ in range(steps):
            state, _ = trainer.step(state, batch)
        return (counter(state) - before) / steps

    sent_in(PERIOD)
    counted, reported = sent_in(STEPS), trainer.traffic(state, batch).bytes_per_step
    between = f"{sent_in(PERIOD - 1):,.0f}" if label.startswith("LocalSGD") else ""
    return f"| {label} | {reported:,.0f} | {counted:,.0f} | {counted / reported:.3f} | {between} |"


def main():
    if jaxdist.ClusterSpec.from_environment() is None:
        print(link.launch("benchmarks.traffic", []))
        return
    jaxdist.initialize(cpu_devices=1)
    rows = [measure(label, *case) for label, case in CASES.items()]
    if jax.process_index() == 0:
        print("| bytes that a replica sends a step | reported | counted | ratio | between syncs |")
        print("|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
