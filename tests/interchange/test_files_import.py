import pytest

import snapshot_io as sio
from tests.interchange.lines import saved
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
        ({"cat/1.jpg": 0, "docs/about.txt": None, "dog/1.png": 1}, ["cat", "dog"]),
        ({"c/a.c": 0, "python/a.py": 1}, ["c", "python"]),
        ({"gloves/1.jpg": 0, "gowns/1.jpg": 1, "masks/1.jpg": 2}, ["gloves", "gowns", "masks"]),
        ({"mask/1.jpg": 0, "no_mask/1.jpg": 1}, ["mask", "no_mask"]),
        ({"part1/cat/1.jpg": 0, "part2/dog/1.jpg": 1}, ["cat", "dog"]),
        ({"car/test.jpg": 0, "test tube/1.jpg": 1, "tram/1.jpg": 2}, ["car", "test tube", "tram"]),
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
    [
        ["a.txt", "b.txt"],
        ["images/a", "images/b"],
        ["a", "b", "c", "x/a", "y/a"],
        ["json/1.json", "photos/1.jpg", "xml/1.xml", "yolo/1.txt"],
        ["images/1.jpg", "segmentation/1.png"],
        ["shard_0/1.jpg", "shard_1/2.jpg"],
    ],
    ids=["flat", "one folder", "mostly outside", "labels", "masks", "shards"],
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
    whole = sio.convert(root, tmp_path / "all", source_format="files", split="all")
    assert labels_of(whole) == ([*names.values()], classes.split())
    for split in {name.partition("/")[0] for name in names}:
        labels = [label for name, label in names.items() if name.startswith(f"{split}/")]
        snap = sio.convert(root, tmp_path / split, source_format="files", split=split)
        assert labels_of(snap) == (labels, classes.split())
        for source in (root / split, root / split / "**/1") if split != "extra" else ():
            alone = sio.convert(source, root / f"{split}.snap", source_format="files", mode="overwrite")
            assert labels_of(alone) == (labels, classes.split())


@pytest.mark.parametrize(("train", "test"), [("trainset", "testset"), ("training_set/images", "test_set/images")])
def test_a_split_that_is_given_by_its_own_path(tmp_path, path, train, test):
    names = [f"{train}/ant/1.jpg", f"{train}/cat/1.jpg", f"{test}/cat/1.jpg", "other/bus/1.jpg", "other/car/1.jpg"]
    root = folder_of(tmp_path / "in", [*names, "dev/docs/a.txt", "dev/code/a.py"])
    assert labels_of(sio.convert(root / test, path, source_format="files")) == ([1], ["ant", "cat"])
    assert labels_of(sio.convert(root / "other", tmp_path / "b", source_format="files")) == ([0, 1], ["bus", "car"])


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["a/cat/1", "a/dog/1", "b/ant/1", "b/owl/1"], "b", ([0, 3], ["ant", "cat", "dog", "owl"])),
        (["x/train/cat/1", "x/train/dog/1", "y/val/dog/1"], "y/val", ([1], ["cat", "dog"])),
        (["x/train/cat/1", "x/train/dog/1", "x/val/dog/1"], "x", ([0, 1, 1], ["cat", "dog"])),
        (["notes/1", "test/images/1", "train/cat/1", "train/dog/1"], "all", ([None, None, 0, 1], ["cat", "dog"])),
        (["notes/1", "test/1", "train/1"], "all", ([None] * 3, None)),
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


def described(root, rows, name="metadata.jsonl"):
    saved(root / name, rows)
    return root


def without_data(snap):
    return [{key: value for key, value in element.items() if key != "data"} for element in snap]


def test_metadata_beside_the_files_gives_them_fields(tmp_path, path):
    rows = [
        {"file_name": "./2.jpg", "text": "b", "note": 1},
        {"file_name": "sub\\e\u0301.JPG", "text": "c", "note": "x"},
        {"file_name": "2.jpg", "text": "again", "note": None},
    ]
    root = described(folder_of(tmp_path / "in", ["1.jpg", "2.jpg", "sub/é.jpg"]), rows)
    assert without_data(sio.convert(root, path, source_format="files")) == [
        {"path": "1.jpg"},
        {"path": "2.jpg", "text": "b", "note": 1},
        {"path": "2.jpg", "text": "again", "note": None},
        {"path": "sub/é.jpg", "text": "c", "note": "x"},
    ]


def test_metadata_in_and_above_the_splits(tmp_path):
    root = folder_of(tmp_path / "in", ["train/a/1.jpg", "train/b/1.jpg", "test/a/1.jpg"])
    described(root, [{"file_name": f"train/{name}/1.jpg", "label": name * 2} for name in "ab"])
    described(root, [{"file_name": "a/1.jpg", "label": "cc"}], "test/metadata.jsonl")
    test = sio.convert(root, tmp_path / "test", source_format="files", split="test")
    assert without_data(test) == [{"path": "a/1.jpg", "label": "cc"}] and test.metadata == {}
    whole = sio.convert(root, tmp_path / "all", source_format="files", split="all")
    assert [(e["split"], e["label"]) for e in whole] == [("test", "cc"), ("train", "aa"), ("train", "bb")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"file_name": "2.jpg"}, "the file '2.jpg' is missing"),
        ({"image": "1.jpg"}, "no text under 'file_name'"),
        ({"file_name": "1.jpg", "data": 1}, "the key 'data'"),
    ],
)
def test_metadata_that_cannot_be_joined(tmp_path, path, row, message):
    root = described(folder_of(tmp_path / "in", ["1.jpg"]), [{"file_name": "1.jpg"}, row])
    with pytest.raises(sio.SnapshotError, match=f"metadata.jsonl, line 2: .*{message}"):
        sio.convert(root, path, source_format="files")
    with pytest.raises(sio.CorruptSnapshotError, match="it is empty"):
        sio.convert(described(root, []), path, source_format="files")
    (root / "metadata.jsonl").unlink()


def test_metadata_as_csv(tmp_path, path):
    need("pyarrow")
    root = folder_of(tmp_path / "in", ["train/1", "train/2", "test/1"])
    (root / "train/metadata.csv").write_text("file_name;zip;score\r\n2;10115;\r\n1;60311;5\r\n", "utf-16")
    (root / "test/metadata.csv").write_text("file_name,zip,score\n1,02116,0.5\n")
    assert without_data(sio.convert(root, path, source_format="files", split="all")) == [
        {"path": "test/1", "zip": "02116", "score": 0.5, "split": "test"},
        {"path": "train/1", "zip": "60311", "score": 5.0, "split": "train"},
        {"path": "train/2", "zip": "10115", "score": None, "split": "train"},
    ]
    (root / "test/metadata.csv").write_text("file_name,zip\n1,1\n\n3,1\n")
    with pytest.raises(sio.IncompleteSnapshotError, match=r"metadata\.csv, line 4: the file '3' is missing"):
        sio.convert(root, path, source_format="files", split="test", mode="overwrite")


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


@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_files_of_a_server_are_read_in_one_call(tmp_path, path, web, monkeypatch, has_ranges):
    from snapshot_io._storage.remote import RemoteStorage

    def read_ranges(self, ranges, *arguments):
        calls.append(len(ranges))
        return real(self, ranges, *arguments)

    names, calls, real = [f"{number}.jpg" for number in range(9)], [], RemoteStorage.read_ranges
    folder_of(tmp_path / "in", names)
    web.has_ranges = has_ranges
    monkeypatch.setattr(RemoteStorage, "read_ranges", read_ranges)
    snap = sio.convert(f"{web.url}/in", path, source_format="files")
    assert list(snap) == [{"path": name, "data": name.encode() * 3} for name in names]
    assert calls.count(9) == 1 and (calls == [9] or not has_ranges)
