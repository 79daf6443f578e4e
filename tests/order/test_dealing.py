"""The shuffles of version 1002, which know only a length and a size."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapshot_io._loader.division import ContiguousDivision, StepCount
from snapshot_io._order.base import Counted, EvenCuts, Mixing, SpanGroup, sliced
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES, Dealt, Uniform, part, shard_of, shuffled, window_length


def located(order):
    return order.locate(np.arange(order.length))


def planned(order):
    positions = []
    for group in order.plan(0, order.length):
        if isinstance(group, SpanGroup):
            read = np.concatenate([np.arange(*stretch) for stretch in group.stretches])
            group = read if group.picks is None else read[group.picks]
        positions += group.tolist()
    return positions


@pytest.mark.parametrize(("length", "step"), [(1, 1), (5, 9), (12, 4), (13, 4)])
def test_even_cuts_are_like_their_array(length, step):
    cuts, array = EvenCuts(length, step), np.append(np.arange(0, length, step), length)
    assert [cuts[number] for number in range(len(array))] == array.tolist()
    for side in ("left", "right"):
        expected = array.searchsorted(np.arange(length + 1), side).tolist()
        assert cuts.searchsorted(np.arange(length + 1), side).tolist() == expected
        assert [cuts.searchsorted(position, side) for position in range(length + 1)] == expected


@pytest.mark.slow
@given(st.integers(1, 1500), st.sampled_from([0, 100, 10**5]), st.data())
def test_any_chain_of_views_has_each_of_its_elements_once_and_reads_them_in_order(length, element_bytes, data):
    order = Counted(length, length * element_bytes)
    for key in range(4):
        window_bytes = data.draw(st.sampled_from([1, 3, 40, 300, 10**4])) * (element_bytes + 32)
        before = sorted(located(order))
        order = shuffled(order, derive_key(key), window_bytes) if key != 2 else Uniform(order, key)
        assert sorted(located(order)) == before
        assert planned(order) == located(order).tolist()
        count = data.draw(st.integers(1, 3))
        parts = [shard_of(order, index, count, "spread") for index in range(count)]
        assert sorted(np.concatenate([located(own) for own in parts])) == before
        chosen = data.draw(st.sampled_from([slice(None), slice(7, -3), slice(None, None, -2)]))
        order = sliced(parts[0], range(parts[0].length)[chosen])
        assert planned(order) == located(parts[0])[chosen].tolist()


@pytest.mark.parametrize("length", [70_000, 100_003, 1_000_000])
def test_every_whole_window_draws_evenly_from_the_snapshot_and_so_does_a_quarter_of_one(length):
    stored, mixing = Counted(length, 1000 * length), Mixing(derive_key(length), DEFAULT_WINDOW_BYTES)
    positions, size = located(Dealt(stored, mixing)), window_length(stored, mixing)
    for start in range(0, length - size, size):
        assert len(set(positions[start : start + size] * 15 // length)) == 15
        assert len(set(positions[start : start + size // 4] * 3 // length)) == 3


@pytest.mark.parametrize(("length", "element_bytes"), [(500_000, 76), (50_000, 3000), (10**8, 1000), (10**5, 10**5)])
def test_a_batch_of_256_holds_150_of_1000_sorted_classes_also_on_one_of_eight_ranks(length, element_bytes):
    def classes(order):
        batches = order.locate(np.arange(20 * 256)).reshape(20, 256) * 1000 // length
        return np.mean([len(set(batch)) for batch in batches])

    stored = Counted(length, length * element_bytes)
    order = shuffled(stored, derive_key(0), DEFAULT_WINDOW_BYTES)
    assert classes(order) > 170
    assert length * element_bytes < 10**9 or classes(shard_of(order, 3, 8, "spread")) > 170
    with_long_segments = shuffled(stored, derive_key(0), DEFAULT_WINDOW_BYTES, 2**20)
    assert len(next(with_long_segments.plan(0, length)).stretches) in (32, 33)


def test_an_element_is_as_likely_early_as_late_and_meets_other_neighbours():
    stored = Counted(1003, 1003 * 968)
    places = np.array([np.argsort(located(shuffled(stored, derive_key(seed), 100_000))) for seed in range(200)])
    assert np.abs(places.mean(axis=0) / 1003 - 0.5).max() < 0.1
    in_one_window = places // 92 == places[:, :1] // 92
    assert in_one_window[:, 10:-10].mean(axis=0).max() < 0.25


def test_a_rank_of_a_trillion_elements_keeps_nothing_for_each_segment():
    tracemalloc.start()
    order = shuffled(Counted(10**12, 10**15), derive_key(0), DEFAULT_WINDOW_BYTES)
    share = ContiguousDivision(False).share(order, [[[StepCount(8, 256, 1000)]]], 2, 1, [StepCount(7, 256, 0)], 3).order
    first = planned(sliced(share, range(20_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(first)) == 20_000
    assert peak < 16 * 2**20


def test_these_orders_stay_the_same():
    default = shuffled(Counted(10**7 + 3, 10**10), derive_key(0), DEFAULT_WINDOW_BYTES)
    assert default.locate(np.array([0, 1, 10**7 + 2])).tolist() == [7037160, 2868180, 2178345]
    large = shuffled(Counted(10**7 + 3, 10**10), derive_key(0), DEFAULT_WINDOW_BYTES, 2**20)
    assert large.locate(np.array([0, 1, 10**7 + 2])).tolist() == [4803751, 8727300, 6037374]
    assert part(large, 10**6, 2 * 10**6).locate(np.array([0, 1])).tolist() == [7083402, 3363548]
    small = shuffled(Counted(1000, 5 * 10**6), derive_key(1), DEFAULT_WINDOW_BYTES, 2**20)
    assert located(shard_of(small, 1, 3, "spread"))[:4].tolist() == [558, 4, 528, 449]
