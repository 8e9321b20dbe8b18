"""Process-wide settings that make CPU training faster. `JAXDIST_TUNE=0` turns all of them off."""

import contextlib
import ctypes
import os
import pathlib
import platform
from collections.abc import Iterator, Sequence

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_LEAST_GROWTH = 2**22


def enabled() -> bool:
    return os.environ.get("JAXDIST_TUNE", "1").lower() not in ("0", "false", "no", "off")


class _Heap:
    """Gives back the blocks that glibc keeps but cannot use again.

    It aligns a block by cutting crumbs off its ends. While a thread's cache holds those, the freed
    block is too small for the same request, and the heap grows by another.
    """

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc = libc
        libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
        self._start = self._end = libc.sbrk(0)

    def trim(self, always: bool) -> None:
        end = self._libc.sbrk(0)
        if always or end - self._end > max(_LEAST_GROWTH, (end - self._start) // 32):
            self._libc.malloc_trim(0)
            self._end = self._libc.sbrk(0)


_heap: _Heap | None = None


def release_stranded_memory(always: bool = False) -> None:
    """Keeps `keep_freed_memory` from costing memory. By default it acts only if the heap grew."""
    if _heap:
        _heap.trim(always)


def keep_freed_memory() -> None:
    """Makes glibc reuse XLA's temporaries, which it would map and fault in at every step."""
    users_own = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    )
    if users_own or platform.libc_ver()[0] != "glibc":
        return
    global _heap
    libc = ctypes.CDLL(None)
    _heap, mallopt = _Heap(libc), libc.mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_ARENA_MAX, 1)  # Other arenas map their large blocks whatever the settings above.


def stop_preempting() -> None:
    """Keeps this process's threads, and those that they start, from preempting others on waking.

    Gloo's network thread wakes for each message, and then spins on a lock that the thread it
    has just preempted holds.
    """
    if not hasattr(os, "SCHED_BATCH"):
        return
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # The thread has ended, or a sandbox forbids it.
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def share_of_cores(position: int, processes: int) -> Sequence[int]:
    """Returns one of `processes` equal, disjoint sets of cores, or none if they are too few."""
    if not hasattr(os, "sched_getaffinity"):
        return ()
    cores = sorted(os.sched_getaffinity(0), key=_place)
    each = len(cores) // processes
    return cores[position * each : (position + 1) * each]


def _place(core: int) -> tuple[int, ...]:
    """Orders cores so that a socket's, and a physical core's hardware threads, stay together."""
    topology = pathlib.Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        ids = [int((topology / name).read_text()) for name in ("physical_package_id", "core_id")]
    except OSError:
        ids = []
    return (*ids, core)


@contextlib.contextmanager
def pinned(cores: Sequence[int]) -> Iterator[None]:
    """Processes started inside keep to `cores`. XLA and BLAS size their thread pools to fit."""
    if not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
