"""Converts a bundle to ONNX, and checks the result before it takes the destination's name."""

import dataclasses
import os
import pathlib
import tempfile

from jaxdist.export import load
from jaxdist.inspection._differences import Comparison
from jaxdist.inspection._values import compare_values
from jaxdist.program import bundles, local_path

_UNCHECKED = (
    "Nothing was written. To judge on your own inputs, convert with --nocheck (check=False), and "
    "then run `jaxdist compare BUNDLE FILE --run --feed=...`."
)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `to_onnx` returns.

    Attributes:
        files: The model, and then its files of large weights and of state, if it has them.
        check: How the model compares with the bundle, or None if that was not checked.
    """

    files: tuple[pathlib.Path, ...]
    check: Comparison | None


def _write(bundle: pathlib.Path, function: str | None, path: pathlib.Path) -> None:
    from jaxdist.export import onnx

    manifest = bundles.read(bundle)
    function = manifest.choose(function)
    # What another function changes is an input too, or it would be frozen at its first value.
    state = {name for each in manifest.functions.values() for name in each.signature.state}
    loaded = load(bundle, function=function)
    onnx.write(loaded.program, loaded.variables, path, state=state, function=function)


def _checked(bundle: pathlib.Path, path: pathlib.Path) -> Comparison:
    try:
        comparison = compare_values(bundle, path)
    except ValueError as error:
        raise ValueError(f"The ONNX model cannot be checked: {error}\n{_UNCHECKED}") from error
    if not comparison:
        weights = {name: d for name, d in comparison.weights.items() if not d.ok}
        raise FloatingPointError(
            f"The ONNX model does not give the results of {bundle}.\n"
            f"{dataclasses.replace(comparison, weights=weights)}\n"
            f"Rounding can do that to a model that picks among nearly equal values. {_UNCHECKED}"
        )
    return comparison


def to_onnx(
    bundle: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    function: str | None = None,
    check: bool = True,
) -> Conversion:
    """Writes a bundle as an ONNX model, with the same names and dynamic sizes.

    Needs the extra `[onnx]`. If it raises, nothing is written and an older file stays.

    Args:
        bundle: The folder that `save` wrote.
        path: The file to write. Weights above 2 GB go to `PATH.data`, and the first value of any
            state to `PATH.state.npz`.
        function: Which function to convert, of a bundle that has several.
        check: Whether to run the result against the bundle at two sizes, as `compare_values` does.

    Raises:
        ValueError: Operations have no counterpart in ONNX. Each is named, with its module.
        FloatingPointError: The check found a difference.
    """
    bundle, path = local_path(bundle), local_path(path)
    if bundle.is_file():
        raise ValueError(f"{bundle} is a file. ONNX needs the weights, so give a bundle's folder.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
    # Beside the destination, or its nearest folder that exists, so that a rename moves the files.
    near = next(folder for folder in path.absolute().parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".jaxdist-onnx-", dir=near) as folder:
        staged = pathlib.Path(folder, path.name)
        _write(bundle, function, staged)
        comparison = _checked(bundle, staged) if check else None
        path.parent.mkdir(parents=True, exist_ok=True)
        files = sorted(staged.parent.iterdir())
        for file in reversed(files):  # The model comes last, when all that it needs is there.
            file.replace(path.with_name(file.name))
    return Conversion(tuple(path.with_name(file.name) for file in files), comparison)
