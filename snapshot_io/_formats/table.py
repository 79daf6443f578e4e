"""Tables: elements in columns that can be read by position. All that lies above the formats is written against them.

There is one read, `Table.read`, which takes any ranges of positions. A scan, a shuffle's window, a take and a single
element differ only in those. A stored table reads in three steps: it plans the byte ranges from its indexes, fetches
them across files with `Storage.read_ranges`, and decodes them.

Less than an element can be read too: `shapes` and `read_items` look into the arrays of one column.
"""

import bisect
import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from snapshot_io._base.errors import Problem, problem_of
from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns.columns import Chunk, as_varlen, cast_column, encoded_strings, interleaved, join_chunks
from snapshot_io._columns.containers import VarLen, cut_ranges, equal_groups, offsets_of, ranges_joined, ranges_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage

T = TypeVar("T")

# The stored bytes that a read holds at once, however scattered its elements are.
_FETCHED_BYTES = 32 * MIB
Range = tuple[int, int]  # Positions from a start up to, but without, a stop.

join = timed("decode")(join_chunks)
take = timed("decode")(Chunk.take)
interleave = timed("decode")(interleaved)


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
        revision: The number of the revision. It is None in TensorFlow's format, and for a view of several.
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
    revision: int | None = None


class Placement(NamedTuple):
    """The layout of the elements in the files. Positions, here and in `Table.read`, run through the files in turn."""

    file_starts: Array  # The position of each file's first element, then the number of elements.
    raw_bytes: int
    block_starts: "Array | None" = None  # The same for the blocks, in the formats whose shuffles are defined on them.
    dealt_to: Sequence[int] = ()  # The shards' lengths, if the elements were dealt to them in turn.
    order_bytes: int | None = None  # The size that shuffles go by, where that isn't `raw_bytes`.
    overlap: int = 1  # As an order has it.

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

    parallel_reads: int  # The reads to have under way, so that their waits overlap. It is 1 where a read doesn't wait.
    task_bytes: int  # The bytes that are worth one read.
    reads_parts_of_blocks: bool  # Whether a few elements or columns cost less to read than their whole block.
    decodes_in_python: bool  # Whether a read is mostly Python, with no codec that threads could share.
    gathers: bool = False  # Whether any few elements cost so little that their order and grouping don't matter.

    @classmethod
    def of(cls, storage: Storage, *, reads_parts_of_blocks: bool, decodes_in_python: bool) -> "ReadCosts":
        return cls(storage.parallel_reads, storage.task_bytes, reads_parts_of_blocks, decodes_in_python)


class Pickable(Protocol):
    """Some elements in memory, such as a chunk."""

    @property
    def size(self) -> int: ...

    def take(self, rows: Array) -> Chunk: ...


class Holder(NamedTuple):
    """The table that has the items of some of the wanted arrays, with its own positions and column for them.

    With no `table`, they can be had only by reading the arrays whole.
    """

    chosen: Array  # Which of the wanted ones, ascending.
    table: "Table | None"
    positions: Array
    column: int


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

    @property
    def elements_key(self) -> str:
        """Like the fingerprint, but the same through revisions that change only fields or metadata."""
        return self.fingerprint

    def schema(self) -> Schema:
        return self.outline

    def length(self) -> int:
        return self.placement().length if self.stated_length is None else self.stated_length

    @abstractmethod
    def info(self) -> Info: ...

    @abstractmethod
    def placement(self) -> Placement: ...

    @abstractmethod
    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        """Those of some files, as far as they matter to the sizes of reads. It may read their indexes, all at once."""

    @abstractmethod
    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        """The elements of some ranges, end to end. There is at least one, none is empty, and they may overlap.

        `in_a_pass` says that this is part of a scan or an epoch, which won't come back to them and goes on to the rest.
        """

    def read_uncut(self, starts: Array, stops: Array, columns: Sequence[int]) -> Pickable:
        """A read in a pass, for a caller that only takes rows from it. Strings may become objects only then."""
        return self.read(starts, stops, columns, in_a_pass=True)

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        """A read of one element, as its value in each column."""
        return [column[0] for column in self.read(np.array([position]), np.array([position + 1]), columns).columns]

    def side_by_side(self, reads: Sequence[Callable[[], T]]) -> list[T]:
        """The results of some reads of the tables under this one, whose waits overlap."""
        threads = min(len(reads), self.costs.parallel_reads)
        return list(run_ahead(reads, threads)) if threads > 1 else [read() for read in reads]

    def read_across(
        self, cuts: Array, starts: Array, stops: Array, read: Callable[[int, Array, Array], Chunk]
    ) -> Chunk:
        """A read of a table that has pieces between `cuts`. `read` gets a piece's number, and the ranges in it."""
        first = bisect.bisect_right(cuts.data, int(starts[0])) - 1
        # A scan has one range, and there each call of numpy counts.
        if len(cuts) == 2 or (len(starts) == 1 and stops[0] <= cuts[first + 1]):
            return read(first, starts, stops)
        starts, stops, numbers = cut_ranges(cuts, starts, stops)
        groups = dict(equal_groups(numbers))
        chunks = self.side_by_side([partial(read, number, starts[own], stops[own]) for number, own in groups.items()])
        if (numbers[1:] >= numbers[:-1]).all():
            return join(chunks)
        places = offsets_of(stops - starts)
        return interleave(chunks, [ranges_joined(places[own], places[own + 1]) for own in groups.values()])

    def holders(self, positions: Array, column: int) -> list[Holder]:
        """The tables under this one that `shapes` and `read_items` turn to."""
        return [Holder(np.arange(len(positions)), None, positions, column)]

    def shapes(self, positions: Array, column: int, in_bytes: bool = False) -> Array:
        """The shapes of some elements' arrays, as a VarLen has them, if possible without reading their items.

        Of a pool's, only the product counts: an array that was stored before it became one may still have its axes.
        With `in_bytes`, which is for strings, each shape is instead the one size of all the element's strings.
        """

        def find(holder: Holder) -> list[tuple[Array, Array]]:
            if holder.table is not None:
                return [(holder.chosen, holder.table.shapes(holder.positions, holder.column, in_bytes))]
            return [(chosen, measured(arrays)[rows]) for chosen, arrays, rows in self._whole_arrays(holder)]

        def measured(arrays: VarLen) -> Array:
            if not in_bytes:
                return arrays.shapes
            sizes = list(map(len, encoded_strings(arrays, self.outline.columns[column].dtype)))
            return np.diff(offsets_of(sizes)[arrays.offsets])[:, None]

        found = self.side_by_side([partial(find, holder) for holder in self.holders(positions, column)])
        return joined_shapes([part for own in found for part in own])

    def read_items(self, positions: Array, column: int, starts: Array, stops: Array) -> Array:
        """The items [start, stop) of some elements' arrays, flat and end to end, if possible without reading the rest.

        There is at least one element. They may repeat, and a range may be empty.
        """
        spec = self.outline.columns[column]

        def read(holder: Holder) -> list[tuple[Array, Any]]:
            own, table = holder.chosen, holder.table
            if table is not None:
                items = table.read_items(holder.positions, holder.column, starts[own], stops[own])
                return [(own, cast_column(items, spec.dtype))]
            return [
                (chosen, ranges_of(arrays.values, arrays.offsets[rows] + starts[chosen], (stops - starts)[chosen]))
                for chosen, arrays, rows in self._whole_arrays(holder, int(stops[own].max()) * spec.dtype.itemsize)
            ]

        found = self.side_by_side([partial(read, holder) for holder in self.holders(positions, column)])
        return joined_items([part for own in found for part in own], starts, stops)

    def read_items_of_one(self, position: int, columns: Sequence[int], bounds: Sequence[int]) -> list[Array]:
        """The same for one element in several columns. `bounds` has a start and a stop for each."""
        pairs = zip(columns, np.reshape(bounds, (-1, 2, 1)), strict=True)
        return self.side_by_side([partial(self.read_items, np.array([position]), own, *ends) for own, ends in pairs])

    def _whole_arrays(self, holder: Holder, largest: int = 0) -> Iterator[tuple[Array, VarLen, Array]]:
        """A few at a time, and each once: which of the wanted ones, the arrays, and which of those each is."""
        distinct, numbers = np.unique(holder.positions, return_inverse=True)
        count = max(1, int(_FETCHED_BYTES / max(1, largest, self.placement().element_bytes)))
        for group, chosen in equal_groups(numbers // count):
            own = distinct[group * count : (group + 1) * count]
            (arrays,) = self.read(own, own + 1, [holder.column]).columns
            yield holder.chosen[chosen], as_varlen(arrays), numbers[chosen] % count


def joined_shapes(parts: Sequence[tuple[Array, Array]]) -> Array:
    """Each part has its ascending places in the result, and its shapes."""
    if len(parts) == 1:
        return parts[0][1]
    shapes = np.full((sum(len(own) for _, own in parts), max(own.shape[1] for _, own in parts)), -1, INT64)
    for chosen, own in parts:
        shapes[chosen, : own.shape[1]] = own
    return shapes


def joined_items(parts: Sequence[tuple[Array, Array]], starts: Array, stops: Array) -> Array:
    """Each part has the ascending numbers of its ranges, and their items."""
    if len(parts) == 1:
        return parts[0][1]
    sizes = (stops - starts)[:, None]
    chunks = [Chunk(len(chosen), [VarLen(items, sizes[chosen])]) for chosen, items in parts]
    return as_varlen(interleaved(chunks, [chosen for chosen, _ in parts]).columns[0]).values


class Visit(NamedTuple):
    """The wanted rows of one block, or of several in a row, as ascending ranges from the first block's start."""

    file: int
    blocks: range
    rows: list[Range]

    def picked(self, chunk: Chunk) -> Chunk:
        """The wanted rows, from a chunk of all from the first of them to the last."""
        if len(self.rows) == 1:
            return chunk
        starts, stops = np.array(self.rows).T - self.rows[0][0]
        return chunk.take(ranges_joined(starts, stops))


def _divided(cuts: Sequence[int], ranges: list[Range]) -> Iterator[tuple[int, list[Range]]]:
    """Each piece between `cuts` that some ascending ranges touch, with their parts in it, counted from its start."""
    done = position = 0
    while done < len(ranges):
        position = max(position, ranges[done][0])
        piece = bisect.bisect_right(cuts, position) - 1
        low, position = cuts[piece], cuts[piece + 1]
        end = bisect.bisect_left(ranges, (position,), done)
        own = [(start - low, stop - low) for start, stop in ranges[done:end]]
        own[0] = max(own[0][0], 0), own[0][1]
        own[-1] = own[-1][0], min(own[-1][1], position - low)
        yield piece, own
        done = end - (ranges[end - 1][1] > position)


def covering(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Ascending ranges that don't meet, and hold just what these do."""
    ascending = starts.argsort(kind="stable")
    lows, highs = starts[ascending], np.maximum.accumulate(stops[ascending])
    is_first = np.append(True, lows[1:] > highs[:-1])
    return lows[is_first], highs[np.append(is_first[1:], True)]


def places_in(lows: Array, highs: Array, starts: Array) -> Array:
    """Where some ranges start once those that cover them lie end to end."""
    return np.asarray(starts + (offsets_of(highs - lows)[:-1] - lows)[lows.searchsorted(starts, "right") - 1])


def in_stored_order(starts: Array, stops: Array) -> tuple[list[Range], "Array | None"]:
    """The same elements, each once, as ascending ranges that don't meet. And which of those to take, unless all."""
    if len(starts) == 1:
        return [(int(starts[0]), int(stops[0]))], None
    lows, highs = covering(starts, stops)
    ranges = list(zip(lows.tolist(), highs.tolist(), strict=True))
    if (starts[1:] >= stops[:-1]).all():
        return ranges, None
    places = places_in(lows, highs, starts)
    return ranges, ranges_joined(places, places + stops - starts)


def in_runs(visits: Iterable[Visit], block_starts: Callable[[int], Sequence[int]]) -> list[Visit]:
    """The visits, with those joined that one range runs through. It is for blocks that decode quicker together."""
    runs: list[Visit] = []
    for visit in visits:
        if runs and (last := runs[-1]).file == visit.file and len(last.rows) == len(visit.rows) == 1:
            starts = block_starts(visit.file)
            shift = int(starts[visit.blocks.start] - starts[last.blocks.start])
            if last.rows[0][1] == shift + visit.rows[0][0]:
                blocks = range(last.blocks.start, visit.blocks.stop)
                runs[-1] = Visit(visit.file, blocks, [(last.rows[0][0], shift + visit.rows[0][1])])
                continue
        runs.append(visit)
    return runs


def fetched_together(visits: Iterable[Visit], stored_bytes: Callable[[Visit], float]) -> Iterator[list[Visit]]:
    """The visits in groups whose stored bytes fit in memory."""
    group: list[Visit] = []
    size = 0.0
    for visit in visits:
        if size >= _FETCHED_BYTES:
            yield group
            group, size = [], 0.0
        group.append(visit)
        size += stored_bytes(visit)
    yield group


class StoredTable(Table):
    """One version of one stored snapshot."""

    storage: Storage

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        ranges, rows = in_stored_order(starts, stops)
        chunk = join(self.read_visits(self.plan(ranges), columns, in_a_pass))
        return chunk if rows is None else take(chunk, rows)

    def plan(self, ranges: list[Range]) -> list[Visit]:
        """The blocks that some ascending ranges touch."""
        by_file = dict(_divided(self.placement().file_starts.data, ranges))
        return [
            Visit(file, range(block, block + 1), rows)
            for (file, own), starts in zip(by_file.items(), self.block_starts(list(by_file)), strict=True)
            for block, rows in _divided(starts.data, own)
        ]

    def block_starts(self, files: Sequence[int]) -> list[Array]:
        return [blocks.starts for blocks in self.blocks_in(files)]

    @abstractmethod
    def read_visits(self, visits: list[Visit], columns: Sequence[int], in_a_pass: bool) -> list[Chunk]:
        """Fetch and decode them, into any number of chunks."""

    @abstractmethod
    def files(self) -> list[str]:
        """The files that a snapshot which replaces this one removes."""

    def hold(self) -> bool:
        """Keep its files from removal for as long as this table lives. False if that can't be done."""
        return False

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
