"""Tells which of JAX's functions the user called, where an error would name only an operation."""

import importlib
import re
from collections.abc import Sequence
from typing import Any

from jaxdist.program import mlir

_PUBLIC = "numpy.linalg numpy.fft scipy.linalg scipy.special scipy.signal random nn numpy lax"


def called(calls: Sequence[str], op: Any) -> str | None:
    """Returns the outermost public function among `calls`, or else the primitive of `op`."""
    primitives = [name.rpartition("/")[2] for name in mlir.location_names(op.location)]
    for call in (*calls, *primitives[-1:]):
        name = re.sub(r"^_+|_\d+$", "", call)  # JAX numbers the copies of a function.
        for module in (*_PUBLIC.split(), "lax.linalg"):
            if callable(vars(importlib.import_module(f"jax.{module}")).get(name)):
                return f"jax.{module}.{name}"
    return None
