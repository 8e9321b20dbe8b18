import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec, Program, inspection
from tests.program import models


def scoped(name, fn, *args):
    with jax.named_scope(name):
        return fn(*args)


def in_a_scan(x):
    return jax.lax.scan(lambda h, _: (scoped("cell", jnp.exp, h), None), abs(x), length=5)[0] * 0


def in_a_branch(x):
    untaken, taken = (lambda h: scoped("a", jnp.log, h)), (lambda h: scoped("b", jnp.sqrt, h))
    return jax.lax.cond(x[0] < 0, untaken, taken, x).sum()


def after_a_discarded_nan(x):
    return scoped("late", jnp.divide, jnp.where(x > 0, scoped("early", jnp.log, x), 0), x - x)


def beside_a_mask(x):
    scores = jnp.where(x > 0, x, -jnp.inf)
    return jax.nn.softmax(scores + scoped("bias", jnp.log, -x))


def in_a_gradient(x):
    return jax.grad(lambda h: scoped("norm", jnp.sqrt, (h * h).sum()))(x * 0)


class NonFiniteTest(parameterized.TestCase):
    @parameterized.parameters(
        (in_a_scan, "exponential", "cell"),
        (in_a_branch, "sqrt", "b"),
        (after_a_discarded_nan, "divide", "late"),
        (beside_a_mask, "log", "bias"),
        (in_a_gradient, "divide", "norm"),
    )
    def test_names_the_first_operation_and_module(self, fn, op, module):
        fault = inspection.run(Program.trace(fn, InputSpec([None])), [[1.0, -1.0]]).non_finite
        self.assertEqual((fault.output, fault.op, fault.module), ("output", op, module))
        self.assertIn(f"{op}, in module '{module}'", str(fault))

    def test_in_a_bundle(self):
        model, path = models.Transformer(layers=1), self.create_tempdir()
        jaxdist.save(model, path, [models.TOKENS])
        loaded = jaxdist.load(path)
        self.assertIsNone(inspection.run(loaded, [[[1, 15]]]).non_finite)
        self.assertEqual(inspection.run(loaded, [[[1, 16]]]).non_finite.module, "embed")

    def test_blames_a_weight_or_an_input_that_was_not_finite(self):
        variables = {"l.w": np.array([1, np.inf], np.float32)}
        program = Program.trace(lambda v, x: (x, v["l.w"] * 0), InputSpec([]), variables=variables)
        fault = inspection.run(program, [1.0], variables=variables).non_finite
        self.assertEqual((fault.output, fault.variable, fault.module), ("output.1", "l.w", "l"))
        fault = inspection.run(program, [np.nan], variables=variables).non_finite
        self.assertIn("comes from input 'x'", str(fault))
        self.assertIsNone(
            inspection.run(program, [1.0], variables=variables, outputs=[0]).non_finite
        )


class RunTest(parameterized.TestCase):
    def test_feed_files_with_a_named_and_an_unnamed_program(self):
        def fn(v, wide, deep):
            return jax.nn.sigmoid(wide @ v["a"] + deep @ v["b"])

        variables, path = {"a": models.rows(3, 1), "b": models.rows(5, 1)}, self.create_tempdir()
        wide, deep = models.rows(1, 3), models.rows(1, 5)
        jaxdist.save(fn, path, [InputSpec([None, 3]), InputSpec([None, 5])], variables=variables)
        files = [self.create_tempfile(content=" ".join(map(str, x[0]))) for x in (wide, deep)]
        unnamed = self.create_tempfile(content=jax.jit(fn).lower(variables, wide, deep).as_text())
        expected = 1 / (1 + np.exp(-wide @ variables["a"] - deep @ variables["b"]))
        for result in (
            inspection.run(path, {"deep": files[1], "wide": files[0]}),
            inspection.run(path, files, program=unnamed),
        ):
            (found,) = result.outputs.values()
            np.testing.assert_allclose(found, expected, rtol=1e-5)
        with self.assertRaisesRegex(ValueError, r"input 'wide' \(float32\[batch,3\]\) takes 3"):
            inspection.run(path, files[::-1])
        with self.assertRaisesRegex(ValueError, r"\['deep'\] have no feed"):
            inspection.run(path, {"wide": wide})

    def test_random_feeds_are_seeded_and_meet_the_constraints(self):
        specs = InputSpec([None, "t"], "bfloat16"), InputSpec([None], "int32"), jax.random.key(0)
        program = Program.trace(lambda x, y, key: 2 * x, *specs, constraints=["t >= 900"])
        feeds = inspection.random_feeds(program, batch_size=3, seed=1)
        self.assertEqual((feeds["x"].shape, feeds["y"].shape), ((3, 900), (3,)))
        self.assertTrue(0 <= feeds["x"].min() < feeds["x"].max() < 1)
        (found,) = inspection.run(program, batch_size=3, seed=1).outputs.values()
        np.testing.assert_array_equal(found, 2 * feeds["x"])
        self.assertFalse(np.array_equal(inspection.random_feeds(program)["x"][0], feeds["x"][0]))

    def test_random_feeds_need_the_sizes_of_two_more_dynamic_axes(self):
        program = Program.trace(jnp.sin, InputSpec([None, "h", "w"]))
        with self.assertRaisesRegex(ValueError, "2 dynamic axes.*--size=h=N --size=w=N"):
            inspection.run(program)
        result = inspection.run(program, sizes={"h": 2, "w": 3})
        self.assertEqual(result.outputs["output"].shape, (1, 2, 3))
        with self.assertRaisesRegex(ValueError, "a random feed has at most"):
            inspection.run(program, sizes={"h": 10**6, "w": 10**6})

    def test_a_program_needs_values_for_its_weights(self):
        program = jaxdist.to_static(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), [models.ROWS]).program
        with self.assertRaisesRegex(ValueError, "BUNDLE --program=FILE"):
            inspection.run(program)


if __name__ == "__main__":
    absltest.main()
