"""Keras models, whose weights are no pytree leaves."""

import os
import types

import numpy as np
import pytest
from absl.testing import absltest

import jaxdist
from jaxdist import InputSpec
from tests.export.bundles import reloaded

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")

X = np.linspace(-1, 2, 6, dtype=np.float32).reshape(2, 3)
SPEC = [InputSpec([None, 3])]


def net():
    layers = keras.layers.Dense(4, name="dense"), keras.layers.BatchNormalization(name="norm")
    return keras.Sequential([keras.Input([3]), *layers, keras.layers.Dropout(0.5)], name="net")


class KerasTest(absltest.TestCase):
    def test_weights_are_saved_by_name_and_statistics_are_no_parameters(self):
        model = net()
        loaded = reloaded(model, SPEC)
        np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)
        trained = {"net.dense.kernel", "net.dense.bias", "net.norm.gamma", "net.norm.beta"}
        self.assertEqual(loaded.variables.parameter_names, trained)
        self.assertIn("net.norm.moving_mean", loaded.variables)
        shifted = loaded.variables | {"net.norm.beta": np.ones(4, np.float32)}
        np.testing.assert_allclose(loaded.apply(shifted, X), model(X) + 1, atol=1e-6)

    def test_to_static_sees_later_weights(self):
        model = net()
        static = jaxdist.to_static(model, SPEC)
        static(X)
        model.layers[0].bias.assign(np.ones(4))
        np.testing.assert_allclose(static(X), model(X), atol=1e-6)

    def test_a_change_that_would_be_lost_is_refused(self):
        model = net()
        model.learn = types.MethodType(lambda self, x: self(x, training=True), model)
        with self.assertRaisesRegex(ValueError, "A call changes.*moving_mean"):
            jaxdist.to_static(model.learn, SPEC)(X)
        with self.assertRaisesRegex(ValueError, "no weights yet"):
            reloaded(keras.layers.Dense(2), SPEC)


if __name__ == "__main__":
    absltest.main()
