"""Converts a bundle to ONNX, and checks the result before it takes the destination's name."""

import dataclasses
import os
import pathlib
import tempfile

import numpy as np

from jaxdist import _files, tables
from jaxdist.export import load
from jaxdist.inspection._differences import Comparison
from jaxdist.inspection._pairs import Pair
from jaxdist.inspection._sides import open_sides
from jaxdist.inspection._values import compare_values
from jaxdist.program import bundles, counted, local_path, printable

_UNCHECKED = (
    "Nothing was written. To judge on your own inputs, convert with --nocheck (check=False), and "
    "then run `jaxdist compare BUNDLE FILE --run --feed=...`."
)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """What quantizing did.

    Attributes:
        products: The number of matrix products whose weights are now int8.
        errors: For each output, the norm of its difference from the bundle's as a share of the
            norm of the bundle's, on random feeds. Empty if the model was not checked.
    """

    products: int
    errors: dict[str, float]

    def __str__(self) -> str:
        lines = [f"Quantized the weights of {counted(self.products, 'product')} to int8."]
        lines += ["Distance from the bundle, as a share of each output's norm:"] * bool(self.errors)
        return "\n".join([*lines, *(f"  {printable(k)}  {e:.2%}" for k, e in self.errors.items())])


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `to_onnx` returns. It prints as a report.

    Attributes:
        files: The model, and then any files of its large weights, its state and its columns.
        check: How the model compared with the bundle before any quantizing, or None if that was
            not checked.
        quantization: What quantizing did, or None.
    """

    files: tuple[pathlib.Path, ...]
    check: Comparison | None
    quantization: Quantization | None = None

    def __str__(self) -> str:
        check = None if self.check is None else dataclasses.replace(self.check, weights={})
        parts = [part for part in (check, self.quantization) if part is not None]
        return "\n".join([*map(str, parts), f"Wrote {' and '.join(map(str, self.files))}"])


def _write(bundle: pathlib.Path, function: str | None, path: pathlib.Path, *, widen: bool) -> None:
    from jaxdist.export import onnx

    manifest = bundles.read(bundle)
    function = manifest.choose(function)
    # What another function changes is an input too, or it would be frozen at its first value.
    state = {name for each in manifest.functions.values() for name in each.signature.state}
    loaded = load(bundle, function=function)
    onnx.write(loaded.program, loaded.variables, path, state=state, function=function, widen=widen)


def _checked(bundle: pathlib.Path, path: pathlib.Path) -> Comparison:
    try:
        comparison = compare_values(bundle, path)
    except ValueError as error:
        raise ValueError(f"The ONNX model cannot be checked: {error}\n{_UNCHECKED}") from error
    if not comparison:
        raise FloatingPointError(
            f"The ONNX model does not give the results of {bundle}.\n"
            f"{comparison}\n"
            f"Rounding can do that to a model that picks among nearly equal values. {_UNCHECKED}"
        )
    return comparison


def _errors(bundle: pathlib.Path, path: pathlib.Path) -> dict[str, float]:
    pair = Pair(open_sides(bundle, path, None))
    sizes = pair.sizes(None, None, has_feeds=False)
    runs, errors = list(pair.trial_runs(pair.domain.trials[:1], sizes, seed=0)), {}
    for name in runs[0].outputs[0]:
        exact, found = (
            np.concatenate([np.float64(run.outputs[i][name]).ravel() for run in runs])
            for i in (0, 1)
        )
        finite = np.isfinite(exact)
        gap = np.linalg.norm(found[finite] - exact[finite])
        if not np.isfinite(gap):
            raise FloatingPointError(
                f"Quantized, output {name!r} is not finite where that of {bundle} is. {_UNCHECKED}"
            )
        errors[name] = float(gap / (np.linalg.norm(exact[finite]) or 1))
    return errors


def _quantized(plain: pathlib.Path, path: pathlib.Path) -> int:
    from jaxdist.export import onnx

    if products := onnx.quantize(plain, path):
        return products
    raise ValueError(
        "The model has no matrix product with a weight, so there is nothing to quantize. Convert "
        "it as it is. For convolutions, give the result to ONNX Runtime's quantize_static."
    )


def to_onnx(
    bundle: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    function: str | None = None,
    check: bool = True,
    quantize: str | None = None,
) -> Conversion:
    """Writes a bundle as an ONNX model, with the same names and dynamic sizes.

    Needs the extra `[onnx]`. If it raises, nothing is written and an older file stays.

    Args:
        bundle: The folder that `save` wrote.
        path: The file to write. Weights above 2 GB go to `PATH.data`, and the first value of any
            state to `PATH.state.npz`. A bundle's `table.json` is copied to `PATH.table.json`.
        function: Which function to convert, of a bundle that has several.
        check: Whether to run the result against the bundle at two sizes, as `compare_values` does.
        quantize: "int8" stores the weights of matrix products in 8 bits. The check then also
            measures how far that moves the outputs.

    Raises:
        ValueError: Operations have no counterpart in ONNX. Each is named, with its module.
        FloatingPointError: The check found a difference.
    """
    bundle, path = local_path(bundle), local_path(path)
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}.")
    if bundle.is_file():
        raise ValueError(f"{bundle} is a file. ONNX needs the weights, so give a bundle's folder.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
    # Beside the destination, or its nearest folder that exists, so that a rename moves the files.
    near = next(folder for folder in path.absolute().parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".jaxdist-onnx-", dir=near) as folder:
        staged, plain = (pathlib.Path(folder, step, path.name) for step in ("staged", "plain"))
        plain = plain.with_name("model.onnx") if quantize else staged
        for file in (staged, plain):
            file.parent.mkdir(exist_ok=True)
        _write(bundle, function, plain, widen=quantize is not None)
        comparison, quantization = _checked(bundle, plain) if check else None, None
        if quantize:
            products = _quantized(plain, staged)
            quantization = Quantization(products, _errors(bundle, staged) if check else {})
        if (columns := tables.columns_file(bundle)).is_file():
            tables.columns_file(staged).write_bytes(columns.read_bytes())
        elif path.is_file():
            tables.columns_file(path).unlink(missing_ok=True)  # It describes the older model.
        files = sorted(staged.parent.iterdir())
        for file in reversed(files):  # The model comes last, when all that it needs is there.
            with _files.replacing(path.with_name(file.name)) as partial:
                file.replace(partial)
    return Conversion(tuple(path.with_name(file.name) for file in files), comparison, quantization)
