"""Choosing how to store a tensor: each way is tried on a sample, and judged by its size and its cost to decode.

A cost is a share of the tensor's raw size, so raw pages cost 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

from snapshot_io import _kernels
from snapshot_io._codecs import zstd
from snapshot_io._formats.columnar import lessons
from snapshot_io._formats.columnar.candidates import light_encodings, sample_of
from snapshot_io._formats.columnar.column_tensors import Tensor
from snapshot_io._formats.columnar.lessons import Learned, Lesson
from snapshot_io._kernels.encoding import Encoding
from snapshot_io._kernels.pages import encode_pages
from snapshot_io._limits import KIB
from snapshot_io._proto.snapshot_pb2 import Stream
from snapshot_io._types import dtypes
from snapshot_io._types.dtypes import Array

# A smaller saving isn't worth decoding for.
WORTHWHILE = 0.97
# A plane is a fraction of its tensor, so it has to save more.
_WORTHWHILE_IN_PLANE = 0.85
# What decoding adds to the cost of each light encoding.
_EFFORT: dict[int, float] = {
    Stream.PACKED: 0.02,
    Stream.DELTAS: 0.025,
    Stream.DECIMALS: 0.025,
    Stream.EXPONENTS: 0.025,
    Stream.DIFFERENCES: 0.05,
}
# zstd decodes about ten times slower than those, unless it has very little to read.
_ZSTD_EFFORT = 0.15
# From this level on, the user wants small files more than quick reads.
_THOROUGH_LEVEL = 4

# Each shard has two copies of a dictionary, which a tensor that is smaller than this once compressed wouldn't pay for.
_WORTH_A_DICTIONARY = 16 * KIB
# Phrases rarely leave less of a text than the first of these, and aren't worth it if they leave more than the second.
_PHRASE_SHARES = (0.25, 0.75)

_MIN_ENCODED_BYTES = 64
_MAX_ZSTD_PAGE_BYTES = 128 * KIB


class Plan(NamedTuple):
    raw_page_bytes: int
    encoding: Encoding = Encoding(Stream.RAW, 0)
    levels: Sequence[int | None] = (None,)  # For each stream. None leaves it raw.
    in_planes: bool = False
    dictionary: Learned | None = None
    share: float = 1  # Of the sample's size, which this left.


def usual_page_bytes(block_bytes: int) -> int:
    """A read of part of a block wastes about a page of each stream, so the pages of a small block are small too."""
    return min(max(block_bytes // 32 // KIB * KIB, KIB), 4 * KIB)


def choose(tensor: Tensor, level: int | None, page_bytes: int, lesson: Lesson | None) -> Plan:
    raw, size = Plan(page_bytes), tensor.array.nbytes
    if level is None or size < _MIN_ENCODED_BYTES:
        return raw
    if tensor.holds == "sizes":
        # Any read of a block starts with all of these.
        return raw._replace(encoding=Encoding(Stream.PACKED, 8 * KIB, tensor.array.itemsize), levels=[level])
    data, haste = dtypes.as_bytes(tensor.array), 1 if level < _THOROUGH_LEVEL else 0.1
    best, cost = raw, 1.0
    if tensor.holds == "numbers":
        for encoding in light_encodings(data, tensor.array.dtype, tensor.element_shape, page_bytes):
            sample = sample_of(data, encoding.page_bytes, 128 * KIB)
            share = len(encode_pages(sample, encoding)[0]) / len(sample)
            if (own_cost := share + haste * _effort(encoding)) < cost:
                best, cost = raw._replace(encoding=encoding, levels=[level], share=share), own_cost
    if cost < 2 * _EFFORT[Stream.PACKED] * haste:
        return best
    share, levels = _try_zstd(data, tensor.array.itemsize, level)
    if share + haste * (0.01 + min(_ZSTD_EFFORT, share / 2)) >= cost:
        return best
    # Without the kernel, zstd decodes quicker than phrases do.
    wants_phrases = tensor.holds == "strings" and level == 1 and _kernels.compiled is not None
    if wants_phrases and lesson is not None and (plan := _with_phrases(raw, data, share, lesson)) is not None:
        return plan
    return _with_zstd(
        raw._replace(levels=levels, in_planes=len(levels) > 1, share=share), tensor, level, page_bytes, lesson
    )


def _effort(encoding: Encoding) -> float:
    # Each value then waits for a near one, so the loop doesn't vectorise.
    is_serial = encoding.codec == Stream.DIFFERENCES and encoding.parameter < 16
    return _EFFORT[encoding.codec] + is_serial * 0.12 / encoding.width


def _try_zstd(data: Array, width: int, level: int) -> tuple[float, list[int | None]]:
    """The share of its size that zstd leaves, and the level for its one stream or for each of its byte planes.

    Planes suit measurements and counters; whole values suit data in which the same few recur.
    """
    sample = sample_of(data, 4 * KIB, 32 * KIB).tobytes()
    planes = [sample[byte::width] for byte in range(width)] if 1 < width <= len(sample) // 64 else []
    whole, *sizes = map(len, zstd.PLAIN.compress_pages([sample, *planes], min(level, 3)))
    count = len(sample) // width
    is_packed = [size < _WORTHWHILE_IN_PLANE * count for size in sizes]
    in_planes = sum(size if packed else count for size, packed in zip(sizes, is_packed, strict=True))
    if not planes or in_planes >= WORTHWHILE * whole:
        return whole / len(sample), [level]
    return in_planes / len(sample), [level if packed else None for packed in is_packed]


def _with_phrases(plan: Plan, data: Array, zstd_share: float, lesson: Lesson) -> Plan | None:
    """They decode about four times as fast as zstd, but know only what the lesson had, and no long repeats."""
    least, most = _PHRASE_SHARES[0], min(_PHRASE_SHARES[1], lessons.WORTH_THE_SPEED * zstd_share)
    if most < least or zstd_share * len(data) < _WORTH_A_DICTIONARY:
        return None
    if (dictionary := lesson.dictionary(Stream.PHRASES)) is None:
        return None
    sample = sample_of(data, lessons.PAGE_BYTES, 128 * KIB)
    share = len(encode_pages(sample, lessons.IN_PHRASES, dictionary.successors)[0]) / len(sample)
    plan = plan._replace(encoding=lessons.IN_PHRASES, levels=[1], dictionary=dictionary, share=share)
    return plan if share <= most else None


def _with_zstd(plan: Plan, tensor: Tensor, level: int, page_bytes: int, lesson: Lesson | None) -> Plan:
    """Pages grow with the elements, of which a read wants at least one."""
    stream_bytes = tensor.array.nbytes // len(plan.levels)
    for_elements = min(_MAX_ZSTD_PAGE_BYTES, stream_bytes // tensor.num_elements // 2 // KIB * KIB)
    if level >= _THOROUGH_LEVEL:
        return plan._replace(encoding=Encoding(Stream.ZSTD, 32 * page_bytes))
    wants_dictionary = (
        not plan.in_planes
        and for_elements <= 4 * lessons.PAGE_BYTES
        and plan.share * stream_bytes >= _WORTH_A_DICTIONARY
    )
    if wants_dictionary and lesson is not None and (dictionary := lesson.dictionary(Stream.ZSTD)) is not None:
        encoding = Encoding(Stream.ZSTD, max(for_elements, lessons.PAGE_BYTES))
        return plan._replace(encoding=encoding, levels=[dictionary.level], dictionary=dictionary)
    return plan._replace(encoding=Encoding(Stream.ZSTD, max(for_elements, page_bytes * (2 if plan.in_planes else 4))))
