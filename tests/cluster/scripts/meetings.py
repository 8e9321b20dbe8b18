"""Three ranks use barriers, gathers and comparisons, and report what they saw."""

import os
import subprocess
import sys
import time

import jax

import jaxdist
from jaxdist import cluster
from jaxdist._compat import cluster as compat
from tests.cluster.jobs import listening_addresses, report


def error_of(fn, *args, **kwargs):
    try:
        fn(*args, **kwargs)
    except (TimeoutError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def main():
    jaxdist.initialize()
    jaxdist.initialize()
    rank = jax.process_index()
    other_job = jaxdist.ClusterSpec(rank, 4, "127.0.0.1:1")
    report(size=jax.process_count(), other_job=error_of(jaxdist.initialize, other_job))
    report(listening=listening_addresses(), nccl=os.environ["NCCL_SOCKET_IFNAME"])

    if rank == 1:
        child = "import jax, jaxdist; jaxdist.initialize(); print(jax.process_count())"
        report(child=subprocess.check_output([sys.executable, "-c", child], text=True))

    report(rounds=[cluster.gather("a/b", {"value": 10 * turn + rank}) for turn in range(30)])
    jaxdist.barrier("counted")
    report(keys=len(compat.open_store()._client.key_value_dir_get("jaxdist/round")))

    if rank == 1:
        jaxdist.barrier("given up")
    report(late=error_of(jaxdist.barrier, "late", timeout=2))
    if rank != 1:
        jaxdist.barrier("given up")
    report(reused=error_of(jaxdist.barrier, "late"))

    facts = {f"w{i}": "float32[4]" for i in range(8)}
    shuffled = dict(sorted(facts.items(), reverse=rank == 1))
    report(same=error_of(cluster.require_same, "the model", shuffled))
    odd = {key: "float32[5]" for key in facts if key != "w1"} if rank == 0 else facts
    report(different=error_of(cluster.require_same, "the model", odd))

    jaxdist.initialize(timeout=2)
    if rank == 2:
        with cluster.busy("outer work"):
            with cluster.busy("inner work"):
                pass
            time.sleep(3)
    report(busy=error_of(jaxdist.barrier, "after long work"))
    jaxdist.initialize(timeout=60)


if __name__ == "__main__":
    main()
