"""split, whose hash is promised for good."""

import datetime
import pickle
import shutil
from decimal import Decimal
from itertools import compress
from pathlib import Path
from uuid import UUID

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import ids
from tests.support.native import write_native

TENTHS = [0.1] * 10


def keyed(keys):
    return [{"id": i, "key": key} for i, key in enumerate(keys)]


def sides_in(snap, **options):
    """Each element's part, as a digit."""
    sides = {i: side for side, part in enumerate(snap.split(TENTHS, **options)) for i in part.to_numpy()["id"]}
    return "".join(str(sides[i]) for i in range(len(snap)))


@pytest.fixture
def sides(path):
    return lambda keys, **options: sides_in(sio.write(path, keyed(keys), mode="overwrite", **options), key="key")


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.slow
def test_the_parts_hold_every_element_once_and_in_order(path, key):
    with sio.Writer(path) as writer:
        writer.write_batch({"id": np.arange(70_000)})
    parts = [part.to_numpy()["id"] for part in writer.close().split([0.8, 0.15, 0, 0.05], key=key)]
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(70_000))
    assert all((np.diff(part) > 0).all() for part in parts)
    assert [len(part) / 70_000 for part in parts] == pytest.approx([0.8, 0.15, 0, 0.05], abs=0.005)
    # Neither sorted nor periodic classes are left out.
    for classes in (parts[1] // 7000, parts[1] % 10):
        assert np.bincount(classes) / 7000 == pytest.approx([0.15] * 10, abs=0.02)


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.slow
def test_no_element_changes_sides_when_the_data_grows_or_is_converted(path, tmp_path, key):
    elements = keyed(np.arange(40, dtype=np.int8) - 20)
    before = sides_in(sio.write(path, elements), key=key)
    assert sides_in(sio.convert(path, tmp_path / "tf", format="tensorflow", num_shards=3), key=key) == before
    assert sides_in(sio.open(write_native(tmp_path / "native", elements, num_shards=3)), key=key) == before
    for number, value in enumerate([2**40, 0.5, None], 40):
        assert sides_in(sio.write(path, [{"id": number, "key": value}], mode="append"), key=key)[:40] == before


NUMBERS = range(8)
DAYS = np.arange(-4, 4).astype("M8[Y]")
SAME_VALUES = {
    "numbers": [
        NUMBERS,
        *(np.array(NUMBERS, dtype) for dtype in ("u1", "u8", "f2", "f4", "c8", ml_dtypes.bfloat16)),
        list(map(Decimal, NUMBERS)),
        [[n] for n in NUMBERS],
    ],
    "negative": [range(-8, 0), np.arange(-8, 0, dtype="i1"), np.arange(-8.0, 0)],
    "large": [[2**63 + 2048 * n for n in NUMBERS], [2.0**63 + 2048 * n for n in NUMBERS]],
    "fractions": [np.float32(NUMBERS) / 3, (np.float32(NUMBERS) / 3).astype(float)],
    "zeros": [[0, 1], [False, True], [-0.0, 1.0]],
    "text": [list("abcdefgé"), [letter.encode() for letter in "abcdefgé"]],
    "times": [DAYS, *(DAYS.astype(f"M8[{unit}]") for unit in ("D", "s", "ns"))],
    "spans": [np.array(NUMBERS, "m8[h]"), [datetime.timedelta(hours=n) for n in NUMBERS]],
    "arrays": [[[n, 1] for n in NUMBERS], [np.float32([n, 1]) for n in NUMBERS]],
    "UUIDs": [[UUID(int=n) for n in NUMBERS], [str(UUID(int=n)) for n in NUMBERS]],
}
PINS = {
    "numbers": "97869092",
    "negative": "58917770",
    "large": "02435554",
    "fractions": "95272987",
    "zeros": "97",
    "text": "30694051",
    "times": "98769784",
    "spans": "98267272",
    "arrays": "21707731",
    "UUIDs": "75135631",
}


@pytest.mark.parametrize("name", SAME_VALUES)
def test_the_hash_is_pinned_and_depends_only_on_the_value(sides, name):
    assert {sides(keys) for keys in SAME_VALUES[name]} == {PINS[name]}


def test_the_hash_of_positions_is_pinned(path):
    snap = sio.write(path, keyed(range(30)))
    assert [sides_in(snap, seed=seed) for seed in (0, 1)] == [
        "978690929800860337196712077903",
        "190737316690545437606085408966",
    ]


@pytest.mark.slow
def test_json_values_and_gaps_hash_like_plain_ones(sides):
    expected = sides([3]) + sides(["a"]) + sides([0.5]) + sides([None])
    assert sides([3, "a", 0.5, None], hints={"key": sio.JsonSpec()}) == expected
    assert sides([[1, 2], [3], None]) == sides([[1, 2]]) + sides([3]) + sides([None])


@pytest.mark.slow
def test_a_nested_key_in_a_record_with_gaps(path, sides):
    expected = sides(["a", "b", None, None])
    elements = [{"id": 0, "m": {"u": "a"}}, {"id": 1, "m": {"u": "b"}}, {"id": 2, "m": {}}, {"id": 3, "m": None}]
    snap = sio.write(path, elements, mode="overwrite")
    assert sides_in(snap, key=("m", "u")) == sides_in(snap, key="m/u") == expected


def test_a_growing_fraction_only_gains_elements(path):
    snap = sio.write(path, keyed(range(200)))
    assert set(ids(snap.split([0.9, 0.1])[1])) < set(ids(snap.split([0.7, 0.3])[1]))


def test_the_keys_are_read_once_and_only_when_needed(path):
    snap = sio.write(path, keyed(map(str, range(200))))
    with sio.profile() as making:
        train, test = snap.split([0.5, 0.5], key="key")
    copy = pickle.loads(pickle.dumps(train))
    with sio.profile() as counting:
        assert len(copy) + len(test) == 200
    assert making.stages["storage"].calls == counting.stages["storage"].calls == 0


@pytest.mark.parametrize(
    ("fractions", "options", "error", "message"),
    [
        ([], {}, ValueError, "add up to 1"),
        ([90, 10], {}, ValueError, "add up to 1"),
        ([0.5, 0.4], {}, ValueError, "add up to 1"),
        ([1.5, -0.5], {}, ValueError, "between 0 and 1"),
        ([np.nan, 1], {}, ValueError, "finite"),
        (0.1, {}, TypeError, "list of numbers"),
        ([1], {"key": "nope"}, ValueError, "no field 'nope'"),
        ([1], {"key": "meta"}, ValueError, "single field"),
        ([1], {"key": "turns"}, ValueError, "single field"),
        ([1], {"key": ("turns", "role")}, ValueError, "single field"),
        ([1], {"key": len}, TypeError, "must name one field"),
        ([1], {"seed": 0.5}, TypeError, "seed"),
    ],
)
def test_wrong_arguments(path, fractions, options, error, message):
    snap = sio.write(path, [{"meta": {"a": 1}, "turns": [{"role": "user"}]}])
    with pytest.raises(error, match=message):
        snap.split(fractions, **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Two snapshots with different ids. Those of the first are its positions."""
    folder = tmp_path_factory.mktemp("split")
    elements = [{"id": i, "site": f"s{i % 900}", "seq": [i, i]} for i in range(2060)]
    return sio.write(folder / "a", elements[:2000], shard_bytes=2000, block_bytes=9000), sio.write(
        folder / "b", elements[2000:]
    )


def ids_in(view):
    return view.select("id").to_numpy()["id"].tolist()


def with_row_numbers(view, path):
    return sio.write(path, ({"row": i} for i in range(len(view))))


REPEATING = {
    "mix": lambda a, b, path: sio.mix([a, b], [3, 1], length=1000),
    "mix with long cycles": lambda a, b, path: sio.mix([a, b], [99, 1], length=70_000),
    "mix with itself": lambda a, b, path: sio.mix([a, a[::-1]], [1, 1]),
    "indices": lambda a, b, path: a[np.arange(3000) % 700],
    "concat": lambda a, b, path: sio.concat([a, b, a]),
    "overlap": lambda a, b, path: sio.concat([a[:1200], a[800:].shuffle(0)]),
    "opened twice": lambda a, b, path: sio.concat([a, sio.open(a.info.path).select("id")]),
    "moved": lambda a, b, path: sio.concat([a, sio.open(shutil.copytree(a.info.path, path))]),
    "appended to": lambda a, b, path: sio.concat([a, sio.write(shutil.copytree(a.info.path, path), b, mode="append")]),
    "padded shards": lambda a, b, path: sio.concat([b.shard(i, 59, remainder="pad") for i in range(59)]),
    "views of a mix": lambda a, b, path: sio.mix([a, b], [1, 1], length=900).shuffle(0).select("id")[100:],
    "nested": lambda a, b, path: sio.mix([sio.concat([a[:300], b]), sio.concat([b, a])], [1, 1]),
    "zip": lambda a, b, path: sio.zip(view := a[np.arange(900) // 3], with_row_numbers(view, path)),
    "later in a zip": lambda a, b, path: sio.zip(with_row_numbers(view := sio.concat([a, a]), path), view),
    "zip beside its source": lambda a, b, path: sio.concat([sio.zip(a, with_row_numbers(a, path)), a]),
}


@pytest.mark.parametrize("name", REPEATING)
def test_copies_follow_the_first_into_its_part(stored, path, tmp_path, name):
    view = REPEATING[name](*stored, path)
    everything, firsts = ids_in(view), {}
    with sio.Writer(tmp_path / "positions") as writer:
        writer.write_batch(np.arange(len(view)))
    held_out = set(writer.close().split([0.7, 0.3])[1].to_numpy().tolist())
    is_held_out = [firsts.setdefault(own, position) in held_out for position, own in enumerate(everything)]
    assert len(firsts) < len(everything)
    train, test = pickle.loads(pickle.dumps(view)).split([0.7, 0.3])
    assert ids_in(test) == list(compress(everything, is_held_out))
    assert len(train) + len(test) == len(view) and not set(ids_in(train)) & set(ids_in(test))


def test_a_lookup_in_a_zip_makes_no_copies(stored, path):
    a, classes = stored[0], sio.write(path, [{"class": "even"}, {"class": "odd"}])
    assert ids_in(sio.zip(a, classes[np.arange(2000) % 2]).split([0.7, 0.3])[1]) == ids_in(a.split([0.7, 0.3])[1])


def test_repeated_rows_of_a_pack_stay_together(stored):
    a, b = stored
    rows = sio.mix([a.pack("seq", 4), b.pack("seq", 4), b.pack("seq", 4)], [2, 1, 1], length=600)
    train, test = (set(part.to_numpy()["seq"].ravel()) for part in rows.split([0.7, 0.3]))
    assert train and test and not train & test


@pytest.mark.parametrize("whole", [False, True])
def test_a_pack_with_copies_in_different_rows_is_refused(stored, whole):
    a, b = stored
    overlapping = sio.concat([a[:50].pack("seq", 8, whole=whole), a[49:].pack("seq", 8)])
    for rows in (sio.mix([a, b], [1, 1], length=200).pack("seq", 8, whole=whole).shuffle(0), overlapping):
        with pytest.raises(ValueError, match="Split first, and pack each part"):
            rows.split([0.5, 0.5])
    rows = sio.concat([a[:50], a[50:], b[np.arange(60)[::-1]]]).pack("seq", 8, whole=whole)
    assert sum(map(len, rows.split([0.5, 0.5]))) == len(rows)


THROUGH = {
    "nothing": lambda part: part,
    "select and shuffle": lambda part: part.select("id", "site").shuffle(0),
    "slice and pickle": lambda part: pickle.loads(pickle.dumps(part[10:])),
    "concat": lambda part: sio.concat([part[:99], part[99:]]),
    "zip": lambda part: sio.zip(part.select("site"), part.select("id")),
}


@pytest.mark.parametrize(
    ("first", "second"), [("id", "id"), ("site", "site"), (None, "id"), ("id", None), (None, None)]
)
@pytest.mark.parametrize("through", THROUGH)
def test_a_part_splits_again_in_the_fractions_asked_for(stored, first, second, through):
    view = stored[0].split([0.8, 0.2], key=first)[0]
    for _ in range(2):
        view = THROUGH[through](view)
        rest, held_out = view.split([0.75, 0.25], key=second)
        assert len(held_out) / len(view) == pytest.approx(0.25, abs=0.05)
        assert not set(rest.to_numpy()[second or "id"]) & set(held_out.to_numpy()[second or "id"])
        view = rest


def test_a_stored_part_says_why_its_split_is_empty(stored, path):
    train = sio.convert(stored[0].split([0.8, 0.2], key="id")[0], path)
    with pytest.raises(ValueError, match=r"earlier split.*seed=1"):
        len(train.split([0.8, 0.2], key="id")[1])
    assert len(train.split([0.8, 0.2], key="id", seed=1)[1]) / len(train) == pytest.approx(0.2, abs=0.05)
    assert list(map(len, train[:9].split([0.8, 0.2], key="id"))) == [9, 0]


# Views and options, with the number and the sum of the held-out ids. The first release gave all but the last three.
PINNED_SPLITS = {
    "concat": (lambda a, b: sio.concat([b, a[:500], a[500:]]), {}, (419, 419767)),
    "mix": (lambda a, b: sio.mix([a, b], [9, 1], length=500), {}, (101, 40976)),
    "indices": (lambda a, b: a[np.arange(2000) * 7 % 2000], {}, (408, 406250)),
    "repeats with a key": (lambda a, b: sio.mix([a, b], [1, 1], length=500), {"key": "id"}, (96, 99455)),
    "again without a key": (lambda a, b: a.split([0.8, 0.2])[0], {}, (338, 338929)),
    "again with another seed": (lambda a, b: a.split([0.8, 0.2], key="id")[0], {"key": "id", "seed": 1}, (323, 326564)),
    "again by another key": (lambda a, b: a.split([0.8, 0.2], key="id")[0], {"key": "site"}, (352, 356585)),
    "by a key after positions": (lambda a, b: a.split([0.8, 0.2])[0], {"key": "site"}, (352, 356585)),
    "repeats": (lambda a, b: sio.mix([a, b], [1, 1], length=500), {}, (83, 78570)),
    "again": (lambda a, b: a.split([0.8, 0.2], key="site")[0], {"key": "site"}, (330, 337994)),
    "by id after positions": (lambda a, b: a.split([0.8, 0.2])[0], {"key": "id"}, (324, 331753)),
}


@pytest.mark.parametrize("name", PINNED_SPLITS)
def test_the_splits_of_views_are_pinned(stored, name):
    make, options, expected = PINNED_SPLITS[name]
    held_out = ids_in(make(*stored).split([0.8, 0.2], **options)[1])
    assert (len(held_out), sum(held_out)) == expected


# What the first release saved after one batch of a view of a stored sample, and any reason to refuse it.
AFTER_A_BATCH = {
    "snapshot_io": 1,
    "shuffle": 0,
    "seed": 0,
    "drop_remainder": 0,
    "window_bytes": 33554432,
    "epoch": 0,
    "stages": [],
    "workers": 1,
    "lanes": [[0, [[1, 4, 1]]]],
}
STATES = {
    "plain": (lambda snap: snap.split([0.7, 0.3])[0], 4399915486691544007, None),
    "no copies": (lambda snap: sio.concat([snap[20:], snap[:20]]).split([0.7, 0.3])[0], 1285041863047931774, None),
    "copies with a key": (
        lambda snap: sio.concat([snap, snap]).split([0.7, 0.3], key="id")[0],
        7679069693434308301,
        None,
    ),
    "again without a key": (lambda snap: snap.split([0.7, 0.3])[0].split([0.5, 0.5])[0], 6561775205603996459, None),
    "copies": (
        lambda snap: sio.concat([snap, snap]).split([0.7, 0.3])[0],
        178424668420405982,
        "copies of a repeated element",
    ),
    "views of those": (
        lambda snap: sio.mix([snap[np.arange(80) % 40].split([0.7, 0.3])[0].shuffle(0), snap], [1, 1]),
        4097188000758875275,
        "copies of a repeated element",
    ),
    "again": (
        lambda snap: snap.split([0.7, 0.3], key="id")[0].split([0.5, 0.5], key="id")[0],
        8257825460506181329,
        "split again",
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_a_released_state_loads_unless_its_split_has_changed(name):
    make, view_key, reason = STATES[name]
    view = make(sio.open(Path(__file__).parents[1] / "data/samples/columnar-1002"))
    loader, state = sio.Loader(view, 4), AFTER_A_BATCH | {"snapshot": view_key}
    if reason is None:
        loader.load_state_dict(state)
        assert [own for batch in loader for own in batch["id"]] == ids_in(view)[4:]
    else:
        with pytest.raises(ValueError, match=reason):
            loader.load_state_dict(state)
