"""Gives the tests and the docstring examples eight CPU devices."""

import jax
from absl import flags

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_platforms", "cpu")
flags.FLAGS.mark_as_parsed()  # absltest's temporary folders read flags that pytest never parses.
