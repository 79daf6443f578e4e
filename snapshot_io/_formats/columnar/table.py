"""The table that reads a columnar snapshot."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from snapshot_io._base.caches import BoundedCache
from snapshot_io._base.errors import Malformed, SnapshotError, corrupt
from snapshot_io._base.limits import KIB, MAX_BLOCK_ELEMENTS, MIB
from snapshot_io._catalog.metadata import COLUMNAR_VERSION, elements_of
from snapshot_io._catalog.runs import stray_notes, unlisted_files
from snapshot_io._columns.columns import Chunk, join_chunks
from snapshot_io._columns.containers import equal_groups, offsets_of, ranges_joined, spread
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.columnar.block_decoding import BlockOpener, OpenedBlock, StoredBlock
from snapshot_io._formats.columnar.dictionaries import StoredDictionaries
from snapshot_io._formats.columnar.frames import is_1001
from snapshot_io._formats.columnar.gather import KernelReader, KernelShard, can_gather, describe
from snapshot_io._formats.columnar.shards import ShardIndex, index_range, read_index
from snapshot_io._formats.listed_table import BlockSpan, ListedTable, check_size, spans_between
from snapshot_io._formats.table import Blocks, Findings, Gap, Pickable, Range, ReadCosts
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from snapshot_io._storage.base import InputFile, Loaded, Prefetched, Storage

# Fetching this much costs less than another round trip.
_SMALL_BYTES = 64 * KIB
# Part of a block takes several requests, one after another. Whole blocks take one, which is worth this much waste.
_MAX_FETCHED_FOR_WANTED = 4
_FEW_ELEMENTS = 512


class ColumnarTable(ListedTable):
    """A columnar snapshot, read with the gather kernel where that can be, and otherwise block by block in Python."""

    format_name = "columnar"

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        super().__init__(storage, metadata, record)
        self.costs = ReadCosts.of(storage, reads_parts_of_blocks=True, decodes_in_python=False)
        self.costs = self.costs._replace(gathers=can_gather(self.storage), defers_strings=can_gather(self.storage))
        self._is_remote = storage.parallel_reads > 1
        self._opener = BlockOpener(self.outline, is_all_1001=self.record.version < COLUMNAR_VERSION)
        self._indexes: BoundedCache[ShardIndex] = BoundedCache(32 * MIB)
        # The bodies of remote shards' indexes, which spare a request for each block's header.
        self._headers: BoundedCache[InputFile] = BoundedCache(32 * MIB)
        self._blocks: BoundedCache[OpenedBlock] = BoundedCache(32 * MIB)
        self._dictionaries = StoredDictionaries(self.storage)
        self._kernel = KernelReader(self._opener, bytes(self._file_starts)) if self.costs.gathers else None
        self._descriptions: BoundedCache[KernelShard] = BoundedCache(32 * MIB)

    def blocks_in(self, file: int, many_wanted: bool) -> Blocks:
        shard = self.shards[file]
        count = elements_of(shard)
        # A small shard isn't worth waiting for its index, and a read reports a damaged one.
        if shard.raw_bytes > _SMALL_BYTES or count > MAX_BLOCK_ELEMENTS:
            with suppress(SnapshotError):
                index = self._indexes.get(file)
                if index is None or self._should_fetch_headers(file, many_wanted):
                    index = self._from_shard(file, self._load_index, file, many_wanted)
                return Blocks(index.starts, index.raw_bytes)
        return Blocks(np.array([0, count]), partial(np.take, [shard.raw_bytes]))

    def _should_fetch_headers(self, number: int, many_wanted: bool) -> bool:
        size = self.shards[number].index_body_bytes
        is_worth_it = many_wanted or size <= _SMALL_BYTES
        return self._is_remote and size > 0 and is_worth_it and self._headers.get(number) is None

    def _load_index(self, file: InputFile, number: int, many_wanted: bool) -> ShardIndex:
        shard = self.shards[number]
        where = self.storage.describe(shard.name)
        check_size(file, shard, where)
        with_headers = self._should_fetch_headers(number, many_wanted)
        if with_headers:
            file = Prefetched(file, [index_range(shard, with_body=True)])
        try:
            index = self._indexes.get(number) or read_index(file, shard, where)
        except Malformed as error:
            raise corrupt(where, error.offset, error) from None
        if with_headers:
            # Each header has a checksum of its own, so those beside a damaged one are still read, one at a time.
            with suppress(Malformed):
                self._headers.put(number, Loaded(index.body_offset, index.read_body(file)), index.frame.body_bytes)
        return self._indexes.put(number, index, 2 * index.frame.header_bytes + 48 * index.num_blocks + 2 * KIB)

    def _describe(self, shard: int) -> KernelShard:
        if (description := self._descriptions.get(shard)) is not None:
            return description
        index = self._indexes.get(shard) or self._from_shard(shard, self._load_index, shard, False)
        find = self._dictionaries.finder(self.shards[shard], index.summary)
        description = describe(self.storage, self._names[shard], index, find)
        return self._descriptions.put(shard, description, 64 * index.num_blocks + KIB)

    def read(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        if self._kernel is None:
            return super().read(ranges, columns)
        return [chunk for one in ranges for chunk in self.read_in_pieces([one], columns)]

    def read_in_pieces(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        if self._kernel is None:
            return super().read_in_pieces(ranges, columns)
        starts, stops = np.array(ranges, np.int64).T.copy()
        return [self._gathered(starts, stops, columns)]

    def read_to_pick(self, ranges: Sequence[Range], columns: Sequence[int]) -> Pickable:
        if self._kernel is None:
            return super().read_to_pick(ranges, columns)
        starts, stops = np.array(ranges, np.int64).T.copy()

        def read_again(rows: Array) -> Chunk:
            return self.gather(ranges_joined(starts, stops)[rows], columns)

        uncut = self._kernel.read_uncut(self._describe, starts, stops, columns, read_again)
        return uncut or super().read_to_pick(ranges, columns)

    def gather(self, positions: Array, columns: Sequence[int]) -> Chunk:
        if self._kernel is None:
            return super().gather(positions, columns)
        starts = np.ascontiguousarray(positions, np.int64)
        return self._gathered(starts, starts + 1, columns)

    def _gathered(self, starts: Array, stops: Array, columns: Sequence[int]) -> Chunk:
        """The kernel reads what it can, and Python the ranges that it hands back."""
        assert self._kernel is not None
        result = self._kernel.read(self._describe, starts, stops, columns)
        if isinstance(result, Chunk):
            return result
        odd, plain = np.flatnonzero(result), np.flatnonzero(~result)
        if len(odd) > 1 and (stops - starts).max() == 1:
            chunks = [super().gather(starts[odd], columns)]
        else:
            chunks = super().read_in_pieces(list(zip(starts[odd].tolist(), stops[odd].tolist(), strict=True)), columns)
        if not len(plain):
            return join_chunks(chunks)
        chunks.append(self._gathered(starts[plain], stops[plain], columns))
        as_read = np.concatenate([odd, plain])
        rows, _ = spread(offsets_of((stops - starts)[as_read]), as_read.argsort())
        return join_chunks(chunks).take(rows)

    def _read_rows(self, file: InputFile, shard: int, start: int, stop: int, columns: Sequence[int]) -> list[Chunk]:
        if (index := self._indexes.get(shard)) is None:
            if self._is_remote and file.size() <= _SMALL_BYTES:
                file = Prefetched(file, [(0, file.size())])
            index = self._load_index(file, shard, many_wanted=False)
        spans = spans_between(shard, index.start_list, start, stop)
        span = spans[0]
        try:
            unopened = [span.block for span in spans if self._blocks.get((shard, span.block)) is None]
            headers = self._headers.get(shard) or Prefetched(file, index.header_ranges(unopened))
            pairs = []
            for span in spans:
                pairs.append((self._blocks.get((shard, span.block)) or self._open(headers, index, span), span))
            fetch_whole = self._is_remote and (
                sum(block.num_elements for block, _ in pairs) <= _MAX_FETCHED_FOR_WANTED * (stop - start)
            )
            ranges = []
            for block, span in pairs:
                rows = (0, block.num_elements) if fetch_whole else (span.start, span.stop)
                ranges += block.stored_ranges(*rows, columns)
            file = Prefetched(file, ranges)
            chunks = []
            for block, span in pairs:
                chunks.append(block.read(file, span.start, span.stop, columns))
        except Malformed as error:
            raise self._located(error, index, shard, span.block) from None
        return chunks

    def read_around(self, groups: Sequence[Array], columns: Sequence[int]) -> Chunk:
        if self._is_remote:
            return super().read_around(groups, columns)
        chunks, positions = [], np.concatenate(groups)
        for shard, chosen in equal_groups(np.searchsorted(self._file_starts, positions, "right") - 1):
            rows = positions[chosen] - self._file_starts[shard]
            chunks += self._from_shard(shard, self._take_rows, shard, rows, columns)
        return join_chunks(chunks)

    def _take_rows(self, file: InputFile, shard: int, rows: Array, columns: Sequence[int]) -> list[Chunk]:
        index = self._indexes.get(shard) or self._load_index(file, shard, many_wanted=False)
        chunks = []
        for number, chosen in equal_groups(index.starts.searchsorted(rows, "right") - 1):
            try:
                span = BlockSpan(shard, number, 0, len(chosen))
                block = self._blocks.get((shard, number)) or self._open(file, index, span)
                chunks.append(block.take(file, rows[chosen] - index.start_list[number], columns))
            except Malformed as error:
                raise self._located(error, index, shard, number) from None
        return chunks

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        if (
            self._kernel is not None
            and (values := self._kernel.read_one(self._describe, position, columns)) is not None
        ):
            return values
        shard = bisect.bisect_right(self._file_starts, position) - 1
        return self._from_shard(shard, self._read_row, shard, position - self._file_starts[shard], columns)

    def _read_row(self, file: InputFile, shard: int, position: int, columns: Sequence[int]) -> list[Any]:
        index = self._indexes.get(shard) or self._load_index(file, shard, many_wanted=False)
        number = bisect.bisect_right(index.start_list, position) - 1
        row = position - index.start_list[number]
        try:
            block = self._blocks.get((shard, number)) or self._open(
                self._headers.get(shard) or file, index, BlockSpan(shard, number, row, row + 1)
            )
            if self._is_remote:
                return block.read_one(Prefetched(file, block.stored_ranges(row, row + 1, columns)), row, columns)
            return block.read_one(file, row, columns)
        except Malformed as error:
            raise self._located(error, index, shard, number) from None

    def item_counts(self, positions: Array, column: int) -> "Array | None":
        if self._kernel is not None and len(positions):
            found = self._kernel.item_counts(self._describe, np.ascontiguousarray(positions, np.int64), column)
            if found is not None:
                return found
        counts = np.empty(len(positions), np.int64)
        for shard, chosen in equal_groups(np.searchsorted(self._file_starts, positions, "right") - 1):
            self.blocks_in(shard, many_wanted=len(chosen) > _FEW_ELEMENTS)
            rows = positions[chosen] - self._file_starts[shard]
            counts[chosen] = self._from_shard(shard, self._count_items, shard, rows, column)
        return counts

    def _count_items(self, file: InputFile, shard: int, rows: Array, column: int) -> Array:
        index = self._indexes.get(shard) or self._load_index(file, shard, many_wanted=False)
        groups = dict(equal_groups(index.starts.searchsorted(rows, "right") - 1))
        counts, blocks, ranges, number = np.empty(len(rows), np.int64), {}, [], next(iter(groups))
        try:
            unopened = [number for number in groups if self._blocks.get((shard, number)) is None]
            headers = self._headers.get(shard) or Prefetched(file, index.header_ranges(unopened))
            for number, chosen in groups.items():
                span = BlockSpan(shard, number, 0, len(chosen))
                blocks[number] = self._blocks.get((shard, number)) or self._open(headers, index, span)
                ranges += blocks[number].ranges_of_shapes(column)
            file = Prefetched(file, ranges)
            for number, chosen in groups.items():
                counts[chosen] = blocks[number].item_counts(file, rows[chosen] - index.start_list[number], column)
        except Malformed as error:
            raise self._located(error, index, shard, number) from None
        return counts

    def read_items(self, position: int, column: int, start: int, stop: int) -> "Array | None":
        shard = bisect.bisect_right(self._file_starts, position) - 1
        position -= self._file_starts[shard]
        return self._from_shard(shard, self._read_items, shard, position, column, start, stop)

    def _read_items(
        self, file: InputFile, shard: int, position: int, column: int, start: int, stop: int
    ) -> "Array | None":
        index = self._indexes.get(shard) or self._load_index(file, shard, many_wanted=False)
        number = bisect.bisect_right(index.start_list, position) - 1
        try:
            # No whole row is read, so the block is kept for its other items.
            span = BlockSpan(shard, number, 0, 0)
            block = self._blocks.get((shard, number)) or self._open(self._headers.get(shard) or file, index, span)
            if not isinstance(block, StoredBlock):
                return None
            return block.read_items(file, position - index.start_list[number], column, start, stop)
        except Malformed as error:
            raise self._located(error, index, shard, number) from None

    def _open(self, headers: InputFile, index: ShardIndex, span: BlockSpan) -> OpenedBlock:
        header, place = index.header(headers, span.block), index.place(span.block)
        find = self._dictionaries.finder(self.shards[span.shard], index.summary)
        block = self._opener.open(header, place, index.summary.schema_1001 if is_1001(index.summary) else "", find)
        # Whole blocks are read once and forgotten, which keeps the memory of a streaming read flat.
        if span.stop - span.start < place.num_elements:
            weight = 8 * len(header) + 2 * KIB * len(self.outline.columns) + 24 * place.num_elements
            self._blocks.put((span.shard, span.block), block, weight)
        return block

    def _located(self, error: Malformed, index: ShardIndex, shard: int, block: int) -> Exception:
        offset = error.offset or index.place(block).record_offset
        return corrupt(self.storage.describe(self._names[shard]), offset, error)

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        from snapshot_io._formats.columnar.salvage import salvage_shard  # Only a check pays for the import.

        findings.notes += stray_notes(self.storage, unlisted_files(self.storage, self._names))
        for shard in self.shards:
            yield from salvage_shard(self.storage, shard.name, shard, self._opener, findings, threads)
