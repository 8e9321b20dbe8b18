"""The wrappers that hold one value for each replica. All are leaves to `jax.tree`."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp

Reduction = Literal["sum", "mean"]


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Distributed:
    """One value for each of this process's replicas."""

    values: tuple[Any, ...]

    def __init__(self, values: Iterable[Any]) -> None:
        object.__setattr__(self, "values", tuple(values))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.values!r})"


class PerReplica(Distributed):
    """Values that may differ between replicas, such as the parts of a batch.

    Attributes:
        values: A tuple with one value for each of this process's replicas.

    Examples:
        >>> PerReplica(["a", "b"]).values
        ('a', 'b')
    """


class Mirrored(Distributed):
    """Copies of one value, one for each replica. Nothing checks that they agree.

    Attributes:
        values: A tuple with one copy for each of this process's replicas.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class MirroredVariable:
    """An immutable array with a copy on each replica. `Replicas.variable` makes one.

    Attributes:
        value: The array, replicated over all replicas.
        aggregation: How `add` combines the replicas' contributions.
        replicas: The `Replicas` that it lives on.
    """

    value: jax.Array
    aggregation: Reduction
    replicas: Any

    @property
    def values(self) -> tuple[jax.Array, ...]:
        """The copies on this process's devices. `regroup` turns them back into the variable."""
        values = _Components(self._components)
        values.owner = self
        return values

    @functools.cached_property
    def _components(self) -> tuple[jax.Array, ...]:
        # New objects over the same buffers: two variables may be made from one array.
        components = tuple(
            jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part])
            for part in self.replicas._parts(self.value)
        )
        _OWNERS.update((id(component), self) for component in components)
        return components

    def add(self, per_replica: Any) -> "MirroredVariable":
        """Returns the variable plus the sum or mean of `per_replica`. Every process calls it.

        Raises:
            ValueError: If the result would have another shape.
            TypeError: If the result does not fit the dtype, as a mean does not fit integers.
        """
        change = self.replicas.reduce(self.aggregation, per_replica)
        if not isinstance(change, jax.Array):
            raise TypeError(f"add takes one PerReplica or array, not {type(change).__name__}.")
        if change.shape not in ((), self.value.shape):
            raise ValueError(
                f"Cannot add values of shape {change.shape} to a variable of shape "
                f"{self.value.shape}. Give each replica a scalar or an array of that shape."
            )
        dtype = self.value.dtype
        if jnp.issubdtype(change.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"The {self.aggregation} of the values is {change.dtype}, which a variable of "
                f"{dtype} would truncate. Make the variable from a float."
            )
        with jax.set_mesh(self.replicas.mesh):
            return dataclasses.replace(self, value=self.value + change.astype(dtype))


class _Components(tuple[jax.Array, ...]):
    """Keeps its variable alive, so that `regroup(v.add(x).values)` still finds it."""

    owner: MirroredVariable


# By the id of a component, which is valid for as long as the variable holds the component.
_OWNERS: weakref.WeakValueDictionary[int, MirroredVariable] = weakref.WeakValueDictionary()


def owner_of(value: Any) -> MirroredVariable | None:
    """Returns the variable that `value` is a component of, if any."""
    return _OWNERS.get(id(value))


def is_distributed_variable(v: Any) -> bool:
    """Whether `v` is a `MirroredVariable`. One of its `values` is not."""
    return isinstance(v, MirroredVariable)
