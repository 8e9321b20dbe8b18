"""What planning needs of a batch: its shapes, and which devices share its rows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist.placement import SPLIT, WHOLE

# For each set of rows, their number and the devices that share them.
Groups = tuple[tuple[int, tuple[int, ...]], ...]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Unsplit:
    """A part of a batch that is not rows. `unsplit` makes it."""

    tree: Any

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return [(jax.tree_util.GetAttrKey("tree"), self.tree)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Unsplit":
        return cls(*children)


def unsplit(tree: Any) -> Any:
    """Marks a part of a batch that is not rows, such as a graph's edges.

    Every device gets all of it, and the loss sees the bare tree. Its arrays may have any shapes,
    and each new shape compiles.

    Examples:
        >>> import jaxdist, optax
        >>> loss_fn = lambda w, batch, key: w * batch["inside"].mean() + batch["edge"].sum()
        >>> trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.1), replicas=2)
        >>> batch = {"inside": np.ones(8), "edge": unsplit(np.ones(3))}
        >>> float(trainer.step(trainer.init(1.0), batch)[1]["loss"])
        4.0
    """
    return Unsplit(bare(as_pytree(tree)))


def is_unsplit(node: Any) -> bool:
    return isinstance(node, Unsplit)


def bare(batch: Any) -> Any:
    """Returns the batch as the loss sees it."""
    return jax.tree.map(lambda x: x.tree if is_unsplit(x) else x, batch, is_leaf=is_unsplit)


def as_pytree(batch: Any) -> Any:
    """Makes a dict of each `Mapping` that JAX does not know, such as a tokenizer's result."""
    return jax.tree.map(lambda x: as_pytree(dict(x)) if isinstance(x, Mapping) else x, batch)


def _has_rows(node: Any) -> bool:
    return not is_unsplit(node) and bool(np.ndim(node))


def map_rows(fn: Callable[[Any], Any], batch: Any) -> Any:
    """Applies `fn` to the leaves that have rows, and keeps the scalars and the unsplit parts."""
    return jax.tree.map(lambda x: fn(x) if _has_rows(x) else x, batch, is_leaf=is_unsplit)


def row_marks(batch: Any) -> list[bool]:
    """Says of each leaf whether it has rows."""
    nodes = jax.tree.leaves(batch, is_leaf=is_unsplit)
    return [_has_rows(node) for node in nodes for _ in jax.tree.leaves(node)]


def count_rows(batch: Any) -> int:
    """Returns the leading size of a batch, or 0 without rows. It neither checks nor copies."""
    nodes = jax.tree.leaves(as_pytree(batch), is_leaf=is_unsplit)
    return next((np.shape(node)[0] for node in nodes if _has_rows(node)), 0)


def batch_specs(batch: Any) -> Any:
    specs = [SPLIT if has_rows else WHOLE for has_rows in row_marks(batch)]
    return jax.tree.unflatten(jax.tree.structure(batch), specs)


class Form(NamedTuple):
    """A batch but for its values and its number of rows.

    Attributes:
        leaves: For each, whether it has rows, its shape without those, and its type.
    """

    treedef: Any
    leaves: tuple[tuple[bool, tuple[int, ...], Any], ...]

    @property
    def has_rows(self) -> bool:
        return any(has_rows for has_rows, _, _ in self.leaves)

    @property
    def name(self) -> str:
        """Tells batches of other shapes apart. Checkpoints store it."""
        return str([shape for _, shape, _ in self.leaves])

    def abstract(self, rows: int, mesh: Mesh | None = None) -> Any:
        """Returns the types of such a batch. With `mesh` it lies on those devices."""

        def like(has_rows: bool, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            sharding = None if mesh is None else NamedSharding(mesh, SPLIT if has_rows else WHOLE)
            return jax.ShapeDtypeStruct((rows,) * has_rows + shape, dtype, sharding=sharding)

        return self.treedef.unflatten(like(*leaf) for leaf in self.leaves)


@dataclasses.dataclass(frozen=True)
class RowSplit:
    """Which rows each device, or each replica, gets.

    Attributes:
        share: The rows that each holds, padding included.
        counts: How many of those are real. They come first.
        starts: The first one's place among the rows that its process was given.
        order: The devices, in the order of their rows in the whole batch.
    """

    share: int
    counts: tuple[int, ...]
    starts: tuple[int, ...]
    order: tuple[int, ...]

    def real_rows(self) -> np.ndarray | None:
        """Returns where the batch's rows lie in the padded array, or None if they come first."""
        runs = [device * self.share + np.arange(self.counts[device]) for device in self.order]
        places = np.concatenate(runs).astype(np.int32)
        return None if (places == np.arange(len(places))).all() else places

    def count_table(self) -> np.ndarray:
        """Returns, for each replica, its number of real rows and that of the whole batch."""
        return np.array([(count, sum(self.counts)) for count in self.counts], np.int32)

    def among_devices(self, width: int) -> "RowSplit":
        """Passes each replica's rows on to its `width` devices, filling one after the other."""
        share = -(-self.share // width)
        offsets = range(0, width * share, share)
        return RowSplit(
            share,
            tuple(min(max(n - offset, 0), share) for n in self.counts for offset in offsets),
            tuple(start + offset for start in self.starts for offset in offsets),
            tuple(replica * width + i for replica in self.order for i in range(width)),
        )


@dataclasses.dataclass(frozen=True)
class BatchShapes:
    """A batch but for its values. One without rows counts as one row that every device has."""

    form: Form
    groups: Groups

    @functools.cached_property
    def size(self) -> int:
        """The number of rows, over all processes."""
        return sum(rows for rows, _ in self.groups)

    @property
    def even_size(self) -> int:
        """The size of a global batch that needs as much room on each device."""
        devices = sum(len(devices) for _, devices in self.groups)
        return self.least_share() * devices if self.groups[1:] else self.size

    def by_replica(self, width: int) -> "BatchShapes":
        """Returns these shapes with replicas of `width` devices in place of the devices."""
        groups = ((n, tuple(dict.fromkeys(i // width for i in own))) for n, own in self.groups)
        return BatchShapes(self.form, tuple(groups))

    def least_share(self) -> int:
        """Returns the fewest rows for each device that leave room for all."""
        return max(-(-rows // len(devices)) for rows, devices in self.groups)

    def split(self, share: int, spread: bool = False) -> RowSplit:
        """Fills one device after the other or, with `spread`, all as evenly as can be."""
        counts, starts = {}, {}
        for rows, devices in self.groups:
            rows, start = rows if self.form.has_rows else len(devices), 0
            for i, device in enumerate(devices):
                even = -(-(rows - start) // (len(devices) - i))
                starts[device], counts[device] = start, even if spread else min(rows - start, share)
                start += counts[device]
        by_device = (tuple(table[i] for i in sorted(table)) for table in (counts, starts))
        return RowSplit(share, next(by_device), next(by_device), tuple(counts))
