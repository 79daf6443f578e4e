"""What is stored and held grows with the shards, and what is fetched with the elements that are wanted."""

import pickle
import tracemalloc

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._catalog.runs import shard_name
from snapshot_io._views.snapshot import view_of
from tests.support.elements import assert_same, flip, ids, noise, shard_files
from tests.support.forging import write_record
from tests.support.native import read_record

MB = 10**6


def test_the_metadata_does_not_grow_with_the_blocks(path):
    sizes = []
    for block_bytes in (8, 8000):
        sio.write(path, range(500), block_bytes=block_bytes, mode="overwrite")
        sizes.append((path / "snapshot.metadata").stat().st_size)
    assert sizes[0] - sizes[1] < 8


@pytest.mark.slow
def test_ten_terabytes(path):
    sio.write(path, [1])
    record = read_record(path)
    for number in range(1, 40_000):
        sizes = {"raw_bytes": 2**28, "index_offset": 2**28, "stored_bytes": 2**28 + 2**17, "index_body_bytes": 10**5}
        name = shard_name(record.run_id, 0, number)
        record.manifest.shards.add(name=name, num_elements=2**18, token=number, index_crc32c=number, **sizes)
        record.num_elements += 2**18
    write_record(path, record)
    snap = sio.write(path, [2], mode="append")
    assert (len(snap), snap[0], snap[-1]) == (record.num_elements + 1, 1, 2)
    tracemalloc.start()
    shard = snap.shuffle(0).shard(3, 8)[10**9 :].shuffle(1).shard(1, 4096)
    order = view_of(shard).order
    next(order.plan(0, order.length))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * MB
    assert len(pickle.dumps(snap.shuffle(0).shard(3, 8))) < 5 * MB


@pytest.fixture
def many_blocks(path):
    """One shard, the copies of whose headers are too large to fetch for a single element."""
    elements = noise(1200, 200)
    sio.write(path, elements, block_bytes=800)
    assert read_record(path).manifest.shards[0].index_body_bytes > 80_000
    return elements


def test_a_random_read_takes_one_header(many_blocks, path):
    snap = sio.open(path)
    with sio.profile() as profile:
        assert_same([snap[700]], [many_blocks[700]])
    assert profile.stages["storage"].bytes < 10_000


def test_over_a_network_a_random_read_takes_one_header_and_a_scan_all_at_once(many_blocks, web, path):
    snap = sio.open(f"{web.url}/{path.name}")
    web.bytes_sent = 0
    assert_same([snap[700]], [many_blocks[700]])
    assert web.bytes_sent < 10_000
    snap = sio.open(f"{web.url}/{path.name}")
    web.requests.clear()
    assert_same(snap, many_blocks)
    assert len(web.requests) == 2


def test_a_damaged_copy_of_a_header_costs_one_block_over_a_network_too(many_blocks, web, path):
    flip(shard_files(path)[0], -1)
    snap = sio.open(f"{web.url}/{path.name}")
    assert_same(snap[:1190], many_blocks[:1190])
    with pytest.raises(sio.CorruptSnapshotError, match="copy of a block's header"):
        snap[-1]


def test_only_the_indexes_of_the_shards_that_are_read_are_fetched(web, path):
    sio.write(path, noise(24, 40_000), block_bytes=40_000, shard_bytes=80_000)
    snap = sio.open(f"{web.url}/{path.name}")
    web.requests.clear()
    assert ids(snap[5:8]) + snap.take([20])["id"].tolist() == [5, 6, 7, 20]
    assert sorted(int(request.path[-17:-9]) for request in web.requests) == [2, 2, 3, 3, 10, 10]


def test_a_shuffled_epoch_over_a_network_takes_about_a_request_for_each_segment(web, path):
    random = np.random.default_rng(0)
    elements = [{"id": i, "a": random.bytes(500), "b": random.bytes(500)} for i in range(2000)]
    sio.write(path, elements, block_bytes=2**15)
    snap = sio.open(f"{web.url}/{path.name}")
    web.requests.clear()
    assert sorted(ids(snap.shuffle(0, window_bytes=2**20))) == list(range(2000))
    assert len(web.requests) < 1.2 * 96, "there are three windows of 32 segments"


def test_a_shuffle_that_fits_in_one_window_fetches_each_byte_once(web, path):
    size = sio.write(path, noise(350, 10_000)).info.stored_bytes
    view = sio.open(f"{web.url}/{path.name}").shuffle(0)
    order = ids(view)
    assert web.bytes_sent <= size
    assert order == view_of(view).order.locate(np.arange(350)).tolist()
