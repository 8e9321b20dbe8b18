"""Remembers a pure function's results for as long as its first argument lives."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


def memoized(fn: _F) -> _F:
    """Caches on the first argument. A global cache would keep users' functions and arrays alive.

    The other arguments are positional and hashable.
    """

    @functools.wraps(fn)
    def remembering(owner: Any, *args: Any) -> Any:
        known, key = vars(owner).setdefault("_memo", {}), (fn, *args)
        if (found := known.get(key, known)) is known:
            found = known[key] = fn(owner, *args)
        return found

    return cast(_F, remembering)
