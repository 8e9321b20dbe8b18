"""Words for tables and drawings."""

from collections.abc import Iterable


def printable(name: str) -> str:
    """Escapes line breaks and terminal codes, so that a name stays text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(nbytes: float | None) -> str:
    """Returns a size in decimal units.

    Examples:
        >>> byte_size(512), byte_size(2_500_000), byte_size(None)
        ('512 B', '2.5 MB', 'dynamic')
    """
    if nbytes is None:
        return "dynamic"
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def total_bytes(sizes: Iterable[int | None]) -> int | None:
    known = list(sizes)
    return None if None in known else sum(size or 0 for size in known)
