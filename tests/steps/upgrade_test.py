"""Checkpoints of format 1 resume where the rules of what is a weight have changed since.

Each folder of `data/` was written by commit a5a3337, after two steps of `trainer(name)`.
"""

import pathlib
import shutil
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import jaxdist

DATA = pathlib.Path(__file__).with_name("data")
MOMENTUM = optax.sgd(0.5, momentum=0.5)
WIDENING = optax.chain(optax.stateless(lambda g, _: jax.tree.map(jnp.float32, g)), MOMENTUM)
LINEN = {"params": {"w": np.zeros(2, "f")}, "batch_stats": {"var": np.ones(2, "f")}}

# The model, the way to its weight, and the trainer's arguments.
RUNS = {
    "nested": ({"net": LINEN}, lambda m: m["net"]["params"]["w"], {"strategy": jaxdist.DiLoCo(9)}),
    "setting": ((np.zeros(2, "f"), eqx.nn.Dropout(0.25)), lambda m: m[0], {}),
    "bare": (LINEN | {"t": 3.0}, lambda m: m["params"]["w"], {"trainable": lambda name: True}),
    "widened": (jnp.zeros(2, "bfloat16"), lambda m: m, {"optimizer": WIDENING}),
}


def trainer(name):
    _, weight, options = RUNS[name]
    options = {"optimizer": MOMENTUM, "replicas": 2, **options}
    return jaxdist.DataParallel(lambda m, x, key: x @ weight(m), **options)


class UpgradeTest(parameterized.TestCase):
    @parameterized.parameters(*RUNS)
    def test_the_third_step_has_the_momentum_of_the_first_two(self, name):
        (model, weight, _), now = RUNS[name], trainer(name)
        folder = shutil.copytree(DATA / name, pathlib.Path(self.create_tempdir(), "run"))
        with warnings.catch_warnings(action="error", category=UserWarning):
            state = jaxdist.Checkpoints(folder).restore(now.init(model))
        found = now.model(now.step(state, np.ones((2, 2)))[0])
        np.testing.assert_array_equal(np.float32(weight(found)), [-0.5 * (1 + 1.5 + 1.75)] * 2)
        self.assertEqual(jax.tree.structure(found), jax.tree.structure(model))

    def test_a_setting_that_had_moved_is_reported(self):
        now, model = trainer("setting"), (np.zeros(2, "f"), eqx.nn.Dropout(0.5))
        with self.assertWarnsRegex(UserWarning, "has 0.25 for '1.p', which is now a setting"):
            state = jaxdist.Checkpoints(DATA / "setting").restore(now.init(model))
        self.assertEqual(now.model(state)[1].p, 0.5)


if __name__ == "__main__":
    absltest.main()
