"""What Paddle's tests of InputSpec, to_static, save and load require."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec

X = InputSpec([-1, 16], name="x")
Y = InputSpec([16], name="y")
ROWS = np.random.default_rng(0).random((4, 16), np.float32)
LABELS = np.random.default_rng(1).random(16, np.float32)


class Branching(nnx.Module):
    """Takes a different route through its layers for each constant."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linears = nnx.List(nnx.Linear(16, 16, rngs=rngs) for _ in range(5))
        self.norms = nnx.List(
            nnx.BatchNorm(16, scale_init=nnx.initializers.normal(1.0), rngs=rngs) for _ in range(3)
        )
        self.eval()

    def __call__(self, x, bool_v=False, str_v="bn", int_v=1, list_v=None):
        x = self.linears[0](x)
        x = self.norms[0](x) if bool_v else x
        x = self.norms[1](x) if str_v == "bn" else self.linears[1](x)
        x = self.linears[2](x) if int_v > 1 else self.linears[3](x)
        x = self.linears[4](x) if list_v and list_v[-1] > 2 else self.norms[2](x)
        return (x + 1).mean()


class WithLoss(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(16, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, scale_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.eval()

    def __call__(self, x, y, use_bn=False):
        x = self.linear(x)
        x = self.norm(x) if use_bn else x
        return (x + 1).mean(), (x + y).mean()


class Unhashable:
    def __hash__(self):
        raise TypeError("This object has no hash.")


class InputSpecTest(parameterized.TestCase):
    def test_defaults(self):
        spec = InputSpec([3, 4])
        self.assertEqual((spec.shape, spec.dtype, spec.name), ((3, 4), np.float32, None))

    def test_none_becomes_minus_one(self):
        spec = InputSpec([None, 4, None], dtype="int8", name="x_spec")
        self.assertEqual((spec.shape, spec.dtype, spec.name), ((-1, 4, -1), np.int8, "x_spec"))

    def test_bad_shapes(self):
        with self.assertRaisesRegex(ValueError, "'None' is not a size"):
            InputSpec(["None", 4, None])
        with self.assertRaisesRegex(TypeError, "list or tuple"):
            InputSpec(4)

    def test_from_tensor(self):
        declared = InputSpec([None, 1], "bool", name="flags")
        (variable,) = jaxdist.Program.trace(jnp.logical_not, declared).inputs
        self.assertEqual(InputSpec.from_tensor(variable), declared)
        self.assertEqual(InputSpec.from_tensor(variable, name="other").name, "other")
        self.assertEqual(InputSpec.from_tensor(jnp.ones((2, 1), bool)), InputSpec([2, 1], "bool"))

    def test_from_numpy_keeps_64_bits(self):
        spec = InputSpec.from_numpy(np.ones((10, 12), np.float64))
        self.assertEqual((spec.shape, spec.dtype, spec.name), ((10, 12), np.float64, None))
        spec = InputSpec.from_numpy(np.ones(4, np.int64), name="ids")
        self.assertEqual((spec.shape, spec.dtype, spec.name), ((4,), np.int64, "ids"))

    def test_batch_and_unbatch(self):
        batched = InputSpec([10]).batch(16)
        self.assertEqual(batched.unbatch().shape, (10,))
        self.assertEqual(batched.shape, (16, 10))

    def test_bad_batch_sizes(self):
        with self.assertRaisesRegex(ValueError, "one size"):
            InputSpec([10]).batch([16, 12])
        with self.assertRaisesRegex(TypeError, "whole number"):
            InputSpec([10]).batch("16")

    def test_equality_and_hash(self):
        spec, same = InputSpec([10, 16], name="a"), InputSpec([10, 16], name="a")
        renamed, reshaped = InputSpec([10, 16], name="b"), InputSpec([16], name="a")
        self.assertEqual(spec, same)
        self.assertEqual(hash(spec), hash(same))
        self.assertNotEqual(spec, renamed)
        self.assertEqual(hash(spec), hash(renamed))
        self.assertNotEqual(spec, reshaped)
        self.assertNotEqual(hash(spec), hash(reshaped))


class SaveAndLoadTest(parameterized.TestCase):
    def reloaded(self, model, *args, **kwargs):
        path = self.create_tempdir().full_path
        jaxdist.save(model, path, *args, **kwargs)
        loaded = jaxdist.load(path)
        self.assertIs(loaded.eval(), loaded)
        return loaded

    @parameterized.parameters(
        ([False],), ([True, "xxx"],), ([True, "bn", 10],), ([False, "bn", -10, [4]],)
    )
    def test_four_ways_agree(self, constants):
        model, spec = Branching(), [X, *constants]
        static = jaxdist.to_static(model, input_spec=spec)
        results = [
            self.reloaded(model, spec)(ROWS),
            static(ROWS, *constants),
            self.reloaded(static)(ROWS),
        ]
        np.testing.assert_allclose(results, [model(ROWS, *constants)] * 3, rtol=1e-5)

    def test_save_refuses_other_constants(self):
        static = jaxdist.to_static(Branching(), input_spec=[X, False, "bn", -10])
        with self.assertRaisesRegex(ValueError, "nothing there matches True"):
            self.reloaded(static, [X, True, "bn", 10])

    def test_save_accepts_a_shorter_spec(self):
        static = jaxdist.to_static(Branching(), input_spec=[X, False, "bn", -10])
        loaded = self.reloaded(static, [X, False, "bn"])
        np.testing.assert_allclose(loaded(ROWS), static(ROWS), rtol=1e-5)

    def test_two_outputs(self):
        model = WithLoss()
        static = jaxdist.to_static(model, input_spec=[X, Y, True])
        for outputs in (self.reloaded(model, [X, Y, True])(ROWS, LABELS), static(ROWS, LABELS)):
            np.testing.assert_allclose(outputs, model(ROWS, LABELS, True), rtol=1e-5)

    def test_pruned_model_takes_x_and_returns_a_bare_array(self):
        model = WithLoss()
        static = jaxdist.to_static(model, input_spec=[X, Y, True])
        loaded = self.reloaded(static, [X, True], output_spec=[0], input_names_after_prune=["x"])
        self.assertIsInstance(loaded(ROWS), jax.Array)
        np.testing.assert_allclose(loaded(ROWS), model(ROWS, LABELS, True)[0], rtol=1e-5)

    def test_unnamed_dynamic_spec(self):
        linear = nnx.Linear(10, 5, rngs=nnx.Rngs(0))
        static = jaxdist.to_static(linear, input_spec=[InputSpec([-1, 10])])
        self.assertEqual(static(np.ones((2, 10), np.float32)).shape, (2, 5))

    @parameterized.parameters(
        ([1, 2, 3], [1, 2, 3], True),
        ([1, 2, 3], [1, 2], False),
        ([1, 2, 3], [1, 3, 2], False),
        (Unhashable(), Unhashable(), True),
    )
    def test_compatible_constants(self, declared, given, compatible):
        static = jaxdist.to_static(lambda x, constant: 2 * x, [X, declared])
        if compatible:
            np.testing.assert_array_equal(self.reloaded(static, [X, given])(ROWS), 2 * ROWS)
        else:
            with self.assertRaisesRegex(ValueError, "does not fit the spec"):
                self.reloaded(static, [X, given])


if __name__ == "__main__":
    absltest.main()
