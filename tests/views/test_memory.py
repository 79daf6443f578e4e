"""Reads stay in bounded memory where a few elements are far larger than the average."""

import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import snapshot_io as sio

MIB = 2**20


@pytest.fixture(autouse=True)
def quickest_threads(monkeypatch):
    """Every task is done as soon as it is queued. No timing of real threads holds more memory than that."""

    def submit(pool, task):
        future = Future()
        future.set_result(task())
        return future

    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit)


def peak_while_reading(view):
    tracemalloc.start()
    try:
        size = sum(map(len, view))
        return size, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1])
def test_read_ahead_is_bounded_where_a_few_elements_are_far_larger_than_the_rest(path, step):
    snap = sio.write(path, [b""] * 200_000 + [bytes(MIB)] * 300, threads=2)
    size, peak = peak_while_reading(snap[::step])
    assert size == 300 * MIB
    assert peak < 100 * MIB


def test_read_ahead_is_bounded_where_a_few_blocks_are_far_larger_than_the_rest(path):
    snap = sio.write(path, [bytes(1000)] * 1000 + [bytes(12 * MIB)] * 20, block_bytes=2000, threads=4)
    size, peak = peak_while_reading(snap)
    assert size == 1000 * 1000 + 240 * MIB
    assert peak < 100 * MIB


@pytest.fixture(scope="module", params=["columnar", pytest.param("tensorflow", marks=pytest.mark.slow)])
def sorted_by_size(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("skew") / "s"
    compression = {"columnar": "zstd", "tensorflow": "snappy"}[request.param]
    with sio.Writer(path, format=request.param, compression=compression, threads=2) as writer:
        for i in range(250):
            writer.write(np.full(MIB, i, np.uint8))
        writer.write_batch(np.zeros((30_000, 1), np.uint8))
    return writer.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda snap: snap[:250].shuffle(0),
        lambda snap: snap[:250].shuffle(0, uniform=True),
        pytest.param(lambda snap: snap.shard(0, 64).shuffle(0), marks=pytest.mark.slow),
        pytest.param(lambda snap: snap[249::-1].shuffle(0), marks=pytest.mark.slow),
    ],
)
def test_a_shuffle_of_the_large_elements_holds_a_few_windows_and_keeps_its_order(sorted_by_size, make):
    view = make(sorted_by_size)
    assert peak_while_reading(view)[1] < 4 * 32 * MIB
    assert [element[0] for element in view] == [view[i][0] for i in range(len(view))]


@pytest.mark.slow
def test_views_of_views_are_bounded_where_a_few_elements_are_far_larger_than_the_rest(path, tmp_path):
    snap = sio.write(path, ({"data": bytes(MIB * (i >= 50_000))} for i in range(50_250)), threads=2)
    numbers = sio.write(tmp_path / "numbers", ({"id": i} for i in range(len(snap))), threads=2)
    zipped = sio.zip(numbers, snap)
    for view in (zipped, zipped[50_000:].shuffle(0), sio.mix([snap, numbers], [1, 1]), sio.concat([numbers, snap])):
        size, peak = peak_while_reading(element.get("data", b"") for element in view)
        assert size == 250 * MIB
        assert peak < 4 * 32 * MIB
