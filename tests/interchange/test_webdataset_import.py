import bz2
import gzip
import io
import lzma
import shutil
import subprocess
import tarfile

import pytest
import zstandard

import snapshot_io as sio
from snapshot_io._interchange.source_file import PipedFile
from snapshot_io._interchange.webdataset_importer import members_of
from tests.support.memory import kept_bytes, tracing
from tests.support.optional import need
from tests.support.preemption import Preempted
from tests.support.tfrecords import stopping_at

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
END = bytes(1024)


def member(name, data=b"", format=tarfile.GNU_FORMAT, **attributes):
    info = tarfile.TarInfo(name)
    for attribute, value in ({"size": len(data)} | attributes).items():
        setattr(info, attribute, value)
    return info.tobuf(format, "utf-8", "surrogateescape") + data + bytes(-len(data) % 512)


@pytest.fixture
def converted(tmp_path, path):
    def convert(data, ending="", **options):
        (tmp_path / f"a.tar{ending}").write_bytes(data)
        return list(sio.convert(tmp_path / f"a.tar{ending}", path, **options))

    return convert


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", COMPRESSORS)
def test_samples(converted, ending):
    members = [
        member("BZh.cls", b"1"),
        member("v1.0", type=tarfile.DIRTYPE),
        member("v1.0/a.JPG", b"x" * 512),
        member("v1.0/._a.JPG", b"resource fork"),
        member("v1.0/a.seg.png"),
        member("__meta__/about.txt", b"about"),
        member("v1.0/b.jpg", b"y" * 513),
    ]
    assert converted(COMPRESSORS[ending](b"".join(members) + END), ending) == [
        {"__key__": "BZh", "cls": b"1"},
        {"__key__": "v1.0/a", "jpg": b"x" * 512, "seg.png": b""},
        {"__key__": "v1.0/b", "jpg": b"y" * 513},
    ]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_are_only_text(converted, tmp_path, format):
    keys = ["../outside", f"{tmp_path}/absolute", "long/" * 100 + "é", "latin-\udce9", "new\nline"]
    data = b"".join(member(f"{key}.txt", b"x", format) for key in keys) + END
    assert [sample["__key__"] for sample in converted(data)] == keys
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.tar", "data.snap"]


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_link_has_the_data_of_its_target(converted, ending):
    members = [
        member("./d/a.txt", b"x"),
        member("./d/b.txt", type=tarfile.LNKTYPE, linkname="./d/a.txt"),
        member("./d/c.txt", type=tarfile.SYMTYPE, linkname="../e/e.txt"),
        member("./d/pipe.txt", type=tarfile.FIFOTYPE),
        member("./e/e.txt", type=tarfile.SYMTYPE, linkname="f.txt"),
        member("./e/f.txt", b"y"),
    ]
    samples = converted(COMPRESSORS[ending](b"".join(members) + END), ending)
    assert {s["__key__"][-1]: s["txt"] for s in samples} == {"a": b"x", "b": b"x", "c": b"y", "e": b"y", "f": b"y"}


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_never_leads_out_of_the_tar(converted, tmp_path, kind):
    (tmp_path / "private").write_bytes(b"private")
    for target in (f"{tmp_path}/private", "private", "a.txt"):
        with pytest.raises(sio.IncompleteSnapshotError, match=r"'a\.txt' is a link to .* no file in the tar"):
            converted(member("a.txt", type=kind, linkname=target) + END)


def test_members_that_are_no_data(converted):
    assert converted(member("README") + member("LICENSE.md") + member("a.txt") + END) == [{"__key__": "a", "txt": b""}]
    with pytest.raises(sio.UnsupportedError, match="'b' has no ending"):
        converted(member("a.txt") + member("b") + END, mode="overwrite")
    with pytest.raises(sio.IncompleteSnapshotError, match=r"'a\.jpg' in .* is a Git LFS pointer"):
        converted(member("a.jpg", b"version https://git-lfs.github.com/spec/v1\n") + END, mode="overwrite")


@pytest.mark.parametrize("second", ["a.txt", "a.TXT", "a.__key__"])
def test_an_ending_that_a_sample_has_twice(converted, second):
    with pytest.raises(sio.CorruptSnapshotError, match=r"a\.tar, offset 512: .* gives the sample 'a' a second"):
        converted(member("a.txt") + member(second) + END)


def test_tars_that_were_joined_end_to_end(converted):
    assert [sample["__key__"] for sample in converted(member("a.x") + END * 3 + member("b.x") + END)] == ["a", "b"]


def test_an_empty_tar(converted):
    assert converted(bytes(10240)) == []


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_cut_is_found_wherever_it_is(converted, path, ending):
    data = member("a.txt", b"x" * 600) + member("long" * 40 + ".txt", b"y") + END
    for size in [0, *range(512, len(data) - 512, 256), 513, len(data) - 513]:
        with pytest.raises(sio.CorruptSnapshotError, match=rf"a\.tar.*, offset {size}.* cut short"):
            converted(COMPRESSORS[ending](data[:size]), ending, source_format="webdataset")
    assert not path.exists()


@pytest.mark.parametrize("ending", list(COMPRESSORS)[1:])
def test_a_compressed_stream_that_lacks_its_last_bytes(converted, ending):
    with pytest.raises(sio.CorruptSnapshotError, match=r"a\.tar.*, offset \d+"):
        converted(COMPRESSORS[ending](member("a.txt", b"x") + END)[:-2], ending)


@pytest.mark.parametrize(
    "second",
    [b"c" + member("b.txt")[1:], bytes(512), member("b.txt", size=-1), member("pax", b"x", type=b"x") + END],
    ids=["checksum", "blank", "negative size", "pax header of nothing"],
)
def test_a_damaged_header_is_not_taken_for_the_end(converted, second):
    with pytest.raises(sio.CorruptSnapshotError, match=r"a\.tar, offset 512: "):
        converted(member("a.txt") + second + member("d.txt") + END)


@pytest.mark.parametrize(
    "second",
    [member("b.txt", size=2**40), member("pax", type=b"x", size=2**40), member("name", type=b"L", size=2**30)],
    ids=["data", "pax header", "long name"],
)
def test_sizes_past_the_limits(converted, second):
    with pytest.raises(sio.UnsupportedError, match=r"offset 512.* over the limit"):
        converted(gzip.compress(member("a.txt") + second + END), ".gz")


def test_a_sample_of_endless_files(converted):
    with pytest.raises(sio.UnsupportedError, match="the sample 'frame' has over 1,000 files"):
        converted(b"".join(member(f"frame.{n}.png") for n in range(1001)) + END)


@pytest.mark.parametrize(
    "options", [["--format=gnu"], *(["--format=pax", f"--sparse-version={v}"] for v in (0.0, 1.0))]
)
def test_sparse_members(converted, tmp_path, options):
    if not shutil.which("tar") or b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("needs GNU tar")
    with (tmp_path / "a.bin").open("wb") as file:
        for start in range(10_000, 200_000, 30_000):
            file.seek(start)
            file.write(b"data")
        file.truncate(250_000)
    (tmp_path / "b.bin").write_bytes(b"b")
    command = ["tar", "-cS", "--hole-detection=raw", *options, "a.bin", "b.bin"]
    data = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert len(data) < 100_000
    assert converted(data) == [{"__key__": key, "bin": (tmp_path / f"{key}.bin").read_bytes()} for key in "ab"]


@pytest.mark.slow
def test_no_list_of_members_builds_up():
    file = PipedFile(io.BytesIO(member("a.txt") * 1500 + END), "a.tar")
    members = members_of(file)
    next(members)
    with tracing():
        assert sum(1 for _ in zip(range(1499), members, strict=False)) == 1499
        assert kept_bytes() < 200_000
    assert next(members, None) is None


def test_a_resume_and_a_key_that_two_tars_share(tmp_path, path):
    (tmp_path / "in").mkdir()
    keys = [*range(10), *range(9, 20)]
    for name, own in [("2.tar", keys[:10]), ("10.tar", keys[10:])]:
        (tmp_path / "in" / name).write_bytes(b"".join(member(f"{key}.txt", b"x" * 30) for key in own) + END)
    with pytest.raises(Preempted):
        sio.convert(tmp_path / "in", path, mode="resume", **stopping_at(14))
    counts = []
    snap = sio.convert(tmp_path / "in", path, mode="resume", progress=counts.append, block_bytes=8)
    assert [sample["__key__"] for sample in snap] == list(map(str, keys)) and counts[0] > 14


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_what_webdataset_writes_and_reads(tmp_path, path, name):
    webdataset = need("webdataset")
    with webdataset.TarWriter(str(tmp_path / name)) as writer:
        for n in range(50):
            sample = {"__key__": f"set.{n % 3}/é{n:0{n * 3}}", "cls": n, "Left.BIN": bytes(n * 40)}
            writer.write(sample | {"json": {"n": n}} if n % 4 == 3 else sample)
    theirs = [
        {key: value for key, value in sample.items() if key not in ("__url__", "__local_path__")}
        for sample in webdataset.WebDataset(str(tmp_path / name), shardshuffle=False)
    ]
    assert len(theirs) == 50 and list(sio.convert(tmp_path / name, path)) == theirs


def test_a_resume_of_samples_that_are_apart(tmp_path, path):
    names = [f"{n}.{ending}" for ending in ("jpg", "cls") for n in range(1100)]
    (tmp_path / "a.tar").write_bytes(b"".join(member(name, name.encode()) for name in names) + END)
    with pytest.raises(Preempted):
        sio.convert(tmp_path / "a.tar", path, mode="resume", **stopping_at(1050) | {"block_bytes": 500})
    counts = []
    snap = sio.convert(tmp_path / "a.tar", path, mode="resume", progress=counts.append, block_bytes=8)
    assert list(snap) == [{"__key__": str(n), "jpg": b"%d.jpg" % n, "cls": b"%d.cls" % n} for n in range(1100)]
    assert counts[0] > 900


def test_a_sample_in_two_tars_is_refused(tmp_path, path):
    for name, ending in {"images": "jpg", "labels": "cls", "more": "png"}.items():
        (tmp_path / f"{name}.tar").write_bytes(member(f"a.{ending}") + END)
    with pytest.raises(sio.UnsupportedError, match=r"labels\.tar.* 'a' has other files in the tar before"):
        sio.convert(tmp_path / "{images,labels}.tar", path)
    assert len(sio.convert(tmp_path / "{images,more}.tar", path)) == 2


def test_files_of_a_sample_that_are_no_neighbours(converted):
    samples = converted(member("a.jpg", b"1") + member("b.jpg", b"2") + member("a.cls", b"3") + END)
    assert samples == [{"__key__": "a", "jpg": b"1", "cls": b"3"}, {"__key__": "b", "jpg": b"2"}]
    # A key that comes again with the same files is another sample.
    assert len(converted(member("a.jpg") + member("b.jpg") + member("a.jpg") + END, mode="overwrite")) == 3
