"""Uses JAX's CUDA plugin on a machine that has no card."""

import contextlib
import importlib
import importlib.util
import logging
import os
import pkgutil
from collections.abc import Iterator
from typing import Any

_PLUGINS = ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")
_CARD_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # Where JAX looks for one.
_SKIP_CHECKS = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"

# What `xla_gpu_mock_custom_calls` needs to compile the stand-in for cuDNN's attention.
STAND_IN_OPTIONS = {"xla_gpu_mock_custom_calls": True}


def plugins() -> dict[str, bool]:
    """Returns JAX's installed plugins, and whether each may find a device. It imports none."""
    spec = importlib.util.find_spec("jax_plugins")
    found = pkgutil.iter_modules(spec.submodule_search_locations, "jax_plugins.") if spec else ()
    has_card = any(map(os.path.exists, _CARD_FILES))
    return {plugin.name: has_card or plugin.name not in _PLUGINS for plugin in found}


def hide_missing_libraries() -> None:
    """Keeps JAX from logging that CUDA's libraries are missing, if there is no card to use them."""
    if idle := [f"{name}.initialize()" for name, is_of_use in plugins().items() if not is_of_use]:
        logging.getLogger("jax._src.xla_bridge").addFilter(
            lambda record: not any(call in record.getMessage() for call in idle)
        )


def load_compiler() -> bool:
    """Registers the plugin, which refuses that by itself without a card. False if there is none."""
    from unittest import mock

    import jax
    from jax._src import xla_bridge

    jax.devices()  # Backends start only once, so the plugin will not be asked for a card.
    if "cuda" not in xla_bridge._topology_factories:
        for name in filter(plugins().__contains__, _PLUGINS):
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
    from unittest import mock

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
