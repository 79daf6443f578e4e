"""Tables: elements in columns that can be read by position. All that lies above the formats is written against them."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from snapshot_io._base.errors import Problem, problem_of
from snapshot_io._base.limits import KIB
from snapshot_io._columns.columns import Chunk, join_chunks
from snapshot_io._columns.dtypes import Array
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage

# Wanted elements that are further apart than this are read separately.
MAX_SKIPPED_BYTES = 128 * KIB
Range = tuple[int, int]  # Positions from a start up to, but without, a stop.


@dataclass(frozen=True)
class Info:
    """Facts about a stored snapshot, from `Snapshot.info`. Those of a view cover the snapshots that it draws on.

    Attributes:
        path: The snapshot's folder or URL, without any secret that the URL held.
        format: "columnar" or "tensorflow".
        version: The version of that format.
        compression: "zstd", "none", "gzip", "zlib" or "snappy".
        num_elements: How many elements are stored.
        num_shards: How many data files hold them.
        stored_bytes: The size of the files.
        run_id: The name of the folder that holds the latest data files.
        created: When it was committed, in UTC, or None if the files don't say.
        graph_hash: The key of a `cached` entry, TensorFlow's hash of its pipeline, or "".
        notes: Sentences about anything that a reader of this snapshot should know.
    """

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


class Placement(NamedTuple):
    """The layout of the elements in the files. Positions, here and in `Table.read`, run through the files in turn."""

    file_starts: Array  # The position of each file's first element, then the number of elements.
    raw_bytes: int
    block_starts: "Array | None" = None  # The same for the blocks, in the formats whose shuffles are defined on them.
    dealt_to: Sequence[int] = ()  # The shards' lengths, if the elements were dealt to them in turn.

    @property
    def length(self) -> int:
        return int(self.file_starts[-1])

    @property
    def element_bytes(self) -> float:
        return self.raw_bytes / max(1, self.length)


class Blocks(NamedTuple):
    """The blocks of one file."""

    starts: Array  # Each block's first element, counted from the file's, then the number of elements.
    raw_bytes: Callable[[Array], Array]  # About the sizes after decompression of the blocks with some numbers.


class ReadCosts(NamedTuple):
    """The costs of reading a table, which a reader has to know to keep it busy."""

    parallel_reads: int  # The requests to have under way. It is 1 where a read is no round trip.
    task_bytes: int  # The bytes that are worth one handover to a thread.
    reads_parts_of_blocks: bool  # Whether a few elements or columns cost less to read than their whole block.
    decodes_in_python: bool  # Whether a read is mostly Python, with no codec that threads could share.
    gathers: bool = False  # Whether `gather` costs so little for each element that it needs no planning.
    defers_strings: bool = False  # Whether `read_to_pick` makes no object of a string before that is taken.

    @classmethod
    def of(cls, storage: Storage, *, reads_parts_of_blocks: bool, decodes_in_python: bool) -> "ReadCosts":
        return cls(storage.parallel_reads, storage.task_bytes, reads_parts_of_blocks, decodes_in_python)


class Pickable(Protocol):
    """Some elements in memory, such as a chunk."""

    @property
    def size(self) -> int: ...

    def take(self, rows: Array) -> Chunk: ...


class Table(ABC):
    """Elements in columns, which can be read by position.

    It never changes, can be pickled, and serves several threads at once. Columns have the outline's numbers.
    """

    name: str  # For messages.
    fingerprint: str  # Equal only for tables of equal elements in equal blocks.
    costs: ReadCosts
    metadata_json: str = "{}"
    # The structure and dtypes, and the length if it is known. Neither takes a read of the data, as their exact
    # counterparts `schema()` and `length()` may. The outline's shapes may be looser than the schema's.
    outline: Schema
    stated_length: int | None

    def schema(self) -> Schema:
        return self.outline

    def length(self) -> int:
        return self.placement().length if self.stated_length is None else self.stated_length

    @abstractmethod
    def info(self) -> Info: ...

    @abstractmethod
    def placement(self) -> Placement: ...

    @abstractmethod
    def blocks_in(self, file: int, many_wanted: bool) -> Blocks:
        """This may take a request. `many_wanted` says that more than a few of the blocks are about to be read."""

    @abstractmethod
    def read(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        """A chunk for each range, none of which may be empty."""

    def read_in_pieces(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        """The same elements in any number of chunks, which spares a copy for a caller that joins them anyway."""
        return self.read(ranges, columns)

    def read_to_pick(self, ranges: Sequence[Range], columns: Sequence[int]) -> Pickable:
        """The same elements again, for a caller that only takes rows from them."""
        return join_chunks(self.read_in_pieces(ranges, columns))

    def gather(self, positions: Array, columns: Sequence[int]) -> Chunk:
        """The elements at some positions, in that order. There is at least one, and they may repeat."""
        wanted, rows = np.unique(positions, return_inverse=True)
        places = wanted * max(1.0, self.placement().element_bytes)
        is_apart = (np.diff(places) > MAX_SKIPPED_BYTES) | (np.diff(places // self.costs.task_bytes) > 0)
        return self.read_around(np.split(wanted, np.flatnonzero(is_apart) + 1), columns).take(rows)

    def read_around(self, groups: Sequence[Array], columns: Sequence[int]) -> Chunk:
        """The elements at some groups of ascending positions, with one read from each group's first to its last."""
        chunks = []
        for rows in groups:
            # One at a time, so that only the wanted rows of each range are held.
            (chunk,) = self.read([(int(rows[0]), int(rows[-1]) + 1)], columns)
            chunks.append(chunk if chunk.size == len(rows) else chunk.take(rows - rows[0]))
        return join_chunks(chunks)

    def item_counts(self, positions: Array, column: int) -> "Array | None":
        """The sizes of some elements' arrays, in a column that is a field. None if reading them costs no more."""
        return None

    def read_items(self, position: int, column: int, start: int, stop: int) -> "Array | None":
        """Some of one element's numbers, flat, from a field's last column. None if reading them all costs no more.

        They may have the narrower dtype that they were stored in.
        """
        return None

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        """One element's value in each column."""
        (chunk,) = self.read([(position, position + 1)], columns)
        return [column[0] for column in chunk.columns]


class StoredTable(Table):
    """One version of one stored snapshot."""

    storage: Storage

    @abstractmethod
    def files(self) -> list[str]:
        """The files that a snapshot which replaces this one removes."""

    def for_structure(self, num_leaves: int) -> "tuple[Table, list[int]] | None":
        """The table to read under a user's `structure=`, and the fields that its leaves name. None if it can't fit."""
        return (self, list(range(num_leaves))) if num_leaves == len(self.outline.fields) else None


class Scannable(ABC):
    """A table that has to be read through to find its blocks, so that going from start to end is cheaper without."""

    @abstractmethod
    def scan(self, columns: Sequence[int], threads: int) -> Generator[Chunk, None, None]:
        """All the elements, in written order."""

    @abstractmethod
    def count_if_sound(self, threads: int, report: Callable[[int], None]) -> int | None:
        """The number of elements, if a scan checks every byte and finds nothing to report."""


class Gap(NamedTuple):
    """Elements that damage has taken. The count is None where the files can't tell."""

    size: int | None


@dataclass
class Findings:
    """The problems and notes that a check of a snapshot has found."""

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
