"""The base of the tables that read our own output, in either format, whose manifest lists the shards."""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import CorruptSnapshotError, SnapshotError, corrupt, incomplete, refuse_lfs_pointer
from snapshot_io._catalog.metadata import (
    COLUMNAR_VERSION,
    METADATA_NAME,
    check_readable,
    created_at,
    decode_metadata,
    elements_of,
    fingerprint_of,
    schema_of,
)
from snapshot_io._columns.columns import Chunk, join_chunks
from snapshot_io._columns.containers import offsets_of
from snapshot_io._formats.table import Info, Placement, Range, Salvageable, StoredTable
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import InputFile, SizeMismatch, Storage

T = TypeVar("T")


class BlockSpan(NamedTuple):
    """Rows [start, stop) of one block, which is named by its number within its shard."""

    shard: int
    block: int
    start: int
    stop: int


def spans_between(shard: int, starts: Sequence[int], start: int, stop: int) -> list[BlockSpan]:
    """The elements [start, stop) of a shard whose blocks begin at `starts`."""
    spans = []
    for block in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
        first, end = starts[block], starts[block + 1]
        spans.append(BlockSpan(shard, block, max(start, first) - first, min(stop, end) - first))
    return spans


class ListedTable(StoredTable, Salvageable):
    """A stored table whose shards are listed in a manifest."""

    format_name: str
    knows_shapes = True

    def __init__(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None = None) -> None:
        file = storage.describe(METADATA_NAME)
        self._metadata = metadata
        self.record = record or decode_metadata(metadata, file)
        check_readable(self.record.manifest.features, storage.root)
        self.fingerprint = fingerprint_of(metadata)
        self.storage = storage.for_version(self.fingerprint, sum(s.stored_bytes for s in self.record.manifest.shards))
        self.name = storage.root
        self.outline = schema_of(self.record, file)
        self.metadata_json = self.record.manifest.metadata
        self.stated_length = self.record.num_elements
        self.shards = list(self.record.manifest.shards)
        self._names = [shard.name for shard in self.shards]
        self._sizes = [shard.stored_bytes for shard in self.shards]
        # Indexing a memoryview gives plain ints.
        self._file_starts = offsets_of(list(map(elements_of, self.shards))).data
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
            stored_bytes=len(self._metadata) + sum(self._sizes),
            run_id=record.run_id,
            created=created_at(record),
            graph_hash=record.graph_hash,
            notes=(),
        )

    def files(self) -> list[str]:
        return list(self._names)

    def placement(self) -> Placement:
        return self._placement

    @cached_property
    def _placement(self) -> Placement:
        placement = Placement(np.asarray(self._file_starts), sum(shard.raw_bytes for shard in self.shards))
        if self.record.version == COLUMNAR_VERSION:
            return placement
        counts = np.fromiter(chain.from_iterable(shard.block_elements for shard in self.shards), np.int64)
        return placement._replace(block_starts=offsets_of(counts))

    def read(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        return [join_chunks(self._read_range(start, stop, columns)) for start, stop in ranges]

    def read_in_pieces(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        return [chunk for start, stop in ranges for chunk in self._read_range(start, stop, columns)]

    def _read_range(self, start: int, stop: int, columns: Sequence[int]) -> list[Chunk]:
        chunks: list[Chunk] = []
        while start < stop:
            shard = bisect.bisect_right(self._file_starts, start) - 1
            origin, end = self._file_starts[shard], min(stop, self._file_starts[shard + 1])
            chunks += self._from_shard(shard, self._read_rows, shard, start - origin, end - origin, columns)
            start = end
        return chunks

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
    def _read_rows(self, file: InputFile, shard: int, start: int, stop: int, columns: Sequence[int]) -> list[Chunk]:
        """The elements [start, stop) of one shard."""


def check_size(file: InputFile, shard: Shard, where: str) -> None:
    size = file.size()
    if size != shard.stored_bytes:
        refuse_lfs_pointer(where, bytes(file.read(0, 64)))
    if size < shard.stored_bytes:
        raise incomplete(where, f"ends at offset {size}, but should have {shard.stored_bytes} bytes")
    if size > shard.stored_bytes:
        raise corrupt(where, shard.stored_bytes, f"it should end there, but has {size} bytes")
