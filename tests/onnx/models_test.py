"""Saves whole models, and compares their ONNX files under ONNX Runtime with the models in JAX."""

import pathlib

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from tests.onnx import zoo

SIZES = ((1, 4, 4), (2, 9, 6), (5, 24, 13))  # The batch, then an input's other dynamic sizes.


def example(spec, sizes, rng):
    batch, t, w = sizes
    named = {-1: batch, "t": t, "length": t, "h": t, "2*h": 2 * t, "w": w}
    shape = [named.get(size, size) for size in spec.shape]
    values = (
        rng.integers(0, zoo.CONTEXT, shape) if spec.dtype == "int32" else rng.normal(size=shape)
    )
    return np.asarray(values, spec.dtype)


def in_jax(model, args):
    if isinstance(model, nnx.Module):
        return nnx.jit(lambda module, args: module(*args))(model, args)
    return jax.jit(lambda args: model(*args))(args)


@pytest.mark.slow
class ModelsTest(parameterized.TestCase):
    @parameterized.named_parameters(zoo.MODELS.items())
    def test_runs_as_in_jax_at_three_sizes(self, make):
        model, specs, constraints = make(nnx.Rngs(0))
        folder = pathlib.Path(self.create_tempdir())
        jaxdist.save(model, folder / "bundle", specs, constraints=constraints)
        jaxdist.inspection.to_onnx(folder / "bundle", folder / "model.onnx", check=False)
        onnx.checker.check_model(folder / "model.onnx", full_check=True)

        session = onnxruntime.InferenceSession(folder / "model.onnx")
        names = [value.name for value in session.get_inputs()]
        rng = np.random.default_rng(0)
        for sizes in SIZES:
            args = jax.tree.map(lambda spec, sizes=sizes: example(spec, sizes, rng), specs)
            found = session.run(None, dict(zip(names, jax.tree.leaves(args), strict=True)))
            for ours, theirs in zip(found, jax.tree.leaves(in_jax(model, args)), strict=True):
                self.assertTrue(np.isfinite(ours).all())
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


if __name__ == "__main__":
    absltest.main()
