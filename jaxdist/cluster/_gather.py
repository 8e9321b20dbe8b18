"""Meetings of all processes through the coordinator: barriers, gathers and comparisons.

Unlike collectives, these can time out, and can say who is missing.
"""

import collections
import hashlib
import json
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

from jaxdist._compat import cluster as compat
from jaxdist.cluster import health
from jaxdist.cluster.health import Fault, Wait, Watchdog, name_ranks

_MAX_DIFFERENCES = 5


class Round:
    """The next meeting under a name.

    The last rank to arrive writes everyone's values as the outcome, and a rank that gives up
    writes the fault. Only the first write counts, so all ranks see one outcome.
    """

    def __init__(self, watchdog: Watchdog, name: str) -> None:
        self._watchdog = watchdog
        self._store = watchdog.store
        watchdog.rounds[name] += 1
        folder = f"jaxdist/round/{urllib.parse.quote(name, safe='')}-"
        self.folder = f"{folder}{watchdog.rounds[name]}"
        self._previous = f"{folder}{watchdog.rounds[name] - 1}"

    def arrive(self, text: str) -> None:
        """Contributes a JSON value, without waiting."""
        store = self._store
        store.put(f"{self.folder}/values/{store.rank}", text)
        if store.increment(f"{self.folder}/arrived") == store.size:
            values = store.by_rank(f"{self.folder}/values")
            listing = ",".join(values[rank] for rank in range(store.size))
            store.delete(self._previous)  # Whoever is here has read that outcome.
            store.propose(f"{self.folder}/outcome", f'{{"values": [{listing}]}}')
            store.delete(f"{self.folder}/values")

    def values(self, what: str, timeout: float | None = None) -> list[Any]:
        """Waits for all ranks. An explicit `timeout` is not extended for busy ones."""
        watchdog = self._watchdog
        with watchdog.waiting():
            outcome = json.loads(self._outcome(what, timeout))
        if "values" in outcome:
            watchdog.raised = None
            return outcome["values"]
        fault = Fault.from_json(outcome["fault"])
        error = TimeoutError(f"{fault}.")
        watchdog.raised = fault, error
        raise error

    def _outcome(self, what: str, timeout: float | None) -> str:
        watchdog, store, key = self._watchdog, self._store, f"{self.folder}/outcome"
        clock = time.monotonic if timeout else lambda: watchdog.clock
        wait = Wait(what, timeout or watchdog.timeout, clock(), patient=not timeout)
        while (outcome := store.get(key, min(timeout or 1, 2 * watchdog.tick))) is None:
            # In this order: a rank that arrived and then exited must not look as if it fled.
            statuses = watchdog.statuses()
            missing = sorted(set(range(store.size)) - set(store.by_rank(f"{self.folder}/values")))
            if fault := wait.judge(statuses, missing, clock()):
                return store.propose(key, json.dumps({"fault": fault.to_json()}))
        return outcome


def require_alone() -> None:
    """Raises if a process without a coordinator has peers, as a TPU runtime finds by itself."""
    import jax

    if compat.backend_started() and (count := jax.process_count()) > 1:
        raise RuntimeError(
            f"JAX sees {count} processes, as on a TPU pod, but they have not joined one job. Begin "
            "the script with `jaxdist.initialize(auto_detect=True)` or "
            "`fleet.init(auto_detect=True)`, or give `jaxdist train` the flag --auto_detect."
        )


def _meet(name: str, what: str, value: Any, timeout: float | None = None) -> list[Any]:
    watchdog = health.current()
    if watchdog is None:
        require_alone()
        return [value]
    text = json.dumps(value)
    meeting = Round(watchdog, name)
    meeting.arrive(text)
    return meeting.values(what, timeout)


def barrier(name: str, timeout: float | None = None) -> None:
    """Returns once every process has called `barrier` with this name. Names can be reused.

    Args:
        name: Tells this barrier from others.
        timeout: In seconds. By default it is that of `initialize`, which does not run while a
            process is compiling, writing a checkpoint or otherwise `busy`.

    Raises:
        TimeoutError: Names the missing ranks; at once, if one of them has exited. A rank that
            comes late gets the same error.

    Examples:
        >>> barrier("data is ready", timeout=60)
    """
    seconds = None if timeout is None else health.checked_timeout(timeout)
    _meet(f"barrier {name}", f"barrier {name!r}", None, seconds)


def gather(name: str, value: Any) -> list[Any]:
    """Returns every process's `value`, by `jax.process_index()`. All call it with this name.

    Args:
        name: Tells this exchange from others. It can be reused, also at every step.
        value: Something small that `json.dumps` takes.

    Raises:
        TimeoutError: As `barrier` does.

    Examples:
        >>> gather("rows", 128)
        [128]
    """
    import jax

    # A TPU pod numbers its processes by where their chips lie, and not as the coordinator does.
    index = jax.process_index() if health.current() else 0
    pairs = gather_before_backend(name, [index, value])
    return [theirs for _, theirs in sorted(pairs, key=lambda pair: pair[0])]


def gather_before_backend(name: str, value: Any) -> list[Any]:
    """Returns every process's `value` in the launcher's order, and starts no device."""
    return _meet(f"gather {name}", f"the exchange of {name!r}", value)


def require_same(name: str, facts: Mapping[str, str]) -> None:
    """Checks that every process holds the same facts. Every process calls it with this name.

    Args:
        name: What the facts describe, such as `"the model"`.
        facts: Descriptions by key. Their order does not matter.

    Raises:
        ValueError: On every rank, with the first few keys that differ and the ranks that do.

    Examples:
        >>> require_same("the data", {"rows": "60000", "seed": "0"})
    """
    watchdog = health.current()
    if watchdog is None:
        require_alone()
        return
    what = f"the comparison of {name}"
    digest = hashlib.sha256(json.dumps(dict(facts), sort_keys=True).encode()).hexdigest()
    camps = collections.defaultdict(list)
    for rank, theirs in enumerate(_meet(f"digest {name}", what, digest)):
        camps[theirs].append(rank)
    if len(camps) == 1:
        return
    # The majority is right, and of two equal camps the one with the lowest rank.
    usual, *odd = sorted(camps.values(), key=len, reverse=True)
    speaks = watchdog.store.rank in (usual[0], odd[0][0])
    everyone = _meet(f"facts {name}", what, dict(facts) if speaks else None)
    differences = _differences(everyone[odd[0][0]], everyone[usual[0]])
    rows = [
        f"  {key}: {theirs} on {name_ranks(usual)}, but {ours} on {name_ranks(odd[0])}"
        for key, ours, theirs in differences[:_MAX_DIFFERENCES]
    ]
    if len(differences) > _MAX_DIFFERENCES:
        rows.append(f"  and {len(differences) - _MAX_DIFFERENCES} more")
    if len(odd) > 1:
        rows.append(f"  and in other ways on {name_ranks(r for camp in odd[1:] for r in camp)}")
    error = ValueError(
        "\n".join([f"The processes differ in {name}, which must be the same on all:", *rows])
    )
    key, ours, theirs = differences[0]
    cause = f"differed from the rest in {name}: {key} is {ours}, not {theirs}"
    watchdog.raised = Fault(tuple(odd[0]), cause), error
    raise error


def _differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[tuple[str, str, str]]:
    return [
        (key, ours.get(key, "absent"), theirs.get(key, "absent"))
        for key in {**theirs, **ours}
        if ours.get(key) != theirs.get(key)
    ]
