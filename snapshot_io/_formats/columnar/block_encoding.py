"""The encoding of a block, from columns to its two records, and the reuse of the last block's encodings.

What each choice goes by is settled as the blocks go by in order, so the stored bytes don't depend on the threads.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._codecs import wire, zstd
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Chunk, Column, estimated_bytes
from snapshot_io._columns.dtypes import Array, DType
from snapshot_io._formats.columnar.dictionaries import DictionaryTrainer, Learned, lesson_from
from snapshot_io._formats.columnar.encoding_choice import WORTHWHILE, Plan, choose, usual_page_bytes
from snapshot_io._formats.columnar.tensors import Tensor, split_planes, tensors_of
from snapshot_io._kernels.encoding import Encoding
from snapshot_io._kernels.pages import encode_pages, running_checksums
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, Stream, TensorMetadata
from snapshot_io._schema.schema import Schema

# An encoder sets aside room for the worst case, so a very large tensor goes through it in slices.
_SLICE_BYTES = 8 * MIB
_Pages = tuple[Any, Array]  # Some pages end to end, and the size of each.
# Data drifts, so choices are made anew, and dictionaries trained anew, after this many blocks.
_BLOCKS_PER_CHOICE = 16
_BLOCKS_PER_LESSON = 256
# How much more than its sample a tensor may take. zstd's sample is one frame, and not small pages.
_TOLERATED_GROWTH = 1.2
_TOLERATED_GROWTH_WITH_ZSTD_DICTIONARY = 1.6
_TOLERATED_SHARE = 0.03


def encode_tensor(array: Array, plan: Plan) -> tuple[TensorMetadata, list[Any]]:
    """A tensor's description, and the pieces of its tensor_content."""
    data = dtypes.as_bytes(array)
    streams = split_planes(data, array.itemsize) if plan.in_planes else [data] * bool(len(data))
    metadata = TensorMetadata(
        tensor_shape=wire.shape_proto(array.shape), tensor_size_bytes=len(data), byte_planes=plan.in_planes
    )
    content = []
    for stream, level in zip(streams, plan.levels, strict=False):
        content += _encode_stream(stream, plan, level, metadata.streams.add())
    return metadata, content


def _encode_stream(data: Array, plan: Plan, level: int | None, described: Stream) -> list[Any]:
    encoding, runs = plan.encoding, []
    if level is not None:
        step = _SLICE_BYTES // encoding.page_bytes * encoding.page_bytes
        runs = [_encode_run(data[at : at + step], plan, level) for at in range(0, len(data), step)]
    # The sample can have promised more than the whole keeps.
    if runs and sum(len(stored) for stored, _ in runs) < WORTHWHILE * len(data):
        described.value_bytes, described.parameter = encoding.width, encoding.parameter
        described.dictionary = plan.dictionary.id if plan.dictionary else 0
        for _, sizes in runs:
            described.stored_page_bytes.extend(sizes.tolist())
    else:
        encoding = Encoding(Stream.RAW, plan.raw_page_bytes)
        sizes = np.full(-(-len(data) // encoding.page_bytes), encoding.page_bytes, np.uint32)
        sizes[-1] = (len(data) - 1) % encoding.page_bytes + 1
        runs = [(data.data, sizes)]
    checksums: list[Array] = []
    for stored, sizes in runs:
        checksums.append(running_checksums(stored, sizes, int(checksums[-1][-1]) if checksums else 0))
    described.codec, described.page_bytes = encoding.codec, encoding.page_bytes  # type: ignore[assignment]
    described.running_crc32c = b"".join(run.tobytes() for run in checksums)
    return [stored for stored, _ in runs]


def _encode_run(data: Array, plan: Plan, level: int) -> _Pages:
    if plan.encoding.codec != Stream.ZSTD:
        return encode_pages(data, plan.encoding, plan.dictionary.successors if plan.dictionary else None)
    view, step = data.data, plan.encoding.page_bytes
    codec = plan.dictionary.codec if plan.dictionary else zstd.PLAIN
    frames = codec.compress_pages([view[at : at + step] for at in range(0, len(view), step)], level)
    return b"".join(frames), np.fromiter(map(len, frames), np.uint32, len(frames))


class _Advice(NamedTuple):
    plan: Plan
    tensor_bytes: int
    element_shape: Any


class EncodingSelector:
    """Chooses for the values of one block's column, when the first encoder asks. Any other waits for that."""

    def __init__(
        self, column: Column, dtype: DType, block_bytes: int, level: int, lesson: DictionaryTrainer | None
    ) -> None:
        self.dtype = dtype
        self.lesson = lesson
        self.level = level
        self._page_bytes = usual_page_bytes(block_bytes)
        self._source: Column | _Advice = column
        self._lock = threading.Lock()

    def _advice(self) -> _Advice:
        with self._lock:
            if not isinstance(self._source, _Advice):
                *_, (_, tensor) = tensors_of(self._source, self.dtype)
                plan = choose(tensor, self.level, self._page_bytes, self.lesson)
                self._source = _Advice(plan, tensor.array.nbytes, tensor.element_shape)
            return self._source

    def encode(self, tensor: Tensor, page_bytes: int) -> tuple[Plan, TensorMetadata, list[Any]]:
        """A tensor that is unlike the one that was chosen for, or that shrinks much less, gets a choice of its own."""
        plan, advised_bytes, shape = self._advice()
        size = tensor.array.nbytes
        if shape == tensor.element_shape and size <= 2 * advised_bytes and advised_bytes <= 2 * size:
            metadata, content = encode_tensor(tensor.array, plan)
            has_zstd_dictionary = plan.dictionary is not None and plan.encoding.codec == Stream.ZSTD
            growth = _TOLERATED_GROWTH_WITH_ZSTD_DICTIONARY if has_zstd_dictionary else _TOLERATED_GROWTH
            if sum(map(len, content)) <= (plan.share * growth + _TOLERATED_SHARE) * size:
                return plan, metadata, content
        plan = choose(tensor, self.level, page_bytes, self.lesson)
        return plan, *encode_tensor(tensor.array, plan)


class EncodingSelectors:
    def __init__(self, level: int) -> None:
        self._level = level
        self._num_blocks = 0
        self._advisers: list[EncodingSelector] = []

    def for_block(self, chunk: Chunk, schema: Schema) -> list[EncodingSelector]:
        dtypes = [column.dtype for column in schema.columns]
        is_alike = dtypes == [adviser.dtype for adviser in self._advisers]
        if not is_alike or self._num_blocks % _BLOCKS_PER_CHOICE == 0:
            keeps_lessons = is_alike and self._num_blocks % _BLOCKS_PER_LESSON
            lessons = [adviser.lesson for adviser in self._advisers] if keeps_lessons else [None] * len(dtypes)
            size = sum(map(estimated_bytes, chunk.columns))
            self._advisers = [
                EncodingSelector(column, dtype, size, self._level, lesson or lesson_from(column, dtype, self._level))
                for column, dtype, lesson in zip(chunk.columns, dtypes, lessons, strict=True)
            ]
        self._num_blocks += 1
        return self._advisers


class EncodedBlock(NamedTuple):
    num_elements: int
    raw_bytes: int
    header: bytes  # The SnapshotTensorMetadata.
    record: list[Any]  # The pieces of the SnapshotRecord.
    record_bytes: int
    record_crc32c: int
    dictionaries: tuple[Learned, ...] = ()


@timed("encode", lambda result, *arguments: result.raw_bytes)
def encode_block(chunk: Chunk, schema: Schema, advisers: Sequence[EncodingSelector] | None) -> EncodedBlock:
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
