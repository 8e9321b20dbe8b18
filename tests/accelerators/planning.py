"""Shared by the tests of steps for GPUs. Those that compile for one need the extra `plan`."""

import contextlib
import dataclasses
import unittest
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxdist
from jaxdist import targets
from jaxdist.platforms import _platform


@contextlib.contextmanager
def as_on_gpu(capacity=2**40):
    """Makes a GPU's choices for CPU devices, so that the steps that it gets can be run."""
    like = dataclasses.replace(_platform.platform_named("gpu"), options={}, queued_bytes=2**24)
    with (
        mock.patch.dict(_platform._PLATFORMS, cpu=like),
        mock.patch.object(targets, "capacity", lambda devices: capacity),
    ):
        yield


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
