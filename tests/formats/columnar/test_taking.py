"""Python's reading of scattered rows, which serves where the gather kernel is missing or hands a block back."""

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._formats.columnar import block_decoding
from tests.support.elements import assert_same, flip, records, shard_files
from tests.support.fetched import fetched
from tests.support.untidy import HINTS, untidy, untidy_as_read
from tests.support.varied import ENCODINGS_SAMPLE, PHRASES_SAMPLE, SAMPLE_LENGTH, noise, varied
from tests.support.version_1001 import put_1001


@pytest.fixture(autouse=True)
def without_the_kernel(monkeypatch):
    monkeypatch.setattr("snapshot_io._formats.columnar.table.has_kernel", lambda: False)


@pytest.fixture
def skipping_every_gap(monkeypatch):
    monkeypatch.setattr(block_decoding, "_WORTH_SKIPPING", 0)


def check_takes(snap, expected):
    check_takes_of(snap, expected)
    with fetched() as calls:
        check_takes_of(sio.open(snap.info.path), expected)
    assert calls


def check_takes_of(snap, expected):
    random, last = np.random.default_rng(0), len(expected) - 1
    for indices in [[0, last], [last, 0, 2, 2], *(random.integers(last, size=size).tolist() for size in (5, 30, 400))]:
        assert_same(snap.__getitems__(indices), [expected[index] for index in indices])


@pytest.mark.usefixtures("skipping_every_gap")
class TestTheRightRowsCome:
    def test_in_every_encoding(self):
        check_takes(sio.open(ENCODINGS_SAMPLE), varied(SAMPLE_LENGTH))

    def test_in_phrases(self):
        snap = sio.open(PHRASES_SAMPLE)
        check_takes(snap, list(snap))

    def test_in_version_1001(self, path):
        check_takes(sio.open(put_1001(path, "thirty")), records(30))

    def test_in_blocks_of_many_schemas(self, path):
        check_takes(sio.write(path, untidy(), hints=HINTS, block_bytes=2000), untidy_as_read())

    @pytest.mark.parametrize("compression", ["zstd", None])
    def test_with_empty_rows_and_arrays_of_strings(self, path, compression):
        elements = [
            {"ids": np.arange(i % 3 * 300), "none": np.zeros((2, 0)), "text": "é" * (i % 2 * i)}
            | {"words": np.array([b"", b"w%d" % i, b"x" * i][: i % 4], object)}
            for i in range(300)
        ]
        hints = {"words": sio.TensorSpec((None,), bytes)}
        check_takes(sio.write(path, elements, hints=hints, compression=compression, shard_bytes=10**5), elements)


@pytest.mark.parametrize("values", [noise("raw", "u1", 64, 16384), noise("packed", "u1", 64, 16384) % 100])
def test_the_pages_between_distant_rows_are_neither_read_nor_checked(path, values):
    sio.write(path, values)
    (shard,) = shard_files(path)
    flip(shard, shard.stat().st_size * 41 // 128)
    snap, wanted = sio.open(path), [17, 19, 22, 24]
    assert np.array_equal(snap.take(wanted), values[wanted])
    with pytest.raises(sio.CorruptSnapshotError, match="checksum"):
        snap.take([17, 20, 24])
