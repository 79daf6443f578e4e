"""Files that other threads decompress give the same records, and the same errors, wherever their blocks end."""

import gzip
import itertools
import pickle
import threading
import zlib
from contextlib import closing
from itertools import pairwise

import cramjam
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._codecs.wire import varint
from snapshot_io._formats.tensorflow import streams
from snapshot_io._formats.tensorflow.cursors import FileCursor, reading_ahead
from snapshot_io._formats.tensorflow.records import Framing, record_header
from snapshot_io._formats.tensorflow.streams import _ROOM_BYTES, DataFile, open_ahead
from snapshot_io._storage.local import LocalStorage
from tests.support.elements import assert_same, noise
from tests.support.native import write_native

TASK_BYTES = 4096


@pytest.fixture(autouse=True, params=[1, 3], ids=["as on a disk", "as in a store"])
def small_pieces(request, monkeypatch):
    monkeypatch.setattr(LocalStorage, "parallel_reads", request.param)
    monkeypatch.setattr("snapshot_io._formats.tensorflow.streams._INFLATED_BYTES", TASK_BYTES)


def records_of(*sizes):
    """The cursor doesn't check payloads, so their checksums are left at zero."""
    random = np.random.default_rng(0)
    return [record_header(size) + random.bytes(size) + bytes(4) for size in sizes]


def framed(block):
    return len(block).to_bytes(4, "big") + block


def in_blocks(plain, cuts):
    edges = pairwise([0, *cuts, len(plain)])
    return b"".join(framed(bytes(cramjam.snappy.compress_raw(plain[start:stop]))) for start, stop in edges)


def read_into(found, folder, stored, compression):
    """The records are views, so they would show a later piece that overwrote them."""
    (folder / "file").write_bytes(stored)
    storage = LocalStorage(str(folder))
    storage.task_bytes = TASK_BYTES
    file = DataFile("file", len(stored))
    with reading_ahead(storage, 1) as ahead, closing(open_ahead(storage, file, compression, 2, ahead)) as stream:
        cursor = FileCursor(stream, Framing(True, 1))
        cursor.fill(TASK_BYTES)
        while (piece := cursor.take(1000)) is not None:
            assert piece.plain_offset + piece.bounds[0] == sum(map(len, found))
            found += [memoryview(piece.data)[start:stop] for start, stop in pairwise(piece.bounds)]
            cursor.fill(TASK_BYTES)
    return found


@pytest.mark.parametrize("block_bytes", [7, 1000, TASK_BYTES, 20_000])
def test_snappy_blocks_may_end_anywhere_in_a_record(tmp_path, block_bytes):
    records = records_of(0, 1, *range(5, 3000, 211), 9000, 3)
    plain = b"".join(records)
    stored = in_blocks(plain, range(block_bytes, len(plain), block_bytes))
    assert read_into([], tmp_path, stored, "snappy") == records


@pytest.mark.parametrize("before_the_cut", [_ROOM_BYTES - 1, _ROOM_BYTES, _ROOM_BYTES + 1])
def test_the_start_of_a_record_may_fill_the_room_before_the_next_blocks_or_overflow_it(tmp_path, before_the_cut):
    records = records_of(100, _ROOM_BYTES + 10_000, 100)
    stored = in_blocks(b"".join(records), [len(records[0]) + before_the_cut])
    assert read_into([], tmp_path, stored, "snappy") == records


def test_snappy_blocks_that_hold_nothing_are_passed_over(tmp_path):
    records = records_of(5000, 5000)
    stored = in_blocks(b"".join(records), [0, *[6000] * TASK_BYTES, 10_032])
    assert read_into([], tmp_path, stored, "snappy") == records


@pytest.mark.parametrize(
    ("damaged", "reason"),
    [
        (framed(varint(2**31) + b"\x00a"), "claims more bytes than it can hold"),
        (framed(b"\xff" * 9), "can't be decoded"),
        (framed(b""), "can't be decoded"),
        # Each is wrong, though together they hold as many bytes as they claim.
        (framed(b"\x02\x00a") + framed(b"\x01\x04bc"), "can't be decoded"),
    ],
)
def test_a_damaged_snappy_block_is_located_after_the_records_before_it(tmp_path, damaged, reason):
    records, found = records_of(5000, 5000), []
    sound = in_blocks(b"".join(records), [len(records[0])])
    with pytest.raises(sio.CorruptSnapshotError, match=rf"offset {len(sound)}\b.*{reason}"):
        read_into(found, tmp_path, sound + damaged, "snappy")
    assert found == records


@pytest.mark.parametrize(
    ("compression", "compress"),
    [("gzip", gzip.compress), ("zlib", zlib.compress), ("snappy", lambda plain: in_blocks(plain, [3000, 30_000]))],
)
def test_a_file_that_is_cut_says_so(tmp_path, compression, compress):
    records = records_of(*range(0, 9000, 700))
    plain = b"".join(records)
    assert read_into([], tmp_path, compress(plain), compression) == records
    for stored in (compress(plain)[:-1], compress(plain[:-1])):
        found = []
        with pytest.raises(sio.IncompleteSnapshotError, match=f"ends at offset {len(stored)}, in the middle of"):
            read_into(found, tmp_path, stored, compression)
        assert found and found == records[: len(found)]


@pytest.mark.parametrize("num_shards", [1, 2, 5])
@pytest.mark.parametrize("compression", ["none", "gzip", "snappy"])
def test_a_snapshot_is_read_whole_and_gives_its_threads_back(
    path, monkeypatch, borrowed_threads, compression, num_shards
):
    monkeypatch.setattr(LocalStorage, "task_bytes", TASK_BYTES)
    elements = list(noise(40, 1500))
    snap = sio.open(write_native(path, elements, num_shards=num_shards, compression=compression), threads=2)
    assert_same(snap, elements)
    assert_same([snap[31], snap[7]], [elements[31], elements[7]])
    next(iter(snap))
    assert borrowed_threads.are_back


@pytest.mark.parametrize("read", [list, lambda snap: snap[0]], ids=["scan", "index"])
@pytest.mark.parametrize(("compression", "num_shards"), [("none", 1), ("snappy", 1), ("gzip", 3)])
def test_a_store_gets_several_requests_at_once(path, monkeypatch, compression, num_shards, read):
    monkeypatch.setattr(LocalStorage, "task_bytes", TASK_BYTES)
    monkeypatch.setattr(LocalStorage, "parallel_reads", 3)
    snap = sio.open(write_native(path, noise(40, 1500), num_shards=num_shards, compression=compression), threads=2)
    barrier, arrivals, real = threading.Barrier(3, timeout=30), itertools.count(), streams._read_stored

    def read_stored(storage, name, offset, size):
        if size == TASK_BYTES and next(arrivals) < 3:
            barrier.wait()
        return real(storage, name, offset, size)

    monkeypatch.setattr(streams, "_read_stored", read_stored)
    read(snap)
    assert next(arrivals) >= 3


def test_a_take_from_a_store_does_not_inflate_the_file_again(path, monkeypatch):
    monkeypatch.setattr(LocalStorage, "parallel_reads", 3)
    elements = list(noise(100, 100_000))
    snap = sio.open(write_native(path, elements, compression="gzip"))
    snap[0]
    for own in (snap, pickle.loads(pickle.dumps(snap))):
        own[0]
        with sio.profile() as profile:
            assert_same([own[99], own[50]], [elements[99], elements[50]])
        assert 0 < profile.stages["storage"].bytes < snap.info.stored_bytes / 4
