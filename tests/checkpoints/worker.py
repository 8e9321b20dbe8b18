"""One of the two processes of processes_test.py: `worker.py FOLDER`."""

import errno
import pathlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxdist
from jaxdist.checkpoints import _chunks
from tests.checkpoints import runs
from tests.cluster.jobs import report

OPTIONS = {"local": {"strategy": jaxdist.LocalSGD(4)}, "sharded": {"shard_optimizer": True}}


def check_replicas(rank):
    replicas = jaxdist.Replicas(4)
    assert [device.process_index for device in replicas.devices] == [0, 0, 1, 1]
    assert [device.process_index for device in jaxdist.Replicas(2).devices] == [0, 1]
    totals = replicas.run(jnp.sum, replicas.split(np.arange(8.0)))
    assert [float(total) for total in totals.values] == [[1, 5], [9, 13]][rank]
    assert float(replicas.variable(100.0 + rank).add(totals).value) == 128


def chunks_passed(spy):
    paths = (call.args[0] for call in spy.call_args_list)
    return sorted(f"{p.parent.name}/{p.name}" for p in paths if p.name[0].isdigit())


def error_of(fn, *args):
    try:
        fn(*args)
    except (OSError, FloatingPointError) as error:
        return f"{type(error).__name__}: {error}"


def main(root):
    jaxdist.initialize(cpu_devices=2)
    rank = jax.process_index()
    check_replicas(rank)

    for name, options in OPTIONS.items():
        trainer = runs.new_trainer(replicas=4, **options)
        for disk in ("shared", f"own{rank}"):
            with (
                mock.patch.object(_chunks, "read_file", wraps=_chunks.read_file) as reads,
                mock.patch.object(_chunks, "write_file", wraps=_chunks.write_file) as writes,
                jaxdist.Checkpoints(pathlib.Path(root, disk, name)) as checkpoints,
            ):
                state = checkpoints.restore(trainer.init(runs.new_model()))
                checkpoints.save(state := runs.train(trainer, state, 6))
            files = {"read": chunks_passed(reads), "written": chunks_passed(writes)}
            report(**{f"{name} {disk.rstrip('01')}": files})
    report(weight=float(checkpoints.model()["w"][0, 0]))

    checkpoints = jaxdist.Checkpoints(pathlib.Path(root, "accidents"), keep=2)
    report(none=error_of(checkpoints.restore, state))
    checkpoints.save(state)
    state = runs.train(trainer, state, 7)
    full = OSError(errno.ENOSPC, "No space left")
    with mock.patch.object(_chunks, "write_file", wraps=_chunks.write_file) as writes:
        writes.side_effect = full if rank else None
        report(full=error_of(checkpoints.save, state), after_full=checkpoints.steps())
    checkpoints.save(state)
    if rank == 0:  # Only rank 1 reads this file.
        runs.flip_a_bit(checkpoints.directory / "7" / "optimizer" / "0.mu.w" / "3.0")
    report(after_damage=checkpoints.restore(state).step)
    state, _ = trainer.step(state, np.full((8, 8), np.nan, np.float32))
    report(nan=error_of(checkpoints.save, state))


if __name__ == "__main__":
    main(*sys.argv[1:])
