"""What the tests of export share."""

import contextlib
import tempfile

import jax

import jaxdist


def reloaded(model, *args, **kwargs):
    with tempfile.TemporaryDirectory() as path:
        jaxdist.save(model, path, *args, **kwargs)
        return jaxdist.load(path)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program that XLA compiles."""
    found = []

    def listener(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
