import contextlib
import io
import json
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from unittest import mock

import numpy as np
from absl import flags as absl_flags
from absl.testing import parameterized

import jaxdist
from jaxdist import recipes
from jaxdist.cli import _strategy_flags, _workdir, main, train
from tests.cluster import jobs

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
RELEASED_DIGEST = "77dc9d53c25f68863a97bbab4485f6c2b6057035842a125eba4338e31f812bc5"
JAXDIST = [sys.executable, "-m", "jaxdist"]


def run(workdir, *flags):
    """Runs the command in this process, whose devices are already there."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("jaxdist.cluster.initialize"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main.run(["train", f"--workdir={workdir}", "--replicas=2", *flags])
    return status, out.getvalue(), err.getvalue()


def summary(workdir):
    return json.loads((workdir / "summary.json").read_text())


def steps_logged(workdir):
    return [json.loads(x)["step"] for x in (workdir / "metrics.jsonl").read_text().splitlines()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def parse(*argv):
    flags = absl_flags.FlagValues()
    train.define_flags(flags)
    flags(["train", *argv])
    return flags


class TrainTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.finished = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.status, cls.out, cls.err = run(cls.finished, "--steps=300")

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.workdir = self.folder / "run"

    def assert_fails(self, flags, message, status=2):
        actual, _, err = run(self.workdir, *flags)
        self.assertEqual(actual, status, err)
        self.assertRegex(err.splitlines()[-1], f"^jaxdist train: .*{message}")

    def test_a_table_with_categories_and_gaps_goes_through_train_and_run(self):
        rows = [
            f"{i},bird {i},{'north' if i % 3 else 'south'},{30 + i % 9 if i % 17 else ''},"
            f"{('f', 'm', 'NA')[i % 7 % 3]},{'tern' if i % 3 else 'gull'}"
            for i in range(90)
        ]
        (path := self.folder / "birds.csv").write_text(
            "\n".join(["BirdId,name,coast,beak,sex,kind", *rows])
        )
        status, out, err = run(self.workdir, f"--data={path}", "--label=kind", "--steps=40")
        self.assertEqual(status, 0, err)
        self.assertRegex(
            out,
            r"'BirdId': left out.*\n.*'name': left out.*\n.*'coast': categories.*\n"
            r".*'beak': numbers; 6 missing.*\n.*'sex': categories.*missing.*\n.*'kind'",
        )
        self.assertEqual(summary(self.workdir)["columns"], ["coast", "beak", "sex"])
        command = ["run", str(self.workdir / "model"), f"--feed={path}"]
        with contextlib.redirect_stdout(io.StringIO()) as out:
            self.assertEqual(main.run(command), 0)
            self.assertEqual(main.run([*command, f"--out={self.folder}/out.npz"]), 0)
        kinds = [row[-4:] for row in rows]
        self.assertEqual(out.getvalue().split("class:")[1].split()[:90], kinds)
        with np.load(self.folder / "out.npz") as saved:
            self.assertEqual(saved["class"].tolist(), kinds)

    def test_a_run_that_began_on_an_identifier_continues_on_it(self):
        rows = [f"{i},{1_700_000_000 + 7 * i},{i % 5},{'ab'[i % 2]}\n" for i in range(40)]
        (path := self.folder / "rows.csv").write_text("".join(["PassengerId,time,a,y\n", *rows]))
        flags = parse(f"--data={path}", "--label=y")
        recipe = train._recipe_of_run(flags, {"data": RELEASED_DIGEST})
        self.assertEqual(recipe.data_digest, RELEASED_DIGEST)
        self.assertEqual(train._recipe_of_run(flags, None).columns, ("time", "a"))

    def test_the_saved_model_has_the_accuracy_reported(self):
        self.assertEqual(self.status, 0, self.err)
        loaded, batches = jaxdist.load(self.finished / "model"), recipes.classifier().test_batches
        x, y = (np.concatenate([batch[key] for batch in batches]) for key in "xy")
        accuracy = np.mean(np.argmax(loaded(x), axis=-1) == y)
        self.assertGreater(accuracy, 0.96)
        self.assertAlmostEqual(summary(self.finished)["test"]["accuracy"], accuracy, places=5)
        self.assertIn(f"Test accuracy  {accuracy:.2%}", self.out)

    def test_what_it_shows_and_writes(self):
        self.assertRegex(
            self.out, r"(?s)on 2 CPU replicas.*whole-batch program.*in BatchNorm.*Reached step 300"
        )
        self.assertRegex(self.err, r"step 300/300 .*loss [\d.e-]+, [\d,]+ rows/s")
        self.assertEqual(steps_logged(self.finished), list(range(25, 301, 25)))
        self.assertNotEmpty(list(self.finished.glob("events.out.tfevents.*")))
        paths = [str(self.finished / name) for name in ("train_program.mlirbc", "model")]
        with contextlib.redirect_stdout(io.StringIO()) as out:
            self.assertEqual(main.run(["compare", *paths]), 0, out.getvalue())

    def test_continues_with_more_steps_on_other_replicas(self):
        shutil.copytree(self.finished, self.workdir)
        status, _, err = run(self.workdir, "--steps=310", "--replicas=3", "--shard_weights")
        self.assertEqual(status, 0, err)
        self.assertIn("Resuming from step 300", err)
        self.assertEqual(steps_logged(self.workdir)[-3:], [275, 300, 310])
        self.assertEqual(summary(self.workdir)["replicas"], 3)
        self.assertGreater(summary(self.workdir)["test"]["accuracy"], 0.96)

    def test_refuses_another_configuration_and_changes_nothing(self):
        shutil.copytree(self.finished, self.workdir)
        before = files(self.workdir)
        np.savez(self.folder / "other.npz", x=np.eye(10), y=np.arange(10))
        self.assert_fails(
            ["--seed=1", "--strategy=local_sgd", f"--data={self.folder}/other.npz"],
            "--data had other contents; --seed was 0 and is now 1; "
            "--strategy was grad_allreduce and is now local_sgd",
        )
        self.assert_fails(["--steps=100"], "at step 300, beyond --steps=100")
        self.assertEqual(files(self.workdir), before)

    def test_a_nan_gives_one_message_and_the_workdir_can_be_used_again(self):
        self.assert_fails(["--learning_rate=1e30"], r"The loss is (nan|inf) at step \d+", status=1)
        self.assertFalse((self.workdir / "summary.json").exists())
        settings = json.loads((self.workdir / "config.json").read_text())["settings"]
        with _workdir.claim(self.workdir, {**settings, "learning_rate": 0.1}):
            self.assertIn("0.1", (self.workdir / "config.json").read_text())

    @parameterized.parameters(
        (["--label=kind"], "--label and --ignore are for the classifier, with --data"),
        (["--batch_size=99999999999"], "Lower --batch_size"),
        (["--data=missing.npz"], "no file 'missing.npz'"),
        ([f"--data={__file__}"], "Cannot train on .*train_test.py"),
        (["digits.npz"], "flags only"),
        (["--workdir="], "--workdir=run"),
        (["--plan=h100:two"], "Name a card, the hosts and the cards"),
        (["--plan=v5e:2x4"], "TPUs are not covered"),
        (["--depth=2"], "--depth is for --recipe=language_model"),
        (["--recipe=language_model", "--heads=5"], "multiple of the 5 heads"),
        (["--steps=0"], "--steps=0"),
        (["--learning_rate=nan"], "must be positive"),
        (["--strategy=ring"], "no strategy 'ring'. Choose one of grad_allreduce, local_sgd"),
        (["--period=4"], "--period does not apply to --strategy=grad_allreduce"),
        (["--strategy=PowerSGD", "--rank=0"], "rank must be at least 1"),
        (["--strategy=local_sgd", "--shard_optimizer"], "shard_optimizer"),
        (["--sparse_rows=head.kernel"], "Write NAME=ROWS"),
        (["--sparse_rows=table=4"], "table"),
    )
    def test_a_mistake_gives_one_message_and_no_workdir(self, flags, message):
        self.assert_fails(flags, message)
        self.assertFalse(self.workdir.exists())

    def test_language_model_on_two_processes(self):
        (self.folder / "text").write_text("the quick brown fox jumps over the lazy dog. " * 40)
        flags = ["--recipe=language_model", f"--data={self.folder}/text", "--batch_size=2"]
        flags += ["--steps=60", f"--workdir={self.workdir}", "--shard_weights", "--depth=2"]
        out = jobs.launch("-m", "jaxdist", "train", *flags).succeeded().stdout
        self.assertNotIn("[rank 1]", out)
        self.assertEqual(summary(self.workdir)["processes"], 2)
        record = json.loads((self.workdir / "metrics.jsonl").read_text().splitlines()[0])
        self.assertEqual(record["tokens_per_second"], 64 * record["rows_per_second"])
        self.assertLess(summary(self.workdir)["test"]["loss"], 0.5)
        self.assertRegex(out, r"(?s)nats a byte.*Sample:.*quick brown fox")
        logits = jaxdist.load(self.workdir / "model")(np.array([list(b"the lazy do")]))
        self.assertEqual(chr(np.argmax(logits[0, -1])), "g")

    def test_two_processes_stop_on_sigterm_and_resume(self):
        flags = ["--strategy=diloco", "--period=7", "--delay=6", "--log_every=5"]
        launch = [*JAXDIST, "launch", "--nproc=2", "-m", "jaxdist", "train", *flags]
        launch.append(f"--workdir={self.workdir}")
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*launch, "--steps=100000"], **pipes) as job:
            log, deadline = self.workdir / "metrics.jsonl", time.monotonic() + 240
            while job.poll() is None and time.monotonic() < deadline:
                if log.exists() and log.stat().st_size:
                    break
                time.sleep(0.02)
            job.send_signal(signal.SIGTERM)
            err = job.communicate(timeout=240)[1]
        stopped = jaxdist.Checkpoints(self.workdir / "checkpoints").steps()[-1]
        self.assertEqual(err.count(f"Stopped by SIGTERM at step {stopped}."), 1, err)

        steps = f"--steps={stopped + 20}"
        launch = [word for word in launch if word not in flags[:-1]] + ["--strategy=auto"]
        resumed = subprocess.run([*launch, steps], capture_output=True, text=True, timeout=240)
        self.assertEqual(resumed.returncode, 0, resumed.stderr)
        self.assertEqual(resumed.stdout.count("Test accuracy"), 1)
        self.assertEqual(resumed.stdout.count("Keeping DiLoCo(period=7, delay=6)"), 1)
        self.assertEqual(resumed.stderr.count(f"Resuming from step {stopped} "), 1)

        self.assertEqual(run(self.folder / "unbroken", *flags, steps)[0], 0)
        actual, expected = (jaxdist.load(self.folder / n / "model") for n in ("run", "unbroken"))
        np.testing.assert_allclose(actual(np.eye(8)[None]), expected(np.eye(8)[None]), atol=1e-4)


class WorkdirTest(parameterized.TestCase):
    def claim(self, folder):
        with _workdir.claim(pathlib.Path(folder), {"seed": 1}):
            pass

    @parameterized.parameters(
        ("summary.json", "{}", "has summary.json but no config.json"),
        ("model/weights.bin", "", "has model but no config.json"),
        ("config.json", '{"hidden_size": 8}', "not from jaxdist train"),
        ("config.json", '{"format": 2}', "Upgrade jaxdist"),
    )
    def test_leaves_other_files_alone(self, name, text, message):
        folder = self.create_tempdir()
        file = folder.create_file(name, text)
        with self.assertRaisesRegex(ValueError, message):
            self.claim(folder)
        self.assertEqual(file.read_text(), text)

    def test_format_1(self):
        folder = self.create_tempdir()
        folder.create_file("config.json", '{"format": 1, "settings": {"seed": 0}}')
        folder.mkdir("checkpoints/10")
        with self.assertRaisesRegex(ValueError, "--seed was 0 and is now 1"):
            self.claim(folder)

    def test_one_run_at_a_time(self):
        folder = pathlib.Path(self.create_tempdir())
        with _workdir.claim(folder, {}), self.assertRaisesRegex(ValueError, "is running in"):
            self.claim(folder)


class FlagFilesTest(parameterized.TestCase):
    def strategy(self, *argv):
        return _strategy_flags.build(_strategy_flags.settings(parse(*argv)), lambda step: 1.0)

    def test_every_strategy_has_a_file_that_opens_with_its_command(self):
        classes = set()
        for path in CONFIGS.glob("*.flags"):
            self.assertStartsWith(
                path.read_text(), f"# jaxdist train --flagfile=configs/{path.name}"
            )
            classes.add(type(self.strategy(f"--flagfile={path}")).__name__)
        expected = ["AdaptiveLocalSGD", "DiLoCo", "GradAllReduce", "LocalSGD", "PowerSGD"]
        self.assertCountEqual(classes, expected)

    def test_settings_reach_the_strategy(self):
        self.assertEqual(
            self.strategy("--bucket_bytes=64", "--wire_dtype=float16", "--sparse_rows=a=1,b.c=2"),
            jaxdist.GradAllReduce(64, wire_dtype="float16", sparse_rows={"a": 1, "b.c": 2}),
        )
        self.assertEqual(
            self.strategy("--strategy=LocalSGD", "--period=3", "--warmup_steps=2"),
            jaxdist.LocalSGD(3, warmup_steps=2),
        )
        flags = ["--strategy=diloco", "--outer_learning_rate=0.5", "--outer_momentum=0.2"]
        self.assertEqual(
            self.strategy(*flags, "--fragments=2", "--delay=3", "--wire_dtype=int4"),
            jaxdist.DiLoCo(
                25,
                outer_learning_rate=0.5,
                outer_momentum=0.2,
                fragments=2,
                delay=3,
                wire_dtype="int4",
            ),
        )

    @parameterized.parameters(
        jaxdist.GradAllReduce(),
        jaxdist.GradAllReduce(wire_dtype="bfloat16"),
        jaxdist.LocalSGD(8, fragments=4, delay=2, wire_dtype="int8"),
        jaxdist.DiLoCo(112, fragments=4, delay=3, wire_dtype="int4"),
    )
    def test_a_chosen_strategy_is_stored_whole(self, strategy):
        stored = json.loads(json.dumps({"seed": 0, **_strategy_flags.describe(strategy)}))
        self.assertEqual(_strategy_flags.build(_strategy_flags.among(stored), None), strategy)
