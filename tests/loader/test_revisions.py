"""A saved state, after the snapshot has had another revision."""

import json
from itertools import islice

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import ids, records
from tests.support.revised import docs, side
from tests.support.version_1001 import put_1001

OPTIONS = {"shuffle": True, "window_bytes": 2000}
PLAIN = {
    "whole": lambda snap: snap,
    "select": lambda snap: snap.select("id"),
    "split": lambda snap: snap.split([0.7, 0.3])[0].split([0.2, 0.8])[1].select("id"),
    "split by key": lambda snap: snap.split([0.7, 0.3], key="id")[0],
}
OTHERS = {
    "shuffle": lambda snap: snap.shuffle(1, window_bytes=900)[3:],
    "mask": lambda snap: snap[snap.select("id").to_numpy()["id"] % 4 > 0],
    "mix": lambda snap: sio.mix([snap.split([0.5, 0.5], key="id")[0], snap[::2]], [1, 1], length=200),
    "zip": lambda snap: sio.zip(snap.select("id"), snap.select("text")),
}


def ids_in(batches):
    return [int(value) for batch in batches for value in batch["id"]]


def stopped(snap, steps=2, **options):
    """A state after some steps, and the ids that were left."""
    loader = sio.Loader(snap, 4, **OPTIONS | options)
    batches = iter(loader)
    list(islice(batches, steps))
    return json.loads(json.dumps(loader.state_dict())), ids_in(batches)


def resumed(snap, state, size=4, **options):
    loader = sio.Loader(snap, size, **OPTIONS | options)
    loader.load_state_dict(state)
    return loader


@pytest.fixture(params=["first revision", "after a deletion"])
def snap(request, path):
    snap = sio.write(path, docs(100))
    return snap if request.param == "first revision" else sio.revise(path, snap[np.arange(100) % 9 > 0])


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_a_state_outlasts_changes_to_fields_and_metadata(path, snap, name):
    view = (PLAIN | OTHERS)[name]
    state, rest = stopped(view(snap))
    extra = side(path, [{"a": np.zeros(99)}] * len(snap))
    snap = sio.revise(path, sio.zip(snap.select("id", "text"), extra), metadata={"new": 1})
    sio.tag(path, "v1")
    sio.prune(path, keep=1, delete=True)
    assert ids_in(resumed(view(sio.open(path)), state)) == rest


@pytest.mark.parametrize("name", PLAIN)
def test_after_appends_the_saved_epoch_ends_on_the_old_elements(path, snap, name):
    state, rest = stopped(PLAIN[name](snap))
    sio.write(path, docs(50, 100), mode="append")
    loader = resumed(PLAIN[name](sio.open(path)), state)
    first = next(iter(loader))
    sio.write(path, docs(50, 150), mode="append")
    sio.compact(path)
    sio.prune(path, keep=1, delete=True)
    view = PLAIN[name](sio.open(path))
    loader = resumed(view, json.loads(json.dumps(loader.state_dict())))
    assert ids_in([first, *loader]) == rest
    for later in (loader, resumed(view, loader.state_dict())):
        assert (later.epoch, sorted(ids_in(later))) == (1, ids(view))


def test_other_ranks_share_the_rest_of_the_old_elements(path, snap):
    states, rests = zip(*(stopped(snap, rank=rank, world_size=2) for rank in range(2)), strict=True)
    grown = sio.write(path, docs(50, 100), mode="append")
    loaders = [resumed(grown, states[0], 5, rank=rank, world_size=3, transform=lambda e, rng: e) for rank in range(3)]
    assert sorted(value for loader in loaders for value in ids_in(loader)) == sorted(rests[0] + rests[1])


def test_version_1001_keeps_its_order_through_an_append(path):
    state, rest = stopped(sio.open(put_1001(path, "thirty")), window_bytes=500)
    assert ids_in(resumed(sio.write(path, records(9, 30), mode="append"), state, window_bytes=500)) == rest


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("whole", lambda path: sio.revise(path, sio.open(path)[:-1])),
        ("whole", lambda path: sio.write(path, sio.open(path), mode="overwrite")),
        ("split", lambda path: (sio.revise(path, sio.open(path)[1:]), sio.write(path, docs(9), mode="append"))),
        *((name, lambda path: sio.write(path, docs(9, 100), mode="append")) for name in OTHERS),
    ],
)
def test_any_other_change_says_which_revision_to_open(path, snap, name, change):
    view, number = (PLAIN | OTHERS)[name], snap.info.revision
    state, rest = stopped(view(snap))
    sio.tag(path, "trained on")
    change(path)
    with pytest.raises(ValueError, match=rf"sio.open\('.*data.snap', revision={number}\)"):
        resumed(view(sio.open(path)), state)
    assert ids_in(resumed(view(sio.open(path, revision=number)), state)) == rest


def test_only_the_source_that_has_changed_is_named(path, snap):
    other = side(path, docs(9))
    state, _ = stopped(sio.concat([other, snap]))
    with pytest.raises(ValueError, match=r"data\.snap") as caught:
        resumed(sio.concat([other, sio.revise(path, snap[1:])]), state)
    assert "side" not in str(caught.value)


def test_other_elements_in_the_place_of_appended_ones_are_told_apart(path, snap):
    number = snap.info.revision
    state, _ = stopped(sio.write(path, docs(8, 200), mode="append"))
    sio.revise(path, sio.open(path, number))
    with pytest.raises(ValueError, match=f"revision={number + 1}"):
        resumed(sio.write(path, docs(8, 300), mode="append"), state)


@pytest.mark.parametrize("whole", [False, True])
def test_a_pack_outlasts_other_fields_but_not_its_own(path, whole):
    snap = sio.write(path, ({"id": np.arange(i % 7), "n": i} for i in range(60)))
    loader = sio.Loader(snap.pack("id", 8, whole=whole), 2)
    next(iter(loader))
    snap = sio.revise(path, snap.rename({"n": "a"}))
    sio.Loader(snap.pack("id", 8, whole=whole), 2).load_state_dict(loader.state_dict())
    snap = sio.revise(path, sio.zip(snap.select("a"), side(path, ({"id": np.arange(i % 5 + 1)} for i in range(60)))))
    with pytest.raises(ValueError, match="revision=1"):
        sio.Loader(snap.pack("id", 8, whole=whole), 2).load_state_dict(loader.state_dict())
