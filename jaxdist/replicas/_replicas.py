"""The devices that act as replicas, and computations on all of them at once."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, keystr

from jaxdist.replicas._values import Distributed, Mirrored, MirroredVariable, PerReplica, Reduction

REPLICA_AXIS = "replica"
"""The name of the mapped axis, for collectives and `BatchNorm(axis_name=...)`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Joined:
    """The replicas' values joined along their first axis, which needs no copy."""

    array: jax.Array
    scalar: bool = dataclasses.field(metadata={"static": True})  # Then that axis was added.

    def unwrap(self, part: jax.Array) -> jax.Array:
        return part.reshape(()) if self.scalar else part


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Constant:
    value: Hashable


def _is_wrapped(node: Any) -> bool:
    return isinstance(node, _Joined | _Constant)


def _is_numeric(leaf: Any) -> bool:
    """Whether a leaf belongs on a device. A bool does not: it steers Python control flow."""
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_) or type(leaf) in (
        int,
        float,
        complex,
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_each_replica(fn: Callable[..., Any], mesh: Mesh, out_spec: PartitionSpec, args: Any) -> Any:
    def unwrap(node: _Joined | _Constant) -> Any:
        return node.value if isinstance(node, _Constant) else node.unwrap(node.array)

    def wrap(leaf: Any) -> Any:
        if not _is_numeric(leaf):
            return _Constant(leaf)
        return _Joined(jnp.atleast_1d(leaf), jnp.ndim(leaf) == 0)

    def local(args: Any) -> Any:
        result = fn(*jax.tree.map(unwrap, args, is_leaf=_is_wrapped))
        return jax.tree.map(wrap, result) if out_spec else result

    # With checking on, jax.grad would sum the gradient of a mirrored value behind the user's back.
    return jax.shard_map(
        local, mesh=mesh, in_specs=PartitionSpec(REPLICA_AXIS), out_specs=out_spec, check_vma=False
    )(args)


def _sum(x: jax.Array) -> jax.Array:
    return jax.lax.psum(x, REPLICA_AXIS)


def _mean(x: jax.Array) -> jax.Array:
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    wide = jnp.float32 if dtype.itemsize < 4 else dtype  # The sum may overflow float16.
    return jax.lax.pmean(x.astype(wide), REPLICA_AXIS).astype(dtype)


def first(x: jax.Array) -> jax.Array:
    """Returns replica 0's value on every replica, bit for bit. Call it inside `shard_map`."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(first(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    bits = x.reshape(-1).view(jnp.uint32 if x.dtype.itemsize >= 4 else jnp.uint8)
    own = jnp.where(jax.lax.axis_index(REPLICA_AXIS) == 0, bits, jnp.zeros_like(bits))
    return _sum(own).view(x.dtype).reshape(x.shape)


def _reduction(name: str) -> Callable[[jax.Array], jax.Array]:
    if name not in ("sum", "mean"):
        raise ValueError(f"There is no reduction {name!r}. Use 'sum' or 'mean'.")
    return _sum if name == "sum" else _mean


def _by_process(devices: Sequence[jax.Device]) -> list[jax.Device]:
    return sorted(devices, key=operator.attrgetter("process_index"))


def _first_devices(count: int) -> list[jax.Device]:
    """Returns `count` devices, equally many from each process."""
    processes, available = jax.process_count(), jax.device_count()
    if count < 1 or count % processes:
        raise ValueError(
            f"Cannot make {count} replicas. Ask for "
            + ("at least one." if processes == 1 else f"a multiple of the {processes} processes.")
        )
    groups = itertools.groupby(_by_process(jax.devices()), operator.attrgetter("process_index"))
    devices = [d for _, group in groups for d in itertools.islice(group, count // processes)]
    if len(devices) < count:
        raise ValueError(
            f"Cannot make {count} replicas from {available} {jax.default_backend()} device(s). "
            f"Ask for fewer or, on CPU, call jaxdist.initialize(cpu_devices={count // processes}) "
            "before any other use of JAX."
        )
    return devices


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Replicas:
    """A set of devices that each run the same computation, and their mesh.

    In a job of several processes, every process calls the methods, and a `PerReplica` or
    `Mirrored` holds the values of this process's devices only.

    Args:
        devices: A count, taken evenly from all processes, or a list. By default, all devices.

    Attributes:
        mesh: The devices, ordered by process, on one axis named `REPLICA_AXIS`.

    Examples:
        >>> replicas = Replicas(2)
        >>> totals = replicas.run(jnp.sum, replicas.split(np.arange(4.0)))
        >>> [float(total) for total in totals.values], float(replicas.reduce("mean", totals))
        ([1.0, 5.0], 3.0)
    """

    mesh: Mesh

    def __init__(self, devices: int | Sequence[jax.Device] | None = None) -> None:
        if isinstance(devices, int | np.integer) and not isinstance(devices, bool):
            devices = _first_devices(int(devices))
        elif devices is None:
            devices = jax.devices()
        if not isinstance(devices, Iterable) or not all(isinstance(d, jax.Device) for d in devices):
            raise TypeError(f"Replicas takes a count or a list of jax.Device, not {devices!r}.")
        if len(set(devices)) < len(devices):
            raise ValueError(f"{devices} repeats a device. Each replica needs its own.")
        if not any(d.process_index == d.client.process_index() for d in devices):
            raise ValueError(f"{devices} has no device of this process. Give it at least one.")
        object.__setattr__(self, "mesh", Mesh(np.array(_by_process(devices)), (REPLICA_AXIS,)))

    def __repr__(self) -> str:
        return f"Replicas({list(self.devices)})"

    @functools.cached_property
    def devices(self) -> tuple[jax.Device, ...]:
        """The device of each replica, over all processes."""
        return tuple(self.mesh.devices.flat)

    @functools.cached_property
    def local_devices(self) -> tuple[jax.Device, ...]:
        """Those of `devices` that belong to this process."""
        return tuple(self.mesh.local_devices)

    @property
    def size(self) -> int:
        """The number of replicas, over all processes."""
        return self.mesh.size

    def mirror(self, tree: Any) -> Any:
        """Returns `tree` with each array or number `Mirrored`: rank 0's, on every device."""

        def copy(path: KeyPath, leaf: Any) -> Any:
            if not _is_numeric(leaf):
                return leaf
            return Mirrored(self._parts(self._replicate(path, leaf)))

        return jax.tree.map_with_path(copy, tree)

    def split(self, batch: Any) -> Any:
        """Returns `batch` with each array cut into a `PerReplica` of equal runs of rows.

        Args:
            batch: A pytree of arrays with one leading size, the same on every process.

        Raises:
            ValueError: If the leading sizes differ, or are no multiple of `size`.
        """
        sizes = {keystr(p): np.shape(leaf)[:1] for p, leaf in jax.tree.leaves_with_path(batch)}
        lead = next(iter(sizes), "")
        for name, size in sizes.items():
            if not size:
                raise ValueError(f"batch{name} is no array of rows. Pass it to `run` as it is.")
            if size != sizes[lead]:
                raise ValueError(
                    f"batch{name} has {size[0]} rows, but batch{lead} has {sizes[lead][0]}. "
                    "Give all arrays of a batch one leading size."
                )
            if size[0] % self.size:
                raise ValueError(
                    f"batch{name} has {size[0]} rows, which {self.size} replicas cannot share "
                    f"equally. Use a multiple of {self.size}, or DataParallel, which takes any."
                )
        sharding = NamedSharding(self.mesh, PartitionSpec(REPLICA_AXIS))

        def cut(leaf: Any) -> PerReplica:
            if isinstance(leaf, jax.Array):
                return PerReplica(self._parts(jax.device_put(leaf, sharding)))
            array = jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
            return PerReplica(self._parts(array))

        return jax.tree.map(cut, batch)

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Calls `fn` on every replica, as one compiled program.

        Collectives over `REPLICA_AXIS` work in `fn`, and `jax.grad` gives each replica its own
        gradient. As with `jax.jit`, the program is kept for later calls with the same `fn`.

        Args:
            fn: A pure function, written for one device.
            *args: Pytrees. Each replica gets its own value of a `PerReplica`, `Mirrored` or
                variable, and all of a bare array or number. Other leaves, such as strings and
                bools, are constants of the program.

        Returns:
            What `fn` returns, each array a `PerReplica` whose values stay on their devices.
        """

        def join(path: KeyPath, leaf: Any) -> _Joined | _Constant:
            if _is_numeric(leaf) or isinstance(leaf, Distributed | MirroredVariable):
                return self._join(f"args{keystr(path)}", leaf)
            return _Constant(leaf)

        def separate(node: _Joined | _Constant) -> Any:
            if isinstance(node, _Constant):
                return node.value
            with jax.set_mesh(None):
                return PerReplica(map(node.unwrap, self._parts(node.array)))

        result = self._call(fn, PartitionSpec(REPLICA_AXIS), jax.tree.map_with_path(join, args))
        return jax.tree.map(separate, result, is_leaf=_is_wrapped)

    def reduce(self, op: Reduction, value: Any) -> Any:
        """Returns the element-wise "sum" or "mean" over all replicas, as replicated arrays.

        Args:
            op: "sum" or "mean".
            value: A pytree of `PerReplica`. A bare leaf counts once for each replica.
        """
        fn = _reduction(op)

        def reduce_leaf(path: KeyPath, leaf: Any) -> jax.Array:
            return self._call(fn, PartitionSpec(), (self._join(f"value{keystr(path)}", leaf),))

        return jax.tree.map_with_path(reduce_leaf, value)

    def variable(self, value: Any, aggregation: Reduction = "sum") -> MirroredVariable:
        """Returns a variable that starts from rank 0's `value`.

        Examples:
            >>> count = Replicas(2).variable(10.0).add(PerReplica([1.0, 2.0]))
            >>> float(count.value)
            13.0
        """
        _reduction(aggregation)
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        return MirroredVariable(self._replicate((), array), aggregation, self)

    def _call(self, fn: Callable[..., Any], out_spec: PartitionSpec, args: Any) -> Any:
        with jax.set_mesh(self.mesh):  # shard_map refuses to run under a caller's other mesh.
            return _on_each_replica(fn, self.mesh, out_spec, args)

    def _parts(self, array: jax.Array) -> list[jax.Array]:
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        return [shards[device] for device in self.local_devices]

    def _replicate(self, path: KeyPath, leaf: Any) -> jax.Array:
        replicated = NamedSharding(self.mesh, PartitionSpec())
        if replicated.is_fully_addressable:
            return jax.device_put(leaf, replicated)
        return self._call(first, PartitionSpec(), (self._join(f"tree{keystr(path)}", leaf),))

    def _join(self, name: str, leaf: Any) -> _Joined:
        count = len(self.local_devices)
        if isinstance(leaf, Distributed | MirroredVariable):
            values = leaf.values
        elif isinstance(leaf, jax.Array) and leaf.is_fully_replicated:
            values = (leaf.addressable_data(0),) * count
        else:
            values = (leaf,) * count
        if len(values) != count:
            raise ValueError(
                f"{name} has {len(values)} values, but this process has {count} replicas. "
                "Give it one for each."
            )
        for value in values:
            if not (_is_numeric(value) or isinstance(value, bool)):
                raise TypeError(
                    f"{name} holds a {type(value).__name__}, not an array. Use `regroup` to move "
                    "containers outside the PerReplica."
                )
        with jax.set_mesh(None):
            parts = [jax.device_put(v, d) for v, d in zip(values, self.local_devices, strict=True)]
            first = parts[0]
            for replica, part in enumerate(parts):
                if (part.shape, part.dtype) != (first.shape, first.dtype):
                    raise ValueError(
                        f"{name} is {first.dtype}{list(first.shape)} on replica 0 but "
                        f"{part.dtype}{list(part.shape)} on replica {replica}. One program runs "
                        "on all replicas, so give them one shape and dtype."
                    )
            parts = [part.reshape(part.shape or (1,)) for part in parts]
        shape = (self.size * parts[0].shape[0], *parts[0].shape[1:])
        sharding = NamedSharding(self.mesh, PartitionSpec(REPLICA_AXIS))
        array = jax.make_array_from_single_device_arrays(shape, sharding, parts)
        return _Joined(array, scalar=first.ndim == 0)
