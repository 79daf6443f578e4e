"""What the readers of our own output share, in either format: a manifest lists the shards and their blocks."""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from snapshot_io._errors import CorruptSnapshotError, SnapshotError, corrupt, incomplete, refuse_lfs_pointer
from snapshot_io._formats.salvaging import Salvageable
from snapshot_io._formats.table import Blocks, Info, Range, StoredTable
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import InputFile, SizeMismatch, Storage
from snapshot_io._store.metadata import (
    METADATA_NAME,
    created_at,
    decode_metadata,
    fingerprint_of,
    schema_of,
)
from snapshot_io._types.columns import Chunk, join_chunks
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import Array

T = TypeVar("T")


class BlockPart(NamedTuple):
    """Rows [start, stop) of one block, which is named by its number within its shard."""

    shard: int
    block: int
    start: int
    stop: int


class ListedTable(StoredTable, Salvageable):
    format_name: str
    knows_shapes = True

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        file = storage.describe(METADATA_NAME)
        self._metadata = metadata
        self.record = record or decode_metadata(metadata, file)
        self.fingerprint = fingerprint_of(metadata)
        self.storage = storage.for_version(self.fingerprint)
        self.name = storage.root
        self.outline = schema_of(self.record, file)
        self.metadata_json = self.record.manifest.metadata
        self.stated_length = self.record.num_elements
        self.shards = list(self.record.manifest.shards)
        self._names = [shard.name for shard in self.shards]
        self._sizes = [shard.stored_bytes for shard in self.shards]
        counts = [np.array(shard.block_elements, np.int64) for shard in self.shards]
        self._starts = offsets_of(np.concatenate(counts) if counts else np.empty(0, np.int64))
        self._start_list = self._starts.data  # Indexing a memoryview gives plain ints.
        self._first_blocks = list(accumulate(map(len, counts), initial=0))
        raw_bytes = sum(shard.raw_bytes for shard in self.shards)
        self._layout = Blocks(self._starts, self._starts[self._first_blocks], raw_bytes)
        # A cache evicts no entry that is leased.
        self._lease = storage.lease(METADATA_NAME) if self.record.manifest.HasField("build_seconds") else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.storage, self._metadata)

    def info(self) -> Info:
        record = self.record
        return Info(
            path=self.storage.root,
            format=self.format_name,
            version=record.version,
            compression=record.manifest.compression,
            num_elements=record.num_elements,
            num_shards=len(self.shards),
            stored_bytes=len(self._metadata) + sum(shard.stored_bytes for shard in self.shards),
            run_id=record.run_id,
            created=created_at(record),
            graph_hash=record.graph_hash,
            notes=(),
        )

    def files(self) -> list[str]:
        return list(self._names)

    def blocks(self) -> Blocks:
        return self._layout

    def _by_shard(self, blocks: Array) -> list[tuple[int, list[int]]]:
        """Ascending block numbers as shards, each with the blocks' numbers within it."""
        pairs = [(bisect.bisect_right(self._first_blocks, block) - 1, block) for block in blocks.tolist()]
        return [
            (shard, [block - self._first_blocks[shard] for _, block in own])
            for shard, own in groupby(pairs, key=lambda pair: pair[0])
        ]

    def read(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        return [self._read_range(start, stop, columns) for start, stop in ranges]

    def _read_range(self, start: int, stop: int, columns: Sequence[int]) -> Chunk:
        chunks: list[Chunk] = []
        for shard, parts in groupby(self._parts(start, stop), key=lambda part: part.shard):
            chunks += self._from_shard(shard, self._read_parts, list(parts), columns)
        return join_chunks(chunks)

    def _from_shard(self, shard: int, read: Callable[..., T], *arguments: Any) -> T:
        """`read(file, *arguments)`. Bytes from a network or a cache are fetched anew before they count as damage."""
        name = self._names[shard]
        try:
            with self.storage.open_listed(name, self._sizes[shard]) as file:
                return read(file, *arguments)
        except (SizeMismatch, CorruptSnapshotError):
            if not self.storage.forget(name):
                raise
        try:
            with self.storage.open(name) as file:
                check_size(file, self.shards[shard], self.storage.describe(name))
                return read(file, *arguments)
        except SnapshotError:
            self.storage.forget(name)
            raise

    @abstractmethod
    def _read_parts(self, file: InputFile, parts: list[BlockPart], columns: Sequence[int]) -> list[Chunk]:
        """Parts of consecutive blocks of one shard."""

    def _parts(self, start: int, stop: int) -> Iterator[BlockPart]:
        starts = self._start_list
        first_block, end_block = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        for block in range(first_block, end_block):
            shard = bisect.bisect_right(self._first_blocks, block) - 1
            first_row = max(start, starts[block]) - starts[block]
            end_row = min(stop, starts[block + 1]) - starts[block]
            yield BlockPart(shard, block - self._first_blocks[shard], first_row, end_row)


def check_size(file: InputFile, shard: Shard, where: str) -> None:
    size = file.size()
    if size != shard.stored_bytes:
        refuse_lfs_pointer(where, bytes(file.read(0, 64)))
    if size < shard.stored_bytes:
        raise incomplete(where, f"ends at offset {size}, but should have {shard.stored_bytes} bytes")
    if size > shard.stored_bytes:
        raise corrupt(where, shard.stored_bytes, f"it should end there, but has {size} bytes")
