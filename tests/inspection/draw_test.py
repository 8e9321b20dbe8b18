import os
import pathlib
from unittest import mock
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import InputSpec, Program, inspection
from tests.program import models

SVG = "{http://www.w3.org/2000/svg}"


class DrawTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def picture(self, program, **options):
        """Returns the lines of each node, and each edge's label by the first lines of its ends."""
        root = ElementTree.parse(inspection.draw(program, self.folder / "p.svg", **options))
        parts = {"node": {}, "edge": {}, "graph": {}}
        for group in root.iter(f"{SVG}g"):
            lines = [text.text.strip() for text in group.findall(f"{SVG}text")]
            parts[group.get("class")][group.find(f"{SVG}title").text] = lines
        nodes = parts["node"]
        edges = {tuple(nodes[n][0] for n in k.split("->")): v for k, v in parts["edge"].items()}
        return {lines[0]: lines[1:] for lines in nodes.values()}, edges

    def test_collapses_by_module_to_the_chosen_depth(self):
        program = jaxdist.to_static(models.Transformer(), [models.TOKENS]).program
        nodes, edges = self.picture(program, depth=1)
        self.assertEqual(edges["blocks.0", "blocks.1"], ["float32[?,?,8]"])
        self.assertContainsSubset([("tokens", "embed"), ("blocks.1.*", "blocks.1")], edges)
        self.assertEqual(nodes["blocks.1.*"], ["10 weights, 1.2 kB"])
        self.assertIn("in a loop", nodes["tanh"])
        self.assertIn(("blocks.0.norm", "blocks.0.attention"), self.picture(program, depth=2)[1])

    def test_a_training_step_sets_its_passes_and_collectives_apart(self):
        program = models.training_step(models.Mlp())
        nodes, _ = self.picture(program)
        self.assertContainsSubset(["l1", "l1, backward", "all_reduce", "optimizer"], nodes)
        self.assertRegex(program.to_dot(), r'label="all_reduce[^"]*", shape=octagon')

    def test_names_stay_text(self):
        name = 'a"]; x [label=<b>{c|d}</b> &amp; \\N'

        def fn(v, x):
            with jax.named_scope('<s>"{'):
                return {"line\nbreak": v[name] * x}

        program = Program.trace(fn, InputSpec([], name="{x}"), variables={name: np.float32(1)})
        nodes, _ = self.picture(program)
        expected = [f"{name}: float32[]", "{x}", '<s>"{', "line\\nbreak: float32[]"]
        self.assertCountEqual(nodes, expected)

    def test_a_long_program_stays_small(self):
        def chain(x):
            for _ in range(700):
                x = jnp.sin(x @ x)
            return x

        self.assertLess(Program.trace(chain, InputSpec([2, 2])).to_dot(9).count("shape=box"), 301)

    def test_pdf_from_a_program_and_from_a_file(self):
        program = Program.trace(jnp.sin, InputSpec([2]))
        for source in (program, inspection.convert(program, self.folder / "p.mlir")):
            self.assertStartsWith(
                inspection.draw(source, self.folder / "p.pdf").read_bytes(), b"%PDF"
            )
            self.assertIn(
                'label="sine"', inspection.draw(source, self.folder / "p.dot").read_text()
            )

    def test_without_graphviz_the_dot_file_is_written(self):
        program = Program.trace(jnp.sin, InputSpec([2]))
        with mock.patch.dict(os.environ, PATH=str(self.folder)):
            with self.assertRaisesRegex(FileNotFoundError, "p.dot.*apt install graphviz"):
                inspection.draw(program, self.folder / "p.pdf")
            self.assertIsNone(program._repr_svg_())
        self.assertEqual((self.folder / "p.dot").read_text(), program.to_dot())


if __name__ == "__main__":
    absltest.main()
