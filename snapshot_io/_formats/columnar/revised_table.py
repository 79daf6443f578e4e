"""The table that reads a columnar snapshot with fragments, through a plain table for each of those."""

import bisect
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.caches import Cache, cached_property
from snapshot_io._base.errors import Malformed, corrupt
from snapshot_io._catalog.metadata import METADATA_NAME, raw_bytes_of
from snapshot_io._catalog.runs import stray_notes, unlisted_files
from snapshot_io._columns.columns import Chunk
from snapshot_io._columns.containers import equal_groups, offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.columnar.fragments import Fragment, fragments_in
from snapshot_io._formats.columnar.gather import UncutChunk
from snapshot_io._formats.columnar.shards import check_shards
from snapshot_io._formats.columnar.table import ColumnarTable
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Blocks, Findings, Gap, Holder, Pickable, Placement, Visit
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._schema.kinds import IS_ABSENT, NullableType, RecordType
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage


class _Source(NamedTuple):
    """A fragment that is in use, with the table of its shards. `columns` has our number for each of that table's."""

    fragment: Fragment
    table: ColumnarTable
    columns: list[int]

    def ranges(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        return self.fragment.deleted.ranges(starts - self.fragment.first, stops - self.fragment.first)

    def row(self, position: int) -> int:
        return self.fragment.deleted.row(position - self.fragment.first)

    def positions(self, rows: Array) -> Array:
        return self.fragment.first + self.fragment.deleted.positions(rows)


class _Selection(NamedTuple):
    """The way to some columns of one section."""

    sources: list[tuple[_Source, list[int]]]  # Each with some columns of its table.
    absent: list[NullableType]  # The wanted fields that none of them holds.
    places: list[int]  # Of each wanted column, among all of those.

    def arranged(self, by_source: Sequence[Sequence[Any]], size: int | None) -> list[Any]:
        """With no `size`, the values of one element."""
        columns = [column for own in by_source for column in own]
        for field in self.absent:
            gaps = field.all_in_state(IS_ABSENT, size or 1)
            columns += gaps if size else [column[0] for column in gaps]
        return [columns[place] for place in self.places]

    def chunk(self, chunks: Sequence[Chunk], size: int) -> Chunk:
        return Chunk(size, self.arranged([chunk.columns for chunk in chunks], size))


class RevisedTable(ListedTable):
    """A columnar snapshot whose elements or fields have changed.

    The ends of its fragments cut the positions into sections, in each of which the same fragments lie side by side.
    """

    format_name = "columnar"

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        super().__init__(storage, metadata, record)
        self.costs = ColumnarTable.costs_on(self.storage)
        self._selections: Cache[_Selection] = Cache()
        root = self.outline.root
        self._spans = {key: own for key, (_, own) in root.by_key(range(len(root.columns))).items()}
        try:
            self.sources = [self._source(fragment) for fragment in fragments_in(self.record) if fragment.is_used]
        except Malformed as error:
            raise corrupt(storage.describe(METADATA_NAME), 0, error) from None
        self._firsts = np.array([source.fragment.first for source in self.sources], INT64)
        self._ends = self._firsts + np.array([source.fragment.length for source in self.sources], INT64)
        self._cuts = np.unique(np.concatenate([[0, self.length()], self._firsts, self._ends]))
        self._cut_list = self._cuts.tolist()
        if self.costs.gathers:
            # A read takes a call for each fragment, so it pays to make fewer.
            self.costs = self.costs._replace(task_bytes=self.costs.task_bytes * 3)

    def _source(self, fragment: Fragment) -> _Source:
        root, outline, columns = self.outline.root, self.outline, list(range(len(self.outline.columns)))
        if fragment.fields is not None:
            if not root.is_dict or not set(fragment.fields.names) <= set(root.keys):
                raise Malformed("a fragment has fields that the spec lacks")
            outline = Schema(
                RecordType({}, {key: root.members[key] for key in fragment.fields.names}, root.is_declared)
            )
            columns = [column for key in outline.root.keys for column in self._spans[key]]
        return _Source(fragment, ColumnarTable.of_fragment(self, fragment, outline), columns)

    def _sources_in(self, section: int) -> list[_Source]:
        start = self._cuts[section]
        return [self.sources[number] for number in np.flatnonzero((self._firsts <= start) & (start < self._ends))]

    def _selection(self, section: int, columns: Sequence[int]) -> _Selection:
        key = (section, *columns)
        return self._selections.get(key) or self._selections.put(key, self._select(section, columns))

    def _select(self, section: int, columns: Sequence[int]) -> _Selection:
        wanted, found, sources, absent = set(columns), [], [], []
        for source in self._sources_in(section):
            if own := [number for number, column in enumerate(source.columns) if column in wanted]:
                sources.append((source, own))
                found += [source.columns[number] for number in own]
        is_sound, lacking = len(set(found)) == len(found), wanted.difference(found)
        for key, span in self._spans.items() if lacking else ():
            if not lacking.isdisjoint(span) and isinstance(field := self.outline.root.members[key], NullableType):
                absent.append(field)
                found += span
        places = {column: place for place, column in enumerate(found)}
        if not is_sound or not wanted <= places.keys():
            raise corrupt(self.storage.describe(METADATA_NAME), 0, "its fragments don't have each field once")
        return _Selection(sources, absent, [places[column] for column in columns])

    def _selection_at(self, position: int, columns: Sequence[int]) -> _Selection:
        return self._selection(bisect.bisect_right(self._cut_list, position) - 1, columns)

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        def read(section: int, starts: Array, stops: Array) -> Chunk:
            selection = self._selection(section, columns)
            reads = [
                partial(one.table.read, *one.ranges(starts, stops), own, in_a_pass) for one, own in selection.sources
            ]
            return selection.chunk(self.side_by_side(reads), int((stops - starts).sum()))

        return self.read_across(self._cuts, starts, stops, read)

    def read_uncut(self, starts: Array, stops: Array, columns: Sequence[int]) -> Pickable:
        section = bisect.bisect_right(self._cut_list, starts.min()) - 1
        if stops.max() > self._cut_list[section + 1]:
            return super().read_uncut(starts, stops, columns)
        selection = self._selection(section, columns)
        reads = [partial(one.table.read_uncut, *one.ranges(starts, stops), own) for one, own in selection.sources]
        parts: list[Any] = self.side_by_side(reads)
        chunks = [part.chunk if isinstance(part, UncutChunk) else part for part in parts]
        strings = {
            first + number: own
            for part, first in zip(parts, offsets_of([len(chunk.columns) for chunk in chunks]).tolist(), strict=False)
            for number, own in (part.strings.items() if isinstance(part, UncutChunk) else ())
        }
        return UncutChunk(
            selection.chunk(chunks, int((stops - starts).sum())),
            {number: strings[place] for number, place in enumerate(selection.places) if place in strings},
            partial(self._read_again, starts, stops, columns),
        )

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        selection = self._selection_at(position, columns)
        return selection.arranged([one.table.read_one(one.row(position), own) for one, own in selection.sources], None)

    def holders(self, positions: Array, column: int) -> list[Holder]:
        found = []
        for section, chosen in equal_groups(self._cuts.searchsorted(positions, "right") - 1):
            holder = Holder(chosen, None, positions[chosen], column)
            for source, (own,) in self._selection(section, [column]).sources:
                rows = source.fragment.deleted.rows(holder.positions - source.fragment.first)
                holder = Holder(chosen, source.table, rows, own)
            found.append(holder)
        return found

    def read_visits(self, visits: list[Visit], columns: Sequence[int], in_a_pass: bool) -> list[Chunk]:
        raise NotImplementedError("The tables of the fragments plan for themselves")

    @cached_property
    def _files(self) -> tuple[Array, list[tuple[_Source, int, float]]]:
        """The files that reads go by, which in each section are those of the fragment with the largest elements.

        Gives their starts, and for each its source, its number there, and the bytes that the others add to an element.
        """
        starts, files = [], []
        for section, (low, high) in enumerate(zip(self._cut_list, self._cut_list[1:], strict=False)):
            sizes = sorted(
                ((s.table.placement().element_bytes, s) for s in self._sources_in(section)), key=itemgetter(0)
            )
            if not sizes:
                raise corrupt(self.storage.describe(METADATA_NAME), 0, "no fragment has some of its elements")
            leader, others = sizes[-1][1], sum(size for size, _ in sizes[:-1])
            cuts = np.clip(leader.positions(leader.table.placement().file_starts), low, high)
            filled = np.flatnonzero(np.diff(cuts))
            starts += cuts[filled].tolist()
            files += [(leader, number, others) for number in filled.tolist()]
        return np.array([*starts, self.length()], INT64), files

    @cached_property
    def _placement(self) -> Placement:
        return self._with_order(Placement(self._files[0], raw_bytes_of(self.record)))

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        found: list[Blocks] = []
        all_files = self._files[1]
        for _, group in groupby(files, lambda file: id(all_files[file][0])):
            own = list(group)
            stored = all_files[own[0]][0].table.blocks_in([all_files[file][1] for file in own])
            found += map(self._blocks_of, own, stored)
        return found

    def _blocks_of(self, file: int, stored: Blocks) -> Blocks:
        (low, high), (source, number, others) = self._files[0][file : file + 2], self._files[1][file]
        cuts = np.clip(source.positions(source.table.placement().file_starts[number] + stored.starts), low, high) - low
        filled = np.flatnonzero(np.diff(cuts))
        starts = np.append(cuts[filled], high - low)

        def raw_bytes(numbers: Array) -> Array:
            own = filled[numbers]
            element_bytes = stored.raw_bytes(own) / (stored.starts[own + 1] - stored.starts[own])
            return np.asarray((starts[numbers + 1] - starts[numbers]) * (element_bytes + others))

        return Blocks(starts, raw_bytes)

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        """An element is lost if any of its fields is."""
        findings.notes += stray_notes(self.storage, unlisted_files(self.storage, self._names))
        unused = [shard for fragment in fragments_in(self.record) if not fragment.is_used for shard in fragment.shards]
        check_shards(self.storage, unused, findings)
        cursors = {id(source): _SalvageCursor(source, findings, threads) for source in self.sources}
        try:
            for section, (position, end) in enumerate(zip(self._cut_list, self._cut_list[1:], strict=False)):
                selection = self._selection(section, range(len(self.outline.columns)))
                own = {id(source): cursors[id(source)] for source in self._sources_in(section)}
                while position < end:
                    size = min([end - position, *(cursor.ready() for cursor in own.values())])
                    taken = {key: cursor.take(size) for key, cursor in own.items()}
                    chunks = [chunk for source, _ in selection.sources if (chunk := taken[id(source)])]
                    yield Gap(size) if None in taken.values() else selection.chunk(chunks, size)
                    position += size
                for cursor in own.values():
                    cursor.finish_at(end)
        finally:
            for cursor in cursors.values():
                cursor.items.close()


class _SalvageCursor:
    """A cursor over what is intact of a fragment, and the gaps between, without its deleted rows."""

    def __init__(self, source: _Source, findings: Findings, threads: int) -> None:
        self.items = self._items(source, findings, threads)
        self._end = source.fragment.first + source.fragment.length
        self._chunk: Chunk | None = None
        self._size = self._taken = 0

    @staticmethod
    def _items(source: _Source, findings: Findings, threads: int) -> Generator[tuple[Chunk | None, int], None, None]:
        deleted, row = source.fragment.deleted, 0
        with closing(source.table.salvage_shards(findings, threads)) as items:
            for item in items:
                start, stop = deleted.positions(np.array([row, row + (item.size or 0)])).tolist()
                if start < stop and isinstance(item, Gap):
                    yield None, stop - start
                elif start < stop and isinstance(item, Chunk):
                    is_whole = stop - start == item.size
                    yield item if is_whole else item.take(deleted.rows(np.arange(start, stop)) - row), stop - start
                row += item.size or 0

    def ready(self) -> int:
        if self._taken == self._size:
            (self._chunk, self._size), self._taken = next(self.items), 0
        return self._size - self._taken

    def take(self, count: int) -> Chunk | None:
        self._taken += count
        return self._chunk and self._chunk.cut(self._taken - count, self._taken)

    def finish_at(self, position: int) -> None:
        """Deleted rows at the fragment's end are checked too."""
        if position == self._end:
            next(self.items, None)
