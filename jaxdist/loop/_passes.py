"""One pass over the user's batches, and the quickest way to get back to a place in it."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from jaxdist.data import LocalBatches
from jaxdist.loop import _encoding

_logger = logging.getLogger("jaxdist")
# How loaders offer their position: Grain's way, and that of torchdata and Hugging Face datasets.
_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


def is_function(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable)


def _state_methods(holder: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for getter, setter in _STATE_METHODS:
        if hasattr(holder, getter) and hasattr(holder, setter):
            return getattr(holder, getter), getattr(holder, setter)
    return None


class Pass:
    """Reads batches in order. This base class can only go forward by reading.

    Attributes:
        offset: The index of the next batch.
        length: How many batches there are, if that is known.
        can_jump: Whether `seek` is quick without a saved state.
        is_in_memory: Whether reading a batch costs nothing.
    """

    can_jump = False

    def __init__(self, source: Any) -> None:
        self.offset, self.length = 0, _length(source)
        self.is_in_memory = isinstance(source, list | tuple | np.ndarray | jax.Array)
        self._source = source
        self.wrap: Callable[[Any], Any] = lambda batch: batch

    @functools.cached_property
    def _iterator(self) -> Iterator[Any]:
        return iter(self._source)

    def __next__(self) -> Any:
        batch = self._read()
        self.offset += 1
        return self.wrap(batch)

    def _read(self) -> Any:
        return next(self._iterator)

    def state(self) -> Any:
        """Returns the loader's own account of its position as a JSON value, or None."""
        methods = _state_methods(self._source) or _state_methods(self._iterator)
        try:
            return _encoding.encode(methods[0]()) if methods else None
        except TypeError as error:
            _warn_once(f"The loader's state cannot be saved: {error}. Resuming will read instead.")
            return None

    def seek(self, offset: int, state: Any = None) -> bool:
        """Goes forward to the batch at `offset`. Returns False if the batches end before it."""
        if state is not None and (methods := _state_methods(self._source)):
            methods[1](_encoding.decode(state))
            vars(self).pop("_iterator", None)  # A loader applies the state to its next iterator.
        elif state is not None and (methods := _state_methods(self._iterator)):
            methods[1](_encoding.decode(state))
        else:
            try:
                while self.offset < offset:
                    self._read()
                    self.offset += 1
            except StopIteration:
                return False
        self.offset = offset
        return True


class _Indexed(Pass):
    can_jump = True

    def _read(self) -> Any:
        if self.length is not None and self.offset >= self.length:
            raise StopIteration
        return self._source(self.offset) if self.length is None else self._source[self.offset]

    def state(self) -> None:
        return None

    def seek(self, offset: int, state: Any = None) -> bool:
        self.offset = offset if self.length is None else min(offset, self.length)
        return self.offset == offset


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) and not is_function(source) else None
    except (TypeError, NotImplementedError):  # As a torch DataLoader over a stream does.
        return None


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning("%s", message)


def require_batches(name: str, source: Any) -> None:
    if isinstance(source, Mapping):
        raise TypeError(f"{name} is one batch. Pass an iterable of them, such as [batch].")


def open_pass(batches: Any, epoch: int | None) -> Pass:
    """Returns the pass for an epoch, or the only one. It has read nothing yet."""
    source = batches
    if epoch is not None and is_function(batches):
        source = batches(epoch)
        require_batches(f"With epochs=, batches({epoch})", source)
    local = source if isinstance(source, LocalBatches) else None
    if local:
        source = local.source
    if epoch is not None and not is_function(batches):
        # Hugging Face's streams and torch's DistributedSampler shuffle by this number.
        for shuffler in (source, getattr(source, "sampler", None)):
            getattr(shuffler, "set_epoch", lambda epoch: None)(epoch)
    # A class with its own `__iter__` may shuffle there, so its indices are not to be trusted.
    by_index = isinstance(source, Sequence | np.ndarray | jax.Array) or (
        isinstance(source, Sized)
        and hasattr(source, "__getitem__")
        and not hasattr(source, "__iter__")
    )
    result = _Indexed(source) if by_index or is_function(source) else Pass(source)
    if local:
        result.wrap = local.wrap
    return result
