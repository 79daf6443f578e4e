"""revise: what a view becomes, what that writes, and what is refused."""

import pickle
import shutil

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, contents, flip, ids, noise, records, shard_files
from tests.support.optional import need
from tests.support.revised import SMALL, docs, expected_revisions, numbers, side, size_of, write_revisions
from tests.support.version_1001 import put_1001


@pytest.fixture
def snap(path):
    return sio.write(path, docs(60), **SMALL)


def test_each_revision_reads_as_it_was(path):
    write_revisions(path)
    for number, elements in enumerate(expected_revisions(), start=1):
        snap = sio.open(path, revision=number)
        assert (snap.info.revision, snap.info.num_elements, snap.metadata) == (number, len(elements), {"sample": True})
        assert_same(snap, elements)
        assert sio.verify(path, revision=number).num_elements == len(elements)
    assert_same(sio.open(path, "scored"), expected_revisions()[2])
    assert str(sio.verify(path)) == f"No problems; {len(elements)} elements are intact."
    assert sio.prune(path, quiet_hours=0) == []


@pytest.mark.parametrize("is_remote", [False, True])
def test_every_way_to_read(request, path, is_remote):
    write_revisions(path)
    snap = sio.open(f"{request.getfixturevalue('web').url}/{path.name}" if is_remote else path)
    elements = expected_revisions()[-1]
    fresh = side(path, elements)
    picks = [len(elements) - 1, 0, 7, 7, 27, 3]
    assert_same(snap[picks], [elements[i] for i in picks])
    assert_same(map(snap.__getitem__, range(len(snap))), elements)
    assert snap.take(picks)["score"].to_list() == fresh.take(picks)["score"].to_list()
    assert_same(sorted(snap.shuffle(0, window_bytes=500), key=lambda element: element["key"]), elements)
    assert_same(snap.select("text"), fresh.select("text"))
    assert_same(snap.pack(("meta", "count"), 4), fresh.pack(("meta", "count"), 4))
    assert_same(sio.mix([snap, snap[::-1]], [1, 2]), sio.mix([fresh, fresh[::-1]], [1, 2]))
    assert_same(sio.merge([snap, snap], path.with_name("merged")), elements * 2)
    assert_same(pickle.loads(pickle.dumps(snap)), elements)
    assert sorted(key for batch in sio.Loader(snap, 4, shuffle=True) for key in batch["key"]) == [
        element["key"] for element in elements
    ]
    for name, own in {"revised": snap, "fresh": fresh}.items():
        sio.export(own, path.with_name(f"{name}.jsonl"))
    assert path.with_name("revised.jsonl").read_text() == path.with_name("fresh.jsonl").read_text()
    assert_same(sio.open(snap.info.path, revision=2), expected_revisions()[1])


VIEWS = {
    "slice": lambda snap: snap[5:50:3],
    "indices": lambda snap: snap[[1, 2, 40]],
    "part of a split": lambda snap: snap.split([0.5, 0.5], key="id")[1],
    "concat of slices": lambda snap: sio.concat([snap[:10], snap[20:].select("text", "id", "meta")]),
    "nothing": lambda snap: snap[:0],
    "select": lambda snap: snap.select("text", ("meta", "n")),
    "swap": lambda snap: snap.rename({"id": "text", "text": "id", "meta/n": "lang", "meta/lang": "n"}),
    "zip of its own fields": lambda snap: sio.zip(snap.select("id")[::2], snap.select("meta")[::2])[1:],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_that_write_no_shard(path, snap, name):
    before, view = shard_files(path), VIEWS[name](snap)
    assert_same(sio.revise(path, view), view)
    assert shard_files(path) == before
    assert sio.open(path).spec == view.spec
    assert_same(sio.compact(path), view)


COPIED = {
    "another row's field": lambda snap: sio.zip(snap.select("id"), snap.select("text")[::-1]),
    "a second use of a field": lambda snap: sio.zip(snap, snap.select("id").rename({"id": "copy"})),
    "fields that only some keep": lambda snap: sio.concat([snap[:9], snap[9:].select("id", ("meta", "n"))]),
}


@pytest.mark.parametrize("name", COPIED)
def test_views_that_copy_from_the_snapshot_itself(path, snap, name):
    view = COPIED[name](snap)
    assert_same(sio.revise(path, view), view)
    assert_same(sio.compact(path), view)


@pytest.mark.parametrize(
    ("elements", "change"),
    [
        ([(i, -i) for i in range(9)], lambda snap: snap.select(1, 0)),
        ([(i, -i) for i in range(9)], lambda snap: snap[::2]),
        ([{"pair": (i, -i), "x": i} for i in range(9)], lambda snap: snap.select(("pair", 1), ("pair", 0), "x")),
        ([{"pair": (i, {"a": 1}), "x": i} for i in range(9)], lambda snap: snap.rename({("pair", 1, "a"): "b"})),
        ([None, {"a": 1, "b": 2}, {"a": 3}], lambda snap: snap.select("b")[1:]),
        ([{"turns": [{"who": "a", "ip": "x"}] * i} for i in range(4)], lambda snap: snap.select(("turns", "who"))),
        ([{"a": None, "b": 1}] * 2, lambda snap: snap.rename({"a": "c"})),
    ],
)
def test_other_structures(path, elements, change):
    view = change(sio.write(path, elements))
    assert_same(sio.revise(path, view), view)
    assert_same(sio.write(path, view, mode="append"), [*view, *view])
    assert_same(sio.compact(path), [*view, *view])


def test_a_dropped_field_does_not_come_back_under_its_name(path, snap):
    sio.revise(path, snap.select("id", ("meta", "n")))
    snap = sio.write(path, [{"id": 0.5, "text": 7, "meta": {"n": [1], "lang": 8}}], mode="append")
    assert_same(snap[1:2], [{"id": 1.0, "meta": {"n": np.arange(1)}}])
    snap = sio.revise(path, sio.zip(snap.select("id"), side(path, [{"text": i} for i in range(61)])))
    assert snap.to_numpy()["text"].tolist() == list(range(61))


def test_elements_stay_that_have_none_of_the_fields_that_are_left(path):
    expected = []
    for number, key in enumerate("abcd"):
        snap = sio.write(path, [{key: number}] * 2, mode="append")
        sio.revise(path, snap.rename({key: key.upper()}))
        expected += [{"C": number} if key == "c" else {}] * 2
    sio.write(path, [{"e": 1}], mode="append")
    for key, elements in {"C": [*expected, {}], "e": [{}] * 8 + [{"e": 1}]}.items():
        assert_same(sio.revise(path, sio.open(path, revision=9).select(key)), elements)
        assert_same(sio.compact(path), elements)


def test_declared_fields_stay_so_beside_an_inferred_one(path):
    spec = {"ids": sio.TensorSpec((None,), "int16"), "meta": {"n": sio.TensorSpec((), "float32")}}
    element = {"ids": [1, 2], "meta": {"n": 0.5}}
    sio.revise(path, sio.zip(sio.write(path, [element], spec=spec), side(path, [{"score": 1}])))
    sio.write(path, [element, element | {"score": 0.5}], mode="append")
    snap = sio.compact(path)
    assert snap.select("ids", "meta").spec == spec
    assert [own.get("score") for own in snap] == [1, None, 0.5]
    with pytest.raises(sio.SpecError, match="ids"):
        sio.write(path, [element | {"ids": [1.5]}], mode="append")


def test_revised_fields_need_dicts(path, snap):
    sio.revise(path, snap.select("id"))
    with pytest.raises(sio.SpecError, match="have to be dicts"):
        sio.write(path, [None], mode="append")
    assert numbers(path) == [1, 2] and sio.prune(path, quiet_hours=0) == []


def test_the_folder_stands_alone(path, snap):
    scores = side(path, [{"score": i} for i in range(60)], format="tensorflow")
    sio.revise(path, sio.zip(scores, snap)[10:])
    shutil.rmtree(scores.info.path)
    moved = path.rename(path.with_name("moved"))
    assert sio.open(moved).to_numpy()["score"].tolist() == list(range(10, 60))


def test_deleting_one_element_in_a_hundred_writes_a_thousandth(path):
    with sio.Writer(path) as writer:
        writer.write_batch(np.random.default_rng(0).integers(0, 256, (5000, 1000), np.uint8))
    before = contents(path)
    sio.revise(path, sio.open(path)[np.random.default_rng(0).random(5000) > 0.01])
    assert sum(len(data) for name, data in contents(path).items() if before.get(name) != data) < size_of(path) / 1000


def test_going_back(path, snap):
    sio.revise(path, snap[:5].select("id"), metadata={"a": 1})
    sio.write(path, [{"id": 99}], mode="append")
    snap = sio.revise(path, sio.open(path, revision=1))
    assert (snap.info.revision, snap.metadata) == (4, {})
    assert_same(snap, docs(60))
    sio.prune(path, keep=1, delete=True)
    assert_same(sio.open(path), docs(60))


def test_a_field_from_an_earlier_revision(path, snap):
    snap = sio.revise(path, snap.select("id"))
    assert_same(sio.revise(path, sio.zip(sio.open(path, 1).select("text", "meta"), snap)), docs(60))


@pytest.mark.parametrize(
    "view",
    [
        lambda snap: snap[::-1],
        lambda snap: snap[[1, 1]],
        lambda snap: snap.shuffle(0),
        lambda snap: sio.concat([snap, snap]),
        lambda snap: snap.pack(("meta", "n"), 3),
    ],
)
def test_a_view_that_reorders_or_repeats_is_refused(path, snap, view):
    before = contents(path)
    with pytest.raises(ValueError, match=r"convert\(view"):
        sio.revise(path, view(snap))
    assert contents(path) == before


def test_other_snapshots_are_refused(path, snap):
    other = side(path, docs(3))
    with pytest.raises(ValueError, match="no view of"):
        sio.revise(path, other)
    with pytest.raises(ValueError, match='mode="append"'):
        sio.revise(path, sio.concat([snap, other]))
    with pytest.raises(TypeError, match="must be a Snapshot"):
        sio.revise(path, docs(3))
    with pytest.raises(sio.SnapshotNotFoundError):
        sio.revise(path.with_name("none"), snap)
    assert not path.with_name("none").exists()


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_view_from_before_the_latest_commit_is_refused(path, snap, mode):
    by_number = sio.open(path, revision=1)
    sio.write(path, docs(1), mode=mode)
    for view in (snap[1:], by_number, pickle.loads(pickle.dumps(snap)), sio.zip(snap, side(path, [{"a": 1}] * 60))):
        with pytest.raises(sio.SnapshotExistsError, match="Open the snapshot again, now at revision 2"):
            sio.revise(path, view)


def test_a_tag_or_a_prune_leaves_a_view_current(path, snap):
    snap = sio.revise(path, snap[1:])
    shown = repr(snap)
    sio.tag(path, "v1")
    sio.prune(path, keep=1, delete=True)
    assert repr(sio.open(path)) == shown
    assert len(sio.revise(path, snap[1:])) == 58
    assert repr(sio.open(path, "v1")) == shown


def test_metadata_is_kept_or_replaced_and_class_names_follow_their_fields(path):
    snap = sio.write(path, [{"a": 0, "b": 1}], metadata={"k": 1, "label_names": {"a": ["x"], "b": ["y", "z"]}})
    renamed = snap.select("a").rename({"a": "b"})
    assert renamed.metadata == {"k": 1, "label_names": {"b": ["x"]}}
    other = side(path, [{"c": 0}], metadata={"k": 2, "j": 3, "label_names": {"c": ["w"]}})
    snap = sio.revise(path, sio.zip(other, renamed))
    assert snap.metadata == {"k": 1, "label_names": {"b": ["x"], "c": ["w"]}}
    assert sio.revise(path, snap, metadata={"new": True}).metadata == {"new": True}


def test_arrow_types_follow_their_fields(path):
    pa = need("pyarrow")
    table = pa.table({"a": pa.array(["x", "y"], pa.large_string()), "b": pa.array([1, 2], pa.date32())})
    snap = sio.revise(path, sio.write(path, table).rename({"a": "b", "b": "a"})[1:])
    assert snap.to_arrow().equals(table.rename_columns(["b", "a"])[1:])


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        ({"none": "x"}, ValueError, "There is no field 'none'"),
        ({"id": "text"}, ValueError, "Two fields would be named 'text'"),
        ({"id": "x", "text": "x"}, ValueError, "Two fields would be named 'x'"),
        ({"id": 1}, TypeError, "needs a dict"),
        (["id"], TypeError, "needs a dict"),
    ],
)
def test_bad_names(snap, names, error, words):
    with pytest.raises(error, match=words):
        snap.rename(names)


def test_a_renamed_key_is_split_again_by_its_fractions(path):
    train, _ = sio.write(path, ({"id": i} for i in range(2000))).split([0.5, 0.5], key="id")
    assert [round(len(part), -2) for part in train.rename({"id": "k"}).split([0.5, 0.5], key="k")] == [500, 500]


def sides(snap):
    train, test = snap.split([0.7, 0.3])
    zipped = sio.zip(snap.select("id").rename({"id": "other"}), snap)
    parts = [test, *train.split([0.5, 0.5]), zipped.split([0.7, 0.3])[1], sio.concat([snap]).split([0.7, 0.3])[1]]
    return [set(ids(part)) for part in parts]


def test_an_element_keeps_its_side_of_a_split(path):
    everything = sides(side(path, docs(300)))

    def check(snap):
        assert sides(snap) == [own & set(ids(snap)) for own in everything]
        return snap

    snap = check(sio.write(path, docs(100), **SMALL))
    snap = check(sio.revise(path, snap[np.arange(100) % 3 > 0][:-4]))
    check(sio.write(path, docs(100, 100), mode="append"))
    snap = check(sio.compact(path))
    check(sio.revise(path, snap[10:].select("id")))
    check(sio.revise(path, sio.open(path, revision=2)))
    check(sio.write(path, docs(100, 200), mode="append"))


def test_two_revisions_of_an_element_are_copies(path, snap):
    sio.revise(path, snap[7:])
    train, test = sio.concat([snap, sio.compact(path)]).split([0.5, 0.5])
    assert not set(ids(train)) & set(ids(test))
    assert len(train) + len(test) == 60 + 53


def test_version_1001_becomes_revision_1_with_no_rewrite(path):
    shards = shard_files(put_1001(path, "thirty"))
    order = ids(sio.open(path).shuffle(3, window_bytes=500))
    snap = sio.revise(path, sio.open(path).rename({"name": "title"}))
    assert (ids(snap.shuffle(3, window_bytes=500)), shard_files(path)) == (order, shards)
    assert_same(sio.revise(path, snap.rename({"title": "name"})[3:]), records(27, 3))
    assert sio.open(path, revision=1).info.version == 1001
    assert_same(sio.open(path, revision=1), records(30))
    assert_same(sio.compact(path), records(27, 3))


def test_tensorflows_format_has_no_revisions(path):
    snap = sio.write(path, [1, 2], format="tensorflow")
    assert snap.info.revision is None
    for call in (
        lambda: sio.revise(path, snap[1:]),
        lambda: sio.open(path, revision=1),
        lambda: sio.history(path),
        lambda: sio.tag(path, "v1"),
        lambda: sio.compact(path),
        lambda: sio.prune(path, keep=1),
        lambda: sio.write(path, [1], format="tensorflow", mode="overwrite", message="why"),
    ):
        with pytest.raises(sio.UnsupportedError, match="no revisions"):
            call()


def test_a_resume_after_a_revision_brings_nothing_back(path):
    sio.revise(path, sio.write(path, range(9), mode="resume")[3:])
    with pytest.raises(sio.SnapshotExistsError, match="no interrupted write"):
        sio.write(path, range(9), mode="resume")
    writer = sio.Writer(path, mode="append")
    writer.write(9)
    writer.checkpoint()
    writer.abort()
    sio.tag(path, "v1")
    assert list(sio.write(path, [9, 10], mode="resume")) == list(range(3, 11))


def test_recover_loses_an_element_with_any_of_its_fields(path):
    snap = sio.write(path, noise(30, 5000), block_bytes=1)
    snap = sio.revise(path, snap[np.arange(30) % 3 > 0])
    more = side(path, [{"more": element["data"]} for element in noise(20, 5000, 100)])
    snap = sio.revise(path, sio.zip(snap, more))
    for file, seed in zip(shard_files(path), (4, 110), strict=True):
        flip(file, file.read_bytes().index(noise(1, 5000, seed)[0]["data"].tobytes()[:99]))
    flip(shard_files(path)[0], shard_files(path)[0].read_bytes().index(noise(1, 5000, 9)[0]["data"].tobytes()[:99]))
    report = sio.recover(path, path.with_name("saved"))
    assert (report.lost, len(report.problems)) == ([(2, 3), (10, 11)], 3)
    assert_same(sio.open(path.with_name("saved")), snap[[i for i in range(20) if i not in (2, 10)]])


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: flip(file, 9)])
def test_recover_never_brings_back_a_deleted_element(path, harm):
    run_id = write_revisions(path).info.run_id
    sio.write(path, [{"key": 99}], mode="append")
    harm(path / "snapshot.metadata")
    assert not sio.recover(path, path.with_name("saved")).lost
    assert_same(sio.open(path.with_name("saved")), [*expected_revisions()[-1], {"key": 99}])
    with pytest.raises(sio.UnsupportedError, match="elements that were deleted"):
        sio.recover(path / run_id, path.with_name("run"))
    flip(next((path / "revisions" / "latest").iterdir()), 9)
    with pytest.raises(sio.CorruptSnapshotError, match="Nothing"):
        sio.recover(path, path.with_name("again"))


@pytest.mark.parametrize("mode", ["create", "append", "resume"])
def test_no_write_starts_afresh_where_the_metadata_is_lost(path, snap, mode):
    sio.revise(path, snap[1:])
    (path / "snapshot.metadata").unlink()
    before = contents(path)
    with pytest.raises(sio.SnapshotExistsError, match="recover"):
        sio.write(path, docs(1), mode=mode)
    assert contents(path) == before
    assert len(sio.write(path, docs(1), mode="overwrite")) == 1
