"""The choice of how to store a tensor: each encoding that is worth a try is tried on a sample.

A cost is a share of the tensor's raw size, so raw pages cost 1.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.limits import KIB
from snapshot_io._codecs import zstd
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Shape
from snapshot_io._columns.dtypes import Array, DType
from snapshot_io._formats.columnar import dictionaries
from snapshot_io._formats.columnar.dictionaries import DictionaryTrainer, TrainedDictionary
from snapshot_io._formats.columnar.tensors import RawTensor
from snapshot_io._kernels.encoding import MAX_DIGITS, SIGNED, UNSIGNED, Encoding, Patching
from snapshot_io._kernels.packing import lanes_of
from snapshot_io._kernels.pages import encode_pages
from snapshot_io._kernels.patches import GROUP
from snapshot_io._proto.snapshot_pb2 import Stream

_SAMPLE_VALUES = 512
# The search for parameters would cost more than a smaller tensor does.
_MIN_STUDIED_VALUES = 128
_MAX_ROW_BYTES = 32 * KIB
# The first row of a page has nothing above it to differ from.
_ROWS_PER_PAGE = 64
_MAX_SMOOTH_PAGE_BYTES = 256 * KIB
_BITS_PER_DIGIT = math.log2(10)
_POWERS = {width: (10.0 ** np.arange(digits + 1)).astype(f"f{width}")[:, None] for width, digits in MAX_DIGITS.items()}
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
    Stream.PATCHED: 0.03,
    Stream.DIFFERENCES: 0.05,
}
# zstd decodes about ten times slower than those, unless it has very little to read.
_ZSTD_EFFORT = 0.15
# How much larger than zstd's sample patches may be, which is about 1.5 times zstd's small pages. Unlike the efforts, a
# ratio chooses alike for the same ids in any dtype.
_WORTH_PATCHES = 1.75
# From this level on, the user wants small files more than quick reads.
_THOROUGH_LEVEL = 4
# Each shard has two copies of a dictionary, which a tensor that is smaller than this once compressed wouldn't pay for.
_WORTH_A_DICTIONARY = 16 * KIB
# Phrases rarely leave less of a text than the first of these, and aren't worth it if they leave more than the second.
_PHRASE_SHARES = (0.25, 0.75)
_MIN_ENCODED_BYTES = 64
_MAX_ZSTD_PAGE_BYTES = 128 * KIB


def _sample_pages(data: Array, page_bytes: int, size: int) -> Array:
    """Whole pages from all over some bytes, of about `size` in all."""
    pages, wanted = len(data) // page_bytes, max(1, size // page_bytes)
    if pages <= wanted:
        return data
    chosen = (2 * np.arange(wanted) + 1) * pages // (2 * wanted)
    return data[: pages * page_bytes].reshape(pages, page_bytes)[chosen].reshape(-1)


def _light_encodings(tensor: RawTensor, page_bytes: int, may_patch: bool) -> Iterator[Encoding]:
    dtype, element_shape = tensor.array.dtype, tensor.element_shape
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    if width not in UNSIGNED:
        return
    values = dtypes.as_bytes(tensor.array).view(UNSIGNED[width])
    if len(values) < _MIN_STUDIED_VALUES:
        yield Encoding(Stream.PACKED if _holds_integers(dtype) else Stream.EXPONENTS, page_bytes, width)
        return
    # Pairs of neighbours, for their steps. An odd stride falls on every place within the elements.
    stride = len(values) // _SAMPLE_VALUES | 1
    pairs = np.column_stack([values[:-1:stride], values[1::stride]])
    rows = _row_bytes(element_shape, dtype.itemsize)
    # Then a read of one element decodes one page.
    is_fixed = element_shape is not None and None not in element_shape
    packed_page_bytes = page_bytes - page_bytes % rows[-1] if is_fixed and rows[-1] <= page_bytes else page_bytes
    for codec, digits in _packings(pairs, dtype):
        lanes = lanes_of(pairs, codec, digits)[0][:, 1]
        is_signed = codec in (Stream.DELTAS, Stream.DECIMALS) or dtype.kind in "imM"
        yield Encoding(codec, packed_page_bytes, width, digits, *_usual_range(lanes, is_signed))
    if may_patch and width > 1 and _holds_integers(dtype) and (found := _patching(values, dtype.kind in "imM")):
        base, how = found
        yield Encoding(Stream.PATCHED, packed_page_bytes, width, how.parameter, base, how.shift)
    for row in rows[-3:]:
        if row <= _MAX_ROW_BYTES and _is_smooth(values, row // width):
            rows_per_page = max(page_bytes // row, min(_ROWS_PER_PAGE, _MAX_SMOOTH_PAGE_BYTES // row))
            yield Encoding(Stream.DIFFERENCES, rows_per_page * row, width, row // width)


def _row_bytes(shape: Shape, itemsize: int) -> list[int]:
    """The distances between neighbours along the last axes that are of one size throughout, and between elements."""
    rows = [itemsize]
    for size in reversed(shape or ()):
        if size is None:
            break
        if size > 1:
            rows.append(rows[-1] * size)
    return rows


def _is_smooth(values: Array, distance: int) -> bool:
    """Whether values at this distance are nearer to each other than those far apart are, or else mostly equal."""
    stride = len(values) // _SAMPLE_VALUES | 1
    here, there = values[distance::stride], values[: max(0, len(values) - distance) : stride]
    near, far = (np.abs((here - other).view(SIGNED[values.itemsize]).astype(float)) for other in (there, here[::-1]))
    return 3 * int(np.count_nonzero(near <= far)) > 2 * len(here)


def _holds_integers(dtype: DType) -> bool:
    return dtype.kind in "biumM" or "int" in dtype.name


def _packings(pairs: Array, dtype: DType) -> Iterator[tuple[int, int]]:
    """Codecs, each with its number of digits."""
    if _holds_integers(dtype):
        yield Stream.PACKED, 0
        steps = (pairs[:, 1] - pairs[:, 0]).view(SIGNED[pairs.itemsize])
        if 4 * min(np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)) < np.count_nonzero(steps):
            yield Stream.DELTAS, 0
        return
    yield Stream.EXPONENTS, 0
    if pairs.itemsize in MAX_DIGITS and (digits := _digits_of(pairs[::2, 1])) is not None:
        yield Stream.DECIMALS, digits


def _digits_of(values: Array) -> int | None:
    """The number of digits after the point that suits some floats best, if most of them are decimals."""
    width = values.itemsize
    floats, powers = values.view(f"f{width}"), _POWERS[width]
    with np.errstate(all="ignore"):
        scaled = np.rint(floats * powers)
        # With as many digits as a float has, every float is a decimal.
        is_decimal = (scaled / powers == floats) & (np.abs(scaled) < 2.0 ** (np.finfo(floats.dtype).nmant - 1))
    others = 1 - is_decimal.mean(axis=1)
    digits = int((np.arange(len(powers)) * _BITS_PER_DIGIT + others * (16 + 8 * width)).argmin())
    return digits if others[digits] < 0.6 else None


def _usual_range(lanes: Array, is_signed: bool) -> tuple[int, int]:
    """The base and the bits with which these lanes take least room, if the others become exceptions."""
    count, all_bits = len(lanes), 8 * lanes.itemsize
    ordered = np.sort(lanes.view(SIGNED[lanes.itemsize]) if is_signed else lanes).view(lanes.dtype)
    choices = []
    for left_out in (0, 2, count // 64, count // 16, count // 8, count // 4, count // 2):
        spans = ordered[count - 1 - left_out :] - ordered[: left_out + 1]
        first = int(spans.argmin())
        span = int(spans[first])
        choices.append((span.bit_length() + left_out / count * (16 + all_bits), first, span))
    _, first, span = min(choices)
    # The room to spare goes to each side by how far the values reach there from their middle.
    low, spare = int(ordered[first]), 2 ** span.bit_length() - 1 - span
    below = min(span, (int(ordered[count // 2]) - low) % 2**all_bits)
    return (low - spare * below // max(1, span)) % 2**all_bits, span.bit_length()


def _patching(values: Array, is_signed: bool) -> tuple[int, Patching] | None:
    """The start of the narrow range and the patches with which these values take least room, if patches help."""
    places = np.arange(0, len(values) - GROUP, len(values) // _SAMPLE_VALUES | 1)
    # Padding will be left out, so it has no say.
    is_padding = (values[places[:, None] + np.arange(0, GROUP, 4)] == values[places, None]).all(axis=1)
    values = values[places[~is_padding]]
    count, all_bits = len(values), 8 * values.itemsize
    if not count:
        return None
    ordered = np.sort(values.view(SIGNED[values.itemsize]) if is_signed else values)
    low, span = int(ordered[0]), int(ordered[-1]) - int(ordered[0])
    if not 8 < (bits := span.bit_length()) <= 32:
        return None
    offsets, choices = (ordered - ordered[0]).view(values.dtype).astype(np.int64), []
    for patch_bytes, shift in ((2, max(0, bits - 16)), (1, bits - 8), (1, min(bits - 7, all_bits - 8))):
        within = offsets.searchsorted(offsets + 2**shift) - np.arange(count)
        size = shift + 1 + 8 * patch_bytes * (1 - within.max() / count)
        choices.append((size, patch_bytes, shift, int(offsets[within.argmax()])))
    size, patch_bytes, shift, start = min(choices)
    if size * count >= bits * len(places):
        return None
    # A sample misses rare values, such as a tokenizer's special ids, so the patches reach down towards 0.
    spare = min(max(low, 0), (2 ** (shift + 8 * patch_bytes) - 1 - span) // 2)
    bias = min(-(-(start + spare) >> shift), 256**patch_bytes - 1)
    return (low + start) % 2**all_bits, Patching(shift, patch_bytes, bias)


class EncodingPlan(NamedTuple):
    """The way to store one tensor: its encoding, its byte planes and its dictionary."""

    raw_page_bytes: int
    encoding: Encoding = Encoding(Stream.RAW, 0)
    levels: Sequence[int | None] = (None,)  # For each stream. None leaves it raw.
    in_planes: bool = False
    dictionary: TrainedDictionary | None = None
    share: float = 1  # Of the sample's size, which this left.


def usual_page_bytes(block_bytes: int) -> int:
    """A read of part of a block wastes about a page of each stream, so the pages of a small block are small too."""
    return min(max(block_bytes // 32 // KIB * KIB, KIB), 4 * KIB)


def choose(tensor: RawTensor, level: int | None, page_bytes: int, trainer: DictionaryTrainer | None) -> EncodingPlan:
    raw, size = EncodingPlan(page_bytes), tensor.array.nbytes
    if level is None or size < _MIN_ENCODED_BYTES:
        return raw
    if tensor.holds == "sizes":
        # Any read of a block starts with all of these.
        return raw._replace(encoding=Encoding(Stream.PACKED, 8 * KIB, tensor.array.itemsize), levels=[level])
    data, effort_weight = dtypes.as_bytes(tensor.array), 1 if level < _THOROUGH_LEVEL else 0.1
    # Patches and phrases give up size for speed, but without the kernel they are no quicker than zstd.
    favours_speed = level == 1 and _kernels.compiled is not None
    best, cost = raw, 1.0
    if tensor.holds == "numbers":
        for encoding in _light_encodings(tensor, page_bytes, favours_speed):
            share = _share_left(_sample_pages(data, encoding.page_bytes, 128 * KIB), encoding)
            if (own_cost := share + effort_weight * _effort(encoding)) < cost:
                best, cost = raw._replace(encoding=encoding, levels=[level], share=share), own_cost
    if cost < 2 * _EFFORT[Stream.PACKED] * effort_weight:
        return best
    sample = _sample_pages(data, 4 * KIB, 32 * KIB)
    share, levels = _try_zstd(sample.tobytes(), tensor.array.itemsize, level)
    if best.encoding.codec == Stream.PATCHED:
        if _share_left(sample, best.encoding) <= _WORTH_PATCHES * share:
            return best
    elif share + effort_weight * (0.01 + min(_ZSTD_EFFORT, share / 2)) >= cost:
        return best
    wants_phrases = tensor.holds == "strings" and favours_speed
    if wants_phrases and trainer is not None and (plan := _with_phrases(raw, data, share, trainer)) is not None:
        return plan
    return _with_zstd(
        raw._replace(levels=levels, in_planes=len(levels) > 1, share=share), tensor, level, page_bytes, trainer
    )


def _share_left(sample: Array, encoding: Encoding, successors: "Array | None" = None) -> float:
    return len(encode_pages(sample, encoding, successors)[0]) / len(sample)


def _effort(encoding: Encoding) -> float:
    # Each value then waits for a near one, so the loop doesn't vectorise.
    is_serial = encoding.codec == Stream.DIFFERENCES and encoding.parameter < 16
    return _EFFORT[encoding.codec] + is_serial * 0.12 / encoding.width


def _try_zstd(sample: bytes, width: int, level: int) -> tuple[float, list[int | None]]:
    """The share of its size that zstd leaves, and the level for its one stream or for each of its byte planes.

    Planes suit measurements and counters; whole values suit data in which the same few recur.
    """
    planes = [sample[byte::width] for byte in range(width)] if 1 < width <= len(sample) // 64 else []
    whole, *sizes = map(len, zstd.PLAIN.compress_pages([sample, *planes], min(level, 3)))
    count = len(sample) // width
    is_packed = [size < _WORTHWHILE_IN_PLANE * count for size in sizes]
    in_planes = sum(size if packed else count for size, packed in zip(sizes, is_packed, strict=True))
    if not planes or in_planes >= WORTHWHILE * whole:
        return whole / len(sample), [level]
    return in_planes / len(sample), [level if packed else None for packed in is_packed]


def _with_phrases(
    plan: EncodingPlan, data: Array, zstd_share: float, trainer: DictionaryTrainer
) -> EncodingPlan | None:
    """They decode about four times as fast as zstd, but know only what the sample had, and no long repeats."""
    least, most = _PHRASE_SHARES[0], min(_PHRASE_SHARES[1], dictionaries.WORTH_THE_SPEED * zstd_share)
    if most < least or zstd_share * len(data) < _WORTH_A_DICTIONARY:
        return None
    if (dictionary := trainer.dictionary(Stream.PHRASES)) is None:
        return None
    sample = _sample_pages(data, dictionaries.PAGE_BYTES, 128 * KIB)
    share = _share_left(sample, dictionaries.IN_PHRASES, dictionary.successors)
    plan = plan._replace(encoding=dictionaries.IN_PHRASES, levels=[1], dictionary=dictionary, share=share)
    return plan if share <= most else None


def _with_zstd(
    plan: EncodingPlan, tensor: RawTensor, level: int, page_bytes: int, trainer: DictionaryTrainer | None
) -> EncodingPlan:
    """Pages grow with the elements, of which a read wants at least one."""
    stream_bytes = tensor.array.nbytes // len(plan.levels)
    for_elements = min(_MAX_ZSTD_PAGE_BYTES, stream_bytes // tensor.num_elements // 2 // KIB * KIB)
    if level >= _THOROUGH_LEVEL:
        return plan._replace(encoding=Encoding(Stream.ZSTD, 32 * page_bytes))
    wants_dictionary = (
        not plan.in_planes
        and for_elements <= 4 * dictionaries.PAGE_BYTES
        and plan.share * stream_bytes >= _WORTH_A_DICTIONARY
    )
    if wants_dictionary and trainer is not None and (dictionary := trainer.dictionary(Stream.ZSTD)) is not None:
        encoding = Encoding(Stream.ZSTD, max(for_elements, dictionaries.PAGE_BYTES))
        return plan._replace(encoding=encoding, levels=[dictionary.level], dictionary=dictionary)
    return plan._replace(encoding=Encoding(Stream.ZSTD, max(for_elements, page_bytes * (2 if plan.in_planes else 4))))
