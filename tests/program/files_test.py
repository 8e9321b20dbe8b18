import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import InputSpec, Program, inspection, load_program
from tests.program import models

HANDWRITTEN = """
func.func @double(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %y = stablehlo.add %x, %x : tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}
"""


def conv_net():
    variables = jax.eval_shape(models.ConvNet().init, jax.random.key(0), np.ones((1, 4, 4, 1)))
    spec = [InputSpec([None, "h", "w", 1])]
    return jaxdist.to_static(models.ConvNet(), spec, variables=variables).program


def call_chain(length, calls):
    functions = ["func.func private @f0() { return }"]
    for i in range(1, length):
        functions.append(
            f"func.func private @f{i}() {{ {f'call @f{i - 1}() : () -> () ' * calls} return }}"
        )
    return "\n".join(
        [*functions, f"func.func @main() {{ call @f{length - 1}() : () -> ()\nreturn }}"]
    )


class FilesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def loaded(self, content):
        path = self.folder / "program.anything"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_program(path)

    @parameterized.named_parameters(
        ("mlp", lambda: jaxdist.to_static(models.Mlp(), [models.ROWS]).program),
        ("conv_net", conv_net),
        ("transformer", lambda: jaxdist.to_static(models.Transformer(), [models.TOKENS]).program),
        ("training_step", lambda: models.training_step(models.Mlp())),
    )
    def test_text_to_binary_to_text_is_identical(self, make):
        program = make()
        text = inspection.convert(program, self.folder / "a.mlir")
        binary = inspection.convert(text, self.folder / "b.mlirbc")
        again = load_program(binary)
        again.save(self.folder / "c.mlir")
        self.assertStartsWith(binary.read_bytes(), b"ML\xefR")
        self.assertEqual((self.folder / "c.mlir").read_text(), text.read_text())
        self.assertEqual((again.variables, again.ops), (program.variables, program.ops))
        self.assertEqual(again.collectives, program.collectives)
        self.assertNotIn(".py", text.read_text())

    @parameterized.parameters("format_1.mlir", "format_1.mlirbc")
    def test_a_file_of_format_1_keeps_its_names_and_runs(self, name):
        program = load_program(pathlib.Path(__file__).parent / "data" / name)
        self.assertEqual([v.name for v in (*program.weights, *program.inputs)], ["w", "x"])
        w, x = models.rows(2, 3), models.rows(5, 2)
        np.testing.assert_allclose(program.apply({"w": w}, x)["y"], x @ w, atol=1e-6)

    def test_reads_text_from_another_tool(self):
        program = self.loaded("\ufeff" + HANDWRITTEN.replace("\n", "\r\n"))
        self.assertEqual([(v.name, v.shape) for v in program.inputs], [("input0", (-1, 2))])
        program = self.loaded(program.to_bytes())
        for x in (models.rows(3, 2), models.rows(5, 2)):
            np.testing.assert_array_equal(program.apply({}, x), 2 * x)

    def test_reads_what_jax_writes(self):
        fn, x = jax.jit(lambda x, unused: {"y": jnp.cumsum(x)}), np.arange(3, dtype=np.float32)
        exported = jax.export.export(fn, platforms=["cuda", "cpu"])(x, x)
        np.testing.assert_array_equal(
            self.loaded(exported.serialize()).apply({}, x, x)["y"], [0, 1, 3]
        )
        np.testing.assert_array_equal(self.loaded(fn.lower(x, x).as_text()).apply({}, x), [0, 1, 3])
        with self.assertRaisesRegex(ValueError, "several platforms but does not say which"):
            self.loaded(exported.mlir_module_serialized).apply({}, x)

    def test_a_program_for_more_devices_is_listed_but_not_run(self):
        text = f"module attributes {{mhlo.num_partitions = 64 : i32}} {{ {HANDWRITTEN} }}"
        program = self.loaded(text)
        self.assertEqual([op.type for op in program.ops], ["add"])
        with self.assertRaisesRegex(ValueError, "runs on 64 devices.*JAX_NUM_CPU_DEVICES=64"):
            program.apply({}, models.rows(1, 2))

    @parameterized.named_parameters(
        ("empty", "", "it is empty"),
        ("typo", HANDWRITTEN.replace("add %x, %x", "add %x, %z"), "line 3:.*undeclared"),
        ("no_entry", "module {}", "no function @main"),
        ("other_bytes", b"\x10\0\0\0 not a flatbuffer", "jax.export cannot read it"),
        ("deep_regions", "module {" * 50_000 + "}" * 50_000, "more than 100 deep"),
        ("deep_attribute", "module attributes {a.b = " + "[" * 500_000, "damaged"),
        ("deep_calls", call_chain(150, 1), "nest more than 100 deep"),
        (
            "recursion",
            "func.func @main() { call @main() : () -> ()\nreturn }",
            "more than 100 deep",
        ),
        ("doubling_calls", call_chain(60, 2), "more than 2,000,000 operations"),
    )
    def test_refuses(self, content, message):
        with self.assertRaisesRegex(ValueError, f"program.anything.*{message}"):
            self.loaded(content)

    def test_refuses_a_huge_file_without_reading_it(self):
        with (self.folder / "huge").open("wb") as file:
            file.truncate(2**31 + 1)
        with self.assertRaisesRegex(ValueError, "larger than 2 GiB"):
            load_program(self.folder / "huge")

    def test_damaged_bytecode_is_refused_or_whole(self):
        code = Program.trace(lambda x: jnp.tanh(x @ x), InputSpec([2, 2])).to_bytes()
        with self.assertRaisesRegex(ValueError, "damaged"):
            self.loaded(code[: len(code) // 2])
        generator = np.random.default_rng(0)
        for _ in range(4):
            damaged = np.frombuffer(code, np.uint8).copy()
            damaged[generator.integers(4, len(code), 8)] = generator.integers(0, 256, 8)
            try:
                self.assertNotEmpty(self.loaded(damaged.tobytes()).ops)
            except ValueError as error:
                self.assertIn("program.anything", str(error))

    @parameterized.parameters(
        ("tensor<2xf32>", "tensor<3xf32>", r"takes 'x' as float32\[3\], not float32\[2\]"),
        ("version = 2", "version = 3", "Upgrade jaxdist"),
        ("result = 0", "result = 7", "jaxdist.signature is damaged"),
    )
    def test_refuses_an_edit_that_breaks_the_signature(self, old, new, message):
        text = Program.trace(lambda x: x, InputSpec([2])).to_text()
        with self.assertRaisesRegex(ValueError, message):
            self.loaded(text.replace(old, new))

    def test_the_suffix_or_the_caller_chooses_the_form(self):
        program = Program.trace(jnp.sin, InputSpec([2]))
        with self.assertRaisesRegex(ValueError, ".mlir for text or .mlirbc for binary"):
            program.save(self.folder / "p.txt")
        program.save(self.folder / "p.txt", text=True)
        self.assertIn("stablehlo.sine", (self.folder / "p.txt").read_text())


if __name__ == "__main__":
    absltest.main()
