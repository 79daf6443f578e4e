"""Which files a source stands for, wherever they lie, and what is said of those that aren't imported."""

import gzip
import json
import os
import zipfile
from unittest import mock

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._interchange import source_file
from snapshot_io._interchange.detection import choose
from snapshot_io._interchange.listing import list_sources
from snapshot_io._storage.locate import storage_at
from tests.interchange.lines import numbered, saved, text_of
from tests.support.elements import ids, shard_files
from tests.support.optional import need
from tests.support.places import READ_ONLY, WRITABLE, Place
from tests.support.web import Reply

EMPTY_RECORD = bytes(8) + bytes.fromhex("29039807d8ea82a2")
TAR = bytes(257) + b"ustar\x0000" + bytes(800)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def chosen(source, format=None, split=None):
    choice = choose(list_sources([source], None, storage_at("elsewhere")), format, split)
    return choice.format, [file.path for file in choice.files]


def test_a_folder_is_read_in_natural_order_without_its_litter(data, path):
    fill(data, {name: {"id": i} for i, name in enumerate(["_first.json", "a/2.jsonl", "a/10.jsonl", "a-1", "b.JSONL"])})
    litter = "_SUCCESS .a.crc b.JSONL.crc README.md LICENSE .DS_Store ._b.JSONL __MACOSX/b _temporary/0/c.jsonl .git/x"
    fill(data, dict.fromkeys(litter.split(), b"no data") | {"empty": b""})
    assert ids(sio.convert(data, path)) == [0, 1, 2, 3, 4]
    for _ in range(2):
        assert ids(sio.convert(data, data / "inside.snap", mode="overwrite")) == [0, 1, 2, 3, 4]


def test_patterns_and_lists(data, path, monkeypatch):
    names = ["p2.jsonl", "p10.jsonl", "p[2].jsonl", "sub[1]/deep/p1.jsonl"]
    files = [saved(data / name, numbered(i, i + 1)) for i, name in enumerate(names)]
    monkeypatch.chdir(data)
    cases = [
        ("p[0-9]*.jsonl", [0, 1]),
        ("p[2].jsonl", [2]),
        (data / "sub[1]/*/p?.jsonl", [3]),
        (f"file://{data}/**/p?.jsonl", [0, 3]),
        ("*/deep", [3]),
        ("**", [0, 1, 2, 3]),
        ([files[1], "sub[1]", files[0]], [1, 3, 0]),
        ({files[1], files[0]}, [0, 1]),
        (np.array([str(files[1]), str(files[0])]), [1, 0]),
        (iter([files[1], files[0]]), [0, 1]),
    ]
    for source, expected in cases:
        assert ids(sio.convert(source, path, mode="overwrite")) == expected, source
    for source in ("q*.jsonl", "nothing.jsonl", [files[0], "nothing.jsonl"]):
        with pytest.raises(sio.SnapshotNotFoundError, match="nothing to convert"):
            sio.convert(source, path, mode="overwrite")


def test_several_snapshots_are_joined(tmp_path, path):
    first, _ = sio.write(tmp_path / "a", numbered(0, 2)), sio.write(tmp_path / "b", numbered(2, 3))
    assert ids(sio.convert([first, tmp_path / "b"], path)) == [0, 1, 2]
    with pytest.raises(sio.SnapshotNotFoundError, match="not a snapshot, but it holds"):
        sio.convert(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("data_tfrecord-00000-of-00012.gz", gzip.compress(b""), "tfrecord"),
        ("part-0.gz", gzip.compress(EMPTY_RECORD), "tfrecord"),
        ("wrong.jsonl", EMPTY_RECORD, "tfrecord"),
        ("train.TFRecords-00001-of-00002", b"damaged", "tfrecord"),
        ("000000_0", b"PAR1....", "parquet"),
        ("a.Parquet", b"damaged", "parquet"),
        ("a", b"ARROW1\0\0", "arrow"),
        ("a.bin", b"\xff\xff\xff\xff\x78\0\0\0", "arrow"),
        ("a.gz", gzip.compress(TAR), "webdataset"),
        ("a.tar.xz", b"\xfd7zXZ", "webdataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_format_is_told_by_content_and_then_by_name(data, name, content, format):
    fill(data, {name: content})
    assert chosen(data / name) == (format, [name])


def test_nothing_that_could_be_data_is_left_out_in_silence(data):
    fill(data, {"a.jsonl": {}, "b.parquet": b"PAR1"})
    with pytest.raises(ValueError, match=r"several kinds: jsonl \(a.jsonl\), parquet \(b.parquet\)"):
        chosen(data)
    with pytest.raises(ValueError, match="several kinds"):
        sio.convert([data / "a.jsonl", data / "b.parquet"], data / "out")
    with pytest.warns(UserWarning, match=r"left out .* a\.jsonl \(1 in all\)"):
        assert chosen(data, "parquet") == ("parquet", ["b.parquet"])
    (data / "b.parquet").unlink()
    fill(data, {"notes.xyz": b"what is this"})
    with pytest.raises(ValueError, match=r"unknown \(notes.xyz\)"):
        chosen(data)
    fill(data, {"part-1.parquet": b"PAR1", "part-2.jsonl": {}})
    with pytest.raises(ValueError, match=r"part-2\.jsonl is named like a part of the data"):
        chosen(data, "parquet")


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("day=1/.hoodie_partition_metadata", "Hudi"),
    ],
)
def test_a_table_that_keeps_old_rows_is_refused(data, mark, kind):
    fill(data, {mark: {}, "day=1/a.parquet": b"PAR1"})
    for source in [data, data.parent, data / "*"] + [data / "*/*.parquet"] * (kind != "Iceberg"):
        with pytest.raises(ValueError, match=kind):
            chosen(source)


def test_braces(data, path):
    for i in range(8, 13):
        saved(data / f"p{i:03}.jsonl", numbered(i, i + 1)), saved(data / f"{i}/a.jsonl", numbered(i, i + 1))
    saved(data / "{1,2}.jsonl", numbered(0, 1))
    for name, expected in {
        "p{008..011}.jsonl": [8, 9, 10, 11],
        "{10..8}": [10, 9, 8],
        "p0{08,12}.*": [8, 12],
        "{8..9}/*.{jsonl,json}": [8, 9],
        "{1,2}.jsonl": [0],
    }.items():
        assert ids(sio.convert(data / name, path, mode="overwrite")) == expected
    for name, missing in {"p{011..999999999}.jsonl": "p0+11", "p{011..013}.*": "p013", "{8,7}/*": "7"}.items():
        with pytest.raises(sio.SnapshotNotFoundError, match=f"nothing to convert at .*{missing}"):
            sio.convert(data / name, path, mode="overwrite")


@pytest.mark.parametrize("format", ["jsonl", "tfrecord", "webdataset", "parquet", "arrow", "files"])
def test_a_git_lfs_pointer_is_named_whatever_the_format(data, path, format):
    if format in ("parquet", "arrow"):
        need("pyarrow")
    fill(data, {"a.bin": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"})
    with pytest.raises(sio.IncompleteSnapshotError, match=r"a\.bin is a Git LFS pointer"):
        sio.convert(data / "a.bin", path, source_format=format)


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_links(data, tmp_path):
    fill(tmp_path, {"blob": b"5\n"})
    (data / "a.jsonl").symlink_to(tmp_path / "blob")
    assert chosen(data / "a.jsonl") == chosen(data) == ("jsonl", ["a.jsonl"])
    (data / "loop").symlink_to(data)
    with pytest.raises(ValueError, match="link to a folder that holds it"):
        chosen(data)
    (tmp_path / "blob").unlink()
    with pytest.raises(sio.IncompleteSnapshotError, match=r"a\.jsonl is a link to a file that is missing"):
        chosen(data)


@pytest.mark.parametrize(
    "name", ["a-{:05d}-of-00003.jsonl", "x/a.json-{:05d}-of-00003", "a-{0:05d}-of-00003-{0:016x}.json"]
)
@pytest.mark.parametrize("first", [0, 1])
def test_a_missing_shard_is_refused_in_a_folder(data, name, first):
    fill(data, {name.format(number): {} for number in (first, first + 2)})
    with pytest.raises(sio.IncompleteSnapshotError, match=f"3 shards, of which 1 .* number 0000{first + 1}"):
        chosen(data)
    assert len(chosen(data / "*")[1]) == 2
    fill(data, {name.format(first + 1): {}})
    assert len(chosen(data)[1]) == 3


def test_a_tfds_dataset_is_found_below_its_name(data):
    files = {"dataset_info.json": {}, "features.json": {}, "label.labels.txt": b"a", "x-train.tfrecord-0-of-1": b""}
    fill(data / "x/config/1.0.0", files)
    assert chosen(data / "x") == ("tfds", ["config/1.0.0/dataset_info.json"])
    assert chosen(data / "x/config/1.0.0", split="train") == ("tfds", ["dataset_info.json"])
    assert chosen(data / "x/config/1.0.0/x-train.tfrecord-0-of-1")[0] == "tfrecord"
    fill(data / "x/config/2.0.0", files)
    with pytest.raises(ValueError, match=r"(?s)more than one dataset.*1\.0\.0.*2\.0\.0"):
        chosen(data / "x")


def test_a_saved_dataset_is_what_its_state_lists(data):
    state = {"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}], "_split": None}
    files = {"state.json": state, "dataset_info.json": {}, "a.arrow": b"", "b.arrow": b"", "cache-1.arrow": b""}
    fill(data / "train", files), fill(data / "test", files)
    fill(data, {"dataset_dict.json": {"splits": ["train", "test"]}})
    assert chosen(data / "train") == ("arrow", ["b.arrow", "a.arrow"])
    assert chosen(data, split="test") == ("arrow", ["test/b.arrow", "test/a.arrow"])
    assert len(chosen(data, split="all")[1]) == 4
    assert chosen(data / "test", split="test") == ("arrow", ["b.arrow", "a.arrow"])
    for split in (None, "dev"):
        with pytest.raises(ValueError, match="the splits 'train', 'test'"):
            chosen(data, split=split)
    (data / "test/a.arrow").unlink()
    with pytest.raises(sio.IncompleteSnapshotError, match=r"a\.arrow, which is missing"):
        chosen(data, split="test")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a b.jsonl.gz", "`snapshot-io convert '?{}'? data.snap`"),
        ("a/1.0.0/x.tfrecord-00000-of-00001", "`snapshot-io convert '?{}'? data.snap`"),
        ("a.tar", "`snapshot-io convert '?{}'? data.snap`"),
        ("part-0", "`snapshot-io convert '?{}'? data.snap`"),
        ("a.CSV", "`snapshot-io convert '?{}'? data.snap`"),
        ("cats/1.jpg", 'source_format="files"'),
    ],
)
def test_open_says_what_to_do_with_other_files(data, path, name, advice):
    fill(data, {name: b"a,b"})
    for source in (data, data / name):
        with pytest.raises(sio.SnapshotNotFoundError, match=advice.format(".*" + source.name)):
            sio.open(source)
        if "snapshot-io" not in advice:
            with pytest.raises(ValueError, match=advice):
                sio.convert(source, path)


def test_a_file_in_the_folder_of_a_snapshot_is_imported_but_a_shard_is_not(tmp_path, path):
    sio.write(path, [1], format="tensorflow")
    assert len(sio.convert(saved(path / "more.jsonl", [1, 2]), tmp_path / "a")) == 2
    with pytest.raises(sio.SnapshotNotFoundError, match="inside a snapshot"):
        sio.convert(shard_files(path)[0], tmp_path / "b")


def test_an_append_keeps_the_meaning_of_labels(data, path):
    def append(name, *classes):
        fill(data / name, {f"{label}/1.jpg": b"" for label in classes})
        return sio.convert(data / name, path, source_format="files", mode="append")

    append("first", "cat", "dog")
    assert append("more", "cat", "dog", "eel").metadata == {"label_names": {"label": ["cat", "dog", "eel"]}}
    assert append("fewer", "cat", "dog").metadata == {"label_names": {"label": ["cat", "dog", "eel"]}}
    with pytest.raises(sio.SpecError, match=r"label 1 means 'dog', but in .* it means 'eel'"):
        append("other", "cat", "eel")


def test_bad_arguments(data, path):
    file, snap = saved(data / "a.jsonl", [1]), sio.write(data / "a.snap", [1])
    for source, options, message in [
        (file, {"source_format": "xml"}, "source_format must be one of"),
        (snap, {"source_format": "jsonl"}, "no source_format"),
        (snap, {"split": "train"}, "no named splits"),
        (file, {"structure": {"a": 0}}, "TensorFlow snapshot"),
        ([], {}, "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            sio.convert(source, path, **options)
    for source in (5, [{"id": 1}], {"id": [1]}):
        with pytest.raises(TypeError, match="path"):
            sio.convert(source, path)


@pytest.mark.parametrize("kind", [*WRITABLE, *READ_ONLY])
@pytest.mark.slow
def test_every_kind_of_place(request, path, kind):
    place = Place(kind, request)
    place.holding({f"a/part-{n}.jsonl": text_of(numbered(n, n + 1)).encode() for n in (2, 10)} | {"a/_SUCCESS": b""})
    start, chain, rest = place.url.partition("::")
    for name, expected in {"": [2, 10], "/a/part-10.jsonl": [10], "/*/part-2.*": [2]}.items():
        source = start + name + chain + rest
        assert ids(sio.convert(source, path, mode="overwrite", source_storage_options=place.options)) == expected


@pytest.mark.slow
def test_a_file_in_a_zip_is_decompressed_once_and_checked(tmp_path, path, monkeypatch):
    need("fsspec")
    monkeypatch.setattr(source_file, "_REQUEST_BYTES", 100)
    for name, compression in {"a.zip": zipfile.ZIP_DEFLATED, "b.zip": zipfile.ZIP_STORED}.items():
        with zipfile.ZipFile(tmp_path / name, "w", compression) as archive:
            archive.writestr("a.jsonl", f'"{"x" * 999}"\n' * 3000)
    with mock.patch.object(zipfile.ZipFile, "open", autospec=True, side_effect=zipfile.ZipFile.open) as opening:
        assert len(sio.convert(f"zip://a.jsonl::{tmp_path}/a.zip", path)) == 3000
    assert opening.call_count < 10
    (tmp_path / "b.zip").write_bytes((tmp_path / "b.zip").read_bytes().replace(b"xxxx", b"xyxx", 1))
    with pytest.raises(OSError, match=r"a\.jsonl.*CRC"):
        sio.convert(f"zip://a.jsonl::{tmp_path}/b.zip", path, mode="overwrite")


@pytest.mark.slow
def test_a_web_server_without_ranges_and_a_signed_url(web, tmp_path, path, monkeypatch):
    monkeypatch.setattr(source_file, "_REQUEST_BYTES", 100)
    saved(tmp_path / "a.jsonl", numbered(0, 9000))
    web.has_ranges = False
    web.tamper = lambda request, reply: (
        reply._replace(headers=[("Content-Type", "text/plain")]) if request.path == "/a.jsonl" else Reply(403)
    )
    assert ids(sio.convert(f"{web.url}/a.jsonl?signature=top-secret", path)) == list(range(9000))
    (tmp_path / "a.jsonl").write_text("1\noops")
    with pytest.raises(sio.CorruptSnapshotError, match=r"a\.jsonl, line 2") as caught:
        sio.convert(f"{web.url}/a.jsonl?signature=top-secret", path, mode="overwrite")
    assert "top-secret" not in str(caught.value)


@pytest.mark.slow
def test_source_and_target_have_their_own_options(web, tmp_path, monkeypatch):
    sio.write(tmp_path / "a.snap", numbered(0, 2)), saved(tmp_path / "a.jsonl", numbered(0, 2))
    web.tamper = lambda request, reply: reply if request.headers.get("Key") == "right" else Reply(403)
    options = {"source_storage_options": {"headers": {"Key": "right"}}, "storage_options": {"headers": {"Key": "no"}}}
    assert len(sio.convert(f"{web.url}/a.jsonl", tmp_path / "1", **options)) == 2
    assert len(sio.convert(f"{web.url}/a.snap", tmp_path / "2", **options)) == 2
    assert len(sio.merge([f"{web.url}/a.snap"], tmp_path / "3", **options)) == 2
    assert sio.recover(f"{web.url}/a.snap", tmp_path / "4", **options).lost == []
    sio.export(f"{web.url}/a.snap", tmp_path / "5.jsonl", **options)
    with pytest.raises(PermissionError):
        sio.convert(f"{web.url}/a.jsonl", tmp_path / "6", storage_options=options["storage_options"])
