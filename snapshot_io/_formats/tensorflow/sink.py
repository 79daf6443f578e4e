"""Writing version 2 shard files that TensorFlow loads, in blocks that our own reader can seek to."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from snapshot_io._codecs import deflate, snappy
from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.format import Sink, SinkOptions
from snapshot_io._formats.tensorflow.encoding import encode_records
from snapshot_io._formats.tensorflow.stored_form import stored_chunk, stored_schema
from snapshot_io._limits import KIB
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._storage.base import Storage
from snapshot_io._store.runs import shard_name
from snapshot_io._types.columns import Chunk
from snapshot_io._types.schema import Schema

_BLOCK_BYTES = 256 * KIB
_MAX_OPEN_FILES = 32


class _Block(NamedTuple):
    shard: int
    num_elements: int
    records: bytes
    stored: bytes
    crc32c: int


def wrapper_for(compression: str) -> deflate.Wrapper | None:
    return deflate.Wrapper(compression) if compression in ("gzip", "zlib") else None


class _ShardFile:
    def __init__(self, storage: Storage, name: str, compression: str) -> None:
        self.file = storage.create(name)
        self.entry = Shard(name=name)
        self._wrapper = wrapper_for(compression)

    def write_block(self, block: _Block) -> None:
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


class TensorFlowSink(Sink[list[_Block]]):
    def __init__(self, storage: Storage, run_id: str, options: SinkOptions) -> None:
        self.shards = []
        self._storage = storage
        self._run_id = run_id
        self._options = options
        self._open: dict[int, _ShardFile] = {}

    def encode(self, chunk: Chunk, schema: Schema, first_index: int) -> list[_Block]:
        pieces, element_bytes = encode_records(stored_chunk(chunk, schema), stored_schema(schema), first_index)
        stride, num_shards = len(pieces) // chunk.size, self._options.num_shards
        blocks = []
        for turn in range(min(num_shards, chunk.size)):
            own, sizes = pieces, element_bytes[turn::num_shards]
            if num_shards > 1:
                own = [
                    p for row in range(turn, chunk.size, num_shards) for p in pieces[row * stride : (row + 1) * stride]
                ]
            cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _BLOCK_BYTES)) + 1
            for start, stop in pairwise([0, *cuts.tolist(), len(sizes)]):
                records = b"".join(own[start * stride : stop * stride])
                stored = self._compress(records)
                blocks.append(
                    _Block((first_index + turn) % num_shards, stop - start, records, stored, checksum(stored))
                )
        return blocks

    def _compress(self, records: bytes) -> bytes:
        if self._options.compression == "none":
            return records
        if self._options.compression == "snappy":
            return snappy.compress_framed(records)
        return deflate.compress_block(records, self._options.level)

    def put(self, block: list[_Block], schema: Schema) -> None:
        for part in block:
            if part.shard not in self._open:
                name = shard_name(self._run_id, part.shard, 0)
                self._open[part.shard] = _ShardFile(self._storage, name, self._options.compression)
            self._open[part.shard].write_block(part)
            if self._options.num_shards > _MAX_OPEN_FILES:
                self._open[part.shard].file.park()

    def finish_shards(self, schema: Schema, at_least_one: bool) -> None:
        for number in sorted(self._open):
            self._open[number].finish()
            self.shards.append(self._open.pop(number).entry)

    def discard(self) -> None:
        for shard in self._open.values():
            shard.file.discard()
