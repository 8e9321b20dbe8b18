"""Dividing a host's GPUs among its processes, before any of them starts a backend."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import TypeVar

from jaxdist._compat import cuda

_T = TypeVar("_T")


def uses_accelerators(platforms: str | None) -> bool:
    """Whether JAX will look beyond the CPU, given its `jax_platforms` setting."""
    if platforms:
        return platforms.split(",")[0] != "cpu"
    return any(cuda.plugins().values()) or importlib.util.find_spec("libtpu") is not None


def installed_gpus() -> list[str]:
    """Returns the UUIDs of the NVIDIA GPUs that this process's control group may use."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True)
    return listing.stdout.split() if listing.returncode == 0 else []


def visible_gpus() -> list[str]:
    """Returns this process's GPUs as `CUDA_VISIBLE_DEVICES` spells them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [str(index) for index in range(len(installed_gpus()))]
    names = [name.strip() for name in chosen.split(",")]
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


def share(gpus: Sequence[_T], position: int, processes: int) -> Sequence[_T]:
    """Returns one of `processes` equal, disjoint parts."""
    each = len(gpus) // processes
    if not each:
        raise ValueError(
            f"{processes} processes cannot share this host's {len(gpus)} GPU(s). Start one "
            "process for each GPU at most, or set JAX_PLATFORMS=cpu."
        )
    return gpus[position * each : (position + 1) * each]


def select(ids: Sequence[int]) -> None:
    """Keeps JAX to these of the visible GPUs."""
    import jax

    for vendor in ("cuda", "rocm"):
        jax.config.update(f"jax_{vendor}_visible_devices", ",".join(map(str, ids)))
