"""Train JAX models on many devices and hosts, export them, and inspect the programs.

Names load on first use, so importing the package starts no backend and imports no flax.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0.dev0"

if TYPE_CHECKING:
    from jaxdist.checkpoints import Checkpoints as Checkpoints
    from jaxdist.cluster import ClusterSpec as ClusterSpec
    from jaxdist.cluster import barrier as barrier
    from jaxdist.cluster import initialize as initialize
    from jaxdist.data import unsplit as unsplit
    from jaxdist.export import load as load
    from jaxdist.export import save as save
    from jaxdist.export import to_static as to_static
    from jaxdist.loop import fit as fit
    from jaxdist.losses import Loss as Loss
    from jaxdist.losses import Statistic as Statistic
    from jaxdist.losses import auc as auc
    from jaxdist.losses import click_through as click_through
    from jaxdist.program import InputSpec as InputSpec
    from jaxdist.program import Program as Program
    from jaxdist.program import load_program as load_program
    from jaxdist.replicas import REPLICA_AXIS as REPLICA_AXIS
    from jaxdist.replicas import Mirrored as Mirrored
    from jaxdist.replicas import MirroredVariable as MirroredVariable
    from jaxdist.replicas import PerReplica as PerReplica
    from jaxdist.replicas import Replicas as Replicas
    from jaxdist.replicas import is_distributed_variable as is_distributed_variable
    from jaxdist.replicas import regroup as regroup
    from jaxdist.replicas import select_replica as select_replica
    from jaxdist.replicas import select_replica_mirrored as select_replica_mirrored
    from jaxdist.states import TrainState as TrainState
    from jaxdist.sync import AdaptiveLocalSGD as AdaptiveLocalSGD
    from jaxdist.sync import DiLoCo as DiLoCo
    from jaxdist.sync import Exchange as Exchange
    from jaxdist.sync import GradAllReduce as GradAllReduce
    from jaxdist.sync import LocalSGD as LocalSGD
    from jaxdist.sync import PowerSGD as PowerSGD
    from jaxdist.sync import Strategy as Strategy
    from jaxdist.sync import StrategyState as StrategyState
    from jaxdist.sync import assign_group_by_size as assign_group_by_size
    from jaxdist.targets import target_devices as target_devices
    from jaxdist.training import DataParallel as DataParallel
    from jaxdist.training import check_drift as check_drift
    from jaxdist.training import check_equivalence as check_equivalence
    from jaxdist.training import choose_layout as choose_layout
    from jaxdist.training import choose_strategy as choose_strategy

_NAMES = {
    "cluster": ("ClusterSpec", "barrier", "initialize"),
    "export": ("load", "save", "to_static"),
    "program": ("InputSpec", "Program", "load_program"),
    "replicas": (
        "REPLICA_AXIS",
        "Mirrored",
        "MirroredVariable",
        "PerReplica",
        "Replicas",
        "is_distributed_variable",
        "regroup",
        "select_replica",
        "select_replica_mirrored",
    ),
    "sync": (
        "AdaptiveLocalSGD",
        "DiLoCo",
        "Exchange",
        "GradAllReduce",
        "LocalSGD",
        "PowerSGD",
        "Strategy",
        "StrategyState",
        "assign_group_by_size",
    ),
    "losses": ("Loss", "Statistic", "auc", "click_through"),
    "data": ("unsplit",),
    "states": ("TrainState",),
    "training": (
        "DataParallel",
        "check_drift",
        "check_equivalence",
        "choose_layout",
        "choose_strategy",
    ),
    "targets": ("target_devices",),
    "checkpoints": ("Checkpoints",),
    "loop": ("fit",),
}
_PACKAGES = (*_NAMES, "fleet", "inspection", "recipes")
_HOMES = {name: package for package, names in _NAMES.items() for name in names}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxdist.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxdist' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxdist.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_PACKAGES, "__version__"])
