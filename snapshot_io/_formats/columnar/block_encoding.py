"""The encoding of a block, from columns to its two records, and the reuse of the last block's encodings.

What each choice goes by is fixed as the blocks go by in order, so the stored bytes don't depend on the threads.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._catalog.metadata import PATCHES
from snapshot_io._codecs import wire, zstd
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Chunk, Column, estimated_bytes
from snapshot_io._columns.dtypes import Array, DType
from snapshot_io._formats.columnar.dictionaries import (
    DictionaryTrainer,
    TrainedDictionary,
    trainer_for,
    unless_main_thread,
)
from snapshot_io._formats.columnar.encoding_choice import WORTHWHILE, EncodingPlan, choose, usual_page_bytes
from snapshot_io._formats.columnar.tensors import RawTensor, split_planes, tensors_of
from snapshot_io._kernels.encoding import Encoding
from snapshot_io._kernels.pages import encode_pages, running_checksums
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, Stream, TensorMetadata
from snapshot_io._schema.schema import Schema

# An encoder sets aside room for the worst case, so a very large tensor goes through it in slices.
_SLICE_BYTES = 8 * MIB
_Pages = tuple[Any, Array, Array]  # Some pages end to end, and the size and the running checksum of each.
# Data drifts, so choices are made anew, and dictionaries trained anew, after this many blocks.
_BLOCKS_PER_CHOICE = 16
_BLOCKS_PER_TRAINING = 256
# How much more than its sample a tensor may take. zstd's sample is one frame, and not small pages.
_TOLERATED_GROWTH = 1.2
_TOLERATED_GROWTH_WITH_ZSTD_DICTIONARY = 1.6
_TOLERATED_SHARE = 0.03


def _encode_tensor(array: Array, plan: EncodingPlan) -> tuple[TensorMetadata, list[Any]]:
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


def _encode_stream(data: Array, plan: EncodingPlan, level: int | None, described: Stream) -> list[Any]:
    encoding = plan.encoding
    slices: list[_Pages] = []
    if level is not None:
        step = _SLICE_BYTES // encoding.page_bytes * encoding.page_bytes
        for at in range(0, len(data), step):
            slices.append(_encode_slice(data[at : at + step], plan, level, int(slices[-1][2][-1]) if slices else 0))
    # The sample can have promised more than the whole keeps.
    if slices and sum(len(stored) for stored, _, _ in slices) < WORTHWHILE * len(data):
        described.value_bytes, described.parameter = encoding.width, encoding.parameter
        described.dictionary = plan.dictionary.id if plan.dictionary else 0
        for _, sizes, _ in slices:
            described.stored_page_bytes.extend(sizes.tolist())
    else:
        encoding = Encoding(Stream.RAW, plan.raw_page_bytes)
        sizes = np.full(-(-len(data) // encoding.page_bytes), encoding.page_bytes, np.uint32)
        sizes[-1] = (len(data) - 1) % encoding.page_bytes + 1
        slices = [(data.data, sizes, running_checksums(data.data, sizes, 0))]
    described.codec, described.page_bytes = encoding.codec, encoding.page_bytes  # type: ignore[assignment]
    described.running_crc32c = b"".join(checksums.tobytes() for _, _, checksums in slices)
    return [stored for stored, _, _ in slices]


def _encode_slice(data: Array, plan: EncodingPlan, level: int, crc: int) -> _Pages:
    view, step = data.data, plan.encoding.page_bytes
    if plan.encoding.codec != Stream.ZSTD:
        checksums = np.empty(-(-len(data) // step), "<u4")
        successors = plan.dictionary.successors if plan.dictionary else None
        return *encode_pages(data, plan.encoding, successors, checksums, crc), checksums
    codec = plan.dictionary.codec if plan.dictionary else zstd.PLAIN
    frames = codec.compress_pages([view[at : at + step] for at in range(0, len(view), step)], level)
    stored, sizes = b"".join(frames), np.fromiter(map(len, frames), np.uint32, len(frames))
    return stored, sizes, running_checksums(stored, sizes, crc)


class _Choice(NamedTuple):
    """The plan that was chosen for a tensor, with that tensor's size and the shape of its elements."""

    plan: EncodingPlan
    tensor_bytes: int
    element_shape: Any


class EncodingSelector:
    """The choice of an encoding for a column's values. The first encoder to ask makes it, and any other waits."""

    def __init__(
        self, column: Column, dtype: DType, block_bytes: int, level: int, trainer: DictionaryTrainer | None
    ) -> None:
        self.dtype = dtype
        self.trainer = trainer
        self.level = level
        self._page_bytes = usual_page_bytes(block_bytes)
        self._source: Column | _Choice = column
        self._lock = threading.Lock()

    def _choice(self) -> _Choice:
        with unless_main_thread(self._lock):
            if not isinstance(source := self._source, _Choice):
                *_, (_, tensor) = tensors_of(source, self.dtype)
                plan = choose(tensor, self.level, self._page_bytes, self.trainer)
                source = self._source = _Choice(plan, tensor.array.nbytes, tensor.element_shape)
            return source

    def encode(self, tensor: RawTensor, page_bytes: int) -> tuple[EncodingPlan, TensorMetadata, list[Any]]:
        """A tensor that is unlike the one that was chosen for, or that shrinks much less, gets a choice of its own."""
        plan, chosen_bytes, shape = self._choice()
        size = tensor.array.nbytes
        if shape == tensor.element_shape and size <= 2 * chosen_bytes and chosen_bytes <= 2 * size:
            metadata, content = _encode_tensor(tensor.array, plan)
            has_zstd_dictionary = plan.dictionary is not None and plan.encoding.codec == Stream.ZSTD
            growth = _TOLERATED_GROWTH_WITH_ZSTD_DICTIONARY if has_zstd_dictionary else _TOLERATED_GROWTH
            if sum(map(len, content)) <= (plan.share * growth + _TOLERATED_SHARE) * size:
                return plan, metadata, content
        plan = choose(tensor, self.level, page_bytes, self.trainer)
        return plan, *_encode_tensor(tensor.array, plan)


class EncodingSelectors:
    """The selectors of all the columns, which are renewed every few blocks and whenever the dtypes change."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._num_blocks = 0
        self._selectors: list[EncodingSelector] = []

    def for_block(self, chunk: Chunk, schema: Schema) -> list[EncodingSelector]:
        dtypes = [column.dtype for column in schema.columns]
        is_alike = dtypes == [selector.dtype for selector in self._selectors]
        if not is_alike or self._num_blocks % _BLOCKS_PER_CHOICE == 0:
            keeps_trainers = is_alike and self._num_blocks % _BLOCKS_PER_TRAINING
            trainers = [selector.trainer for selector in self._selectors] if keeps_trainers else [None] * len(dtypes)
            size = sum(map(estimated_bytes, chunk.columns))
            self._selectors = [
                EncodingSelector(column, dtype, size, self._level, trainer or trainer_for(column, dtype, self._level))
                for column, dtype, trainer in zip(chunk.columns, dtypes, trainers, strict=True)
            ]
        self._num_blocks += 1
        return self._selectors


class EncodedBlock(NamedTuple):
    """A block that is ready to be written, with the dictionaries that it needs."""

    num_elements: int
    raw_bytes: int
    header: bytes  # The SnapshotTensorMetadata.
    record: list[Any]  # The pieces of the SnapshotRecord.
    record_bytes: int
    record_crc32c: int
    dictionaries: tuple[TrainedDictionary, ...] = ()
    features: tuple[str, ...] = ()  # Of those that are named only where they are used.


def _checksum_after(crc: int, metadata: TensorMetadata, content: list[Any]) -> int:
    """The checksum of a record up to the end of a tensor. That of a lone stream spares a second pass over its bytes."""
    if len(metadata.streams) == 1 and _kernels.compiled is not None:
        own = int.from_bytes(metadata.streams[0].running_crc32c[-4:], "little")
        return int(_kernels.compiled.join_checksums(crc, own, sum(map(len, content))))
    for piece in content:
        crc = checksum(piece, crc)
    return crc


@timed("encode", lambda result, *arguments: result.raw_bytes)
def encode_block(chunk: Chunk, schema: Schema, selectors: Sequence[EncodingSelector] | None) -> EncodedBlock:
    """Without selectors, nothing is compressed."""
    tensors = [
        (number, role, tensor)
        for number, (column, spec) in enumerate(zip(chunk.columns, schema.columns, strict=True))
        for role, tensor in tensors_of(column, spec.dtype)
    ]
    raw_bytes = sum(tensor.array.nbytes for _, _, tensor in tensors)
    page_bytes = usual_page_bytes(raw_bytes)
    described, record = [], []
    dictionaries: dict[int, TrainedDictionary] = {}
    offset = crc = 0
    for number, role, tensor in tensors:
        array = tensor.array
        if selectors is not None and role == TensorMetadata.VALUES:
            plan, metadata, content = selectors[number].encode(tensor, page_bytes)
        else:
            plan = choose(tensor, None if selectors is None else selectors[number].level, page_bytes, None)
            metadata, content = _encode_tensor(array, plan)
        if plan.dictionary is not None and metadata.streams[0].dictionary:
            dictionaries[plan.dictionary.id] = plan.dictionary
        content_bytes = sum(map(len, content))
        start = wire.tensor_start(dtypes.code_of(array.dtype), array.shape, content_bytes)
        start = wire.field_start(1, len(start) + content_bytes) + start
        metadata.column, metadata.role, metadata.offset = number, role, offset + len(start)
        described.append(metadata)
        record += [start, *content]
        offset += len(start) + content_bytes
        crc = _checksum_after(checksum(start, crc), metadata, content)
    header = SnapshotTensorMetadata(tensor_metadata=described, schema=schema.to_json()).SerializeToString()
    is_patched = any(stream.codec == Stream.PATCHED for tensor in described for stream in tensor.streams)
    features = (PATCHES,) if is_patched else ()
    return EncodedBlock(chunk.size, raw_bytes, header, record, offset, crc, tuple(dictionaries.values()), features)
