"""The Python twins of the four encodings that bit-pack a page's values as offsets from a base.

What is packed is a value's lane: the value itself, its step from the one before, its decimal digits, or its bits with
the sign moved to the end. Both functions take pages of one length, as the rows of a matrix.
"""

import numpy as np

from snapshot_io._kernels.encoding import SIGNED, UNSIGNED, Array, Encoding, bit_lengths, malformed_page, stretches
from snapshot_io._proto.snapshot_pb2 import Stream

_PARTS = (4, 2, 1)
_EACH_BYTE = 0x0101010101010101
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
    is_odd = _from_decimals(lanes, digits) != values
    # Another value's lane, so that they don't widen the range.
    usual = np.where(is_odd.all(axis=1), values.dtype.type(0), lanes[np.arange(len(lanes)), is_odd.argmin(axis=1)])
    np.copyto(lanes, usual[:, None], where=is_odd)
    return lanes, is_odd


def _from_decimals(lanes: Array, digits: int) -> Array:
    floats = lanes.view(SIGNED[lanes.itemsize]).astype(f"<f{lanes.itemsize}")
    floats /= floats.dtype.type(10.0**digits)
    return floats.view(lanes.dtype)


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
            fields = (top[:, : size // part] & np.uint64(_EACH_BYTE * (2**part - 1))).reshape(pages, 8 // part, -1)
            fields <<= _SHIFTS[part]
            packed[:, at : at + size] = np.bitwise_or.reduce(fields, axis=1).view(np.uint8)
            top >>= np.uint64(part)
            at += size
    return packed


_SHIFTS = {part: np.arange(0, 8, part, dtype=np.uint64)[:, None] for part in _PARTS}
_MASKS = {part: np.uint64(_EACH_BYTE * (2**part - 1)) for part in _PARTS}


def decode(stored: Array, bounds: list[int], count: int, encoding: Encoding) -> Array:
    """The pages between consecutive `bounds`, each of `count` values."""
    codec, _, width, digits, _, _ = encoding
    dtype, data = UNSIGNED[width], stored.data
    head = 3 + width * (2 if codec == Stream.DELTAS else 1)
    sizes: dict[int, int] = {}
    by_bits: dict[int, list[int]] = {}
    odd_pages, odd_counts, positions, exceptions = [], [], [], []
    for page in range(len(bounds) - 1):
        start, stop = bounds[page], bounds[page + 1]
        if stop - start < head or (bits := data[start]) > 8 * width:
            raise malformed_page()
        if bits not in sizes:
            sizes[bits], by_bits[bits] = head + int(_packed_bytes(count, bits)), []
        by_bits[bits].append(page)
        odd, end = data[start + 1] | data[start + 2] << 8, start + sizes[bits]
        if stop != end + odd * (2 + width):
            raise malformed_page()
        if odd:
            odd_pages.append(page * count)
            odd_counts.append(odd)
            positions.append(data[end : end + 2 * odd])
            exceptions.append(data[end + 2 * odd : stop])
    starts = np.array(bounds[:-1])
    heads = stretches(stored, starts + 3, head - 3).view(dtype)
    if len(by_bits) == 1:
        values = _unpack(stretches(stored, starts + head, sizes[bits] - head), bits, count, dtype)
    else:
        values = np.empty((len(starts), count), dtype)
        for bits, pages in by_bits.items():
            values[pages] = _unpack(stretches(stored, starts[pages] + head, sizes[bits] - head), bits, count, dtype)
    values += heads[:, :1]
    if codec == Stream.EXPONENTS:
        signs = values << (8 * width - 1)
        values >>= 1
        values |= signs
    elif codec == Stream.DECIMALS:
        values = _from_decimals(values, digits)
    if odd_pages:
        within = np.frombuffer(b"".join(positions), _POSITION)
        places = np.repeat(odd_pages, odd_counts) + within
        if within.max() >= count or (places[1:] <= places[:-1]).any():
            raise malformed_page()
        values.reshape(-1)[places] = np.frombuffer(b"".join(exceptions), dtype)
    if codec == Stream.DELTAS:
        values[:, 0] = heads[:, 1]
        values.cumsum(axis=1, dtype=dtype, out=values)
    return values


def _unpack(packed: Array, bits: int, count: int, dtype: "np.dtype[np.unsignedinteger]") -> Array:
    pages, at = len(packed), bits // 8 * count
    planes = [packed[:, start : start + count] for start in range(0, at, count)]
    top, low = None, 0
    for part in _PARTS:
        if bits & part:
            size = int(_part_bytes(count, part))
            fields = packed[:, None, at : at + size].view(np.uint64) >> _SHIFTS[part]
            fields &= _MASKS[part]
            if top is None:
                top = fields.reshape(pages, -1).view(np.uint8)[:, :count]
            else:
                fields <<= np.uint64(low)
                top |= fields.reshape(pages, -1).view(np.uint8)[:, :count]
            at, low = at + size, low + part
    if top is not None:
        planes.append(top)
    if not planes:
        return np.zeros((pages, count), dtype)
    # Widening places the first plane and zeroes the others in one vectorised pass.
    values: Array = planes[0].astype(dtype)
    for number in range(1, len(planes)):
        values.view(np.uint8)[:, number :: dtype.itemsize] = planes[number]
    return values
