"""Builds a state from a checkpoint and from the state that the caller passed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist import placement, states
from jaxdist.checkpoints import _partial, _reading, _settings
from jaxdist.checkpoints._partial import Origins
from jaxdist.checkpoints._reading import StoredArrays
from jaxdist.checkpoints._spares import Lender
from jaxdist.checkpoints._upgrade import padded_sizes, upgraded
from jaxdist.states import HostState, Layout, Placement, Request, TrainState


class Restored(NamedTuple):
    """A state in host memory, and how it differs from what the caller's code states.

    Attributes:
        notes: They are the same on every process.
        differences: As `_settings.of_values` takes them, for the shards of this process.
    """

    state: HostState
    notes: list[str]
    differences: dict[str, tuple[str, str]]


def state_like(template: TrainState, partial: bool, source: StoredArrays) -> Restored:
    """Every process calls it. With `partial`, what does not fit comes from `template`."""
    layout, is_donated = template._layout, _is_donated(template)
    if source.format == 1:
        source = _reading.in_memory(upgraded(template, source.arrays), source.facts, source.format)
    notes = _settings.of_manifest(layout, source.arrays, source.facts)
    specs, origins = source.arrays, Origins({name: name for name in source.arrays}, {}, {})
    if partial:
        origins = _partial.find_origins(layout, source)
        specs = _as_wanted(layout, source, origins.kept | origins.copied)
        notes = _partial.changes(specs, source.arrays, origins) + notes

    constants = sorted(_settings.constants(layout) & origins.kept.keys())
    if constants and is_donated:
        notes.append("The given state was donated, so its optimizer's constants are not used.")
        constants = []
    stored = source.whole([origins.kept[name] for name in constants])
    overruled = {name: stored[origins.kept.pop(name)] for name in constants}
    specs = {**specs, **{n: x for n, x in _as_wanted(layout, source, {}).items() if n in overruled}}
    compared = set() if is_donated else _settings.compared(layout) & origins.kept.keys()
    differences = {}

    def read(requests: Sequence[Request]) -> None:
        _fill(requests, source, origins)
        for name, _, out, given in requests:
            if name in overruled and out.size and out.flat[0] != overruled[name].flat[0]:
                differences[name] = str(overruled[name].flat[0]), str(out.flat[0])
            elif name in compared and given and not _are_equal(given().astype(out.dtype), out):
                differences[name] = "", ""

    try:
        state = states.from_parts(
            template, specs, read, padded_sizes(source.facts, layout.mesh.size)
        )
    except ValueError as error:
        raise ValueError(f"{error} {_partial.ADVICE}") from None
    return Restored(state, notes, differences)


def lender(template: TrainState) -> Lender:
    """Offers the state's own weights."""
    entries = {key.label: key.name for key in template._layout.entries}
    model = functools.cache(lambda: states.read(template, "model", gather=True))

    def whole(label: str) -> np.ndarray | None:
        if label not in entries or _is_donated(template):
            return None
        return np.asarray(placement.raw(model()[entries[label]]))

    return Lender(lambda _: True, whole)


def _is_donated(state: TrainState) -> bool:
    return getattr(jax.tree.leaves(state)[0], "is_deleted", bool)()


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")


def _as_wanted(layout: Layout, source: StoredArrays, origins: Mapping[str, str]) -> dict[str, Any]:
    """Returns the state's own shapes and types, but with as many replicas as are stored."""
    specs, stacked = {}, set(layout.keys(Placement.PER_REPLICA))
    for key, entry in layout.entries.items():
        lead = (layout.replicas,) * (key in stacked)
        if lead and (origin := origins.get(key.label, "")) in source.per_replica:
            lead = source.arrays[origin].shape[:1]
        specs[key.label] = jax.ShapeDtypeStruct((*lead, *entry.shape), entry.dtype)
    return specs


def _fill(requests: Sequence[Request], source: StoredArrays, origins: Origins) -> None:
    """Where only one side has an array for each replica, they get copies, or it is their mean."""
    asked, converted = [], []
    for request in requests:
        name, box, out, given = request
        if (origin := origins.kept.get(name) or origins.copied.get(name)) is None:
            out[...] = origins.counts[name] if name in origins.counts else given and given()
            continue
        shape, dtype = source.arrays[origin].shape, source.arrays[origin].dtype
        if (len(shape), dtype) != (len(box), out.dtype):
            box = (
                (slice(0, shape[0]), *box)
                if len(shape) > len(box)
                else box[len(box) - len(shape) :]
            )
            converted.append((out, out := np.empty([s.stop - s.start for s in box], dtype)))
        asked.append(Request(origin, box, out))
    source.read(asked)
    for out, values in converted:
        out[...] = states.mean_of_replicas(values) if values.ndim > out.ndim else values
