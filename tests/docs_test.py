"""Runs the manual's examples, and follows its links."""

import contextlib
import importlib.util
import pathlib
import re
import sys
import types

from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [
    str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search((ROOT / page).read_text())]
COOKBOOK = "docs/cookbook.md"  # It has a test of its own.


def run_examples(test, page):
    """Runs a page's examples in order, and returns the names that they define."""
    text = (ROOT / page).read_text()
    module = sys.modules[page] = types.ModuleType(page)  # Dataclasses look their module up.
    test.addCleanup(sys.modules.pop, page)
    with contextlib.chdir(test.create_tempdir()):
        for example in EXAMPLE.finditer(text):
            if "import torch" in example[1] and not importlib.util.find_spec("torch"):
                continue
            padding = "\n" * text.count("\n", 0, example.start(1))  # For true line numbers.
            exec(compile(padding + example[1], ROOT / page, "exec"), vars(module))
    return module


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((page, page) for page in WITH_EXAMPLES if page != COOKBOOK)
    def test_examples_run_in_order(self, page):
        run_examples(self, page)

    def test_links_lead_somewhere(self):
        for page in PAGES:
            prose = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
            for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
                target = (ROOT / page).parent / file if file else ROOT / page
                self.assertTrue(target.exists(), f"{page} links to {file}")
                if anchor:
                    titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                    slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                    self.assertIn(anchor, slugs, f"{page} links to {file}#{anchor}")


if __name__ == "__main__":
    absltest.main()
