"""Record framing: TFRecords in version 2, and a bare length before each record in versions 0 and 1."""

import struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import KIB, MAX_PROTOBUF_BYTES
from snapshot_io._base.profiling import timed
from snapshot_io._codecs.checksum import checksum_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._kernels import crc32c

Data: TypeAlias = bytes | memoryview

HEADER_BYTES = 12
TRAILER_BYTES = 4

_MASK_DELTA = 0xA282EAD8
_read_length = struct.Struct("<Q").unpack_from
_read_crc = struct.Struct("<I").unpack_from
# Following any data with its CRC32C xor this brings the CRC's register back to its starting value.
_RESTART = 0x9BE09BAB
_LARGE_RECORD_BYTES = 16 * KIB


def mask(crc: Any) -> Any:
    """For an int or an array of uint32."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def record_header(length: int) -> bytes:
    encoded = length.to_bytes(8, "little")
    return encoded + int(mask(crc32c(encoded))).to_bytes(4, "little")


def header_is_intact(data: Data, start: int) -> bool:
    header = data[start : start + HEADER_BYTES]
    return len(header) == HEADER_BYTES and header == record_header(_read_length(header)[0])


def payload_is_intact(data: bytes, start: int, stop: int) -> bool:
    payload = memoryview(data)[start + HEADER_BYTES : stop - TRAILER_BYTES]
    return bool(mask(crc32c(payload)) == _read_crc(data, stop - TRAILER_BYTES)[0])


def checksums_before_damage(data: bytes) -> tuple[int, int]:
    """The CRC32C that some records had: if damage has spared their trailers, and if it has spared their payloads.

    A CRC is linear, so the one in a trailer can stand in for its payload.
    """
    by_trailers = by_payloads = start = 0
    while start + HEADER_BYTES + TRAILER_BYTES <= len(data):
        if header_is_intact(data, start):
            stop = min(start + HEADER_BYTES + _read_length(data, start)[0] + TRAILER_BYTES, len(data))
        else:
            later = range(start + HEADER_BYTES + TRAILER_BYTES, len(data))
            stop = next((offset for offset in later if header_is_intact(data, offset)), len(data))
        payload, trailer = data[start + HEADER_BYTES : stop - TRAILER_BYTES], data[stop - TRAILER_BYTES : stop]
        record, actual = record_header(len(payload)) + payload, crc32c(payload)
        by_trailers = crc32c(trailer, crc32c(record, by_trailers) ^ actual ^ _unmask(_read_crc(trailer)[0]))
        by_payloads = crc32c(record + mask(actual).to_bytes(TRAILER_BYTES, "little"), by_payloads)
        start = stop
    return by_trailers, by_payloads


def _at_every_byte(data: Any, dtype: str) -> Array:
    """A view whose item i is the number that starts at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=1)


@timed("checksum", lambda result, data, bounds, *others: int(bounds[-1] - bounds[0]))
def check_records(data: Data, bounds: Array, period: int = 1) -> None:
    """Check both CRCs of each of the TFRecords that lie between `bounds`.

    It is quickest if those that are `period` apart have about the same length.
    """
    if _kernels.compiled is not None and _kernels.compiled.records_are_intact(data, bounds, period):
        return
    first, last = int(bounds[0]), int(bounds[-1])
    if last - first < _LARGE_RECORD_BYTES * (len(bounds) - 1):
        # With each stored CRC turned into the four bytes that restart the register, one pass checks them all.
        copy = bytearray(memoryview(data)[first:last])
        words = _at_every_byte(copy, "<u4")
        for places in (bounds[:-1] + (8 - first), bounds[1:] - (TRAILER_BYTES + first)):
            rotated = words[places] - np.uint32(_MASK_DELTA)
            words[places] = (rotated >> 17 | rotated << 15) ^ np.uint32(_RESTART)
        if not checksum_of(copy):
            return
    view, stored = memoryview(data), _at_every_byte(data, "<u4")
    wrong = np.zeros(len(bounds) - 1, bool)
    for starts, stops in ((bounds[:-1], bounds[:-1] + 8), (bounds[:-1] + HEADER_BYTES, bounds[1:] - TRAILER_BYTES)):
        crcs = [checksum_of(view[a:b]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        wrong |= mask(np.array(crcs, np.uint32)) != stored[stops]
    if wrong.any():
        raise Malformed("a record's checksum is wrong", int(bounds[wrong.argmax()]))


class Framing(NamedTuple):
    """The way that a file marks off its records, and how many of them make an element."""

    checksummed: bool
    records_per_element: int

    @property
    def overhead(self) -> int:
        return HEADER_BYTES + TRAILER_BYTES if self.checksummed else 8

    @timed("decode")
    def find_records(self, data: Data) -> Array:
        """The bounds of the whole records at the start of `data`, going by their lengths alone."""
        if _kernels.compiled is not None:
            bounds: Array = _kernels.compiled.find_records(data, self.checksummed)
            return bounds
        first = self._walk(data, 0, self.records_per_element)
        stride = first[-1]
        if len(first) <= self.records_per_element or len(data) < 8 * stride:
            return np.array(first[:-1] + self._walk(data, stride, len(data)), INT64)
        # Elements often have one size. Then the lengths are where that predicts, and are compared all at once.
        guesses = np.arange(0, len(data) - stride + 1, stride)[:, None] + first[:-1]
        lengths = _at_every_byte(data, "<u8")
        matched = 1
        if (lengths[guesses[1:8]] == lengths[guesses[0]]).all():
            wrong = np.flatnonzero(lengths[guesses] != lengths[guesses[0]])
            matched = int(wrong[0]) // self.records_per_element if len(wrong) else len(guesses)
        return np.concatenate([guesses[:matched].reshape(-1), self._walk(data, matched * stride, len(data))])

    def _walk(self, data: Data, position: int, most: int) -> list[int]:
        bounds, end, overhead = [position], len(data), self.overhead
        try:
            for _ in range(most):
                position += _read_length(data, position)[0] + overhead
                if position > end:
                    break
                bounds.append(position)
        except struct.error:
            pass
        return bounds

    def end_of_record(self, data: Data, start: int) -> int:
        """Where the record at `start` ends, or its header if `data` doesn't hold that yet."""
        header_bytes = HEADER_BYTES if self.checksummed else 8
        if len(data) < start + header_bytes:
            return start + header_bytes
        if self.checksummed and not header_is_intact(data, start):
            raise Malformed("the checksum of a record's length is wrong", start)
        length: int = _read_length(data, start)[0]
        if length > MAX_PROTOBUF_BYTES:
            raise Malformed(f"a record claims {length} bytes, which is over the limit of 2 GiB", start)
        return start + length + self.overhead
