"""The kinds of loader, each as a cursor over one pass of its batches."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxdist.data import _encoding
from jaxdist.data._local_batch import LocalBatches

_logger = logging.getLogger("jaxdist")
# How loaders offer their position: Grain's way, and that of torchdata and Hugging Face datasets.
_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))
_PARTS = ("sampler", "batch_sampler", "dataset")  # Of a torch DataLoader, or of one of these.


class Cursor(Protocol):
    """Reads one pass of batches in order."""

    def __next__(self) -> Any: ...

    def position(self) -> Any:
        """Returns a JSON value for `seek`, or None if only reading leads here."""

    def seek(self, position: Any) -> None:
        """Goes to a `position`, or with None to the start. It may raise, or go somewhere else."""


class IndexedCursor:
    """Over a sequence, or over a function of the index if `length` is None."""

    def __init__(self, read: Callable[[int], Any], length: int | None) -> None:
        self._read, self._length, self._index = read, length, 0

    def __next__(self) -> Any:
        if self._length is not None and self._index >= self._length:
            raise StopIteration
        self._index += 1
        return self._read(self._index - 1)

    def position(self) -> int:
        return self._index

    def seek(self, position: Any) -> None:
        self._index = int(position or 0)


class ReplayedCursor:
    """Over an iterable that cannot say where it is."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __next__(self) -> Any:
        return next(self._iterator)

    def position(self) -> None:
        return None

    def seek(self, position: Any) -> None:
        raise TypeError("This loader has no state to restore.")


class StatefulCursor:
    """Over a loader that gives its position and takes it back, or whose iterator does."""

    def __init__(self, loader: Iterable[Any], iterator: Iterator[Any]) -> None:
        self._loader, self._iterator = loader, iterator

    def __next__(self) -> Any:
        return next(self._iterator)

    def position(self) -> Any:
        get, _ = _state_methods(self._loader) or _state_methods(self._iterator)
        try:
            return _encoding.encode(get())
        except (TypeError, NotImplementedError) as error:
            _warn_once(f"The loader's state cannot be saved: {error}. Resuming will read instead.")
            return None

    def seek(self, position: Any) -> None:
        state, on_loader = _encoding.decode(position), _state_methods(self._loader)
        if state is None and isinstance(self._loader, Iterator):
            raise TypeError("An iterator cannot start again.")
        if on_loader:
            # Hugging Face's streams keep a loaded state until they get None. Others refuse None.
            with contextlib.suppress(Exception) if state is None else contextlib.nullcontext():
                on_loader[1](state)
        iterator = iter(self._loader)  # A loader applies its state to the next iterator.
        if not on_loader and state is not None:
            _state_methods(iterator)[1](state)
        self._iterator = iterator


def _state_methods(holder: Any) -> Any:
    for getter, setter in _STATE_METHODS:
        if hasattr(holder, getter) and hasattr(holder, setter):
            return getattr(holder, getter), getattr(holder, setter)
    return None


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning("%s", message)


def is_function(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable)


def unwrapped(batches: Any) -> Any:
    """Returns the loader inside `local_batches`, or else `batches`."""
    return batches.source if isinstance(batches, LocalBatches) else batches


def require_batches(name: str, source: Any) -> None:
    if isinstance(source, Mapping):
        raise TypeError(f"{name} is one batch. Pass an iterable of them, such as [batch].")


def open_cursor(loader: Any) -> Cursor:
    """Returns a cursor at the start of a pass. It has read nothing."""
    if is_function(loader):
        return IndexedCursor(loader, None)
    if isinstance(loader, list | tuple | np.ndarray | jax.Array):  # Reading these costs nothing.
        return ReplayedCursor(iter(loader))
    # A class with its own `__iter__` may shuffle there, so its indices are not to be trusted.
    has_only_indices = hasattr(loader, "__getitem__") and not hasattr(loader, "__iter__")
    if isinstance(loader, Sequence) or (hasattr(loader, "__len__") and has_only_indices):
        return IndexedCursor(functools.partial(operator.getitem, loader), len(loader))
    iterator = iter(loader)
    if _state_methods(loader) or _state_methods(iterator):
        return StatefulCursor(loader, iterator)
    return ReplayedCursor(iterator)


def _parts(loader: Any) -> list[Any]:
    """Returns a loader, its samplers and its dataset, and theirs, each once."""
    found = {id(loader): loader}
    for _ in range(4):
        inner = [getattr(part, name, None) for part in found.values() for name in _PARTS]
        found |= {id(part): part for part in inner}
    return list(found.values())


def set_epoch(loader: Any, epoch: int) -> None:
    """Hugging Face's streams and torch's DistributedSampler shuffle by this number."""
    for part in _parts(loader):
        if callable(method := getattr(part, "set_epoch", None)):
            method(epoch)


def draws_outside_its_state(loader: Any, has_epochs: bool) -> bool:
    """Whether a loader has a torch generator that restoring its state would put out of step.

    No check at the place can see that, since it shows only in the later epochs.
    """
    if has_epochs and getattr(loader, "generator", None) is not None:
        return True
    return any(
        hasattr(part, "generator") and type(part).__module__.startswith("torch.")
        for part in _parts(loader)[1:]
    )
