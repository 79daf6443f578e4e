"""windows and lengths."""

import pickle
import tracemalloc
from contextlib import nullcontext
from decimal import Decimal
from itertools import islice

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._views.snapshot import view_of
from tests.support.elements import assert_same, shard_files
from tests.support.fetched import fetched
from tests.support.memory import tracing
from tests.support.native import write_native
from tests.support.optional import need
from tests.support.plain import plain
from tests.support.version_1001 import put_1001

LENGTHS = [7, 0, 3, 2, 12, 4]


@pytest.fixture(params=["kernel", "Python"])
def decoder(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr("snapshot_io._formats.columnar.table.has_kernel", lambda: False)


def windows_of(elements, length, *keys, step=1):
    return [
        element | {key: element[key][start : start + length] for key in keys} | {"start": start}
        for element in elements
        if element.get(keys[0]) is not None
        for start in range(0, len(element[keys[0]]) - length + 1, step)
    ]


def assert_holds(view, expected):
    assert len(view) == len(expected) > 0
    assert_same(view, expected)
    assert_same(map(view.__getitem__, range(len(view))), expected)
    picks = [len(view) - 1, 0, len(view) // 2, 0]
    assert_same(view.__getitems__(picks), [expected[pick] for pick in picks])


def episodes(lengths=LENGTHS, first=0):
    return [
        {"id": n, "task": "t" * n, "x": np.arange(2 * length, dtype=np.int32).reshape(-1, 2) + 100 * n}
        for n, length in enumerate(lengths, first)
    ]


# The value of a recording, from its number and the numbers of its steps.
KINDS = {
    "numbers": lambda n, steps: np.array(steps, np.int16) + n,
    "rows, or an empty list": lambda n, steps: [[n, step] for step in steps],
    "frames of its own size": lambda n, steps: np.arange(len(steps) * n * 3).reshape(len(steps), n, 3),
    "mono or stereo": lambda n, steps: np.arange(len(steps) * (1 + n % 2)).reshape(-1, *[2] * (n % 2)),
    "text": lambda n, steps: [f"é{n}" * step for step in steps],
    "files": lambda n, steps: [bytes([n, step]) * step for step in steps],
    "decimals": lambda n, steps: [Decimal(step) / 4 for step in steps],
    "times": lambda n, steps: np.array(steps, "datetime64[s]"),
    "unequal images": lambda n, steps: [np.full((step % 3, 1 + step % 2), n + step, np.uint8) for step in steps],
    "unequal ranks": lambda n, steps: [np.full((2,) * (1 + step % 3), n + step) for step in steps],
    "dicts": lambda n, steps: [{"action": np.float32([n, step]), "note": f"{step}", "last": False} for step in steps],
    "dicts with gaps": lambda n, steps: [
        {"boxes": [{"xy": [n, box]} for box in range(step % 3)], **({"reward": step / 2} if step % 2 else {})}
        for step in steps
    ],
    "widening": lambda n, steps: np.array(steps, ["uint8", "int32", "float64"][n // 2]),
    "widening dicts": lambda n, steps: [{"a": np.array([step], "uint8" if n < 4 else "int32")} for step in steps],
    "an array and then a list": lambda n, steps: [None if n == 4 and step == 5 else step for step in steps],
    "tuples": lambda n, steps: [(step, None if n == 4 else n) for step in steps],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("has_gaps", "block_bytes"), [(False, None), pytest.param(True, 1, marks=pytest.mark.slow)])
def test_every_kind_of_sequence(path, decoder, kind, has_gaps, block_bytes):
    elements = [{"id": n, "x": KINDS[kind](n, list(range(length)))} for n, length in enumerate(LENGTHS)]
    elements[3:3] = [{"id": 8, "x": None}, {"id": 9}] * has_gaps
    stored = list(sio.write(path, elements, block_bytes=block_bytes))
    with fetched(only_planned=False) if has_gaps else nullcontext():
        snap = sio.open(path)
        assert snap.lengths("x").tolist() == [*LENGTHS[:3], *[0, 0] * has_gaps, *LENGTHS[3:]]
        assert_holds(snap.windows(3, "x", step=2), windows_of(stored, 3, "x", step=2))


@pytest.mark.parametrize(("length", "step"), [(1, 1), (3, 1), (4, 4), (2, 5), (12, 1)])
def test_every_run_of_steps(path, format, length, step):
    view = sio.write(path, episodes(), format=format).windows(length, "x", step=step)
    assert_holds(view, windows_of(episodes(), length, "x", step=step))
    assert (view.spec["x"], view.spec["start"]) == (sio.TensorSpec((length, 2), "int32"), sio.TensorSpec((), "int64"))
    assert view.to_numpy()["x"].shape == (len(view), length, 2)
    assert view.lengths("x").tolist() == [length] * len(view)


def test_elements_that_are_all_too_short(path):
    snap = sio.write(path, episodes())
    for view in (snap.windows(13, "x"), snap[:0].windows(2, "x")):
        assert (len(view), list(view.shuffle(0)), len(view.to_numpy()["x"])) == (0, [], 0)
    assert snap[:0].lengths("x").dtype == np.int64


def test_nested_fields(path):
    def seen(length):
        return {"image": np.arange(length * 4).reshape(-1, 2, 2), "joints": (np.arange(length), np.ones(length))}

    elements = [{"in": {"seen": seen(3), "rate": 5, "note": None}}, {"in": None}, {"in": {"seen": seen(2), "rate": 6}}]
    snap = sio.write(path, elements)
    view = snap.windows(2, "in/seen", ("in", "seen", "joints", -1))
    later = {"image": seen(3)["image"][1:], "joints": (np.arange(1, 3), np.ones(2))}
    expected = [
        (seen(2), {"rate": 5, "note": None}, 0),
        (later, {"rate": 5, "note": None}, 1),
        (seen(2), {"rate": 6}, 0),
    ]
    assert_holds(view, [{"in": {"seen": own} | others, "start": start} for own, others, start in expected])
    assert view.select("in/rate").to_numpy()["in"]["rate"].tolist() == [5, 5, 6]
    assert snap.lengths("in/seen/image").tolist() == [3, 0, 2]


def revised(path):
    snap = sio.write(path, [{"id": e["id"], "old": e["x"]} for e in episodes(LENGTHS * 2)], block_bytes=100)
    more = sio.write(path.with_name("more"), [{"y": e["x"] * 2} for e in episodes(LENGTHS * 2)])
    snap = sio.revise(path, sio.zip(snap.rename({"old": "x"}), more)[np.arange(12) != 4])
    return sio.write(path, [{"id": 20}, {"id": 21, "x": np.ones((5, 2)), "y": np.ones((5, 2))}], mode="append")


def joined(path):
    narrow = sio.write(path / "narrow", episodes(), format="tensorflow")
    wide = sio.write(path / "wide", [{"id": 7, "x": None}, {"id": 8, "x": np.ones((5, 2)) / 2}])
    return sio.concat([sio.write(path / "plain", episodes()).shuffle(0), wide, narrow[::-1]])


SOURCES = {
    "revised": revised,
    "concat": joined,
    "mix": lambda path: sio.mix([joined(path), sio.write(path / "more", episodes(first=10))], [2, 1], length=40),
    "zip": lambda path: sio.zip(sio.write(path / "a", [{"n": n} for n in range(14)]), joined(path)[::-1]),
    "renamed": lambda path: sio.write(path, episodes()).rename({"x": "y", "id": "x"}).rename({"x": "z", "y": "x"}),
    "TensorFlow's own": lambda path: sio.open(write_native(path, episodes(), num_shards=2)),
    "version 1001": lambda path: sio.open(put_1001(path, "thirty")).select("seq", "name").rename({"seq": "x"}),
    "pack": lambda path: sio.write(path, episodes()).pack("x", 5),
    "windows": lambda path: sio.write(path, episodes()).windows(4, "x").rename({"start": "outer"}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_source(path, name):
    source = SOURCES[name](path)
    elements, keys = list(source), [key for key in ("x", "y") if key in source.spec]
    assert source.lengths("x").tolist() == [0 if own.get("x") is None else len(own["x"]) for own in elements]
    assert_holds(source.windows(3, *keys), windows_of(elements, 3, *keys))


def test_windows_compose(path, tmp_path):
    snap = sio.write(path, episodes(), metadata={"label_names": {"id": list("abcdef")}})
    view, expected = snap.windows(3, "x"), plain(windows_of(episodes(), 3, "x"))
    numbers = sio.write(tmp_path / "numbers", [{"n": n} for n in range(len(view))])
    assert plain(list(view[3:-2:2])) == expected[3:-2:2]
    assert plain(list(view.select("start", "task"))) == [{key: e[key] for key in ("start", "task")} for e in expected]
    assert plain(list(sio.concat([view, view[::-1]]))) == expected + expected[::-1]
    assert plain(list(sio.mix([view, view[5:]], [1, 1])[::2]))[:9] == expected[:9]
    for element in sio.zip(view, numbers).shuffle(0, window_bytes=500):
        assert plain(element) == expected[element["n"]] | {"n": element["n"]}
    copy, stored = pickle.loads(pickle.dumps(view)), sio.convert(view, tmp_path / "stored")
    assert (repr(copy), plain(list(copy)), plain(list(stored))) == (repr(view), expected, expected)
    assert view.metadata == stored.metadata == snap.metadata
    assert view.rename({"id": "class"}).metadata == {"label_names": {"class": list("abcdef")}}
    assert len({repr(own)[:26] for own in (view, snap.windows(3, "x", step=2), snap[::-1].windows(3, "x"))}) == 3


def test_arrow_types_stay_only_for_the_unchanged_fields(path):
    pa = need("pyarrow")
    table = pa.table({"x": pa.array([[1, 2, 3]], pa.list_(pa.int8(), 3)), "name": pa.array(["a"], pa.large_string())})
    got = sio.write(path, table).windows(2, "x").to_arrow()
    assert got.to_pydict() == {"x": [[1, 2], [2, 3]], "name": ["a", "a"], "start": [0, 1]}
    assert got["name"].type == pa.large_string()


@pytest.fixture(scope="module")
def odd_fields(tmp_path_factory):
    elements = [
        {
            "id": n,
            "a": [0] * n,
            "b": [0] * (n + n // 3),
            "gap": None if n == 3 else [0] * n,
            "steps": [{"u": [1], "v": "w"}] * n,
            "text": None if n == 1 else "é" * n,
            "file": None if n == 2 else b"ab" * n,
            "ragged": sio.Ragged([0] * n, np.arange(n + 1)),
            "audio": {"samples": [0] * n, "rate": 8000},
        }
        for n in (1, 2, 3)
    ]
    return sio.write(tmp_path_factory.mktemp("windows") / "s", elements, block_bytes=1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda snap: snap.windows(2), ValueError, "at least one field"),
        (lambda snap: snap.windows(2, "nope"), ValueError, "no field 'nope'"),
        (lambda snap: snap.windows(2, ["a", "b"]), TypeError, "argument of its own"),
        (lambda snap: snap.windows(2, "a", 4), TypeError, "step by its name"),
        (lambda snap: snap.windows("a", 2), TypeError, "length"),
        (lambda snap: snap.windows(0, "a"), ValueError, "length"),
        (lambda snap: snap.windows(2, "a", step=0), ValueError, "step"),
        (
            lambda snap: snap.windows(2, "a", "b"),
            ValueError,
            "element 2, field 'a' has the length 3 but field 'b' has 4",
        ),
        (lambda snap: snap.windows(2, "a", "gap"), ValueError, "field 'gap' has 0, where None counts as 0"),
        (lambda snap: snap.windows(2, "id"), sio.SpecError, "field 'id' is TensorSpec"),
        (lambda snap: snap.windows(2, "text"), sio.SpecError, "arrays and lists"),
        (lambda snap: snap.windows(2, "ragged"), sio.SpecError, "arrays and lists"),
        (lambda snap: snap.windows(2, "audio"), sio.SpecError, "field 'audio/rate'"),
        (lambda snap: snap.windows(2, "steps/u"), sio.SpecError, "inside a list"),
        (lambda snap: snap.rename({"id": "start"}).windows(2, "a"), ValueError, r"rename\({'start'"),
        (lambda snap: sio.concat([snap, snap.select("id")]).windows(2, "a"), sio.SpecError, "which has no field 'a'"),
        (lambda snap: snap.lengths("id"), sio.SpecError, "field 'id' is TensorSpec"),
        (lambda snap: snap.lengths("audio"), sio.SpecError, "lists, strings or arrays"),
        (lambda snap: snap.lengths("steps/u"), sio.SpecError, "inside a list"),
        (lambda snap: snap.lengths(["a"]), TypeError, "must name one field"),
    ],
)
def test_wrong_arguments(odd_fields, make, error, message):
    with pytest.raises(error, match=message):
        make(odd_fields)


def test_elements_have_to_be_dicts(path):
    snap = sio.write(path, [[1, 2, 3], [4]])
    assert snap.lengths(()).tolist() == [3, 1]
    with pytest.raises(sio.SpecError, match="dicts"):
        snap.windows(2, ())


def test_lengths_are_those_of_len(odd_fields, tmp_path):
    expected = {"text": [0, 2, 3], "file": [2, 0, 6], "ragged": [1, 2, 3], "steps": [1, 2, 3], "gap": [1, 2, 0]}
    assert {key: odd_fields.lengths(key).tolist() for key in expected} == expected
    assert sio.write(tmp_path / "none", [{"x": None}] * 2).lengths("x").tolist() == [0, 0]
    files = sio.write(tmp_path / "tf", [{"file": b"abc"}], format="tensorflow")
    assert sio.concat([files, odd_fields[::-1]]).lengths("file").tolist() == [3, 6, 0, 2]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """They don't compress. The last widens the samples and adds None, so that the others' blocks are converted."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("recordings") / "s"
    elements = [
        {
            "samples": random.integers(-(2**15), 2**15, 500_000 + n, np.int16),
            "frames": [random.bytes(5000) for _ in range(100)],
            "steps": [{"image": random.integers(0, 256, (50, 99 + k % 2), np.uint8)} for k in range(100)],
            "video": random.integers(0, 256, (100, 50, 100 + n), np.uint8),
            "file": random.bytes(200_000),
        }
        for n in range(3)
    ]
    sio.write(path / "plain", elements)
    sio.write(path / "widened", elements)
    sio.write(path / "widened", [{"samples": np.int32([2**20])}, dict.fromkeys(elements[0])], mode="append")
    return path, elements


def bytes_in(calls):
    return sum(one.size for ranges, _ in calls for one in ranges)


@pytest.mark.parametrize("name", ["plain", "widened"])
@pytest.mark.parametrize(("key", "length"), [("samples", 5000), ("frames", 2), ("steps", 2), ("video", 2)])
def test_a_window_reads_only_its_own_pages(recordings, decoder, name, key, length):
    path, elements = recordings
    wanted = [elements[0][key][50 : 50 + length], elements[2][key][-length:]]

    def view():
        snap = sio.open(path / name)
        return sio.concat([sio.zip(snap.select(key), snap.select("file"))]).windows(length, key).select(key)

    with fetched() as calls:
        remote = view()
        assert [plain(remote[index][key]) for index in (50, -1)] == plain(wanted)
        assert [plain(own[key]) for own in remote.__getitems__([50, -1])] == plain(wanted)
    assert bytes_in(calls) < 150_000
    with sio.profile() as profile:
        assert plain(view()[50][key]) == plain(wanted[0])
    assert 10_000 < profile.stages["storage"].bytes < 150_000


@pytest.mark.parametrize("name", ["plain", "widened"])
def test_lengths_read_no_values(recordings, decoder, name):
    path, elements = recordings
    with fetched() as calls:
        snap = sio.open(path / name)
        for key in elements[0]:
            assert snap.lengths(key)[:3].tolist() == [len(element[key]) for element in elements]
    assert bytes_in(calls) < 60_000


def test_a_batch_from_a_store_takes_one_round_trip(recordings, decoder):
    with fetched() as calls:
        view = sio.open(recordings[0] / "plain", threads=1).select("samples").windows(100, "samples")
        view.take(range(0, len(view), 400_000))
        calls.clear()
        view.take(range(7, len(view), 30_000))
    assert len(calls) == 1


def test_large_unchanged_fields_are_read_once_for_many_windows(recordings):
    path, elements = recordings
    with fetched() as calls:
        view = sio.open(path / "plain", threads=1).select("frames", "file").windows(10, "frames", step=10)
        for windows in (view, map(view.__getitem__, range(30))):
            assert [own["file"] for own in windows] == [own["file"] for own in elements for _ in range(10)]
    assert bytes_in(calls) < 1.2 * 3 * (200_000 + 2 * 500_000)


def test_changing_a_window_changes_no_other(path):
    view = sio.write(path, [{"x": np.arange(4), "large": np.zeros(10_000)}]).windows(2, "x")
    for window in [view[0], *view]:
        assert window["x"][0] == window["start"] and not window["large"].any()
        window["x"][:] = window["large"][:] = -1


def test_damage_is_reported_by_the_windows_that_it_touches(path, decoder):
    samples = np.random.default_rng(0).integers(0, 256, 200_000, np.uint8)
    view = sio.write(path, [{"x": samples}]).windows(100, "x")
    (file,) = shard_files(path)
    data = file.read_bytes()
    file.write_bytes(data.replace(samples[100_000:100_020].tobytes(), bytes(20)))
    assert np.array_equal(view[0]["x"], samples[:100])
    for read in (lambda: view[99_990], lambda: view.take([5, 99_990])):
        with pytest.raises(sio.CorruptSnapshotError, match=file.name):
            read()


@pytest.mark.slow
def test_nothing_grows_with_the_windows(path):
    recording = sio.write(path, [{"x": np.arange(1_000_000, dtype=np.int32), "name": "a"}])
    with tracing():
        view = recording[[0] * 10_000].windows(50_000, "x")
        assert len(view) == 10_000 * 950_001 and view[-1]["x"][0] == 950_000
        for own in (view, view.shuffle(0), max(view.split([0.5, 0.5]), key=len)):
            batch = next(own.batches(4))
            assert np.array_equal(batch["x"][:, -1], batch["start"] + 49_999)
        assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    assert len(pickle.dumps(view)) < 150_000


@pytest.fixture(scope="module")
def sorted_recordings(tmp_path_factory):
    elements = ({"id": n, "x": np.zeros((3000 + n, 4), np.float32)} for n in range(300))
    return sio.write(tmp_path_factory.mktemp("sorted") / "s", elements)


COMPOSED = {
    "plain": lambda view: view,
    "mask": lambda view: view[np.arange(len(view)) % 10 > 0],
    "concat": lambda view: sio.concat([view[:0], view[500_000:], view[:500_000]]),
    "mix": lambda view: sio.mix([view[:500_000], view[500_000:]], [5, 3]),
    "zip": lambda view: sio.zip(view.select("id"), view.select("start")),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_a_batch_draws_on_many_recordings_and_its_windows_hardly_overlap(sorted_recordings, name):
    view = COMPOSED[name](sorted_recordings.windows(128, "x"))
    for batch in islice(sio.Loader(view.select("id", "start"), 256, shuffle=True), 3):
        assert len(set(batch["id"])) > 140
        # A uniform shuffle has about 9 windows in a batch that overlap the one before them. Runs of neighbours have 80.
        assert (np.diff(np.sort(batch["id"] * 10_000 + batch["start"])) < 128).sum() < 25


def test_a_shuffle_of_windows_is_pinned(path):
    view = sio.write(path, episodes([50, 31, 64])).windows(8, "x", step=3)
    shuffled = view.shuffle(5, window_bytes=1000).to_numpy()
    pairs = list(zip(shuffled["id"].tolist(), shuffled["start"].tolist(), strict=True))
    assert sorted(pairs) == [(own["id"], own["start"]) for own in view]
    assert pairs[:5] == [(1, 9), (1, 6), (2, 42), (1, 12), (0, 9)]


def test_a_loader_resumes_exactly_and_through_revisions_of_fields(path, tmp_path):
    def loader(snap, field="x", length=4, **options):
        return sio.Loader(snap.windows(length, field), 5, shuffle=True, window_bytes=2000, **options)

    def seen(batches):
        return [pair for batch in batches for pair in zip(batch["id"], batch["start"], strict=True)]

    snap = sio.write(path, episodes(range(20)))
    epoch, stopped = seen(loader(snap)), loader(snap)
    before, state = seen(islice(stopped, 7)), stopped.state_dict()
    more = sio.write(tmp_path / "more", [{"large": np.ones(1000)}] * 20)
    renamed = sio.revise(path, sio.zip(snap.rename({"x": "y"}), more))
    ranks = [loader(snap, rank=rank, world_size=2) for rank in range(2)]
    for resumed in (loader(snap), loader(renamed, "y"), *ranks):
        resumed.load_state_dict(state)
        assert resumed in ranks or before + seen(resumed) == epoch
    assert sorted(before + seen(ranks[0]) + seen(ranks[1])) == sorted(epoch) == sorted(set(epoch))
    reversed_x = sio.write(tmp_path / "reversed", [{"x": own["x"]} for own in episodes(range(20))[::-1]])
    for other in (loader(snap, length=5), loader(sio.revise(path, sio.zip(renamed, reversed_x)))):
        with pytest.raises(ValueError, match="another"):
            other.load_state_dict(state)


@pytest.mark.parametrize("key", [None, "task"])
def test_a_split_keeps_the_windows_of_a_recording_together(path, key):
    snap = sio.write(path, episodes([5] * 40))
    view = snap.windows(3, "x").rename({"task": "name"}).select("id", "name", "start")
    parts, recordings = view.split([0.7, 0.3], key=key and "name", seed=3), snap.split([0.7, 0.3], key=key, seed=3)
    for part, own in zip(parts, recordings, strict=True):
        assert 0 < len(own) < 40 and part.spec == view.spec
        assert [(e["id"], e["start"]) for e in part] == [(e["id"], start) for e in own for start in range(3)]
    again = parts[0].split([0.5, 0.5], key=key and "name", seed=3)
    assert [len(part) for part in again] == [3 * len(own) for own in recordings[0].split([0.5, 0.5], key=key, seed=3)]


def test_a_split_that_would_leak_is_refused(path):
    view = sio.write(path, episodes()).windows(3, "x")
    for other in (view.shuffle(0), view[1:], sio.concat([view]), sio.zip(view), view.pack("x", 4)):
        with pytest.raises(ValueError, match="Split first"):
            other.split([0.5, 0.5])
    for key in ("start", "x"):
        with pytest.raises(ValueError, match="differs between the windows"):
            view.split([0.5, 0.5], key=key)


@pytest.mark.parametrize(("start", "stop"), [(0, 15), (-1, 2), (3, 2)])
def test_items_outside_an_array_are_never_read(path, decoder, start, stop):
    table = view_of(sio.write(path, [own["x"] for own in episodes()])).table
    with pytest.raises(sio.CorruptSnapshotError, match="fewer items"):
        table.read_items(np.array([4, 0]), 0, np.array([0, start]), np.array([1, stop]))
