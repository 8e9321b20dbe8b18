import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec, to_static
from tests.program import models

X = models.rows(5)


class Decorated(nnx.Module):
    def __init__(self, value):
        self.w = nnx.Param(jnp.float32(value))

    @to_static(input_spec=[models.ROWS, 2])
    def __call__(self, x, power=1):
        return self.w[...] * x**power


class ToStaticTest(parameterized.TestCase):
    def test_sees_later_weights_and_modes(self):
        model = models.Mlp()
        static = to_static(model, [models.ROWS])
        self.assertFalse(np.array_equal(static(X), static(X)), "Dropout masks must advance.")
        self.assertNotEqual(float(abs(model.norm.mean[...]).sum()), 0)
        static.eval()
        for _ in range(2):
            np.testing.assert_allclose(static(X), models.mlp_in_numpy(model, X), atol=1e-5)
            model.l2.bias[...] += 1
        self.assertNotIn("random_bits", str(static.jaxpr))
        model.train()
        self.assertIn("random_bits", str(static.jaxpr))

    def test_repr_shows_the_model_and_its_spec(self):
        static = jaxdist.to_static(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), [InputSpec([None, 2]), "a"])
        self.assertRegex(repr(static), r"^<StaticFunction Linear, .*\(-1, 2\).*'a'")

    @parameterized.product(
        holder=(dataclasses.make_dataclass("Scaling", ["mean"]), types.SimpleNamespace),
        array=(np.array, jnp.array),
    )
    def test_a_constant_is_compared_by_the_arrays_that_it_holds(self, holder, array):
        fixed = holder(mean=array([1.0, 2.0]))
        static = to_static(lambda x, scaling: x - scaling.mean, [InputSpec([2]), fixed])
        self.assertEqual(static([0, 0], holder(mean=array([1.0, 2.0]))).tolist(), [-1, -2])
        with self.assertRaisesRegex(ValueError, "input_spec fixes it"):
            static([0, 0], holder(mean=array([1.0, 3.0])))
        fixed.mean += 1
        self.assertEqual(static([0, 0], fixed).tolist(), [-2, -3])

    def test_an_array_that_changes_in_a_plain_object_is_seen(self):
        fixed = type("Scaling", (), {})()
        fixed.mean = np.zeros(2)
        static = to_static(lambda x, scaling: x - scaling.mean, [InputSpec([2]), fixed])
        for value in (1, 2):
            fixed.mean[:] = value
            self.assertEqual(static([0, 0]).tolist(), [-value] * 2)

    def test_decorates_a_method(self):
        for value in (2, 3):
            np.testing.assert_allclose(Decorated(value)(X), value * X**2, rtol=1e-6)
        gradient = nnx.grad(lambda model: model(X).sum())(Decorated(2))
        np.testing.assert_allclose(gradient.w[...], (X**2).sum(), rtol=1e-5)
        path = self.create_tempdir()
        jaxdist.save(Decorated(4), path)
        self.assertEqual(jaxdist.load(path).variables, {"w": 4})
        np.testing.assert_allclose(jaxdist.load(path)(X), 4 * X**2, rtol=1e-6)

    def test_variables_are_live(self):
        variables = {"w": jnp.float32(2), "how": "add"}
        static = to_static(
            lambda v, x: x + v["w"] if v["how"] == "add" else x * v["w"], variables=variables
        )
        np.testing.assert_array_equal(static(X), X + 2)
        variables.update(w=jnp.float32(3), how="multiply")
        np.testing.assert_array_equal(static(X), X * 3)

    def test_nested_specs_with_constants(self):
        def fn(batch, pair, activation):
            return activation(batch["x"] * batch["scale"] + pair[0] * pair[1])

        spec = [{"x": InputSpec([None, 4]), "scale": 3}, [InputSpec([4]), 2], jnp.abs]
        static, expected = to_static(fn, spec), abs(X * 3 + X[0] * 2)
        np.testing.assert_allclose(static({"x": X}, [X[0]]), expected, atol=1e-6)
        np.testing.assert_allclose(
            static(pair=(X[0], 2), batch={"x": X, "scale": 3}), expected, atol=1e-6
        )
        with self.assertRaisesRegex(ValueError, "'batch.scale' is 4, but input_spec fixes it at 3"):
            static({"x": X, "scale": 4}, [X[0]])
        with self.assertRaisesRegex(ValueError, r"'batch' must be a dict of \['x', 'scale'\]"):
            static({"y": X}, [X[0]])
        with self.assertRaisesRegex(TypeError, "lacks the input 'pair'"):
            static({"x": X})
        with self.assertRaisesRegex(ValueError, r"Input 'pair.0' must be float32\[4\]"):
            static({"x": X}, [X])

    def test_traces_once_for_each_shape_and_constant(self):
        traces = []

        def fn(x, factor=1):
            traces.append((x.shape, factor))
            return x * factor

        static = to_static(fn, [models.ROWS])
        for x, factor in [(X, 2), (X + 1, 2), (X, 3), (X[:2], 2), (X, 3)]:
            np.testing.assert_array_equal(static(x, factor=factor), x * factor)
        self.assertEqual(traces, [((5, 4), 2), ((5, 4), 3), ((2, 4), 2)])

    def test_a_mutable_constant_is_never_stale(self):
        @dataclasses.dataclass
        class Config:
            factor: int

        static, config = to_static(lambda x, config: x * config.factor), Config(2)
        static(X, config)
        config.factor = 3
        np.testing.assert_array_equal(static(X, config), X * 3)

    def test_returns_dataclasses_and_strings(self):
        @dataclasses.dataclass(frozen=True)
        class Result:
            total: object
            unit: str

        self.assertEqual(to_static(lambda x: Result(x.sum(), "m"))(np.ones(3)), Result(3, "m"))

    def test_without_a_spec_the_latest_call_is_saved(self):
        static, path = to_static(lambda x, *, by: x * by), self.create_tempdir()
        with self.assertRaisesRegex(ValueError, "Give input_spec"):
            jaxdist.save(static, path)
        static(X, by=3)
        jaxdist.save(static, path)
        np.testing.assert_array_equal(jaxdist.load(path)(X), X * 3)

    def test_checks_constraints_and_integers(self):
        static = to_static(jnp.negative, [InputSpec(["t"], "int64", "ids")], constraints=["t <= 2"])
        self.assertEqual(jax.jit(static)(np.array([7])), -7)
        with self.assertRaisesRegex(ValueError, "'t <= 2': t is 3 in axis 0 of input 'ids'"):
            static([1, 2, 3])
        with self.assertRaisesRegex(ValueError, "'ids' holds 1099511627781"):
            static(ids=np.array([2**40 + 5]))

    def test_refuses_what_is_no_model_or_spec(self):
        with self.assertRaisesRegex(TypeError, "variables=weights"):
            to_static({"w": X})
        with self.assertRaisesRegex(TypeError, "input_spec must be a list"):
            to_static(jnp.sin, models.ROWS)
        with self.assertRaisesRegex(TypeError, "holds its own weights"):
            to_static(models.Mlp(), variables={})


if __name__ == "__main__":
    absltest.main()
