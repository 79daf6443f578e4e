"""The Python twins of the encoding for smooth arrays. Both functions take pages of one length, as a matrix's rows.

Each value becomes its difference from the one a fixed distance before it, such as the pixel above. Eight differences
at a time then take only as many bits as the largest of them needs.
"""

import numpy as np

from snapshot_io._kernels.encoding import SIGNED, UNSIGNED, Array, Encoding, malformed_page, stretches

_MASKS = np.array([256**length - 1 for length in range(9)], np.uint64)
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
        words ^= moved
        moved <<= shift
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


def decode(stored: Array, bounds: list[int], count: int, encoding: Encoding) -> Array:
    """The pages between consecutive `bounds`, each of `count` values."""
    width, distance, dtype = encoding.width, encoding.parameter, UNSIGNED[encoding.width]
    cuts = np.array(bounds) - bounds[0]
    pages, head = len(bounds) - 1, (count + 15) // 16 * width
    if (cuts[1:] - cuts[:-1]).min() < head:
        raise malformed_page()
    # The last word is read as eight bytes too.
    stored = np.concatenate([stored[bounds[0] : bounds[-1]], np.zeros(8, np.uint8)])
    pairs = stretches(stored, cuts[:-1], head).astype("<u2")
    lengths = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    places = np.empty(lengths.shape, np.intp)
    places[:, 0], places[:, 1:] = cuts[:-1] + head, lengths[:, :-1]
    places.cumsum(axis=1, out=places)
    if lengths.max() > 8 or (places[:, -1] + lengths[:, -1] != cuts[1:]).any():
        raise malformed_page()
    words = np.ndarray(len(stored) - 7, "V8", stored, strides=1)[places].view(np.uint64)
    words &= _MASKS.take(lengths)
    _transpose_bits(words)
    groups = np.ascontiguousarray(words.view(np.uint8).reshape(-1, width, 8).transpose(0, 2, 1))
    values = groups.reshape(pages, -1).view(dtype)
    signs = np.negative(values & 1)
    _halve(values)
    values ^= signs
    values = values[:, :count]
    if count <= 64 * distance:
        for start in range(distance, count, distance):
            values[:, start : start + distance] += values[:, start - distance : min(start, count - distance)]
    else:
        for first in range(distance):
            values[:, first::distance].cumsum(axis=1, dtype=dtype, out=values[:, first::distance])
    return values


def _halve(values: Array) -> None:
    """numpy shifts words several times faster than it shifts narrow values."""
    words = values.view(np.uint64)
    words >>= np.uint64(1)
    values &= values.dtype.type(2 ** (8 * values.itemsize - 1) - 1)
