"""The up to three tensors that store one column of a block, each as one stream or as a stream for each byte plane."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_BLOCK_BYTES
from snapshot_io._codecs import wire
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Column, JoinedStrings, Shape, common_shape_of, encoded_strings
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import INT64, UINT8, Array, DType
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.pages import Request, StoredStream, read_streams
from snapshot_io._proto.snapshot_pb2 import TensorMetadata
from snapshot_io._storage.base import InputFile


def split_planes(data: Array, width: int) -> list[Array]:
    """The planes of values that are `width` bytes each, without those at the end that are all zero, but never none."""
    planes = list(np.ascontiguousarray(data.reshape(-1, width).T))
    while len(planes) > 1 and not planes[-1][0] and planes[-1].tobytes() == bytes(len(planes[-1])):
        planes.pop()
    return planes


def _join_planes(planes: Sequence[Any], width: int) -> Array:
    first = np.frombuffer(planes[0], UINT8)
    # Widening places the first plane and zeroes the others in one vectorised pass.
    joined = first.astype(f"<u{width}") if width <= 8 else np.outer(first, np.arange(width) == 0)
    matrix = joined.view(UINT8).reshape(-1, width)
    for byte, plane in enumerate(planes[1:], 1):
        matrix[:, byte] = np.frombuffer(plane, UINT8)
    return matrix.reshape(-1)


class RawTensor(NamedTuple):
    """One of a column's tensors, before it is encoded."""

    array: Array
    num_elements: int
    holds: Literal["numbers", "strings", "sizes"]
    element_shape: Shape = None


def tensors_of(column: Column, dtype: DType) -> Iterator[tuple[Any, RawTensor]]:
    """Each with its role. The values come last."""
    values, count = column, len(column)
    if isinstance(column, VarLen):
        yield TensorMetadata.SHAPES, RawTensor(column.shapes, count, holds="sizes")
        values = column.values
    assert not isinstance(values, VarLen)
    if not dtypes.is_string(dtype):
        yield TensorMetadata.VALUES, RawTensor(values, count, "numbers", common_shape_of(column))
        return
    lengths, joined = _joined_strings(values, dtype)
    yield TensorMetadata.LENGTHS, RawTensor(lengths.reshape(values.shape), count, holds="sizes")
    yield TensorMetadata.VALUES, RawTensor(joined, count, holds="strings")


def _joined_strings(values: Array, dtype: DType) -> tuple[Array, Array]:
    """The strings' lengths in bytes, and those bytes end to end."""
    if isinstance(values, JoinedStrings):
        return values.lengths(), values.joined()
    if _kernels.compiled is not None and (joined := _kernels.compiled.join_strings(values.reshape(-1).tolist())):
        return joined[0], joined[1]
    strings = encoded_strings(values, dtype)
    return np.fromiter(map(len, strings), INT64, len(strings)), np.frombuffer(b"".join(strings), UINT8)


class BlockBody(NamedTuple):
    """The byte range of a block's SnapshotRecord, and a way to get the dictionaries that it names."""

    offset: int
    size: int
    find_dictionary: FindDictionary


class StoredTensor:
    """A tensor in a file, whose values are numbered in C order."""

    __slots__ = ("_dtype", "_in_planes", "_width", "shape", "size", "streams")

    def __init__(self, metadata: TensorMetadata, dtype: DType, body: BlockBody) -> None:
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
        offset = body.offset + metadata.offset
        size = self.size if self._in_planes else total
        self.streams = []
        for stream in metadata.streams:
            self.streams.append(StoredStream(stream, size, offset, body.find_dictionary))
            offset = self.streams[-1].end
        if offset > body.offset + body.size:
            raise Malformed("a tensor reaches past the end of its block")

    def requests(self, start: int, stop: int) -> list[Request]:
        """What has to be read for values [start, stop)."""
        scale = 1 if self._in_planes else self._width
        return [(stream, start * scale, stop * scale) for stream in self.streams if start < stop]

    def assemble(self, streams: list[memoryview]) -> Array:
        """A flat array of its own from the answers to `requests`."""
        if not streams:
            return np.empty(0, self._dtype)
        if self._in_planes:
            return _join_planes(streams, self._width).view(self._dtype)
        return np.frombuffer(bytearray(streams[0]) if self.streams[0].is_raw else streams[0], self._dtype)

    def read(self, file: InputFile, start: int, stop: int) -> Array:
        if self._in_planes or start == stop:
            return self.assemble(read_streams(file, self.requests(start, stop)))
        return self.assemble([self.streams[0].read(file, start * self._width, stop * self._width)])

    def read_ranges(self, file: InputFile, starts: Array, stops: Array) -> Array:
        """The values of some ascending ranges, end to end."""
        scale = 1 if self._in_planes else self._width
        ranges = [(a * scale, b * scale) for a, b in zip(starts.tolist(), stops.tolist(), strict=True) if a < b]
        return self.assemble([stream.read_ranges(file, ranges) for stream in self.streams if ranges])
