"""Which package may import which, and what importing jaxdist does."""

import ast
import collections
import graphlib
import pathlib
import subprocess
import sys

from absl.testing import absltest, parameterized

import jaxdist

ROOT = pathlib.Path(jaxdist.__file__).parent
COMMON = {"_names", "_compat", "_memo", "_nans", "_files", "__version__"}
PLACING = {"replicas", "cluster", "platforms", "placement"}
STEPS = PLACING | {"jaxprs", "sync", "losses", "data", "options", "states", "targets"}
CORE = STEPS | {"steps", "program", "training", "export", "inspection"}
MAY_IMPORT = {
    "_compat": set(),
    "jaxprs": set(),
    "platforms": set(),
    "targets": set(),
    "replicas": set(),
    "cluster": set(),
    "program": set(),
    "sync": {"platforms"},
    "losses": set(),
    "tables": set(),
    "placement": PLACING,
    "data": PLACING,
    "options": PLACING | {"sync"},
    "states": STEPS - {"losses"},
    "steps": STEPS,
    "checkpoints": {"placement", "cluster", "states", "jaxprs"},
    "training": STEPS | {"steps", "program"},
    "loop": {"training", "checkpoints", "cluster", "placement", "data", "states", "steps"},
    "export": {"jaxprs", "program"},
    "inspection": {"tables", "program", "export"},
    "fleet": CORE,
    "recipes": {"tables", *jaxdist.__all__},
    "cli": CORE | {"fleet", "recipes", "tables", *jaxdist.__all__},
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


def module_of(name):
    """Returns the file of the longest start of a dotted name that is one of jaxdist's modules."""
    first, *parts = name.split(".")
    while first == "jaxdist" and parts:
        path = ROOT.joinpath(*parts)
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if file.is_file():
                return file
        parts.pop()
    return None


IMPORTS = {path: set(map(module_of, references(path))) - {None} for path in ROOT.rglob("*.py")}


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

    def test_a_private_module_is_used_only_inside_its_package(self):
        intrusions = [
            f"{path.relative_to(ROOT)} imports {module.relative_to(ROOT)}"
            for path, modules in IMPORTS.items()
            for module in modules
            if module.name.startswith("_") and module.name != "__init__.py"
            if module.parent not in path.parents
        ]
        self.assertEmpty(intrusions)

    def test_no_modules_import_each_other_in_a_circle(self):
        order = graphlib.TopologicalSorter(IMPORTS).static_order()  # A circle raises, by name.
        self.assertCountEqual(order, IMPORTS)

    def test_no_two_classes_share_a_name(self):
        homes = collections.defaultdict(list)
        for path in IMPORTS:
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    homes[node.name].append(path.relative_to(ROOT).parts[0])
        # `fleet` has Paddle's public spellings.
        self.assertEmpty({n: at for n, at in homes.items() if len(at) - at.count("fleet") > 1})

    def test_only_planning_reads_the_options(self):
        readers = {
            str(path.relative_to(ROOT))
            for package in ("states", "steps", "sync", "placement", "data")
            for path in (ROOT / package).rglob("*.py")
            if "jaxdist.options.Options" in references(path)
        }
        self.assertEqual(readers, {"states/_plan.py", "states/_init.py", "steps/_plan.py"})

    def test_training_imports_nothing_that_only_export_needs(self):
        code = "import sys, jaxdist; jaxdist.DataParallel, jaxdist.fit; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
        self.assertNoCommonElements(loaded, ["jaxdist.program", "jaxdist._compat.export"])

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
