"""Where the commands keep compiled programs."""

import os
import pathlib
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

from jaxdist.cli import _cache
from tests.cluster import jobs

FOLDER = "JAX_COMPILATION_CACHE_DIR"


class CacheTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir(), "jaxdist")
        self.env = {"XDG_CACHE_HOME": str(self.folder.parent), "JAX_ENABLE_COMPILATION_CACHE": "1"}

    def chosen(self, **env):
        with mock.patch.dict(os.environ, self.env | env, clear=True):
            _cache.use_compilation_cache()
            return os.environ.get(FOLDER)

    def test_the_users_choice_wins(self):
        self.assertEqual(self.chosen(**{FOLDER: "mine"}), "mine")
        self.assertIsNone(self.chosen(JAX_ENABLE_COMPILATION_CACHE="False"))
        self.assertFalse(self.folder.exists())

    def test_only_a_private_folder_is_used(self):
        self.assertEqual(self.chosen(), str(self.folder))
        self.folder.chmod(0o777)
        self.assertIsNone(self.chosen())

    def test_the_oldest_entries_make_room(self):
        self.chosen()
        for age, name in enumerate(["new-cache", "old-cache", "notes"]):
            (self.folder / name).write_text("12345")
            os.utime(self.folder / name, (0, 100 - age))
        with mock.patch.object(_cache, "_MOST_BYTES", 9):
            self.chosen()
        self.assertCountEqual(os.listdir(self.folder), ["new-cache", "notes"])

    @pytest.mark.slow
    def test_a_job_gives_the_same_from_the_cache(self):
        script = jobs.SCRIPTS / "same_script.py"
        first = jobs.launch(script, 1, env=self.env).succeeded()
        self.assertNotEmpty(list(self.folder.glob("*-cache")))
        # With this, a rank that finds no entry for a program says so on stderr.
        second = jobs.launch(
            script, 1, env=self.env | {"JAX_EXPLAIN_CACHE_MISSES": "1"}
        ).succeeded()
        self.assertEqual(second.reports(1), first.reports(0))
        self.assertIn("TRACING CACHE MISS", second.stderr)
        self.assertNotRegex(second.stderr, "PERSISTENT COMPILATION CACHE MISS|Error reading")


if __name__ == "__main__":
    absltest.main()
