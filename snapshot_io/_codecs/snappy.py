"""Raw snappy, and TensorFlow's framing of it: each block follows its compressed length as a big-endian u32."""

from typing import Any

import cramjam

from snapshot_io._codecs.varints import read_varint, varint
from snapshot_io._errors import Malformed
from snapshot_io._profiling.stages import timed

LENGTH_BYTES = 4
# TensorFlow's reader holds 256 KiB of a block before and after decompression, and a block may grow.
_BLOCK_BYTES = 192 * 1024
# Three bytes copy at most 64.
MAX_RATIO = 22

_snappy: Any = cramjam.snappy
_ERRORS = (cramjam.DecompressionError,)


@timed("codec", lambda result, data: len(data))
def compress_framed(data: Any) -> bytes:
    view = memoryview(data)
    blocks = [_snappy.compress_raw(view[at : at + _BLOCK_BYTES]) for at in range(0, len(view), _BLOCK_BYTES)]
    return b"".join(piece for block in blocks for piece in (len(block).to_bytes(LENGTH_BYTES, "big"), block))


@timed("codec", lambda result, block: len(result))
def decompress_raw(block: Any) -> memoryview:
    try:
        if _snappy.decompress_raw_len(block) > MAX_RATIO * len(block):
            raise Malformed("a snappy block claims more bytes than it can hold")
        return memoryview(_snappy.decompress_raw(block))
    except _ERRORS as error:
        raise Malformed(f"a snappy block can't be decoded ({error})") from None


def whole_blocks(stored: Any) -> tuple[list[memoryview], int]:
    """The raw blocks that lie whole at the start of some framed bytes, and the bytes that they take."""
    view, blocks, start = memoryview(stored), [], 0
    while (end := start + LENGTH_BYTES + int.from_bytes(view[start : start + LENGTH_BYTES], "big")) <= len(view):
        blocks.append(view[start + LENGTH_BYTES : end])
        start = end
    return blocks, start


def decompress_together(blocks: list[memoryview]) -> memoryview:
    """Several raw blocks in one call: none refers to another, so their commands can follow one size."""
    if len(blocks) == 1:
        return decompress_raw(blocks[0])
    heads = [read_varint(block, 0) for block in blocks]
    commands = [block[start:] for block, (_, start) in zip(blocks, heads, strict=True)]
    return decompress_raw(b"".join([varint(sum(size for size, _ in heads)), *commands]))


def decompress_framed(stored: Any) -> bytes:
    blocks, size = whole_blocks(stored)
    if size != len(stored):
        raise Malformed("a snappy block is cut short")
    return decompress_together(blocks).tobytes()
