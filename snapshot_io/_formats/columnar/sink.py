"""The sink that writes columnar shard files."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from snapshot_io._base.limits import MIB
from snapshot_io._catalog.runs import shard_name
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns.columns import Chunk
from snapshot_io._formats.columnar.block_encoding import EncodedBlock, EncodingSelectors, encode_block
from snapshot_io._formats.columnar.dictionaries import TrainedDictionary
from snapshot_io._formats.columnar.frames import BLOCK, DICTIONARY, FRAME_BYTES, INDEX, START, Frame, new_summary
from snapshot_io._formats.format import Layout, Sink, SinkOptions
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import OutputFile, Storage
from snapshot_io._storage.uploads import Uploads

# The writer and a remote reader hold a shard's index in memory, so a shard of very many blocks or columns ends early.
MAX_INDEX_BYTES = 8 * MIB


class _ShardFile:
    """A shard file that is being written, with its index so far."""

    def __init__(self, file: OutputFile, name: str, options: SinkOptions) -> None:
        self.file = file
        self.entry = Shard(name=name, token=int.from_bytes(os.urandom(8), "little"))
        self.index_bytes = 0
        self._summary = new_summary(options.metadata_json, options.compression)
        Layout(options.compression, options.level, options.shard_bytes).store_in(self._summary)
        self._headers: list[bytes] = []
        self._dictionaries: dict[int, ShardSummary.Dictionary] = {}

    def name_features(self, features: Sequence[str]) -> None:
        new = [name for name in features if name not in self.entry.features]
        self.entry.features.extend(new)
        self._summary.features.to_read.extend(new)

    def write_start(self, schema: Schema) -> None:
        self._write(START, self._summary_with(schema, b""))

    def write_index(self, schema: Schema) -> None:
        index = self._summary_with(schema, b"".join(self._headers))
        self.entry.index_offset, self.entry.index_crc32c = self.entry.stored_bytes, checksum(index.header)
        self.entry.index_body_bytes = index.record_bytes
        self._write(INDEX, index)

    def _summary_with(self, schema: Schema, body: bytes) -> EncodedBlock:
        self._summary.schema, self._summary.raw_bytes = schema.to_json(), self.entry.raw_bytes
        header = self._summary.SerializeToString()
        return EncodedBlock(0, 0, header, [body] if body else [], len(body), checksum(body))

    def write_block(self, block: EncodedBlock) -> None:
        # A copy of a new dictionary goes on each side of the block, so that no small damage reaches both.
        new = [dictionary for dictionary in block.dictionaries if dictionary.id not in self._dictionaries]
        for dictionary in new:
            self._dictionaries[dictionary.id] = self._summary.dictionaries.add(id=dictionary.id)
            self._write_dictionary(dictionary)
        self._write_elements(block)
        for dictionary in new:
            self._write_dictionary(dictionary)

    def _write_dictionary(self, dictionary: TrainedDictionary) -> None:
        self._dictionaries[dictionary.id].frame_offsets.append(self.entry.stored_bytes)
        self._write(DICTIONARY, EncodedBlock(0, 0, dictionary.stored, [], 0, 0))

    def _write_elements(self, block: EncodedBlock) -> None:
        record_offset = self.entry.stored_bytes + FRAME_BYTES + len(block.header)
        self._write(BLOCK, block)
        directory = self._summary.directory
        directory.num_elements.append(block.num_elements)
        directory.record_offset.append(record_offset)
        directory.record_bytes.append(block.record_bytes)
        directory.raw_bytes.append(block.raw_bytes)
        directory.header_bytes.append(len(block.header))
        directory.header_crc32c.append(checksum(block.header))
        self._headers.append(block.header)
        self.entry.num_elements += block.num_elements
        self.entry.raw_bytes += block.raw_bytes
        self.index_bytes += len(block.header) + 32

    def _write(self, kind: int, block: EncodedBlock) -> None:
        frame = Frame(
            token=self.entry.token,
            kind=kind,
            num_elements=block.num_elements,
            first_element=self.entry.num_elements,
            header_bytes=len(block.header),
            header_crc32c=checksum(block.header),
            body_bytes=block.record_bytes,
            body_crc32c=block.record_crc32c,
        )
        self.file.write([frame.encode(), block.header, *block.record])
        self.entry.stored_bytes += frame.total_bytes


class ColumnarSink(Sink[EncodedBlock]):
    """The writer of a run's columnar shards, which fills one file at a time."""

    def __init__(
        self, storage: Storage, run_id: str, options: SinkOptions, folder: int = 0, first_file: int = 0
    ) -> None:
        self.shards = []
        self._storage = storage
        self._run_id = run_id
        self._options = options
        self._folder = folder
        self._first_file = first_file
        self._open: _ShardFile | None = None
        self._uploads = Uploads(options.may_start_threads, in_order=True)
        self._selectors = EncodingSelectors(options.level)

    def encoder(self, chunk: Chunk, schema: Schema, first_index: int) -> Callable[[], EncodedBlock]:
        selectors = self._selectors.for_block(chunk, schema) if self._options.compression == "zstd" else None
        return partial(encode_block, chunk, schema, selectors)

    def put(self, block: EncodedBlock, schema: Schema) -> None:
        self._uploads.raise_if_failed()
        shard = self._open or self._start_shard(schema, block.features)
        shard.name_features(block.features)
        shard.write_block(block)
        if shard.entry.stored_bytes >= self._options.shard_bytes or shard.index_bytes >= MAX_INDEX_BYTES:
            self._end_shard(shard, schema)

    def sync_early(self) -> None:
        if self._open is not None:
            self._open.file.sync_early()

    def _start_shard(self, schema: Schema, features: Sequence[str] = ()) -> _ShardFile:
        name = shard_name(self._run_id, self._folder, self._first_file + len(self.shards))
        self._open = _ShardFile(self._storage.create(name), name, self._options)
        self._open.name_features(features)
        self._open.write_start(schema)
        return self._open

    def _end_shard(self, shard: _ShardFile, schema: Schema) -> None:
        shard.write_index(schema)
        self._uploads.finish(shard.file)
        self.shards.append(shard.entry)
        self._open = None

    def finish_shards(self, schema: Schema, at_least_one: bool) -> None:
        if self._open is None and at_least_one and not self.shards:
            self._start_shard(schema)
        if self._open is not None:
            self._end_shard(self._open, schema)
        self._uploads.wait()

    def discard(self) -> None:
        self._uploads.cancel()
        if self._open is not None:
            self._open.file.discard()
