"""Finds the source line that an equation came from."""

import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxdist.jaxprs._walk import opened

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXDIST = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRACERS = (_JAXDIST + "steps", _JAXDIST + "states")  # What lies beyond them is not traced.
_WRAPPERS = (_JAXDIST + "program", _JAXDIST + "training", _JAXDIST + "jaxprs")


def is_from_jax(jaxpr: Any) -> bool:
    """Whether this is the trace of one of JAX's own functions."""
    return (opened(jaxpr)[0].debug_info.func_filename or "").startswith(_JAX)


def describe(eqn: core.JaxprEqn, what: str) -> str:
    """Says that an operation does `what`, with the user's line and the layer that it called."""
    name, (layer, line) = str(eqn.params.get("name", eqn.primitive.name)).strip("_"), _caller(eqn)
    return f"`{name}`{layer and f' in {layer}'} {what}{line and f', at {line}'}"


def line_of(path: Sequence[core.JaxprEqn]) -> str:
    """Returns the user's line, or else a library's function, for an equation in its callers."""
    # The lines inside one of JAX's own functions are those of whoever called it first.
    ends = (i + 1 for i, eqn in enumerate(path[:-1]) if _calls_jax(eqn))
    found = [_caller(eqn) for eqn in reversed(path[: next(ends, len(path))])]
    return next(filter(None, [*(line for _, line in found), *(layer for layer, _ in found)]), "")


def _calls_jax(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and is_from_jax(eqn.params["jaxpr"])


def _caller(eqn: core.JaxprEqn) -> tuple[str, str]:
    """Returns the library's layer and the user's line that made an equation, or empty strings."""
    libraries = [sys.modules.get(library) for library in ("flax", "optax", "equinox")]
    folders = tuple(library.__path__[0] + os.sep for library in libraries if library)
    stdlib, layer = sysconfig.get_path("stdlib"), ""
    for frame in getattr(eqn.source_info.traceback, "frames", []):
        path = frame.file_name
        if path.startswith(folders):
            is_layer = frame.function_name.endswith(".__call__") or "optax" in path
            layer = layer or is_layer * frame.function_name.removesuffix(".__call__")
        elif path.startswith(_TRACERS):
            break
        elif not (path.startswith((_JAX, *_WRAPPERS)) or os.path.dirname(path) == stdlib):
            return layer, f"{path}:{frame.line_num}"
    return layer, ""
