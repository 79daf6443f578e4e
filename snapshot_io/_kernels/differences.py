"""The Python twins of the encoding for smooth arrays. Both functions take pages of one length, as a matrix's rows.

Each value becomes its difference from the one a fixed distance before it, such as the pixel above. Eight differences
at a time then take only as many bits as the largest of them needs.
"""

import operator
from itertools import pairwise

import numpy as np

from snapshot_io._kernels.encoding import SIGNED, Array, Encoding, malformed_page, stretches

_MASKS = np.array([256**length - 1 for length in range(9)], np.uint64)
_WORDS_AT_A_TIME = 16_384
_STEPS = [
    (np.uint64(shift), np.uint64(mask))
    for shift, mask in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0))
]


def _transpose_bits(words: Array) -> None:
    """Swap bit j of byte i with bit i of byte j, so that eight small bytes make a word that ends in zero bytes."""
    moved = np.empty_like(words)
    for shift, mask in _STEPS:
        np.right_shift(words, shift, out=moved)
        moved ^= words
        moved &= mask
        moved *= (np.uint64(1) << shift) + np.uint64(1)  # Both bits of each pair that differs.
        words ^= moved


def encode(values: Array, encoding: Encoding) -> list[bytes]:
    (pages, count), width, distance = values.shape, encoding.width, encoding.parameter
    steps = np.zeros((pages, (count + 15) // 16 * 16), values.dtype)
    steps[:, :count] = values
    steps[:, distance:count] -= values[:, : max(0, count - distance)]
    # Zigzag: 0, -1, 1, -2 become 0, 1, 2, 3.
    signs = np.negative((steps.view(SIGNED[width]) < 0).view(np.uint8), dtype=steps.dtype)
    steps += steps
    steps ^= signs
    groups = np.ascontiguousarray(steps.view(np.uint8).reshape(-1, 8, width).transpose(0, 2, 1))
    words = groups.reshape(pages, -1).view(np.uint64)
    _transpose_bits(words)
    lengths = np.zeros(words.shape, np.uint8)
    for mask in _MASKS[:-1]:
        lengths += (words > mask).view(np.uint8)
    is_kept = (_MASKS & np.uint64(0x0101010101010101)).take(lengths).view(bool)
    kept = words.view(np.uint8).reshape(-1).compress(is_kept.reshape(-1)).data
    pairs = lengths[:, ::2] | lengths[:, 1::2] << 4
    ends = lengths.sum(axis=1, dtype=int).cumsum().tolist()
    return [b"".join([pair, kept[start:stop]]) for pair, start, stop in zip(pairs, [0, *ends], ends, strict=False)]


def decode(stored: Array, bounds: list[int], values: Array, encoding: Encoding) -> None:
    """Fill the rows of `values` from the pages between consecutive `bounds`."""
    (pages, count), width = values.shape, encoding.width
    head = (count + 15) // 16 * width
    if min(map(operator.sub, bounds[1:], bounds)) < head:
        raise malformed_page()
    cuts = np.array(bounds) - bounds[0]
    # Each word is read with the bytes before it, which a shift then drops. The first may have too few before it.
    stored = np.concatenate([np.zeros(8, np.uint8), stored[bounds[0] : bounds[-1]]])
    pairs = stretches(stored, cuts[:-1] + 8, head).astype("<u2")
    lengths = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    ends = lengths.astype(np.intp)
    ends[:, 0] += cuts[:-1] + head
    ends.cumsum(axis=1, out=ends)
    if lengths.max() > 8 or ends[:, -1].tolist() != cuts[1:].tolist():
        raise malformed_page()
    words = _words_at(stored, ends)
    words >>= (64 - 8 * lengths).astype(np.uint64)
    _transpose_bits(words)
    groups = np.ascontiguousarray(words.view(np.uint8).reshape(-1, width, 8).transpose(0, 2, 1))
    steps = groups.reshape(pages, -1).view(values.dtype)
    signs = np.negative(steps & 1)
    _halve(steps)
    np.bitwise_xor(steps[:, :count], signs[:, :count], out=values)
    _add_up_rows(values, encoding.parameter)


def _words_at(data: Array, starts: Array) -> Array:
    """numpy picks only aligned words quickly, so the word at every byte is copied, a cache's worth at a time."""
    everywhere = np.ndarray(len(data) - 7, np.uint64, data, strides=1)
    words, step = np.empty(starts.shape, np.uint64), max(1, _WORDS_AT_A_TIME // starts.shape[1])
    for first in range(0, len(starts), step):
        own = starts[first : first + step]
        everywhere[own[0, 0] : own[-1, -1] + 1].copy().take(
            own - own[0, 0], out=words[first : first + step], mode="clip"
        )
    return words


def _add_up_rows(values: Array, distance: int) -> None:
    """A running sum over the rows of each page. numpy's own is slow across long rows."""
    count = values.shape[1]
    if distance < 16:
        for first in range(distance):
            values[:, first::distance].cumsum(axis=1, dtype=values.dtype, out=values[:, first::distance])
        return
    whole = count - count % distance
    rows = values[:, :whole].view(f"V{distance * values.itemsize}")
    # With the same row of all pages side by side, each sum is one long loop.
    by_row = rows.T.copy()
    for above, own in pairwise(by_row.view(values.dtype)):
        own += above
    rows[:] = by_row.T
    if whole:
        values[:, whole:] += values[:, whole - distance : count - distance]


def _halve(values: Array) -> None:
    """numpy shifts words several times faster than it shifts narrow values."""
    words = values.view(np.uint64)
    words >>= np.uint64(1)
    values &= values.dtype.type(2 ** (8 * values.itemsize - 1) - 1)
