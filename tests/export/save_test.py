import collections
import dataclasses
import functools
import pathlib
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec
from tests.export.bundles import compilations, reloaded
from tests.program import models

X = models.rows(5)
Pair = collections.namedtuple("Pair", ["mean", "top"])


@dataclasses.dataclass
class Result:
    by_class: dict
    pair: Pair
    note: object


@functools.cache
def affine():
    def fn(v, x, ids):
        return jnp.tanh(x @ v["w"]) * ids[:, :1], ids.sum(1)

    spec = [models.ROWS, InputSpec([None, "t"], "int32")]
    return reloaded(fn, spec, variables={"w": models.rows(4, 2)}, constraints=["t <= 3"])


class RoundTripTest(parameterized.TestCase):
    def test_an_nnx_module_is_saved_in_eval_mode_and_left_in_its_own(self):
        model = models.Mlp()
        model(X)
        before = jax.tree.leaves(nnx.state(model))
        loaded = reloaded(model, [models.ROWS])
        for x in (X, models.rows(1)):
            np.testing.assert_allclose(loaded(x=x), models.mlp_in_numpy(model, x), atol=1e-5)
        self.assertFalse(model.drop.deterministic)
        self.assertEqual([*map(id, jax.tree.leaves(nnx.state(model)))], [*map(id, before)])
        np.testing.assert_array_equal(loaded.variables["norm.mean"], model.norm.mean[...])
        self.assertEqual(loaded.input_spec, [models.ROWS])
        self.assertEqual(loaded.program.platforms, ("cpu", "cuda", "rocm", "tpu"))

    def test_linen_with_dynamic_image_sizes(self):
        net, images = models.ConvNet(), models.rows(96, 1).reshape(2, 6, 8, 1)
        variables = jax.jit(net.init)(jax.random.key(0), images)
        spec, bounds = [InputSpec([None, "h", "w", 1])], ["h >= 2", "w >= 2"]
        loaded = reloaded(net.apply, spec, variables=variables, constraints=bounds)
        np.testing.assert_allclose(loaded(images), jax.jit(net.apply)(variables, images), atol=1e-6)

    def test_two_dynamic_axes(self):
        loaded = reloaded(lambda x: x.sum(1), [InputSpec([None, None, 8])])
        for shape in [(1, 7, 8), (5, 3, 8)]:
            np.testing.assert_array_equal(loaded(np.ones(shape)), np.ones(shape).sum(1))

    def test_outputs_keep_their_structure(self):
        def fn(x):
            return Result({10: x[:, 0], 2: [x[:, 1]]}, Pair(x.mean(), x.max()), ("text", None))

        result = jax.jit(lambda x: reloaded(fn, [models.ROWS])(x).by_class)(X)
        np.testing.assert_array_equal(result[2][0], X[:, 1])
        result = reloaded(fn, [models.ROWS])(X)
        self.assertEqual(type(result).__name__, "Result")
        self.assertEqual(list(result.by_class), [10, 2])
        np.testing.assert_array_equal(result.by_class[10], X[:, 0])
        self.assertEqual((result.pair.top, result.note), (X.max(), ("text", None)))

    def test_nested_inputs_by_position_argument_and_name(self):
        def fn(batch, flag, pair):
            return batch["x"] + flag * pair[0] - pair[2]

        spec = [{"x": models.ROWS, "mode": "a"}, 2, [InputSpec([4]), None, InputSpec([], name="c")]]
        loaded = reloaded(fn, spec)
        for found in (
            loaded({"x": X}, [X[0], 1.0]),
            loaded(pair=(X[0], 1), batch={"x": X}),
            loaded(c=1.0, x=X, **{"pair.0": X[0]}),
        ):
            np.testing.assert_allclose(found, X + 2 * X[0] - 1, atol=1e-6)
        with self.assertRaisesRegex(ValueError, r"'batch' must be a dict with the keys \['x'\]"):
            loaded({"y": X}, [X[0], 1.0])

    def test_weights_of_any_dtype_and_layout_keep_their_bits(self):
        generator = np.random.default_rng(0)
        dtypes = ["bfloat16", "float16", "float8_e4m3fn", "int4", "int8", "bool", "complex64"]
        variables = {
            f"{dtype}.{len(shape)}": generator.uniform(0, 7, shape).astype(dtype).T
            for dtype in dtypes
            for shape in [(), (0,), (2, 3)]
        }
        variables["__metadata__"] = generator.uniform(0, 7, 3).astype("int4")
        variables["__metadata___"] = X
        loaded = reloaded(lambda v: (v["bfloat16.2"] * 2, v), [], variables=variables)
        for name, array in variables.items():
            found = np.asarray(loaded.variables[name])
            self.assertEqual((found.dtype, found.shape), (array.dtype, array.shape))
            self.assertEqual(found.tobytes(), array.tobytes())
        self.assertEqual(loaded()[0].tolist(), (variables["bfloat16.2"] * 2).tolist())

    @parameterized.parameters("threefry2x32", "rbg")
    def test_keys_as_weights_inputs_and_outputs(self, impl):
        def fn(v, key):
            return jax.random.normal(v["key"], (3,)), jax.random.fold_in(key, 1)

        variables, key = {"key": jax.random.key(1, impl=impl)}, jax.random.key(2, impl=impl)
        loaded = reloaded(fn, [key], variables=variables)
        self.assertTrue(loaded.variables["key"] == variables["key"])
        for noise, folded in (loaded(key), loaded.apply(loaded.variables, key)):
            np.testing.assert_allclose(noise, fn(variables, key)[0], rtol=1e-6)
            self.assertTrue(folded == jax.random.fold_in(key, 1))

    def test_a_64_bit_program_runs_without_x64(self):
        with jax.enable_x64(True):
            spec, variables = [InputSpec([None], "float64")], {"w": np.array(1e-12)}
            path = self.create_tempdir()
            jaxdist.save(lambda v, x: x + v["w"], path, spec, variables=variables)
        self.assertEqual(jaxdist.load(path)(np.ones(1)).tolist(), [1 + 1e-12])

    def test_a_tied_param_is_stored_once_and_stays_tied(self):
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in range(2)]
        layers[1].kernel = layers[0].kernel
        loaded = reloaded(nnx.Sequential(*layers), [models.ROWS])
        ((name, w),) = loaded.variables.items()
        found = jax.grad(lambda v: loaded.apply(v, X).sum())(loaded.variables)[name]
        ones = np.ones_like(X)
        np.testing.assert_allclose(found, X.T @ ones @ w.T + (X @ w).T @ ones, atol=1e-5)

    def test_one_array_under_two_names_is_stored_once(self):
        w, path = models.rows(4), pathlib.Path(self.create_tempdir())
        fn = lambda v, x: x @ v["in"] @ v["out"].T  # noqa: E731
        jaxdist.save(fn, path, [models.ROWS], variables={"in": w, "out": w})
        self.assertEqual(list(safetensors.numpy.load_file(path / "weights.safetensors")), ["in"])
        np.testing.assert_allclose(jaxdist.load(path)(X), X @ w @ w.T, atol=1e-5)

    def test_is_not_tied_to_the_devices_that_trained_it(self):
        mesh = jax.sharding.Mesh(jax.devices()[:4], "data")
        w = jax.device_put(models.rows(4), jax.NamedSharding(mesh, jax.P("data")))

        def fn(v, x):
            return jax.lax.with_sharding_constraint(x @ v["w"], jax.P(None, "data"))

        with jax.set_mesh(mesh):
            loaded = reloaded(fn, [models.ROWS], variables={"w": w})
        self.assertEqual(loaded.program.num_devices, 1)
        self.assertNotIn("sdy", loaded.program.to_text())
        pair = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
        for x in (X[:4], jax.device_put(X[:4], pair)):
            np.testing.assert_allclose(loaded(x), X[:4] @ models.rows(4), atol=1e-5)
        mapped = jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        with self.assertRaisesRegex(ValueError, "calls shard_map"):
            reloaded(mapped, [InputSpec([4])])

    def test_sharded_weights_pass_through_the_host_one_at_a_time(self):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
        specs = [jax.P("a"), jax.P(None, "b"), jax.P("b", "a"), jax.P(), jax.P(("b", "a"))] * 2
        values = np.random.default_rng(0).random((len(specs), 1024, 256), np.float32)
        weights = jax.device_put(list(values), [jax.NamedSharding(mesh, spec) for spec in specs])
        path = pathlib.Path(self.create_tempdir())
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        jaxdist.save(lambda ws: ws, path, [], variables=weights, platforms=["cpu"])
        self.assertBetween(tracemalloc.get_traced_memory()[1], values[0].nbytes, values.nbytes / 3)
        stored = safetensors.numpy.load_file(path / "weights.safetensors")
        np.testing.assert_array_equal([stored[str(i)] for i in range(len(specs))], values)

    def test_the_default_serves_amd_gpus_unless_an_operation_cannot(self):
        lowered = jax.jit(reloaded(jnp.sin, [X])).trace(X).lower(lowering_platforms=("rocm",))
        self.assertIn("sine", lowered.as_text())
        solve = lambda x: jax.lax.linalg.tridiagonal_solve(*x[:3], x)  # noqa: E731
        self.assertContainsSubset(["cuda", "tpu"], reloaded(solve, [np.eye(4)]).program.platforms)

    def test_an_operation_that_only_a_cpu_has_names_the_platforms_to_pass(self):
        with self.assertRaisesRegex(ValueError, r"'schur'.*Pass platforms=\['cpu'\]"):
            reloaded(jax.scipy.linalg.schur, [InputSpec([3, 3])])

    def test_a_bundle_for_another_platform_says_so(self):
        with self.assertRaisesRegex(ValueError, "tpu.*cpu"):
            reloaded(jnp.sin, [models.ROWS], platforms=["tpu"])(X)
        with self.assertRaisesRegex(ValueError, "platforms must list"):
            reloaded(jnp.sin, [models.ROWS], platforms=["gpu"])


class CallTest(parameterized.TestCase):
    IDS = np.ones((5, 2), np.int32)

    @parameterized.named_parameters(
        ("rank", X[0], IDS, r"Input 'x' must be float32\[batch,4\].*its rank is 1, not 2"),
        ("size", X[:, :3], IDS, "Input 'x'.*axis 1 has size 3, not 4"),
        ("batch", X, IDS[:2], "Input 'ids'.*batch is 5 in axis 0 of input 'x'"),
        ("empty", X[:0], IDS[:0], "Input 'x'.*at least 1"),
        ("constraint", X, np.ones((5, 4), int), "'t <= 3': t is 4 in axis 1 of input 'ids'"),
        ("float_for_int", X, IDS * 1.0, "Input 'ids' must be int32, but is float64"),
        ("int_for_float", X.astype(int), IDS, "Input 'x' must be float32, but is int64"),
        ("half", X.astype(np.float16), IDS, "Input 'x' must be float32, but is float16"),
        ("large_int", X, np.full((5, 2), 2**31), "'ids' holds 2147483648, which does not fit"),
        ("large_float", np.full((5, 4), 1e300), IDS, "'x' holds 1e.300, which does not fit"),
        ("ragged", [[1.0], [1.0, 2.0]], IDS, "Input 'x' is not an array"),
    )
    def test_bad_input_is_named(self, x, ids, message):
        with self.assertRaisesRegex(ValueError, message):
            affine()(x, ids)

    def test_bad_calls(self):
        for args, kwargs, message in [
            ((X,), {}, r"lacks the inputs \['ids'\]"),
            ((X, self.IDS, True), {}, "Constants and pruned inputs are not passed"),
            ((X,), {"id": self.IDS}, "no input 'id'"),
            ((X,), {"x": X}, "'x' was given twice"),
        ]:
            with self.assertRaisesRegex(TypeError, message):
                affine()(*args, **kwargs)
        with self.assertRaisesRegex(ValueError, r"lack the weights \['w'\]"):
            affine().apply({"v": X}, X, self.IDS)
        with self.assertRaisesRegex(ValueError, r"Weight 'w' must be float32\[4,2\]"):
            affine().apply({"w": X}, X, self.IDS)

    def test_64_bit_values_that_fit_are_accepted(self):
        _, total = affine()(X.astype(np.float64), np.full((5, 1), -(2**31)))
        self.assertEqual(total.tolist(), [-(2**31)] * 5)

    def test_compiles_once_for_each_shape(self):
        loaded = reloaded(jnp.sin, [models.ROWS])
        with compilations() as compiled:
            for x in (X, X + 1, X[:2], X.astype(np.float64), X[:2]):
                loaded(loaded(jax.device_put(x)))
                loaded(x)
        self.assertLen(compiled, 2)

    def test_gradients_in_inputs_and_weights_under_jit(self):
        loaded, w = affine(), models.rows(4, 2)
        loss = lambda v, x: loaded.apply(v, x, self.IDS)[0].sum()  # noqa: E731
        by_weight, by_input = jax.jit(jax.grad(loss, (0, 1)))(loaded.variables, X)
        slope = 1 - np.tanh(X @ w) ** 2
        np.testing.assert_allclose(by_weight["w"], X.T @ slope, atol=1e-5)
        np.testing.assert_allclose(by_input, slope @ w.T, atol=1e-5)
        with self.assertRaisesRegex(ValueError, "only once"):
            jax.grad(lambda x: jax.grad(loss, 1)(loaded.variables, x).sum())(X)

    def test_gradients_inside_a_checked_shard_map(self):
        loaded, w, x = affine(), models.rows(4, 2), models.rows(8)

        def local(variables, x):
            return jax.grad(lambda v: loaded.apply(v, x, self.IDS[:2])[0].sum())(variables)["w"]

        mesh = jax.sharding.Mesh(jax.devices()[:4], "i")
        mapped = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P())
        found = jax.jit(mapped)(loaded.variables, x)
        np.testing.assert_allclose(found, x.T @ (1 - np.tanh(x @ w) ** 2), atol=1e-5)

    def test_can_be_mapped(self):
        stack = np.stack([X, 2 * X])
        found = jax.vmap(lambda x: affine()(x, self.IDS)[0])(stack)
        np.testing.assert_allclose(found, np.tanh(stack @ models.rows(4, 2)), atol=1e-5)

    def test_a_model_without_a_gradient_runs_and_says_why(self):
        fn = lambda x: jax.lax.while_loop(lambda h: h < 10, lambda h: 2 * h, x)  # noqa: E731
        loaded = reloaded(fn, [InputSpec([])])
        self.assertEqual(loaded(3.0), 12)
        with self.assertRaisesRegex(ValueError, "saved without a gradient.*while_loop"):
            jax.grad(loaded)(3.0)

    @parameterized.named_parameters(("replicated", {}), ("sharded", {"shard_weights": True}))
    def test_fine_tunes_only_the_parameters_and_saves_again(self, options):
        model, batch = models.Mlp(), {"x": models.rows(10), "y": models.rows(10, 3)}
        loaded = reloaded(model, [models.ROWS])

        def loss_fn(variables, batch, key):
            return ((loaded.apply(variables, batch["x"]) - batch["y"]) ** 2).mean(1)

        decaying = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))
        trainer = jaxdist.DataParallel(loss_fn, decaying, replicas=4, **options)
        state = trainer.init(loaded.variables)
        model.eval()
        gradient = nnx.jit(nnx.grad(lambda m: ((m(batch["x"]) - batch["y"]) ** 2).mean()))
        for _ in range(3):
            state, _ = trainer.step(state, batch)
            params = nnx.state(model, nnx.Param)
            nnx.update(
                model, jax.tree.map(lambda p, g: 0.95 * p - 0.1 * g, params, gradient(model))
            )
        tuned = reloaded(loaded, variables=trainer.model(state))
        np.testing.assert_allclose(tuned(X), models.mlp_in_numpy(model, X), atol=1e-5)
        self.assertEqual(tuned.variables.parameter_names, loaded.variables.parameter_names)
        for name in ("norm.mean", "norm.var"):
            np.testing.assert_array_equal(tuned.variables[name], loaded.variables[name])
        self.assertTrue(np.asarray(jax.grad(lambda x: tuned(x).sum())(X)).any())


class PruneTest(parameterized.TestCase):
    VARIABLES = {"body": models.rows(4), "head": models.rows(4, 1), "unused": X}  # noqa: RUF012
    SPEC = (models.ROWS, InputSpec([None, "t"], name="y"))

    def pruned(self, **options):
        def fn(v, x, y):
            h = x @ v["body"]
            return {"features": h, "loss": jnp.exp(h @ v["head"] - y), "width": h * y.shape[1]}

        return reloaded(fn, self.SPEC, variables=self.VARIABLES, constraints=["t <= 4"], **options)

    def test_removes_operations_inputs_and_weights(self):
        loaded = self.pruned(output_spec=["features"])
        np.testing.assert_allclose(loaded(X), X @ self.VARIABLES["body"], atol=1e-6)
        self.assertEqual(list(loaded.variables), ["body"])
        self.assertNotIn("exponential", loaded.program.to_text())
        self.assertEqual(loaded.program.constraints, ())

    def test_keeps_an_input_that_gives_only_its_size(self):
        result = self.pruned(output_spec=[2, 0])(X, np.ones((5, 3)))
        self.assertEqual(list(result), ["features", "width"])
        np.testing.assert_allclose(result["width"], 3 * X @ self.VARIABLES["body"], atol=1e-5)

    def test_a_tuple_comes_in_the_order_asked(self):
        loaded = reloaded(lambda x: (x, 2 * x, 3 * x), [InputSpec([])], output_spec=[2, 0])
        self.assertEqual(loaded(1.0), (3, 1))

    def test_keeps_an_input_that_a_constraint_ties_to_a_kept_one(self):
        spec, bounds = [InputSpec(["t"]), InputSpec(["s"])], ["t <= s"]
        loaded = reloaded(lambda x, y: (x, y), spec, output_spec=[0], constraints=bounds)
        self.assertEqual([variable.name for variable in loaded.program.inputs], ["x", "y"])

    @parameterized.parameters(
        ({"output_spec": [3]}, "output_spec has 3"),
        ({"output_spec": []}, "at least one output"),
        ({"output_spec": [0], "input_names_after_prune": ["z"]}, r"names from \['x', 'y'\]"),
        ({"output_spec": [1], "input_names_after_prune": ["x"]}, r"need the inputs \['y'\]"),
        ({"output_spec": [2], "input_names_after_prune": ["x"]}, r"need the inputs \['y'\]"),
    )
    def test_refuses(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            self.pruned(**options)

    def test_a_shorter_spec_must_keep_the_order(self):
        static = jaxdist.to_static(lambda x, a, b: x, [models.ROWS, "a", "b"])
        with self.assertRaisesRegex(ValueError, "nothing there matches 'a' in order"):
            reloaded(static, ["b", "a"])


if __name__ == "__main__":
    absltest.main()
