"""Raw snappy, and TensorFlow's framing of it: each block follows its compressed length as a big-endian u32."""

from collections.abc import Sequence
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


def split_block(block: memoryview) -> tuple[int, memoryview]:
    """A raw block's size once decompressed, and its commands."""
    size, start = read_varint(block, 0)
    return size, block[start:]


def decompress_together(blocks: Sequence[tuple[int, memoryview]]) -> memoryview:
    """Blocks from `split_block` in one call: none refers to another, so their commands can follow each other."""
    return decompress_raw(b"".join([varint(sum(size for size, _ in blocks)), *(commands for _, commands in blocks)]))


def decompress_framed(stored: Any) -> bytes:
    view, blocks = memoryview(stored), []
    while view:
        end = LENGTH_BYTES + int.from_bytes(view[:LENGTH_BYTES], "big")
        blocks.append(split_block(view[LENGTH_BYTES:end]))
        view = view[end:]
    return decompress_together(blocks).tobytes()
