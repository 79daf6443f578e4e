"""Damage gives an error or the exact data; verify sees it; recover saves the rest."""

import re
import shutil

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._formats.columnar.frames import FRAME_BYTES, decode_frame
from tests.support.corpus import checked_elements
from tests.support.elements import assert_same, contents, exact, flip, ids, noise, records, shard_files
from tests.support.native import edit_metadata, write_native
from tests.support.version_1001 import put_1001

WRITERS = {
    "columnar": lambda path, elements: sio.write(path, elements, block_bytes=150, shard_bytes=1000),
    "columnar 1001": lambda path, elements: put_1001(path, "six"),
    "columnar 1001 in 1002": lambda path, elements: sio.merge([put_1001(path.with_name("old"), "six")], path),
    **{
        f"tensorflow {name}": lambda path, elements, name=name: sio.write(
            path, elements, format="tensorflow", compression=name, num_shards=2, block_bytes=250
        )
        for name in ("none", "gzip", "snappy")
    },
}
NATIVE = {
    "native none": "tf2.8.4-save-none-mod3",
    "native gzip": "tf2.8.4-save-gzip-mod3",
    "native zlib": "tf2.21.0-save-zlib",
    "native snappy": "tf2.3.4-save-snappy-mod3",
}


@pytest.fixture(params=[*WRITERS, "columnar untidy", *NATIVE])
def kind(request):
    return request.param


@pytest.fixture
def expected(kind, path, corpus, copy_of):
    """Puts a snapshot at `path`, and gives the exact form of its elements."""
    if kind in NATIVE:
        copy_of(NATIVE[kind])
        return list(map(exact, checked_elements(corpus, NATIVE[kind])))
    if kind == "columnar untidy":
        sio.write(path, [{"a": [{"b": 1}]}, {"a": None}, {"a": [{"b": 0.5}, {}]}], block_bytes=20)
        return list(map(exact, [{"a": [{"b": 1.0}]}, {"a": None}, {"a": [{"b": 0.5}, {}]}]))
    WRITERS[kind](path, records(6))
    return list(map(exact, records(6)))


def check_damaged(path, kind, expected, file, recover=False):
    reads = (lambda snap: list(iter(snap)), lambda snap: [snap[i] for i in range(len(snap))])
    refused = False
    for read in reads:
        try:
            assert [exact(element) for element in read(sio.open(path, threads=1))] == expected
        except sio.SnapshotError as error:
            refused = True
            assert str(path) in str(error)
    report = sio.verify(path, threads=1)
    # Only TensorFlow's own files have bytes that no checksum covers.
    assert not report.ok or (kind.startswith("native") and not refused)
    if recover and file.name != "snapshot.metadata":
        target = path.with_name("recovered")
        shutil.rmtree(target, ignore_errors=True)
        report = sio.recover(path, target, threads=1)
        saved = [exact(element) for element in sio.open(target)]
        assert len(saved) == report.num_elements == len({repr(element) for element in saved})
        assert all(element in expected for element in saved)
        assert len(saved) == len(expected) or report.lost
        if all(stop is not None for _, stop in report.lost):
            lost = {i for start, stop in report.lost for i in range(start, stop)}
            assert saved == [element for i, element in enumerate(expected) if i not in lost]


def checked_files(path, kind):
    return (
        shard_files(path) if kind.startswith("native") else [file for file in sorted(path.rglob("*")) if file.is_file()]
    )


def flip_and_cut(path, kind, expected, file, flips, cuts):
    whole = file.read_bytes()
    for offset in flips:
        flip(file, offset, offset % 8)
        check_damaged(path, kind, expected, file, recover=offset % 39 == 0)
        file.write_bytes(whole)
    for offset in cuts:
        file.write_bytes(whole[:offset])
        check_damaged(path, kind, expected, file, recover=offset % 39 == 0)
    file.write_bytes(whole)


def test_a_flip_or_a_cut_at_a_few_offsets(path, kind, expected):
    for file in checked_files(path, kind):
        offsets = range(0, file.stat().st_size, 195)
        flip_and_cut(path, kind, expected, file, offsets, offsets)


def borders_in(file, kind):
    """The offsets on both sides of each border between regions, such as frames, their parts, and records."""
    data = file.read_bytes()
    borders = [0, len(data)]
    for match in re.finditer(b"\x89SIOfr", data):
        header = match.start() + FRAME_BYTES
        borders += [match.start(), header, header + decode_frame(data[match.start() : header]).header_bytes]
    if kind.endswith("none") and file.suffix == ".snapshot":
        start = 0
        while (start := start + 16 + int.from_bytes(data[start : start + 8], "little")) < len(data):
            borders.append(start)
    if kind.startswith("native"):
        # The small fields before and after a compressed stream.
        borders += [*range(12), *range(len(data) - 8, len(data))]
    if file.name == "snapshot.metadata" and kind in ("columnar", "tensorflow none"):
        # It is parsed before its checksum is checked, so each byte is a region.
        return set(range(len(data)))
    return {offset for border in borders for offset in (border - 1, border) if 0 <= offset < len(data)}


@pytest.mark.slow
def test_a_flip_or_a_cut_in_each_region_and_at_its_borders(path, kind, expected, pytestconfig):
    for file in checked_files(path, kind):
        # Later shards have the regions of the first again.
        steps = (78, 156) if file in shard_files(path)[1:] else (13, 78)
        if pytestconfig.getoption("--every-offset"):
            steps = (1, 1)
        flips, cuts = (sorted({*borders_in(file, kind), *range(0, file.stat().st_size, step)}) for step in steps)
        flip_and_cut(path, kind, expected, file, flips, cuts)


def test_extra_bytes_and_missing_files(path, kind, expected):
    for file in checked_files(path, kind):
        whole = file.read_bytes()
        for changed in (
            whole + b"\0",
            whole + bytes(100),
            whole + whole,
            b"x" + whole,
            whole[:70] + b"xyz" + whole[70:],
        ):
            file.write_bytes(changed)
            check_damaged(path, kind, expected, file)
        file.unlink()
        check_damaged(path, kind, expected, file, recover=True)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    "options", [{"compression": None, "shard_bytes": 32}, {"format": "tensorflow", "num_shards": 2}]
)
def test_swapped_files_of_the_same_size(path, options):
    sio.write(path, range(8), **options)
    first, second = shard_files(path)[:2]
    first_bytes = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_bytes)
    with pytest.raises(sio.CorruptSnapshotError, match=r"00000000\.snapshot is damaged at offset \d+"):
        list(sio.open(path))
    assert sio.recover(path, path.with_name("out")).lost == [(0, 8)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "tf1.15.5-legacy-none",
        "tf2.8.4-legacy-gzip",
        "tf2.2.3-legacy-snappy-nonempty",
        "tf2.21.0-save-ragged-batch",
        "tf2.21.0-distributed-snappy",
    ],
)
@pytest.mark.filterwarnings("ignore:invalid .*escape")
def test_files_with_no_checksum_never_give_a_raw_error(copy_of, case):
    path = copy_of(case)
    refused = 0
    for file in [*shard_files(path), *path.rglob("snapshot.metadata"), *path.glob("*.pb")]:
        whole = file.read_bytes()
        for offset in range(min(len(whole), 200)):
            flip(file, offset, offset % 8)
            try:
                sio.open(path, threads=1).to_numpy()
            except sio.SnapshotError:
                refused += 1
            file.write_bytes(whole)
    assert refused > 30


def damage_element(path, element):
    for file in shard_files(path):
        if (offset := file.read_bytes().find(element["data"][400:432].tobytes())) >= 0:
            flip(file, offset)
            return file
    raise AssertionError("the element is not stored raw")


@pytest.mark.parametrize(
    "write",
    [
        lambda path, elements: sio.write(path, elements, shard_bytes=300_000),
        lambda path, elements: sio.write(path, elements, format="tensorflow", num_shards=3),
        lambda path, elements: sio.write(path, elements, format="tensorflow", compression="snappy"),
        # The corpus has no files this large, and no snappy file of many blocks and elements.
        lambda path, elements: write_native(path, elements, num_shards=3),
        lambda path, elements: write_native(path, elements, compression="snappy"),
    ],
)
def test_recover_saves_what_is_before_between_and_after(path, write):
    elements = noise(1000)
    write(path, elements)
    files = {damage_element(path, elements[i]) for i in (100, 800)}
    check_two_losses(path, elements, files, {100, 800}, at_most=20)


def test_recover_saves_what_is_before_between_and_after_in_tensorflows_files(corpus, copy_of):
    path = copy_of("tf2.21.0-save-five-shards")
    elements = checked_elements(corpus, "tf2.21.0-save-five-shards")
    files = [shard_files(path)[i % 5] for i in (6, 13)]
    for file, i in zip(files, (6, 13), strict=True):
        flip(file, file.read_bytes().index(elements[i]["x"].tobytes()))
    check_two_losses(path, elements, files, {6, 13}, at_most=2)


def check_two_losses(path, elements, files, damaged, at_most):
    before = contents(path)
    problems = sio.verify(path).problems
    assert len(problems) >= 2
    assert all(any(str(file) in problem for problem in problems) for file in files)
    report = sio.recover(path, path.with_name("out"))
    lost = {i for start, stop in report.lost for i in range(start, stop)}
    assert len(report.lost) == 2
    assert damaged <= lost
    assert len(lost) <= at_most
    assert_same(sio.open(path.with_name("out")), [e for i, e in enumerate(elements) if i not in lost])
    assert contents(path) == before


def test_recover_finds_its_way_past_a_zeroed_sector_of_tensorflow_records(corpus, copy_of):
    check_zeroed_sector(copy_of("tf2.21.0-save-none"), checked_elements(corpus, "tf2.21.0-save-none"), 2048)


def test_recover_finds_its_way_among_records_of_one_size(path):
    """The corpus has no elements whose components look alike, as they do here and in the next test."""
    elements = [(np.float32(i), np.float32(-i)) for i in range(400)]
    check_zeroed_sector(write_native(path, elements), elements, 4096)


def check_zeroed_sector(path, elements, offset):
    file = shard_files(path)[0]
    data = bytearray(file.read_bytes())
    data[offset : offset + 512] = bytes(512)
    file.write_bytes(data)
    ((start, stop),) = sio.recover(path, path.with_name("out")).lost
    assert stop - start < 12
    assert_same(sio.open(path.with_name("out")), elements[:start] + elements[stop:])


def test_recover_does_not_guess_which_component_a_record_is(path):
    elements = [(b"left" * (i % 3), b"right") for i in range(400)]
    file = shard_files(write_native(path, elements))[0]
    data = file.read_bytes()
    file.write_bytes(data[:4096] + bytes(512) + data[4608:])
    ((start, stop),) = sio.recover(path, path.with_name("out")).lost
    assert (stop, list(sio.open(path.with_name("out")))) == (400, elements[:start])


def test_recover_a_shard_that_lost_its_index_and_some_bytes_in_the_middle(path):
    sio.write(path, noise(100), block_bytes=10_000, metadata={"a": 1})
    file = shard_files(path)[0]
    data = file.read_bytes()
    file.write_bytes(data[:25_000] + data[25_700 : data.rindex(b"\x89SIOfr")])
    assert sio.recover(path, path.with_name("out")).lost == [(18, 27)]
    assert ids(sio.open(path.with_name("out"))) == [*range(18), *range(27, 100)]
    assert sio.open(path.with_name("out")).metadata == {"a": 1}


def test_a_shard_stored_as_data_is_not_taken_for_frames(path):
    sio.write(path.with_name("inner"), [b"inner"] * 50)
    inner = shard_files(path.with_name("inner"))[0]
    sio.write(path, [b"first", inner.read_bytes(), b"last"], block_bytes=1, compression=None)
    file = shard_files(path)[0]
    data = file.read_bytes()
    flip(file, data.rindex(b"\x89SIOfr", 0, data.index(inner.read_bytes())))
    assert sio.recover(path, path.with_name("out")).lost == []
    assert list(sio.open(path.with_name("out"))) == [b"first", inner.read_bytes(), b"last"]


def test_recover_an_unfinalized_run(path, format):
    writer = sio.Writer(path, format=format, block_bytes=1000, shard_bytes=5000, threads=1)
    for element in records(200):
        writer.write(element)
    crashed = shutil.copytree(path, path.with_name("crashed"))
    writer.abort()
    for source in (crashed, next(crashed.glob("run-*"))):
        report = sio.recover(source, path, mode="overwrite")
        assert not report.ok
        assert report.num_elements > 170
        assert_same(sio.open(path), records(report.num_elements))
        assert sio.open(path).spec["x"].shape == (2, 3)


def test_recover_an_unfinalized_save_of_tensorflows(corpus, copy_of):
    path = copy_of("tf2.21.0-save-gzip")
    edit_metadata(path, finalized=False, num_elements=0)
    assert not sio.recover(path, path.with_name("out")).ok
    assert_same(sio.open(path.with_name("out")), checked_elements(corpus, "tf2.21.0-save-gzip"))


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: flip(file, 60)])
def test_recover_when_the_metadata_is_lost(path, format, lose):
    sio.write(path, records(30), format=format, shard_bytes=1500)
    if format == "columnar":
        sio.write(path, records(5, 30), mode="append")
    lose(path / "snapshot.metadata")
    sio.recover(path, path.with_name("out"))
    assert_same(sio.open(path.with_name("out")), records(35 if format == "columnar" else 30))


def test_recover_never_writes_into_its_source(path):
    sio.write(path, [1])
    for target in (path, path / "inside"):
        with pytest.raises(ValueError, match="outside"):
            sio.recover(path, target, mode="overwrite")
