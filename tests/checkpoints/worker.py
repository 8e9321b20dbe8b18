"""One of the two processes of processes_test.py: `worker.py FOLDER`."""

import errno
import gc
import pathlib
import sys
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist
from jaxdist.checkpoints import _chunks, _reading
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


def fit_sharded_weights(trainer, folder):
    """Resumes, evaluates and saves. Returns the most bytes held by Python, and by the devices."""
    state, ones, on_devices = trainer.init(runs.large_model()), np.ones(4), []
    trainer.evaluate(state := trainer.step(state, ones)[0], [ones])  # Compiling is not measured.

    def measure(*_):
        shards = [shard.data for array in jax.live_arrays() for shard in array.addressable_shards]
        on_devices.append(sum({s.unsafe_buffer_pointer(): s.nbytes for s in shards}.values()))

    gc.collect()
    tracemalloc.start()
    options = {"eval_batches": [ones], "on_eval": measure, "progress": False}
    with mock.patch.object(_reading, "_GROUP_BYTES", 2**20):
        jaxdist.fit(trainer, state, lambda _: ones, steps=4, checkpoints=folder, **options)
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return on_host, *on_devices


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

    changed = jaxdist.DataParallel(
        runs.loss_fn, optax.chain(optax.clip(9), optax.adam(0.1)), replicas=4, shard_optimizer=True
    )
    for disk in ("shared", f"own{rank}"):
        partial = jaxdist.Checkpoints(pathlib.Path(root, disk, "sharded"), partial=True)
        found = partial.restore(changed.init({**runs.new_model(), "new": np.ones(5)}))
        mu = changed.optimizer_state(found)[1][0].mu
        np.testing.assert_array_equal(mu["w"], trainer.optimizer_state(state)[0].mu["w"])
        np.testing.assert_array_equal([mu["new"], changed.model(found)["new"] - 1], 0)

    large = runs.large_trainer(4, shard_weights=True)
    for disk in ("shared", f"own{rank}"):
        peaks = fit_sharded_weights(large, pathlib.Path(root, disk, "large"))
        report(**{f"large {disk.rstrip('01')}": peaks})

    full = OSError(errno.ENOSPC, "No space left")
    checkpoints.save(state := runs.train(trainer, state, 7))
    if rank == 0:
        runs.flip_a_bit(checkpoints.directory / "7" / "optimizer" / "0.mu.w" / "0.0")
    with mock.patch.object(_chunks, "write_file", side_effect=full):
        report(own_full=error_of(checkpoints.save, state))
    report(own_after_damage=(state := checkpoints.restore(state)).step)
    checkpoints.rollback(6)

    checkpoints = jaxdist.Checkpoints(pathlib.Path(root, "accidents"), keep=2)
    report(none=error_of(checkpoints.restore, state))
    checkpoints.save(state)
    state = runs.train(trainer, state, 7)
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
