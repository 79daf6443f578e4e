import pytest

import snapshot_io as sio
from tests.support.optional import need
from tests.support.preemption import Preempted
from tests.support.tfrecords import stopping_at


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode() * 3)
    return root


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({"cat/1.jpg": 0, "cat/2.jpg": 0, "dog/1.jpg": 1}, ["cat", "dog"]),
        ({"10/a": 0, "9/a": 1, "Z/a": 2, "a/a": 3}, ["10", "9", "Z", "a"]),
        ({"cat/images/1.jpg": 0, "dog/1.jpg": 1}, ["cat", "dog"]),
        ({"photos/cat/1.jpg": 0, "photos/dog/1.jpg": 1}, ["cat", "dog"]),
        ({"test/dog/1.jpg": 1, "train/cat/1.jpg": 0, "train/dog/1.jpg": 1}, ["cat", "dog"]),
        ({"car/1.jpg": 0, "train/1.jpg": 1}, ["car", "train"]),
        ({"LICENSE.txt": None, "cat/1.jpg": 0, "dog/1.jpg": 1}, ["cat", "dog"]),
    ],
)
def test_class_folders(tmp_path, path, labels, names):
    root = folder_of(tmp_path / "in", [*labels, ".git/config", "cat/.DS_Store"])
    snap = sio.convert(root, path, source_format="files")
    assert list(snap) == [{"path": name, "data": name.encode() * 3, "label": label} for name, label in labels.items()]
    assert snap.metadata == {"label_names": {"label": names}}


@pytest.mark.parametrize(
    "names",
    [["a.txt", "b.txt"], ["images/a", "images/b"], ["test/a", "train/a"], ["a", "b", "c", "x/a", "y/a"]],
    ids=["flat", "one folder", "splits", "mostly outside"],
)
def test_no_class_folders(tmp_path, path, names):
    snap = sio.convert(folder_of(tmp_path / "in", names), path, source_format="files")
    assert list(snap) == [{"path": name, "data": name.encode() * 3} for name in names] and snap.metadata == {}


def test_a_label_means_the_same_in_every_split(tmp_path):
    names = ["train/cat/1", "train/dog/1", "train/owl/1", "val/dog/1", "val/owl/1", "dev/owl/1", "test/images/1"]
    root = folder_of(tmp_path / "in", [*names, "README", "unlabelled/1"])
    for split, labels in {"train": [0, 1, 2], "val": [1, 2], "dev": [2], "test": [None], "unlabelled": [None]}.items():
        snap = sio.convert(root, tmp_path / split, source_format="files", split=split)
        assert [element.get("label") for element in snap] == labels
        assert snap.metadata == ({} if None in labels else {"label_names": {"label": ["cat", "dog", "owl"]}})


def test_a_pattern_leaves_out_what_lies_beside_the_classes(tmp_path, path):
    root = folder_of(tmp_path / "in", ["README.txt", "cat/1.jpg", "dog/1.jpg"])
    assert sio.convert(root / "*" / "*", path, source_format="files").to_numpy()["label"].tolist() == [0, 1]


def test_an_empty_file_and_a_file_past_the_limit(tmp_path, path, monkeypatch):
    root = folder_of(tmp_path / "in", ["b"])
    (root / "a").touch()
    assert sio.convert(root, path, source_format="files")[0] == {"path": "a", "data": b""}
    monkeypatch.setattr("snapshot_io._interchange.files_importer.MAX_IMPORTED_FILE_BYTES", 2)
    with pytest.raises(sio.UnsupportedError, match="b: its 3 bytes are over the limit"):
        sio.convert(root, path, source_format="files", mode="overwrite")


def test_a_resume(tmp_path, path):
    names, counts = [f"{label}/{n}" for label in "ab" for n in range(10)], []
    root = folder_of(tmp_path / "in", names)
    with pytest.raises(Preempted):
        sio.convert(root, path, source_format="files", mode="resume", **stopping_at(12))
    snap = sio.convert(root, path, source_format="files", mode="resume", progress=counts.append, block_bytes=8)
    assert [(e["path"], e["label"]) for e in snap] == [(name, name[0] == "b") for name in names] and counts[0] > 12


def test_from_a_url(tmp_path, path):
    memory = need("fsspec").filesystem("memory")
    names = [f"{label}/{n:02}" for label in "ab" for n in range(20)]
    memory.pipe({f"/{tmp_path.name}/{name}": name.encode() for name in names})
    try:
        snap = sio.convert(f"memory://{tmp_path.name}", path, source_format="files")
    finally:
        memory.rm(f"/{tmp_path.name}", recursive=True)
    assert list(snap) == [{"path": name, "data": name.encode(), "label": name[0] == "b"} for name in names]


def labels_of(snap):
    return [element.get("label") for element in snap], snap.metadata.get("label_names", {}).get("label")


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ({"train/cat/1": 1, "train/dog/1": 2, "val/ant/1": 0, "val/owl/1": 3}, "ant cat dog owl"),
        ({"seg_test/seg_test/dog/1": 1, "seg_train/cat/1": 0, "seg_train/dog/1": 1}, "cat dog"),
        ({"Train/images/cat/1": 0, "Train/images/dog/1": 1, "val2017/images/dog/1": 1}, "cat dog"),
        ({"extra/ant/1": 0, "extra/cat/1": 1, "test/dog/1": 2, "train/cat/1": 1, "train/dog/1": 2}, "ant cat dog"),
        ({"train/car/1": 0, "train/train/1": 1, "val/train/1": 1}, "car train"),
    ],
)
def test_splits_are_numbered_together_whatever_they_share(tmp_path, names, classes):
    root = folder_of(tmp_path / "in", names)
    assert labels_of(sio.convert(root, tmp_path / "all", source_format="files")) == ([*names.values()], classes.split())
    for split in {name.partition("/")[0] for name in names}:
        labels = [label for name, label in names.items() if name.startswith(f"{split}/")]
        snap = sio.convert(root, tmp_path / split, source_format="files", split=split)
        assert labels_of(snap) == (labels, classes.split())


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["a/cat/1", "a/dog/1", "b/ant/1", "b/owl/1"], "b", ([0, 3], ["ant", "cat", "dog", "owl"])),
        (["x/train/cat/1", "x/train/dog/1", "y/val/dog/1"], "y/val", ([1], ["cat", "dog"])),
        (["x/train/cat/1", "x/train/dog/1", "x/val/dog/1"], "x", ([0, 1, 1], ["cat", "dog"])),
        (["notes/1", "test/images/1", "train/cat/1", "train/dog/1"], None, ([None, None, 0, 1], ["cat", "dog"])),
        (["notes/1", "test/1", "train/1"], None, ([None] * 3, None)),
        (["car/a/1", "car/b/1", "train/c/1", "train/d/1"], None, ([0, 0, 1, 1], ["car", "train"])),
    ],
)
def test_other_trees(tmp_path, path, names, split, expected):
    root = folder_of(tmp_path / "in", names)
    assert labels_of(sio.convert(root, path, source_format="files", split=split)) == expected


@pytest.mark.parametrize(
    ("names", "pattern"), [(["cat/1", "cow/1"], "*"), (["cat/1", "cow/1"], "*/*"), (["a/cat/1", "b/cow/1"], "*")]
)
def test_several_sources_keep_their_folders(tmp_path, path, names, pattern):
    snap = sio.convert(folder_of(tmp_path / "in", names).glob(pattern), path, source_format="files")
    assert [element["path"] for element in snap] == names and labels_of(snap) == ([0, 1], ["cat", "cow"])


def test_an_error_names_its_file(tmp_path, path):
    root = folder_of(tmp_path / "in", ["cat/1", "dog/1", "notes"])
    with pytest.raises(sio.SpecError, match="notes, field 'label'"):
        sio.convert(root, path, source_format="files", widen=False)
    (root / "dog/1").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sio.IncompleteSnapshotError, match=r"dog.1 is a Git LFS pointer"):
        sio.convert(root, path, source_format="files")


def test_a_resume_after_classes_were_added(tmp_path):
    root = folder_of(tmp_path / "in", [f"train/{name}/{n}" for name in ("cat", "dog") for n in range(5)])
    options = {"source_format": "files", "split": "train", "mode": "resume"}
    for target in "ab":
        with pytest.raises(Preempted):
            sio.convert(root, tmp_path / target, **options, **stopping_at(3))
    folder_of(root, ["train/owl/1"])
    assert labels_of(sio.convert(root, tmp_path / "a", **options)) == ([0] * 5 + [1] * 5 + [2], ["cat", "dog", "owl"])
    (root / "train/owl/1").unlink()
    folder_of(root, ["val/ant/1", "val/cat/1"])
    with pytest.raises(sio.SnapshotExistsError, match="can't be resumed"):
        sio.convert(root, tmp_path / "b", **options)


@pytest.mark.parametrize("join", [sio.merge, sio.convert])
def test_joining_snapshots_with_other_classes_warns(tmp_path, join):
    def labelled(*names):
        return sio.write(tmp_path / "".join(names), [{"label": 0}], metadata={"label_names": {"label": names}})

    first = labelled("cat", "dog")
    assert len(join([first, labelled("cat")], tmp_path / "same")) == 2
    with pytest.warns(UserWarning, match="Source 1 has other classes for 'label'"):
        join([first, labelled("dog")], tmp_path / "other")
