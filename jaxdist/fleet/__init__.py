"""Paddle Fleet's names, with its argument names, over the rest of jaxdist.

There are no parameter servers, and Paddle's own program files are not read.
"""

from jaxdist.fleet import collective
from jaxdist.fleet._programs import load_program, save_program
from jaxdist.fleet._roles import (
    PaddleCloudRoleMaker,
    Role,
    UserDefinedRoleMaker,
    check_all_trainers_ready,
    init,
    worker_index,
    worker_num,
)
from jaxdist.fleet._run_cmd import run_cmd
from jaxdist.fleet._train_program import TrainProgram
from jaxdist.fleet._transpiler import DistributeTranspiler, DistributeTranspilerConfig
from jaxdist.fleet._util import FleetUtil

__all__ = [
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "FleetUtil",
    "PaddleCloudRoleMaker",
    "Role",
    "TrainProgram",
    "UserDefinedRoleMaker",
    "check_all_trainers_ready",
    "collective",
    "init",
    "load_program",
    "run_cmd",
    "save_program",
    "worker_index",
    "worker_num",
]
