"""From columns to the two records of a block."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.columnar.streams import raw_page_bytes_for
from snapshot_io._formats.columnar.tensors import encode_tensor
from snapshot_io._profiling.stages import timed
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, TensorMetadata
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Chunk, Column, encoded_strings
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import INT64, UINT8, Array, DType
from snapshot_io._types.schema import Schema


class EncodedBlock(NamedTuple):
    num_elements: int
    raw_bytes: int
    header: bytes  # The SnapshotTensorMetadata.
    record: list[Any]  # The pieces of the SnapshotRecord.
    record_bytes: int
    record_crc32c: int


@timed("encode", lambda result, *arguments: result.raw_bytes)
def encode_block(chunk: Chunk, schema: Schema, level: int | None) -> EncodedBlock:
    tensors = [
        (number, role, array)
        for number, (column, spec) in enumerate(zip(chunk.columns, schema.columns, strict=True))
        for role, array in _tensors(column, spec.dtype)
    ]
    raw_bytes = sum(array.nbytes for _, _, array in tensors)
    raw_page_bytes = raw_page_bytes_for(raw_bytes)
    described, record = [], []
    offset = crc = 0
    for number, role, array in tensors:
        metadata, content = encode_tensor(array, level, raw_page_bytes)
        content_bytes = sum(map(len, content))
        start = wire.tensor_start(dtypes.code_of(array.dtype), array.shape, content_bytes)
        start = wire.field_start(1, len(start) + content_bytes) + start
        metadata.column, metadata.role, metadata.offset = number, role, offset + len(start)
        described.append(metadata)
        record += [start, *content]
        offset += len(start) + content_bytes
    for piece in record:
        crc = checksum(piece, crc)
    header = SnapshotTensorMetadata(tensor_metadata=described, schema=schema.to_json()).SerializeToString()
    return EncodedBlock(chunk.size, raw_bytes, header, record, offset, crc)


def _tensors(column: Column, dtype: DType) -> Iterator[tuple[Any, Array]]:
    values = column
    if isinstance(column, VarLen):
        yield TensorMetadata.SHAPES, column.shapes
        values = column.values
    assert not isinstance(values, VarLen)
    if dtypes.is_string(dtype):
        strings = encoded_strings(values, dtype)
        yield TensorMetadata.LENGTHS, np.fromiter(map(len, strings), INT64, len(strings)).reshape(values.shape)
        values = np.frombuffer(b"".join(strings), UINT8)
    yield TensorMetadata.VALUES, values
