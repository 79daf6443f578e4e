"""From columns to the two records of a block."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.columnar.choosing import Tensor, choose, usual_page_bytes
from snapshot_io._formats.columnar.dictionaries import Dictionary, Lesson
from snapshot_io._formats.columnar.tensor_encoding import encode_tensor
from snapshot_io._profiling.stages import timed
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, TensorMetadata
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Chunk, Column, common_shape_of, encoded_strings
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
    dictionaries: tuple[Dictionary, ...] = ()


@timed("encode", lambda result, *arguments: result.raw_bytes)
def encode_block(chunk: Chunk, schema: Schema, level: int | None, lessons: Mapping[int, Lesson]) -> EncodedBlock:
    """`lessons` has what each large column's dictionary is trained on, should it want one."""
    tensors = [
        (number, role, tensor)
        for number, (column, spec) in enumerate(zip(chunk.columns, schema.columns, strict=True))
        for role, tensor in _tensors(column, spec.dtype)
    ]
    raw_bytes = sum(tensor.array.nbytes for _, _, tensor in tensors)
    page_bytes = usual_page_bytes(raw_bytes)
    described, record = [], []
    dictionaries: dict[int, Dictionary] = {}
    offset = crc = 0
    for number, role, tensor in tensors:
        array = tensor.array
        plan = choose(tensor, level, page_bytes, lessons.get(number))
        metadata, content = encode_tensor(array, plan)
        if plan.dictionary is not None and metadata.streams[0].dictionary:
            dictionaries[plan.dictionary.id] = plan.dictionary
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
    return EncodedBlock(chunk.size, raw_bytes, header, record, offset, crc, tuple(dictionaries.values()))


def _tensors(column: Column, dtype: DType) -> Iterator[tuple[Any, Tensor]]:
    values, count = column, len(column)
    if isinstance(column, VarLen):
        yield TensorMetadata.SHAPES, Tensor(column.shapes, count, holds="sizes")
        values = column.values
    assert not isinstance(values, VarLen)
    if not dtypes.is_string(dtype):
        yield TensorMetadata.VALUES, Tensor(values, count, "numbers", common_shape_of(column))
        return
    lengths, joined = _joined_strings(values, dtype)
    yield TensorMetadata.LENGTHS, Tensor(lengths.reshape(values.shape), count, holds="sizes")
    yield TensorMetadata.VALUES, Tensor(joined, count, holds="strings")


def _joined_strings(values: Array, dtype: DType) -> tuple[Array, Array]:
    """The strings' lengths in bytes, and those bytes end to end."""
    if _kernels.compiled is not None and (joined := _kernels.compiled.join_strings(values.reshape(-1).tolist())):
        return joined[0], joined[1]
    strings = encoded_strings(values, dtype)
    return np.fromiter(map(len, strings), INT64, len(strings)), np.frombuffer(b"".join(strings), UINT8)
