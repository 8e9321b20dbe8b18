"""Cuts the weights into fragments of equal size."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import lax


class Piece(NamedTuple):
    """A whole weight, or the elements `part` of the flattened weight."""

    weight: str
    part: range | None = None

    @property
    def name(self) -> str:
        return self.weight + ("" if self.part is None else f"[{self.part.start}:{self.part.stop}]")


class Fragment(NamedTuple):
    pieces: tuple[Piece, ...]

    def take(self, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Returns the pieces, by name, of arrays that are shaped like the weights."""

        def take(array: jax.Array, part: range | None) -> jax.Array:
            return array if part is None else array.reshape(-1)[part.start : part.stop]

        return {piece.name: take(arrays[piece.weight], piece.part) for piece in self.pieces}

    def put(
        self, arrays: Mapping[str, jax.Array], pieces: Mapping[str, jax.Array]
    ) -> dict[str, jax.Array]:
        """Undoes `take`. The arrays keep their types."""
        result = dict(arrays)
        for piece in self.pieces:
            old = arrays[piece.weight]
            new = pieces[piece.name].astype(old.dtype)
            if piece.part is not None:
                new = lax.dynamic_update_slice(old.reshape(-1), new, (piece.part.start,))
            result[piece.weight] = new.reshape(old.shape)
        return result


def cut(params: Mapping[str, Any], count: int) -> list[Fragment]:
    """Lays the weights end to end, in the order of their names, and cuts that into equal runs."""
    sizes = {name: math.prod(params[name].shape) for name in sorted(params)}
    edges = [sum(sizes.values()) * i // count for i in range(count + 1)]
    fragments: list[list[Piece]] = [[] for _ in range(count)]
    start = 0
    for name, size in sizes.items():
        for i, pieces in enumerate(fragments):
            part = range(max(edges[i] - start, 0), min(edges[i + 1] - start, size))
            if part or (not size and not i):
                pieces.append(Piece(name, None if len(part) == size else part))
        start += size
    return [Fragment(tuple(pieces)) for pieces in fragments]
