"""Every kind of view, composed at random and compared with the same operations on lists."""

import pickle
import random
from itertools import compress

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._views.lineage import Identities, packs_a_sequence_twice, shuffles_of
from snapshot_io._views.snapshot import view_of
from tests.support.native import write_native
from tests.support.plain import plain
from tests.support.view_model import check_mix, check_whole_pack, packed_end_to_end

ROW_LENGTH = 12


def elements(count, start, dtype=np.int32):
    return [{"id": i, "seq": np.arange(i, i + i * 7 % 9, dtype=dtype)} for i in range(start, start + count)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Snapshots of every format, each with its list."""
    folder = tmp_path_factory.mktemp("composition")
    lists = [elements(1100, 0), elements(90, 2000, np.int16), elements(70, 3000), elements(3, 4000)]
    lists.append([element | {"note": "x"} for element in elements(40, 5000)])
    snaps = [
        sio.write(folder / "a", lists[0], block_bytes=2000, shard_bytes=9000),
        sio.write(folder / "b", lists[1], format="tensorflow", block_bytes=900, num_shards=3, compression="snappy"),
        sio.open(write_native(folder / "c", lists[2], num_shards=4)),
        sio.write(folder / "d", lists[3]),
        sio.write(folder / "e", lists[4], block_bytes=200),
    ]
    return list(zip(snaps, map(plain, lists), strict=True))


def read(view):
    return list(map(plain, view))


def in_any_order(items):
    return sorted(repr(sorted(item.items())) for item in items)


class Composer:
    """Each method takes a view and its list, and returns others."""

    def __init__(self, seed, stored, folder):
        self.random = random.Random(seed)
        self.stored = stored
        self.folder = folder
        self.columns_added = 0

    def view(self, depth):
        if not depth:
            return self.random.choice(self.stored)
        steps = [self.slice, self.indices, self.mask, self.shuffle, self.shuffle, self.shard, self.split, self.select]
        steps += [self.concat, self.mix, self.mix, self.zip, self.pack]
        return self.random.choice(steps)(*self.view(depth - 1), depth - 1)

    def slice(self, view, model, depth):
        start, stop = sorted(self.random.randint(0, len(model)) for _ in range(2))
        index = self.random.choice([slice(start, stop), slice(start, None), slice(None, None, -1), slice(1, None, 3)])
        return view[index], model[index]

    def indices(self, view, model, depth):
        indices = [self.random.randrange(-len(model), len(model)) for _ in range(min(2 * len(model), 150))]
        return view[indices], [model[index] for index in indices]

    def mask(self, view, model, depth):
        share = self.random.choice([0.1, 0.9])
        mask = np.array([self.random.random() < share for _ in model], bool)
        return view[mask], [element for element, keep in zip(model, mask, strict=True) if keep]

    def shuffle(self, view, model, depth):
        options = self.random.choice([{}, {"uniform": True}, {"window_bytes": 4000}])
        view = view.shuffle(self.random.randrange(9), **options)
        shuffled = read(view)
        assert in_any_order(shuffled) == in_any_order(model)
        return view, shuffled

    def shard(self, view, model, depth):
        parts = [view.shard(index, 3) for index in range(3)]
        assert in_any_order(element for part in parts for element in read(part)) == in_any_order(model)
        part = self.random.choice(parts)
        return part, read(part)

    def split(self, view, model, depth):
        if packs_a_sequence_twice(view_of(view)):
            return view, model
        # The position of an element's first copy decides, so a snapshot of positions gives the answer.
        held_out = set(sio.write(self.new_path(), range(len(model))).split([0.3, 0.7], seed=depth)[1])
        own, firsts = view_of(view), {}
        numbers = Identities([own]).at(own.table, own.order.locate(np.arange(len(model))))
        is_kept = [firsts.setdefault(number, position) in held_out for position, number in enumerate(numbers)]
        return view.split([0.3, 0.7], seed=depth)[1], list(compress(model, is_kept))

    def select(self, view, model, depth):
        return view.select("seq"), [{"seq": element["seq"]} for element in model]

    def others(self, view, model, depth):
        pairs = [(view, model), *(self.view(self.random.randint(0, depth)) for _ in range(self.random.randint(1, 2)))]
        self.random.shuffle(pairs)
        return [view for view, _ in pairs], [model for _, model in pairs]

    def concat(self, view, model, depth):
        views, models = self.others(view, model, depth)
        return sio.concat(views), [element for model in models for element in model]

    def mix(self, view, model, depth):
        views, models = self.others(view, model, depth)
        weights = [self.random.choice([1, 1, 0.3, 5]) for _ in views]
        length = self.random.choice([None, 50, 3000]) if all(models) else None
        mixed = sio.mix(views, weights, length=length, seed=depth)
        numbered = [sio.write(self.new_path(), [[n, i] for i in range(len(own))]) for n, own in enumerate(models)]
        turns = read(sio.mix(numbered, weights, length=length, seed=depth))
        check_mix(turns, list(map(len, models)), weights, length)
        got = read(mixed)
        for number, model in enumerate(models):
            own = [element for element, (source, _) in zip(got, turns, strict=True) if source == number]
            assert own[: len(model)] == model[: len(own)]
            for start in range(len(model), len(own) - len(model) + 1, max(1, len(model))):
                assert in_any_order(own[start : start + len(model)]) == in_any_order(model)
        return mixed, got

    def zip(self, view, model, depth):
        key = f"added{self.columns_added}"
        path = self.new_path()
        added = sio.write(path, ({key: i} for i in range(len(model))), block_bytes=100)
        added = added[::-1] if shuffles_of(view_of(view)) else added.shuffle(1, window_bytes=900)
        return sio.zip(added, view), [own | extra for own, extra in zip(model, read(added), strict=True)]

    def pack(self, view, model, depth):
        sequences = [element["seq"] for element in model]
        if self.random.random() < 0.5:
            return view.pack("seq", ROW_LENGTH - 5, fill=-1), packed_end_to_end(sequences, ROW_LENGTH - 5, -1)
        view = view.pack("seq", ROW_LENGTH, whole=True, fill=-1)
        check_whole_pack(read(view), sequences, ROW_LENGTH, -1)
        return view, read(view)

    def new_path(self):
        self.columns_added += 1
        return self.folder / str(self.columns_added)


def check_against(view, model, random):
    assert len(view) == len(model)
    assert read(view) == model
    copy = pickle.loads(pickle.dumps(view))
    assert (repr(copy), copy.spec, read(copy)) == (repr(view), view.spec, model)
    size = random.choice([1, 7, 500])
    sequences = [element["seq"] for element in model]
    batches = [list(map(plain, batch["seq"])) for batch in view.batches(size)]
    assert batches == [sequences[start : start + size] for start in range(0, len(model), size)]
    indices = [random.randrange(-len(model), len(model)) for _ in model[:9]]
    assert [plain(view[index]) for index in indices] == [model[index] for index in indices]
    assert plain(view.__getitems__(indices)) == [model[index] for index in indices]
    assert list(map(plain, view.take(indices)["seq"])) == [sequences[index] for index in indices]
    check_origins(view_of(view).order, random)


def check_origins(order, random):
    for start, stop in [(0, order.length), sorted(random.randint(0, order.length) for _ in range(2))]:
        positions = np.arange(stop - start)
        origins = order.origins(start, stop)(positions)
        assert sorted(origins) == list(range(start, stop))
        assert order.locate(origins).tolist() == order.unmixed(start, stop).locate(positions).tolist()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
def test_views_compose(stored, tmp_path, seed):
    composer = Composer(seed, stored, tmp_path)
    check_against(*composer.view(2 if seed < 4 else 2 + seed % 4), composer.random)
