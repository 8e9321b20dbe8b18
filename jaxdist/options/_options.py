"""The arguments of a trainer, and their checks."""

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

from jaxdist.options._trainable import require_trainable
from jaxdist.placement import ProcessReplicas, Topology
from jaxdist.replicas import REPLICA_AXIS, Replicas
from jaxdist.sync import GradAllReduce, Strategy, count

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


def call_loss(loss_fn: LossFn, *args: Any, **offered: Any) -> Any:
    """Calls a loss function with those of `train` and `step` that it asks for."""
    return loss_fn(*args, **{name: offered[name] for name in keywords_of(loss_fn)})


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


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """The arguments of `DataParallel`, checked. Planning turns them into values."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    strategy: Strategy = dataclasses.field(default_factory=GradAllReduce)
    replicas: Replicas
    micro_batches: int = 1
    trainable: Any = None
    shard_optimizer: bool = False
    donate: bool = True
    batch_view: str = "auto"
    shard_weights: bool | Callable[[str, jax.ShapeDtypeStruct], PartitionSpec | None] = False
    mesh: Mesh | None = None
    batch_axes: str | Sequence[str] | None = None
    compute_dtype: Any = None
    axis_name: str = REPLICA_AXIS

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
        if not isinstance(self.axis_name, str):
            raise TypeError(f"axis_name is {self.axis_name!r}. Pass a string, such as 'batch'.")
        axes, names = self.topology.batch_axes, self.topology.mesh.axis_names
        if not axes or len(set(axes) & set(names)) < len(axes):
            raise ValueError(
                f"batch_axes is {self.batch_axes!r}, but the mesh has the axes {names}. Name one "
                "or more of those, each once."
            )
        require_trainable(self.trainable)
        self._require_compatible()

    def _require_compatible(self) -> None:
        if self.shard_optimizer and self.strategy.local:
            raise ValueError(
                f"shard_optimizer cannot work with {type(self.strategy).__name__}, under which "
                "each replica has its own optimizer state. Use GradAllReduce or PowerSGD."
            )
        if self.whole_option and not (self.strategy.exact or self.replicas_are_processes):
            raise ValueError(
                f"{self.whole_option} cannot work with {self.strategy}, which needs each "
                "replica's own gradient of whole weights. Use GradAllReduce()."
            )
        if (
            self.whole_option
            and self.batch_view == "per_replica"
            and not self.replicas_are_processes
        ):
            raise ValueError(
                f"{self.whole_option} cannot work with batch_view='per_replica', since XLA then "
                "divides a step on the whole batch among the devices. Leave out one of the two."
            )

    @functools.cached_property
    def topology(self) -> Topology:
        axes = (self.batch_axes,) if isinstance(self.batch_axes, str) else self.batch_axes
        if self.replicas_are_processes:
            found = ProcessReplicas.of(self.replicas.devices)
            if axes is None or tuple(axes) == (REPLICA_AXIS,):
                return found
            return dataclasses.replace(found, batch_axes=tuple(axes))
        mesh = self.replicas.mesh if self.mesh is None else _auto(self.mesh)
        return Topology(mesh, mesh.axis_names[:1] if axes is None else tuple(axes))

    @property
    def user_mesh(self) -> Mesh | None:
        """The mesh that the user's code runs under. Ours would upset flax's annotations."""
        return None if self.mesh is None else self.topology.mesh

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The names under which the user's code finds the replicas."""
        return tuple(dict.fromkeys((REPLICA_AXIS, self.axis_name)))

    @property
    def replicas_are_processes(self) -> bool:
        """Whether each process is one replica, whose weights are split over its devices."""
        is_ours = self.mesh is None and self.batch_view != "whole"
        return bool(self.shard_weights) and self.strategy.local and is_ours

    @property
    def whole_option(self) -> str | None:
        """The argument that rules out the per-replica program, if any does."""
        options = {
            "batch_view='whole'": self.batch_view == "whole",
            "shard_weights": self.shard_weights,
            "mesh": self.mesh is not None,
        }
        return next((option for option, is_given in options.items() if is_given), None)

    @property
    def dtype(self) -> np.dtype | None:
        """`compute_dtype`, in one spelling."""
        return None if self.compute_dtype is None else jnp.dtype(self.compute_dtype)
