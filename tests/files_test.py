"""Replacing and locking files, and running where POSIX's calls are missing."""

import errno
import os
import pathlib
import subprocess
import sys
from unittest import mock

import pytest
from absl.testing import absltest

from jaxdist import _files

AS_ON_WINDOWS = """
import os, signal, sys, jax, numpy as np, optax, psutil, subprocess
sys.modules["fcntl"] = None
for name in ("SIGHUP", "SIGQUIT", "SIGKILL", "pthread_sigmask", "pthread_kill"):
    delattr(signal, name)
for name in ("getuid", "register_at_fork", "killpg", "sched_getaffinity"):
    delattr(os, name)
import jaxdist
from jaxdist.cli import _cache, _workdir
_cache.use_compilation_cache()
trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.25))
for count in (1, 2):
    state = jaxdist.fit(trainer, trainer.init(0.0), [np.ones(4)] * count, checkpoints=sys.argv[1])
print(trainer.model(state))
"""


class FilesTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def test_a_failed_replacement_names_the_file_and_leaves_it_whole(self):
        with _files.replacing(path := self.folder / "new" / "file") as partial:
            partial.write_text("old")
        with self.assertRaisesRegex(OSError, "No space.*new/file"), _files.replacing(path) as half:
            half.write_text("ne")
            raise OSError(errno.ENOSPC, "No space left")
        self.assertEqual((os.listdir(path.parent), path.read_text()), (["file"], "old"))

    def test_a_lock_excludes_unless_the_file_system_has_none(self):
        with _files.locked(self.folder), self.assertRaises(BlockingIOError):
            self.enter_context(_files.locked(self.folder))
        lacking = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Not implemented"))
        with lacking, _files.locked(self.folder), _files.locked(self.folder):
            pass
        self.assertEmpty(os.listdir(self.folder))

    @pytest.mark.slow
    def test_fit_resumes_without_what_windows_lacks(self):
        command = [sys.executable, "-c", AS_ON_WINDOWS, self.folder]
        self.assertEqual(subprocess.check_output(command, text=True), "0.75\n")
