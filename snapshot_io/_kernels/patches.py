"""The Python twins of the encoding for integers of which many lie in one narrow range, as a tokenizer's ids do.

Groups of values that only repeat the one before them, such as padding, are left out. Each of the other values is moved
into the narrow range and bit-packed. A bitmap marks those that had to move, and a patch of one or two bytes says how
far. Both functions take pages of one length, as the rows of a matrix.
"""

import numpy as np

from snapshot_io._kernels import packing
from snapshot_io._kernels.encoding import UNSIGNED, Array, Encoding, Patching, malformed_page, stretches
from snapshot_io._proto.snapshot_pb2 import Stream

GROUP = 32


def _bitmap_bytes(count: int) -> int:
    return (count + 63) // 64 * 8


def _bitmap(marks: Array) -> bytes:
    return np.packbits(marks, bitorder="little").tobytes().ljust(_bitmap_bytes(len(marks)), b"\0")


def _marks_at(stored: Array, starts: Array, stops: Array, count: int) -> tuple[Array, Array]:
    """A row of bools from the bitmap at each of some starts, and where the bitmaps end."""
    size = _bitmap_bytes(count)
    if (stops - starts).min() < size:
        raise malformed_page()
    marks = np.unpackbits(stretches(stored, starts, size), axis=1, bitorder="little").view(bool)
    if marks[:, count:].any():
        raise malformed_page()
    return marks[:, :count], starts + size


def _groups(values: Array) -> Array:
    """A view of each row's whole groups."""
    pages, count = values.shape
    return values[:, : count - count % GROUP].reshape(pages, count // GROUP, GROUP)


def encode(values: Array, encoding: Encoding) -> list[bytes]:
    is_same, is_kept = np.zeros(values.shape, bool), np.ones(values.shape, bool)
    is_same[:, 1:] = values[:, 1:] == values[:, :-1]
    repeats = np.asarray(_groups(is_same).all(axis=2))
    _groups(is_kept)[repeats] = False
    rows = zip(values, repeats, is_kept, strict=True)
    return [_bitmap(own) + _patched(row[kept], encoding) for row, own, kept in rows]


def _patched(values: Array, encoding: Encoding) -> bytes:
    shift, patch_bytes, bias = Patching.of(encoding.parameter)
    floor = values.dtype.type((encoding.usual_base - (bias << shift)) % 256**encoding.width)
    patches = (values - floor) >> shift
    # What no patch reaches is left to the packing.
    marks = (patches != bias) & (patches <= 256**patch_bytes - 1)
    moved = np.where(marks, values - ((patches - bias) << shift), values)
    (packed,) = packing.encode(moved[None], encoding._replace(codec=Stream.PACKED))
    return b"".join([_bitmap(marks), patches[marks].astype(UNSIGNED[patch_bytes]).data, packed])


def decode(stored: Array, bounds: list[int], values: Array, encoding: Encoding) -> None:
    """Fill the rows of `values` from the pages between consecutive `bounds`."""
    count, stops = values.shape[1], np.array(bounds[1:])
    repeats, starts = _marks_at(stored, np.array(bounds[:-1]), stops, count // GROUP)
    if repeats[:, :1].any():
        raise malformed_page()
    if not repeats.any():
        return _unpatch(stored, starts, stops, values, encoding)
    groups, dropped, rest = _groups(values), repeats.sum(axis=1), count % GROUP
    for own in set(dropped.tolist()):
        pages = np.flatnonzero(dropped == own)
        kept = np.empty((len(pages), count - GROUP * own), values.dtype)
        _unpatch(stored, starts[pages], stops[pages], kept, encoding)
        groups[~repeats & (dropped == own)[:, None]] = _groups(kept).reshape(-1, GROUP)
        values[pages, count - rest :] = kept[:, kept.shape[1] - rest :]
    last_kept = np.maximum.accumulate(~repeats * np.arange(count // GROUP), axis=1)
    groups[repeats] = groups[repeats.nonzero()[0], last_kept[repeats], -1:]


def _unpatch(stored: Array, starts: Array, stops: Array, values: Array, encoding: Encoding) -> None:
    shift, patch_bytes, bias = Patching.of(encoding.parameter)
    marks, starts = _marks_at(stored, starts, stops, values.shape[1])
    places = np.flatnonzero(marks)
    cuts = starts + patch_bytes * np.diff(places.searchsorted(np.arange(0, values.size + 1, values.shape[1])))
    if (cuts > stops).any():
        raise malformed_page()
    bounds = [0, *(stops - cuts).cumsum().tolist()]
    packing.decode(_joined(stored, cuts, stops), bounds, values, encoding._replace(codec=Stream.PACKED))
    moves = _joined(stored, starts, cuts).view(UNSIGNED[patch_bytes]).astype(values.dtype)
    moves -= bias
    moves <<= shift
    np.add.at(values.reshape(-1), places, moves)


def _joined(stored: Array, starts: Array, stops: Array) -> Array:
    view, ranges = stored.data, zip(starts.tolist(), stops.tolist(), strict=True)
    return np.frombuffer(b"".join([view[start:stop] for start, stop in ranges]), np.uint8)
