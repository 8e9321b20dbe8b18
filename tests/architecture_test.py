"""Which package may import which, and what importing jaxdist does."""

import ast
import pathlib
import subprocess
import sys

from absl.testing import absltest, parameterized

import jaxdist

ROOT = pathlib.Path(jaxdist.__file__).parent
COMMON = {"_names", "_compat", "__version__"}
CORE = {"replicas", "cluster", "program", "sync", "training", "export", "inspection"}
MAY_IMPORT = {
    "_compat": set(),
    "replicas": set(),
    "cluster": set(),
    "program": set(),
    "sync": set(),
    "training": {"replicas", "cluster", "sync", "program"},
    "export": {"program"},
    "inspection": {"program", "export"},
    "fleet": CORE,
    "recipes": set(jaxdist.__all__),
    "cli": CORE | {"fleet", "recipes", *jaxdist.__all__},
}


def references(path):
    """Yields the dotted names that a file imports, or reaches through `jaxdist.` or `jax.`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


class ArchitectureTest(parameterized.TestCase):
    def test_every_package_has_a_rule(self):
        self.assertCountEqual([path.parent.name for path in ROOT.glob("*/__init__.py")], MAY_IMPORT)

    @parameterized.parameters(*MAY_IMPORT)
    def test_imports(self, package):
        allowed = MAY_IMPORT[package] | {package} | (set() if package == "recipes" else COMMON)
        for path in (ROOT / package).rglob("*.py"):
            for name in references(path):
                self.assertNotStartsWith(name, ".", f"{path} has a relative import")
                first, second, *_ = [*name.split("."), ""]
                if first == "jaxdist" and second.isidentifier():
                    self.assertIn(second, allowed, f"{path} uses {name}")
                if package != "_compat":
                    self.assertNotRegex(name, r"^(jax\._src|jax\.interpreters|jaxlib)\b", path)

    def test_every_public_name_loads_and_is_documented(self):
        for name in jaxdist.__all__:
            self.assertNotEmpty(getattr(jaxdist, name).__doc__, name)

    def test_import_and_help_load_nothing_heavy_and_define_no_flag(self):
        code = """
import contextlib, io, sys, jaxdist
from absl import flags
from jaxdist.cli import main
for argv in (["--version"], ["--help"], *([name, "--help"] for name in main._COMMANDS)):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main.run(argv) == 0 and "jaxdist" in text.getvalue(), argv
print(list({"jax", "flax", "optax", "orbax"} & set(sys.modules)), list(flags.FLAGS))
"""
        self.assertEqual(subprocess.check_output([sys.executable, "-c", code]), b"[] []\n")


if __name__ == "__main__":
    absltest.main()
