"""Checks docs/api.md against the source, and against the names that Python itself finds."""

import importlib
import inspect
import pathlib
import re
import runpy

from absl.testing import absltest, parameterized

import jaxdist

DOCS = pathlib.Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "api.md").read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### `(.*?)`\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL))


class ApiReferenceTest(parameterized.TestCase):
    def test_page_is_current(self):
        current = runpy.run_path(str(DOCS / "make_api.py"))["render"]()
        self.assertMultiLineEqual(PAGE, current, "Run `python docs/make_api.py`.")

    @parameterized.parameters(
        "jaxdist", "jaxdist.inspection", "jaxdist.fleet", "jaxdist.fleet.collective"
    )
    def test_every_public_name_is_described(self, path):
        module = importlib.import_module(path)
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                self.assertIn(f"{path}.{name}", ENTRIES.keys())
                prose = re.sub(r"```.*?```", "", ENTRIES[f"{path}.{name}"], flags=re.DOTALL)
                self.assertNotEmpty(prose.strip(), f"{path}.{name} needs a docstring.")

    @parameterized.parameters("DataParallel", "GradAllReduce", "DiLoCo", "fit", "save")
    def test_signature_is_the_one_that_python_reports(self, name):
        signature = inspect.signature(getattr(jaxdist, name))
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        shown = " ".join(ENTRIES[f"jaxdist.{name}"].split())
        shown = shown.replace("=REPLICA_AXIS", f"={jaxdist.REPLICA_AXIS!r}")
        self.assertIn(f"{name}{inspect.Signature(parameters)}", shown)


if __name__ == "__main__":
    absltest.main()
