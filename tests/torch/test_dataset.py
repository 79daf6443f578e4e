import copy
import functools
import gc
import json
import multiprocessing
import os
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._columns.batches import rows_of
from tests.support.elements import assert_same, records
from tests.support.every_kind import EVERY_KIND, HINTS
from tests.support.optional import need

torch = need("torch")
StatefulDataLoader = need("torchdata.stateful_dataloader").StatefulDataLoader
SnapshotDataset = need("snapshot_io.torch").SnapshotDataset
collate = need("snapshot_io.torch").collate
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital", "ignore:.*fork")
COUNT = 203
# A worker from this server gets the dataset as a pickle, like a spawned one, and needn't import torch again.
multiprocessing.set_forkserver_preload(["snapshot_io.torch"])


@pytest.fixture(scope="module")
def snap(tmp_path_factory):
    return sio.write(tmp_path_factory.mktemp("torch") / "s", records(COUNT), block_bytes=300)


def dataset(snap, **options):
    return SnapshotDataset(snap, **{"batch_size": 8, "shuffle": True, "seed": 1, "window_bytes": 3000} | options)


def batches(loader, most=None):
    found = []
    for batch in loader if most != 0 else ():
        found.append(batch["id"].tolist())
        if len(found) == most:
            break
    return found


def flat(lists):
    return [item for each in lists for item in each]


def test_a_snapshot_is_a_map_style_dataset_with_batched_fetches(snap, monkeypatch):
    monkeypatch.setattr(sio.Snapshot, "__getitem__", lambda *_: pytest.fail("fetched one by one"))
    loader = DataLoader(snap.select("id", "x", "name"), batch_size=16, shuffle=True)
    assert sorted(flat(batches(loader))) == list(range(COUNT))


def test_tensors_can_be_written(path):
    tensor = torch.tensor([1.5, 2.0], requires_grad=True)
    expected = (np.array([1.5, 2], np.float32), np.array([1.5, 2], ml_dtypes.bfloat16))
    assert_same(sio.write(path, [(tensor, tensor.bfloat16())]), [expected])


def test_every_kind_of_field_arrives_usable_from_a_worker(path):
    elements = [
        {
            "b": np.full(2, i, ml_dtypes.bfloat16),
            "v": np.full(i, i, ml_dtypes.bfloat16),
            "s": str(i),
            "t": np.datetime64(i, "s"),
            "r": sio.Ragged([i], [0, 1]),
        }
        for i in (1, 2)
    ]
    (batch,) = DataLoader(SnapshotDataset(sio.write(path, elements), 2), batch_size=None, num_workers=1)
    assert (batch["b"].dtype, batch["b"].tolist(), batch["s"]) == (torch.bfloat16, [[1, 1], [2, 2]], ["1", "2"])
    assert (batch["v"][1].dtype, batch["v"].to_padded(-1).tolist()) == (torch.bfloat16, [[1, -1], [2, 2]])
    assert (batch["t"].tolist(), batch["r"].to_list()) == ([1, 2], [[[1]], [[2]]])


def test_set_epoch_reaches_persistent_workers(snap):
    data = dataset(snap)
    loader = DataLoader(data, batch_size=None, num_workers=2, persistent_workers=True)
    epochs = []
    for epoch in (0, 1, 0):
        data.set_epoch(epoch)
        epochs.append(batches(loader))
        assert (sorted(flat(epochs[-1])), len(epochs[-1])) == (list(range(COUNT)), len(loader))
    assert epochs[0] == epochs[2] != epochs[1]
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        data.state_dict()


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_resumes_exactly_again_and_again_and_across_epochs(snap, workers, persistent):
    def make():
        data = dataset(snap)
        return data, StatefulDataLoader(data, batch_size=None, num_workers=workers, persistent_workers=persistent)

    data, loader = make()
    expected = flat(data.set_epoch(epoch) or batches(loader) for epoch in range(3))
    got, state, epoch = [], None, 0
    # 26 batches make an epoch, so one stop comes after its last batch, and one after its loop has ended.
    for most in (5, 3, 18, None, 7, None, None):
        data, loader = make()
        if state is not None:
            loader.load_state_dict(state)
        data.set_epoch(epoch)
        got += batches(loader, most)
        state, epoch = loader.state_dict(), epoch + (most is None)
    assert got == expected


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 2), (2, 2)])
def test_resuming_with_other_workers(snap, before, after):
    loader = StatefulDataLoader(dataset(snap), batch_size=None, num_workers=before)
    whole, first = batches(loader), loader.dataset.set_epoch(0) or batches(loader, 7)
    data = dataset(snap)
    data.load_state_dict(loader.state_dict())
    resumed = DataLoader(data, batch_size=None, num_workers=after)
    rest = batches(resumed)
    assert sorted(flat(first + rest)) == list(range(COUNT))
    assert before != after or first + rest == whole
    assert len(flat(batches(resumed))) == COUNT


def test_a_stateful_loader_resumes_with_other_ranks(snap):
    def loader(rank, ranks):
        return StatefulDataLoader(dataset(snap, rank=rank, world_size=ranks), batch_size=None, num_workers=2)

    old = [loader(rank, 2) for rank in range(2)]
    seen, state = flat(batches(each, 5) for each in old), old[1].state_dict()
    for rank in range(3):
        new = loader(rank, 3)
        new.load_state_dict(state)
        seen += batches(new)
    assert sorted(flat(seen)) == list(range(COUNT))


def test_the_state_is_small_and_is_refused_elsewhere(snap, path):
    data = dataset(snap)
    data.set_epoch(4)
    first, state = batches(data, 3), data.state_dict()
    assert len(json.dumps(state)) < 250
    again = dataset(snap)
    again.load_state_dict(state)
    assert (again.epoch, first + batches(again)) == (4, data.set_epoch(4) or batches(data))
    for other in (dataset(sio.write(path, records(COUNT))), dataset(snap[::-1]), dataset(snap, seed=2)):
        with pytest.raises(ValueError, match="another"):
            other.load_state_dict(state)


def test_going_back_to_a_state_of_an_earlier_epoch(snap):
    data = dataset(snap)
    whole, _, state = batches(dataset(snap)), batches(data, 3), data.state_dict()
    data.set_epoch(1)
    batches(DataLoader(data, batch_size=None, num_workers=1), 2)
    data.load_state_dict(state)
    assert batches(data) == whole[3:]


def test_forked_workers_read_from_an_object_store(s3):
    snap = sio.write(s3.url, records(40), storage_options=s3.options)
    loader = DataLoader(dataset(snap), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(flat(batches(loader))) == list(range(40))


def test_a_shallow_copy_counts_its_own_batches_and_epochs(snap):
    data = dataset(snap)
    _, state = batches(data, 3), data.state_dict()
    copied = batches(copy.copy(data), 5)
    assert (data.state_dict(), copied) == (state, batches(data, 5))


def loader_for(snap, workers, persistent=False, kind=DataLoader, context=None, **options):
    workings = {"num_workers": workers, "persistent_workers": persistent, "multiprocessing_context": context}
    return kind(dataset(snap, **options), batch_size=None, **workings)


@functools.cache
def epoch_of(snap, epoch, workers, **options):
    loader = loader_for(snap, workers, **options)
    loader.dataset.set_epoch(epoch)
    return batches(loader)


LOADERS = pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])


@pytest.mark.parametrize(
    ("workers", "persistent", "context"),
    [
        (0, False, None),
        (2, False, None),
        (2, True, None),
        pytest.param(1, False, "forkserver", marks=pytest.mark.slow),
        pytest.param(2, True, "forkserver", marks=pytest.mark.slow),
    ],
)
def test_each_pass_is_a_new_epoch_however_it_ends(snap, workers, persistent, context):
    loader, ends = loader_for(snap, workers, persistent, context=context), [1, None, 26]
    assert [batches(loader, end) for end in ends] == [epoch_of(snap, n, workers)[:end] for n, end in enumerate(ends)]
    assert batches(loader.dataset) == epoch_of(snap, 3, 0)
    loader.dataset.set_epoch(1)
    assert batches(loader) == epoch_of(snap, 1, workers)


@LOADERS
def test_among_several_ranks_a_look_is_no_epoch_but_a_longer_pass_is(snap, workers, persistent):
    place = {"rank": 0, "world_size": 2, "batch_size": 4}
    loader, epochs = (
        loader_for(snap, workers, persistent, **place),
        [epoch_of(snap, n, workers, **place) for n in (0, 1)],
    )
    assert [batches(loader, end) for end in (1, 10, 1, None)] == [
        epochs[0][:1],
        epochs[0][:10],
        epochs[1][:1],
        epochs[1],
    ]


def test_a_rank_that_cannot_tell_a_look_from_an_epoch_asks(snap):
    place = {"rank": 0, "world_size": 2, "batch_size": None}
    loader = DataLoader(dataset(snap, **place), batch_size=8, collate_fn=collate)
    first = batches(loader, 1)
    with pytest.raises(RuntimeError, match="Call set_epoch"):
        batches(loader)
    loader.dataset.set_epoch(0)
    assert first == batches(loader)[:1] != batches(loader)[:1]
    unshuffled = DataLoader(dataset(snap, shuffle=False, **place), batch_size=8, collate_fn=collate)
    assert batches(unshuffled, 1) == batches(unshuffled)[:1]


@pytest.mark.parametrize("workers", [0, 2])
def test_on_one_rank_a_look_leaves_a_loaded_state(snap, workers):
    saving, loader = (loader_for(snap, workers, kind=kind) for kind in (StatefulDataLoader, DataLoader))
    first = batches(saving, 3)
    loader.dataset.load_state_dict(saving.state_dict())
    batches(loader, 1)
    assert first + batches(loader) == epoch_of(snap, 0, workers)


@LOADERS
def test_an_epoch_that_a_loader_gave_in_place_of_a_finished_one_does_not_come_again(snap, workers, persistent):
    saving, loader = (loader_for(snap, workers, persistent, StatefulDataLoader) for _ in "ab")
    batches(saving)
    loader.load_state_dict(saving.state_dict())
    loader.dataset.set_epoch(0)
    assert batches(loader) == epoch_of(snap, 1, workers)
    with pytest.raises(ValueError, match="from the next if its loop had ended"):
        loader.dataset.set_epoch(1)
    loader.dataset.set_epoch(2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_look_that_has_used_up_a_loaders_state_is_refused(snap, ranks):
    place = {"rank": 0, "world_size": ranks, "batch_size": 4}
    saving, loader = (loader_for(snap, 2, kind=StatefulDataLoader, **place) for _ in "ab")
    batches(saving, 3)
    loader.load_state_dict(saving.state_dict())
    batches(loader, 1)
    with pytest.raises(RuntimeError, match="load it after looking"):
        batches(loader)


@LOADERS
@pytest.mark.parametrize(("steps", "chosen"), [(5, None), (None, None), (None, 4), (5, 4), (26, 4)])
def test_passes_count_on_from_a_loaders_state(snap, workers, persistent, steps, chosen):
    saving, loader = (loader_for(snap, workers, persistent, StatefulDataLoader) for _ in "ab")
    saving.dataset.set_epoch(3)
    first = batches(saving, steps)
    loader.load_state_dict(saving.state_dict())
    if chosen:
        loader.dataset.set_epoch(chosen)
    elif steps:
        assert first + batches(loader) == epoch_of(snap, 3, workers)
    # The loader restores whose turn it was, even if a new epoch begins.
    assert sorted(batches(loader)) == sorted(epoch_of(snap, 4, workers))
    assert batches(loader) == epoch_of(snap, 5, workers)


@LOADERS
@pytest.mark.parametrize(("saved", "steps", "left"), [(1, 20, 6), (3, None, 26)])
def test_a_loop_that_counts_from_zero_after_a_state_is_stopped(snap, workers, persistent, saved, steps, left):
    saving, loader = (loader_for(snap, workers, persistent, StatefulDataLoader) for _ in "ab")
    saving.dataset.set_epoch(saved)
    batches(saving, steps)
    loader.load_state_dict(saving.state_dict())
    loader.dataset.set_epoch(0)
    assert len(batches(loader)) == left
    with pytest.raises(ValueError, match="goes back from a loaded state"):
        loader.dataset.set_epoch(1)


class Rounds(torch.utils.data.IterableDataset):
    def __init__(self, data, sets_epochs):
        self.data, self.sets_epochs = data, sets_epochs

    def __iter__(self):
        for epoch in range(3):
            if self.sets_epochs:
                self.data.set_epoch(epoch)
            yield from self.data


@pytest.mark.parametrize("sets_epochs", [False, True])
def test_workers_that_go_round_by_themselves(snap, sets_epochs):
    loader = DataLoader(Rounds(dataset(snap), sets_epochs), batch_size=None, num_workers=2)
    assert batches(loader) == flat(epoch_of(snap, epoch, 2) for epoch in range(3))


def test_a_transform_may_reuse_a_tensor(snap):
    buffer = torch.zeros((), dtype=torch.int64)
    data = dataset(snap, shuffle=False, batch_size=None, transform=lambda e, rng: {"id": buffer.fill_(int(e["id"]))})
    assert flat(batches(DataLoader(data, batch_size=8))) == list(range(COUNT))


def test_a_batch_is_not_compared_as_a_whole(path):
    elements = [{"varying": [1] * n, "gaps": n or None, "items": [{"a": 1}] * n} for n in range(3)]
    (batch,) = SnapshotDataset(sio.write(path, elements), 3)
    for field in batch.values():
        with pytest.raises(TypeError, match="element by element"):
            _ = field == 1


def test_the_arguments_reach_the_stream(snap):
    ranks = [batches(dataset(snap, drop_remainder=True, rank=rank, world_size=3)) for rank in range(3)]
    assert {len(batch) for batch in flat(ranks)} == {8}
    assert len(set(flat(flat(ranks)))) == COUNT // 24 * 24


def test_what_is_no_state_or_a_stale_one_is_refused(snap):
    with pytest.raises(ValueError, match="not the state"):
        dataset(snap).load_state_dict({"epoch": 1})
    loader = StatefulDataLoader(dataset(snap), batch_size=None, num_workers=1, snapshot_every_n_steps=2)
    batches(loader, 3)
    with pytest.raises(ValueError, match="snapshot_every_n_steps=1"):
        dataset(snap).load_state_dict(loader.state_dict())


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_a_thousand_idle_datasets_hold_few_descriptors(snap):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    datasets = [dataset(snap) for _ in range(1000)]
    assert len(os.listdir("/proc/self/fd")) - before <= 8
    for epoch, data in enumerate(datasets):
        data.set_epoch(epoch)
    assert [data.epoch for data in datasets] == list(range(1000))
    del datasets, data
    assert len(os.listdir("/proc/self/fd")) <= before


def draw(element, rng):
    return {"id": element["id"], "drawn": torch.tensor(rng.integers(2**62))}


@pytest.mark.parametrize("shuffle", [True, "uniform"])
def test_workers_transform_as_a_loader_does_and_the_two_take_each_others_states(snap, shuffle):
    def draws(loader, most=None):
        return [sorted(zip(b["id"].tolist(), b["drawn"].tolist(), strict=True)) for b in islice(loader, most)]

    options = {"shuffle": shuffle, "transform": draw, "seed": 1, "window_bytes": 3000}
    plain, data = sio.Loader(snap, 8, **options), dataset(snap, **options)
    whole, after_epoch = draws(plain), plain.state_dict()
    stateful = StatefulDataLoader(data, batch_size=None, num_workers=2)
    first = draws(stateful, 5)
    plain.load_state_dict(stateful.state_dict())
    rest = draws(plain)
    assert sorted(flat(first + rest)) == sorted(flat(whole))
    assert shuffle is True or first + rest == whole
    data.load_state_dict(after_epoch)
    assert (data.epoch, draws(data)) == (1, draws(plain))
    plain.load_state_dict(data.state_dict())
    data.load_state_dict(data.state_dict())
    assert (plain.epoch, draws(plain)) == (data.epoch, draws(data)) == (1, [])


def test_an_error_in_a_workers_transform_names_the_position(snap):
    data = dataset(snap, transform=lambda element, rng: 1 // (int(element["id"]) - 77))
    with pytest.raises(ZeroDivisionError, match="position 77"):
        list(DataLoader(data, batch_size=None, num_workers=1))


def test_single_elements_resume_under_a_loader_that_batches_them(snap):
    def make():
        return StatefulDataLoader(dataset(snap, batch_size=None), batch_size=8, num_workers=2, collate_fn=collate)

    loader, resumed = make(), make()
    whole, first = batches(make()), batches(loader, 5)
    resumed.load_state_dict(loader.state_dict())
    assert first + batches(resumed) == whole
    assert (sorted(flat(whole)), len(loader.dataset)) == (list(range(COUNT)), COUNT)


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (3, 1)])
def test_collate_gives_the_batches_that_the_dataset_does(path, size, workers):
    def described(batch):
        return {key: (type(field), repr(rows_of(field, size, as_lists=True))) for key, field in batch.items()}

    snap = sio.write(path, [EVERY_KIND[0] | {"rare": 1}, *EVERY_KIND[1:]], hints=HINTS)
    loader = DataLoader(snap, batch_size=size, num_workers=workers, collate_fn=collate)
    expected = list(map(described, SnapshotDataset(snap, size)))
    assert list(map(described, loader)) == expected
    assert size == 1 or [described(collate(list(snap), hints=HINTS))] == expected


def test_collate_refuses_what_makes_no_batch():
    for elements, error, message in [
        ([], ValueError, "at least one"),
        ({"id": torch.ones(2)}, TypeError, "batch_size"),
        ([{"a": 1}, {"a": b"x"}], sio.SpecError, "Element 1 of the batch, field 'a'"),
    ]:
        with pytest.raises(error, match=message):
            collate(elements)


def test_a_forked_rank_keeps_its_own_epoch_and_state(snap):
    data = dataset(snap)
    whole, _ = batches(dataset(snap)), batches(data, 3)
    data.load_state_dict(data.state_dict())

    def rank():
        assert batches(DataLoader(data, batch_size=None, num_workers=1)) == whole[3:]
        data.set_epoch(4)

    child = multiprocessing.get_context("fork").Process(target=rank)
    child.start()
    child.join()
    assert (child.exitcode, data.epoch, batches(data)) == (0, 0, whole[3:])
