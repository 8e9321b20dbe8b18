"""Builds a training state from named arrays, of which each process reads only what it will hold.

Nothing here compiles or communicates.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.states._buffers import Box, Placement, ShardPiece, box_shape, whole_box
from jaxdist.states._layout import FIRST_VALUES, Layout
from jaxdist.states._state import Sizes, TrainState, copied, mean_of_replicas, placed_buffers


class Request(NamedTuple):
    """Asks that `out` be filled with a box of the array `name`.

    Attributes:
        given: Returns the same box of the template's own array, without any other process. It
            raises if the template was donated.
    """

    name: str
    box: Box
    out: np.ndarray
    given: Callable[[], np.ndarray] | None = None


Read = Callable[[Sequence[Request]], None]


class HostState(NamedTuple):
    """This process's shards of a state, in host memory.

    Attributes:
        buffers: For each, its shape, its sharding, and its shards with their devices.
    """

    layout: Layout
    step: int
    buffers: list[tuple[tuple[int, ...], Any, list[tuple[np.ndarray, list[jax.Device]]]]]
    sizes: Sizes

    def place(self, replacing: TrainState | None = None) -> TrainState:
        """Moves the shards to the devices, after freeing `replacing` there. Call it once."""
        for array in replacing._buffers if replacing else ():
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()
        placed = (_on_devices(*self.buffers.pop(0)) for _ in self.layout.buffers)
        if replacing and self.layout.topology.platform.adopts_host_memory:
            # A step cannot reuse memory that a device has adopted, and would hold the state twice.
            placed = (jax.block_until_ready(copied(array)) for array in placed)
        sizes = {form: tuple(rows) for form, rows in self.sizes.items()}
        return TrainState(self.layout, list(placed), self.step, sizes)


def from_parts(
    template: TrainState, stored: Mapping[str, Any], read: Read, sizes: Sizes | None = None
) -> HostState:
    """Reads a state that will lie on the devices as `template` does.

    If the number of replicas differs, each replica starts from the mean of the stored ones. A loss
    scale is dropped or begun afresh if only one side has it, so `compute_dtype` may change. Where
    weights of 16 bits have float32 copies, stored arrays of 16 bits are widened.

    Args:
        template: Only its layout is used, so it may have been donated.
        stored: For each label, something with the array's `shape` and `dtype`.
        read: Answers a list of requests, in any order. All processes call it equally often.
        sizes: What `padded_sizes` returned for the stored state.

    Raises:
        ValueError: If the arrays do not fit `template`. It names those that differ.
    """
    layout = template._layout
    _require_fit(layout, stored)
    own_buffers = functools.cache(lambda: placed_buffers(template))

    def given(i: int, device: jax.Device, piece: ShardPiece) -> np.ndarray:
        shard = next(s for s in own_buffers()[i].addressable_shards if s.device == device)
        return np.array(piece.of(np.asarray(jax.device_get(shard.data), order="C")))

    step = np.zeros((), stored["step"].dtype)
    requests, buffers = [Request("step", (), step)], []
    for i, (buffer, sharding) in enumerate(zip(layout.buffers, layout.shardings, strict=True)):
        shards = []
        for box, devices in _local_boxes(sharding, buffer.shape):
            shard = _aligned_zeros(box_shape(box), buffer.dtype)
            for piece in buffer.pieces(box):
                if (label := piece.entry.key.label) in stored:
                    own = functools.partial(given, i, devices[0], piece)
                    requests.append(Request(label, piece.box, piece.of(shard), own))
                else:
                    shard[...] = FIRST_VALUES[buffer.key]
            shards.append((shard, devices))
        buffers.append((buffer.shape, sharding, shards))

    stacked = stored.keys() & {key.label for key in layout.keys(Placement.PER_REPLICA)}
    resized = {name for name in stacked if stored[name].shape[0] != layout.replicas}
    _fill([request for request in requests if request.name not in resized], stored, read)
    _fill_with_means([request for request in requests if request.name in resized], stored, read)
    return HostState(layout, int(step), buffers, sizes or {})


def read_sharded(name: str, stored: Any, sharding: Any, read: Read) -> jax.Array:
    """Returns one array, of which this process reads only its own shards."""
    boxes = _local_boxes(sharding, stored.shape)
    requests = [
        Request(name, box, _aligned_zeros(box_shape(box), stored.dtype)) for box, _ in boxes
    ]
    read(requests)
    shards = [(request.out, devices) for request, (_, devices) in zip(requests, boxes, strict=True)]
    return _on_devices(stored.shape, sharding, shards)


def _require_fit(layout: Layout, stored: Mapping[str, Any]) -> None:
    own = set(layout.keys(Placement.PER_REPLICA))
    known = {key.label for key in layout.entries.keys() | FIRST_VALUES}
    problems = [f"{name!r} is not in this state" for name in stored if name not in known]
    for key, entry in layout.entries.items():
        if (name := key.label) not in stored:
            problems += [f"{name!r} is missing"] * (key not in FIRST_VALUES)
            continue
        shape, dtype = tuple(stored[name].shape), stored[name].dtype
        lead = (shape[:1] or (layout.replicas,)) if key in own else ()
        is_widened = dtype in layout.narrow.values() and entry.dtype == jnp.float32
        if shape != (*lead, *entry.shape) or not (dtype == entry.dtype or is_widened):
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


def _fill(requests: list[Request], stored: Mapping[str, Any], read: Read) -> None:
    """Reads each box in the type that it is stored in."""

    def as_stored(request: Request) -> Request:
        out, dtype = request.out, stored[request.name].dtype
        return request if out.dtype == dtype else request._replace(out=np.empty(out.shape, dtype))

    asked = list(map(as_stored, requests))
    read(asked)
    for request, answered in zip(requests, asked, strict=True):
        if answered is not request:
            request.out[...] = answered.out


def _fill_with_means(requests: list[Request], stored: Mapping[str, Any], read: Read) -> None:
    by_name: dict[str, list[Request]] = {}
    for request in requests:
        by_name.setdefault(request.name, []).append(request)
    for name, parts in by_name.items():
        stacked = np.empty(stored[name].shape, stored[name].dtype)
        read([Request(name, whole_box(stacked.shape), stacked)])
        mean = np.asarray(mean_of_replicas(stacked))
        for request in parts:
            request.out[...] = mean[request.box[1:]]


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
