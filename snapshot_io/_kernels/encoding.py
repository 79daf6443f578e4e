"""The parameters of the light encodings, and the pages that they allow. docs/format.md has their layouts."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import KIB, MAX_PAGE_BYTES
from snapshot_io._proto.snapshot_pb2 import Stream

Array: TypeAlias = "np.ndarray[Any, Any]"

MAX_PACKED_PAGE_BYTES = 16 * KIB
# By a float's width: the last power of ten that it holds exactly.
MAX_DIGITS = {4: 10, 8: 22}
UNSIGNED = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
SIGNED = {width: np.dtype(f"<i{width}") for width in UNSIGNED}


class Patching(NamedTuple):
    """The three numbers in the parameter of PATCHED. A patch adds (patch - bias) << shift to its value."""

    shift: int
    patch_bytes: int
    bias: int

    @classmethod
    def of(cls, parameter: int) -> "Patching":
        return cls(parameter & 255, parameter >> 8 & 255, parameter >> 16)

    @property
    def parameter(self) -> int:
        return self.shift | self.patch_bytes << 8 | self.bias << 16


class Encoding(NamedTuple):
    """A stream's codec, with its page size and its parameters."""

    codec: int
    page_bytes: int
    width: int = 0  # Of one value, in bytes.
    parameter: int = 0
    # The range outside which an encoder may make a value an exception. A decoder has no use for it.
    usual_base: int = 0
    usual_bits: int = 64

    def is_sound(self, size: int) -> bool:
        """Whether this is a light encoding that can hold `size` bytes."""
        codec, page_bytes, width, parameter, _, _ = self
        if not Stream.PACKED <= codec <= Stream.PATCHED or width not in UNSIGNED:
            return False
        if not page_bytes or page_bytes % width or size % width:
            return False
        if codec == Stream.DIFFERENCES:
            return page_bytes <= MAX_PAGE_BYTES and 1 <= parameter <= page_bytes // width
        if codec == Stream.PHRASES and width != 1:
            return False
        if codec == Stream.DECIMALS and parameter > MAX_DIGITS.get(width, -1):
            return False
        if codec == Stream.PATCHED:
            shift, patch_bytes, bias = Patching.of(parameter)
            if patch_bytes not in (1, 2) or shift > 8 * (width - patch_bytes) or bias >= 256**patch_bytes:
                return False
        return page_bytes <= MAX_PACKED_PAGE_BYTES


def malformed_page() -> Malformed:
    return Malformed("a page doesn't fit its encoding")


def stretches(data: Array, starts: Array, size: int) -> Array:
    """A row with the `size` bytes from each of some starts. It is not to be changed."""
    if len(starts) == 1:
        start = int(starts[0])
        return data[None, start : start + size]
    rows: Array = np.ndarray((len(data) - size + 1, size), np.uint8, data, strides=(1, 1))[starts]
    return rows


def bit_lengths(values: Array) -> Array:
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    return powers.searchsorted(values.astype(np.uint64, copy=False), "right")
