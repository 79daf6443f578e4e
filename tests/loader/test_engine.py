"""Dividing epochs and resuming them, with no framework and no processes."""

import json
import subprocess
import sys
from itertools import chain, islice, zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io._loader.division import ContiguousDivision, StepCount, steps_for
from snapshot_io._loader.engine import EpochEngine
from snapshot_io._loader.state import ALONE, Consumer, Member
from snapshot_io._order.base import Counted, Stored
from snapshot_io._order.shuffle import part, shuffled
from tests.support.elements import noise, records

COUNT = 203


@pytest.fixture(scope="module")
def snap(tmp_path_factory):
    return sio.write(tmp_path_factory.mktemp("engine") / "s", records(COUNT), block_bytes=300).select("id")


class Process:
    """Which worker a engine believes itself to be in."""

    member = None

    def __call__(self):
        return self.member


def in_worker(engine, member):
    copied = engine.independent_copy()
    copied._channel.worker.member = member
    return copied


def engine_of(snap, batch_size=8, **options):
    defaults = {"shuffle": True, "seed": 1, "drop_remainder": False, "window_bytes": 3000, "worker": Process()}
    return EpochEngine(snap, batch_size, **defaults | options)


def read(engine, steps=None, rank=ALONE, **options):
    return [batch["id"].tolist() for batch in islice(engine.begin_pass(Consumer(rank, **options)), steps)]


def flat(lists):
    return list(chain.from_iterable(lists))


def play_loader(engine, rank, workers, steps=None):
    """What a loader with that many workers yields, and their states."""
    copies = [in_worker(engine, Member(number, workers)) for number in range(workers)]
    waiting = [each.begin_pass(Consumer(rank)) for each in copies]
    yielded = []
    while waiting and len(yielded) != steps:
        batches = waiting.pop(0)
        if (batch := next(batches, None)) is not None:
            yielded.append(batch["id"].tolist())
            waiting.append(batches)
    return yielded, [each.state() for each in copies]


def test_a_dispatcher_gets_no_short_batch_before_the_last_after_a_state_of_other_batches(snap):
    seen, states = play_loader(engine_of(snap, 3), ALONE, 2, steps=5)
    engine = engine_of(snap, 8)
    engine.load(states)
    lanes = [read(in_worker(engine, Member(number, 2)), is_dispatcher=True) for number in range(2)]
    rest = [batch for turn in zip_longest(*lanes) for batch in turn if batch is not None]
    assert [len(batch) for batch in rest] == [8] * 23 + [4]
    assert sorted(flat(seen + rest)) == list(range(COUNT))


def test_it_imports_no_framework():
    code = "import sys, snapshot_io._loader.engine; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("length", "ranks", "batch_size", "drop_remainder", "sizes"),
    [
        (24, 3, 4, False, [12, 12]),
        (29, 3, 4, False, [12, 12, 5]),
        (29, 3, 4, True, [12, 12]),
        (25, 3, 4, False, [12, 10, 3]),
        (7, 3, 1, False, [3, 3, 1]),
        (2, 3, 4, False, [2]),
        (0, 3, 4, False, []),
    ],
)
def test_the_sizes_of_steps(length, ranks, batch_size, drop_remainder, sizes):
    steps = steps_for(length, ranks, batch_size, drop_remainder)
    assert [steps.elements_in(step + 1) - steps.elements_in(step) for step in range(steps.length)] == sizes


LAYOUT = st.tuples(st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 2, 8, 64]))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(LAYOUT, st.integers(0, 9)), max_size=3),
    LAYOUT,
    st.sampled_from([False, True, "uniform"]),
    st.sampled_from([0, 3, 65, COUNT]),
)
def test_any_history_of_layouts_yields_each_element_once(snap, stops, last, shuffle, length):
    seen, saved = [], None
    for (ranks, workers, batch_size), steps in [*stops, (last, None)]:
        results = []
        for rank in range(ranks):
            engine = engine_of(snap[:length], batch_size, shuffle=shuffle)
            if saved is not None:
                engine.load(json.loads(json.dumps(saved)))
            results.append(play_loader(engine, Member(rank, ranks), workers, steps))
        assert len({len(yielded) for yielded, _ in results}) == 1
        assert all(states == results[0][1] for _, states in results)
        sizes = [len(batch) for yielded, _ in results for batch in yielded]
        assert max(sizes, default=0) <= batch_size
        assert stops or batch_size == 1 or length < ranks or 0 not in sizes
        seen += flat(flat(yielded for yielded, _ in results))
        saved = results[0][1]
    assert sorted(seen) == list(range(length))


@pytest.mark.parametrize("steps", [0, 4, 26])
def test_the_same_layout_goes_on_with_the_same_batches(snap, steps):
    whole, _ = play_loader(engine_of(snap), ALONE, 3)
    _, states = play_loader(engine_of(snap), ALONE, 3, steps)
    engine = engine_of(snap)
    engine.load(states)
    assert play_loader(engine, ALONE, 3)[0] == whole[steps:]


def uniform_steps(snap, ranks, workers, total, states=None, steps=None):
    results = []
    for rank in range(ranks):
        engine = engine_of(snap, total // ranks, shuffle="uniform")
        if states:
            engine.load(states)
        results.append(play_loader(engine, Member(rank, ranks), workers, steps))
    return [sorted(flat(step)) for step in zip(*(batches for batches, _ in results), strict=True)], results[0][1]


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=4))
def test_uniform_steps_are_the_same_for_any_ranks_and_workers(snap, stops):
    seen, states = [], None
    for ranks, workers, steps in stops:
        batches, states = uniform_steps(snap[:195], ranks, workers, 12, states, steps)
        seen += batches
    assert seen + uniform_steps(snap[:195], 2, 2, 12, states)[0] == uniform_steps(snap[:195], 1, 1, 12)[0]
    with_another_total = [uniform_steps(snap[:195], 2, workers, 10, states)[0] for workers in (1, 2, 3)]
    assert with_another_total[0] == with_another_total[1] == with_another_total[2]


@pytest.mark.parametrize("follows_blocks", [False, True])
def test_a_rank_works_out_only_the_shares_that_it_reads(follows_blocks, monkeypatch):
    stored = Stored(np.arange(0, 10**8 + 1, 1000), 10**11) if follows_blocks else Counted(10**8, 10**11)
    order, made = shuffled(stored, 1, 2**25), []
    monkeypatch.setattr("snapshot_io._loader.division.part", lambda *arguments: made.append(1) or part(*arguments))
    share = ContiguousDivision(False).share(order, [], 1, 0, [StepCount(4096, 32, 10), StepCount(4095, 32, 0)], 2000)
    next(share.order.plan(0, share.order.length))
    assert len(made) < 20


def test_the_saved_form(snap):
    engine = engine_of(snap)
    engine.load(play_loader(engine_of(snap), Member(0, 2), 2, 3)[1])
    read(engine, 1)
    state = engine.state()
    assert isinstance(state.pop("snapshot"), int)
    assert state == {
        "snapshot_io": 1,
        "shuffle": 1,
        "seed": 1,
        "drop_remainder": 0,
        "window_bytes": 3000,
        "epoch": 0,
        "stages": [[[[2, 8, 2]], [[2, 8, 1]]]],
        "workers": 1,
        "lanes": [[0, [[1, 8, 1]]]],
    }


def test_states_that_do_not_say_what_is_left_are_refused(snap):
    early, late = (play_loader(engine_of(snap), ALONE, 2, steps)[1] for steps in (2, 4))
    for states, message in [
        (early[:1], "one worker of 2"),
        (early + late, "different steps"),
        ([early[0], early[1] | {"epoch": 1}], "different steps"),
        ([early[0] | {"snapshot_io": 2}], "newer snapshot_io"),
        ([engine_of(snap[1:]).state()], "another view"),
        ([engine_of(snap, seed=2).state()], "another seed"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine_of(snap).load(states)
    worker = in_worker(engine_of(snap), Member(0, 3))
    worker.load(early[:1])
    with pytest.raises(ValueError, match="another number of workers"):
        worker.begin_pass(Consumer())


@pytest.fixture(scope="module")
def epochs(snap):
    engine = engine_of(snap)
    return [engine.set_epoch(epoch) or read(engine) for epoch in range(3)]


@pytest.fixture
def state(snap):
    """After five batches of epoch 1."""
    engine = engine_of(snap)
    engine.set_epoch(1)
    read(engine, 5)
    return engine.state()


@pytest.mark.parametrize("worker", [None, ALONE])
def test_a_later_epoch_that_was_just_set_wins_over_a_state(snap, epochs, state, worker):
    for epoch, expected in enumerate([epochs[1][5:], epochs[1][5:], epochs[2]]):
        engine = engine_of(snap)
        engine.set_epoch(epoch)
        engine = in_worker(engine, worker)
        engine.load([state])
        assert read(engine) == expected


def test_set_epoch_keeps_only_a_state_of_that_epoch(snap, epochs, state):
    for epoch, expected in enumerate([epochs[1][5:], epochs[2]], start=1):
        engine = engine_of(snap)
        engine.load([state])
        engine.set_epoch(epoch)
        assert (engine.is_about_to_resume, read(engine), engine.is_about_to_resume) == (epoch == 1, expected, False)


def test_a_counted_epoch_stands_in_until_set_epoch_is_called(snap, epochs, state):
    engine = engine_of(snap)
    assert (read(engine, epoch=2), engine.epoch) == (epochs[2], 2)
    engine.load([state])
    assert read(engine, epoch=1) == epochs[1][5:]
    engine.load([state])
    assert read(engine, epoch=2) == epochs[2]
    engine.set_epoch(0)
    assert read(engine, epoch=1) == epochs[0]


def test_a_count_that_is_behind_a_state_is_overruled(snap, epochs, state):
    engine = engine_of(snap)
    engine.load([state])
    assert [read(engine, epoch=0), read(engine, epoch=1)] == [epochs[1][5:], epochs[2]]


def test_a_rank_reads_about_its_share(path):
    snap = sio.write(path, noise(4000), block_bytes=20_000)
    with sio.profile() as profile:
        assert len(flat(read(engine_of(snap, window_bytes=500_000), rank=Member(1, 4)))) == 1000
    assert profile.stages["storage"].bytes < 1.5 * snap.info.stored_bytes / 4
