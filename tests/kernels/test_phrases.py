"""Text as codes for phrases: exact on any bytes, and the same in the extension as in its twins."""

import struct
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._formats.columnar.dictionaries import IN_PHRASES, DictionaryTrainer, dictionary_from
from snapshot_io._kernels.pages import decode_pages, encode_pages
from snapshot_io._kernels.phrases import learn, spellings_of
from snapshot_io._proto.snapshot_pb2 import Stream
from tests.kernels.test_pages import needs_kernels, on_both_paths
from tests.support.varied import prose

TEXT = "".join(text + "a" * 40 for text in prose(500)).encode()
LEARNED = DictionaryTrainer(TEXT, 1).dictionary(Stream.PHRASES)
SPELLINGS = dictionary_from(LEARNED.stored).spellings

pieces = st.binary(max_size=30) | st.builds(
    lambda start, size: TEXT[-start:][:size], st.integers(1, 30_000), st.integers(1, 3000)
)
texts = st.lists(pieces, max_size=4).map(b"".join).filter(len)
encodings = st.sampled_from([31, 255, 256, 257, 4096, 16384]).map(lambda size: IN_PHRASES._replace(page_bytes=size))


def encoded(text, encoding):
    stored, sizes = on_both_paths(encode_pages, np.frombuffer(text, np.uint8), encoding, LEARNED.successors)
    return stored, list(accumulate(np.frombuffer(sizes, np.uint32).tolist(), initial=0))


@given(texts, encodings)
def test_both_paths_store_the_same_bytes_and_read_them_exactly(text, encoding):
    assert on_both_paths(decode_pages, *encoded(text, encoding), len(text), encoding, SPELLINGS) == [text]


@pytest.mark.parametrize("needed", [0, 1, 3, 255])
@pytest.mark.parametrize("sample", [b"", b"a", b"a" * 70_000, TEXT[:40_000]], ids=len)
def test_both_paths_learn_the_same_phrases(sample, needed):
    dictionary, _ = on_both_paths(learn, sample, needed)
    assert bool(dictionary) == (len(sample) > 1)
    assert spellings_of(dictionary)[:, -1].max() <= 15


def test_a_long_text_shrinks_and_no_phrase_outgrows_its_row():
    stored, bounds = encoded(TEXT, IN_PHRASES)
    assert len(stored) < 0.5 * len(TEXT)
    assert SPELLINGS[:, -1].max() == 15
    assert on_both_paths(decode_pages, stored, bounds, len(TEXT), IN_PHRASES, SPELLINGS) == [TEXT]


@given(texts, encodings, st.data())
def test_both_paths_read_or_refuse_a_forged_page_alike(text, encoding, choices):
    stored, bounds = encoded(text, encoding)
    page = choices.draw(st.integers(0, len(bounds) - 2))
    at = choices.draw(st.integers(bounds[page], bounds[page + 1]))
    cut = choices.draw(st.integers(0, bounds[page + 1] - at))
    put = choices.draw(st.binary(max_size=6) | st.just(b"\xff" * 3))
    bounds[page + 1 :] = [bound + len(put) - cut for bound in bounds[page + 1 :]]
    result = on_both_paths(decode_pages, stored[:at] + put + stored[at + cut :], bounds, len(text), encoding, SPELLINGS)
    assert result is None or len(result[0]) == len(text)


def dictionary(parents):
    return struct.pack(f"<{len(parents)}H", *parents) + b"a" * len(parents)


@pytest.mark.parametrize(
    "content",
    [dictionary([256]), dictionary([0, 5000]), dictionary([0, *range(256, 270)]), dictionary([0] * 3840), b"abcd"],
    ids=["its own parent", "an unknown parent", "too long", "too many", "a stray byte"],
)
def test_a_forged_dictionary_is_refused(content):
    with pytest.raises(Malformed, match="dictionary"):
        spellings_of(content)


def test_the_longest_phrase_and_the_last_code_are_allowed():
    assert bytes(spellings_of(dictionary([98, *range(256, 269)]))[269]) == b"b" + b"a" * 14 + bytes([15])
    assert spellings_of(dictionary([0] * 3839))[-2:, -1].tolist() == [2, 0]


@needs_kernels
def test_the_extension_refuses_a_table_of_another_size():
    data, sizes, stored = np.zeros(64, np.uint8), np.empty(1, np.uint32), np.empty(1000, np.uint8)
    for table in (None, SPELLINGS[:-1], LEARNED.successors[:-1], LEARNED.successors.T):
        assert not _kernels.compiled.encode_pages(IN_PHRASES, data, stored, sizes, table)
        assert not _kernels.compiled.decode_pages(IN_PHRASES, bytes(96), np.uint32([96]), data, table)
    assert _kernels.compiled.decode_pages(IN_PHRASES, bytes(96), np.uint32([96]), data, SPELLINGS)


@needs_kernels
def test_no_string_is_cut_from_outside_its_array():
    cut, data = _kernels.compiled.cut_strings, np.frombuffer("aéb".encode(), np.uint8)
    assert cut(data, np.array([1, 0, 4]), np.array([3, 1, 0]), True).tolist() == ["éb", "a", ""]
    for start, length in [(-1, 1), (0, -1), (2, 3), (5, 0)]:
        with pytest.raises(IndexError):
            cut(data, np.array([start]), np.array([length]), False)
    with pytest.raises(TypeError):
        cut(data, np.array([0, 0]), np.array([1]), False)
