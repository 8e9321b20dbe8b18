import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec, Program
from tests.program import models


def modules_of(program, kind):
    return [op.module for op in program.ops if op.type == kind]


class ProgramTest(parameterized.TestCase):
    def test_sees_into_calls_scans_loops_and_branches(self):
        def fn(x):
            x = jax.jit(jnp.sin)(jax.jit(jnp.sin)(x))
            x, _ = jax.lax.scan(lambda h, _: (jnp.tanh(h), None), x, length=5)
            x = jax.lax.while_loop(lambda h: h[0] < 9, jnp.exp, x)
            return jax.lax.cond(x[0] > 0, jnp.sqrt, jnp.cos, x)

        program = Program.trace(fn, InputSpec([2]))
        kinds = ("sine", "tanh", "exponential", "sqrt", "cosine")
        self.assertCountEqual(
            [(op.type, op.in_loop, op.conditional) for op in program.ops if op.type in kinds],
            [("sine", False, False)] * 2
            + [("tanh", True, False), ("exponential", True, False)]
            + [("sqrt", False, True), ("cosine", False, True)],
        )
        self.assertIn("scan", str(program.jaxpr))

    def test_every_variable_is_made_once_and_before_it_is_read(self):
        program = jaxdist.to_static(models.Transformer(), [models.TOKENS]).program
        names = [variable.name for variable in program.variables]
        self.assertLen(set(names), len(names))
        made = {variable.name for variable in (*program.weights, *program.inputs)}
        reached = {"tokens"}
        for op in program.ops:
            self.assertContainsSubset(op.inputs, made)
            self.assertNoCommonElements(op.outputs, made)
            made.update(op.outputs)
            reached.update(op.outputs if reached.intersection(op.inputs) else ())
        self.assertEqual(made, set(names))
        self.assertIn("output", reached)

    def test_nnx_operations_and_weights_carry_module_paths(self):
        call = nnx.Linear.__call__
        program = jaxdist.to_static(models.Transformer(), [models.TOKENS]).program
        counts = collections.Counter(modules_of(program, "dot_general"))
        self.assertEqual(counts["blocks.1.attention.query"], 1)
        self.assertEqual(counts["blocks.1.attention"], 2)
        self.assertEqual(counts["embed"], 1)
        self.assertIn("blocks.0.norm", [weight.module for weight in program.weights])
        self.assertIs(nnx.Linear.__call__, call)

    def test_a_module_copied_by_a_transform_goes_by_its_class(self):
        class Outer(nnx.Module):
            def __init__(self):
                self.block = models.Block(nnx.Rngs(0))

            def __call__(self, x):
                return nnx.remat(lambda block, x: block(x))(self.block, x)

        program = jaxdist.to_static(Outer(), [InputSpec([1, 2, 8])]).program
        self.assertIn("Block.attention.query", modules_of(program, "dot_general"))

    def test_linen_operations_carry_module_paths(self):
        net, images = models.ConvNet(), np.ones((1, 4, 4, 1), np.float32)
        variables = jax.eval_shape(net.init, jax.random.key(0), images)
        program = jaxdist.to_static(net, [images], variables=variables).program
        self.assertEqual(modules_of(program, "convolution"), ["ConvNet.conv"])
        self.assertIn("params.conv.kernel", [weight.name for weight in program.weights])

    def test_several_platforms_list_each_operation_once(self):
        spec, platforms = InputSpec(["n", "n"]), ["cpu", "cuda", "tpu"]
        program = Program.trace(lambda x: x @ x, spec, platforms=platforms)
        found = [op.conditional for op in program.ops if op.type in ("dot_general", "case")]
        self.assertEqual(found, [False])

    def test_from_jaxpr(self):
        program = Program.from_jaxpr(jax.make_jaxpr(lambda a, b: a * b + np.arange(2))(1.0, 2.0))
        np.testing.assert_array_equal(program.apply({}, 3.0, input1=4.0), [12, 13])

    def test_collectives_have_an_entry_for_each_operand(self):
        def local(x):
            total = jax.lax.psum((x, x[:, :1].astype(jnp.bfloat16)), "i")
            maybe = jax.lax.cond(x[0, 0] >= 0, lambda: jax.lax.psum(x[0], "i"), lambda: x[0])
            return (
                total,
                maybe,
                jax.lax.all_gather(jax.lax.all_to_all(x, "i", 1, 1, tiled=True), "i"),
            )

        mesh = jax.sharding.Mesh(jax.devices()[:4], "i")
        fn = jax.shard_map(
            local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P(), check_vma=False
        )
        program = Program.trace(fn, InputSpec([8, 4]))
        self.assertCountEqual(
            [(c.kind, c.nbytes, c.conditional) for c in program.collectives],
            [
                ("all_reduce", 32, False),
                ("all_reduce", 4, False),
                ("all_reduce", 16, True),
                ("all_to_all", 32, False),
                ("all_gather", 32, False),
            ],
        )
        x = np.arange(32.0).reshape(8, 4)
        np.testing.assert_array_equal(program.apply({}, x)[0][0], x.reshape(4, 2, 4).sum(0))

    def test_a_training_step(self):
        program = models.training_step(models.Mlp())
        self.assertEqual(program.num_devices, 2)
        dots = {(op.module, op.backward) for op in program.ops if op.type == "dot_general"}
        self.assertEqual(dots, {("l1", False), ("l2", False), ("l1", True), ("l2", True)})
        self.assertEqual({c.module.split(".")[0] for c in program.collectives}, {"exchange"})

    def test_a_dataclass_argument_keeps_its_fields_apart(self):
        @dataclasses.dataclass
        class Pair:
            a: object
            b: object

        jax.tree_util.register_dataclass(Pair, data_fields=["b", "a"], meta_fields=[])
        program = Program.trace(lambda p: p.a - p.b, Pair(InputSpec([]), InputSpec([])))
        self.assertEqual(program.apply({}, Pair(a=5.0, b=1.0)), 4)
        self.assertEqual(program.apply({}, **{"p.a": 5.0, "p.b": 1.0}), 4)

    def test_refuses_callbacks(self):
        with self.assertRaisesRegex(ValueError, "calls back into Python"):
            Program.trace(lambda x: jax.debug.print("{}", x) or x, InputSpec([None]))

    def test_shows_itself_in_a_notebook(self):
        self.assertIn(">sine</text>", Program.trace(jnp.sin, InputSpec([2]))._repr_svg_())


if __name__ == "__main__":
    absltest.main()
