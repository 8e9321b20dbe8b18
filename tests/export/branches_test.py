"""Models that compare their dynamic sizes: a call gives the model's result, or is refused."""

import itertools
import pathlib
import types
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec, inspection
from jaxdist._compat import sizes
from tests.export.bundles import reloaded

SPECS = [InputSpec(["a", 2]), InputSpec(["b", 2])]
SETTINGS = types.SimpleNamespace(buckets={1003: "a"})


class Buckets:
    @property
    def sizes(self):
        return {2**i for i in range(1, 3)}


BUCKETS = Buckets()


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)


def centre(x):
    return x if x.shape[0] == 1 else x - x.mean(0)


def quietly(model, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model takes another branch")
        return reloaded(model, *args, platforms=["cpu"], **kwargs)


def by_sizes(condition):
    """Returns a model whose result shows whether `condition(a, b)` held."""
    return lambda x, y: x + y.sum(0) if condition(x.shape[0], y.shape[0]) else x - y.sum(0)


def refuses(loaded, *inputs):
    try:
        jax.eval_shape(loaded, *inputs)
    except ValueError as error:
        if "takes a branch that this program lacks" not in str(error):
            raise
        return True
    return False


class BranchesTest(parameterized.TestCase):
    def test_a_size_with_another_branch_is_announced_and_refused(self):
        with self.assertWarnsRegex(UserWarning, "another branch where batch == 1"):
            loaded = reloaded(centre, [InputSpec([None, 2])])
        np.testing.assert_allclose(loaded(rows(3)), centre(rows(3)), atol=1e-6)
        with self.assertRaisesRegex(ValueError, "batch == 1: batch is 1 in axis 0 of input"):
            loaded(rows(1))
        with self.assertRaisesRegex(ValueError, "batch is 1"):
            reloaded(loaded, platforms=["cpu"])(rows(1))

    @parameterized.named_parameters(
        ("equal_sizes", lambda a, b: a == b),
        ("unequal", lambda a, b: a != 3),
        ("tuples", lambda a, b: (a, b) == (2, 4)),
        ("in_a_list", lambda a, b: b in [2, 4]),
        ("in_a_set", lambda a, b: b in {1}),
        ("in_a_larger_set", lambda a, b: b in {2, 4}),
        ("in_a_dict", lambda a, b: {3: True}.get(a, False)),
        ("a_shape_in_a_set", lambda a, b: (a, b) in {(2, 3)}),
        ("in_an_attribute", lambda a, b: a + 1000 in SETTINGS.buckets),
        ("in_a_property", lambda a, b: a in BUCKETS.sizes),
        ("in_an_array", lambda a, b: b in np.array([2, 4])),
        ("a_float", lambda a, b: a == 3.0),
        ("one_size_in_a_set", lambda a, b: len({a, b}) == 1),
        ("both", lambda a, b: a == 1 and b == 1),
        ("remainder", lambda a, b: a % 2 == 0),
        ("truth", lambda a, b: bool(a % 3)),
        ("arithmetic", lambda a, b: a + 1 == 2 * b),
    )
    def test_refuses_exactly_the_sizes_of_the_other_branch(self, condition):
        loaded, saved = quietly(by_sizes(condition), SPECS), condition(101, 57)
        for a, b in itertools.product(range(1, 5), repeat=2):
            self.assertEqual(refuses(loaded, rows(a), rows(b)), condition(a, b) != saved, (a, b))

    @parameterized.named_parameters(
        ("a_set_made_there", lambda a, b: a in {7**i for i in (2, 3)}, "line .* Use a tuple"),
        ("a_dict_made_there", lambda a, b: {7**i: 1 for i in (2, 3)}.get(a), "Use a tuple"),
        ("the_type", lambda a, b: isinstance(a, int), "when its sizes are numbers"),
    )
    def test_a_test_whose_sizes_cannot_be_told_is_refused(self, condition, message):
        with self.assertRaisesRegex(ValueError, message):
            quietly(by_sizes(condition), SPECS)

    def test_a_patch_that_jax_goes_around_is_noticed(self):
        with (
            mock.patch.object(sizes._DimExpr, "__ne__", lambda a, b: True, create=True),
            self.assertRaisesRegex(RuntimeError, "cannot see how a model compares"),
        ):
            reloaded(centre, SPECS[:1])

    def test_a_comparison_inside_jit_is_seen_at_every_save(self):
        inner = jax.jit(lambda x: -x if x.shape[0] == 4 else x)
        for _ in range(2):
            loaded = quietly(lambda x: inner(x), SPECS[:1])
            self.assertEqual([refuses(loaded, rows(n)) for n in (1, 4, 5)], [False, True, False])

    @parameterized.named_parameters(
        ("shortcut", lambda x, y: x[0] if x.shape[0] == 1 else x.mean(0)),
        ("broadcast", lambda x, y: x[:, None] * y[None]),
        ("slices", lambda x, y: jnp.concatenate([x[-1:], y[::-1], x[1:]])),
        ("product", lambda x, y: jax.nn.softmax(jnp.einsum("ad,bd->ab", x, y)) @ y),
        ("scan", lambda x, y: jax.lax.scan(lambda c, row: (c + row, c), y[0], x)[1]),
    )
    def test_a_model_that_means_the_same_serves_every_size(self, model):
        loaded = reloaded(model, SPECS, platforms=["cpu"])
        self.assertEmpty(loaded.program.constraints)
        x, y = rows(1), rows(1, seed=1)
        np.testing.assert_allclose(loaded(x, y), jax.jit(model)(x, y), atol=1e-6)

    def test_a_constraint_on_a_remainder_settles_the_comparison(self):
        model = by_sizes(lambda a, b: a % 2 == 0)
        loaded = reloaded(model, SPECS, constraints=["mod(a, 2) == 0"], platforms=["cpu"])
        np.testing.assert_allclose(loaded(rows(4), rows(1)), rows(4) + rows(1), atol=1e-6)
        with self.assertRaisesRegex(ValueError, "break the constraint.*a is 3"):
            loaded(rows(3), rows(1))

    @parameterized.named_parameters(
        ("weight_of_zeros", lambda w, x, y: x if x.shape[0] == 2 else x + w * x),
        ("large_inputs", lambda w, x, y: x.clip(max=100) if x.shape[0] == 2 else x),
        ("one_input", lambda w, x, y: jnp.where(x == 12.5, 0, x) if x.shape[0] == 2 else x),
        ("equal_inputs", lambda w, x, y: jnp.array_equal(x, y)),
    )
    def test_finds_a_branch_that_most_values_hide(self, model):
        self.assertTrue(refuses(quietly(model, SPECS, variables=np.float32(0)), rows(2), rows(2)))

    def test_a_branch_of_a_pruned_output_or_an_excluded_size_refuses_nothing(self):
        pruned = reloaded(lambda x: (centre(x), 2 * x), SPECS[:1], output_spec=[1])
        np.testing.assert_array_equal(pruned(rows(1)), 2 * rows(1))
        bounded = reloaded(centre, SPECS[:1], constraints=["a >= 2"])
        self.assertEqual(bounded.program.constraints, ("a >= 2",))

    def test_a_branch_that_only_changes_state(self):
        class Counter(nnx.Module):
            def __init__(self):
                self.count = nnx.Cache(jnp.zeros(()))

            def __call__(self, x):
                before = self.count[...]
                self.count[...] = 0.0 if x.shape[0] == 2 else before + 1
                return x + before

        loaded = quietly(Counter(), SPECS[:1], state=nnx.Cache)
        with self.assertRaisesRegex(ValueError, "a == 2"):
            loaded(rows(2))

    def test_onnx_runtime_refuses_the_size_too(self):
        folder = pathlib.Path(self.create_tempdir())
        with self.assertWarnsRegex(UserWarning, "a == b"):
            jaxdist.save(by_sizes(lambda a, b: a == b), folder / "bundle", SPECS)
        self.assertTrue(inspection.to_onnx(folder / "bundle", folder / "model.onnx").check.ok)
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        (found,) = session.run(None, {"x": rows(2), "y": rows(3)})
        np.testing.assert_allclose(found, rows(2) - rows(3).sum(0), atol=1e-6)
        with self.assertRaisesRegex(Exception, "constraint"):
            session.run(None, {"x": rows(2), "y": rows(2)})

    def test_leaves_the_sizes_of_jax_as_they_were(self):
        kind = type(jax.export.symbolic_shape("n")[0])
        before = dict(vars(kind))
        with self.assertRaises(ZeroDivisionError):
            reloaded(lambda x: 1 / 0, SPECS[:1])
        self.assertEqual(dict(vars(kind)), before)


if __name__ == "__main__":
    absltest.main()
