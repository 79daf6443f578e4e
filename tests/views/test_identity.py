"""What tells one view from another, for Grain's checkpoints and for our own."""

import shutil

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import ids, records
from tests.support.native import write_native
from tests.support.optional import need

COUNT = 400


def views_of(folder):
    a, b = sio.open(folder / "a"), sio.open(folder / "b")
    indices = np.arange(COUNT)
    indices[1] = 2
    views = [a, b, a[1:], a[:-1], a.shuffle(0), a.shuffle(1), a[np.arange(COUNT)[::-1]], a[indices]]
    views += [a[np.arange(COUNT) != missing] for missing in (1, 2)]
    views += [*a.split([0.5, 0.5]), a.split([0.5, 0.5], seed=1)[0], a.split([0.5, 0.5], key="name")[0]]
    views += [sio.concat([a, b]), sio.concat([b, a]), sio.concat([a[indices], b])]
    views += [sio.zip(a.select("id"), other.select("x")) for other in (a, b, b.shuffle(0))]
    views += [
        sio.mix([a, b], weights, length=900, seed=seed) for weights, seed in [([1, 1], 0), ([1, 1], 1), ([1, 1.01], 0)]
    ]
    views += [a.pack("seq", 8), a.pack("seq", 9), a.pack("seq", 8, fill=1), a.pack("seq", 8, whole=True)]
    return [*views, a[indices].pack("seq", 8), a.pack("seq", 8).shuffle(0)]


@pytest.fixture
def folder(tmp_path):
    sio.write(tmp_path / "here/a", records(COUNT))
    sio.write(tmp_path / "here/b", records(COUNT), format="tensorflow")
    return tmp_path / "here"


def test_repr_tells_views_apart_and_survives_a_move(folder, tmp_path):
    views = views_of(folder)
    before = list(map(repr, views))
    assert len({*before, repr(views[0].select("id")), repr(views[0].select("x"))}) == len(views) + 2
    assert list(map(repr, views_of(shutil.move(folder, tmp_path / "there")))) == before


@pytest.mark.slow
def test_a_loader_refuses_the_state_of_any_other_view(folder):
    loaders = [sio.Loader(view, 4) for view in views_of(folder)]
    states = [loader.state_dict() for loader in loaders]
    for loader, own in zip(loaders, states, strict=True):
        loader.load_state_dict(own)
        for other in (state for state in states if state is not own):
            with pytest.raises(ValueError):
                loader.load_state_dict(other)


def test_the_repr_of_tensorflows_files_is_the_same_once_they_are_counted(path):
    snap = sio.open(write_native(path, records(5)))
    before = repr(snap)
    assert (snap[4]["id"], len(snap), repr(snap)) == (4, 5, before)


@pytest.mark.slow
def test_grain_reads_in_batches_and_checks_its_checkpoints(folder, tmp_path):
    grain = need("grain")
    from grain._src.python.dataset.base import SupportsBatchedReadRandomAccessDataSource

    def iterator(view):
        sampler = grain.samplers.IndexSampler(
            len(view), grain.sharding.NoSharding(), shuffle=True, num_epochs=1, seed=0
        )
        return iter(grain.DataLoader(data_source=view, sampler=sampler))

    def mixed(folder, seed=0):
        return sio.mix([sio.open(folder / "a")[:9], sio.open(folder / "b")[9:]], [1, 1], length=40, seed=seed)

    view = mixed(folder)
    assert isinstance(view, SupportsBatchedReadRandomAccessDataSource)
    assert ids(grain.MapDataset.source(view)._getitems([5, 2])) == ids(view[[5, 2]])
    first = iterator(view)
    next(first)
    state, rest = first.get_state(), ids(first)
    moved = shutil.move(folder, tmp_path / "there")
    second = iterator(mixed(moved))
    second.set_state(state)
    assert ids(second) == rest
    with pytest.raises(ValueError, match="DataSource"):
        iterator(mixed(moved, seed=1)).set_state(state)
