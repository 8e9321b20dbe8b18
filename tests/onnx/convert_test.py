"""`jaxdist convert BUNDLE model.onnx`: names, sizes, state, large weights and refusals."""

import importlib.util
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from absl.testing import absltest, parameterized
from flax import nnx
from onnxruntime import quantization

import jaxdist
from examples import gpt2
from jaxdist import InputSpec, inspection, tables
from jaxdist.export.onnx import _files
from jaxdist.export.onnx.rules import RULES
from tests.inspection.commands_test import command
from tests.onnx import zoo

ROWS = InputSpec([None, 4], name="x")
X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)

_GENERATE = """
import sys
sys.modules["jax"] = None
from examples.gpt2_onnx import generate
print(generate(*sys.argv[1:], [3, 1, 4], 12))
"""


class Spectrum(nnx.Module):
    def __call__(self, x):
        return jnp.linalg.eigvalsh(x.T @ x)


class Bits(nnx.Module):
    def __call__(self, x):
        return jax.lax.population_count(x.astype(jnp.int32))


class Rotation(nnx.Module):
    def __init__(self, turns):
        self.turns = nnx.Param(jnp.asarray(turns))

    def __call__(self, x):
        return (x * self.turns[...]).imag


class Tally(nnx.Module):
    def __init__(self):
        self.total = nnx.Cache(jnp.full(4, 10.0))

    def add(self, x):
        self.total[...] += x.sum(0)
        return self.total[...].max()

    def share(self, x):
        return x / self.total[...]


class ConvertTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.bundle, self.path = self.folder / "bundle", self.folder / "model.onnx"

    def convert(self, model, specs, **options):
        jaxdist.save(model, self.bundle, specs, **options)
        status, out, err = command("convert", self.bundle, self.path)
        self.assertEqual(status, 0, err)
        return out, onnxruntime.InferenceSession(self.path)

    def assert_refused(self, expected_status, pattern):
        self.path.write_text("older")
        status, _, err = command("convert", self.bundle, self.path)
        self.assertEqual(status, expected_status, err)
        self.assertRegex(err, pattern)
        self.assertCountEqual(os.listdir(self.folder), ["bundle", "model.onnx"])
        self.assertEqual(self.path.read_text(), "older")

    def test_names_and_sizes_are_the_bundles_and_two_sizes_are_checked(self):
        model, specs, _ = zoo.dicts_in_and_out(nnx.Rngs(0))
        out, session = self.convert(model, specs, constraints=["t <= 16"])
        self.assertIn("random feeds with batch=1, t=16 and with batch=3, t=15", out)
        self.assertStartsWith(out, "The models agree.\n")
        self.assertEndsWith(out, f"\nWrote {self.path}\n")
        program = jaxdist.load_program(self.bundle)
        for ours, theirs in [
            (session.get_inputs(), program.inputs),
            (session.get_outputs(), program.outputs),
        ]:
            self.assertEqual(
                [(v.name, v.shape) for v in ours], [(v.name, [*v.dims]) for v in theirs]
            )
        stored = {tensor.name for tensor in onnx.load(self.path).graph.initializer}
        self.assertContainsSubset({"embed.embedding", "head.kernel", "head.bias"}, stored)

    @parameterized.named_parameters(
        ("above_a_bound", (2, 40), (2, 8), "t <= 32"),
        ("below_a_bound", (2, 1), (2, 8), "t >= 2"),
        ("unequal_batches", (2, 5), (1, 8), "batch"),
        ("not_a_multiple", (2, 5), (2, 7), "remainder"),
        ("empty", (0, 5), (0, 8), ">= 1"),
    )
    def test_a_size_that_the_bundle_refuses_fails_in_onnx_runtime(self, x, y, message):
        def model(x, y):
            return jnp.take(jnp.arange(32.0), jnp.arange(x.shape[1])) * x + y.sum(1, keepdims=True)

        specs = [InputSpec([None, "t"]), InputSpec([None, "2*n"])]
        jaxdist.save(model, self.bundle, specs, constraints=["t <= 32", "t >= 2"])
        inspection.to_onnx(self.bundle, self.path, check=False)
        session = onnxruntime.InferenceSession(self.path)
        (found,) = session.run(None, {"x": np.ones((1, 32), "f"), "y": np.ones((1, 2), "f")})
        np.testing.assert_array_equal(found, [np.arange(32) + 2])
        with self.assertRaisesRegex(Exception, message):
            session.run(None, {"x": np.ones(x, "f"), "y": np.ones(y, "f")})

    def test_each_operation_without_a_rule_is_named_with_its_module(self):
        jaxdist.save(nnx.Sequential(Spectrum(), Bits()), self.bundle, [ROWS])
        self.assert_refused(
            2,
            r"\n  jax.numpy.linalg.eigvalsh \(lapack_ssyevd_ffi\), in module 'layers.0'"
            r"\n  jax.lax.population_count \(popcnt\), in module 'layers.1'",
        )

    def test_complex_numbers_convert_as_weights_but_not_as_a_loops_carry(self):
        turns = np.exp(1j * np.arange(4)).astype(np.complex64)
        _, session = self.convert(Rotation(turns), [ROWS])
        np.testing.assert_allclose(session.run(None, {"x": X})[0], (X * turns).imag, atol=1e-6)

        def carried(x):
            return jax.lax.scan(lambda z, row: (z + 1j * row, z.real), turns, x)[1]

        jaxdist.save(carried, self.bundle, [ROWS])
        self.assert_refused(2, "while of complex numbers")

    def test_a_mistake_that_shows_only_at_the_second_size_is_caught(self):
        jaxdist.save(lambda x: jnp.flip(x, 0), self.bundle, [ROWS])
        with mock.patch.dict(RULES, reverse=lambda op: op.operands):
            self.assert_refused(1, r"(?s)output +\d\.\d+ +DIFFERS.*--nocheck")
            self.assertEqual(command("convert", self.bundle, self.path, "--nocheck")[0], 0)
        self.assertEqual(command("compare", self.bundle, self.path, "--run")[0], 1)

    def test_a_bundle_for_another_platform_converts_only_unchecked(self):
        jaxdist.save(jnp.tanh, self.bundle, [ROWS], platforms=["tpu"])
        self.assert_refused(2, "(?s)cannot be checked.*--nocheck")
        inspection.to_onnx(self.bundle, self.path, check=False)
        (found,) = onnxruntime.InferenceSession(self.path).run(None, {"x": X})
        np.testing.assert_allclose(found, np.tanh(X), atol=1e-6)

    def test_a_missing_extra_is_named(self):
        jaxdist.save(jnp.tanh, self.bundle, [ROWS])
        with (
            mock.patch.dict(sys.modules),
            mock.patch.object(importlib.util, "find_spec", return_value=None),
        ):
            del sys.modules["jaxdist.export.onnx"]
            self.assert_refused(2, r"pip install 'jaxdist\[onnx\]'")

    def test_only_a_bundle_converts(self):
        jaxdist.save(jnp.tanh, self.bundle, [ROWS])
        text = inspection.convert(self.bundle, self.folder / "model.mlir")
        for source in (text, jaxdist.load_program(text)):
            with self.assertRaisesRegex(ValueError, "weights.*[gG]ive a bundle"):
                inspection.convert(source, self.path)
        nested = self.folder / "a" / "b" / "MODEL.ONNX"
        self.assertEqual(inspection.convert(self.bundle, nested), nested)
        onnx.checker.check_model(nested)

    def test_large_weights_go_to_a_file_that_moves_with_the_model(self):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 301, rngs=rngs), nnx.Linear(301, 2, rngs=rngs))
        with mock.patch.object(_files, "_MAX_INLINE_BYTES", 5000):
            out, _ = self.convert(model, [ROWS])
        self.assertIn(f"Wrote {self.path} and {self.path}.data", out)
        self.assertLess(self.path.stat().st_size, 4 * 4 * 301)
        moved = shutil.copytree(self.folder, self.create_tempdir(), dirs_exist_ok=True)
        (found,) = onnxruntime.InferenceSession(f"{moved.full_path}/model.onnx").run(None, {"x": X})
        np.testing.assert_allclose(found, model(X), atol=1e-5)
        os.remove(f"{self.path}.data")
        status, _, err = command("compare", self.bundle, self.path, "--run")
        self.assertEqual((status, "model.onnx.data" in err), (2, True))

    @parameterized.parameters((jnp.bfloat16, np.float32), (jnp.float16, np.float16))
    def test_16_bit_weights_keep_their_size(self, dtype, at_boundary):
        model = nnx.Linear(4, 500, param_dtype=dtype, rngs=nnx.Rngs(0))
        _, session = self.convert(model, [InputSpec([None, 4], dtype, name="x")])
        stored = {tensor.name: tensor for tensor in onnx.load(self.path).graph.initializer}
        self.assertLen(stored["kernel"].raw_data, 2 * 4 * 500)
        (found,) = session.run(None, {"x": X.astype(at_boundary)})
        self.assertEqual(found.dtype, at_boundary)
        np.testing.assert_allclose(found, model(X.astype(dtype)).astype("f"), rtol=2e-3)

    @parameterized.named_parameters(
        ("ties", lambda x: jax.lax.top_k(jax.nn.softmax(x), 4)),
        ("cancellation", lambda x: jax.nn.standardize(x + 3)),
        ("half", lambda x: jax.nn.softmax(x.astype("bfloat16") @ x.astype("bfloat16").T) @ x),
    )
    def test_rounding_on_odd_feeds_does_not_fail_the_check(self, model):
        self.assertStartsWith(self.convert(model, [ROWS])[0], "The models agree.")

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_quantizes_and_reports_the_distance(self, dtype):
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(4, 4, dtype=dtype, param_dtype=dtype, rngs=rngs) for _ in range(2)]
        jaxdist.save(model := nnx.Sequential(*layers), self.bundle, [InputSpec([99, 4], name="x")])
        status, out, err = command("convert", self.bundle, self.path, "--quantize=int8")
        self.assertEqual((status, err), (0, ""))
        self.assertIn("weights of 2 products to int8", out)
        x = np.random.default_rng(1).normal(size=(99, 4)).astype("f")
        (found,), exact = onnxruntime.InferenceSession(self.path).run(None, {"x": x}), model(x)
        percent = 100 * np.linalg.norm(found - exact) / np.linalg.norm(exact.astype("f"))
        self.assertBetween(float(re.findall(r"output +([\d.]+)%", out)[0]) / percent, 0.6, 1.6)
        self.assertBetween(percent, 0.1, 3)

    def test_a_model_without_products_is_not_quantized(self):
        jaxdist.save(jnp.sin, self.bundle, [ROWS])
        with self.assertRaisesRegex(ValueError, "nothing to quantize"):
            inspection.to_onnx(self.bundle, self.path, check=False, quantize="int8")

    def test_a_padded_pool_survives_the_static_quantizer(self):
        class Rows(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        first, second = (nnx.Conv(4, 4, 3, rngs=nnx.Rngs(i)) for i in range(2))
        model = nnx.Sequential(first, lambda x: nnx.max_pool(x, (3,), (2,), "SAME"), second)
        x = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("f")
        jaxdist.save(model, self.bundle, [InputSpec([None, 16, 4], name="x")])
        inspection.to_onnx(self.bundle, self.path, check=False)
        feeds = iter([{"x": x}])
        quantization.quantize_static(self.path, self.folder / "small.onnx", Rows())
        found = inspection.run(self.folder / "small.onnx", [x]).outputs["output"]
        np.testing.assert_allclose(found, model(x), atol=0.03 * abs(model(x)).max())

    def test_run_takes_the_file_and_reads_a_table_as_the_bundle_does(self):
        jaxdist.save(jnp.log, self.bundle, [InputSpec([None, 3], name="x")])
        columns = [tables.Column("year", offset=2000), tables.Column("kind", ("a", "b"))]
        tables.write_columns(self.bundle, {"x": columns}, [])
        inspection.to_onnx(self.bundle, self.path, check=False)
        feed = self.create_tempfile("rows.csv", "kind,year\nb,2001\n").full_path
        status, out, err = command("run", self.path, f"--feed={feed}", "--json")
        self.assertEqual((status, json.loads(out)), (1, [[[0, None, 0]]]))
        self.assertRegex(err, "'output' is not finite.*run the bundle")
        (self.bundle / "table.json").unlink()
        inspection.to_onnx(self.bundle, self.path, check=False)
        self.assertCountEqual(os.listdir(self.folder), ["bundle", "model.onnx"])

    def test_a_key_is_given_as_its_data(self):
        def model(x, key):
            return x + jax.random.normal(key, x.shape)

        key = jax.random.key(7)
        _, session = self.convert(model, [ROWS, key])
        (found,) = session.run(None, {"x": X, "key": np.asarray(jax.random.key_data(key))})
        np.testing.assert_allclose(found, model(X, key), atol=1e-5)

    def test_state_is_an_input_of_every_function_that_uses_it(self):
        functions = {"add": [ROWS], "share": [ROWS]}
        jaxdist.save(Tally(), self.bundle, functions=functions, state=nnx.Cache)
        self.assert_refused(2, r"several functions. Choose one of \['add', 'share'\]")
        for name in functions:
            inspection.to_onnx(self.bundle, self.folder / f"{name}.onnx", function=name)
        add, share = (onnxruntime.InferenceSession(self.folder / f"{n}.onnx") for n in functions)
        total = np.load(self.folder / "add.onnx.state.npz")["total"]
        for _ in range(2):
            (total,) = add.run(["new_state.total"], {"x": X, "total": total})
        (found,) = share.run(None, {"x": X, "total": total})
        np.testing.assert_allclose(found, X / (10 + 2 * X.sum(0)), rtol=1e-6)

    def test_a_file_of_notes_version_1_opens(self):
        jaxdist.save(
            Tally(), self.bundle, functions={"add": [ROWS], "share": [ROWS]}, state="total"
        )
        path = pathlib.Path(__file__).parent / "data" / "notes_1.onnx"
        comparison = inspection.compare_values(self.bundle, path)
        self.assertTrue(comparison.ok and comparison.weights["total"].largest == 0, comparison)

    @pytest.mark.slow
    def test_generates_text_in_a_process_without_jax(self):
        model = gpt2.Gpt2(vocab=50, context=16, width=8, heads=2, layers=1)
        model.wpe.embedding[...] *= 9  # So that the text is not one token over and over.
        gpt2.save(model, self.bundle)
        files = [self.folder / f"{name}.onnx" for name in ("prefill", "decode")]
        for file in files:
            self.assertEqual(command("convert", self.bundle, file, f"--function={file.stem}")[0], 0)
        root = pathlib.Path(gpt2.__file__).parents[1]
        text = json.loads(
            subprocess.check_output([sys.executable, "-c", _GENERATE, *files], cwd=root)
        )
        logits = nnx.jit(gpt2.Gpt2.__call__)(model, np.array([text]))["logits"]
        self.assertEqual(text[3:], logits[0, 2:-1].argmax(-1).tolist())
        self.assertGreater(len(set(text[3:])), 2)


if __name__ == "__main__":
    absltest.main()
