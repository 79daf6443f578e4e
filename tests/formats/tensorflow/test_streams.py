"""ISA-L's inflater holds input back in its own way, and must still give just what was compressed."""

import gzip
import zlib
from functools import partial

import pytest

import snapshot_io as sio
from snapshot_io._formats.tensorflow.streams import DataFile, open_stream
from snapshot_io._storage.local import LocalStorage


def inflated(folder, stored, compression, size):
    (folder / "file").write_bytes(stored)
    stream = open_stream(LocalStorage(str(folder)), DataFile("file", len(stored)), compression)
    pieces = list(iter(partial(stream.read, size), b""))
    assert max(map(len, pieces)) <= size
    return b"".join(pieces)


@pytest.mark.parametrize("size", [100, 1024])
def test_a_gzip_member_may_end_anywhere_in_a_piece_of_input(tmp_path, size):
    for length in range(980, 1025):
        first, second = bytes(i % 251 for i in range(length)), b"ab" * 3000
        stored = gzip.compress(first, 0) + gzip.compress(second)
        assert inflated(tmp_path, stored, "gzip", size) == first + second


@pytest.mark.parametrize(("compression", "compress"), [("gzip", gzip.compress), ("zlib", zlib.compress)])
def test_a_stream_is_read_to_its_last_byte_and_no_further(tmp_path, compression, compress):
    plain = bytes(100_000)
    stored = compress(plain)
    for size in (1000, 99_999, 100_000):
        assert inflated(tmp_path, stored, compression, size) == plain
        for damaged in (stored[:-1], stored[:-9], stored + b"x", stored[:-1] + bytes([stored[-1] ^ 1])):
            with pytest.raises(sio.SnapshotError):
                inflated(tmp_path, damaged, compression, size)
