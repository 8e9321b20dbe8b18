import ast
import contextlib
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import InputSpec, Program, inspection
from jaxdist.cli import main
from tests.program import models


def command(*args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.run([str(arg) for arg in args])
    return status, out.getvalue(), err.getvalue()


class CommandsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        shared = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.model, cls.bundle, cls.train = models.Mlp(), shared / "model", shared / "train.mlirbc"
        jaxdist.save(cls.model, cls.bundle, [models.ROWS])
        models.training_step(cls.model).save(cls.train)

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def test_inspect_prints_tables_and_writes_logs(self):
        status, out, _ = command("inspect", self.bundle, f"--out={self.folder / 'logs'}")
        self.assertEqual(status, 0)
        for row in (
            r"x +float32\[batch,4\]",
            r"l1.kernel +float32\[4,8\] +128 B",
            "dot_general +2",
        ):
            self.assertRegex(out, row)
        logs = {}
        for name in ("ops", "vars_all", "vars_persistable"):
            heading, *rows = (self.folder / "logs" / f"{name}.log").read_text().splitlines()
            logs[heading] = [ast.literal_eval(row) for row in rows]
        weights = {row["name"]: row for row in logs["persistable vars:"]}
        self.assertEqual(weights.keys(), jaxdist.load(self.bundle).variables.keys())
        self.assertEqual(weights["l2.kernel"]["shape"], "(8, 3)")
        self.assertContainsSubset({"x", "output", *weights}, {r["name"] for r in logs["all vars:"]})
        first = next(row for row in logs["ops:"] if row["type"] == "dot_general")
        self.assertEqual((first["input_arg_names"], first["module"]), ("['x', 'l1.kernel']", "l1"))

    def test_inspect_a_training_step_in_a_process_with_one_device(self):
        done = subprocess.run(
            [sys.executable, "-m", "jaxdist", "inspect", self.train, "--json"],
            capture_output=True,
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            check=True,
        )
        self.assertNotIn(b"PjRt", done.stderr)
        summary = json.loads(done.stdout)
        self.assertEqual(summary["num_devices"], 2)
        gradient_bytes = 4 * (4 * 8 + 8 + 2 * 8 + 8 * 3 + 3)
        self.assertBetween(sum(c["nbytes"] for c in summary["collectives"]), gradient_bytes, 500)
        self.assertGreater(summary["cost"]["collectives"], 0)

    def test_flops_and_memory_follow_the_sizes_and_a_loop_is_noted(self):
        variables = {"w": np.ones((4, 6), np.float32)}
        program = Program.trace(lambda v, x: x @ v["w"], models.ROWS, variables=variables)
        summary = inspection.summarize(program, batch_size=10)
        cost = summary.cost
        self.assertEqual((cost.flops, cost.argument_bytes, cost.output_bytes), (480, 256, 240))
        self.assertEmpty(summary.notes)
        loop = Program.trace(lambda x: jax.lax.fori_loop(0, 9, lambda _, h: h @ h, x), jnp.eye(2))
        self.assertIn("count a loop body once", str(inspection.summarize(loop)))

    def test_a_program_that_cannot_be_compiled_is_still_listed(self):
        summary = inspection.summarize(Program.trace(jnp.sin, InputSpec([2]), platforms=["tpu"]))
        self.assertEqual((summary.op_counts, summary.cost), ({"sine": 1}, None))
        self.assertIn("FLOPs and memory are unknown", summary.notes[0])

    def test_compare_a_matching_pair_and_draw_it(self):
        status, out, _ = command("compare", self.train, self.bundle, f"--draw={self.folder}/m.dot")
        self.assertEqual((status, out.splitlines()[0]), (0, "Checked 8 weights: no problem."))
        self.assertIn("l2.kernel", (self.folder / "m.dot").read_text())

    def test_compare_reports_every_difference(self):
        variables = {
            "l1.kernel": np.ones((4, 9), np.float32),
            "l1.bias": np.ones(8, np.float16),
            "l2.bias": np.ones(3, np.float32),
            "l3.bias": np.ones(3, np.float32),
        }
        Program.trace(lambda v: v, variables=variables).save(self.folder / "p.mlir")
        status, out, _ = command(
            "compare", self.train, self.folder / "p.mlir", f"--draw={self.folder}/p.dot"
        )
        self.assertEqual(status, 1)
        self.assertStartsWith(out, "Checked 4 weights: 3 problems.")
        self.assertIn("l1.kernel: float32[4,9] in the pruned program, but float32[4,8] in", out)
        self.assertIn("l1.bias: float16[8] in the pruned program, but float32[8] in", out)
        self.assertIn("l3.bias: float32[3] in the pruned program, but missing in", out)
        self.assertIn("but missing", (self.folder / "p.dot").read_text())

    def test_compare_does_not_pass_a_program_without_names(self):
        (self.folder / "p").write_text(jax.jit(jnp.sin).lower(1.0).as_text())
        status, _, err = command("compare", self.train, self.folder / "p")
        self.assertEqual(status, 2)
        self.assertIn("has no names", err)

    def test_check_reports_shapes_and_values(self):
        self.assertEqual(command("check", self.bundle)[:2], (0, "Checked 8 weights: no problem.\n"))
        path = shutil.copytree(self.bundle, self.folder / "model") / "weights.safetensors"
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        stored = safetensors.numpy.load(path.read_bytes())
        stored["l1.kernel"] = stored["l1.kernel"][:2]
        stored["l2.bias"] = np.array([np.nan, np.inf, 0], np.float32)
        del stored["norm.var"]
        safetensors.numpy.save_file(stored, path, metadata)
        self.assertEqual(
            inspection.check(path.parent).problems,
            {
                "l1.kernel": "the program needs float32[4,8], but float32[2,8] is stored",
                "l2.bias": "1 NaN and 1 infinite of 3 values",
                "norm.var": "the program needs float32[8], but it is not stored",
                "weights.safetensors": "altered: its checksum is not that in manifest.json",
            },
        )
        self.assertEqual(command("check", path.parent)[0], 1)

    def test_run_reads_and_writes_npz(self):
        x, feed, out = np.eye(4, dtype=np.uint8), self.folder / "in.npz", self.folder / "out.npz"
        np.savez(feed, x=x)
        ending = command("run", self.bundle, f"--feed={feed}", f"--out={out}")
        self.assertEqual(ending, (0, "output: float32[4,3]\n", ""))
        with np.load(out) as saved:
            np.testing.assert_allclose(saved["output"], jaxdist.load(self.bundle)(np.float32(x)))
        self.assertIn(
            "overwrite", command("run", self.bundle, f"--feed={feed}", f"--out={feed}")[2]
        )

    def test_run_takes_one_of_several_functions(self):
        spec, bundle = [jaxdist.InputSpec([None])], self.folder / "two"
        functions = {"add": (lambda _, x: x + 1, spec), "negate": (lambda _, x: -x, spec)}
        jaxdist.save({}, bundle, functions=functions)
        (feed := self.folder / "x.csv").write_text("3\n4\n")
        run = "run", bundle, f"--feed={feed}", "--json"
        self.assertEqual(command(*run, "--function=negate"), (0, "[[-3.0, -4.0]]\n", ""))
        self.assertRegex(command(*run)[2], "add.*negate")

    def test_run_is_told_whether_column_numbers_are_a_header(self):
        (feed := self.folder / "x.csv").write_text("0,1,2,3\n4,5,6,7\n")
        run = "run", self.bundle, f"--feed={feed}", "--json"
        self.assertEqual(command(*run)[0], 2)
        self.assertLen(json.loads(command(*run, "--header")[1])[0], 1)
        self.assertLen(json.loads(command(*run, "--noheader")[1])[0], 2)

    def test_convert_then_run_a_feed_file(self):
        x, text = models.rows(3), self.folder / "m.mlir"
        np.savetxt(self.folder / "x.csv", x, delimiter=",", header="a,b,c,d")
        self.assertEqual(command("convert", self.bundle, text)[0], 0)
        for flags in (
            [f"--feed=x={self.folder}/x.csv"],
            [f"--feed={self.folder}/x.csv", f"--program={text}"],
        ):
            status, out, _ = command("run", self.bundle, "--json", *flags)
            self.assertEqual(status, 0)
            np.testing.assert_allclose(
                json.loads(out), [models.mlp_in_numpy(self.model, x)], atol=1e-5
            )

    def test_run_chosen_outputs_and_one_that_is_not_finite(self):
        fn = lambda x: {"bad": jnp.log(x - 2), "good": x * 0}  # noqa: E731
        jaxdist.save(fn, self.folder, [InputSpec([None])])
        found = command("run", self.folder, "--output=good", "--batch_size=2")
        self.assertEqual(found, (0, "good: float32[2]\n[0. 0.]\n", ""))
        status, out, err = command("run", self.folder, "--json")
        self.assertEqual((status, out), (1, "[[null], [0.0]]\n"))
        self.assertRegex(err, "Output 'bad' is not finite.* is log, outside any module")

    @parameterized.parameters(
        (["inspect"], "expected PATH"),
        (["inspect", "nowhere"], "no program file or bundle at nowhere"),
        (["inspect", "BUNDLE", "--size=t=3"], "no dynamic size 't'"),
        (["check", "FOLDER"], "has no manifest.json"),
        (["convert", "BUNDLE", "m.txt"], ".mlir for text"),
        (["draw", "BUNDLE", "m.jpg"], ".pdf, .svg"),
        (["run", "BUNDLE", "--feed=y=f"], r"no input 'y'. Its inputs are ['x']"),
        (["run", "BUNDLE", "--feed=x=nowhere"], "nowhere"),
        (["run", "BUNDLE", "--output=loss"], "names from ['output']"),
        (["run", "BUNDLE", "--size=3"], "NAME=N"),
    )
    def test_a_mistake_gives_one_message(self, args, message):
        paths = {"BUNDLE": self.bundle, "FOLDER": self.folder}
        status, out, err = command(*(paths.get(arg, arg) for arg in args))
        self.assertEqual((status, out, err.count("\n")), (2, "", 1))
        self.assertIn(message, err)


if __name__ == "__main__":
    absltest.main()
