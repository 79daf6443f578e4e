"""From flat features to the bytes of Examples, SequenceExamples and records."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from snapshot_io._codecs.checksum import checksum_of
from snapshot_io._codecs.wire import field_start
from snapshot_io._formats.tensorflow.records import TRAILER_BYTES, mask, record_header
from snapshot_io._interchange.tfrecord.examples import BYTES_LIST, FLOAT_LIST, kind_of
from snapshot_io._interchange.tfrecord.flattening import Flat
from snapshot_io._types import dtypes
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import INT64, STR, UINT8, Array

_field_start = lru_cache(1 << 14)(field_start)
_record_header = lru_cache(1 << 14)(record_header)


class Lossy(Exception):
    """A value in that row would not be read back as it is. `needs_rounding` if rounding is all that it lacks."""

    def __init__(self, flat: Flat, index: int, reason: str, needs_rounding: bool = False) -> None:
        super().__init__(f"the feature {flat.name!r} has {flat.values.item(index)!r:.80}, {reason}")
        self.row = int(np.cumsum(flat.counts).searchsorted(index, "right"))
        self.needs_rounding = needs_rounding


def in_field(number: int, contents: Sequence[bytes]) -> list[bytes]:
    return [_field_start(number, len(content)) + content for content in contents]


def joined_in_groups(pieces: Sequence[bytes], lengths: Array) -> list[bytes]:
    return [b"".join(pieces[start:stop]) for start, stop in pairwise(offsets_of(lengths).tolist())]


def features_of(flat: Flat, round_floats: bool) -> list[bytes]:
    """A Feature for each row. That of a row which lacks it has no kind."""
    kind = kind_of(flat.dtype)
    if kind == BYTES_LIST:
        lists = joined_in_groups(in_field(1, _strings(flat)), flat.counts)
    else:
        if kind == FLOAT_LIST:
            data, bounds = _floats(flat, round_floats).tobytes(), 4 * offsets_of(flat.counts)
        else:
            data, sizes = _varints(_integers(flat))
            bounds = offsets_of(sizes)[offsets_of(flat.counts)]
        lists = [_field_start(1, b - a) + data[a:b] if a < b else b"" for a, b in pairwise(bounds.tolist())]
    features = in_field(kind >> 3, lists)
    for row in np.flatnonzero(~flat.present).tolist():
        features[row] = b""
    return features


def entries_of(name: str, values: Sequence[bytes], present: Array) -> list[bytes]:
    """For each row the entry of a map, or nothing."""
    (key,) = in_field(1, [name.encode()])
    entries = in_field(1, [key + _field_start(2, len(value)) + value for value in values])
    for row in np.flatnonzero(~present).tolist():
        entries[row] = b""
    return entries


def framed(payloads: Sequence[bytes]) -> bytes:
    pieces = []
    for payload in payloads:
        pieces += [_record_header(len(payload)), payload, mask(checksum_of(payload)).to_bytes(TRAILER_BYTES, "little")]
    return b"".join(pieces)


def _strings(flat: Flat) -> list[bytes]:
    if flat.dtype != STR:
        return list(flat.values)
    strings = []
    for index, text in enumerate(flat.values):
        try:
            strings.append(text.encode("utf-8", "surrogateescape"))
        except UnicodeEncodeError:
            raise Lossy(flat, index, "which has half of a surrogate pair, and so is no UTF-8") from None
    return strings


def _floats(flat: Flat, round_floats: bool) -> Array:
    values = dtypes.in_numpy_dtype(flat.values)
    with np.errstate(all="ignore"):
        floats = values.astype("<f4")
        is_same = (floats == values) | np.isnan(values)
    if not is_same.all():
        if (is_too_large := np.isinf(floats) & ~is_same).any():
            raise Lossy(flat, int(is_too_large.argmax()), "which is outside the range of an Example's float32")
        if not round_floats:
            raise Lossy(flat, int(is_same.argmin()), "which an Example's float32 doesn't hold exactly", True)
    return floats


def _integers(flat: Flat) -> Array:
    integers = flat.values.astype(INT64, copy=False)
    if flat.dtype == np.uint64 and (integers < 0).any():
        raise Lossy(flat, int((integers < 0).argmax()), "which is too large for an Example's int64")
    return integers


def _varints(integers: Array) -> tuple[bytes, Array]:
    """All their bytes, and how many each has."""
    left = integers.astype(np.uint64)
    width = max(1, -(-int(left.max(initial=0)).bit_length() // 7))
    table, is_used = np.empty((len(left), width), UINT8), np.ones((len(left), width + 1), bool)
    for place in range(width):
        is_used[:, place + 1] = goes_on = left > 127
        table[:, place] = left.astype(UINT8) | goes_on * np.uint8(128)
        left >>= np.uint64(7)
    return table[is_used[:, :width]].tobytes(), is_used[:, :width].sum(axis=1)
