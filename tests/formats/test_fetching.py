"""A read from a store takes a few round trips whatever it touches, and fetches little more than it wants."""

import os
from zlib import crc32

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._views.snapshot import view_of
from tests.support.elements import assert_same, ids, noise, shard_files
from tests.support.fetched import fetched

COUNT = 3000


@pytest.fixture(params=["kernel", "Python"], autouse=True)
def decoder(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr("snapshot_io._formats.columnar.table.has_kernel", lambda: False)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Six shards of 2 MB, with a small column and two large ones whose lengths vary."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("documents") / "data.snap"
    elements = [
        {"id": i, "ids": random.integers(2**31, size=size, dtype=np.int32), "image": random.bytes(4 * size)}
        for i, size in enumerate(random.integers(250, 750, COUNT))
    ]
    assert sio.write(path, elements, shard_bytes=2 * 10**6).info.num_shards == 6
    return path, elements


def bytes_in(calls):
    return sum(one.size for ranges, _ in calls for one in ranges)


def read(snap, ranges):
    view = view_of(snap)
    return view.projection.elements(view.table.read(*np.array(ranges).T, view.projection.columns))


def test_scattered_elements_take_three_round_trips_and_then_one(documents):
    path, elements = documents
    with fetched() as calls:
        snap = sio.open(path)
        for first, trips in [(0, 3), (7, 1)]:
            calls.clear()
            assert_same(read(snap, [(i, i + 1) for i in range(first, COUNT, 50)]), elements[first::50])
            assert len(calls) == trips


def test_whole_blocks_take_one_round_trip_after_the_indexes(documents):
    path, elements = documents
    with fetched() as calls:
        assert_same(read(sio.open(path), [(0, COUNT)]), elements)
    assert len(calls) == 2


@pytest.mark.parametrize("segment_bytes", [None, 2**20])
def test_an_epoch_fetches_little_twice(documents, segment_bytes):
    with fetched() as calls:
        snap = sio.open(documents[0])
        shuffled = snap.shuffle(0, window_bytes=4 * 2**20, segment_bytes=segment_bytes)
        assert sorted(ids(shuffled)) == list(range(COUNT))
    assert 0.99 < bytes_in(calls) / snap.info.stored_bytes < 1.2


def test_only_a_pass_over_most_of_the_bytes_tells_a_cache_to_fetch_more(documents):
    def is_a_pass(reading):
        with fetched() as calls:
            reading(sio.open(documents[0]))
        return any(in_a_pass for _, in_a_pass in calls)

    assert is_a_pass(list)
    assert is_a_pass(lambda snap: list(sio.concat([snap, snap]).select("ids", "image").shuffle(0)))
    assert not is_a_pass(lambda snap: list(snap.select("id")))
    assert not is_a_pass(lambda snap: snap.take(range(0, COUNT, 9)))
    assert not is_a_pass(lambda snap: sio.concat([snap, snap]).take(range(0, COUNT, 9)))


def test_the_pages_of_a_sparse_read_are_not_all_held_at_once(path):
    elements = noise(1200, 40_000)
    sio.write(path, elements)
    with fetched() as calls:
        assert_same(
            read(sio.open(path), [(i, i + 1) for i in range(1200) if i % 8]), [e for e in elements if e["id"] % 8]
        )
    assert bytes_in(calls) > 40 * 2**20 > 34 * 2**20 > max(bytes_in([call]) for call in calls)


@pytest.mark.slow
def test_the_small_columns_of_many_blocks_are_not_all_held_at_once(path):
    values = np.random.default_rng(0).integers(256, size=(60, 3200, 250), dtype=np.uint8)
    elements = ({f"c{n}": values[n, i] for n in range(60)} for i in range(3200))
    sio.write(path, elements, block_bytes=180_000, compression="none")
    with fetched() as calls:
        got = read(sio.open(path), [(i, i + 1) for i in range(0, 3200, 8)])
    assert_same([element["c7"] for element in got], values[7, ::8])
    assert bytes_in(calls) > 40 * 2**20 > 34 * 2**20 > max(bytes_in([call]) for call in calls)


VIEWS = {
    "mask": lambda snap: snap[np.arange(COUNT) % 7 > 0],
    "split": lambda snap: snap.split([0.7, 0.3])[1],
    "concat": lambda snap: sio.concat([snap[2000:], snap[:1500]]),
    "zip": lambda snap: sio.zip(snap.select("ids"), snap.select("id")[::-1]),
    "mix": lambda snap: sio.mix([snap[:1000], snap[1000:].shuffle(2)], [1, 2], seed=0),
    "mix of many": lambda snap: sio.mix([snap[i : i + 100] for i in range(0, 2000, 100)], [1] * 20, seed=0),
    "pack": lambda snap: snap.pack("ids", 4096),
    "whole pack": lambda snap: snap.pack("ids", 4096, whole=True),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_gives_from_a_store_what_it_gives_from_a_disk(documents, name):
    def readings():
        view = VIEWS[name](sio.open(documents[0]))
        loader = sio.Loader(view, 200, shuffle=True, seed=3, window_bytes=2**22)
        batches = [*view.batches(500), *loader, view.take(range(len(view) - 1, 0, -17)), view[5]]
        return [crc32(np.ascontiguousarray(getattr(batch["ids"], "values", batch["ids"]))) for batch in batches]

    expected = readings()
    with fetched():
        assert readings() == expected


@pytest.mark.parametrize("reading", [list, lambda snap: snap[250], lambda snap: snap.take([0, 250])])
def test_a_shard_that_is_cut_while_it_is_open_is_called_cut(path, reading):
    sio.write(path, noise(300), block_bytes=50_000)
    snap, (file,) = sio.open(path), shard_files(path)
    assert snap[0]["id"] == 0
    os.truncate(file, 100_000)
    with pytest.raises(sio.IncompleteSnapshotError, match=f"{file.name} ends at offset 100000"):
        reading(snap)
