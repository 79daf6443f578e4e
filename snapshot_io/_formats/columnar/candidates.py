"""The light encodings that are worth a try on a tensor of numbers, with parameters from a sample of its values."""

import math
from collections.abc import Iterator

import numpy as np

from snapshot_io._kernels.encoding import MAX_DIGITS, SIGNED, UNSIGNED, Encoding
from snapshot_io._kernels.packing import lanes_of
from snapshot_io._limits import KIB
from snapshot_io._proto.snapshot_pb2 import Stream
from snapshot_io._types.dtypes import Array, DType
from snapshot_io._types.specs import Shape

_SAMPLE_VALUES = 512
# The search for parameters would cost more than a smaller tensor does.
_MIN_STUDIED_VALUES = 128
_MAX_ROW_BYTES = 32 * KIB
# The first row of a page has nothing above it to differ from.
_ROWS_PER_PAGE = 64
_MAX_SMOOTH_PAGE_BYTES = 256 * KIB
_BITS_PER_DIGIT = math.log2(10)
_POWERS = {width: (10.0 ** np.arange(digits + 1)).astype(f"f{width}")[:, None] for width, digits in MAX_DIGITS.items()}


def sample_of(data: Array, page_bytes: int, size: int) -> Array:
    """Whole pages from all over some bytes, of about `size` in all."""
    pages, wanted = len(data) // page_bytes, max(1, size // page_bytes)
    if pages <= wanted:
        return data
    chosen = (2 * np.arange(wanted) + 1) * pages // (2 * wanted)
    return data[: pages * page_bytes].reshape(pages, page_bytes)[chosen].reshape(-1)


def light_encodings(data: Array, dtype: DType, element_shape: Shape, page_bytes: int) -> Iterator[Encoding]:
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    if width not in UNSIGNED:
        return
    values = data.view(UNSIGNED[width])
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
