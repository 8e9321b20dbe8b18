"""Several functions in a bundle, state that is carried, and donated inputs."""

import contextlib
import functools
import io
import pathlib
import tempfile

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized
from flax import linen, nnx

import jaxdist
from examples import gpt2
from jaxdist import InputSpec, inspection
from jaxdist.cli import main
from tests.export.bundles import compilations, reloaded
from tests.program import models

X = models.rows(3)
ROWS = [InputSpec([3, 4], name="x")]
STEPS = models.rows(4, 8).reshape(4, 1, 1, 8)


class Coder(nnx.Module):
    def __init__(self):
        self.encoder = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        self.decoder = nnx.Linear(2, 4, rngs=nnx.Rngs(1))

    def encode(self, x):
        return self.encoder(x)

    def __call__(self, x):
        return self.decoder(self.encoder(x))


class Tally(nnx.Module):
    def __init__(self):
        self.total = nnx.Cache(jnp.ones(4))
        self.calls = nnx.Variable(0)

    def add(self, x):
        self.total[...] += x.sum(0)
        self.calls[...] += 1
        return self.total[...]

    def start(self, x):
        self.total[...] = x[0]

    def read(self):
        return self.total[...]


class Noisy(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(3)

    def __call__(self, x):
        return x + jax.random.normal(self.rngs(), x.shape)


def attention():
    model = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    model.init_cache((1, 4, 8))
    return model


@functools.cache
def coder_bundle():
    folder = tempfile.TemporaryDirectory()
    functions = {"encode": [models.ROWS], "decoder": [InputSpec(["n", 2], name="code")]}
    jaxdist.save(Coder(), folder.name, functions=functions, constraints=["n <= 3"])
    return folder


class FunctionsTest(parameterized.TestCase):
    def test_gpt2_decodes_as_it_reads_whole_texts_in_place_and_compiles_once(self):
        model, path = gpt2.Gpt2(11, 8, 4, 2, 2), pathlib.Path(self.create_tempdir())
        gpt2.save(model, path)
        self.assertLen(
            safetensors.numpy.load_file(path / "weights.safetensors"),
            len(jax.tree.leaves(nnx.state(model))),
        )
        text = np.random.default_rng(0).integers(11, size=(1, 6), dtype=np.int32)
        expected = np.asarray(nnx.jit(gpt2.Gpt2.__call__)(model, text)["logits"])
        loaded = jaxdist.load(path, donate=["cache"])
        out = loaded.prefill(text[:, :1])
        addresses = jax.tree.map(lambda a: a.unsafe_buffer_pointer(), out["cache"])
        with compilations() as compiled:
            for i in range(1, 6):
                np.testing.assert_allclose(out["logits"], expected[:, i - 1], atol=1e-5)
                out = loaded.decode(text[:, i], i, cache=out["cache"])
        self.assertLen(compiled, 1)
        self.assertEqual(jax.tree.map(lambda a: a.unsafe_buffer_pointer(), out["cache"]), addresses)

    def test_only_what_is_named_is_donated(self):
        path = self.create_tempdir()
        jaxdist.save(lambda x, cache: (x + 1, cache + x), path, [InputSpec([2]), InputSpec([2])])
        for donate in ([], ["cache"]):
            x, cache = jnp.ones(2), jnp.ones(2)
            self.assertEqual(jaxdist.load(path, donate=donate)(x, cache)[1].tolist(), [2, 2])
            self.assertEqual((x.is_deleted(), cache.is_deleted()), (False, bool(donate)))
        with self.assertRaisesRegex(ValueError, r"donate has 'kv'.*\['x', 'cache'\]"):
            jaxdist.load(path, donate=["kv"])

    def test_each_function_has_its_own_weights_and_constraints(self):
        model, loaded = Coder(), jaxdist.load(coder_bundle().name)
        np.testing.assert_allclose(loaded.decoder(code=loaded.encode(X)), model(X), atol=1e-6)
        self.assertEqual([v.module for v in loaded.decoder.program.weights], ["decoder"] * 2)
        constraints = [function.program.constraints for function in loaded.functions.values()]
        self.assertEqual(constraints, [(), ("n <= 3",)])
        with self.assertRaisesRegex(ValueError, "several functions.*loaded.encode"):
            loaded(X)
        with self.assertRaisesRegex(AttributeError, r"no 'decode'.*\['encode', 'decoder'\]"):
            loaded.decode(X)

    def test_pairs_take_the_model_or_are_methods_of_it_or_of_its_parts(self):
        model = Coder()
        functions = {
            "twice": (lambda m, x: 2 * m.encode(x), ROWS),
            "bound": (model.encode, ROWS),
            "part": (model.encoder, ROWS),
        }
        loaded = reloaded(model, ROWS, functions=functions, platforms=["cpu"])
        for found in (loaded.twice(X) / 2, loaded.bound(X), loaded.part(X)):
            np.testing.assert_allclose(found, model.encode(X), atol=1e-6)
        np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)
        self.assertLen(loaded.variables, 4)

    def test_pairs_over_variables_prune_by_function(self):
        functions = {"a": (lambda v, x: (x * v["w"], v["u"]), ROWS), "b": (lambda v: -v["w"], [])}
        variables = {"w": 2.0, "u": 3.0}
        loaded = reloaded(None, functions=functions, variables=variables, output_spec={"a": [0]})
        np.testing.assert_array_equal(loaded.a(X), 2 * X)
        self.assertEqual((loaded.b(), list(loaded.variables)), (-2, ["w"]))

    def test_methods_of_an_equinox_module(self):
        class Scale(equinox.Module):
            w: jax.Array

            def up(self, x):
                return x * self.w

        model = Scale(jnp.float32(2))
        loaded = reloaded(model, functions={"up": ROWS, "again": (model.up, ROWS)})
        np.testing.assert_array_equal(loaded.again(loaded.up(X)), 4 * X)
        self.assertEqual(list(loaded.variables), ["w"])

    @parameterized.parameters(
        ({"functions": {"nothing": ROWS}}, "Coder has no such method"),
        ({"functions": {"../up": ROWS}}, "names that a Python method could have"),
        ({"functions": {"eval": ROWS}}, "keeps the name 'eval'"),
        ({"functions": {"encode": ROWS, "Encode": ROWS}}, "two letter cases"),
        ({"functions": {"other": (Coder(), ROWS)}}, "not part of the model"),
        ({"functions": {"encode": ROWS, "encoder": ROWS}, "constraints": ["t <= 3"]}, "'t <= 3'"),
        ({"functions": {"encode": ROWS, "encoder": ROWS}, "output_spec": [0]}, "must be a dict"),
        ({"input_spec": ROWS, "state": nnx.Cache}, "none of the model's arrays"),
    )
    def test_refuses(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            reloaded(Coder(), **options)

    def test_every_tool_selects_a_function(self):
        path, out = coder_bundle().name, pathlib.Path(self.create_tempdir())
        tools = {
            "load_program": lambda **k: jaxdist.load_program(path, **k).inputs,
            "summarize": lambda **k: inspection.summarize(path, cost=False, **k).inputs,
            "random_feeds": lambda **k: list(inspection.random_feeds(path, **k)),
            "convert": lambda **k: inspection.convert(path, out / "a.mlir", **k).read_text(),
            "draw": lambda **k: inspection.draw(path, out / "a.dot", **k).read_text(),
            "write_logs": lambda **k: inspection.write_logs(path, out, **k)[1].read_text(),
        }
        for name, tool in tools.items():
            with self.subTest(name):
                self.assertRegex(str(tool(function="decoder")), r"\bcode\b")
                with self.assertRaisesRegex(ValueError, "several functions.*--function=NAME"):
                    tool()
        found = inspection.run(path, [X], function="encode").outputs["output"]
        np.testing.assert_allclose(found, Coder().encode(X), atol=1e-6)
        checked = [inspection.check(path, function=name).checked for name in (None, "encode")]
        self.assertEqual(checked, [4, 2])
        self.assertEqual(inspection.compare(path, path, function="encode").checked, 2)

    @parameterized.parameters(
        (["inspect", "--nocost"], 0, "(?s)Function encode.*Function decoder.*n <= 3"),
        (["inspect", "--nocost", "--json", "--function=decoder"], 0, '"name": "code"'),
        (["inspect", "--function=decode"], 2, "no function 'decode'.*'decoder'"),
        (["check", "--function=encode"], 0, "Checked 2 weights"),
    )
    def test_commands_select_a_function(self, argv, status, pattern):
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            self.assertEqual(main.run([*argv, coder_bundle().name]), status)
        self.assertRegex(text.getvalue(), pattern)


class StateTest(parameterized.TestCase):
    def test_the_cache_of_flax_is_refused_unless_it_is_carried(self):
        spec, model = [InputSpec([1, 1, 8])], attention()
        with self.assertRaisesRegex(ValueError, "'cache_index', 'cached_key', 'cached_value'"):
            reloaded(model, spec)
        loaded = reloaded(model, spec, state=nnx.Cache)
        step = nnx.jit(type(model).__call__)
        expected = [step(model, x) for x in STEPS]
        with compilations() as compiled:
            for _ in range(2):
                np.testing.assert_allclose([loaded(x) for x in STEPS], expected, atol=1e-5)
                loaded.reset()
        self.assertLen(compiled, 1)

    def test_the_cache_of_linen(self):
        class Decoder(linen.Module):
            @linen.compact
            def step(self, token):
                total = self.variable("cache", "total", jnp.zeros, (1, 1, 8))
                total.value += token
                return total.value

        variables = {"cache": {"total": np.zeros((1, 1, 8), np.float32)}}
        functions = {"step": [InputSpec([1, 1, 8])]}
        loaded = reloaded(Decoder(), functions=functions, variables=variables, state="cache")
        found = [loaded.step(token=x) for x in STEPS]
        np.testing.assert_allclose(found, STEPS.cumsum(0), atol=1e-6)

    def test_a_stream_is_refused_unless_it_is_carried(self):
        model = Noisy()
        with self.assertRaisesRegex(ValueError, "rngs.default.count.*state=nnx.RngState"):
            reloaded(model, ROWS)
        loaded = reloaded(model, ROWS, state=nnx.RngState, platforms=["cpu"])
        for _ in range(2):
            np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)

    def test_functions_share_state_which_a_new_bundle_keeps(self):
        functions = {"add": ROWS, "start": ROWS, "read": []}
        with self.assertRaisesRegex(ValueError, r"arrays \['total'\]"):
            reloaded(Tally(), functions={"start": ROWS, "read": []})
        first = reloaded(Tally(), functions=functions, state=nnx.Cache, platforms=["cpu"])
        for loaded in (reloaded(first, platforms=["cpu"]), first):
            before = loaded.variables
            loaded.start(X)
            seen = loaded.add(X)
            loaded.add(X)
            np.testing.assert_allclose(loaded.read(), X[0] + 2 * X.sum(0), atol=1e-6)
            np.testing.assert_allclose(seen, X[0] + X.sum(0), atol=1e-6)
            self.assertEqual(
                jax.tree.map(np.ndarray.tolist, jax.device_get(dict(before))), {"total": [1] * 4}
            )
            self.assertEmpty(before.parameter_names)

    def test_state_passes_through_jit_only_by_apply(self):
        loaded = reloaded(Tally().add, ROWS, state=["total", "calls"])
        with self.assertRaisesRegex(TypeError, r"uses state.*\.apply"):
            jax.jit(lambda: loaded(X))()
        with self.assertRaisesRegex(ValueError, "Input 'x'"):
            loaded(X[:2])
        variables = loaded.variables
        for _ in range(2):
            total, variables = jax.jit(loaded.apply)(variables, X)
        np.testing.assert_allclose(total, 1 + 2 * X.sum(0), atol=1e-6)
        self.assertEqual((variables["calls"], loaded.variables["calls"]), (2, 0))
        np.testing.assert_allclose(loaded(X), 1 + X.sum(0), atol=1e-6)

    @parameterized.named_parameters(
        ("jit", lambda f, m: nnx.jit(f)(m)),
        ("one_branch", lambda f, m: nnx.cond(True, lambda m: m.read(), f, m)),
        ("loop", lambda f, m: nnx.while_loop(lambda _: False, lambda m: (f(m), m)[1], m).read()),
        ("scan", lambda f, m: nnx.scan(lambda m: (m, f(m)), in_axes=nnx.Carry, length=2)(m)[1]),
    )
    def test_a_change_inside_a_transform_is_seen(self, transform):
        with self.assertRaisesRegex(ValueError, r"arrays .*'total'\]"):
            reloaded(Tally(), functions={"f": (lambda m: transform(lambda m: m.add(X), m), [])})

    def test_a_plain_dict_that_is_changed(self):
        def fn(variables, x):
            variables["seen"] = variables["seen"] + x
            return variables["seen"]

        with self.assertRaisesRegex(ValueError, r"arrays \['seen'\]"):
            reloaded(fn, ROWS, variables={"seen": X})
        with self.assertRaisesRegex(ValueError, r"'seen' from float32\[4\] to float32\[3,4\]"):
            reloaded(fn, ROWS, variables={"seen": X[0]}, state="seen")

    def test_changes_that_no_result_shows_need_no_state_and_unread_arrays_stay_behind(self):
        class Layers(nnx.Module):
            def __init__(self):
                make = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)), out_axes=1)
                self.stack = make(jax.random.split(jax.random.key(0), 2))
                self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1234))
                self.queue = nnx.Variable(X)  # Rows that it was trained on.

            def __call__(self, x):
                self.queue[...] = x
                self.seen = nnx.Intermediate(x)
                self.drop.rngs()
                apply = nnx.remat(lambda h, layer: layer(h))
                x = nnx.scan(apply, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(x, self.stack)
                x = nnx.cond(True, nnx.remat(lambda m, h: m.drop(h)), lambda m, h: -h, self, x)
                return nnx.jit(nnx.remat(lambda m, h: h + m.stack.bias[:, 0]))(self, x)

        model = Layers()
        loaded = reloaded(model, ROWS, platforms=["cpu"])
        self.assertEqual(list(loaded.variables), ["stack.bias", "stack.kernel"])
        first, second = np.asarray(model.stack.kernel[...]).swapaxes(0, 1)
        np.testing.assert_allclose(loaded(X), X @ first @ second, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
