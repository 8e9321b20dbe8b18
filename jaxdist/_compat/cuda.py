"""Uses JAX's CUDA plugin on a machine that has no card."""

import contextlib
import importlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

_PLUGINS = ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")
_SKIP_CHECKS = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"

# What `xla_gpu_mock_custom_calls` needs to compile the stand-in for cuDNN's attention.
STAND_IN_OPTIONS = {"xla_gpu_mock_custom_calls": True}


def _is_news(record: logging.LogRecord) -> bool:
    from jax._src import hardware_utils

    is_ours = any(f"{name}.initialize()" in record.getMessage() for name in _PLUGINS)
    return not is_ours or hardware_utils.has_visible_nvidia_gpu()


def hide_missing_libraries() -> None:
    """Keeps JAX from logging that CUDA's libraries are missing, if there is no card to use them."""
    logging.getLogger("jax._src.xla_bridge").addFilter(_is_news)


def load_compiler() -> bool:
    """Registers the plugin, which refuses that by itself without a card. False if there is none."""
    import jax
    from jax._src import xla_bridge

    hide_missing_libraries()
    jax.devices()  # Backends start only once, so the plugin will not be asked for a card.
    if "cuda" not in xla_bridge._topology_factories and importlib.util.find_spec("jax_plugins"):
        for name in filter(importlib.util.find_spec, _PLUGINS):
            with mock.patch.dict(os.environ, {_SKIP_CHECKS: "1"}):
                importlib.import_module(name).initialize()
            registration = xla_bridge._backend_factories["cuda"]
            registration.fail_quietly = True
            for callback in xla_bridge._plugin_callbacks:  # Such as that of custom_partitioning.
                callback(c_api=registration.c_api)
            break
    return "cuda" in xla_bridge._topology_factories


def is_compile_only(device: Any) -> bool:
    return bool(device.client.runtime_type == "compile_only_runtime")


@contextlib.contextmanager
def attention_stand_in(capability: str) -> Iterator[None]:
    """Traces and compiles cuDNN's attention as an opaque call with the same inputs and outputs.

    cuDNN itself compiles only with a card.
    """
    from jax._src.cudnn import fused_attention_stablehlo as attention

    name_of = attention.get_custom_call_name
    with mock.patch.multiple(
        attention,
        check_cudnn_version=lambda: 91200,
        check_compute_capability=lambda least: float(capability) >= float(least),
        is_cuda_compute_capability_equal=lambda other: capability == other,
        get_custom_call_name=lambda *args, **kwargs: f"planned{name_of(*args, **kwargs)}",
    ):
        yield
