import collections
import concurrent.futures
import contextlib
import errno
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec, _files
from jaxdist.export import _weights
from jaxdist.program import bundles
from tests.export import stored
from tests.program import models

DATA = pathlib.Path(__file__).parent / "data"
FILES = ("manifest.json", "program.mlirbc", "weights.safetensors")
LAYER_PARAMETERS = {"linear.kernel", "linear.bias", "norm.scale", "norm.bias"}
X = models.rows(5)
Prediction = collections.namedtuple("Prediction", ["logits", "probabilities", "loss"])


class Classifier(nnx.Module):
    def __init__(self):
        self.layers = nnx.List(nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(2))

    def __call__(self, x, label, squash):
        for layer in self.layers:
            x = jax.numpy.tanh(layer(x)) if squash else layer(x)
        return Prediction(x, jax.nn.softmax(x), (x.sum(1) - label).mean())


def save_scale(path, factor):
    variables = {"w": np.full(4, factor, np.float32)}
    jaxdist.save(lambda v, x: v["w"] * x, path, [models.ROWS], variables=variables)


def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


class BundleTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.path = self.folder / "new" / "model"
        save_scale(self.path, 2)

    def assert_scales_by(self, factor):
        np.testing.assert_array_equal(jaxdist.load(self.path)(X), factor * X)

    def test_holds_three_readable_files_and_no_source_path(self):
        self.assertCountEqual([path.name for path in self.path.iterdir()], FILES)
        self.assertLen({path.stat().st_mode for path in self.path.iterdir()}, 1)
        for path in self.path.iterdir():
            self.assertNotIn(b".py", path.read_bytes())

    def test_the_same_model_gives_the_same_bytes(self):
        first = [(self.path / name).read_bytes() for name in FILES]
        for _ in range(8):
            save_scale(self.path, 2)
            self.assertEqual([(self.path / name).read_bytes() for name in FILES], first)

    def test_a_pruned_model_runs_without_its_source_or_flax(self):
        model = Classifier()
        spec = [models.ROWS, InputSpec([None], name="label"), True]
        jaxdist.save(model, self.path, spec, output_spec=["logits", "probabilities"])
        done = python(
            "import json, sys, jaxdist\n"
            "result = jaxdist.load(sys.argv[1])(json.loads(sys.argv[2]))\n"
            "assert not {'flax', 'optax', 'orbax'} & set(sys.modules)\n"
            "print(json.dumps({k: v.tolist() for k, v in result._asdict().items()}))",
            self.path,
            X.tolist(),
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        found = json.loads(done.stdout)
        self.assertEqual(list(found), ["logits", "probabilities"])
        np.testing.assert_allclose(found["logits"], model(X, 0, True).logits, atol=1e-6)

    @parameterized.product(name=FILES, damage=("truncated", "altered", "missing"))
    def test_a_damaged_file_is_refused_by_name(self, name, damage):
        data = (self.path / name).read_bytes()
        (self.path / name).unlink()
        if damage == "truncated":
            (self.path / name).write_bytes(data[: len(data) // 2])
        elif damage == "altered":
            (self.path / name).write_bytes(data.replace(b"w", b"v"))
        with self.assertRaisesRegex(ValueError, name):
            jaxdist.load(self.path)

    def test_a_newer_format_says_to_upgrade(self):
        manifest = json.loads((self.path / FILES[0]).read_text())
        (self.path / FILES[0]).write_text(json.dumps({**manifest, "format_version": 3}))
        with self.assertRaisesRegex(ValueError, "has format 3.*Upgrade"):
            jaxdist.load(self.path)

    def test_weights_and_specs_outlive_a_program_that_this_jax_cannot_run(self):
        functions = bundles.read(self.path).functions
        code = (self.path / FILES[1]).read_bytes()
        (self.path / FILES[1]).write_bytes(code.replace(b"multiply_v1", b"multiply_v9"))
        bundles.write(self.path, functions, [])
        loaded = jaxdist.load(self.path)
        self.assertEqual(loaded.variables["w"].tolist(), [2] * 4)
        self.assertEqual(loaded.input_spec, [models.ROWS])
        with self.assertRaisesRegex(ValueError, f"JAX {jax.__version__} cannot read or run"):
            loaded(X)

    @parameterized.parameters(*FILES)
    def test_follows_no_link_out_of_the_bundle(self, name):
        (self.path / name).symlink_to(shutil.move(self.path / name, self.folder))
        with self.assertRaisesRegex(ValueError, f"{name} links outside the bundle"):
            jaxdist.load(self.path)

    def test_opens_from_the_hugging_face_cache_and_leaves_its_files_alone(self):
        snapshot = self.folder / "snapshots" / "main" / "model"
        snapshot.mkdir(parents=True)
        self.path = self.path.rename(self.folder / "blobs")
        for name in FILES:
            (snapshot / name).symlink_to(f"../../../blobs/{name}")
        expected = jaxdist.load(self.path)(X)
        np.testing.assert_array_equal(jaxdist.load(snapshot)(X), expected)
        save_scale(snapshot, 9)
        np.testing.assert_array_equal(jaxdist.load(self.path)(X), expected)

    def test_replaces_a_bundle_and_leaves_its_neighbours_in_place(self):
        (self.path / "notes").mkdir()
        with contextlib.chdir(self.path / "notes"), open("../log", "w") as log:
            save_scale(self.path, 3)
            log.write("later")
            pathlib.Path(FILES[0]).write_text("mine")
        self.assert_scales_by(3)
        self.assertEqual((self.path / "log").read_text(), "later")
        self.assertEqual((self.path / "notes" / FILES[0]).read_text(), "mine")
        self.assertCountEqual([p.name for p in self.path.iterdir()], [*FILES, "log", "notes"])
        self.assertEqual(list(self.path.parent.iterdir()), [self.path])

    def test_removes_only_its_own_older_programs(self):
        mine = jaxdist.inspection.convert(self.path, self.path / "program.mine.mlirbc")
        with self.assertRaisesRegex(FileExistsError, "program.mine.mlirbc is not part of"):
            jaxdist.save(None, self.path, functions={"mine": (lambda: 1, [])})
        jaxdist.save(None, self.path, functions={"one": (lambda: 1, [])})
        programs = [mine, self.path / "program.one.mlirbc"]
        self.assertCountEqual(self.path.glob("program*"), programs)

    def interrupt_a_save(self, moved):
        """Saves a scale of 3, and stops once so many files have been moved."""
        replace, allowed = os.replace, iter(range(moved))

        def interrupted(*paths):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            replace(*paths)

        with mock.patch.object(os, "replace", interrupted), self.assertRaises(KeyboardInterrupt):
            save_scale(self.path, 3)

    @parameterized.parameters(0, 1, 2)
    def test_a_save_that_ends_between_two_files_leaves_the_newer_bundle(self, moved):
        self.interrupt_a_save(moved)
        self.assertEqual(jaxdist.load(self.path).variables["w"].tolist(), [3] * 4)
        save_scale(self.path, 4)
        self.assertEqual(jaxdist.load(self.path).variables["w"].tolist(), [4] * 4)
        self.assertCountEqual([path.name for path in self.path.iterdir()], FILES)

    def forbid_renaming_folders(self):
        refusal = OSError(errno.EMFILE, "Too many open files")  # As from gcsfuse.
        self.enter_context(mock.patch.object(os, "rename", side_effect=refusal))

    @parameterized.product(moved=(0, 2, 3, 5), is_first=(False, True))
    def test_a_save_is_one_step_on_a_mount_that_cannot_rename_a_folder(self, moved, is_first):
        self.forbid_renaming_folders()
        self.path = self.folder / "first" if is_first else self.path
        self.interrupt_a_save(moved)
        if moved >= len(FILES) or not is_first:
            weights = jaxdist.load(self.path).variables["w"]
            self.assertEqual(weights.tolist(), [3 if moved >= len(FILES) else 2] * 4)
        save_scale(self.path, 4)
        self.assertEqual(jaxdist.load(self.path).variables["w"].tolist(), [4] * 4)
        self.assertCountEqual([path.name for path in self.path.iterdir()], FILES)

    def test_saves_on_such_a_mount_take_turns(self):
        self.forbid_renaming_folders()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            with _files.locked(self.path):
                saving = pool.submit(save_scale, self.path, 3)
                self.assertRaises(TimeoutError, saving.result, 0.5)
                self.assert_scales_by(2)
            saving.result()
        self.assert_scales_by(3)

    def test_a_bundle_that_is_replaced_while_it_is_read_is_read_again(self):
        read, saves = _weights.read_weights, iter([3])

        def slow(path):
            for factor in saves:
                jaxdist.save(lambda w, x: w * x, self.path, [models.ROWS], variables=factor * 1.0)
            return read(path)

        with mock.patch.object(_weights, "read_weights", slow):
            self.assert_scales_by(3)

    @parameterized.parameters(str, pathlib.Path)
    def test_a_url_is_refused_and_becomes_no_folder(self, kind):
        url, program = kind("memory://bucket/model.mlir"), jaxdist.load_program(self.path)
        with contextlib.chdir(self.folder):
            for action in (
                lambda: save_scale(url, 3),
                lambda: jaxdist.load(url),
                lambda: jaxdist.load_program(url),
                lambda: program.save(url),
                lambda: jaxdist.inspection.write_logs(program, url),
            ):
                with self.assertRaisesRegex(ValueError, "is a URL"):
                    action()
        self.assertEqual([path.name for path in self.folder.iterdir()], ["new"])

    @parameterized.parameters(
        ("[" * 100_000, "nested deeper than the limit of 200"),
        ('{"format": "jaxdist.bundle", "a": ' + "[" * 300 + "]" * 300 + "}", "nested deeper"),
        (None, "larger than the limit of 64 MiB"),
    )
    def test_a_manifest_past_the_limits_is_refused(self, text, message):
        with (self.path / FILES[0]).open("w") as file:
            file.write(text) if text else file.truncate(2**32)
        with self.assertRaisesRegex(ValueError, f"manifest.json is {message}"):
            jaxdist.load(self.path)

    @parameterized.parameters(
        ('"parameters"', '"other"'),
        ('"result": 0', '"result": 7'),
        ('"shape": [4]', '"shape": [[4]]'),
        ('"float32"', '"float33"'),
        ('"__call__"', '"../up"'),
        ('"state": []', '"state": ["u"]'),
    )
    def test_a_manifest_of_the_wrong_form_is_refused_though_its_checksum_holds(self, old, new):
        content = json.loads((self.path / FILES[0]).read_text())
        del content["checksum"]
        content = json.loads(json.dumps(content).replace(old, new))
        content["checksum"] = bundles._checksum(content)
        (self.path / FILES[0]).write_text(json.dumps(content))
        with self.assertRaisesRegex(ValueError, "manifest.json is damaged"):
            jaxdist.load(self.path)

    def test_a_failed_save_leaves_the_older_bundle(self):
        with (
            mock.patch.object(_weights, "write", side_effect=OSError("No space left")),
            self.assertRaisesRegex(OSError, "No space left"),
        ):
            save_scale(self.path, 3)
        self.assert_scales_by(2)
        self.assertEqual(list(self.path.parent.iterdir()), [self.path])

    def test_a_killed_save_leaves_the_older_bundle(self):
        done = python(
            "import os, signal, sys, jaxdist\n"
            "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
            "jaxdist.save(lambda x: x, sys.argv[1], [jaxdist.InputSpec([1])])",
            self.path,
        )
        self.assertEqual(done.returncode, -signal.SIGKILL, done.stderr)
        self.assert_scales_by(2)

    def test_a_bundle_that_a_killed_save_had_set_aside_still_loads(self):
        self.path.rename(bundles.set_aside(self.path))
        self.assert_scales_by(2)
        save_scale(self.path, 3)
        self.assertEqual(list(self.path.parent.iterdir()), [self.path])

    @parameterized.parameters("notes.txt", "manifest.json")
    def test_never_replaces_what_is_not_a_bundle(self, name):
        (self.folder / name).write_text("{}")
        for path in (self.folder, self.folder / name):
            with self.assertRaisesRegex(FileExistsError, "not a bundle"):
                save_scale(path, 3)
        self.assertEqual((self.folder / name).read_text(), "{}")

    def test_edited_text_runs_without_the_old_gradient(self):
        text = jaxdist.inspection.convert(self.path, self.folder / "edited.mlir")
        self.assertNotIn("gradient", text.read_text())
        text.write_text(text.read_text().replace("stablehlo.multiply", "stablehlo.add"))
        edited = jaxdist.load(self.path, program=text)
        np.testing.assert_array_equal(edited(X), 2 + X)
        with self.assertRaisesRegex(ValueError, "no gradient"):
            jax.grad(lambda x: edited(x).sum())(X)
        with self.assertRaisesRegex(ValueError, "belongs to a bundle"):
            jaxdist.inspection.convert(text, self.path / FILES[1])

    def test_another_program_must_fit_the_weights(self):
        variables = {"w": np.ones(3, np.float32), "b": np.ones(1, np.float32)}
        other = jaxdist.Program.trace(lambda v: v["w"] + v["b"], variables=variables)
        with self.assertRaisesRegex(
            ValueError, r"(?s)'w'.*float32\[4\] is stored.*'b'.*not stored"
        ):
            jaxdist.load(self.path, program=other)


class StoredFormatsTest(parameterized.TestCase):
    @parameterized.parameters("format_1_jax_0_10_2", "format_1_jax_0_12_1")
    def test_a_bundle_from_any_supported_jax_runs_and_differentiates(self, name):
        """The model: `h = tanh(x @ w) * scale`, doubled twice in a scan, and `solve(w, w)`."""
        loaded = jaxdist.load(DATA / name)
        w = np.eye(4, dtype=np.float32) + np.arange(16, dtype=np.float32).reshape(4, 4) / 64
        np.testing.assert_array_equal(loaded.variables["w"], w)
        self.assertTrue(loaded.variables["key"] == jax.random.key(7))
        result = loaded(X)
        np.testing.assert_allclose(result["h"], 6 * np.tanh(X @ w), atol=1e-5)
        np.testing.assert_allclose(result["identity"], np.eye(4), atol=1e-5)
        found = jax.grad(lambda x: loaded(x)["h"].sum())(X)
        np.testing.assert_allclose(found, 6 * (1 - np.tanh(X @ w) ** 2) @ w.T, atol=1e-4)

    def test_format_1_tells_parameters_by_their_names_and_says_where_it_cannot(self):
        loaded = jaxdist.load(DATA / "format_1_nnx")
        np.testing.assert_allclose(loaded(X), 1.5 * X @ stored.KERNEL, atol=1e-5)
        with self.assertWarnsRegex(UserWarning, r"whether \['gain'\] are parameters"):
            self.assertEqual(loaded.variables.parameter_names, LAYER_PARAMETERS)

    @parameterized.parameters("format_2_jax_0_10_2", "format_2_jax_0_12_1")
    def test_format_2_keeps_functions_state_parameters_and_refused_sizes(self, name):
        loaded, expected = jaxdist.load(DATA / name), 1.5 * X @ stored.KERNEL
        np.testing.assert_allclose(loaded(X), expected, atol=1e-5)
        for calls in (1, 2):
            np.testing.assert_allclose(loaded.add(X), 1 + calls * expected.sum(0), atol=1e-5)
        self.assertEqual(loaded.variables.parameter_names, LAYER_PARAMETERS | {"gain"})
        gradient = jax.grad(lambda variables: loaded.apply(variables, X).sum())(loaded.variables)
        np.testing.assert_allclose(gradient["gain"], expected.sum() / 3, atol=1e-5)
        for rows, message in ((2, "branch .* where batch == 2"), (9, "'batch <= 8'")):
            with self.assertRaisesRegex(ValueError, message):
                loaded.add(models.rows(rows))


if __name__ == "__main__":
    absltest.main()
