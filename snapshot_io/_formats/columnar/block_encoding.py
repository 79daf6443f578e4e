"""From columns to the two records of a block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.columnar.advice import Adviser
from snapshot_io._formats.columnar.choosing import choose, usual_page_bytes
from snapshot_io._formats.columnar.column_tensors import tensors_of
from snapshot_io._formats.columnar.lessons import Learned
from snapshot_io._formats.columnar.tensor_encoding import encode_tensor
from snapshot_io._profiling.stages import timed
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, TensorMetadata
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Chunk
from snapshot_io._types.schema import Schema


class EncodedBlock(NamedTuple):
    num_elements: int
    raw_bytes: int
    header: bytes  # The SnapshotTensorMetadata.
    record: list[Any]  # The pieces of the SnapshotRecord.
    record_bytes: int
    record_crc32c: int
    dictionaries: tuple[Learned, ...] = ()


@timed("encode", lambda result, *arguments: result.raw_bytes)
def encode_block(chunk: Chunk, schema: Schema, advisers: Sequence[Adviser] | None) -> EncodedBlock:
    """Without advisers, nothing is compressed."""
    tensors = [
        (number, role, tensor)
        for number, (column, spec) in enumerate(zip(chunk.columns, schema.columns, strict=True))
        for role, tensor in tensors_of(column, spec.dtype)
    ]
    raw_bytes = sum(tensor.array.nbytes for _, _, tensor in tensors)
    page_bytes = usual_page_bytes(raw_bytes)
    described, record = [], []
    dictionaries: dict[int, Learned] = {}
    offset = crc = 0
    for number, role, tensor in tensors:
        array = tensor.array
        if advisers is not None and role == TensorMetadata.VALUES:
            plan, metadata, content = advisers[number].encode(tensor, page_bytes)
        else:
            plan = choose(tensor, None if advisers is None else advisers[number].level, page_bytes, None)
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
