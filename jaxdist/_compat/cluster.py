"""What `jax.distributed` keeps private: its key-value store, Gloo's address and the roll call.

JAX is imported inside the functions, so that the launcher starts without it.
"""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT_TASKS = re.compile(
    r"Wait_for_all_tasks_to_register.*?timed out task names:\n((?:\d+\n)+)", re.DOTALL
)


def _state() -> Any:
    from jax._src.distributed import global_state

    return global_state


class Store:
    """The coordinator's key-value store. Keys are paths, and calls hang if rank 0 is frozen."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.rank: int = _state().process_id
        self.size: int = _state().num_processes
        self.coordinator: str = _state().coordinator_address

    def is_open(self) -> bool:
        return _state().client is self._client

    def put(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value, allow_overwrite=True)

    def propose(self, key: str, value: str) -> str:
        """Sets `key` unless another rank has done so, and returns what it holds."""
        with _unless_status("ALREADY_EXISTS"):
            self._client.key_value_set(key, value)
            return value
        return self._client.key_value_try_get(key)

    def get(self, key: str, wait: float = 0.0) -> str | None:
        """Returns the value, or None if it is not set within `wait` seconds."""
        with _unless_status("NOT_FOUND", "DEADLINE_EXCEEDED"):
            if wait <= 0:
                return self._client.key_value_try_get(key)
            return self._client.blocking_key_value_get(key, max(1, int(wait * 1000)))
        return None

    def by_rank(self, folder: str) -> dict[int, str]:
        """Returns the values of the keys `<folder>/<rank>`."""
        entries = self._client.key_value_dir_get(folder)
        return {int(key.rpartition("/")[2]): value for key, value in entries}

    def increment(self, key: str) -> int:
        return self._client.key_value_increment(key, 1)

    def delete(self, path: str) -> None:
        """Deletes a key and everything under it."""
        self._client.key_value_delete(path)


@contextlib.contextmanager
def _unless_status(*statuses: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(statuses):
            raise


def open_store() -> Store | None:
    """Returns the store, or None unless this process has peers."""
    state = _state()
    return Store(state.client) if state.client is not None and state.num_processes > 1 else None


def backend_started() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def bind_gloo(*, address: str | None = None, interface: str | None = None) -> None:
    """Chooses where Gloo listens. Left alone it takes whatever the host's name resolves to."""
    import jax
    from jax._src import xla_bridge
    from jax._src.lib import _jax
    from jax.extend.backend import register_backend_factory

    if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
        return

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(_state().client, address, interface)
        return xla_bridge.make_cpu_client(gloo)

    register_backend_factory("cpu", make_client, fail_quietly=False)


@functools.cache
def cache_programs_of_every_rank() -> bool:
    """Has this process write its CPU programs to JAX's cache. Returns whether JAX allowed it.

    JAX lets only rank 0 write, to avoid contention. But on a CPU each rank's entries have keys of
    their own, so the others would compile at every start. On a GPU they read rank 0's.
    """
    from jax._src import compiler

    write = getattr(compiler, "_cache_write", None)
    if not isinstance(write, types.FunctionType) or "process_id" not in write.__code__.co_names:
        return False
    first = types.SimpleNamespace(global_state=types.SimpleNamespace(process_id=0))
    write_as_first = types.FunctionType(write.__code__, {**write.__globals__, "distributed": first})
    signature = inspect.signature(write)

    def write_own(*args: Any, **named: Any) -> None:
        backend = signature.bind(*args, **named).arguments.get("backend")
        (write_as_first if backend and backend.platform == "cpu" else write)(*args, **named)

    compiler._cache_write = write_own
    return "backend" in signature.parameters


@contextlib.contextmanager
def _wrapped(service: Callable[..., Any], client: Callable[..., Any]) -> Iterator[None]:
    """Has JAX make its coordinator and client through these, which get the real maker first."""
    from jax._src.lib import _jax

    wrappers = {
        "get_distributed_runtime_service": service,
        "get_distributed_runtime_client": client,
    }
    originals = {name: getattr(_jax, name) for name in wrappers}
    made = []

    def make(name: str, *args: Any, **options: Any) -> Any:
        made.append(wrappers[name](originals[name], *args, **options))
        return made[-1]

    for name in wrappers:
        setattr(_jax, name, functools.partial(make, name))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(_jax, name, original)
    if any(part is not None and part not in made for part in (_state().service, _state().client)):
        raise RuntimeError(
            "This version of JAX does not let jaxdist choose the coordinator's address and "
            "deadline. Upgrade jaxdist, or call jax.distributed.initialize yourself."
        )


def addresses(
    dialled: Callable[[str, int], str], listening: Callable[[str], str]
) -> contextlib.AbstractContextManager[None]:
    """Chooses the addresses of a job that JAX detects. Left alone it listens on every interface.

    Args:
        dialled: Returns where to connect, given the detected coordinator and the job's size.
        listening: Returns where to listen, given that result.
    """

    def service(make: Callable[..., Any], _: str, size: int, **options: Any) -> Any:
        return make(listening(dialled(_state().coordinator_address, size)), size, **options)

    def client(make: Callable[..., Any], address: str, rank: int, **options: Any) -> Any:
        return make(dialled(address, _state().num_processes), rank, **options)

    return _wrapped(service, client)


@contextlib.contextmanager
def roll_call(seconds: int) -> Iterator[None]:
    """Bounds rank 0's `jax.distributed.initialize`, which then raises a TimeoutError.

    Left alone it aborts the process and names nobody. With a deadline of its own the
    coordinator logs who is absent, which `absent_ranks` reads.
    """
    try:
        with _wrapped(
            lambda make, *args, **options: make(*args, cluster_register_timeout=seconds, **options),
            # Any callback replaces the abort. jaxlib fails to pass it the status: the bad cast.
            lambda make, *args, **options: make(*args, missed_heartbeat_callback=print, **options),
        ):
            yield
    except RuntimeError as error:
        if not re.search("bad_cast|DEADLINE_EXCEEDED", str(error)):
            raise
        _state().client = None
        _state().shutdown()
        raise TimeoutError from None


def absent_ranks(log: str) -> list[int]:
    """Returns the ranks that a process's stderr lists as never having joined."""
    found = _ABSENT_TASKS.search(log)
    return sorted(map(int, found[1].split())) if found else []


def lost_coordinator(log: str) -> bool:
    """Whether a process's stderr shows that JAX aborted it because rank 0 was gone."""
    return bool(re.search(r"service detected fatal errors.*absl::Status: UNAVAILABLE", log))


def is_broken_connection(error: BaseException) -> bool:
    """Whether `error` may be no more than the echo of another process's death."""
    return isinstance(error, RuntimeError | ValueError) and bool(
        re.search(r"Gloo|NCCL|CoordinationService|link to rank \d+ broke", str(error))
    )
