"""The table that reads a columnar snapshot."""

import bisect
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from snapshot_io._base.caches import Cache
from snapshot_io._base.errors import Malformed, SnapshotError, corrupt
from snapshot_io._base.limits import KIB, MAX_BLOCK_ELEMENTS
from snapshot_io._catalog.metadata import COLUMNAR_VERSION, elements_of
from snapshot_io._catalog.runs import stray_notes, unlisted_files
from snapshot_io._columns.columns import Chunk, cast_column
from snapshot_io._columns.containers import equal_groups, offsets_of, ranges_joined, spread
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.columnar.block_decoding import BlockOpener, ItemRanges, OpenedBlock
from snapshot_io._formats.columnar.fragments import Fields, Fragment
from snapshot_io._formats.columnar.frames import is_1001
from snapshot_io._formats.columnar.gather import KernelReader, has_kernel
from snapshot_io._formats.columnar.shard_files import KEPT, SMALL_SHARD_BYTES, Need, ShardFiles
from snapshot_io._formats.listed_table import ListedTable, ShardFault
from snapshot_io._formats.table import (
    Blocks,
    Findings,
    Gap,
    Pickable,
    ReadCosts,
    Visit,
    fetched_together,
    in_stored_order,
    join,
    joined_items,
    joined_shapes,
    take,
)
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import InputFile, Prefetched, SizeMismatch, Storage

T = TypeVar("T")
_Decode = Callable[[OpenedBlock, InputFile, Visit], T]
_PageNeeds = Callable[[OpenedBlock, Prefetched, Visit], Iterable[tuple[int, int, int]]]
_Blocks = dict[tuple[int, int], OpenedBlock]  # By their shards and their numbers in those.

_USUAL_PAGE_BYTES = 16 * KIB


def _one_row(columns: Sequence[int], block: OpenedBlock, file: InputFile, visit: Visit) -> list[Any]:
    return block.read_one(file, visit.rows[0][0], columns)


class ColumnarTable(ListedTable):
    """A columnar snapshot. The gather kernel reads what it can, and Python the rest, in the same steps."""

    format_name = "columnar"

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        super().__init__(storage, metadata, record)
        self._prepare(None)

    @classmethod
    def of_fragment(cls, whole: ListedTable, fragment: Fragment, outline: Schema) -> "ColumnarTable":
        """The table of all the rows in a fragment's shards. It serves `whole`, and says nothing about the snapshot."""
        table = cls.__new__(cls)
        table.storage, table.name, table.outline = whole.storage, whole.name, outline
        table.record, table.stated_length = SnapshotMetadataRecord(version=COLUMNAR_VERSION), None
        table._list(fragment.shards)  # noqa: SLF001
        table._prepare(fragment.fields)  # noqa: SLF001
        return table

    @staticmethod
    def costs_on(storage: Storage) -> ReadCosts:
        costs = ReadCosts.of(storage, reads_parts_of_blocks=True, decodes_in_python=False)
        return costs._replace(gathers=has_kernel() and storage.local_path("") is not None)

    def _prepare(self, fields: Fields | None) -> None:
        self.costs = self.costs_on(self.storage)
        self._opener = BlockOpener(self.outline, self.record.version < COLUMNAR_VERSION, fields)
        element_bytes = sum(shard.raw_bytes for shard in self.shards) / max(1, self._file_starts[-1])
        self._files = ShardFiles(self.storage, self.shards, self.outline.columns, element_bytes)
        self._blocks: Cache[OpenedBlock] = Cache()
        self._kernel = (
            KernelReader(self._opener, self._files, bytes(self._file_starts), self.costs.gathers)
            if has_kernel()
            else None
        )

    def _forget(self, shard: int) -> bool:
        self._files.forget(shard)
        return super()._forget(shard)

    def blocks_in(self, files: Sequence[int]) -> list[Blocks]:
        # A small shard isn't worth waiting for its index, and a read reports a damaged one. Each counts as one block.
        large = [
            file
            for file in files
            if self.shards[file].raw_bytes > SMALL_SHARD_BYTES or elements_of(self.shards[file]) > MAX_BLOCK_ELEMENTS
        ]
        try:
            indexes = dict(zip(large, self._files.indexes(large, with_headers=True), strict=True))
        except (SnapshotError, ShardFault, SizeMismatch):
            half = len(files) // 2
            if half:
                return self.blocks_in(files[:half]) + self.blocks_in(files[half:])
            indexes = {}
        return [
            Blocks(index.starts, index.raw_bytes)
            if (index := indexes.get(file))
            else Blocks(np.array([0, elements_of(self.shards[file])]), partial(np.take, [self.shards[file].raw_bytes]))
            for file in files
        ]

    def block_starts(self, files: Sequence[int]) -> list[Array]:
        return [index.starts for index in self._files.indexes(files)]

    def _by_kernel(self, read: Callable[..., T], starts: Array, stops: Array, *arguments: Any) -> T:
        if self.costs.parallel_reads > 1:
            self._open_shards(starts, stops)
        return self._retrying(read, starts, stops, *arguments)

    def _open_shards(self, starts: Array, stops: Array) -> None:
        """The kernel asks for one index at a time, which is as good only where that takes no waiting."""
        cuts = self.placement().file_starts
        touched = ranges_joined(cuts.searchsorted(starts, "right") - 1, cuts.searchsorted(stops))
        self._retrying(self._files.indexes, np.unique(touched).tolist())

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        if self._kernel is None:
            return super().read(starts, stops, columns, in_a_pass)
        result = self._by_kernel(self._kernel.read, starts, stops, columns, in_a_pass)
        if isinstance(result, Chunk):
            return result
        odd, plain = np.flatnonzero(result), np.flatnonzero(~result)
        chunk = super().read(starts[odd], stops[odd], columns, in_a_pass)
        if not len(plain):
            return chunk
        rows, _ = spread(offsets_of((stops - starts)[as_read := np.append(odd, plain)]), as_read.argsort())
        return take(join([chunk, self.read(starts[plain], stops[plain], columns, in_a_pass)]), rows)

    def read_uncut(self, starts: Array, stops: Array, columns: Sequence[int]) -> Pickable:
        read_again = partial(self._read_again, starts, stops, columns)
        uncut = self._kernel and self._by_kernel(self._kernel.read_uncut, starts, stops, columns, read_again)
        return uncut or super().read_uncut(starts, stops, columns)

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        if self._kernel is not None:
            try:
                if (values := self._kernel.read_one(position, columns)) is not None:
                    return values
            except (ShardFault, SizeMismatch):
                pass
        return self._retrying(self._read_row, position, columns)

    def _read_row(self, position: int, columns: Sequence[int]) -> list[Any]:
        visit = self._visit_of(position)
        decode = partial(_one_row, columns)
        if self._files.path(visit.file) is None:
            return self._decode([visit], columns, decode)[0]
        with self._files.open(visit.file) as file:
            return self._decode_in(file, visit, decode, with_pages=True)

    def _visit_of(self, position: int) -> Visit:
        shard = bisect.bisect_right(self._file_starts, position) - 1
        starts, row = self._files.index(shard).start_list, position - self._file_starts[shard]
        number = bisect.bisect_right(starts, row) - 1
        row -= starts[number]
        return Visit(shard, range(number, number + 1), [(row, row + 1)])

    def shapes(self, positions: Array, column: int, in_bytes: bool = False) -> Array:
        kernel = None if in_bytes else self._kernel
        if kernel and (found := self._by_kernel(kernel.shapes, positions, positions + 1, column)) is not None:
            return found
        parts, rest = self._retrying(
            self._by_block, positions, column, lambda block, file, _, rows: block.shapes(file, rows, column, in_bytes)
        )
        return joined_shapes(parts + ([(rest, super().shapes(positions[rest], column, in_bytes))] if len(rest) else []))

    def read_items(self, positions: Array, column: int, starts: Array, stops: Array) -> Array:
        if self._kernel is None:
            return self._decode_items(positions, column, starts, stops)
        if self.costs.parallel_reads > 1:
            self._open_shards(positions, positions + 1)
        result = self._retrying(self._kernel.read_items, [column], np.array((positions, starts, stops), np.int64))
        if isinstance(result, list):
            return result[0]
        ways = [(np.flatnonzero(result), self._decode_items), (np.flatnonzero(~result), self.read_items)]
        parts = [(own, read(positions[own], column, starts[own], stops[own])) for own, read in ways if len(own)]
        return joined_items(parts, starts, stops)

    def read_items_of_one(self, position: int, columns: Sequence[int], bounds: Sequence[int]) -> list[Array]:
        if self._kernel is not None:
            try:
                if type(result := self._kernel.read_items(columns, array("q", (position, *bounds)))) is list:
                    return result
            except (ShardFault, SizeMismatch):
                pass
        return super().read_items_of_one(position, columns, bounds)

    def _decode_items(self, positions: Array, column: int, starts: Array, stops: Array) -> Array:
        def read(block: OpenedBlock, file: InputFile, chosen: Array, rows: Array) -> Any:
            items = block.read_items(file, ItemRanges(column, rows, starts[chosen], stops[chosen]))
            return cast_column(items, self.outline.columns[column].dtype)

        def needs(block: OpenedBlock, file: Prefetched, chosen: Array, rows: Array) -> Any:
            return block.item_needs(file, ItemRanges(column, rows, starts[chosen], stops[chosen]))

        parts, rest = self._retrying(self._by_block, positions, column, read, needs)
        if len(rest):
            parts.append((rest, super().read_items(positions[rest], column, starts[rest], stops[rest])))
        return joined_items(parts, starts, stops)

    def _by_block(
        self, positions: Array, column: int, read: Callable[..., Array], needs: Callable[..., Any] | None = None
    ) -> tuple[list[tuple[Array, Array]], Array]:
        """For each block with some of the positions: which of them, and `read(block, file, those, their rows)`.

        The rest, which come second, are in blocks that don't have the column's items until they are converted.
        """
        visits, files = self.plan(in_stored_order(positions, positions + 1)[0]), self._file_starts
        firsts = np.array([files[own.file] + self._files.index(own.file).starts[own.blocks.start] for own in visits])
        wanted = {
            (visits[number].file, visits[number].blocks): (chosen, positions[chosen] - firsts[number])
            for number, chosen in equal_groups(firsts.searchsorted(positions, "right") - 1)
        }

        def call(function: Callable[..., T], block: OpenedBlock, file: InputFile, visit: Visit) -> T | None:
            return function(block, file, *wanted[visit.file, visit.blocks]) if block.has_items_of(column) else None

        def pages(block: OpenedBlock, file: Prefetched, visit: Visit) -> Iterable[tuple[int, int, int]]:
            return (call(needs, block, file, visit) if needs else None) or ()

        results = self._decode(visits, [column], partial(call, read), pages)
        found = [(chosen, result) for (chosen, _), result in zip(wanted.values(), results, strict=True)]
        rest = np.sort(np.concatenate([positions[:0], *(chosen for chosen, result in found if result is None)]))
        return [(chosen, result) for chosen, result in found if result is not None], rest

    def read_visits(self, visits: list[Visit], columns: Sequence[int], in_a_pass: bool) -> list[Chunk]:
        def decode(block: OpenedBlock, file: InputFile, visit: Visit) -> Chunk:
            return block.take(file, visit.rows, columns)

        def stored_bytes(visit: Visit) -> float:
            count, _, size = self._files.index(visit.file).place(visit.blocks.start)
            wanted = sum(stop - start for start, stop in visit.rows) * size / count
            return min(size, wanted + len(visit.rows) * len(columns) * _USUAL_PAGE_BYTES)

        groups = fetched_together(visits, stored_bytes)
        return [chunk for group in groups for chunk in self._decode(group, columns, decode, None, in_a_pass)]

    def _decode(
        self,
        visits: list[Visit],
        columns: Sequence[int],
        decode: _Decode[T],
        page_needs: _PageNeeds | None = None,
        in_a_pass: bool = False,
    ) -> list[T]:
        """Fetch the visits, and call `decode` for each. One that reads less than their rows has `page_needs`."""
        by_shard = {shard: list(own) for shard, own in groupby(visits, lambda visit: visit.file)}
        files = {shard: Prefetched(self._files.open(shard)) for shard in by_shard if self._files.path(shard) is None}
        blocks = self._fetch(files, by_shard, columns, page_needs, in_a_pass) if files else {}
        results = []
        for shard, own in by_shard.items():
            with files.get(shard) or self._files.open(shard) as file:
                results += [self._decode_in(file, visit, decode, not page_needs, blocks) for visit in own]
        return results

    def _decode_in(
        self, file: InputFile, visit: Visit, decode: _Decode[T], with_pages: bool, opened: _Blocks | None = None
    ) -> T:
        shard, number = key = visit.file, visit.blocks.start
        try:
            block = self._blocks.get(key) or (opened and opened.get(key)) or self._open(file, visit, with_pages)
            return decode(block, file, visit)
        except Malformed as error:
            offset = error.offset or self._files.index(shard).place(number).record_offset
            raise ShardFault(shard, corrupt(self.storage.describe(self._names[shard]), offset, error)) from None

    def _fetch(
        self,
        files: dict[int, Prefetched],
        by_shard: dict[int, list[Visit]],
        columns: Sequence[int],
        page_needs: _PageNeeds | None,
        in_a_pass: bool,
    ) -> _Blocks:
        """Fill the files with what the visits read, in three steps that each tell the next what to ask for."""
        blocks: _Blocks = {}

        def fetch(needs_of: Callable[[Prefetched, Visit], Iterable[tuple[int, int, int]]]) -> None:
            needs: list[Need] = []
            for shard, file in files.items():
                for visit in by_shard[shard]:
                    # Decoding meets the same damage, and says where it is.
                    with suppress(Malformed):
                        needs += [Need(shard, *own) for own in needs_of(file, visit) if not file.holds(*own[:2])]
            for need, data in zip(needs, self._files.fetch(needs, columns if in_a_pass else ()), strict=True):
                if need.size:
                    files[need.shard].add(need.offset, data)

        def header(file: InputFile, visit: Visit) -> Iterable[tuple[int, int, int]]:
            is_open = self._blocks.get((visit.file, visit.blocks.start)) is not None
            return [
                (*own, KEPT) for own in self._files.index(visit.file).header_ranges(() if is_open else visit.blocks)
            ]

        def tables(file: InputFile, visit: Visit) -> Iterable[tuple[int, int, int]]:
            block = blocks[visit.file, visit.blocks.start] = self._open(file, visit, not page_needs)
            return block.first_needs([] if page_needs else visit.rows, columns)

        def pages(file: Prefetched, visit: Visit) -> Iterable[tuple[int, int, int]]:
            if (block := blocks.get((visit.file, visit.blocks.start))) is None:
                return ()
            return page_needs(block, file, visit) if page_needs else block.page_needs(file, visit.rows, columns)

        for step in (header, tables, pages):
            fetch(step)
        return blocks

    def _open(self, file: InputFile, visit: Visit, with_pages: bool) -> OpenedBlock:
        shard, number = key = visit.file, visit.blocks.start
        if (block := self._blocks.get(key)) is not None:
            return block
        index = self._files.index(shard)
        header, place = index.header(file, number), index.place(number)
        schema = index.summary.schema_1001 if is_1001(index.summary) else ""
        block = self._opener.open(header, place, schema, self._files.finder(shard, index))
        # Whole blocks are read once and forgotten, which keeps the memory of a streaming read flat.
        if not with_pages or visit.rows != [(0, place.num_elements)]:
            self._blocks.put(key, block, 8 * len(header) + 2 * KIB * len(self.outline.columns) + block.table_bytes())
        return block

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        findings.notes += stray_notes(self.storage, unlisted_files(self.storage, self._names))
        yield from self.salvage_shards(findings, threads)

    def salvage_shards(self, findings: Findings, threads: int) -> Generator[Chunk | Gap, None, None]:
        from snapshot_io._formats.columnar.salvage import salvage_shard  # Only a check pays for the import.

        for shard in self.shards:
            yield from salvage_shard(self.storage, shard.name, shard, self._opener, findings, threads)
