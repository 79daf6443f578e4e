"""One tensor of a block: its bytes as one stream, or as a stream for each byte plane."""

import math
from typing import Any

import numpy as np

from snapshot_io._codecs import zstd
from snapshot_io._errors import Malformed
from snapshot_io._formats import wire
from snapshot_io._formats.columnar.planes import join_planes, split_planes
from snapshot_io._formats.columnar.streams import WORTHWHILE, StoredStream, encode_stream
from snapshot_io._limits import KIB, MAX_BLOCK_BYTES
from snapshot_io._proto.snapshot_pb2 import TensorMetadata
from snapshot_io._storage.base import InputFile
from snapshot_io._values import dtypes
from snapshot_io._values.dtypes import Array, DType

_PAGE_BYTES = 64 * KIB
# One value needs a page of every plane, so theirs are smaller.
_PLANE_PAGE_BYTES = 32 * KIB
_MIN_PLANE_VALUES = 64
_SAMPLE_BYTES = 8 * KIB


def encode_tensor(array: Array, level: int | None) -> tuple[TensorMetadata, list[Any]]:
    """A tensor's description, and the pieces of its tensor_content."""
    data, width = dtypes.as_bytes(array), array.itemsize
    in_planes = level is not None and width > 1 and array.size >= _MIN_PLANE_VALUES and _planes_pay(data, width, level)
    if in_planes:
        encoded = [encode_stream(plane.data, level, _PLANE_PAGE_BYTES) for plane in split_planes(data, width)]
    else:
        encoded = [encode_stream(data.data, level, _PAGE_BYTES)] if len(data) else []
    metadata = TensorMetadata(
        tensor_shape=wire.shape_proto(array.shape),
        tensor_size_bytes=len(data),
        byte_planes=in_planes,
        streams=[stream for stream, _ in encoded],
    )
    return metadata, [stored for _, stored in encoded]


def _planes_pay(data: Array, width: int, level: int) -> bool:
    """Planes suit measurements and counters; whole values suit data in which the same few recur."""
    start = max(0, len(data) - _SAMPLE_BYTES) // 2 // width * width
    sample = data[start : start + _SAMPLE_BYTES]
    whole, *planes = map(len, zstd.compress_pages([sample, *split_planes(sample, width)], min(level, 3)))
    return sum(planes) * WORTHWHILE < min(whole, WORTHWHILE**2 * len(sample))


class StoredTensor:
    """A tensor in a file, whose values are numbered in C order."""

    __slots__ = ("_dtype", "_in_planes", "_streams", "_width", "shape", "size")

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

    def stored_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        scale = 1 if self._in_planes else self._width
        return [stream.stored_range(start * scale, stop * scale) for stream in self._streams if start < stop]

    def read(self, file: InputFile, start: int, stop: int) -> Array:
        """Values [start, stop) as a flat array of their own."""
        if start == stop:
            return np.empty(0, self._dtype)
        if self._in_planes:
            planes = [stream.read(file, start, stop) for stream in self._streams]
            return join_planes(planes, stop - start, self._width).view(self._dtype)
        stream = self._streams[0]
        data = stream.read(file, start * self._width, stop * self._width)
        # A part of a page is copied, so that a small result doesn't keep the page alive.
        return np.frombuffer(bytearray(data) if stream.is_raw or stop - start < self.size else data, self._dtype)

    def read_bytes(self, file: InputFile, start: int, stop: int) -> bytes:
        if self._in_planes or start == stop:
            return self.read(file, start, stop).tobytes()
        return self._streams[0].read(file, start, stop).tobytes()
