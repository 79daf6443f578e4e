import collections
import tracemalloc

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._order.base import Stored
from snapshot_io._order.permutation import _feistel, _walk, permute, unpermute
from snapshot_io._order.shuffle import Uniform, shuffled
from tests.support.elements import ids
from tests.support.native import write_native

WINDOW = 2**20


def by_class(count):
    random = np.random.default_rng(0)
    return ({"id": i, "label": i * 10 // count, "data": random.bytes(random.integers(100, 1900))} for i in range(count))


@pytest.fixture(scope="module")
def sorted_snap(tmp_path_factory):
    """Blocks and window are each 1/32 of their defaults."""
    return sio.write(tmp_path_factory.mktemp("sorted") / "s", by_class(20_000), block_bytes=2**15)


def bytes_read(work):
    with sio.profile() as profile:
        work()
    return profile.stages["storage"].bytes


def test_batches_of_sorted_data_hold_every_class(sorted_snap):
    for view in (sorted_snap.shuffle(0, window_bytes=WINDOW), sorted_snap.shuffle(1, window_bytes=WINDOW).shard(1, 3)):
        whole = [len(set(batch["label"])) == 10 for batch in view.select("label").batches(256, drop_remainder=True)]
        assert np.mean(whole) > 0.95


@pytest.mark.slow
def test_the_default_window_mixes_a_large_sorted_snapshot(path):
    with sio.Writer(path) as writer:
        for label in range(10):
            writer.write_batch({"label": np.full(20_000, label), "data": np.zeros((20_000, 2000), np.uint8)})
    batches = sio.open(path).select("label").shuffle(0).batches(256, drop_remainder=True)
    assert np.mean([len(set(batch["label"])) == 10 for batch in batches]) > 0.98


def test_the_order_depends_on_the_seed_alone(sorted_snap):
    def order(seed, threads):
        return ids(sio.open(sorted_snap.info.path, threads=threads).select("id").shuffle(seed, window_bytes=WINDOW))

    assert order(0, 1) == order(0, 3) == ids(sorted_snap.shuffle(0, window_bytes=WINDOW)) != order(1, 1)


@pytest.mark.parametrize("count", [2, 16, 100])
def test_a_shard_of_a_shuffle_reads_about_its_share(sorted_snap, count):
    len(sorted_snap[0])
    for index in (0, count // 2, count - 1):
        read = bytes_read(sorted_snap.shuffle(3).shard(index, count).to_numpy)
        assert read <= 1.5 * sorted_snap.info.stored_bytes / count


def test_so_does_one_of_a_tensorflow_save_with_many_shards(path):
    snap = sio.open(write_native(path, by_class(20_000), num_shards=8))
    view = snap.shuffle(0).shard(1, 4)
    assert bytes_read(view.to_numpy) <= 1.5 * snap.info.stored_bytes / 4


def test_a_resume_seeks(sorted_snap):
    view = sorted_snap.shuffle(0, window_bytes=WINDOW)
    assert ids(view[18_000:]) == ids(view)[18_000:]
    assert bytes_read(view[18_000:].to_numpy) < 0.17 * sorted_snap.info.stored_bytes


def test_a_shuffle_of_a_shuffled_split_still_reads_each_block_about_once(sorted_snap):
    train = sorted_snap.shuffle(0, window_bytes=WINDOW)[:15_000]
    assert bytes_read(train.shuffle(1, window_bytes=WINDOW).to_numpy) < 0.85 * sorted_snap.info.stored_bytes


@pytest.mark.parametrize("length", [1, 2, 1024, 1025, 4097, 100_003])
def test_permutations_are_permutations(length):
    whole = permute(np.arange(length), length, 7)
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert np.array_equal(permute(np.arange(0, length, 97), length, 7), whole[::97])
    assert np.array_equal(unpermute(whole, length, 7), np.arange(length))


@pytest.mark.parametrize("length", [1025, 2048, 2049, 300_001, 10**12, 2**62])
@pytest.mark.parametrize("count", [0, 1, 1025, 60_000])
def test_the_kernel_permutes_as_its_twin_does(length, count):
    positions = np.random.default_rng(0).integers(length, size=count)
    assert np.array_equal(permute(positions, length, 2**64 - 1), _walk(_feistel, positions, length, 2**64 - 1))


@pytest.mark.slow
def test_the_uniform_permutation_is_even(path):
    snap = sio.write(path, range(3))
    counts = collections.Counter(tuple(snap.shuffle(seed, uniform=True)) for seed in range(600))
    assert len(counts) == 6
    assert min(counts.values()) > 70
    # Where two neighbours go, in tenths of the range: chi-square with 99 degrees of freedom.
    pairs = np.array([permute(np.array([0, 1]), 5000, key) for key in range(3000)]) // 500
    cells = np.bincount(pairs[:, 0] * 10 + pairs[:, 1], minlength=100)
    assert ((cells - 30) ** 2 / 30).sum() < 150


def test_shuffling_a_billion_elements_takes_little_memory():
    stored = Stored(np.arange(0, 10**9 + 1, 10_000), 10**11)
    tracemalloc.start()
    for order in (shuffled(stored, 1, 2**25), Uniform(stored, 1)):
        assert len(set(order.locate(np.arange(900_000_000, 900_001_000)))) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20
