"""What the notebooks' first cell and the run at the floors ask pip for."""

import json
import pathlib
import shlex
import subprocess
import sys
import types
from unittest import mock

from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[1]
COLAB = {"numpy": "2.1.3", "protobuf": "5.29.6", "jax": "0.7.2"}


def first_cell(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


class InstallTest(parameterized.TestCase):
    @parameterized.parameters(
        ({}, None, "jax==0.10.2"),
        ({}, "/bin/nvidia-smi", "jax[cuda12]==0.10.2"),
        ({"jax-cuda13-plugin": "0.7.2"}, "/bin/nvidia-smi", "jax[cuda13]==0.10.2"),
        ({"libtpu": "0.0.21"}, None, "jax[tpu]==0.10.2"),
        ({"jax": "0.12.1"}, None, "jax"),
    )
    def test_the_notebooks_keep_numpy_and_protobuf(self, others, driver, jax):
        (cell,) = {first_cell(path) for path in ROOT.glob("notebooks/*.ipynb")}
        cell = cell.replace('SOURCE = ""', 'SOURCE = "."').replace("%pip", "# ")
        have = [types.SimpleNamespace(name=n, version=v) for n, v in (COLAB | others).items()]
        with (
            mock.patch("importlib.util.find_spec", return_value=None),
            mock.patch("importlib.metadata.distributions", return_value=have),
            mock.patch("shutil.which", return_value=driver),
        ):
            exec(cell, names := {})
        wanted = ["numpy==2.1.3", "protobuf==5.29.6", jax]
        self.assertContainsSubset(wanted, shlex.split(names["packages"]))

    def test_every_requirement_is_held_at_one_floor(self):
        pins = subprocess.check_output([sys.executable, ROOT / ".ci/floors.py"], text=True).split()
        self.assertContainsSubset(["jax==0.10.2", "numpy==2.0.2", "etils==1.11.0"], pins)
        self.assertLen({pin.split("==")[0] for pin in pins}, len(pins))


if __name__ == "__main__":
    absltest.main()
