"""What a format offers to the layers above it."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from snapshot_io._errors import RECOVERY_ADVICE
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._storage.base import Storage
from snapshot_io._values.columns import Chunk
from snapshot_io._values.dtypes import Array
from snapshot_io._values.schema import Schema

T = TypeVar("T")
Task = Callable[[], T]


@dataclass(frozen=True)
class Info:
    """Facts about a stored snapshot; those of a view are its whole snapshot's."""

    path: str
    format: str
    version: int
    compression: str
    num_elements: int
    num_shards: int
    stored_bytes: int
    run_id: str
    created: datetime.datetime | None
    graph_hash: str
    notes: tuple[str, ...]


class Blocks(NamedTuple):
    """How the elements lie in the files. Positions here, and in `Source.read`, go through one shard after another."""

    starts: Array  # The position of each block's first element, then the number of elements.
    file_starts: Array  # The same for the files.
    raw_bytes: int
    lanes: Sequence[int] = ()  # The shards' lengths, if elements were dealt to them round-robin.

    @property
    def element_bytes(self) -> float:
        return self.raw_bytes / max(1, int(self.starts[-1]))


class Gap(NamedTuple):
    """Elements that damage has taken. The count is None where the files can't tell."""

    size: int | None


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # False once an unknown number of elements is lost from one of several interleaved shards.
    gaps_are_placed: bool = True

    def report(self, problem: object) -> None:
        text = str(problem).replace(f" Otherwise: {RECOVERY_ADVICE}", "").replace(f" {RECOVERY_ADVICE}", "")
        # One fault can be met many times in a row, such as a missing file by each of its blocks.
        if text not in self.problems[-16:]:
            self.problems.append(text)


class Salvageable(ABC):
    """Stored elements that can at least be gone through once."""

    storage: Storage
    metadata_json: str = "{}"
    # The structure and dtypes. Its shapes may be looser than the schema's, but it is known without reading the data.
    outline: Schema
    stated_length: int | None
    knows_shapes = False  # Whether the outline's shapes are the schema's.

    @abstractmethod
    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        """Check every byte, report each fault, and yield what is intact with the gaps between, in written order."""

    def is_sound(self, threads: int, report: Callable[[int], None]) -> bool:
        """True if a way that is quicker than `salvage` has checked every byte and found nothing to report."""
        return False


class Source(Salvageable):
    """One version of one stored snapshot. Columns are named by their numbers in the outline."""

    fingerprint: str
    decodes_in_python = False  # Whether a read is mostly Python, with no codec that threads could share.
    reads_parts_of_blocks = False  # Whether a few elements cost less to read than their whole block.

    @abstractmethod
    def info(self) -> Info: ...

    @abstractmethod
    def blocks(self) -> Blocks: ...

    @abstractmethod
    def read(self, start: int, stop: int, columns: Sequence[int]) -> Chunk:
        """The elements at positions [start, stop), of which there is at least one."""

    def files(self) -> list[str]:
        """The files that a snapshot which replaces this one removes."""
        return []

    def schema(self) -> Schema:
        return self.outline

    def length(self) -> int:
        return int(self.blocks().starts[-1]) if self.stated_length is None else self.stated_length

    @abstractmethod
    def block_bytes(self, blocks: Array) -> Array:
        """The sizes after decompression of the blocks with these ascending numbers."""

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        return [column[0] for column in self.read(position, position + 1, columns).columns]

    def scan(self, columns: Sequence[int], threads: int) -> Generator[Chunk, None, None] | None:
        """All the elements in written order, where that is cheaper than finding the blocks first."""
        return None

    def fields_to_name(self, count: int) -> list[int] | None:
        """The fields that a `structure=` of `count` leaves stands for, or None if it can't fit."""
        return list(range(count)) if count == len(self.outline.fields) else None


class SinkOptions(NamedTuple):
    compression: str
    level: int
    shard_bytes: int
    num_shards: int
    metadata_json: str


class Sink(ABC, Generic[T]):
    """Writes the shard files of one run. `shards` lists those that are finished and durable."""

    shards: list[Shard]

    @abstractmethod
    def encode(self, chunk: Chunk, schema: Schema, first_index: int) -> T:
        """Runs on any thread, and does no I/O."""

    @abstractmethod
    def put(self, block: T, schema: Schema) -> None:
        """Write the next block. `schema` fits all the elements up to and with it."""

    @abstractmethod
    def finish_shards(self, schema: Schema, at_least_one: bool) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Close whatever is open, without raising."""
