"""One tensor of a block: its bytes as one stream, or as a stream for each byte plane."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._codecs import wire, zstd
from snapshot_io._errors import Malformed
from snapshot_io._formats.columnar.planes import join_planes, split_planes
from snapshot_io._formats.columnar.streams import (
    WORTHWHILE,
    WORTHWHILE_IN_PLANE,
    Request,
    StoredStream,
    encode_streams,
    read_streams,
)
from snapshot_io._limits import KIB, MAX_BLOCK_BYTES
from snapshot_io._proto.snapshot_pb2 import TensorMetadata
from snapshot_io._storage.base import InputFile
from snapshot_io._types import dtypes
from snapshot_io._types.dtypes import Array, DType

_MIN_PLANE_VALUES = 64
_SAMPLE_BYTES = 8 * KIB


def encode_tensor(array: Array, level: int | None, raw_page_bytes: int) -> tuple[TensorMetadata, list[Any]]:
    """A tensor's description, and the pieces of its tensor_content."""
    data, width = dtypes.as_bytes(array), array.itemsize
    plan = _plan(data, width, level)
    streams = [plane.data for plane in split_planes(data, width)] if plan.in_planes else [data.data] * bool(len(data))
    encoded = encode_streams(streams, plan.levels, plan.doubtful, plan.in_planes, raw_page_bytes)
    metadata = TensorMetadata(
        tensor_shape=wire.shape_proto(array.shape),
        tensor_size_bytes=len(data),
        byte_planes=plan.in_planes,
        streams=[stream for stream, _ in encoded],
    )
    return metadata, [stored for _, stored in encoded]


class _Plan(NamedTuple):
    in_planes: bool
    levels: Sequence[int | None]
    doubtful: Sequence[bool]


def _plan(data: Array, width: int, level: int | None) -> _Plan:
    """How to store a tensor, going by a sample of it.

    Planes suit measurements and counters; whole values suit data in which the same few recur.
    """
    if level is None or len(data) < _MIN_PLANE_VALUES * width:
        return _Plan(False, [level], [False])
    start = max(0, len(data) - _SAMPLE_BYTES) // 2 // width * width
    sample = data[start : start + _SAMPLE_BYTES].tobytes()
    planes = [sample[byte::width] for byte in range(width)] if width > 1 else []
    while len(planes) > 1 and not planes[-1].strip(b"\0"):
        planes.pop()
    whole, *sizes = map(len, zstd.compress_pages([sample, *planes], min(level, 3)))
    if not planes or sum(sizes) * WORTHWHILE >= min(whole, WORTHWHILE**2 * len(sample)):
        return _Plan(False, [level], [whole >= WORTHWHILE * len(sample)])
    levels = [level] * width
    if level == 1 and len(data) > 64 * _SAMPLE_BYTES:
        # In a plane of noise, such as exponents, matches are accidents: they cost time and bytes.
        for number, frame in enumerate(zstd.compress_pages(planes, zstd.ENTROPY_ONLY)):
            if len(frame) < sizes[number]:
                levels[number] = zstd.ENTROPY_ONLY
    return _Plan(True, levels, [size >= WORTHWHILE_IN_PLANE * len(planes[0]) for size in sizes] + [False] * width)


class StoredTensor:
    """A tensor in a file, whose values are numbered in C order."""

    __slots__ = ("_dtype", "_in_planes", "_only_raw", "_streams", "_width", "shape", "size")

    def __init__(self, metadata: TensorMetadata, dtype: DType, record_offset: int, record_bytes: int) -> None:
        self._dtype = dtype
        self._width: int = dtype.itemsize
        self._in_planes = metadata.byte_planes
        self.shape = wire.tensor_shape(metadata.tensor_shape)
        self.size = math.prod(self.shape)
        total = self.size * self._width
        if total != metadata.tensor_size_bytes or total > MAX_BLOCK_BYTES:
            raise Malformed(f"a tensor of shape {self.shape} claims {metadata.tensor_size_bytes} bytes")
        # Without planes an empty tensor has no stream; with them, even one of zeros has its first.
        if not bool(total) <= len(metadata.streams) <= (self._width if self._in_planes else 1):
            raise Malformed("a tensor has the wrong number of streams")
        offset = record_offset + metadata.offset
        self._streams = []
        for stream in metadata.streams:
            self._streams.append(StoredStream(stream, self.size if self._in_planes else total, offset))
            offset = self._streams[-1].end
        if offset > record_offset + record_bytes:
            raise Malformed("a tensor reaches past the end of its block")
        self._only_raw = self._streams[0] if total and not self._in_planes and self._streams[0].is_raw else None

    def requests(self, start: int, stop: int) -> list[Request]:
        """What has to be read for values [start, stop)."""
        scale = 1 if self._in_planes else self._width
        return [(stream, start * scale, stop * scale) for stream in self._streams if start < stop]

    def assemble(self, streams: list[memoryview]) -> Array:
        """A flat array of its own from the answers to `requests`."""
        if not streams:
            return np.empty(0, self._dtype)
        if self._in_planes:
            return join_planes(streams, self._width).view(self._dtype)
        return np.frombuffer(bytearray(streams[0]) if self._streams[0].is_raw else streams[0], self._dtype)

    def read(self, file: InputFile, start: int, stop: int) -> Array:
        if self._only_raw is None or start == stop:
            return self.assemble(read_streams(file, self.requests(start, stop)))
        return np.frombuffer(bytearray(self._only_raw.read(file, start * self._width, stop * self._width)), self._dtype)
