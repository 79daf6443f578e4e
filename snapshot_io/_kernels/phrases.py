"""The Python twins of the encoding that stores text as 12-bit codes for its commonest phrases, and their tables.

A code below 256 is that byte, and any other is an earlier code's phrase with one more byte. So an encoder needs one
look-up for each byte, and a decoder one copy for each code. Both twins take pages of one length, as a matrix's rows.
"""

from collections import Counter
from itertools import pairwise

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base.allocator import mapped_zeros
from snapshot_io._base.errors import Malformed
from snapshot_io._kernels.encoding import Array, malformed_page

CODES = 4096
# A row of the encoder's table. At a power of two, the rows would compete for the same places in the processor's cache.
ROW = CODES + 160
MAX_LENGTH = 15
PADDING = CODES - 1  # No phrase has this code, so it stands for nothing.
# The encoder starts a new phrase after this many bytes, so that it can work on many stretches side by side.
_STRETCH = 256
_BYTES_AT_A_TIME = 64 * 1024


def successors_of_bytes() -> Array:
    """The encoder's table, as yet without phrases. By a byte and the code before it: their code, or else that byte."""
    successors = mapped_zeros(256 * ROW, np.uint16).reshape(256, ROW)
    successors[:] = np.arange(256, dtype=np.uint16)[:, None]
    return successors


def learn(sample: bytes, needed: int) -> tuple[bytes, Array]:
    """A dictionary for a text like the sample, and the encoder's table of it.

    The sample is encoded with the phrases so far, and one that a byte has followed `needed` times gets a longer one.
    """
    successors, added = successors_of_bytes(), np.empty(PADDING - 256, np.uint32)
    count = (_kernels.compiled.add_phrases if _kernels.compiled else _add_phrases)(sample, needed, successors, added)
    endings, parents = np.divmod(added[:count], ROW)
    return parents.astype("<u2").tobytes() + endings.astype(np.uint8).tobytes(), successors


def _add_phrases(sample: bytes, needed: int, successors: Array, added: Array) -> int:
    """Enter phrases in the table, list their places there in `added`, and count them."""
    table, times, lengths = successors.reshape(-1).data, Counter[int](), [1] * 256
    code = sample[0] if sample else 0
    for byte in sample[1:]:
        place = byte * ROW + code
        parent, code = code, table[place]
        if code < 256 and lengths[parent] < MAX_LENGTH and len(lengths) < PADDING:
            times[place] += 1
            if times[place] >= needed:
                table[place], added[len(lengths) - 256] = len(lengths), place
                lengths.append(lengths[parent] + 1)
    return len(lengths) - 256


def spellings_of(dictionary: bytes) -> Array:
    """The decoder's table: a row of 16 bytes for each code, with its phrase and, last, the length of that.

    A dictionary has the u16 code that each phrase extends, and then the byte that each adds.
    """
    count = len(dictionary) // 3
    parents, endings = np.frombuffer(dictionary, "<u2", count), np.frombuffer(dictionary[2 * count :], np.uint8)
    codes = np.arange(256, 256 + count)
    if len(endings) != count or 256 + count > PADDING or (parents >= codes).any():
        raise Malformed("a dictionary is no list of phrases")
    rows = np.zeros((CODES, MAX_LENGTH + 1), np.uint8)
    rows[:256, 0], rows[:256, -1] = np.arange(256), 1
    for length in range(1, MAX_LENGTH):
        own = np.flatnonzero(rows[:, -1].take(parents) == length)
        longer = rows.take(parents[own], axis=0)
        longer[:, length], longer[:, -1] = endings[own], length + 1
        rows[256 + own] = longer
    if not rows[codes, -1].all():
        raise Malformed("a dictionary has a phrase that is too long")
    return rows


def _codes_in(stored: Array) -> Array:
    """Every three bytes hold two."""
    triples = np.ndarray(len(stored) // 3, "<u4", np.append(stored, np.uint8(0)), strides=3).copy()
    return np.asarray(triples & 0xFFF | triples << 4 & 0xFFF0000).view("<u2").astype(np.intp)


def encode(values: Array, successors: Array) -> list[bytes]:
    states = values.astype(np.uint16)
    for at in range(1, _STRETCH):
        following = values[:, at::_STRETCH]
        states[:, at::_STRETCH] = successors[following, states[:, at - 1 : -1 : _STRETCH]]
    pages = []
    for row in states:
        codes = row[np.append(row[1:] < 256, True)].tolist()
        pairs = np.array(codes + [PADDING] * (len(codes) % 2), "<u4").reshape(-1, 2)
        pages.append((pairs[:, :1] | pairs[:, 1:] << 12).view(np.uint8)[:, :3].tobytes())
    return pages


def decode(stored: Array, bounds: list[int], values: Array, spellings: Array) -> None:
    """Fill the rows of `values` from the pages between consecutive `bounds`."""
    if any((stop - start) % 3 or start == stop for start, stop in pairwise(bounds)):
        raise malformed_page()
    step, all_lengths = max(1, _BYTES_AT_A_TIME // values.shape[1]), spellings[:, -1].astype(np.intp)
    in_text = np.arange(values[:step].size)
    for first in range(0, len(values), step):
        rows, cuts = values[first : first + step], np.array(bounds[first : first + step + 1])
        codes = _codes_in(stored[cuts[0] : cuts[-1]])
        lengths = all_lengths.take(codes)
        ends = lengths.cumsum()
        if ends[(cuts[1:] - cuts[0]) // 3 * 2 - 1].tolist() != list(range(rows.shape[1], rows.size + 1, rows.shape[1])):
            raise malformed_page()
        # A byte's place in the table is its place in the text, plus a distance that is the same throughout its phrase.
        places = (codes * (MAX_LENGTH + 1) + lengths - ends).repeat(lengths)
        places += in_text[: rows.size]
        spellings.reshape(-1).take(places, out=rows.reshape(-1), mode="clip")
