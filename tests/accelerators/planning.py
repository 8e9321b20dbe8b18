"""Shared by the tests that compile for GPUs. They are skipped without the extra `plan`."""

import unittest

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxdist
from jaxdist import targets


def devices(card="h100", **options):
    try:
        return jaxdist.target_devices(card, **options)
    except ModuleNotFoundError as error:
        raise unittest.SkipTest(str(error)) from None


def schedule_of(compiled, devices):
    return targets.Schedule.read(compiled.as_text(), len(devices))


def spread(devices, shape, *axes, dtype="bfloat16"):
    """Returns the type of an array on a mesh whose one axis is "d"."""
    sharding = NamedSharding(Mesh(np.array(devices), ("d",)), PartitionSpec(*axes))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
