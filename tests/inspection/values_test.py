"""`jaxdist compare A B --run`, on bundles and ONNX files."""

import pathlib
import tempfile

import jax.numpy as jnp
import numpy as np
import onnx
from absl.testing import absltest, parameterized
from flax import nnx
from onnx import helper

import jaxdist
from jaxdist import InputSpec, inspection
from jaxdist.inspection import _differences, compare_values
from tests.inspection.commands_test import command

ROWS = InputSpec([None, 3], name="x")
KERNEL = np.array([[1.0, -2.0], [0.1, 0.0], [3.0, 0.25]], np.float32)


class Affine(nnx.Module):
    def __init__(self, kernel=KERNEL, shift=0.0):
        self.kernel, self.shift = nnx.Param(jnp.asarray(kernel)), shift

    def __call__(self, x):
        return {"y": x @ self.kernel[...] + self.shift}


class ValuesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        shared = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.base, cls.onnx = shared / "base", shared / "base.onnx"
        jaxdist.save(Affine(), cls.base, [ROWS])
        inspection.to_onnx(cls.base, cls.onnx, check=False)

    def saved(self, model, specs=(ROWS,), **options):
        path = pathlib.Path(self.create_tempdir(), "model")
        jaxdist.save(model, path, list(specs), **options)
        return path

    def test_other_values_under_the_same_names_pass_only_without_run(self):
        kernel = KERNEL.copy()
        kernel[1, 1] = 0.5
        other = self.saved(Affine(kernel))
        status, out, _ = command("compare", self.base, other)
        self.assertEqual((status, "--run compares values" in out), (0, True))
        feed = self.create_tempfile("rows.csv", "1,2,3\n0,-6,1\n").full_path
        drawing = other.with_name("marks.dot")
        for first in (self.base, self.onnx):
            status, out, _ = command(
                "compare", first, other, "--run", f"--feed=x={feed}", f"--draw={drawing}"
            )
            self.assertEqual(status, 1)
            self.assertRegex(out, r"(?s)\n  y +3 +DIFFERS\n.*\n  kernel +0.5 +DIFFERS\n")
            self.assertStartsWith(out, "The models differ in 1 of 1 output and 1 of 1 weight.")
        self.assertIn("off by 0.5", drawing.read_text())

    def test_a_model_agrees_with_itself_in_every_pairing(self):
        for a, b in ((self.base, self.base), (self.onnx, self.base), (self.onnx, self.onnx)):
            comparison = compare_values(a, b)
            self.assertTrue(comparison, str(comparison))
            self.assertEqual(comparison.weights, {"kernel": inspection.Difference(0, True)})
            self.assertEqual(comparison.sizes, ({"batch": 1}, {"batch": 3}))
        self.assertEqual(compare_values(a, b, batch_size=7).sizes, ({"batch": 7},))

    def test_tolerances(self):
        other = self.saved(Affine(shift=0.01))  # The feed gives [1, -2] against [1.01, -1.99].
        feed = f"--feed={self.create_tempfile('x.csv', '1,0,0').full_path}"
        for flags, status in (
            ([], 1),
            (["--atol=0.011"], 0),
            (["--atol=0.009"], 1),
            (["--rtol=0.011"], 0),
            (["--rtol=0.009"], 1),
            (["--atol=0.006", "--rtol=0.005"], 0),
        ):
            found = command("compare", self.base, other, "--run", feed, *flags)
            self.assertEqual(found[0], status, (flags, found))

    def test_a_weight_must_be_equal_or_rounded(self):
        nudged = compare_values(self.base, self.saved(Affine(KERNEL * np.float32(1 + 1e-6))))
        self.assertEqual((nudged.outputs["y"].ok, nudged.weights["kernel"].ok), (True, False))
        rounded = compare_values(self.base, self.saved(Affine(KERNEL.astype(jnp.bfloat16))))
        self.assertTrue(rounded, str(rounded))
        self.assertAlmostEqual(rounded.weights["kernel"].largest, 205 / 2048 - 0.1, places=7)

    @parameterized.named_parameters(
        ("small_outputs", lambda x: x * 1e-9, lambda x: x * 2e-9),
        ("behind_a_mask", lambda x: x.at[:, 1:].set(-1e9), lambda x: (2 * x).at[:, 1:].set(-1e9)),
        ("nan_on_one_side", lambda x: x, lambda x: x.at[0, 0].set(np.nan)),
        ("large_integers", lambda x: (x < 9) + 10**6, lambda x: (x > 9) + 10**6),
        ("only_in_a_batch", lambda x: x, lambda x: x[::-1]),
        ("negative_inputs", lambda x: jnp.maximum(x, 0), jnp.abs),
        ("large_inputs", lambda x: x, lambda x: x.clip(-500, 500)),
        ("small_inputs", lambda x: x, lambda x: x + 1e-5),
        ("shapes", lambda x: x, lambda x: x[:, :1]),
        ("a_missing_output", lambda x: {"a": x, "b": x}, lambda x: {"a": x}),
    )
    def test_a_difference_is_not_hidden(self, a, b):
        comparison = compare_values(self.saved(a), self.saved(b))
        self.assertFalse(comparison)
        self.assertIn("DIFFERS", str(comparison))

    def test_random_indices_cover_their_table_and_stay_inside(self):
        def lookup(table):
            return self.saved(lambda i: jnp.take(table, i), [InputSpec([20], "int32")])

        table = np.arange(1000.0)
        whole = lookup(table)
        self.assertFalse(compare_values(whole, lookup(table * (table < 900))))
        self.assertEqual(compare_values(whole, whole).outputs["output"].remark, "")  # No NaN.

    def test_random_feeds_meet_the_sizes_of_both(self):
        a = self.saved(jnp.sin, [InputSpec([None, "t"], name="x")], constraints=["t >= 100"])
        b = self.saved(jnp.sin, [InputSpec([5, "t"], name="x")], constraints=["t <= 101"])
        for pair in ((a, b), (b, a)):
            self.assertEqual([sizes["t"] for sizes in compare_values(*pair).sizes], [100, 101])

    def test_an_onnx_file_from_another_tool_is_paired_by_position(self):
        def typed(name, width):
            return helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, [None, width])

        weight = onnx.numpy_helper.from_array(KERNEL.astype(np.float64), "W")
        nodes = [helper.make_node("MatMul", ["in", "W"], ["out"])]
        graph = helper.make_graph(nodes, "g", [typed("in", 3)], [typed("out", 2)], [weight])
        path = pathlib.Path(self.create_tempdir(), "other.onnx")
        opsets = [helper.make_opsetid("", 18)]
        onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), path)
        comparison = compare_values(path, self.base)
        self.assertTrue(comparison, str(comparison))
        self.assertEqual(comparison.weights["W"].remark, "only in the first model")
        self.assertTrue(compare_values(path, self.onnx))
        self.assertFalse(compare_values(path, self.saved(Affine(shift=1.0))))

    def test_bad_input_is_explained(self):
        folder = pathlib.Path(self.create_tempdir())
        (folder / "cut.onnx").write_bytes(self.onnx.read_bytes()[:-9])
        (folder / "empty.onnx").touch()
        text = inspection.convert(self.base, folder / "model.mlir")
        two = self.saved(lambda x, z: x + z, [ROWS, InputSpec([None, 3])])
        wider = self.saved(jnp.sin, [InputSpec([None, 4], name="x")])
        for args, message in (
            ([self.onnx], "add --run"),
            ([self.base, "--atol=1"], "--atol needs --run"),
            ([folder / "cut.onnx", "--run"], "is not an ONNX model, or is truncated"),
            ([folder / "empty.onnx", "--run"], "is not an ONNX model, or is truncated"),
            ([folder / "absent", "--run"], "There is no bundle or ONNX file"),
            ([text, "--run"], "holds no values for its weights"),
            ([two, "--run"], r"takes the inputs \['x'\], but .* takes \['x', 'z'\]"),
            ([wider, "--run"], "does not take the feeds.*axis 1 has size 3, not 4"),
            ([self.base, "--run", "--atol=nan"], "atol must be 0 or more"),
        ):
            status, _, err = command("compare", self.base, *args)
            self.assertEqual(status, 2, args)
            self.assertRegex(err, message)

    def test_the_verdict_is_numpys(self):
        rng = np.random.default_rng(0)
        for _ in range(300):
            a = rng.choice([0, 1, -3, 1e30, np.inf, -np.inf, np.nan], (2, 2)).astype(np.float32)
            b = np.where(rng.random(a.shape) < 0.1, a[::-1], a + rng.normal(size=a.shape) / 9)
            atol, rtol = rng.choice([0, 0.05, 0.3], 2)
            found = _differences.difference(a, b, _differences.as_numpy(atol, rtol))
            self.assertEqual(found.ok, np.allclose(b, a, rtol, atol, equal_nan=True), (a, b))
            if np.isfinite([a, b]).all():
                self.assertEqual(found.largest, np.abs(a - b).max())


if __name__ == "__main__":
    absltest.main()
