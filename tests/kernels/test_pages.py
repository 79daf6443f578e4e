"""The light encodings: exact on any bits, and the same in the extension as in its twins."""

from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._kernels import phrases
from snapshot_io._kernels.encoding import MAX_DIGITS, Encoding, Patching
from snapshot_io._kernels.pages import decode_pages, encode_pages, running_checksums
from snapshot_io._proto.snapshot_pb2 import Stream

LIGHT = [Stream.PACKED, Stream.DELTAS, Stream.DECIMALS, Stream.EXPONENTS, Stream.DIFFERENCES]
needs_kernels = pytest.mark.skipif(_kernels.compiled is None, reason="the extension is not in use")


def on_both_paths(function, *arguments):
    """The result, which has to be the same on both. It is None if the pages are refused."""
    results = []
    for compiled in {_kernels.compiled, None}:
        with mock.patch.object(_kernels, "compiled", compiled):
            try:
                result = function(*arguments)
                results.append([bytes(part) for part in (result if isinstance(result, tuple) else [result])])
            except Malformed:
                results.append(None)
    assert results[0] == results[-1]
    return results[0]


@st.composite
def cases(draw):
    codec = draw(st.sampled_from([*LIGHT, Stream.PATCHED, Stream.PATCHED]))
    width = draw(st.sampled_from([4, 8] if codec == Stream.DECIMALS else [1, 2, 4, 8]))
    per_page = draw(st.integers(1, 200) | st.sampled_from([2047, 16384 // width]))
    count = draw(st.integers(1, 3 * per_page + 5))
    random, dtype = np.random.default_rng(draw(st.integers(0, 2**32))), np.dtype(f"u{width}")
    anything = np.frombuffer(random.bytes(count * width), dtype)
    bits = draw(st.integers(0, 8 * width))
    values = anything & dtype.type(2**bits - 1)
    base = draw(st.integers(0, 256**width - 1))
    parameter = 0
    if codec == Stream.DECIMALS:
        parameter, base = draw(st.integers(0, MAX_DIGITS[width])), 0
        values = (values.view(f"i{width}") / 10.0**parameter).astype(f"f{width}").view(dtype)
    elif draw(st.booleans()):
        values = values.cumsum(dtype=dtype)
    else:
        values = values + dtype.type(base)
    if codec == Stream.DIFFERENCES:
        parameter = draw(st.integers(1, per_page))
    if codec == Stream.PATCHED:
        patch_bytes = draw(st.integers(1, min(2, width)))
        shift = min(bits, 8 * (width - patch_bytes))
        parameter = Patching(shift, patch_bytes, draw(st.integers(0, 256**patch_bytes - 1))).parameter
        values = values + ((anything >> 8 * (width - patch_bytes)) * (random.random(count) < 0.4) << shift)
    values = np.where(random.random(count) < draw(st.sampled_from([0, 0.02, 0.5, 1])), anything, values)
    for start in random.integers(count, size=draw(st.integers(0, 3))):
        values[start : start + random.integers(200)] = values[start]
    usual = draw(st.sampled_from([(0, 64), (base, bits), (0, bits), (base, bits // 2)]))
    return values.view(np.uint8), Encoding(codec, per_page * width, width, parameter, *usual)


def encoded(data, encoding):
    stored, sizes = on_both_paths(encode_pages, data, encoding)
    return stored, list(accumulate(np.frombuffer(sizes, np.uint32).tolist(), initial=0))


@given(cases())
def test_both_paths_store_the_same_bytes_and_read_them_exactly(case):
    data, encoding = case
    assert encoding.is_sound(len(data))
    assert on_both_paths(decode_pages, *encoded(data, encoding), len(data), encoding) == [data.tobytes()]


@given(cases(), st.data())
def test_both_paths_read_or_refuse_a_forged_page_alike(case, choices):
    data, encoding = case
    stored, bounds = encoded(data, encoding)
    stored = bytearray(stored)
    for _ in range(choices.draw(st.integers(1, 3))):
        page = choices.draw(st.integers(0, len(bounds) - 2))
        at = choices.draw(st.integers(bounds[page], bounds[page + 1]) | st.integers(bounds[page], bounds[page] + 3))
        if at < len(stored) and choices.draw(st.booleans()):
            stored[at] = choices.draw(st.integers(0, 255))
        elif at < bounds[page + 1]:
            cut = choices.draw(st.integers(1, bounds[page + 1] - at))
            del stored[at : at + cut]
            bounds[page + 1 :] = [bound - cut for bound in bounds[page + 1 :]]
    result = on_both_paths(decode_pages, bytes(stored), bounds, len(data), encoding)
    assert result is None or len(result[0]) == len(data)


@pytest.mark.parametrize("codec", LIGHT)
@pytest.mark.parametrize("width", [4, 8])
def test_odd_floats_keep_their_bits(codec, width):
    info, top = np.finfo(f"f{width}"), 2 ** (8 * width - 1)
    floats = np.array(
        [0.25, -0.0, 0.0, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal, top, -top], info.dtype
    )
    infinity = int(floats[3].view(f"u{width}"))
    nans = np.array([infinity + 1, infinity + 12345, top + infinity + 7, top - 1, 2 * top - 1], f"u{width}")
    data = np.concatenate([floats.view(np.uint8), nans.view(np.uint8)] * 20)
    encoding = Encoding(codec, 1024, width, 2)
    assert on_both_paths(decode_pages, *encoded(data, encoding), len(data), encoding) == [data.tobytes()]


def test_outliers_become_exceptions_where_that_is_smaller():
    values = np.arange(1024, dtype=np.uint32) % 16
    values[[5, 900]] = 2**31, 2**20
    stored, _ = encoded(values.view(np.uint8), Encoding(Stream.PACKED, 4096, 4, 0, 0, 4))
    assert (stored[0], len(stored)) == (4, 7 + 512 + 2 * 6)
    stored, _ = encoded(values.view(np.uint8), Encoding(Stream.PACKED, 4096, 4, 0, 1000, 4))
    assert stored[:3] == bytes([32, 0, 0])


def test_patches_take_a_byte_for_each_value_outside_the_narrow_range_and_padding_takes_nothing():
    values = np.arange(1024, dtype=np.int32) % 16 + 1000
    values[[5, 6, 100]], values[320:1000] = (990, 4000, 2**30), 1000
    encoding = Encoding(Stream.PATCHED, 4096, 4, Patching(4, 1, 1).parameter, 1000, 4)
    stored, bounds = encoded(values.view(np.uint8), encoding)
    kept = 12 * 32  # Ten groups, the first of the padding, and the last.
    assert len(stored) == 8 + kept // 8 + 2 + (7 + kept // 2 + 6)
    assert on_both_paths(decode_pages, stored, bounds, 4096, encoding) == [values.tobytes()]


@pytest.mark.parametrize(
    ("repeats", "marks", "patches", "last"),
    [
        (2, 0, b"", 7),
        (2, 2**33, b"\1", 8),
        (1, 0, b"", None),
        (4, 0, b"", None),
        (2, 2**34, b"\1", None),
        (2, 1, b"", None),
    ],
)
def test_the_bitmaps_of_a_patched_page_have_to_fit_its_values(repeats, marks, patches, last):
    page = np.uint64([repeats, marks]).tobytes() + patches + bytes([0, 0, 0, 7])
    encoding = Encoding(Stream.PATCHED, 66, 1, Patching(0, 1, 0).parameter)
    assert on_both_paths(decode_pages, page, [0, len(page)], 66, encoding) == (last and [bytes([7] * 65 + [last])])


@needs_kernels
@given(st.sampled_from([1, 2, 4, 8]), st.integers(0, 65), st.integers(0, 3), st.sampled_from([0, 255, 256, 65535]))
def test_the_extension_takes_just_the_sound_patches(width, shift, patch_bytes, bias):
    encoding = Encoding(Stream.PATCHED, 64, width, Patching(shift, patch_bytes, bias).parameter)
    buffers = np.zeros(64, np.uint8), np.empty(1000, np.uint8), np.empty(1, np.uint32)
    assert _kernels.compiled.encode_pages(encoding, *buffers) == encoding.is_sound(64)


@needs_kernels
@given(
    st.builds(Encoding, st.integers(0, 9), *[st.sampled_from([0, 1, 2, 3, 4, 8, 11, 23, 2**14, 2**14 + 8, 2**21])] * 3)
)
def test_the_extension_takes_just_the_sound_encodings(encoding):
    data = np.zeros(64, np.uint8)
    sizes = np.empty(-(-64 // max(1, encoding.page_bytes)), np.uint32)
    stored, successors = np.empty(20_000, np.uint8), phrases.successors_of_bytes()
    assert _kernels.compiled.encode_pages(encoding, data, stored, sizes, successors) == encoding.is_sound(64)


@needs_kernels
def test_the_extension_stays_inside_buffers_that_are_too_short():
    encoding, data, sizes = Encoding(Stream.PACKED, 64, 4), np.arange(128, dtype=np.uint8), np.empty(2, np.uint32)
    assert not _kernels.compiled.encode_pages(encoding, data, np.empty(100, np.uint8), sizes)
    stored, sizes = encode_pages(data, encoding)
    assert not _kernels.compiled.decode_pages(encoding, bytes(stored[:-1]), sizes, np.empty(128, np.uint8))
    assert not _kernels.compiled.decode_pages(encoding, stored, sizes[:1], np.empty(128, np.uint8))
    assert not _kernels.compiled.running_checksums(0, bytes(stored[:-1]), sizes, np.empty(2, np.uint32))


@given(st.lists(st.binary(max_size=40), min_size=1), st.integers(0, 2**32 - 1))
def test_running_checksums(pages, previous):
    sizes = np.array(list(map(len, pages)), np.uint32)
    expected = np.array([crc32c(start, previous) for start in accumulate(pages)], "<u4")
    assert on_both_paths(running_checksums, b"".join(pages), sizes, previous) == [expected.tobytes()]


@given(cases(), st.integers(0, 2**32 - 1))
def test_an_encoder_gives_the_running_checksums_too(case, previous):
    def checksums_of(data, encoding):
        checksums = np.zeros(-(-len(data) // encoding.page_bytes), "<u4")
        encode_pages(data, encoding, None, checksums, previous)
        return checksums

    stored, bounds = encoded(*case)
    assert on_both_paths(checksums_of, *case) == [
        np.uint32([crc32c(stored[:end], previous) for end in bounds[1:]]).tobytes()
    ]


@needs_kernels
@given(st.binary(max_size=100), st.integers(0, 100_000), st.integers(0, 2**32 - 1))
def test_two_checksums_are_joined(start, zeros, previous):
    data = start + bytes(zeros)
    assert _kernels.compiled.join_checksums(previous, crc32c(data), len(data)) == crc32c(data, previous)


@needs_kernels
@given(st.binary(max_size=100), st.integers(0, 2**32 - 1))
def test_the_checksum_is_the_same_with_and_without_the_processors_instruction(data, previous):
    assert _kernels.compiled.checksums_both_ways(data, previous) == (crc32c(data, previous),) * 2
