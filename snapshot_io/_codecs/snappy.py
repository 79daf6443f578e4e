"""Raw snappy, and TensorFlow's framing of it: each block follows its compressed length as a big-endian u32."""

from collections.abc import Sequence
from typing import Any

import cramjam
import numpy as np

from snapshot_io._base.errors import Malformed
from snapshot_io._base.profiling import timed

LENGTH_BYTES = 4
# TensorFlow's reader holds 256 KiB of a block before and after decompression, and a block may grow.
_BLOCK_BYTES = 192 * 1024
# Three bytes copy at most 64.
_MAX_RATIO = 22

_snappy: Any = cramjam.snappy
_ERRORS = (cramjam.DecompressionError,)


@timed("codec", lambda result, data: len(data))
def compress_framed(data: Any) -> bytes:
    view = memoryview(data)
    blocks = [_snappy.compress_raw(view[at : at + _BLOCK_BYTES]) for at in range(0, len(view), _BLOCK_BYTES)]
    return b"".join(piece for block in blocks for piece in (len(block).to_bytes(LENGTH_BYTES, "big"), block))


def plain_size(blocks: Sequence[Any]) -> int:
    """The bytes that some raw blocks claim to hold, if they can."""
    try:
        sizes: list[int] = list(map(_snappy.decompress_raw_len, blocks))
    except _ERRORS as error:
        raise Malformed(f"a snappy block can't be decoded ({error})") from None
    if any(size > _MAX_RATIO * len(block) for size, block in zip(sizes, blocks, strict=True)):
        raise Malformed("a snappy block claims more bytes than it can hold")
    return sum(sizes)


@timed("codec", lambda result, blocks, target: len(target))
def decompress_into(blocks: Sequence[Any], target: memoryview) -> None:
    """`target` has the blocks' `plain_size`."""
    done = 0
    try:
        for block in blocks:
            done += _snappy.decompress_raw_into(block, target[done:])
    except _ERRORS as error:
        raise Malformed(f"a snappy block can't be decoded ({error})") from None


def decompress_raw(*blocks: Any) -> memoryview:
    """What the blocks hold, end to end."""
    plain = np.empty(plain_size(blocks), np.uint8).data
    decompress_into(blocks, plain)
    return plain


def whole_blocks(stored: Any) -> tuple[list[memoryview], int]:
    """The raw blocks that lie whole at the start of some framed bytes, and the bytes that they take."""
    view, blocks, start = memoryview(stored), [], 0
    while (end := start + LENGTH_BYTES + int.from_bytes(view[start : start + LENGTH_BYTES], "big")) <= len(view):
        blocks.append(view[start + LENGTH_BYTES : end])
        start = end
    return blocks, start


def decompress_framed(stored: Any) -> memoryview:
    blocks, size = whole_blocks(stored)
    if size != len(stored):
        raise Malformed("a snappy block is cut short")
    return decompress_raw(*blocks)
