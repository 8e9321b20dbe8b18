"""Replaces a bundle's folder in one step, so that a failed or killed save loses nothing."""

import contextlib
import ctypes
import os
import pathlib
import shutil
import sys
import time
import uuid
from collections.abc import Iterator

from jaxdist.program import bundles

_FILES = (bundles.MANIFEST, bundles.PROGRAM, bundles.WEIGHTS)
_ABANDONED_SECONDS = 24 * 3600
_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.


def destination(path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns the folder to write, having checked that it is absent, empty or a bundle."""
    if not os.fspath(path):
        raise ValueError("The path is empty. Give the folder to write, such as 'model'.")
    folder = pathlib.Path(path).resolve()
    if folder.exists() and not (
        folder.is_dir() and (bundles.is_bundle(folder) or not any(folder.iterdir()))
    ):
        raise FileExistsError(
            f"{path} exists and is not a bundle, so it was left alone. Remove it, or save to a "
            "new folder."
        )
    if folder == pathlib.Path.cwd().resolve():
        raise ValueError(f"Saving replaces {path}, the working folder. Save to a folder inside it.")
    return folder


def _exchange(a: pathlib.Path, b: pathlib.Path) -> bool:
    """Swaps two folders atomically, or returns False where the system cannot."""
    libc = ctypes.CDLL(None) if sys.platform in ("linux", "darwin") else None
    if libc is not None and hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _EXCHANGE) == 0
    if libc is not None and hasattr(libc, "renamex_np"):
        return libc.renamex_np(bytes(a), bytes(b), _EXCHANGE) == 0
    return False


def _install(staging: pathlib.Path, folder: pathlib.Path) -> None:
    """Moves `staging` to `folder`, and the older bundle, if any, to `staging`."""
    older = bundles.set_aside(folder)
    if not folder.exists() and bundles.is_bundle(older):  # A save was killed between renames.
        older.rename(folder)
    try:
        staging.rename(folder)
        return
    except OSError:
        if not destination(folder).exists():
            raise
    # What the user keeps beside the model, such as a tokenizer, stays.
    shutil.copytree(
        folder,
        staging,
        symlinks=True,
        ignore=lambda at, _: _FILES if at == str(folder) else (),
        dirs_exist_ok=True,
    )
    if _exchange(staging, folder):
        return
    if bundles.is_bundle(older):
        shutil.rmtree(older)
    folder.rename(older)
    try:
        staging.rename(folder)
    except BaseException:
        older.rename(folder)
        raise
    older.rename(staging)


@contextlib.contextmanager
def replacing(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder, which becomes `folder` if the block succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{folder.name}.saving-"
    for other in folder.parent.iterdir():
        with contextlib.suppress(OSError):
            age = time.time() - other.stat().st_ctime if other.name.startswith(prefix) else 0
            if age > _ABANDONED_SECONDS:
                shutil.rmtree(other)
    staging = folder.with_name(prefix + uuid.uuid4().hex[:8])
    staging.mkdir()
    try:
        yield staging
        for name in _FILES:
            shutil.copymode(staging / bundles.MANIFEST, staging / name)  # safetensors hides its.
            with (staging / name).open("rb+") as file:
                os.fsync(file.fileno())
        _install(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
