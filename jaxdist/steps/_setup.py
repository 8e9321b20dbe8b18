"""The settings of a trainer, as the functions that build its programs take them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxdist.replicas import REPLICA_AXIS, Replicas
from jaxdist.steps._trainable import require_trainable
from jaxdist.sync import GradAllReduce, Strategy, count

SHARD_AXIS = "replica_shard"  # The devices of a replica that is a whole process.
_FLOATS = ("bfloat16", "float16", "float32")

LossFn = Callable[..., Any]


def keywords_of(loss_fn: LossFn) -> list[str]:
    """Returns which of `train` and `step` a loss function asks for."""
    parameters = inspect.signature(loss_fn, follow_wrapped=False).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        parameters = inspect.signature(loss_fn).parameters  # A wrapper, such as `jax.jit`.
    bound = loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}
    return [
        name
        for name in ("train", "step")
        if name in parameters and name not in bound
        if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    ]


def require_loss_fn(loss_fn: LossFn) -> None:
    try:
        signature = inspect.signature(loss_fn, follow_wrapped=False)
        signature.bind("model", "batch", "key", **dict.fromkeys(keywords_of(loss_fn)))
    except TypeError as error:
        raise TypeError(
            f"loss_fn is called as loss_fn(model, batch, key), which fails: {error}. Give it those "
            "three parameters, even if it ignores the key. `train` and `step` go after a `*`."
        ) from None


def _auto(mesh: Any) -> Mesh:
    """Returns the mesh with axes that XLA partitions by itself: explicit ones break most losses."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is {mesh!r}. Pass a jax.sharding.Mesh, as jax.make_mesh makes.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _by_process(devices: Sequence[jax.Device]) -> Mesh:
    ranks = sorted({device.process_index for device in devices})
    rows = [[device for device in devices if device.process_index == rank] for rank in ranks]
    if len({len(row) for row in rows}) > 1:
        raise ValueError(
            "With shard_weights and a local strategy each process is one replica, but the "
            f"processes have {[len(row) for row in rows]} devices. Give each equally many."
        )
    return Mesh(np.array(rows), (REPLICA_AXIS, SHARD_AXIS))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """The arguments of `DataParallel`, checked. All that builds a program takes them."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    strategy: Strategy
    replicas: Replicas
    micro_batches: int
    trainable: Any
    shard_optimizer: bool
    donate: bool
    batch_view: str
    shard_weights: bool | Callable[[str, jax.ShapeDtypeStruct], PartitionSpec | None]
    given_mesh: Mesh | None
    given_batch_axes: str | Sequence[str] | None
    compute_dtype: Any

    def __post_init__(self) -> None:
        require_loss_fn(self.loss_fn)
        count("micro_batches", self.micro_batches, 1)
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer has type {type(self.optimizer).__name__}. Pass an optax "
                "transformation, such as optax.adam(1e-3) or the `tx` of an nnx.Optimizer."
            )
        if not isinstance(self.strategy, Strategy):
            raise TypeError(
                f"strategy is {self.strategy!r}. Pass an instance of a Strategy, such as "
                "jaxdist.GradAllReduce()."
            )
        if self.batch_view not in ("auto", "whole", "per_replica"):
            raise ValueError(
                f"batch_view is {self.batch_view!r}. Pass 'auto', 'whole' or 'per_replica'."
            )
        if not (isinstance(self.shard_weights, bool) or callable(self.shard_weights)):
            raise TypeError(
                f"shard_weights is {self.shard_weights!r}. Pass True, or a function of a weight's "
                "name and shape that returns a PartitionSpec."
            )
        if self.compute_dtype not in (None, *_FLOATS, *map(jnp.dtype, _FLOATS)):
            raise ValueError(f"compute_dtype is {self.compute_dtype!r}. Pass one of {_FLOATS}.")
        for axis in self.batch_axes or [None]:
            if axis not in self.mesh.axis_names or self.batch_axes.count(axis) > 1:
                raise ValueError(
                    f"batch_axes is {self.given_batch_axes!r}, but the mesh has the axes "
                    f"{self.mesh.axis_names}. Name one or more of those, each once."
                )
        require_trainable(self.trainable)
        self._require_compatible()

    def _require_compatible(self) -> None:
        if self.shard_optimizer and self.strategy.local:
            raise ValueError(
                f"shard_optimizer cannot work with {type(self.strategy).__name__}, under which "
                "each replica has its own optimizer state. Use GradAllReduce or PowerSGD."
            )
        if self.whole_option and not (self.is_exact or self.has_wide_replicas):
            raise ValueError(
                f"{self.whole_option} cannot work with {self.strategy}, which needs each "
                "replica's own gradient of whole weights. Use GradAllReduce()."
            )
        if self.whole_option and self.batch_view == "per_replica" and not self.has_wide_replicas:
            raise ValueError(
                f"{self.whole_option} cannot work with batch_view='per_replica', since XLA then "
                "divides a step on the whole batch among the devices. Leave out one of the two."
            )

    @functools.cached_property
    def updates(self) -> dict[Any, Any]:
        """The optimizer's traced steps, which `Update.of` keeps here."""
        return {}

    @functools.cached_property
    def mesh(self) -> Mesh:
        """Where the state lies."""
        if self.has_wide_replicas:
            return _by_process(self.replicas.devices)
        return self.replicas.mesh if self.given_mesh is None else _auto(self.given_mesh)

    @functools.cached_property
    def row_mesh(self) -> Mesh:
        """The same devices on one axis, among which batches are dealt."""
        return Mesh(self.mesh.devices.reshape(-1), (REPLICA_AXIS,))

    @property
    def user_mesh(self) -> Mesh | None:
        """The mesh that the user's code runs under. Ours would upset flax's annotations."""
        return None if self.given_mesh is None else self.mesh

    @property
    def batch_axes(self) -> tuple[str, ...]:
        if self.has_wide_replicas and self.given_batch_axes in (None, REPLICA_AXIS):
            return self.mesh.axis_names
        axes = self.mesh.axis_names[:1] if self.given_batch_axes is None else self.given_batch_axes
        return (axes,) if isinstance(axes, str) else tuple(axes)

    @property
    def has_wide_replicas(self) -> bool:
        """Whether each process is one replica, whose weights are split over its devices."""
        is_ours = self.given_mesh is None and self.batch_view != "whole"
        return bool(self.shard_weights) and self.strategy.local and is_ours

    @property
    def replica_count(self) -> int:
        return self.mesh.shape[REPLICA_AXIS] if self.has_wide_replicas else self.mesh.size

    @property
    def is_exact(self) -> bool:
        """Whether the strategy promises one device's result."""
        return type(self.strategy) is GradAllReduce and self.strategy.wire_dtype is None

    @property
    def whole_option(self) -> str | None:
        """The argument that rules out the per-replica program, if any does."""
        options = {
            "batch_view='whole'": self.batch_view == "whole",
            "shard_weights": self.shard_weights,
            "mesh": self.given_mesh is not None,
        }
        return next((option for option, is_given in options.items() if is_given), None)

    @property
    def scales_loss(self) -> bool:
        return self.compute_dtype is not None and jnp.dtype(self.compute_dtype) == jnp.float16
