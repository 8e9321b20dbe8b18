"""What Paddle's tests of FleetUtil and the program utilities require, on a model of two towers."""

import ast
import copy
import os
import pathlib
import shutil
import tempfile
import types
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import InputSpec, Program, fleet
from jaxdist.fleet import FleetUtil
from jaxdist.program._drawing import has_graphviz
from tests.fleet import workers

RNG = np.random.default_rng(0)
WEIGHTS = {
    "query.kernel": RNG.normal(0, 0.03, (682, 4)).astype(np.float32),
    "title.kernel": RNG.normal(0, 0.03, (1199, 4)).astype(np.float32),
}
QUERY, TITLE = (RNG.random((3, width), np.float32) for width in (682, 1199))
SPECS = InputSpec([None, 682], name="query"), InputSpec([None, 1199], name="title")
needs_graphviz = unittest.skipUnless(has_graphviz(), "Graphviz is not installed.")


def similarity(weights, query, title):
    towers = (query @ weights["query.kernel"]) * (title @ weights["title.kernel"])
    return jax.nn.sigmoid(jnp.clip(towers.sum(-1, keepdims=True), -15, 15))


def logits_in_numpy(query, title):
    query, title = query.astype(float), title.astype(float)
    kernels = WEIGHTS["query.kernel"], WEIGHTS["title.kernel"]
    return np.einsum("bi,ik,bj,jk->b", query, kernels[0], title, kernels[1], optimize=True)[:, None]


def expected(query, title):
    return 1 / (1 + np.exp(-logits_in_numpy(query, title)))


def scores(weights, query, title):
    return {"similarity": similarity(weights, query, title), "size": query.sum(1)}


def wider(weights):
    return {name: np.tile(weight, 2) for name, weight in weights.items()}


def variant(fn, *specs, weights=WEIGHTS):
    return Program.trace(fn, *specs, variables=weights)


class ProgramsCase(parameterized.TestCase):
    """Gives each test its own copy of a bundle that also holds its program in both forms."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.original = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()), "pruned")
        jaxdist.save(scores, cls.original, SPECS, variables=WEIGHTS)
        program = fleet.load_program(cls.original)
        fleet.save_program(program, cls.original / "main.pbtxt", is_text=True)
        fleet.save_program(program, model_filename=cls.original / "main.bin")

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir(), "pruned")
        shutil.copytree(self.original, self.folder)

    def saved(self, program, name):
        fleet.save_program(program, self.folder / name, True)
        return name


class BasicsTest(parameterized.TestCase):
    def test_modes(self):
        self.assertEqual(FleetUtil().mode, "pslib")
        self.assertEqual(FleetUtil(mode="transpiler").mode, "transpiler")
        self.assertEqual(FleetUtil("pscore").mode, "pscore")
        with self.assertRaisesRegex(ValueError, "'other'. Choose one of.*pslib"):
            FleetUtil("other")

    def test_one_worker_is_ready_at_once(self):
        workers.isolate(self)
        role = fleet.UserDefinedRoleMaker(
            current_id=0, role=fleet.Role.WORKER, worker_num=1, server_endpoints=["127.0.0.1"]
        )
        fleet.init(role)
        self.assertEqual((fleet.worker_index(), fleet.worker_num()), (0, 1))
        folder = self.create_tempdir()
        fleet.check_all_trainers_ready(os.path.join(folder, "ready_path/"), 0)
        FleetUtil().check_all_trainers_ready(os.path.join(folder, "ready_path/"), 0)
        self.assertEmpty(os.listdir(folder))


class FilesTest(ProgramsCase):
    @parameterized.parameters(
        ("main.pbtxt", True, "main.pbtxt.bin", b"ML\xefR"),
        ("main.bin", False, "main.bin.pbtxt", b"func.func public @main"),
    )
    def test_conversion_keeps_the_function(self, source, is_text, name, mark):
        self.assertEqual(FleetUtil().program_type_trans(str(self.folder), source, is_text), name)
        self.assertIn(mark, (self.folder / name).read_bytes())
        program = fleet.load_program(self.folder / name, not is_text)
        found = program.apply(WEIGHTS, query=QUERY, title=TITLE)["similarity"]
        np.testing.assert_allclose(found, expected(QUERY, TITLE), rtol=1e-5)

    def test_logs(self):
        FleetUtil().parse_program_proto(str(self.folder / "main.pbtxt"), True, str(self.folder))

        def rows(name, heading):
            first, *lines = (self.folder / name).read_text().splitlines()
            self.assertEqual(first, heading)
            return list(map(ast.literal_eval, lines))

        weights = rows("vars_persistable.log", "persistable vars:")
        self.assertEqual(
            [(row["name"], row["shape"], row["lod_level"], row["dtype"]) for row in weights],
            [
                ("query.kernel", "(682, 4)", 0, "float32"),
                ("title.kernel", "(1199, 4)", 0, "float32"),
            ],
        )
        names = [row["name"] for row in rows("vars_all.log", "all vars:")]
        self.assertContainsSubset([*WEIGHTS, "query", "title", "similarity"], names)
        ops = rows("ops.log", "ops:")
        self.assertEqual(
            [op["input_arg_names"] for op in ops if op["type"] == "dot_general"],
            ["['query', 'query.kernel']", "['title', 'title.kernel']"],
        )

    def assert_drawn(self, name):
        dot = (self.folder / f"{name}.dot").read_text()
        for word in ("digraph", "query", "title", "similarity", "->"):
            self.assertIn(word, dot)
        pdf = (self.folder / f"{name}.pdf").read_bytes()
        self.assertTrue(pdf.startswith(b"%PDF") and pdf.rstrip().endswith(b"%%EOF"))

    @needs_graphviz
    def test_draws_a_file(self):
        path = str(self.folder / "main.pbtxt")
        FleetUtil().draw_from_program_file(path, True, str(self.folder), "drawing.v1")
        self.assert_drawn("drawing.v1")

    @needs_graphviz
    def test_draws_a_program(self):
        program = fleet.load_program(str(self.folder / "main.pbtxt"), True)
        FleetUtil().draw_from_program(program, str(self.folder), "drawing")
        self.assert_drawn("drawing")

    def test_without_graphviz_the_dot_file_is_written_and_the_error_says_so(self):
        with (
            mock.patch.dict(os.environ, PATH=str(self.folder)),
            self.assertRaisesRegex(FileNotFoundError, "needs Graphviz"),
        ):
            FleetUtil().draw_from_program(fleet.load_program(self.folder), self.folder, "drawing")
        self.assertIn("digraph", (self.folder / "drawing.dot").read_text())

    def pair(self, train_weights, **settings):
        train = variant(lambda weights: list(weights.values()), weights=train_weights)

        class Config:
            train_prog_path = str(self.folder / self.saved(train, "train.pbtxt"))
            is_text_train_program = True
            pruned_prog_path = str(self.folder / "main.bin")
            is_text_pruned_program = False

        config = Config()
        vars(config).update(settings)
        return config

    @parameterized.parameters(
        (wider(WEIGHTS), r"float32\[682,4\] in the pruned program, but float32\[682,8\]"),
        ({name: w.astype(np.float16) for name, w in WEIGHTS.items()}, r"but float16\[682,4\]"),
        ({"query.kernel": WEIGHTS["query.kernel"]}, "title.kernel: .* but missing"),
    )
    def test_programs_that_differ(self, train_weights, message):
        with self.assertLogs("jaxdist", "WARNING") as logs:
            self.assertIs(
                FleetUtil().check_two_programs(self.pair(train_weights, draw=False)), False
            )
        self.assertRegex(logs.output[0], message)
        self.assertEmpty(list(self.folder.glob("*.dot")))

    @needs_graphviz
    def test_programs_that_match(self):
        train_weights = {**WEIGHTS, "momentum": np.zeros(4, np.float32)}
        config = self.pair(train_weights, draw=True, draw_out_name="pruned_check")
        self.assertIs(FleetUtil().check_two_programs(config), True)
        self.assert_drawn("pruned_check")


class DumpTest(ProgramsCase):
    def files(self, **feeds):
        for name, array in feeds.items():
            np.savetxt(self.folder / name, array)
        return [str(self.folder / name) for name in feeds]

    def dump(self, program="program.mlirbc", fetch=("similarity",), settings=None, **feed):
        """Returns the results, having checked that the config is as it was."""
        feed = {
            "names": ["query", "title"],
            "dims": [682, 1199],
            "types": [np.float32, np.float32],
            "filelist": None,
            **feed,
        }
        config = types.SimpleNamespace(
            dump_model_dir=str(self.folder),
            dump_program_filename=program,
            is_text_dump_program=not program.endswith("bc"),
            batch_size=1,
            save_params_filename=None,
            feed_config=types.SimpleNamespace(**{f"feeded_vars_{k}": v for k, v in feed.items()}),
            fetch_config=types.SimpleNamespace(fetch_vars_names=fetch and list(fetch)),
        )
        vars(config).update(settings or {})
        before, listing = copy.deepcopy(config), os.listdir(self.folder)
        results = FleetUtil().check_vars_and_dump(config)
        self.assertEqual((config, os.listdir(self.folder)), (before, listing))
        return results

    def test_stored_weight_has_another_shape(self):
        name = self.saved(variant(scores, *SPECS, weights=wider(WEIGHTS)), "wider")
        with self.assertRaisesRegex(ValueError, r"'query.kernel'.*\[682,8\].*\[682,4\] is stored"):
            self.dump(name)

    def test_configured_feed_has_another_shape(self):
        longer = InputSpec([None, 683], name="query"), SPECS[1]
        name = self.saved(variant(lambda w, q, t: scores(w, q[:, 1:], t), *longer), "longer")
        with self.assertRaisesRegex(ValueError, r"682 for the feed 'query'.*\[batch,683\]"):
            self.dump(name)

    def nameless(self):
        """StableHLO as JAX prints it, which says nothing of feeds and fetches."""
        lowered = jax.jit(similarity).lower(WEIGHTS, QUERY[:1], TITLE[:1])
        (self.folder / "nameless").write_text(lowered.as_text())
        return "nameless"

    @parameterized.parameters(True, False)
    def test_feed_files_with_and_without_names_in_the_program(self, named):
        program = "main.pbtxt" if named else self.nameless()
        (result,) = self.dump(program, filelist=self.files(q=QUERY[:1], t=TITLE[:1]))
        np.testing.assert_allclose(result, expected(QUERY[:1], TITLE[:1]), rtol=1e-5)
        # Paddle's figure is the sigmoid of -15, so this model gives it where its logit is clipped.
        query = QUERY[:1] * -20 / logits_in_numpy(QUERY[:1], TITLE[:1])
        (result,) = self.dump(program, filelist=self.files(q=query, t=TITLE[:1]))
        np.testing.assert_allclose(result, np.float32([[3.0590223e-07]]), rtol=1e-5, strict=True)

    def test_feeds_and_fetches_go_by_name_and_no_row_is_dropped(self):
        size, result = self.dump(
            fetch=["size", "similarity"],
            names=["title", "query"],
            dims=[[1199], (682,)],
            types=["float32", np.float64],
            filelist=self.files(t=TITLE, q=QUERY),
            settings={"batch_size": 2},
        )
        np.testing.assert_allclose(result, expected(QUERY, TITLE), rtol=1e-5)
        np.testing.assert_allclose(size, QUERY.sum(1), rtol=1e-5)

    def test_random_feeds(self):
        (result,) = self.dump("main.pbtxt")
        feeds = jaxdist.inspection.random_feeds(self.folder)
        np.testing.assert_allclose(result, expected(**feeds), rtol=1e-5)
        self.assertEqual(result.shape, (1, 1))

    def test_random_feeds_are_a_batch_of_uniform_values_and_all_outputs_are_the_default(self):
        result, size = self.dump(fetch=None, settings={"batch_size": 5})
        self.assertEqual(result.shape, (5, 1))
        np.testing.assert_allclose(size / 682, [0.5] * 5, atol=0.05)

    def ragged(self, *sizes):
        specs = InputSpec([None, *sizes, 682], name="query"), SPECS[1]
        return self.saved(variant(lambda w, q, t: {"similarity": q}, *specs), "ragged")

    def test_lod_level_two_is_refused_only_without_files(self):
        name = self.ragged(None, None)
        for dims in (682, [2, 3, 682]):
            with self.assertRaisesRegex(ValueError, "'query'.*LoD level 2.*npy"):
                self.dump(name, dims=[dims, 1199])
        np.save(self.folder / "q.npy", QUERY[None, None])
        files = [self.folder / "q.npy", *self.files(t=TITLE[:1])]
        np.testing.assert_array_equal(self.dump(name, filelist=files)[0], QUERY[None, None])

    @parameterized.parameters((682, 1), ([-1, 682], 1), ((5, 682), 5))
    def test_lod_level_one_gives_sequences_of_length_one_by_default(self, dims, length):
        (result,) = self.dump(self.ragged(None), dims=[dims, 1199], settings={"batch_size": 2})
        self.assertEqual(result.shape, (2, length, 682))

    def test_one_size_cannot_have_two_lengths(self):
        specs = [InputSpec([None, "t"], name=name) for name in ("query", "title")]
        name = self.saved(variant(lambda w, q, t: {"similarity": q + t}, *specs), "shared")
        with self.assertRaisesRegex(ValueError, "size 't' as both 2 and 3"):
            self.dump(name, dims=[2, 3])

    def test_warns_of_a_result_that_is_not_finite(self):
        with self.assertLogs("jaxdist", "WARNING") as logs:
            self.dump(filelist=self.files(q=QUERY * np.nan, t=TITLE))
        self.assertRegex(logs.output[0], "(?s)similarity.*query")

    @parameterized.parameters(
        ({"names": ["query", "body"]}, r"names from \['query', 'title'\]"),
        ({"names": ["query", "query"]}, "distinct names"),
        ({"names": ["query"]}, "must name all of the program's inputs"),
        ({"fetch": ["score"]}, r"fetch_vars_names is \['score'\].*'similarity', 'size'"),
        ({"dims": [682]}, "feeded_vars_dims .* one entry for each"),
        ({"dims": [[1, 682], 1199]}, "without the first axis"),
        ({"types": [np.int64, np.float32]}, "int64 for the feed 'query'"),
        ({"filelist": []}, "feeded_vars_filelist .* one entry for each"),
        ({"settings": {"save_params_filename": "params"}}, "Set it to None"),
    )
    def test_bad_config(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            self.dump(**changes)


if __name__ == "__main__":
    absltest.main()
