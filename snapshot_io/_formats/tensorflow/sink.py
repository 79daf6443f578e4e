"""The sink for version 2 shard files that TensorFlow loads: columns become TFRecords, in blocks that decode alone.

All of a field's records must have one type. If it widens after some were written, each shard is written anew beside its
old file, as file 1 in place of file 0 or the other way round. The run's marker then switches to the new files and their
schema in one step, so that `recover` always finds one whole set. TensorFlow starts at file 0, so the shards end there.
"""

import functools
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.errors import CorruptSnapshotError, Problem
from snapshot_io._base.limits import KIB, MAX_PROTOBUF_BYTES
from snapshot_io._base.profiling import timed
from snapshot_io._catalog.runs import RunMarker, read_run_marker, shard_name
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum, checksum_of
from snapshot_io._codecs.wire import varint
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import Chunk, Column, TensorSpec, as_varlen, encoded_strings
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.format import Sink, SinkOptions
from snapshot_io._formats.tensorflow.dataset_spec import ValueSpec
from snapshot_io._formats.tensorflow.decoding import RecordDecoder, RecordEncoding
from snapshot_io._formats.tensorflow.records import HEADER_BYTES, TRAILER_BYTES, mask, record_header
from snapshot_io._formats.tensorflow.streams import compress, decompress, wrapper_for
from snapshot_io._formats.tensorflow.tensors import encode_variant, join_strings
from snapshot_io._formats.tensorflow.types import (
    beyond_tensorflow,
    records_fit,
    stored_chunk,
    stored_schema,
    widened_chunk,
)
from snapshot_io._kernels import crc32c
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage
from snapshot_io._storage.uploads import Uploads

_SMALL_CONTENT_BYTES = 512
_BLOCK_BYTES = 256 * KIB
_MAX_OPEN_FILES = 32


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

    def finish(self, uploads: Uploads) -> None:
        if self._wrapper is not None:
            self._write(self._wrapper.trailer())
        uploads.finish(self.file)

    def _write(self, data: bytes) -> None:
        self.file.write([data])
        self.entry.stored_bytes += len(data)

    def read_back(self, shard: int) -> Generator[RecordBlock, None, None]:
        """The blocks of the finished file, one at a time."""
        entry, offset = self.entry, len(self._wrapper.header) if self._wrapper else 0
        tables = entry.block_elements, entry.block_stored_bytes, entry.block_raw_bytes, entry.block_crc32c
        with self._storage.open(entry.name) as file:
            for num_elements, stored_bytes, raw_bytes, crc in zip(*tables, strict=True):
                stored = bytes(file.read(offset, stored_bytes))
                if checksum(stored) != crc:
                    what = f"{self._storage.describe(entry.name)} has changed at offset {offset} since it was written."
                    raise CorruptSnapshotError(Problem(what, "Check the storage, and write the snapshot again."))
                records = bytes(decompress(stored, self._compression, raw_bytes))
                yield RecordBlock(shard, num_elements, records, stored, crc)
                offset += stored_bytes


@functools.lru_cache(20_000)
def _head(code: int, shape: tuple[int, ...], size: int, is_one_string: bool = False) -> tuple[bytes, int]:
    """A record up to the `size` bytes of its values, and the CRC of its payload that far."""
    lengths = varint(size) if is_one_string else b""
    prefix = wire.tensor_start(code, shape, len(lengths) + size) + lengths
    return record_header(len(prefix) + size) + prefix, checksum_of(prefix)


@timed("encode")
def _encode_records(chunk: Chunk, schema: Schema, indices: range) -> tuple[list[Any], Array]:
    """The pieces of all the records, the same number for each element, and the bytes that each element takes."""
    by_place: list[Sequence[Any]] = []
    element_bytes = np.zeros(chunk.size, INT64)
    for path, field, span in zip(schema.paths, schema.fields, schema.spans, strict=True):
        if (records := _small_records(field, chunk.columns[span.start])) is not None:
            by_place.append(records)
            element_bytes += len(records[0])
            continue
        described, contents = _heads_and_contents(field, chunk.columns[span])
        heads, seeds = zip(*described, strict=True)
        sizes = np.fromiter(map(len, heads), INT64, chunk.size) + np.fromiter(map(len, contents), INT64, chunk.size)
        if sizes.max() - HEADER_BYTES > MAX_PROTOBUF_BYTES:
            where = f"Element {indices[sizes.argmax()]}, {nests.field_name(path)}"
            raise beyond_tensorflow(f"{where}: TensorFlow can't hold a tensor past protobuf's 2 GiB.", "Split it")
        element_bytes += sizes + TRAILER_BYTES
        by_place += [heads, contents, _trailers(contents, seeds, checksum_of).tolist()]
    pieces: list[Any] = [None] * (len(by_place) * chunk.size)
    for place, own in enumerate(by_place):
        pieces[place :: len(by_place)] = own
    return pieces, element_bytes


@timed("checksum", lambda result, contents, seeds, function: sum(map(len, contents)))
def _trailers(contents: list[Any], seeds: Iterable[int], function: Callable[[Any, int], int]) -> Array:
    return np.asarray(mask(np.fromiter(map(function, contents, seeds), np.uint32, len(contents)))).view("V4")


def _small_records(field: ValueSpec, column: Column) -> list[bytes] | None:
    """Whole records, built side by side in one array, for a few numbers of one shape."""
    if not isinstance(field, TensorSpec) or isinstance(column, VarLen) or dtypes.is_string(field.dtype):
        return None
    if not 0 < (size := column.nbytes // len(column)) <= _SMALL_CONTENT_BYTES:
        return None
    head, seed = _head(dtypes.code_of(field.dtype), column.shape[1:], size)
    contents = dtypes.as_bytes(column).view(f"V{size}")
    records = np.empty(len(column), f"V{len(head)},V{size},V{TRAILER_BYTES}")
    records["f0"], records["f1"], records["f2"] = head, contents, _trailers(contents.tolist(), repeat(seed), crc32c)
    return list(records.view(f"V{records.itemsize}").tolist())


def _heads_and_contents(field: ValueSpec, columns: list[Column]) -> tuple[list[tuple[bytes, int]], list[Any]]:
    if not isinstance(field, TensorSpec):
        boxed = [encode_variant(arrays, field) for arrays in zip(*columns, strict=True)]
        return [_head(dtypes.VARIANT_CODE, shape, len(content)) for shape, content in boxed], [c for _, c in boxed]
    (column,), code = columns, dtypes.code_of(field.dtype)
    contents: list[Any]
    if dtypes.is_string(field.dtype) and not isinstance(column, VarLen) and column.ndim == 1:
        contents = encoded_strings(column, field.dtype)
        return [_head(code, (), len(content), True) for content in contents], contents
    rows = as_varlen(column)
    if dtypes.is_string(field.dtype):
        strings, bounds = encoded_strings(rows, field.dtype), rows.offsets.tolist()
        contents = [join_strings(strings[span]) for span in map(slice, bounds, bounds[1:])]
    else:
        data, bounds = dtypes.as_bytes(rows.values).data, (rows.offsets * rows.values.itemsize).tolist()
        contents = list(map(data.__getitem__, map(slice, bounds, bounds[1:])))
    shapes = rows.shapes.tolist()
    if rows.shapes.min(initial=0) < 0:
        shapes = [[size for size in shape if size >= 0] for shape in shapes]
    return [_head(code, tuple(shape), len(content)) for shape, content in zip(shapes, contents, strict=True)], contents


class TensorFlowSink(Sink[list[RecordBlock]]):
    """The writer of a run's TensorFlow shards, which deals the elements to them in turn."""

    def __init__(self, storage: Storage, run_id: str, options: SinkOptions) -> None:
        self.shards = []
        self._storage = storage
        self._run_id = run_id
        self._options = options
        self._open: dict[int, RecordFile] = {}
        self._uploads = Uploads(options.may_start_threads, in_order=False)
        self._file_number = 0
        self._schema: Schema | None = None  # Of the blocks so far.

    def encoder(self, chunk: Chunk, schema: Schema, first_index: int) -> Callable[[], list[RecordBlock]]:
        return partial(self._encode, chunk, schema, first_index)

    def _encode(self, chunk: Chunk, schema: Schema, first_index: int) -> list[RecordBlock]:
        indices = range(first_index, first_index + chunk.size)
        pieces, element_bytes = _encode_records(stored_chunk(chunk, schema), stored_schema(schema), indices)
        stride, num_shards = len(pieces) // chunk.size, self._options.num_shards
        blocks: list[RecordBlock] = []
        for turn in range(min(num_shards, chunk.size)):
            own = pieces
            if num_shards > 1:
                own = [
                    p for row in range(turn, chunk.size, num_shards) for p in pieces[row * stride : (row + 1) * stride]
                ]
            blocks += self._cut((first_index + turn) % num_shards, own, element_bytes[turn::num_shards])
        return blocks

    def _cut(self, shard: int, pieces: list[Any], sizes: Array) -> Iterator[RecordBlock]:
        stride = len(pieces) // len(sizes)
        cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _BLOCK_BYTES)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(sizes)]):
            records = b"".join(pieces[start * stride : stop * stride])
            stored = compress(records, self._options.compression, self._options.level)
            yield RecordBlock(shard, stop - start, records, stored, checksum(stored))

    def put(self, block: list[RecordBlock], schema: Schema) -> None:
        if self._schema is not None and schema is not self._schema:
            self._widen(self._schema, schema)
        self._schema = schema
        for part in block:
            self._write(part)

    def _write(self, block: RecordBlock) -> None:
        if block.shard not in self._open:
            name = shard_name(self._run_id, block.shard, self._file_number)
            self._open[block.shard] = RecordFile(self._storage, name, self._options.compression)
        self._open[block.shard].write_block(block)
        if self._options.num_shards > _MAX_OPEN_FILES:
            self._open[block.shard].file.park()

    def _widen(self, schema: Schema, wider: Schema) -> None:
        before, after = stored_schema(schema), stored_schema(wider)
        if not records_fit(before, after):
            self._write_anew(partial(self._widened, schema, wider), after)
        elif before.admitted().spec != after.admitted().spec:
            update_marker(self._storage, self._run_id, after, self._file_number)

    def _widened(self, schema: Schema, wider: Schema, blocks: Iterable[RecordBlock]) -> Iterator[RecordBlock]:
        before, after, step = stored_schema(schema), stored_schema(wider), self._options.num_shards
        decoder, done = RecordDecoder(before, RecordEncoding(2, ())), 0
        for block in blocks:
            bounds = decoder.framing.find_records(block.records)
            chunk = widened_chunk(decoder.decode(block.records, bounds, range(len(before.columns))), schema, wider)
            indices = range(block.shard + done * step, block.shard + (done + chunk.size) * step, step)
            yield from self._cut(block.shard, *_encode_records(stored_chunk(chunk, wider), after, indices))
            done += chunk.size

    def _write_anew(self, change: Callable[[Iterable[RecordBlock]], Iterable[RecordBlock]], stored: Schema) -> None:
        old_files = dict(self._open)
        self._file_number = 1 - self._file_number
        for shard, old in old_files.items():
            old.finish(self._uploads)
            self._uploads.wait()
            del self._open[shard]
            with closing(old.read_back(shard)) as blocks:
                for block in change(blocks):
                    self._write(block)
        update_marker(self._storage, self._run_id, stored, self._file_number)
        for old in old_files.values():
            self._storage.remove(old.entry.name)

    def finish_shards(self, schema: Schema, at_least_one: bool) -> None:
        if self._file_number:
            self._write_anew(lambda blocks: blocks, stored_schema(schema))
        for number in sorted(self._open):
            self._open[number].finish(self._uploads)
            self.shards.append(self._open.pop(number).entry)
        self._uploads.wait()

    def discard(self) -> None:
        self._uploads.cancel()
        for shard in self._open.values():
            shard.file.discard()
