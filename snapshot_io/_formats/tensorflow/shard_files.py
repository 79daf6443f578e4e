"""The shard files of a run that is being written, and what its marker says of their records."""

import json
from collections.abc import Generator
from typing import NamedTuple

from snapshot_io._base.errors import CorruptSnapshotError, Problem
from snapshot_io._catalog.runs import RunMarker, read_run_marker
from snapshot_io._codecs import deflate, snappy
from snapshot_io._codecs.checksum import checksum
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage


def update_marker(storage: Storage, run_id: str, stored: Schema, file: int) -> None:
    # A run that has lost its marker is being removed, and must not get a new one.
    if (marker := read_run_marker(storage, run_id)) is not None:
        described = json.loads(stored.admitted().to_json()) | {"file": file}
        marker._replace(schema=json.dumps(described)).write(storage, run_id)


def read_marker(marker: RunMarker) -> tuple[Schema, int]:
    """Raises Malformed if the schema can't be read."""
    return Schema.from_json(marker.schema), 1 if json.loads(marker.schema).get("file") == 1 else 0


class RecordBlock(NamedTuple):
    """The records of some elements of one shard, before and after compression."""

    shard: int
    num_elements: int
    records: bytes
    stored: bytes
    crc32c: int


def wrapper_for(compression: str) -> deflate.Wrapper | None:
    return deflate.Wrapper(compression) if compression in ("gzip", "zlib") else None


def compress(records: bytes, compression: str, level: int) -> bytes:
    if compression == "none":
        return records
    return snappy.compress_framed(records) if compression == "snappy" else deflate.compress_block(records, level)


def decompress(stored: bytes, compression: str, size: int) -> bytes | memoryview:
    if compression == "none":
        return bytes(stored)
    return snappy.decompress_framed(stored) if compression == "snappy" else deflate.decompress_block(stored, size)


class RecordFile:
    """A file of records that is being written, with its manifest entry so far."""

    def __init__(self, storage: Storage, name: str, compression: str) -> None:
        self.file = storage.create(name)
        self.entry = Shard(name=name)
        self._storage = storage
        self._compression = compression
        self._wrapper = wrapper_for(compression)

    def write_block(self, block: RecordBlock) -> None:
        if self._wrapper is not None:
            if not self.entry.stored_bytes:
                self._write(self._wrapper.header)
            self._wrapper.include(block.records)
        self._write(block.stored)
        self.entry.raw_bytes += len(block.records)
        self.entry.block_elements.append(block.num_elements)
        self.entry.block_stored_bytes.append(len(block.stored))
        self.entry.block_raw_bytes.append(len(block.records))
        self.entry.block_crc32c.append(block.crc32c)

    def finish(self) -> None:
        if self._wrapper is not None:
            self._write(self._wrapper.trailer())
        self.file.finish()

    def _write(self, data: bytes) -> None:
        self.file.write([data])
        self.entry.stored_bytes += len(data)

    def read_back(self, shard: int) -> Generator[RecordBlock, None, None]:
        """The blocks of the finished file, one at a time."""
        entry, offset = self.entry, len(self._wrapper.header) if self._wrapper else 0
        tables = entry.block_elements, entry.block_stored_bytes, entry.block_raw_bytes, entry.block_crc32c
        with self._storage.open(entry.name) as file:
            for num_elements, stored_bytes, raw_bytes, crc32c in zip(*tables, strict=True):
                stored = bytes(file.read(offset, stored_bytes))
                if checksum(stored) != crc32c:
                    what = f"{self._storage.describe(entry.name)} has changed at offset {offset} since it was written."
                    raise CorruptSnapshotError(Problem(what, "Check the storage, and write the snapshot again."))
                records = bytes(decompress(stored, self._compression, raw_bytes))
                yield RecordBlock(shard, num_elements, records, stored, crc32c)
                offset += stored_bytes
