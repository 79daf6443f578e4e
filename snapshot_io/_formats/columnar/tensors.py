"""Reading one tensor of a block, whose bytes are one stream, or a stream for each byte plane."""

import math
from typing import NamedTuple

import numpy as np

from snapshot_io._codecs import wire
from snapshot_io._errors import Malformed
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.planes import join_planes
from snapshot_io._formats.columnar.streams import Request, StoredStream, read_streams
from snapshot_io._limits import MAX_BLOCK_BYTES
from snapshot_io._proto.snapshot_pb2 import TensorMetadata
from snapshot_io._storage.base import InputFile
from snapshot_io._types.dtypes import Array, DType


class Body(NamedTuple):
    """Where a block's SnapshotRecord lies in its file, and how to get the dictionaries that it names."""

    offset: int
    size: int
    find_dictionary: FindDictionary


class StoredTensor:
    """A tensor in a file, whose values are numbered in C order."""

    __slots__ = ("_dtype", "_in_planes", "_streams", "_width", "shape", "size")

    def __init__(self, metadata: TensorMetadata, dtype: DType, body: Body) -> None:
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
        self._streams = []
        for stream in metadata.streams:
            self._streams.append(StoredStream(stream, size, offset, body.find_dictionary))
            offset = self._streams[-1].end
        if offset > body.offset + body.size:
            raise Malformed("a tensor reaches past the end of its block")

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
        if self._in_planes or start == stop:
            return self.assemble(read_streams(file, self.requests(start, stop)))
        return self.assemble([self._streams[0].read(file, start * self._width, stop * self._width)])

    def read_ranges(self, file: InputFile, starts: Array, stops: Array) -> Array:
        """The values of some ascending ranges, end to end."""
        scale = 1 if self._in_planes else self._width
        ranges = [(a * scale, b * scale) for a, b in zip(starts.tolist(), stops.tolist(), strict=True) if a < b]
        return self.assemble([stream.read_ranges(file, ranges) for stream in self._streams if ranges])
