"""Gives the tests and the docstring examples eight CPU devices."""

import os

import jax
from absl import flags

# The tests spend most of their time compiling. `XLA_FLAGS= make test` compiles as users do.
_QUICK = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    _QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # The commands would fill the user's cache.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_platforms", os.environ.get("TEST_PLATFORMS", "cpu"))
flags.FLAGS.mark_as_parsed()  # absltest's temporary folders read flags that pytest never parses.
