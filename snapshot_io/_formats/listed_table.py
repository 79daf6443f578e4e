"""The base of the tables that read our own output, in either format, whose manifest lists the shards."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import SnapshotError, corrupt, incomplete, refuse_lfs_pointer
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
from snapshot_io._columns.columns import Chunk
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import Info, Placement, Salvageable, StoredTable
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._storage.base import InputFile, SizeMismatch, Storage

T = TypeVar("T")


class ShardFault(Exception):
    """The sign that a shard's bytes were wrong. They may be right if they are fetched anew."""

    def __init__(self, shard: int, error: SnapshotError) -> None:
        self.shard = shard
        self.error = error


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

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        return self._retrying(super().read, starts, stops, columns, in_a_pass)

    def _retrying(self, read: Callable[..., T], *arguments: Any) -> T:
        """`read(*arguments)`. Bytes from a network or a cache are fetched anew before they count as damage."""
        doubted: set[int] = set()
        while True:
            try:
                return read(*arguments)
            except ShardFault as fault:
                shard, error = fault.shard, fault.error
            except SizeMismatch as mismatch:
                shard = self._names.index(mismatch.args[0])
                error = incomplete(self.storage.describe(self._names[shard]), "keeps changing its size")
            name = self._names[shard]
            may_differ = self._forget(shard)
            # A file that has been cut since it was opened looks damaged wherever it is read.
            with self.storage.forgetting_on_damage([name]), self.storage.open(name) as file:
                check_size(file, self.shards[shard], self.storage.describe(name))
            if shard in doubted or not may_differ:
                raise error
            doubted.add(shard)

    def _forget(self, shard: int) -> bool:
        return self.storage.forget(self._names[shard])


def check_size(file: InputFile, shard: Shard, where: str) -> None:
    size = file.size()
    if size != shard.stored_bytes:
        refuse_lfs_pointer(where, bytes(file.read(0, 64)))
    if size < shard.stored_bytes:
        raise incomplete(where, f"ends at offset {size}, but should have {shard.stored_bytes} bytes")
    if size > shard.stored_bytes:
        raise corrupt(where, shard.stored_bytes, f"it should end there, but has {size} bytes")
