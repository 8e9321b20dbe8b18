"""Opens a bundle or an ONNX file as one side of a comparison."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdist.export import load
from jaxdist.inspection._parting import Boundaries, boundaries_of
from jaxdist.program import Program, Signature, Variable, bundles, is_bundle_path, local_path, mlir
from jaxdist.program.trials import Domain

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    """A model that can be run, whatever its file.

    Attributes:
        interface: A program with the model's inputs and constraints, to make feeds for.
        weight_names: Of all its weights, state included.
        weight: Reads one of them.
        run: Takes the feeds, and weights to use in place of its own. Returns the outputs by name.
        boundaries: Takes the same, and returns what goes into and out of each module.
        new_state: For each weight that a run changes, the output that is its new value.
        domain: The inputs that suit it.
        is_foreign: Whether it may fail on an integer other than 0 or 1 that indexes no known table.
        coarse: Whether it may compute with fewer digits than float32 has.
        function: The name of its function in a bundle, if that is known.
    """

    path: pathlib.Path
    interface: Program
    weight_names: Sequence[str]
    weight: Callable[[str], np.ndarray]
    run: Callable[[Mapping[str, Any], Mapping[str, Any]], Arrays]
    boundaries: Callable[[Mapping[str, Any], Mapping[str, Any]], Boundaries]
    new_state: Mapping[str, str]
    domain: Domain
    is_foreign: bool
    coarse: bool
    function: str | None

    @property
    def is_bundle(self) -> bool:
        return is_bundle_path(self.path)


def interface_of(inputs: Sequence[Variable], constraints: Sequence[str]) -> Program:
    """Returns a program that has these inputs, and no code."""
    arguments = tuple((variable.name, i) for i, variable in enumerate(inputs))
    return Program(b"", Signature((), tuple(inputs), (), arguments, 0, tuple(constraints)))


def _any_half(dtypes: Iterable[Any]) -> bool:
    return any(str(dtype).startswith(("bfloat16", "float16", "float8")) for dtype in dtypes)


def _device(platforms: Sequence[str]) -> Any:
    """Prefers the CPU, since an accelerator multiplies float32 matrices with fewer digits."""
    with contextlib.suppress(RuntimeError):  # JAX was started without it.
        if "cpu" in platforms:
            return jax.local_devices(backend="cpu")[0]
    return jax.local_devices()[0]


def _bundle(path: pathlib.Path, function: str | None) -> Side:
    manifest = bundles.read(path)
    function = manifest.choose(function)
    device = _device(manifest.functions[function].signature.platforms)
    with jax.default_device(device):
        loaded = load(path, function=function)
        program, saved = loaded.program, dict(loaded.variables)

    def arguments(feeds: Mapping[str, Any], others: Mapping[str, Any]) -> tuple[list, list]:
        held = {name: mlir.from_physical(saved[name].dtype, x) for name, x in others.items()}
        return program._runner.weights(saved | held), [feeds[v.name] for v in program.inputs]

    def run(feeds: Mapping[str, Any], others: Mapping[str, Any]) -> Arrays:
        with jax.default_device(device):
            results = program._runner.flat(*arguments(feeds, others))
        pairs = zip(program.outputs, results, strict=True)
        return {v.name: np.asarray(mlir.to_physical(value)) for v, value in pairs}

    def boundaries(feeds: Mapping[str, Any], others: Mapping[str, Any]) -> Boundaries:
        with jax.default_device(device):
            return boundaries_of(program, list(itertools.chain(*arguments(feeds, others))))

    def weight(name: str) -> np.ndarray:
        return np.asarray(mlir.to_physical(saved[name]))

    coarse = device.platform != "cpu" or _any_half({v.dtype for v in program.variables})
    names, state = [weight.name for weight in program.weights], program.state
    return Side(
        path,
        program,
        names,
        weight,
        run,
        boundaries,
        state,
        program._domain,
        False,
        coarse,
        function,
    )


def _onnx(path: pathlib.Path) -> Side:
    from jaxdist.export.onnx import Session

    session = Session(path)
    return Side(
        path,
        interface_of(session.inputs, session.constraints),
        session.weight_names,
        session.weight,
        session.run,
        session.boundaries,
        session.new_state,
        session.domain,
        session.is_foreign,
        _any_half(session.dtypes),
        session.function,
    )


def _check_kind(path: pathlib.Path) -> None:
    if not is_bundle_path(path) and not path.exists():
        raise FileNotFoundError(f"There is no bundle or ONNX file at {path}.")
    if path.is_file() and path.suffix.lower() in (".mlir", ".mlirbc"):
        raise ValueError(
            f"{path} is a program, which holds no values for its weights. Give a bundle or an "
            "ONNX file."
        )


def open_sides(
    a: str | os.PathLike[str], b: str | os.PathLike[str], function: str | None
) -> list[Side]:
    """Opens both. An ONNX file that was converted from one function chooses it in a bundle."""
    paths = [local_path(a), local_path(b)]
    for path in paths:
        _check_kind(path)
    files = {i: _onnx(path) for i, path in enumerate(paths) if not is_bundle_path(path)}
    noted = {side.function for side in files.values()}

    def chosen(path: pathlib.Path) -> str | None:
        known = noted & bundles.read(path).functions.keys()
        return function or next(iter(known), None)

    return [files.get(i) or _bundle(path, chosen(path)) for i, path in enumerate(paths)]
