"""Reading a columnar snapshot."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from snapshot_io._codecs import wire
from snapshot_io._errors import Malformed, SnapshotError, corrupt
from snapshot_io._formats.bounded_cache import BoundedCache
from snapshot_io._formats.columnar.block_decoding import StoredBlock
from snapshot_io._formats.columnar.salvage import salvage_shard
from snapshot_io._formats.columnar.shard_files import read_index
from snapshot_io._formats.listed_table import BlockPart, ListedTable, check_size
from snapshot_io._formats.salvaging import Findings, Gap
from snapshot_io._formats.table import ReadCosts
from snapshot_io._limits import KIB, MIB
from snapshot_io._proto.snapshot_pb2 import ShardSummary, SnapshotMetadataRecord, SnapshotTensorMetadata
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._storage.prefetched import Prefetched
from snapshot_io._store.runs import stray_notes, unlisted_files
from snapshot_io._threads import run_ahead
from snapshot_io._types.columns import Chunk
from snapshot_io._types.dtypes import Array

_SMALL_SHARD_BYTES = 8 * MIB

# Fetching all of such a shard costs less than a round trip for its index.
_SMALL_SHARD_BYTES = 64 * KIB


class ColumnarTable(ListedTable):
    format_name = "columnar"

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        super().__init__(storage, metadata, record)
        self.costs = ReadCosts.of(storage, reads_parts_of_blocks=True, decodes_in_python=False)
        self._indexes: BoundedCache[ShardSummary] = BoundedCache(32 * MIB)
        self._blocks: BoundedCache[StoredBlock] = BoundedCache(32 * MIB)

    def block_bytes(self, blocks: Array) -> Array:
        tasks = [partial(self._block_bytes_in, shard, own) for shard, own in self._by_shard(blocks)]
        threads = min(len(tasks), self.storage.parallel_reads)
        return np.array([size for sizes in run_ahead(tasks, threads) for size in sizes])

    def _block_bytes_in(self, number: int, blocks: list[int]) -> list[float]:
        shard = self.shards[number]
        # Only the index has the sizes. A small shard isn't worth waiting for it, and a read reports a damaged one.
        if shard.raw_bytes > _SMALL_SHARD_BYTES:
            with suppress(Malformed, SnapshotError), self.storage.open(shard.name) as file:
                entries = self._index(file, number).blocks
                headers = [wire.parse(SnapshotTensorMetadata, entries[block].tensor_metadata) for block in blocks]
                sizes = [sum(tensor.tensor_size_bytes for tensor in header.tensor_metadata) for header in headers]
                return [max(0.0, size) for size in sizes]
        return [shard.raw_bytes / len(shard.block_elements)] * len(blocks)

    def _read_parts(self, file: InputFile, parts: list[BlockPart], columns: Sequence[int]) -> list[Chunk]:
        part = parts[0]
        file = self._whole_if_small(file, part.shard)
        try:
            pairs = []
            for part in parts:
                pairs.append((self._block(file, part), part))
            file = Prefetched(file, [r for block, p in pairs for r in block.stored_ranges(p.start, p.stop, columns)])
            chunks = []
            for block, part in pairs:
                chunks.append(block.read(file, part.start, part.stop, columns))
        except Malformed as error:
            raise self._located(error, part.shard, part.block) from None
        return chunks

    def _whole_if_small(self, file: InputFile, shard: int) -> InputFile:
        if self.storage.parallel_reads == 1 or self._indexes.get(shard) is not None:
            return file
        return Prefetched(file, [(0, file.size())]) if file.size() <= _SMALL_SHARD_BYTES else file

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any]:
        number = bisect.bisect_right(self._start_list, position) - 1
        shard = bisect.bisect_right(self._first_blocks, number) - 1
        return self._from_shard(shard, self._read_row, shard, number, position - self._start_list[number], columns)

    def _read_row(self, file: InputFile, shard: int, number: int, row: int, columns: Sequence[int]) -> list[Any]:
        try:
            block = self._blocks.get(number) or self._block(
                file, BlockPart(shard, number - self._first_blocks[shard], row, row + 1)
            )
            if self.storage.parallel_reads > 1:
                return block.read_one(Prefetched(file, block.stored_ranges(row, row + 1, columns)), row, columns)
            return block.read_one(file, row, columns)
        except Malformed as error:
            raise self._located(error, shard, number - self._first_blocks[shard]) from None

    def _block(self, file: InputFile, part: BlockPart) -> StoredBlock:
        number = self._first_blocks[part.shard] + part.block
        if (block := self._blocks.get(number)) is not None:
            return block
        entry = self._index(file, part.shard).blocks[part.block]
        header, count = entry.tensor_metadata, entry.num_elements
        block = StoredBlock(header, count, entry.record_offset, entry.record_bytes, self.outline)
        # Whole blocks are read once and forgotten, which keeps the memory of a streaming read flat.
        if part.stop - part.start < count:
            self._blocks.put(number, block, 8 * len(header) + 2 * KIB * len(self.outline.columns) + 24 * count)
        return block

    def _index(self, file: InputFile, number: int) -> ShardSummary:
        if (index := self._indexes.get(number)) is None:
            shard = self.shards[number]
            check_size(file, shard, self.storage.describe(shard.name))
            index = self._indexes.put(number, read_index(file, shard), 2 * (shard.stored_bytes - shard.index_offset))
        return index

    def _located(self, error: Malformed, shard: int, block: int) -> Exception:
        index = self._indexes.get(shard)
        offset = error.offset or (index.blocks[block].record_offset if index else 0)
        return corrupt(self.storage.describe(self._names[shard]), offset, error)

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        findings.notes += stray_notes(self.storage, unlisted_files(self.storage, self._names))
        for shard in self.shards:
            yield from salvage_shard(self.storage, shard.name, shard, self.outline, findings, threads)
