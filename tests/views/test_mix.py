"""mix, and the schedule under it."""

import pickle
import tracemalloc

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._order.mix import MAX_LENGTH, Schedule
from tests.support.view_model import check_mix

WEIGHTS = {
    "one": [3],
    "two": [0.7, 0.3],
    "equal": [1] * 7,
    "one large and many small": [100] + [1] * 100,
    "Fibonacci": [1, 1, 2, 3, 5, 8, 13, 21, 34, 55],
    "far apart": [1e-9, 1, np.pi],
    "random": np.random.default_rng(0).random(30).tolist(),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each element is its source's number and its position there."""
    folder = tmp_path_factory.mktemp("mix")
    snaps = []
    for number, length in enumerate([30_000, 8000, 10]):
        with sio.Writer(folder / str(number)) as writer:
            writer.write_batch(np.stack([np.full(length, number), np.arange(length)], axis=1))
        snaps.append(writer.close())
    return snaps


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("start", [0, 10**12, MAX_LENGTH - 5000])
def test_every_prefix_is_within_two_elements_of_the_weights(weights, start):
    schedule, positions = Schedule(weights), np.arange(start, start + 5000)
    counts = schedule.counts(positions)
    assert np.abs(counts - np.outer(weights, positions) / sum(weights)).max() < 2
    for source, chosen, turns in schedule.deal(positions[:-1]):
        assert chosen.tolist() == np.flatnonzero(np.diff(counts[source])).tolist()
        assert turns.tolist() == counts[source, chosen].tolist()
        assert schedule.positions_of(source, turns).tolist() == positions[chosen].tolist()
        assert schedule.deal_one(start + int(chosen[-1])) == (source, turns[-1])


@pytest.mark.parametrize("length", [None, 0, 17, 40_000])
@pytest.mark.slow
def test_each_source_comes_in_its_own_order(sources, length):
    turns = sio.mix(sources, [5, 2, 0.004], length=length).to_numpy().tolist()
    check_mix(turns, list(map(len, sources)), [5, 2, 0.004], length)


def test_it_ends_where_an_element_is_missing(sources):
    assert len(sio.mix([sources[0][:10], sources[1][:10]], [1, 1])) == 20
    assert len(sio.mix([sources[0][:0], sources[1]], [1, 1])) == 0


@pytest.mark.parametrize("size", [10, 2000])
@pytest.mark.slow
def test_a_source_that_runs_out_starts_again_in_a_new_order(sources, size):
    def cycles(seed):
        return sio.mix([sources[1][:size]], [1], length=4 * size, seed=seed).to_numpy()[:, 1].reshape(4, size).tolist()

    assert cycles(0) == cycles(0)
    assert cycles(0)[0] == cycles(1)[0] == list(range(size))
    assert len({tuple(cycle) for cycle in cycles(0) + cycles(1)}) == 7
    assert all(sorted(cycle) == list(range(size)) for cycle in cycles(0))


@pytest.mark.parametrize(
    "arranged",
    [
        lambda mix: mix.shard(2, 7),
        lambda mix: mix.shuffle(0),
        lambda mix: mix.shuffle(1, window_bytes=20_000),
        lambda mix: mix.shuffle(2).shard(5, 16),
        lambda mix: mix.shard(1, 3).shuffle(3, uniform=True),
    ],
)
@pytest.mark.slow
def test_every_batch_of_a_shuffle_or_a_shard_has_the_proportions(sources, arranged):
    mix = sio.mix([sources[0].shuffle(0), *sources[1:]], [0.6, 0.3, 0.1], length=40_000)
    for batch in arranged(mix).batches(500, drop_remainder=True):
        assert np.bincount(batch[:, 0]) / 500 == pytest.approx([0.6, 0.3, 0.1], abs=0.09)


@pytest.mark.slow
def test_nothing_is_kept_for_each_element(sources):
    tracemalloc.start()
    mix = sio.mix(sources, [3, 1, 1e-3], length=10**13)
    part = mix.shuffle(0).shard(5, 4096)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert len(pickle.dumps(part)) < 10**6
    assert [mix[i].tolist() for i in range(-3, 0)] == mix[-3:].to_numpy().tolist()
    assert part[10**9].tolist() == part.take([10**9])[0].tolist()


def test_the_order_is_pinned(sources):
    mix = sio.mix([sources[0], sources[1][:3], sources[2]], [0.5, 0.3, 0.2], length=10**12, seed=7)
    assert " ".join(f"{'abc'[source]}{position}" for source, position in mix[:24]) == (
        "a0 b0 a1 c0 a2 b1 a3 c1 a4 b2 a5 b0 a6 c2 a7 b1 a8 c3 a9 b2 a10 b1 a11 c4"
    )
    assert mix.take([10**6 + 1, 10**9 + 1, 10**12 - 2, 10**12 - 1]).tolist() == [[1, 1], [1, 2], [0, 17173], [1, 1]]


@pytest.mark.parametrize(
    ("weights", "options", "error", "message"),
    [
        ([1], {}, ValueError, "has 1 for 2"),
        ([1, 0], {}, ValueError, "positive"),
        ([1, -1], {}, ValueError, "positive"),
        ([1, np.nan], {}, ValueError, "finite"),
        ([1, np.inf], {}, ValueError, "finite"),
        ([1, "2"], {}, TypeError, "list of numbers"),
        ({0: 1, 1: 1}, {}, TypeError, "list of numbers"),
        (1, {}, TypeError, "list of numbers"),
        ([1, 1], {"length": -1}, ValueError, "length"),
        ([1, 1], {"length": 1e6}, TypeError, "length"),
        ([1, 1], {"length": 2**60}, ValueError, "length"),
        ([1, 1], {"length": 5}, ValueError, "snapshot 1 is empty"),
        ([1, 1], {"seed": None}, TypeError, "seed"),
    ],
)
def test_wrong_arguments(sources, weights, options, error, message):
    with pytest.raises(error, match=message):
        sio.mix([sources[0], sources[1][:0]], weights, **options)
