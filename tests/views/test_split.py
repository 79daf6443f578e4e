"""split, whose hash is promised for good."""

import datetime
import pickle
from decimal import Decimal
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
