"""Going through stored elements without stopping at a fault."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from snapshot_io._errors import Problem, problem_of
from snapshot_io._storage.base import Storage
from snapshot_io._types.columns import Chunk
from snapshot_io._types.schema import Schema


class Gap(NamedTuple):
    """Elements that damage has taken. The count is None where the files can't tell."""

    size: int | None


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # False once an unknown number of elements is lost from one of several shards that were dealt to in turn.
    gaps_are_placed: bool = True

    def report(self, fault: Exception | Problem) -> None:
        problem = fault if isinstance(fault, Problem) else problem_of(fault)
        # One fault can be met many times in a row, such as a missing file by each of its blocks.
        if problem not in self.problems[-16:]:
            self.problems.append(problem)


class Salvageable(ABC):
    """Stored elements that can at least be gone through once. The attributes mean what they do in a table."""

    storage: Storage
    metadata_json: str = "{}"
    outline: Schema
    stated_length: int | None
    knows_shapes = False  # Whether the outline's shapes are the schema's.

    @abstractmethod
    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        """Check every byte, report each fault, and yield what is intact with the gaps between, in written order."""
