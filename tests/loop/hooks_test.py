"""Evaluations and hooks: what they log, how they stop a run, and what a resumed run repeats."""

import io
from unittest import mock

import numpy as np
import PIL.Image
from absl.testing import parameterized

import jaxdist
from tests.loop import runs
from tests.loop.runs import batch_at, descend


def scaled(factor):
    return [{**batch_at(99), "y": factor * batch_at(99)["y"]}]


def held_out_loss(steps, factor):
    (batch,) = scaled(factor)
    return np.mean((batch["x"] @ descend(steps)[0] - batch["y"]) ** 2)


class HooksTest(runs.TestCase):
    @parameterized.product(where=("eval_batches", "on_eval", "on_log", "on_step"), at=(4, 8))
    def test_a_failed_evaluation_is_made_up_for(self, where, at):
        def run(is_broken):
            def hook(name):
                def call(*args):
                    steps.extend([args[0].step] if name == "on_step" else [])
                    if is_broken and (name, steps[-1]) == (where, at):
                        raise ConnectionError
                    return scaled(0.2) if name == "eval_batches" else None

                return call

            steps, checkpoints = [at], jaxdist.Checkpoints(self.folder / "c", 1, best="eval/loss")
            hooks = {name: hook(name) for name in ("eval_batches", "on_eval", "on_log", "on_step")}
            self.fit(steps=8, eval_every=2, checkpoints=checkpoints, logdir=self.folder, **hooks)
            return checkpoints

        self.assertRaises(ConnectionError, run, is_broken=True)
        scores = run(is_broken=False).scores()
        expected = {step: held_out_loss(step, 0.2) for step in (2, 4, 6, 8)}
        self.assertEqual(min(expected, key=expected.get), 4)
        self.assertEqual(list(scores), [4, 8])
        records, losses = self.records(), np.reshape(descend(8)[1], (4, 2)).mean(axis=1)
        np.testing.assert_allclose([r["eval/loss"] for r in records], [*expected.values()], 1e-4)
        np.testing.assert_allclose([r["loss"] for r in records], losses, 1e-4)

    def test_the_last_evaluation_is_made_if_the_loader_failed_in_place_of_ending(self):
        def batches(error):
            yield from map(batch_at, range(3))
            if error:
                raise error

        options = {"eval_batches": scaled(1), "checkpoints": self.checkpoints}
        with self.assertRaises(EOFError):
            self.fit(batches(EOFError), logdir=self.folder, log_every=1, **options)
        for _ in range(2):
            self.assert_trained(self.fit(batches(None), logdir=self.folder, **options), 3)
        self.assertEqual(["eval/loss" in r for r in self.records()], [False, False, True])

    @parameterized.product(hook=("on_eval", "on_step"), is_restored=(False, True))
    def test_a_stopped_run_stays_stopped_until_its_hook_says_otherwise(self, hook, is_restored):
        def run(least):
            state = self.trainer.init(np.zeros(3, np.float32))
            return jaxdist.fit(
                self.trainer,
                self.checkpoints.resume(state) if is_restored else state,
                [batch_at(step) for step in range(9)],
                eval_batches=scaled(1),
                eval_every=2,
                checkpoints=self.checkpoints,
                on_log=seen.append,
                progress=False,
                **{hook: lambda state, values: state.step >= least and values["loss"] > 0},
            )

        seen = []
        self.assertEqual([run(4).step for _ in range(3)], [4, 4, 4])
        self.assert_trained(run(99), 9)
        self.assertEqual([record["step"] for record in seen], [2, 4, 6, 8, 9])

    def test_on_step_gets_each_state_and_its_metrics(self):
        def on_step(state, metrics):
            self.assert_trained(state, len(losses) + 1)
            losses.append(float(metrics["loss"]))
            return state.step == 3

        losses, seen = [], []
        state = self.fit(steps=9, on_step=on_step, eval_batches=scaled(1), on_log=seen.append)
        self.assert_trained(state, 3)
        np.testing.assert_allclose(losses, descend(3)[1], rtol=1e-5)
        np.testing.assert_allclose([r["eval/loss"] for r in seen], [held_out_loss(3, 1)], 1e-5)

    def test_named_evaluation_sets(self):
        sets, seen = {"half": scaled(0.5), "all": lambda: iter(scaled(1))}, []
        checkpoints = jaxdist.Checkpoints(self.folder, best="eval/half/loss")
        self.fit(steps=3, eval_batches=sets, on_log=seen.append, checkpoints=checkpoints)
        self.assertAlmostEqual(seen[0]["eval/all/loss"], held_out_loss(3, 1), places=4)
        self.assertAlmostEqual(checkpoints.scores()[3], held_out_loss(3, 0.5), places=4)
        self.assertContainsSubset(["eval/half/error", "eval/all/error"], seen[0])
        for bad, message in [(batch_at(0), "is one batch"), ({"a": iter([])}, "is an iterator")]:
            with self.assertRaisesRegex(TypeError, message):
                self.fit(steps=1, eval_batches=bad)

    def test_images_and_text_reach_tensorboard(self):
        pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 3), dtype=np.uint8)
        images = {"rgb": pixels, "planes": np.moveaxis(pixels, 2, 0) / 255, "batch": pixels[None]}
        images |= {"pil": PIL.Image.fromarray(pixels)}
        others = {"gray": pixels[..., 0], "plain": "A sample.", "markup": ["<b>", "*a*"]}
        others |= {"spread": np.arange(9.0), "odd": {"a": 1}}
        with self.assertLogs("jaxdist") as logs:
            self.fit(
                steps=1,
                eval_batches=scaled(1),
                on_eval=lambda _, record: record.update(images, **others),
                logdir=self.folder,
            )
        self.assertIn("TensorBoard cannot show 'odd'", logs.output[0])
        (path,) = self.folder.glob("events.*")
        found = {v.tag: v for event in runs.read_events(path) for v in event.summary.value}
        for name, expected in [*((n, pixels) for n in images), ("gray", pixels[..., [0, 0, 0]])]:
            image = PIL.Image.open(io.BytesIO(found[name].image.encoded_image_string))
            np.testing.assert_array_equal(np.asarray(image), expected, name)
        texts = [found[f"{name}/text_summary"].tensor.string_val[0] for name in ("plain", "markup")]
        self.assertEqual(texts, [b"A sample.", b"    <b>\n    *a*"])
        self.assertEqual(found["spread"].histo.sum, 36)

    def test_a_full_disk_is_named(self):
        self.enter_context(mock.patch("builtins.print", side_effect=OSError(28, "No space left")))
        with self.assertRaisesRegex(OSError, "No space left.*metrics.jsonl"):
            self.fit(steps=1, logdir=self.folder)
