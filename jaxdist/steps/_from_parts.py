"""Builds a training state from named arrays, of which each process reads only what it will hold.

Nothing here compiles or communicates.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist.steps._state import TrainState, copied, mean_of_replicas
from jaxdist.steps.packing import OWN_FIRST, Buffer, Layout, Placement

Box = tuple[slice, ...]  # A slice with a start and a stop for each axis.


class Request(NamedTuple):
    """Asks that `out` be filled with a box of the array `name`."""

    name: str
    box: Box
    out: np.ndarray


Read = Callable[[Sequence[Request]], None]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


class HostState(NamedTuple):
    """This process's shards of a state, in host memory.

    Attributes:
        buffers: For each, its shape, its sharding, and its shards with their devices.
    """

    layout: Layout
    step: int
    buffers: list[tuple[tuple[int, ...], Any, list[tuple[np.ndarray, list[jax.Device]]]]]

    def place(self, replacing: TrainState | None = None) -> TrainState:
        """Moves the shards to the devices, after freeing `replacing` there. Call it once."""
        for array in replacing._buffers if replacing else ():
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()
        placed = (_on_devices(*self.buffers.pop(0)) for _ in self.layout.buffers)
        if replacing and self.layout.mesh.devices.flat[0].platform == "cpu":
            # A step cannot reuse memory that a device has adopted, and would hold the state twice.
            placed = (jax.block_until_ready(copied(array)) for array in placed)
        return TrainState(self.layout, list(placed), self.step)


def from_parts(template: TrainState, stored: Mapping[str, Any], read: Read) -> HostState:
    """Reads a state that will lie on the devices as `template` does.

    If the number of replicas differs, each replica starts from the mean of the stored ones. A loss
    scale is dropped or begun afresh if only one side has it, so `compute_dtype` may change.

    Args:
        template: Only its layout and shapes are used, so it may have been donated.
        stored: For each name, something with the array's `shape` and `dtype`.
        read: Answers a list of requests, in any order. All processes call it equally often.

    Raises:
        ValueError: If the arrays do not fit `template`. It names those that differ.
    """
    layout = template._layout
    _require_fit(layout, stored)
    step = np.zeros((), stored["step"].dtype)
    requests, buffers = [Request("step", (), step)], []
    for buffer, like in zip(layout.buffers, template._buffers, strict=True):
        sharding = layout.sharding(buffer.spec)
        shards = []
        for box, devices in _local_boxes(sharding, like.shape):
            shard = _aligned_zeros(_sizes(box), like.dtype)
            if (name := buffer.entries[0].name) in stored:
                requests += _requests(buffer, box, shard)
            else:
                shard[...] = OWN_FIRST[name]
            shards.append((shard, devices))
        buffers.append((like.shape, sharding, shards))

    own = stored.keys() & layout.names(Placement.PER_REPLICA)
    resized = {name for name in own if stored[name].shape[0] != layout.replicas}
    read([request for request in requests if request.name not in resized])
    _fill_with_means([request for request in requests if request.name in resized], stored, read)
    return HostState(layout, int(step), buffers)


def read_sharded(name: str, stored: Any, sharding: Any, read: Read) -> jax.Array:
    """Returns one array, of which this process reads only its own shards."""
    boxes = _local_boxes(sharding, stored.shape)
    requests = [Request(name, box, _aligned_zeros(_sizes(box), stored.dtype)) for box, _ in boxes]
    read(requests)
    shards = [(request.out, devices) for request, (_, devices) in zip(requests, boxes, strict=True)]
    return _on_devices(stored.shape, sharding, shards)


def _require_fit(layout: Layout, stored: Mapping[str, Any]) -> None:
    own = set(layout.names(Placement.PER_REPLICA))
    known = layout.entries.keys() | OWN_FIRST
    problems = [f"{name!r} is not in this state" for name in stored if name not in known]
    for name, entry in layout.entries.items():
        if name not in stored:
            problems += [f"{name!r} is missing"] * (name not in OWN_FIRST)
            continue
        shape, dtype = tuple(stored[name].shape), stored[name].dtype
        lead = (shape[:1] or (layout.replicas,)) if name in own else ()
        if (shape, dtype) != ((*lead, *entry.shape), entry.dtype):
            problems.append(
                f"{name!r} is {dtype}{list(shape)}, not "
                f"{entry.dtype}{list(entry.shape)}{' for each replica' if lead else ''}"
            )
    if problems:
        more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
        raise ValueError(
            f"The stored arrays do not fit this state: {'; '.join(problems[:5])}{more}. Use the "
            "model, optimizer and strategy that they were saved with."
        )


def _local_boxes(sharding: Any, shape: tuple[int, ...]) -> list[tuple[Box, list[jax.Device]]]:
    """Returns each distinct shard of this process, with the devices that hold it."""
    holders: dict[tuple[tuple[int, int], ...], list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        bounds = tuple(s.indices(n)[:2] for s, n in zip(index, shape, strict=True))
        holders.setdefault(bounds, []).append(device)
    return [(tuple(slice(*pair) for pair in bounds), found) for bounds, found in holders.items()]


def _requests(buffer: Buffer, box: Box, shard: np.ndarray) -> Iterator[Request]:
    """Yields what fills one shard of a buffer. Padding is left as it is."""
    lead = box[:1] if buffer.placement is Placement.PER_REPLICA else ()
    if not buffer.is_flat:
        entry = buffer.entries[0]
        bounds = zip(box[len(lead) :], entry.shape, strict=True)
        real = (*lead, *(slice(min(s.start, n), min(s.stop, n)) for s, n in bounds))
        view: Any = (*whole_box(_sizes(real)), ...)  # The ellipsis keeps a scalar an array.
        yield Request(entry.name, real, shard[view])
        return
    filled, offset = 0, 0
    for entry in buffer.entries:
        start, stop = max(box[-1].start - offset, 0), min(box[-1].stop - offset, entry.size)
        for part in _boxes_of_range(entry.shape, start, stop):
            count = math.prod(_sizes(part))
            out = shard[..., filled : filled + count].reshape(_sizes(lead + part), copy=False)
            yield Request(entry.name, lead + part, out)
            filled += count
        offset += entry.size


def _sizes(box: Box) -> tuple[int, ...]:
    return tuple(s.stop - s.start for s in box)


def _boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Yields the boxes that make up `array.ravel()[start:stop]`, in order."""
    if not shape:
        yield from [()] * (start < stop)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if not column and (rows := (stop - start) // width):
            yield (slice(row, row + rows), *whole_box(shape[1:]))
            start += rows * width
        else:
            end = min(width, stop - row * width)
            yield from ((slice(row, row + 1), *b) for b in _boxes_of_range(shape[1:], column, end))
            start = row * width + end


def _fill_with_means(requests: list[Request], stored: Mapping[str, Any], read: Read) -> None:
    by_name: dict[str, list[Request]] = {}
    for request in requests:
        by_name.setdefault(request.name, []).append(request)
    for name, parts in by_name.items():
        stacked = np.empty(stored[name].shape, stored[name].dtype)
        read([Request(name, whole_box(stacked.shape), stacked)])
        mean = np.asarray(mean_of_replicas(stacked))
        for _, box, out in parts:
            out[...] = mean[box[1:]]


def _aligned_zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns memory that a CPU device adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _on_devices(
    shape: tuple[int, ...], sharding: Any, shards: list[tuple[np.ndarray, list[jax.Device]]]
) -> jax.Array:
    arrays = []
    for shard, (first, *others) in shards:
        arrays.append(placed := jax.device_put(shard, first))
        arrays += [jax.device_put(placed, device, may_alias=False) for device in others]
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)
