"""Puts module paths into the name stack while tracing, and reads them back from operations."""

import contextlib
import contextvars
import functools
import inspect
import re
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxdist import _names

_PATCHING = threading.RLock()  # Methods are wrapped on their classes, which all threads share.
_SCOPES: contextvars.ContextVar[dict[int, tuple[Any, str]] | None] = contextvars.ContextVar(
    "jaxdist_module_scopes", default=None
)
_WRAPPED = re.compile(r"(\w+)\((.*)\)")
_TRANSFORMS = ("jvp", "transpose", "vmap")
_JAX_SCOPE = re.compile(
    r"branch_\d+_fun|closed_call|checkpoint|rematted_computation|shard_map|call_exported"
    r"|custom_(jvp|vjp|vmap)_call|body_pred|.*->.*|"
)


def _submodules(model: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    nnx = sys.modules["flax.nnx"]
    return ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module))


def _scope_of(module: Any, scopes: dict[int, tuple[Any, str]]) -> str:
    if id(module) not in scopes:
        # A copy made by a transform such as `nnx.scan`. Its path is lost, so its class stands in.
        for path, child in _submodules(module):
            start = max((i for i, key in enumerate(path) if isinstance(key, str)), default=0)
            name = ".".join(map(str, path[start:])) or type(module).__name__
            scopes.setdefault(id(child), (child, urllib.parse.quote(name, safe="")))
    return scopes[id(module)][1]


def _scoped(method: Any) -> Callable[..., Any]:
    @functools.wraps(method, updated=())
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scopes = _SCOPES.get()
        scope = _scope_of(self, scopes) if scopes is not None else ""
        with jax.named_scope(scope) if scope else contextlib.nullcontext():
            return method.__get__(self, type(self))(*args, **kwargs)

    return wrapper


def _methods(cls: type) -> Iterator[tuple[str, Any]]:
    for name, method in list(vars(cls).items()):
        if name == "__call__":
            if hasattr(method, "__get__"):
                yield name, method
        elif inspect.isfunction(method) and not name.startswith("_"):
            yield name, method


@contextlib.contextmanager
def module_scopes(model: Any) -> Iterator[None]:
    """Makes the operations traced inside carry the paths of `model`'s NNX submodules.

    Linen names its own operations, so for other models this does nothing. The model is unchanged.

    Args:
        model: An NNX module, or a pytree that holds some. These very objects must be called.
    """
    if not _names.modules(model):
        yield
        return
    scopes = {}
    for path, module in _submodules(model):
        quoted = urllib.parse.quote(".".join(map(str, path)), safe="")
        scopes[id(module)] = module, f"module({quoted})" if path else ""
    nnx = sys.modules["flax.nnx"]
    framework = {*nnx.Module.__mro__, *nnx.List.__mro__, *nnx.Dict.__mro__}
    classes = {cls for module, _ in scopes.values() for cls in type(module).__mro__}
    with _PATCHING, contextlib.ExitStack() as stack:
        for cls in classes - framework:
            if issubclass(cls, nnx.Module):
                for name, method in _methods(cls):
                    setattr(cls, name, _scoped(method))
                    stack.callback(setattr, cls, name, method)
        stack.callback(_SCOPES.reset, _SCOPES.set({**(_SCOPES.get() or {}), **scopes}))
        yield


@functools.lru_cache(maxsize=4096)
def levels(module: str) -> tuple[str, ...]:
    """Splits a module path. An index belongs to its list, so `blocks.3` is one level."""
    found: list[str] = []
    for part in filter(None, module.split(".")):
        if part.isdigit() and found:
            found[-1] += f".{part}"
        else:
            found.append(part)
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def enter(outer: tuple[str, ...], name_stack: str) -> tuple[tuple[str, ...], bool]:
    """Returns the module path after `name_stack`, and whether that is part of a backward pass.

    Examples:
        >>> enter((), "jit(f)/transpose(jvp(module(blocks.0)))/while/body/norm")
        (('blocks.0', 'norm'), True)
    """
    path, backward, previous = list(outer), False, ""
    parts = name_stack.split("/")
    for part, following in zip(parts, [*parts[1:], ""], strict=True):
        transformed = False
        while (wrapped := _WRAPPED.fullmatch(part)) and wrapped[1] in _TRANSFORMS:
            backward, transformed, part = backward or wrapped[1] == "transpose", True, wrapped[2]
        control = (
            part == "while"
            or (previous == "while" and part in ("body", "cond"))
            or (part == "cond" and following.startswith("branch_"))
        )
        previous = part
        if wrapped and wrapped[1] == "module":
            path = [urllib.parse.unquote(wrapped[2])]
        elif not (wrapped or control or _JAX_SCOPE.fullmatch(part)):
            if transformed and path[:1] == [part]:  # A rematerialised part repeats its whole path.
                path.clear()
            path.append(urllib.parse.unquote(part))
    return tuple(path), backward
