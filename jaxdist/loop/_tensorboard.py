"""Turns the values of a record into TensorBoard's scalars, text, images and histograms."""

import re
import sys
import textwrap
from typing import Any

import numpy as np

_CHANNELS = (1, 3, 4)


def add(events: Any, name: str, value: Any, step: int) -> bool:
    """Adds a value to a `SummaryWriter`. Returns False if TensorBoard has no view of it."""
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        events.add_figure(name, value, step, close=False)
        return True
    try:
        array = np.asarray(value)
    except ValueError:  # Its parts differ in size.
        return False not in [add(events, f"{name}/{i}", x, step) for i, x in enumerate(value)]
    if array.dtype.kind == "U":
        events.add_text(name, _as_written("\n".join(array.ravel().tolist())), step)
    elif not (np.can_cast(array.dtype, np.float64) and array.size and array.ndim <= 4):
        return False
    elif array.ndim >= 2:
        events.add_images(name, _pixels(array), step, dataformats="NHWC")
    elif (finite := array[np.isfinite(array)].astype(float)).size and array.ndim:
        events.add_histogram(name, finite, step)
    elif finite.size:
        events.add_scalar(name, finite.item(), step)
    return True


def _as_written(text: str) -> str:
    """TensorBoard reads text as Markdown, except in a block of code."""
    is_plain = re.fullmatch(r"[^\W\d_]([^\W_]|[ ,.;:?!'-])*", text)
    return text if is_plain else textwrap.indent("\n".join(text.splitlines()), "    ")


def _pixels(array: np.ndarray) -> np.ndarray:
    """Returns RGB images as bytes: count, height, width and channel."""
    if array.ndim > 2 and array.shape[-1] not in _CHANNELS and array.shape[-3] in _CHANNELS:
        array = np.moveaxis(array, -3, -1)
    if array.ndim == 2 or array.shape[-1] not in _CHANNELS:
        array = array[..., None]
    array = array.reshape(-1, *array.shape[-3:])
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = min(array.min(), 0), max(array.max(), 1)  # From 0 to 1, it stays as it is.
        array = np.rint(255 * (array - low) / (high - low)).astype(np.uint8)
    return array.repeat(3, axis=-1) if array.shape[-1] == 1 else array[..., :3]
