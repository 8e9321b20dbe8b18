import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jaxdist import InputSpec, Program


class InputSpecTest(parameterized.TestCase):
    def test_is_immutable_and_leaves_its_argument_alone(self):
        shape = [None, 3]
        spec = InputSpec(shape)
        self.assertEqual(shape, [None, 3])
        with self.assertRaises(dataclasses.FrozenInstanceError):
            spec.name = "x"

    @parameterized.parameters((2.0,), (-2,), (True,), ("",), ("16",), ("a b",), ("a,b",), ("_",))
    def test_refuses_what_is_no_size(self, size):
        with self.assertRaisesRegex(ValueError, "is not a size"):
            InputSpec([size])

    def test_dtypes(self):
        self.assertEqual(InputSpec([1], np.float32), InputSpec((1,), "float32"))
        self.assertEqual(InputSpec([1], jnp.bfloat16), InputSpec([1], "bfloat16"))
        for dtype in ("float33", str):
            with self.assertRaises(TypeError):
                InputSpec([1], dtype)

    def test_a_scalar_has_no_batch_axis(self):
        self.assertEqual(InputSpec([]).batch(None).shape, (-1,))
        with self.assertRaisesRegex(ValueError, "no batch axis"):
            InputSpec([]).unbatch()

    def test_converts_to_and_from_shape_dtype_struct(self):
        spec = InputSpec(["b", "t", 3], "int8")
        struct = spec.to_shape_dtype_struct()
        self.assertTrue(jax.export.is_symbolic_dim(struct.shape[1]))
        self.assertEqual(InputSpec.from_tensor(struct), spec)

    def test_only_leading_dynamic_axes_are_shared(self):
        spec = InputSpec([None, None])
        program = Program.trace(lambda x, y: jnp.concatenate([x, y], 1), spec, spec)
        self.assertEqual(program.apply({}, np.ones((2, 3)), np.ones((2, 4))).shape, (2, 7))
        with self.assertRaisesRegex(ValueError, "Input 'y'.*batch is 2 in axis 0 of input 'x'"):
            program.apply({}, np.ones((2, 3)), np.ones((5, 3)))

    def test_inherits_the_constraints_of_jax_specs(self):
        shape = jax.export.symbolic_shape("2*n", constraints=["n >= 2"])
        program = Program.trace(lambda x: x.reshape(-1, 2), jax.ShapeDtypeStruct(shape, "float32"))
        self.assertEqual(program.constraints, ("n >= 2",))
        self.assertEqual(program.apply({}, np.ones(6)).shape, (3, 2))

    @parameterized.named_parameters(
        ("shared", lambda x, y: x + y, "x_1 is axis 1 of 'x'; y_1 .* give them the same name"),
        ("slice", lambda x, y: x + jnp.ones(64)[: x.shape[1]], r"constraints=\['x_1 <= 64'\]"),
        ("comparison", lambda x, y: x if x.shape[0] > 4 else y, r"constraints=\['batch <= 64'\]"),
        ("fixed", lambda x, y: x @ jnp.ones((3, 3)), "write that in the spec"),
        ("len", lambda x, y: x * len(x), r"Use x.shape\[0\]"),
    )
    def test_a_tracing_error_says_what_the_spec_needs(self, fn, message):
        with self.assertRaisesRegex(ValueError, message):
            Program.trace(fn, InputSpec([None, None]), InputSpec([None, None]))

    def test_an_error_of_the_model_itself_is_left_alone(self):
        with self.assertRaisesRegex(TypeError, "unsupported operand"):
            Program.trace(lambda x: x + None, InputSpec([None]))

    def test_refuses_unknown_sizes_and_repeated_names(self):
        with self.assertRaisesRegex(ValueError, r"uses 't', but the dynamic sizes are \['batch'\]"):
            Program.trace(jnp.sin, InputSpec([None]), constraints=["t <= 4"])
        with self.assertRaisesRegex(ValueError, "Several inputs are called 'x'"):
            Program.trace(jnp.add, InputSpec([1], name="x"), InputSpec([1], name="x"))


if __name__ == "__main__":
    absltest.main()
