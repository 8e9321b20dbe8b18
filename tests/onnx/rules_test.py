"""Compares each rule under ONNX Runtime with JAX, on static and dynamic shapes."""

import os
import pathlib
import re
import zlib

import jax
import numpy as np
import onnx
import onnxruntime
from absl.testing import absltest, parameterized

from jaxdist import InputSpec, Program
from jaxdist.export.onnx import write
from jaxdist.export.onnx.rules import RULES
from tests.onnx import rule_cases

SEEDS = range(int(os.environ.get("ONNX_SEEDS", "1")))  # More seeds try more shapes and settings.
# Their settings vary the most, so they get more draws.
VARIED = (
    "general_gather",
    "general_scatter",
    "products",
    "convolutions",
    "transposed_convolutions",
)


def shape_of(spec, sizes):
    return [sizes.get(size, size) if size.isalpha() else int(size) for size in spec.split()[1:]]


class RulesTest(parameterized.TestCase):
    def assert_same(self, program, feeds, expected):
        path = pathlib.Path(self.create_tempdir(), "model.onnx")
        write(program, {}, path)
        onnx.checker.check_model(path, full_check=True)
        names = [variable.name for variable in program.inputs]
        found = onnxruntime.InferenceSession(path).run(None, dict(zip(names, feeds, strict=True)))
        for variable, ours, theirs in zip(program.outputs, found, expected, strict=True):
            theirs = np.asarray(theirs, np.float32 if theirs.dtype == "bfloat16" else None)
            settings = {"err_msg": f"{variable.name} of {program}", "strict": True}
            if theirs.dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5, **settings)
            else:
                np.testing.assert_array_equal(ours, theirs, **settings)

    @parameterized.named_parameters(
        (f"{name}_{seed}_{draw}", name, (seed, draw))
        for name in rule_cases.CASES
        for seed in SEEDS
        for draw in range(3 if name in VARIED else 1)
    )
    def test_rule_matches_jax(self, name, seed):
        rng = np.random.default_rng([zlib.crc32(name.encode()), *seed])
        make, rules = rule_cases.CASES[name]
        fn, *specs = make(rng)
        sizes = dict(zip("abc", rule_cases.ints(rng, 3, 7, 3), strict=True))
        feeds = [rule_cases.values(s.split()[0], shape_of(s, sizes), rng) for s in specs]
        feeds = [np.asarray(feed) for feed in feeds]
        expected = jax.tree.leaves(jax.jit(fn)(*feeds))

        dynamic = [InputSpec(shape_of(s, {}), x.dtype) for s, x in zip(specs, feeds, strict=True)]
        bounds = [f"{size} >= 3" for size in sizes if any(size in s.shape for s in dynamic)]
        programs = Program.trace(fn, *feeds), Program.trace(fn, *dynamic, constraints=bounds)
        for program in programs:
            self.assert_same(program, feeds, expected)
        text = "".join(program.to_text() for program in programs)
        used = re.findall(r"stablehlo\.(\w+)", text) + re.findall(r"(?<=@)\w+|chlo\.\w+", text)
        self.assertContainsSubset([rule.partition(":")[0] for rule in rules], used)

    def test_every_rule_has_a_case(self):
        single = {name.replace("lapack_d", "lapack_s") for name in RULES}  # They share their rules.
        self.assertSameElements([r for _, used in rule_cases.CASES.values() for r in used], single)


if __name__ == "__main__":
    absltest.main()
