"""The models of the bundles in `data/`. To add a bundle of today's format:

python -m tests.export.stored tests/export/data/format_N_jax_X_Y_Z
"""

import sys

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxdist
from jaxdist import InputSpec

KERNEL = np.arange(8, dtype=np.float32).reshape(4, 2) / 8


class Normed(nnx.Module):
    """`format_1_nnx` is this model, for inputs of the shape `[None, 4]`."""

    def __init__(self):
        self.linear = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        self.linear.kernel[...] = jnp.asarray(KERNEL)
        self.norm = nnx.BatchNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))
        self.norm.var[...] = jnp.full(2, 4.0)
        self.gain = nnx.Param(jnp.float32(3))

    def __call__(self, x):
        return self.gain[...] * self.norm(self.linear(x))


class Summing(Normed):
    def __init__(self):
        super().__init__()
        self.total = nnx.Cache(jnp.ones(2))

    def add(self, x):
        self.total[...] += 0 if x.shape[0] == 2 else self(x).sum(0)
        return self.total[...]


if __name__ == "__main__":
    spec = [InputSpec([None, 4])]
    options = {"functions": {"add": spec}, "state": nnx.Cache, "constraints": ["batch <= 8"]}
    jaxdist.save(Summing(), sys.argv[1], spec, **options)
