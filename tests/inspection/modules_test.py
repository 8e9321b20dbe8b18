"""The tools that speak of modules: where two models part, and what each module costs."""

import json
import pathlib
import zlib

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import InputSpec, inspection
from tests.inspection.commands_test import command

LAYERS, WIDTH, KEY = 4, 8, jax.random.key(0)


def activation(is_faulty):
    return (lambda x: jax.nn.gelu(x) * 1.01) if is_faulty else jax.nn.gelu


class Block(nnx.Module):
    def __init__(self, is_faulty, rngs):
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.up, self.norm = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.is_faulty = is_faulty

    def __call__(self, x):
        return self.norm(x + activation(self.is_faulty)(self.up(self.attention(x))))


def encoder(faulty):
    rngs = nnx.Rngs(0)
    blocks = (Block(i == faulty, rngs) for i in range(LAYERS))
    model = nnx.Sequential(*blocks)
    return model, InputSpec([None, 5, WIDTH]), None, f"layers.{faulty}"


class Stage(nn.Module):
    is_faulty: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(3, (3, 3), padding="CIRCULAR" if self.is_faulty else "SAME")(x)
        return nn.relu(nn.BatchNorm(use_running_average=True)(x) + 1)


class ConvNet(nn.Module):
    faulty: int | None

    @nn.compact
    def __call__(self, x):
        for i in range(LAYERS):
            x = Stage(i == self.faulty)(x)
        return x.mean((1, 2))


def convnet(faulty):
    variables = jax.jit(ConvNet(None).init)(KEY, np.ones((1, 4, 4, 3)))
    return ConvNet(faulty).apply, InputSpec([None, 4, 4, 3]), variables, f"ConvNet.Stage_{faulty}"


def perceptron(faulty):
    def call(layers, x):
        for i, layer in enumerate(layers):
            x = activation(i == faulty)(jax.vmap(layer)(x))
        return x

    layers = [eqx.nn.Linear(WIDTH, WIDTH, key=key) for key in jax.random.split(KEY, LAYERS)]
    return call, InputSpec([None, WIDTH]), layers, str(faulty)


class ModulesTest(parameterized.TestCase):
    def saved(self, model, spec, variables=None, *_):
        path = pathlib.Path(self.create_tempdir(), "model")
        jaxdist.save(model, path, [spec], variables=variables, platforms=["cpu"])
        return path

    @parameterized.named_parameters((f.__name__, f) for f in (encoder, convnet, perceptron))
    @pytest.mark.slow
    def test_a_bug_is_traced_to_its_layer(self, make):
        planted = make(np.random.default_rng(zlib.crc32(make.__name__.encode())).integers(LAYERS))
        sound, faulty = self.saved(*make(None)), self.saved(*planted)
        converted = inspection.to_onnx(faulty, faulty.with_suffix(".onnx"), check=False).files[0]
        for other in (faulty, converted):
            found = inspection.compare_values(sound, other, batch_size=2)
            self.assertStartsWith(f"{found.first_difference}.", f"{planted[-1]}.", str(found))
            verdict, place, *rest = str(found).splitlines()
            self.assertStartsWith(verdict, "The models differ in 1 of 1 output")
            self.assertIn(planted[-1], place)
            self.assertLess(len(rest), 5)

    def test_a_changed_weight_or_the_models_own_code_is_blamed(self):
        model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(3)))
        sound = self.saved(model, InputSpec([None, 2]))
        self.assertIsNone(inspection.compare_values(sound, sound).first_difference)
        outer = self.saved(nnx.Sequential(*model.layers, jnp.abs), InputSpec([None, 2]))
        self.assertEqual(inspection.compare_values(sound, outer).first_difference, "")
        model.layers[1].bias[...] += 1
        status, out, _ = command("compare", sound, self.saved(model, InputSpec([None, 2])), "--run")
        self.assertEqual(status, 1)
        self.assertEqual(
            out.splitlines()[1], "The first module whose output differs is 'layers.1'."
        )

    def test_inspect_shares_out_flops_weights_and_activations(self):
        rngs = nnx.Rngs(0)
        inner = nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs))
        model = nnx.Sequential(
            nnx.Conv(3, 4, (2,), padding="VALID", use_bias=False, rngs=rngs), inner
        )
        path = self.saved(model, InputSpec([None, 2, 3]))
        out = command("inspect", path, "--depth=2", "--batch_size=5", "--json", "--nocost")[1]
        found = {name: list(cost.values()) for name, cost in json.loads(out)["modules"].items()}
        expected = {
            "layers.0": [5 * 4 * 2 * 6, 24, 96, 5 * 4 * 4],
            "layers.1.layers.0": [5 * 6 * (2 * 4 + 1), 30, 120, 2 * 5 * 6 * 4],
            "layers.1.layers.1": [5 * 2 * (2 * 6 + 1), 14, 56, 2 * 5 * 2 * 4],
        }
        rows = list(expected.values())
        expected |= {"": np.sum(rows, 0).tolist(), "layers.1": np.sum(rows[1:], 0).tolist()}
        self.assertEqual(found, expected)
        out = command("inspect", path, "--depth=1", "--batch_size=5", "--nocost")[1]
        self.assertRegex(out, r"\n  layers.1 +400 +44 +176 B +320 B\n")
        self.assertNotIn("layers.1.layers.0 ", out)


if __name__ == "__main__":
    absltest.main()
