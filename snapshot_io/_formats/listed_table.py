"""The base of the tables that read our own output, in either format, whose manifest lists the shards."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import Malformed, SnapshotError, corrupt, incomplete, refuse_lfs_pointer
from snapshot_io._catalog.deletions import Deletions
from snapshot_io._catalog.metadata import (
    COLUMNAR_VERSION,
    COLUMNAR_VERSIONS,
    METADATA_NAME,
    base_of,
    check_readable,
    created_at,
    decode_metadata,
    elements_of,
    fingerprint_of,
    length_of,
    order_bytes_of,
    schema_of,
)
from snapshot_io._columns.columns import Chunk
from snapshot_io._columns.containers import offsets_of, ranges_joined
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import Info, Placement, Salvageable, StoredTable
from snapshot_io._proto.snapshot_pb2 import Revision, Shard, SnapshotMetadataRecord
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
        self.metadata = metadata
        self.record = record or decode_metadata(metadata, file)
        check_readable(self.record.manifest.features, storage.root)
        self.fingerprint = self.record.manifest.history.fingerprint or fingerprint_of(metadata)
        self.latest = self.fingerprint  # That of the snapshot's latest revision when this one was opened.
        self.revision = (
            max(1, self.record.manifest.revision.number) if self.record.version in COLUMNAR_VERSIONS else None
        )
        self._held: object = None
        # No name is used twice in a history, so its revisions share what is downloaded.
        version = self.record.manifest.revision.origin or self.fingerprint
        self.storage = storage.for_version(version, sum(s.stored_bytes for s in self.record.manifest.shards))
        self.name = storage.root
        self.outline = schema_of(self.record, file)
        self.metadata_json = self.record.manifest.metadata
        self.stated_length = length_of(self.record)
        self._list(self.record.manifest.shards)
        # A cache evicts no entry that is leased.
        self._lease = storage.lease(METADATA_NAME) if self.record.manifest.HasField("build_seconds") else None

    def _list(self, shards: Sequence[Shard]) -> None:
        self.shards = list(shards)
        self._names = [shard.name for shard in self.shards]
        self._sizes = [shard.stored_bytes for shard in self.shards]
        # Indexing a memoryview gives plain ints.
        self._file_starts = offsets_of(list(map(elements_of, self.shards))).data

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.storage, self.metadata), [self.latest]

    def __setstate__(self, state: list[str]) -> None:
        (self.latest,) = state
        self.hold()

    def hold(self) -> bool:
        if self.revision and self._names:
            self._held = self.storage.hold(self._names[0], self.revision)
        return self._held is not None

    def let_go(self) -> None:
        self._held = None

    @cached_property
    def base(self) -> Revision.Base:
        """The revision that numbered the elements from 0."""
        return base_of(self.record, self.fingerprint)

    @cached_property
    def gaps(self) -> Deletions:
        """The numbers that no element has any more."""
        try:
            gaps = Deletions.stored_in(self.record.manifest, self.record.manifest.revision.gaps)
            if gaps.end > self.length() + gaps.count:
                raise Malformed("it has gaps after its last number")
            return gaps
        except Malformed as error:
            raise corrupt(self.storage.describe(METADATA_NAME), 0, error) from None

    @property
    def elements_key(self) -> str:
        return self.as_it_was(self.length(), order_bytes_of(self.record))[0]

    def as_it_was(self, length: int, order_bytes: int) -> tuple[str, Placement]:
        """The `elements_key` of a revision with only the first elements, and what orders take from its placement."""
        base, gaps = self.base, self.gaps.before(length)
        placement = Placement(np.array([0, length]), order_bytes)
        if (length, order_bytes, gaps.count) != (base.num_elements, base.raw_bytes, 0):
            return f"{base.fingerprint} {length} {order_bytes} {fingerprint_of(gaps.runs.tobytes())}", placement
        blocks = offsets_of(list(base.block_elements)) if base.block_elements else None
        return base.fingerprint, placement._replace(block_starts=blocks)

    def _with_order(self, placement: Placement) -> Placement:
        if not self.record.manifest.HasField("revision"):
            return placement
        order_bytes = order_bytes_of(self.record)
        blocks = self.as_it_was(self.length(), order_bytes)[1].block_starts if self.base.block_elements else None
        return placement._replace(order_bytes=order_bytes, block_starts=blocks)

    def info(self) -> Info:
        record = self.record
        return Info(
            path=self.storage.root,
            format=self.format_name,
            version=record.version,
            compression=record.manifest.compression,
            num_elements=self.length(),
            num_shards=len(self.shards),
            stored_bytes=(record.manifest.history.metadata_bytes or len(self.metadata)) + sum(self._sizes),
            run_id=record.run_id,
            created=created_at(record),
            graph_hash=record.graph_hash,
            notes=(),
            revision=self.revision,
        )

    def files(self) -> list[str]:
        return list(self._names)

    def placement(self) -> Placement:
        return self._placement

    @cached_property
    def _placement(self) -> Placement:
        placement = Placement(np.asarray(self._file_starts), sum(shard.raw_bytes for shard in self.shards))
        if self.record.version == COLUMNAR_VERSION:
            return self._with_order(placement)
        counts = np.fromiter(chain.from_iterable(shard.block_elements for shard in self.shards), np.int64)
        return placement._replace(block_starts=offsets_of(counts))

    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool = False) -> Chunk:
        return self._retrying(super().read, starts, stops, columns, in_a_pass)

    def _read_again(self, starts: Array, stops: Array, columns: Sequence[int], rows: Array) -> Chunk:
        """Some rows of an earlier read."""
        positions = ranges_joined(starts, stops)[rows]
        return self.read(positions, positions + 1, columns)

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
