"""What a strategy's hooks use to reach the other replicas."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxdist._compat import tracing
from jaxdist.platforms import Platform, platform_of
from jaxdist.sync import _buckets, _settings, _wire
from jaxdist.sync._axis import Axis

Arrays = dict[str, jax.Array]
T = TypeVar("T")


@dataclasses.dataclass
class BucketLog:
    """Notes, while a step is traced, what each bucket holds and how often it is sent."""

    buckets: dict[str, tuple[tuple[str, ...], float]] = dataclasses.field(default_factory=dict)
    rate: float = 1.0

    @contextlib.contextmanager
    def bucket(self, names: Sequence[str]) -> Iterator[None]:
        scope = f"bucket{len(self.buckets)}"
        self.buckets[scope] = (tuple(names), self.rate)
        with jax.named_scope(scope):
            yield

    @contextlib.contextmanager
    def at_rate(self, rate: float) -> Iterator[None]:
        outer, self.rate = self.rate, self.rate * rate
        try:
            yield
        finally:
            self.rate = outer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exchange:
    """One step, as a strategy's hook sees it. The trainer and `Strategy.wrap` make it.

    Every replica must make the same calls in the same order.

    Attributes:
        axis_name: The mapped axis, for collectives of your own.
        step: The number of this step, from 1.
        loss: This replica's loss. None under `wrap` if `update` was given no `value=`.
        learning_rate: The rate of this step if the optimizer's state shows it, as under
            `optax.inject_hyperparams`; otherwise None.
    """

    axis_name: Hashable
    step: jax.Array
    loss: jax.Array | None = None
    learning_rate: jax.Array | None = None
    _backward_order: Sequence[str] = ()
    _log: BucketLog = dataclasses.field(default_factory=BucketLog)
    _mesh: Mesh | None = None  # As for `Axis`.
    _platform: Platform | None = None  # By default that of the default devices.
    _syncs_outside: bool = False  # Whether delayed syncs are carried outside of the step.
    _leaves_sums: bool = False  # Whether the caller of the hook divides, and `mean` does not.
    _gradient_dtype: Any = None  # The type that plain gradients are summed in, if not their own.
    _sum_dtype: Any = None  # The same for what `mean` gets.

    def _for_gradients(self) -> "Exchange":
        return dataclasses.replace(self, _sum_dtype=self._gradient_dtype)

    @property
    def _axis(self) -> Axis:
        return Axis(self.axis_name, self._mesh)

    @property
    def size(self) -> int:
        """The number of replicas."""
        return lax.axis_size(self.axis_name)

    def mean(
        self,
        arrays: Mapping[str, jax.Array],
        riders: Mapping[str, jax.Array] | None = None,
        *,
        bucket_bytes: int | Sequence[int] | None = None,
        wire_dtype: Any = None,
    ) -> tuple[Arrays, Arrays]:
        """Averages arrays over the replicas, in flat buckets. All get the same bits.

        Args:
            arrays: Floating arrays by name. Weights fill the buckets in the order in which the
                backward pass makes their gradients.
            riders: Small arrays that join the last bucket and are never narrowed.
            bucket_bytes: As for `GradAllReduce`.
            wire_dtype: As for `GradAllReduce`.

        Returns:
            The means of `arrays` and of `riders`.
        """
        means, rider_means = dict(arrays), dict(riders or {})
        if self.size == 1:
            return means, rider_means
        wire_dtype = _settings.wire_dtype(wire_dtype)
        sum_dtype = self._sum_dtype if wire_dtype is None else None
        if wire_dtype is not None and wire_dtype.itemsize == 4:
            sum_dtype, wire_dtype = wire_dtype, None
        given, arrays = arrays, {name: _wire.cast(x, sum_dtype) for name, x in arrays.items()}
        buckets: list[tuple[list[str], list[str]]] = [
            (names, []) for names in self._plan(arrays, bucket_bytes)
        ]
        for names in self._plan(rider_means, 2**62):
            dtype = rider_means[names[0]].dtype
            hosts = [
                riding
                for members, riding in buckets
                if members and not riding
                if arrays[members[0]].dtype == dtype or _narrows(arrays[members[0]], wire_dtype)
            ]
            if hosts:
                hosts[-1].extend(names)
            else:
                buckets.append(([], names))

        mean = functools.partial(_wire.mean, axis=self._axis, wide=sum_dtype is not None)
        reduce: Any = self._axis.sum if self._leaves_sums else mean
        uncopied = self._platform.merged_bytes if self._platform else math.inf

        def send(members: list[str], riding: list[str], load: list[jax.Array]) -> list[jax.Array]:
            extra = [rider_means[name] for name in riding]
            with self._log.bucket(members or riding):
                if load and _narrows(load[0], wire_dtype):
                    parts = [load, extra] if extra else [load]
                    dtypes = [wire_dtype, *(array.dtype for array in extra[:1])]
                    return _wire.narrow_mean(parts, dtypes, self._axis)
                return _wire.on_flat(reduce, load + extra, uncopied)

        sends = [functools.partial(send, *bucket) for bucket in buckets]
        loads = [[arrays[name] for name in members] for members, _ in buckets]
        for (members, riding), results in zip(buckets, self._in_turn(sends, loads), strict=True):
            pairs = zip(members, results, strict=False)
            means.update({name: result.astype(given[name].dtype) for name, result in pairs})
            rider_means.update(zip(riding, results[len(members) :], strict=True))
        return means, rider_means

    def _own_sums(self, grads: Mapping[tuple[str, ...], jax.Array]) -> dict[Any, jax.Array]:
        """Sums gradients, and returns this replica's part of each one's first axis.

        The replicas must divide that axis. The keys name the weights that an array holds.
        """
        rank = {name: i for i, name in enumerate(self._backward_order)}
        order = sorted(grads, key=lambda names: max(rank.get(name, 0) for name in names))

        loads = [_wire.cast(grads[names], self._gradient_dtype) for names in order]
        turns = _buckets.assign_group_by_size(loads, [False] * len(loads))

        is_sound = (self._platform or platform_of(None)).scatters_soundly
        scatter = _wire.scattered if is_sound else _wire.scattered_by_hand

        def send(turn: list[int], load: list[jax.Array]) -> list[jax.Array]:
            with self._log.bucket([name for i in turn for name in order[i]]):
                return [scatter(grad, self._axis) for grad in load]

        sends = [functools.partial(send, turn) for turn in turns]
        results = self._in_turn(sends, [[loads[i] for i in turn] for turn in turns])
        pairs = zip(itertools.chain(*turns), itertools.chain(*results), strict=True)
        return {order[i]: own.astype(grads[order[i]].dtype) for i, own in pairs}

    def _in_turn(self, sends: Sequence[_wire.Send], loads: Sequence[Any]) -> list[list[jax.Array]]:
        if self._platform is not None and self._platform.overlaps:
            return _wire.in_turn(sends, loads)
        return [send(load) for send, load in zip(sends, loads, strict=True)]

    def when(
        self, condition: jax.Array, then: Callable[[], T], otherwise: Callable[[], T], rate: float
    ) -> T:
        """Runs one of two functions, and sends only what that one sends.

        Args:
            condition: A boolean scalar that is equal on all replicas.
            then: What to do if it holds.
            otherwise: What to do if not. Both return the same structure and types.
            rate: The share of steps on which the condition holds in the long run. Only the
                traffic report reads it.
        """
        varying = None
        if tracing.checks_variance(self.axis_name):
            # lax.cond needs both results typed alike, and a mean is typed as shared.
            varying = jax.tree.map(
                lambda *both: any(tracing.varies(x, self.axis_name) for x in (*both, condition)),
                jax.eval_shape(then),
                jax.eval_shape(otherwise),
            )

        def branch(fn: Callable[[], T], share: float) -> Callable[[], T]:
            def run() -> T:
                with self._log.at_rate(share):
                    result = fn()
                return result if varying is None else jax.tree.map(self._retype, result, varying)

            return run

        return lax.cond(condition, branch(then, rate), branch(otherwise, 1 - rate))

    def _retype(self, array: jax.Array, varying: bool) -> jax.Array:
        if varying and not tracing.varies(array, self.axis_name):
            return lax.pcast(array, self.axis_name, to="varying")
        return array

    def _plan(self, arrays: Mapping[str, Any], limits: Any) -> list[list[str]]:
        """Returns the buckets, in the order in which they can leave."""
        position = {name: i for i, name in enumerate(arrays)}
        ordered = dict.fromkeys([*self._backward_order, *arrays])
        names = [name for name in ordered if name in arrays and arrays[name].size]
        tensors = [arrays[name] for name in names]
        alone = [False] * len(names)
        if limits is None:
            limits = _buckets.DEFAULT_LIMIT
            platform = self._platform or platform_of(None)
            alone = [_buckets.nbytes(tensor) >= platform.uncopied_bytes for tensor in tensors]
        groups = _buckets.assign_group_by_size(tensors, alone, limits, range(len(names)))
        # Within a bucket the caller's order holds: arrays that it keeps adjacent need no copy.
        return [sorted((names[i] for i in group), key=position.__getitem__) for group in groups]


def _narrows(array: jax.Array, wire_dtype: Any) -> bool:
    return wire_dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
