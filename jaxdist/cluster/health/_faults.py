"""What went wrong and on which ranks, and the file in which a node's processes say so."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Iterable

LOG_VARIABLE = "JAXDIST_FAULT_LOG"
_MAX_NAMED = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns a phrase in which a search for `rank 3` finds that rank.

    Examples:
        >>> name_ranks([3, 0, 1])
        'rank 0, rank 1 and rank 3'
    """
    names = [f"rank {rank}" for rank in sorted(ranks)]
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED:] = [f"{len(names) - _MAX_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


@dataclasses.dataclass(frozen=True)
class Fault:
    """Why a job ends.

    Attributes:
        ranks: The ranks at fault, or none if they cannot be told from the others.
        cause: What they did, in the past tense; without ranks, a clause of its own.
    """

    ranks: tuple[int, ...]
    cause: str

    def __str__(self) -> str:
        # Causes quote users' messages, which must not break the line or steer the terminal.
        text = "".join(c if c.isprintable() else " " for c in self.cause)
        return " ".join(f"{name_ranks(self.ranks)} {text}".split())

    def to_json(self) -> str:
        return json.dumps([self.ranks, self.cause])

    @classmethod
    def from_json(cls, text: str) -> "Fault":
        ranks, cause = json.loads(text)
        return cls(tuple(ranks), cause)


@dataclasses.dataclass(frozen=True)
class FaultLog:
    """A file that a launcher and its workers append to. The first entry of a kind counts.

    A worker adds its `verdict` before it exits. The launcher adds a `notice` when a worker is
    gone, so that the others stop waiting for it and tell the other nodes.
    """

    path: pathlib.Path

    @classmethod
    def of_launcher(cls) -> "FaultLog | None":
        path = os.environ.get(LOG_VARIABLE)
        return cls(pathlib.Path(path)) if path and os.path.exists(path) else None

    def add(self, kind: str, fault: Fault) -> None:
        with self.path.open("a") as file:
            file.write(f"{kind} {fault.to_json()}\n")

    def first(self, kind: str) -> Fault | None:
        try:
            *whole_lines, _ = self.path.read_text().split("\n")
        except FileNotFoundError:  # A cleaner of temporary files may remove it in a long run.
            return None
        entries = (line.split(" ", 1) for line in whole_lines)
        return next((Fault.from_json(text) for found, text in entries if found == kind), None)
