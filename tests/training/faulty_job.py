"""One of two processes that meet each planted fault of diagnosis_test.py under `fit`."""

import jax
import numpy as np

import jaxdist
from tests import models
from tests.training import diagnosis_test as planted


def check(trainer, phase, step, row):
    batches = planted.batches_with(phase, step, row)
    own = slice(0, 7) if jax.process_index() == 0 else slice(7, None)
    local = trainer.local_batches([{name: x[own] for name, x in b.items()} for b in batches])
    with np.testing.assert_raises(FloatingPointError) as caught:
        jaxdist.fit(trainer, trainer.init(planted.MODEL), local, progress=False)
    error, (_, _, operation, where) = caught.exception, planted.FAULTS[phase]
    oracle = jax.jit(jax.value_and_grad(lambda m, batch: planted.loss_fn(m, batch).mean()))
    expected, _ = models.on_one_device(planted.ADAM, planted.MODEL, batches[:step], oracle)
    models.assert_close(trainer.model(error.state, gather=True), expected)
    found = trainer.diagnose(error.state, error.batch)
    assert (found.phase, found.operation, found.rows) == (phase, operation, (row,)), found
    assert where in str(error), error


if __name__ == "__main__":
    jaxdist.initialize()
    rng = np.random.default_rng(0)
    for options in ({}, {"shard_weights": True}):
        trainer = jaxdist.DataParallel(planted.loss_fn, planted.ADAM, **options)
        for phase in planted.FAULTS:
            check(trainer, phase, rng.integers(5), rng.integers(11))
