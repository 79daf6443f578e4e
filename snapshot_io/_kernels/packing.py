"""The Python twins of the four encodings that bit-pack a page's values as offsets from a base.

What is packed is a value's lane: the value itself, its step from the one before, its decimal digits, or its bits with
the sign moved to the end. Both functions take pages of one length, as the rows of a matrix.
"""

import operator
from functools import lru_cache

import numpy as np

from snapshot_io._kernels.encoding import SIGNED, Array, Encoding, bit_lengths, malformed_page, stretches
from snapshot_io._proto.snapshot_pb2 import Stream

_PARTS = (4, 2, 1)
_SHIFTS = {part: np.arange(0, 8, part, dtype=np.uint64)[:, None] for part in _PARTS}
_MASKS = {part: np.uint64(0x0101010101010101 * (2**part - 1)) for part in _PARTS}
_POSITION = np.dtype("<u2")


def lanes_of(values: Array, codec: int, digits: int) -> "tuple[Array, Array | None]":
    """The lanes of rows of unsigned values, and which of the values have none, if that can happen."""
    width = values.itemsize
    if codec == Stream.DELTAS:
        lanes = np.zeros_like(values)
        np.subtract(values[:, 1:], values[:, :-1], out=lanes[:, 1:])
        lanes[:, 0] = lanes[:, min(1, lanes.shape[1] - 1)]
        return lanes, None
    if codec == Stream.EXPONENTS:
        return values << 1 | values >> (8 * width - 1), None
    if codec != Stream.DECIMALS:
        return values, None
    floats = values.view(f"<f{width}")
    # Adding this rounds to an integer, which is then in the sum's last bits. Any larger value fails the check.
    rounder = np.array(3 << (np.finfo(floats.dtype).nmant - 1), floats.dtype)
    with np.errstate(all="ignore"):
        lanes = (floats * floats.dtype.type(10.0**digits) + rounder).view(values.dtype)
    lanes -= rounder.view(values.dtype)
    is_odd = _from_decimals(lanes, digits, np.empty_like(lanes)) != values
    # Another value's lane, so that they don't widen the range.
    usual = np.where(is_odd.all(axis=1), values.dtype.type(0), lanes[np.arange(len(lanes)), is_odd.argmin(axis=1)])
    np.copyto(lanes, usual[:, None], where=is_odd)
    return lanes, is_odd


def _from_decimals(lanes: Array, digits: int, out: Array) -> Array:
    floats = lanes.view(SIGNED[lanes.itemsize]).astype(f"<f{lanes.itemsize}")
    np.divide(floats, floats.dtype.type(10.0**digits), out=out.view(floats.dtype))
    return out


def _part_bytes(count: int, bits: "int | Array") -> "int | Array":
    return (count * bits + 63) // 64 * 8


def _packed_bytes(count: int, bits: "int | Array") -> "int | Array":
    return (
        bits // 8 * count + _part_bytes(count, bits & 4) + _part_bytes(count, bits & 2) + _part_bytes(count, bits & 1)
    )


def encode(values: Array, encoding: Encoding) -> list[bytes]:
    count, width = values.shape[1], encoding.width
    lanes, is_odd = lanes_of(values, encoding.codec, encoding.parameter)
    # Distances from one of the values have the same range whether those are signed or not.
    distances = (lanes - lanes[:, :1]).view(SIGNED[width])
    low, high = distances.min(axis=1).view(lanes.dtype), distances.max(axis=1).view(lanes.dtype)
    bases, bits = lanes[:, 0] + low, bit_lengths(high - low)
    if encoding.usual_bits < bits.max():
        usual_base = lanes.dtype.type(encoding.usual_base)
        is_outside = lanes - usual_base >= lanes.dtype.type(1 << encoding.usual_bits)
        if is_odd is not None:
            is_outside &= ~is_odd
        outside = np.bincount(np.flatnonzero(is_outside) // count, minlength=len(lanes))
        is_usual = _packed_bytes(count, encoding.usual_bits) + outside * (2 + width) < _packed_bytes(count, bits)
        is_usual &= encoding.usual_bits < bits
        bases[is_usual], bits[is_usual] = usual_base, encoding.usual_bits
        is_outside[~is_usual] = False
        is_odd = is_outside if is_odd is None else is_odd | is_outside
    odd = np.empty(0, int) if is_odd is None else np.flatnonzero(is_odd)
    bounds = odd.searchsorted(np.arange(len(lanes) + 1) * count)
    positions = (odd % count).astype(_POSITION).data
    exceptions = (lanes if encoding.codec == Stream.DELTAS else values).reshape(-1)[odd].data
    heads = [bits.astype(np.uint8), np.diff(bounds).astype(_POSITION), bases]
    if encoding.codec == Stream.DELTAS:
        heads.append(values[:, 0].copy())
    head = np.concatenate([field[:, None].view(np.uint8) for field in heads], axis=1)
    offsets, cuts = lanes - bases[:, None], bounds.tolist()
    pages = [b""] * len(lanes)
    for own_bits in set(bits.tolist()):
        chosen = np.flatnonzero(bits == own_bits)
        packed = _pack(offsets if len(chosen) == len(lanes) else offsets[chosen], own_bits, head[chosen])
        for page, row in zip(chosen.tolist(), packed, strict=True):
            own = slice(cuts[page], cuts[page + 1])
            pages[page] = b"".join([row, positions[own], exceptions[own]])
    return pages


def _pack(offsets: Array, bits: int, heads: Array) -> Array:
    pages, count = offsets.shape
    planes = offsets[:, :, None].view(np.uint8)
    at = heads.shape[1]
    packed = np.empty((pages, at + _packed_bytes(count, bits)), np.uint8)
    packed[:, :at] = heads
    for plane in range(bits // 8):
        packed[:, at : at + count] = planes[:, :, plane]
        at += count
    if bits % 8:
        top = np.zeros((pages, (count + 63) // 64 * 64), np.uint8)
        top[:, :count] = planes[:, :, bits // 8]
        # Shifting a word shifts eight values.
        top = top.view(np.uint64)
        for part in (part for part in _PARTS if bits & part):
            size = int(_part_bytes(count, part))
            fields = (top[:, : size // part] & _MASKS[part]).reshape(pages, 8 // part, -1)
            fields <<= _SHIFTS[part]
            packed[:, at : at + size] = np.bitwise_or.reduce(fields, axis=1).view(np.uint8)
            top >>= np.uint64(part)
            at += size
    return packed


def decode(stored: Array, bounds: list[int], values: Array, encoding: Encoding) -> None:
    """Fill the rows of `values` from the pages between consecutive `bounds`."""
    codec, _, width, digits, _, _ = encoding
    count, head = values.shape[1], 3 + width * (2 if codec == Stream.DELTAS else 1)
    if min(map(operator.sub, bounds[1:], bounds)) < head:
        raise malformed_page()
    cuts, sizes = np.array(bounds[:-1]), _sizes_by_bits(count, width)
    heads, starts = stretches(stored, cuts, head), cuts + head
    all_bits, odd_counts = heads[:, 0], heads[:, 1:3].view(_POSITION)[:, 0].astype(int)
    ends = starts + sizes[all_bits]
    if (ends + odd_counts * (2 + width)).tolist() != bounds[1:]:
        raise malformed_page()
    listed_bits = all_bits.tobytes()
    *others, usual = sorted(set(listed_bits), key=listed_bits.count)
    # Most pages have the same number of bits. One of those stands in for the others at first, which spares a copy.
    usual_starts = np.where(all_bits == usual, starts, starts[all_bits == usual][0]) if others else starts
    _unpack(stretches(stored, usual_starts, int(sizes[usual])), usual, values)
    for bits in others:
        pages = np.flatnonzero(all_bits == bits)
        values[pages] = _unpack(stretches(stored, starts[pages], int(sizes[bits])), bits, values[pages])
    firsts = heads[:, 3:].copy().view(values.dtype)
    values += firsts[:, :1]
    if codec == Stream.EXPONENTS:
        signs = values << (8 * width - 1)
        values >>= 1
        values |= signs
    elif codec == Stream.DECIMALS:
        _from_decimals(values, digits, values)
    if np.count_nonzero(odd_counts):
        _put_exceptions(stored, ends, odd_counts, values)
    if codec == Stream.DELTAS:
        values[:, 0] = firsts[:, 1]
        values.cumsum(axis=1, dtype=values.dtype, out=values)


@lru_cache(256)
def _sizes_by_bits(count: int, width: int) -> Array:
    """With too many bits, no page has the right size."""
    bits = np.arange(256)
    return np.where(bits <= 8 * width, _packed_bytes(count, bits), 2**40)


def _put_exceptions(stored: Array, starts: Array, counts: Array, values: Array) -> None:
    pages = np.arange(len(counts)).repeat(counts)
    numbers = np.arange(len(pages)) - (counts.cumsum() - counts)[pages]
    within = stretches(stored, starts[pages] + 2 * numbers, 2).view(_POSITION)[:, 0]
    places = pages * values.shape[1] + within
    if within.max() >= values.shape[1] or (places[1:] <= places[:-1]).any():
        raise malformed_page()
    exceptions = stretches(stored, (starts + 2 * counts)[pages] + values.itemsize * numbers, values.itemsize)
    values.reshape(-1)[places] = exceptions.view(values.dtype)[:, 0]


def _unpack(packed: Array, bits: int, values: Array) -> Array:
    count = values.shape[1]
    at = bits // 8 * count
    planes = [packed[:, start : start + count] for start in range(0, at, count)]
    top, low = None, 0
    for part in _PARTS:
        if bits & part:
            size = int(_part_bytes(count, part))
            words = np.ascontiguousarray(packed[:, at : at + size]).view(np.uint64)
            # With the shifts outermost, each is one long loop.
            fields = words.reshape(-1) >> _SHIFTS[part]
            fields &= _MASKS[part]
            if low:
                fields <<= np.uint64(low)
            own = fields.view(f"V{size}").T.copy().view(np.uint8)[:, :count]
            top = own if top is None else np.bitwise_or(top, own, out=top)
            at, low = at + size, low + part
    if top is not None:
        planes.append(top)
    # Widening places the first plane and zeroes the others in one vectorised pass.
    values[:] = planes[0] if planes else 0
    for number in range(1, len(planes)):
        values.view(np.uint8)[:, number :: values.itemsize] = planes[number]
    return values
