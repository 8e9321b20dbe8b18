"""The patterns fire for each library's layers, stay still on near misses, and change no value."""

import collections
import pathlib

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from absl.testing import absltest, parameterized
from flax import nnx
from jax import lax
from jax.scipy.special import erf, erfc
from onnxruntime import quantization

from jaxdist import InputSpec, Program, _names
from jaxdist.export.onnx import write

WIDTH = 8
KEY = jax.random.key(0)
TOKENS, IMAGES = (2, WIDTH, WIDTH), (2, 7, 6, 3)  # A square shows a mix-up of axes.
SPECS = {TOKENS: InputSpec([None, "t", WIDTH]), IMAGES: InputSpec([None, "h", "w", 3])}
RNG = np.random.default_rng(0)
MATRICES = RNG.normal(size=(3, WIDTH, WIDTH)).astype(np.float32) / 3
KERNEL = RNG.normal(size=(3, 3, 3, 6)).astype(np.float32)


def visible(x):
    return x[:, None, None, :, 0] > 0


def nnx_block():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
    layers = [attention, nnx.LayerNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)]

    def call(m, x):
        x = m[1](x + m[0](x, mask=visible(x)))
        return nnx.gelu(x) + nnx.gelu(m[2](x), approximate=False)

    return call, nnx.List(layers)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(2)(x, mask=visible(x))
        x = nn.RMSNorm()(nn.LayerNorm(use_fast_variance=False)(x))
        return nn.gelu(-x) + nn.gelu(x, approximate=False)


def linen_block():
    return LinenBlock().apply, jax.eval_shape(LinenBlock().init, KEY, np.ones(TOKENS, "f"))


def equinox_block():
    def call(m, x):
        x += m[0](x, x, x, mask=jnp.broadcast_to(x[:, 0] > 0, (x.shape[0],) * 2))
        x = jax.vmap(m[2])(jax.vmap(m[1])(x))
        return jax.nn.gelu(-x) + jax.nn.gelu(x, approximate=False)

    attention = eqx.nn.MultiheadAttention(2, WIDTH, key=KEY, inference=True)
    layers = attention, eqx.nn.LayerNorm(WIDTH), eqx.nn.RMSNorm(WIDTH, use_bias=False)
    return lambda m, x: jax.vmap(lambda row: call(m, row))(x), layers


def jax_block():
    def call(w, x):
        heads = [(x @ w[name]).reshape(*x.shape[:2], 2, -1) for name in "qkv"]
        x += jax.nn.dot_product_attention(*heads, mask=visible(x)).reshape(x.shape) @ w["o"]
        x = jax.nn.standardize(x) * w["scale"] + w["bias"]
        x = w["scale"] * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)
        exact, x = x * (1 + erf(x / 2**0.5)) * 0.5, -x
        return exact + 0.5 * x * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))

    return call, dict.fromkeys("qkvo", MATRICES[0]) | dict.fromkeys(
        ["scale", "bias"], MATRICES[0, 0]
    )


def pooled(x):
    return nnx.max_pool(jax.nn.relu(x), (3, 3), (2, 2), "SAME")


def nnx_stem():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
    layers = nnx.Conv(3, 4, (3, 3), 2, rngs=rngs), norm, pooled, nnx.Conv(4, 4, (3, 3), rngs=rngs)
    return lambda m, x: m(x).mean((1, 2)), nnx.Sequential(*layers)


def linen_stem():
    layers = nn.Conv(4, (3, 3), 2), nn.BatchNorm(True), pooled, nn.Conv(4, (3, 3))
    net = nn.Sequential(layers)
    return lambda v, x: net.apply(v, x).mean((1, 2)), jax.eval_shape(net.init, KEY, np.ones(IMAGES))


def equinox_stem():
    def call(m, x):
        x = (m["first"](x.transpose(2, 0, 1)) - m["mean"]) / jnp.sqrt(m["var"] + 1e-5)
        return m["second"](eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.relu(x))).mean((1, 2))

    first, second = (eqx.nn.Conv2d(n, 4, 3, padding=1, key=KEY) for n in (3, 4))
    layers = {"first": first, "second": second} | dict.fromkeys(["mean", "var"], np.ones((4, 1, 1)))
    return lambda m, x: jax.vmap(lambda image: call(m, image))(x), layers


def normed(x, centre=None, spread=None, axis=-1):
    centre = x.mean(axis, keepdims=True) if centre is None else centre
    spread = x.var(axis, keepdims=True) if spread is None else spread
    return (x - centre) * lax.rsqrt(spread + 1e-3)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def powers(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


def attended(x, fill=-np.inf, keys=None):
    scores = x @ MATRICES[0] @ (x if keys is None else keys).mT
    return jax.nn.softmax(jnp.where(visible(x)[:, 0], scores, fill)) @ x


def conv(x, padding=((1, 1), (1, 1)), stride=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, KERNEL, (stride,) * 2, padding, dimension_numbers=numbers)


# An operator that a pattern makes, a function that it is made for, and ones that are nearly that.
NEAR_MISSES = {
    "Softmax": (
        lambda x: powers(x) / powers(x).sum(-1, keepdims=True),
        lambda x: powers(x) / powers(x).sum(1, keepdims=True),
        lambda x: powers(x) / powers(x).sum(-1)[:, None],
        lambda x: powers(x) / (powers(x).sum(-1, keepdims=True) + 1),
        lambda x: powers(x) / powers(2 * x).sum(-1, keepdims=True),
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
        lambda x: (y := jnp.exp(x - x.mT.max(-1, keepdims=True))) / y.sum(-1, keepdims=True),
        lambda x: (y := jnp.exp(x - x.max(-1)[:, None])) / y.sum(-1, keepdims=True),
        lambda x: powers(x) / powers(x).sum(-1, keepdims=True, where=x > 0),
        lambda x: powers(y := jnp.where(x > 0, x, -1)) / powers(y).sum(2, where=x > 0)[..., None],
    ),
    "LogSoftmax": (
        jax.nn.log_softmax,
        lambda x: x - jnp.log(powers(x).sum(-1, keepdims=True)),
    ),
    "LayerNormalization": (
        normed,
        lambda x: normed(x, axis=1),
        lambda x: normed(x, centre=mean(x, 1)),
        lambda x: normed(x, centre=x.mean(-1)[:, None]),
        lambda x: normed(x, spread=x.var(-1, keepdims=True, ddof=1)),
        lambda x: normed(x, spread=mean(x * x) - mean(x / 2) ** 2),
        lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 1e-3),
    ),
    "Pow": (  # RMS norm, and then GELU with tanh.
        lambda x: x * lax.rsqrt(mean(x * x) + 1e-3),
        lambda x: x * lax.rsqrt(mean(x * x, 1) + 1e-3),
        lambda x: x * lax.rsqrt(mean(x * abs(x)) ** 2 + 1e-3),
        lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.0447 * x * x * x))),
        lambda x: 0.5 * x * (1 + jnp.tanh(0.8 * (x + 0.044715 * x * x * x))),
    ),
    "Erf": (
        lambda x: 0.5 * x * erfc(-x / 2**0.5),
        lambda x: 0.5 * x * erfc(x / 2**0.5),
        lambda x: 0.5 * x * erfc(-x / 1.414),
        lambda x: 0.5 * x[::-1] * erfc(-x / 2**0.5),
        lambda x: 0.5 * x * jnp.where((z := -x / 2**0.5) < 7, erfc(z), 1e-3),
    ),
    "Sigmoid": (jax.nn.silu, jax.nn.sigmoid, lambda x: x / (2 + jnp.exp(-x))),
    "Relu": (jax.nn.relu, lambda x: jnp.maximum(x, 1e-3), lambda x: jnp.maximum(x.astype(int), 0)),
    "Clip": (jax.nn.relu6, lambda x: jnp.minimum(jax.nn.relu(x), -1)),
    "HardSigmoid": (jax.nn.hard_swish, lambda x: jax.nn.relu6(x + 2) / 6),
    "LeakyRelu": (
        jax.nn.leaky_relu,
        lambda x: jnp.where(x >= 1, x, 0.1 * x),
        lambda x: jnp.where(x >= 0, x, 0.1 * x[::-1]),
    ),
    "ReduceMean": (lambda x: x.mean(1), lambda x: x.sum(1) / x.shape[0], lambda x: x.sum(2) / 7),
    "Gemm": (
        lambda x: x[0] @ MATRICES[0] + MATRICES[1, 0],
        lambda x: x @ MATRICES[0] + MATRICES[1, 0],
        lambda x: x[0] @ MATRICES[1] + x[0, 0],
    ),
    "Sum": (lambda x: normed(x + x[::-1]), lambda x: normed(x + MATRICES[0, 0])),
}


class PatternsTest(parameterized.TestCase):
    def converted(self, fn, shape=TOKENS, model=None, x=None, constraints=()):
        """Returns the file, having compared its results with JAX's. Weights get random values."""
        rng = np.random.default_rng(1)
        skeleton, arrays = _names.split(model)
        arrays = {name: rng.uniform(0.1, 1, a.shape).astype("f") for name, a in arrays.items()}

        def call(variables, x):
            return fn(x) if model is None else fn(skeleton.merge(variables), x)

        path = pathlib.Path(self.create_tempdir(), "model.onnx")
        program = Program.trace(call, SPECS[shape], variables=arrays, constraints=constraints)
        write(program, arrays, path)
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(path.with_name("fused.onnx"))
        options.log_severity_level = 3
        x = rng.normal(size=shape).astype(np.float32) if x is None else x
        found = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
        for ours, theirs in zip(found, jax.tree.leaves(jax.jit(call)(arrays, x)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
        return path

    def operators(self, path):
        return collections.Counter(node.op_type for node in onnx.load(path).graph.node)

    def assert_counts(self, path, **expected):
        found = self.operators(path)
        self.assertEqual({kind: found[kind] for kind in expected}, expected, str(found))

    @parameterized.named_parameters(
        (make.__name__, make) for make in (nnx_block, linen_block, equinox_block, jax_block)
    )
    def test_a_transformer_block_is_fused_and_all_its_weights_quantize(self, make):
        call, model = make()
        path = self.converted(call, model=model)
        self.assert_counts(path, Softmax=1, LayerNormalization=1, Exp=0)
        fused = path.with_name("fused.onnx")
        self.assert_counts(fused, Gelu=1, FastGelu=1, SimplifiedLayerNormalization=1)
        self.assert_counts(fused, FusedMatMul=2, Transpose=2)
        quantization.quantize_dynamic(path, fused)
        self.assert_counts(fused, MatMulInteger=4, MatMul=2, SkipLayerNormalization=0)

    @parameterized.named_parameters(
        (make.__name__, make) for make in (nnx_stem, linen_stem, equinox_stem)
    )
    def test_a_convolution_takes_in_its_batch_norm_and_keeps_its_layout(self, make):
        call, model = make()
        path = self.converted(call, IMAGES, model)
        kinds = [node.op_type for node in onnx.load(path).graph.node]
        kinds = kinds[kinds.index("Transpose") :]
        self.assertEqual(kinds, ["Transpose", "Conv", "Relu", "MaxPool", "Conv", "ReduceMean"])

    @parameterized.named_parameters(
        ("no_mask", lambda q: jax.nn.dot_product_attention(q, q, q)),
        ("grouped", lambda q: jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:])),
        ("mapped", jax.vmap(jax.nn.softmax, 2)),
        ("where", lambda q: jax.nn.softmax(q, where=q > 0)),
    )
    def test_a_softmax_is_found_in_any_layout(self, fn):
        path = self.converted(lambda x: jax.nn.gelu(fn(x.reshape(*x.shape[:2], 4, 2))))
        self.assert_counts(path.with_name("fused.onnx"), Softmax=1, Exp=0, FastGelu=1)

    @parameterized.parameters((WIDTH, 0), (WIDTH - 1, 1))
    def test_positions_are_tested_only_if_they_may_leave_their_table(self, rows, tests):
        def fn(x):
            return x + jnp.take(MATRICES[0, :rows], jnp.arange(x.shape[1]), axis=0)

        self.assert_counts(self.converted(fn, constraints=[f"t <= {WIDTH}"]), Min=tests)

    @parameterized.named_parameters((kind, kind) for kind in NEAR_MISSES)
    def test_a_near_miss_is_left_alone(self, kind):
        hit, *misses = NEAR_MISSES[kind]
        spec = InputSpec([None, WIDTH, WIDTH]) if "max" in kind or "Norm" in kind else SPECS[TOKENS]
        with absltest.mock.patch.dict(SPECS, {TOKENS: spec}):
            self.assert_counts(self.converted(hit), **{kind: 1})
            self.assert_counts(self.converted(lambda x: [f(x) for f in misses]), **{kind: 0})

    def test_a_scale_or_bias_of_another_shape_stays_outside_the_norm(self):
        def fn(x):
            return normed(x) * MATRICES[0, :2, :1, None] + MATRICES[0, 0], normed(-x) + 2

        with absltest.mock.patch.dict(SPECS, {TOKENS: InputSpec([2, "t", WIDTH])}):
            nodes = onnx.load(self.converted(fn)).graph.node
        self.assertEqual([len(n.input) for n in nodes if n.op_type == "LayerNormalization"], [2, 2])

    def test_a_mask_is_added_only_where_that_hides_no_less_than_selecting(self):
        x = np.random.default_rng(0).normal(size=TOKENS).astype(np.float32)
        x[0, :, 0], x[1, 3] = -1, 0  # One text is masked whole, and one key has no direction.
        unit = lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)  # noqa: E731
        for fn, adds in (
            (lambda x: attended(x, np.finfo("f").min), True),
            (lambda x: attended(x, -1e4), False),
            (lambda x: attended(x, -1e30, unit(x)), False),
        ):
            nodes = onnx.load(self.converted(fn, x=x)).graph.node
            (softmax,) = (node for node in nodes if node.op_type == "Softmax")
            (maker,) = (node for node in nodes if node.output[0] == softmax.input[0])
            self.assertEqual(maker.op_type, "Add" if adds else "Where")

    def test_heads_of_other_tokens_or_with_a_bias_by_position_stay_batch_major(self):
        def scores(x, y, bias=0):
            q, k = (z.reshape(2, WIDTH, 2, 4) for z in (x @ MATRICES[0], y @ MATRICES[1] + bias))
            return jnp.einsum("bqhd,bkhd->bhqk", q, k)

        with absltest.mock.patch.dict(SPECS, {TOKENS: InputSpec(TOKENS)}):
            path = self.converted(lambda x: (scores(x, -x), scores(abs(x), abs(x), MATRICES[2])))
        self.assert_counts(path, Transpose=4)

    def test_products_keep_their_values_where_a_move_or_scale_does_not_fit(self):
        def fn(x):
            heads = (x @ MATRICES[0]).reshape(*x.shape[:2], 4, 2)
            scores = jnp.einsum("bqhd,bkhd->bhqk", 3 / heads, heads * MATRICES[1, 0, :2])
            rows = jnp.where(x > 0, jnp.asarray(MATRICES[0])[x[..., 0].astype(int)], 7)
            return heads + MATRICES[1, :4, :1], scores.mT + 2, x.mT @ x, rows

        self.assert_counts(self.converted(fn), MatMul=3)

    def test_only_what_differs_by_channel_folds_into_a_convolution(self):
        along_width, zeros = MATRICES[0, :6, :1], np.float32([0, 1, 2, 3, 4, 5])

        def fn(x):
            shared = conv(x + 4)
            misses = conv(x) * along_width, 2 / conv(x + 1), 2 - conv(x + 2), conv(x + 3) / zeros
            return misses, shared, shared * zeros

        with absltest.mock.patch.dict(SPECS, {IMAGES: InputSpec([None, "h", 6, 3])}):
            self.assert_counts(self.converted(fn, IMAGES), Conv=5, Mul=2, Div=2)

    def test_the_layout_passes_through_slices_pads_and_joins(self):
        def fn(x):
            y = conv(x)
            y = jnp.concatenate([y[..., :2], y[..., 3:4]], 3)
            y = jnp.pad(
                y * jax.nn.sigmoid(y.mean((1, 2)))[:, None, None], [(0, 0), (1, 2), (0, 1), (0, 0)]
            )
            return conv(y).sum(1)

        self.assert_counts(self.converted(fn, IMAGES), Transpose=2)

    def test_other_padding_and_a_masked_pool_keep_their_guards(self):
        def fn(x):
            masked = pooled(x), nnx.max_pool(jnp.where(x[..., :1] > 1, conv(x), -np.inf), (2, 2))
            return conv(x, "SAME_LOWER", 2), masked

        nodes = onnx.load(self.converted(fn, IMAGES)).graph.node
        self.assertLen([node for node in nodes if node.op_type == "Log"], 2)
        (convolution,) = (
            n for n in nodes if n.op_type == "Conv" and [2, 2] in [a.ints for a in n.attribute]
        )
        self.assertNotIn("auto_pad", [attribute.name for attribute in convolution.attribute])

    def test_sizes_round_as_in_python(self):
        def fn(x):
            batch, length, _ = x.shape
            sizes = (3 - length) // 2, (3 - length) % 4, length // batch, -(-length // 3)
            truncated = lax.div(jnp.array(3 - length), 2)
            return jnp.array(sizes), truncated, jnp.array(length) * 2**30 // 7, x[:, ::3]

        self.converted(fn)


if __name__ == "__main__":
    absltest.main()
