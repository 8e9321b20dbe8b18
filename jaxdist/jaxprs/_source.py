"""Finds the source line that an equation came from."""

import os
import sys
import sysconfig
from typing import Any

import jax
from jax.extend import core

from jaxdist.jaxprs._walk import opened

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXDIST = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_from_jax(jaxpr: Any) -> bool:
    """Whether this is the trace of one of JAX's own functions."""
    return (opened(jaxpr)[0].debug_info.func_filename or "").startswith(_JAX)


def describe(eqn: core.JaxprEqn, what: str) -> str:
    """Says that an operation does `what`, with the user's line and the layer that it called."""
    name = str(eqn.params.get("name", eqn.primitive.name)).strip("_")
    libraries = [sys.modules.get(library) for library in ("flax", "optax", "equinox")]
    folders = tuple(library.__path__[0] + os.sep for library in libraries if library)
    stdlib, layer = sysconfig.get_path("stdlib"), ""
    for frame in getattr(eqn.source_info.traceback, "frames", []):
        path = frame.file_name
        if path.startswith(folders):
            is_layer = frame.function_name.endswith(".__call__") or "optax" in path
            layer = layer or is_layer * f" in {frame.function_name.removesuffix('.__call__')}"
        elif path.startswith(_JAXDIST + "steps"):
            break
        elif not (path.startswith(_JAX) or os.path.dirname(path) == stdlib):
            return f"`{name}`{layer} {what}, at {path}:{frame.line_num}"
    return f"`{name}`{layer} {what}"
