"""Loader: epochs, states, transforms and the uniform shuffle."""

import copy
import json
import multiprocessing
import pickle
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snapshot_io as sio
from tests.support.elements import records
from tests.support.native import write_native

COUNT = 203


@pytest.fixture(scope="module")
def snap(tmp_path_factory):
    return sio.write(tmp_path_factory.mktemp("loader") / "s", records(COUNT), block_bytes=300).select("id")


@pytest.fixture(scope="module")
def dealt(tmp_path_factory):
    """TensorFlow's own layout, whose elements lie in three files in turn, and whose shuffles follow its blocks."""
    elements = ({"id": i, "filler": np.zeros(25_000, np.uint8)} for i in range(COUNT))
    return sio.open(write_native(tmp_path_factory.mktemp("dealt") / "s", elements, num_shards=3)).select("id")


def one_quick(first, *others):
    return [first, *(pytest.param(other, marks=pytest.mark.slow) for other in others)]


def loader_of(snap, batch_size=8, **options):
    return sio.Loader(snap, batch_size, **{"shuffle": True, "seed": 1, "window_bytes": 3000} | options)


def read(loader, steps=None):
    return [batch["id"].tolist() for batch in islice(loader, steps)]


def flat(lists):
    return [item for each in lists for item in each]


def draw(element, rng):
    return {"id": element["id"], "drawn": rng.integers(2**62)}


def draws(loader, steps=None):
    return [list(zip(b["id"].tolist(), b["drawn"].tolist(), strict=True)) for b in islice(loader, steps)]


def resumed(loader, snap, *arguments, **options):
    new = loader_of(snap, *arguments, **options)
    new.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return new


def epochs_of(snap, count=5, **options):
    loader = loader_of(snap, **options)
    return [loader.set_epoch(epoch) or read(loader) for epoch in range(count)]


@pytest.mark.parametrize("steps", [1, 3, 26, None])
def test_each_pass_is_a_new_epoch_however_it_ends(snap, steps):
    epochs, loader, got = epochs_of(snap, 3), loader_of(snap), []
    while loader.epoch < 3:
        got.append(read(loader, steps))
    assert got == [epoch[:steps] for epoch in epochs]
    assert (len({tuple(epoch[0]) for epoch in epochs}), len(loader)) == (3, len(epochs[0]))
    assert all(sorted(flat(epoch)) == list(range(COUNT)) for epoch in epochs)
    loader.set_epoch(1)
    assert [read(loader, steps), read(loader)] == [epochs[1][:steps], epochs[2]]


def test_a_pass_whose_iterator_is_kept_is_an_epoch_too(snap):
    loader = loader_of(snap)
    kept, _ = iter(loader), iter(loader)
    assert [read(kept, 2), loader.epoch, read(loader)] == [epochs_of(snap)[0][:2], 0, epochs_of(snap)[1]]
    read(kept)
    assert read(loader) == epochs_of(snap)[2]


def test_among_several_ranks_a_look_at_one_batch_is_no_epoch(snap):
    place = {"rank": 1, "world_size": 2}
    epochs, loader = epochs_of(snap, **place), loader_of(snap, **place)
    assert [read(loader, 1), read(loader, 1), read(loader, 2)] == [epochs[0][:1], epochs[0][:1], epochs[0][:2]]
    assert [read(loader, 1), read(loader), read(loader, 4)] == [epochs[1][:1], epochs[1], epochs[2][:4]]
    new = resumed(loader, snap, **place)
    assert [read(new, 1), read(new), read(new)] == [epochs[2][4:5], epochs[2][4:], epochs[3]]


def test_on_one_rank_a_look_leaves_a_loaded_state_and_a_longer_pass_does_not(snap):
    epochs, loader = epochs_of(snap), loader_of(snap)
    read(loader, 4)
    new = resumed(loader, snap)
    assert [read(new, 1), read(new, 2), read(new, 25)] == [epochs[0][4:5], epochs[0][4:6], epochs[1][:25]]
    at_last_batch = resumed(new, snap)
    assert [read(at_last_batch, 1), read(at_last_batch)] == [epochs[1][25:], epochs[2]]


def test_looks_do_not_give_the_same_batch_for_ever(snap):
    loader = loader_of(snap, rank=0, world_size=2)
    with pytest.raises(RuntimeError, match="keep one iterator"):
        for _ in range(4):
            next(iter(loader))
    loader.set_epoch(1)
    assert read(loader) == epochs_of(snap, rank=0, world_size=2)[1]


def test_set_epoch_does_not_go_back_from_a_loaded_state(snap):
    epochs, loader = epochs_of(snap), loader_of(snap)
    loader.set_epoch(3)
    read(loader, 4)
    new = resumed(loader, snap)
    for expected in (epochs[3][4:], epochs[4]):
        with pytest.raises(ValueError, match=r"set_epoch\(1\) goes back from a loaded state"):
            new.set_epoch(1)
        assert read(new) == expected


def test_an_epoch_that_is_set_during_a_pass_is_the_next_one(snap):
    loader = loader_of(snap)
    for _ in loader:
        loader.set_epoch(5)
    assert loader.epoch == 5


@pytest.mark.parametrize("shuffle", [False, True, "uniform"])
@pytest.mark.parametrize("steps", one_quick(25, 0, 1, 26, None))
def test_a_state_gives_the_rest_of_the_run_with_the_same_draws(snap, shuffle, steps):
    options = {"shuffle": shuffle, "transform": draw, "threads": 3}
    whole = loader_of(snap, **options)
    epochs = [draws(whole) for _ in range(3)]
    stopped = loader_of(snap, **options)
    draws(stopped), draws(stopped, steps)
    new = resumed(stopped, snap, **options)
    assert new.epoch == (2 if steps is None else 1)
    assert steps is None or draws(new) == epochs[1][steps:]
    assert draws(new) == epochs[2]


def test_a_state_takes_a_used_loader_back(snap):
    loader = loader_of(snap)
    first, state = read(loader, 4), loader.state_dict()
    whole = read(loader_of(snap))
    loader.set_epoch(7)
    loader.load_state_dict(state)
    assert (loader.state_dict(), first + read(loader)) == (state, whole)


VIEWS = {
    "shuffled": lambda s, window: s.shuffle(3, window_bytes=window),
    "reversed slice of a shuffle": lambda s, window: s.shuffle(3, window_bytes=2 * window)[190:7:-1],
    "padded shard": lambda s, window: s.shuffle(4, window_bytes=window).shard(1, 2, remainder="pad"),
    "slice of a uniform": lambda s, window: s.shuffle(5, uniform=True)[3:],
    "shuffled uniform": lambda s, window: s.shuffle(5, uniform=True).shuffle(6, window_bytes=window),
    "all": lambda s, window: s,
    "slice": lambda s, window: s[11:150],
    "stride": lambda s, window: s[::3],
    "indices": lambda s, window: s.shuffle(1, window_bytes=window)[np.arange(150) ** 2 % 100],
    "mask of a shuffle": lambda s, window: s.shuffle(2, window_bytes=window)[np.arange(COUNT) % 3 > 0],
    "split": lambda s, window: s.split([0.7, 0.3])[0],
    "concat": lambda s, window: sio.concat([s[:90].shuffle(7, window_bytes=window), s[50:120]]),
    "mix that repeats": lambda s, window: sio.mix([s[:20], s[20:].shuffle(8, window_bytes=window)], [1, 2], length=160),
    "slice of a mix": lambda s, window: sio.mix([s[:70], s[70:]], [1, 2]).shuffle(9, window_bytes=window)[5:],
}
LAYOUT = st.tuples(st.integers(1, 4), st.sampled_from([1, 2, 8, 64]))


def assert_any_history_gives_each_position_once_with_its_own_draw(view, stops, last, **options):
    expected = flat(draws(sio.Loader(view, 50, seed=1, transform=draw)))
    seen, saved = [], None
    for (ranks, batch_size), steps in [*stops, (last, None)]:
        loaders = [
            loader_of(view, batch_size, transform=draw, rank=rank, world_size=ranks, **options) for rank in range(ranks)
        ]
        for loader in loaders if saved else ():
            loader.load_state_dict(saved)
        results = [draws(loader, steps) for loader in loaders]
        assert len({len(batches) for batches in results}) == 1
        seen += flat(flat(results))
        saved = loaders[-1].state_dict()
        if saved["epoch"]:
            break
    assert sorted(seen) == sorted(expected)
    assert len({drawn for _, drawn in seen}) == len(view)


@pytest.mark.parametrize("name", one_quick(*VIEWS))
def test_an_elements_generator_depends_on_its_position_alone(snap, name):
    assert_any_history_gives_each_position_once_with_its_own_draw(VIEWS[name](snap, 2500), [((2, 16), 1)], (1, 64))


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(LAYOUT, st.integers(0, 9)), max_size=2), LAYOUT, st.data())
def test_so_it_does_after_any_history(snap, stops, last, data):
    name = data.draw(st.sampled_from(list(VIEWS)))
    shuffle = data.draw(st.sampled_from([False, True, "uniform"]))
    assert_any_history_gives_each_position_once_with_its_own_draw(VIEWS[name](snap, 2500), stops, last, shuffle=shuffle)


@pytest.mark.slow
@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_so_it_does_in_tensorflows_files(dealt, name, shuffle):
    view, options = VIEWS[name](dealt, 1_500_000), {"shuffle": shuffle, "window_bytes": 1_000_000}
    assert_any_history_gives_each_position_once_with_its_own_draw(view, [((3, 8), 2)], (2, 8), **options)


@pytest.mark.parametrize("shuffle", [True, "uniform"])
def test_packed_and_zipped_views_resume_too(path, shuffle):
    texts = sio.write(path, ({"id": np.full(1 + i % 7, i)} for i in range(100)))
    packed = sio.mix([texts[:40], texts[40:]], [2, 3]).pack("id", 4)
    view = sio.zip(packed, sio.write(path.parent / "numbers", ({"number": i} for i in range(len(packed)))))
    stopped = [loader_of(view, shuffle=shuffle, rank=rank, world_size=2) for rank in range(2)]
    batches = [batch for loader in stopped for batch in islice(loader, 2)]
    batches += resumed(stopped[1], view, 5, shuffle=shuffle)
    seen = flat(zip(batch["number"].tolist(), batch["id"].tolist(), strict=True) for batch in batches)
    assert sorted(seen) == list(enumerate(packed.to_numpy()["id"].tolist()))


def test_a_state_fits_the_same_view_of_moved_data_and_no_view_that_differs_a_little(path):
    def views(snap):
        numbers, halves = np.arange(1000), [snap[:500], snap[500:]]
        return [
            *(snap[np.where(numbers == changed, 0, numbers)] for changed in (1, 2)),
            *(snap[numbers != dropped] for dropped in (1, 2)),
            *(sio.mix(halves, [1, 1], length=1002, seed=seed) for seed in (0, 1)),
            *(sio.concat([snap[:1], snap[[middle]], snap[2:]]) for middle in (1, 2)),
            *(snap.pack("seq", 4, fill=fill) for fill in (0, 1)),
        ]

    states = [loader_of(view).state_dict() for view in views(sio.write(path, records(1000)))]
    for number, view in enumerate(views(sio.open(path.rename(path.parent / "moved")))):
        loader = loader_of(view)
        loader.load_state_dict(states[number])
        for state in states[:number] + states[number + 1 :]:
            with pytest.raises(ValueError, match="another view"):
                loader.load_state_dict(state)


def test_the_generator_differs_by_seed_and_epoch_and_stays_the_same_in_every_release(snap):
    loader = sio.Loader(snap[:2], 2, transform=lambda element, rng: rng.bit_generator.random_raw() % 1000)
    other = sio.Loader(snap[:2], 2, seed=1, transform=lambda element, rng: rng.bit_generator.random_raw() % 1000)
    assert [batch.tolist() for each in (loader, loader, other) for batch in each] == [
        [417, 165],
        [457, 538],
        [156, 973],
    ]


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="needs numpy 1.25")
def test_the_generator_can_spawn_others(snap):
    def spawning(element, rng):
        return [each.integers(2**62) for each in [rng, *rng.spawn(2), *rng.spawn(1)]]

    (first,), (again,) = (sio.Loader(snap[:3], 3, transform=spawning) for _ in range(2))
    assert (len(set(first.ravel())), first.tolist()) == (12, again.tolist())


def steps_of(snap, ranks, total, state=None, steps=None):
    options = {"shuffle": "uniform", "transform": draw, "world_size": ranks}
    loaders = [loader_of(snap, total // ranks, rank=rank, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    batches = [draws(loader, steps) for loader in loaders]
    assert total == ranks or len(snap) < ranks or all(flat(batches))
    return [sorted(flat(step)) for step in zip(*batches, strict=True)], loaders[0].state_dict()


@pytest.mark.parametrize("length", one_quick(49, 0, 5, 48, 53, 54, 59))
def test_uniform_steps_are_the_same_for_any_ranks_also_after_a_resume(snap, length):
    whole, _ = steps_of(snap[:length], 1, 12)
    assert sorted(number for number, _ in flat(whole)) == list(range(length))
    for ranks, stop in [(2, 1), (6, len(whole) - 1), (12, 3)]:
        assert steps_of(snap[:length], ranks, 12)[0] == whole
        if 0 < stop < len(whole):
            assert steps_of(snap[:length], 3, 12, steps_of(snap[:length], ranks, 12, steps=stop)[1])[0] == whole[stop:]


def test_the_uniform_order_stays_the_same_in_every_release(snap):
    assert read(sio.Loader(snap[:9], 2, "uniform", rank=1, world_size=2)) == [[5, 2], [4], [8]]


def test_a_uniform_view_points_to_the_uniform_shuffle(snap):
    with pytest.warns(UserWarning, match='shuffle="uniform"'):
        sio.Loader(snap.shuffle(0, uniform=True), 4, shuffle=True)


@pytest.mark.parametrize("shuffle", [True, "uniform"])
@pytest.mark.parametrize("transform", [None, draw])
def test_single_elements(snap, shuffle, transform):
    options = {"shuffle": shuffle, "transform": transform}
    loaders = [loader_of(snap, None, rank=rank, world_size=5, **options) for rank in range(5)]
    shares = [[int(element["id"]) for element in loader] for loader in loaders]
    assert sorted(flat(shares)) == list(range(COUNT))
    assert [len(share) for share in shares] == [len(loader) for loader in loaders] == [41, 41, 41, 40, 40]
    seen = [int(element["id"]) for loader in loaders for element in islice(loader, 7)]
    assert sorted(seen + flat(read(resumed(loaders[0], snap, **options)))) == list(range(COUNT))


def test_an_empty_batch_has_the_fields_that_the_transform_gives(snap):
    (batch,) = loader_of(snap[:1], transform=draw, rank=1, world_size=2)
    assert {key: (value.shape, value.dtype) for key, value in batch.items()} == dict.fromkeys(batch, ((0,), "int64"))
    assert list(batch) == ["id", "drawn"]


class NeedsTwoArguments(Exception):
    def __init__(self, a, b):
        super().__init__(a, b)


@pytest.mark.parametrize("threads", one_quick(3, 1))
@pytest.mark.parametrize(
    ("error", "caught"),
    [(KeyError("x"), KeyError), (StopIteration(), RuntimeError), (NeedsTwoArguments(1, 2), RuntimeError)],
)
def test_an_error_in_a_transform_names_the_position_and_loses_nothing(snap, threads, error, caught, borrowed_threads):
    view = snap[::-1]

    def failing(element, rng):
        if element["id"] == COUNT - 1 - 77:
            raise error
        return element

    loader, seen = loader_of(view, transform=failing, threads=threads), []
    with pytest.raises(caught, match=f"position 77: {type(error).__name__}") as raised:
        for batch in loader:
            seen.append(batch["id"].tolist())
    rest = read(resumed(loader, view))
    assert (raised.value.__cause__, seen + rest) == (error, read(loader_of(view)))
    assert COUNT - 1 - 77 in rest[0]
    assert borrowed_threads.are_back


def test_what_cannot_be_batched_is_named(snap):
    with pytest.raises(TypeError, match="returned None for the element at position 0"):
        list(sio.Loader(snap, 4, transform=lambda element, rng: None))
    with pytest.raises(sio.SpecError, match=r"position 6, field 'x'.*JsonSpec"):
        list(sio.Loader(snap, 4, transform=lambda element, rng: {"x": "six" if element["id"] == 6 else 1}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shuffle": "unifrom"}, ValueError, "True, False or 'uniform'"),
        *(({"shuffle": text}, ValueError, "not the string") for text in ("true", "False", "", "Uniform", b"no")),
        ({"transform": lambda element: element}, TypeError, "two arguments"),
        ({"transform": "flip"}, TypeError, "two arguments"),
        ({"hints": {"id": sio.TensorSpec((), "int8")}}, ValueError, "need transform"),
        ({"rank": 1}, ValueError, "both"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"threads": 0}, ValueError, "threads"),
        ({"segment_bytes": 0}, ValueError, "segment_bytes"),
        ({"batch_size": 0}, ValueError, "batch_size"),
    ],
)
def test_bad_arguments(snap, options, error, message):
    with pytest.raises(error, match=message):
        sio.Loader(snap, **options)


def test_states_that_do_not_fit_are_refused(snap):
    loader = loader_of(snap)
    read(loader, 3)
    for options in [{"shuffle": "uniform"}, {"segment_bytes": 50}, {"drop_remainder": True}]:
        with pytest.raises(ValueError, match=f"another {next(iter(options))}"):
            resumed(loader, snap, **options)
        with pytest.raises(ValueError, match="another"):
            resumed(loader_of(snap, **options), snap)
    for changed in [{"epoch": -1}, {"lanes": [[0, [[1, 8]]]]}, {"stages": None}]:
        with pytest.raises(ValueError, match="changed since"):
            loader.load_state_dict(loader.state_dict() | changed)
    with pytest.raises(ValueError, match="not the state"):
        loader.load_state_dict({"epoch": 1})
    loader.load_state_dict(loader.state_dict() | {"lanes": [[0, [[1, 8, 99]]]]})
    with pytest.raises(ValueError, match="99 steps of 26"):
        read(loader)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_its_own_way(snap, duplicate):
    loader = loader_of(snap)
    read(loader)
    assert read(duplicate(loader)) == read(loader)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_counts_its_own_epochs(snap):
    loader = loader_of(snap)
    child = multiprocessing.get_context("fork").Process(target=read, args=(loader,))
    child.start()
    child.join()
    assert (child.exitcode, loader.epoch) == (0, 0)


@pytest.mark.slow
def test_a_shuffle_of_very_many_shards_has_one_order_on_any_threads(path):
    snap = sio.write(path, ({"id": i} for i in range(240)), block_bytes=16, shard_bytes=16)
    one, three = (flat(read(loader_of(snap, threads=threads))) for threads in (1, 3))
    assert snap.info.num_shards > 100
    assert one == three != sorted(one) == list(range(240))
