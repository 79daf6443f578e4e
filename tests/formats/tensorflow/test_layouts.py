"""Where TensorFlow fails or is silently wrong, and records in forms that the corpus lacks."""

import gzip
import shutil

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._codecs.wire import shape_proto
from snapshot_io._formats.tensorflow import records as framing
from snapshot_io._formats.tensorflow.tensors import decode_tensor
from snapshot_io._proto.tensor_pb2 import TensorProto
from tests.support.corpus import checked_elements
from tests.support.elements import assert_same, exact, ids, noise, shard_files
from tests.support.native import edit_metadata, read_record, write_native

SHARDED = "tf2.21.0-save-five-shards"
ONE_FILE = "tf2.21.0-save-none"


def run_of(path):
    return path / read_record(path).run_id


def test_litter_and_a_stray_copy_of_a_shard_are_ignored(corpus, copy_of):
    path = copy_of(SHARDED)
    shutil.copytree(run_of(path) / "00000000.shard", run_of(path) / "00000000 (1).shard")
    for name in ("._00000000.shard", ".DS_Store", "Thumbs.db", "00000000.shard/._00000000.snapshot"):
        (run_of(path) / name).write_bytes(b"junk")
    assert_same(sio.open(path), checked_elements(corpus, SHARDED))
    report = sio.verify(path)
    assert report.ok
    assert ["00000000 (1).shard" in note for note in report.notes] == [True]


def cut_between_records(path):
    file = shard_files(path)[1]
    data, end = file.read_bytes(), 0
    for _ in range(4):  # The records of one element.
        end += 16 + int.from_bytes(data[end : end + 8], "little")
    file.write_bytes(data[:end])


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: shutil.rmtree(run_of(path)),
        lambda path: shutil.rmtree(run_of(path) / "00000001.shard"),
        lambda path: shard_files(path)[1].unlink(),
        lambda path: shard_files(path)[0].write_bytes(b""),
        cut_between_records,
        lambda path: edit_metadata(path, finalized=False),
    ],
)
@pytest.mark.parametrize(
    "read", [list, lambda snap: snap[0], lambda snap: list(snap[:1]), lambda snap: snap.to_numpy()]
)
def test_missing_elements_are_an_error(copy_of, damage, read):
    path = copy_of(SHARDED)
    damage(path)
    with pytest.raises(sio.IncompleteSnapshotError):
        read(sio.open(path))
    assert not sio.verify(path).ok


def test_more_elements_than_the_metadata_counts(copy_of):
    path = copy_of(SHARDED)
    edit_metadata(path, num_elements=8)
    with pytest.raises(sio.CorruptSnapshotError, match="counts 8"):
        list(sio.open(path))


@pytest.mark.parametrize("format", [None, "columnar", "tensorflow"])
def test_a_git_lfs_pointer(path, copy_of, format):
    if format is None:
        copy_of(ONE_FILE)
    else:
        sio.write(path, range(9), format=format)
    shard_files(path)[0].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(sio.IncompleteSnapshotError, match=r"00000000\.snapshot is a Git LFS pointer"):
        list(sio.open(path))


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F, 0x9C78, 0x0178])
def test_a_length_that_spells_a_magic_number(path, length):
    candidates = [bytes(length - overhead) for overhead in range(6, 16)]
    for number, value in enumerate(candidates):
        write_native(path / str(number), [value])
        if shard_files(path / str(number))[0].read_bytes().startswith(length.to_bytes(8, "little")):
            snap = sio.open(path / str(number))
            assert (snap.info.compression, list(snap)) == ("none", [value])
            return
    pytest.fail("no record had that length")


def test_lower_case_gzip_is_gzip(path):
    sio.write(path, [b"some text"], format="tensorflow", compression="gzip")
    assert b"some text" in gzip.decompress(shard_files(path)[0].read_bytes())


def test_gzip_members_in_a_row(corpus, copy_of):
    path, elements = copy_of(ONE_FILE), checked_elements(corpus, ONE_FILE)
    file = shard_files(path)[0]
    data = file.read_bytes()
    file.write_bytes(gzip.compress(data[:1001]) + gzip.compress(b"") + gzip.compress(data[1001:]))
    assert_same(sio.open(path), elements)
    assert_same(sio.open(path)[::-1], elements[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "gzip", "zlib", "snappy"])
@pytest.mark.parametrize("num_shards", [1, 3])
def test_random_access_into_large_files(path, compression, num_shards):
    elements = [
        element | {"data": element["data"][: 500 + i * 37 % 9000] // 16} for i, element in enumerate(noise(1500, 9500))
    ]
    snap = sio.open(write_native(path, elements, compression=compression, num_shards=num_shards))
    indices = np.random.default_rng(0).integers(1500, size=40).tolist()
    assert_same([snap[i] for i in indices], [elements[i] for i in indices])
    assert_same(snap, elements)
    assert sorted(ids(snap.shuffle(0, window_bytes=2**20))) == list(range(1500))
    with sio.profile() as profile:
        snap[1400]
    assert profile.stages["storage"].bytes < snap.info.stored_bytes / 4


def test_checking_many_records_at_once_takes_one_pass_and_misses_no_bit(corpus, monkeypatch):
    data = shard_files(corpus / SHARDED)[0].read_bytes()
    bounds = framing.Framing(True, 4).find_records(data)
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(framing.Malformed):
            framing.check_records(bytes(damaged), bounds)
    monkeypatch.setattr("snapshot_io._kernels.compiled", None)
    calls, real = [], framing.checksum_of
    monkeypatch.setattr(framing, "checksum_of", lambda data: calls.append(data) or real(data))
    framing.check_records(data, bounds)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dtype": 1, "float_val": [1.5, -2]}, np.array([1.5, -2], np.float32)),
        ({"dtype": 2, "double_val": [0.1]}, np.array([0.1, 0.1])),
        ({"dtype": 3}, np.zeros(2, np.int32)),
        ({"dtype": 4, "int_val": [0, 255]}, np.array([0, 255], np.uint8)),
        ({"dtype": 7, "string_val": [b"a\0", b""]}, np.array([b"a\0", b""], object)),
        ({"dtype": 8, "scomplex_val": [1, 2, 3, 4]}, np.array([1 + 2j, 3 + 4j], np.complex64)),
        ({"dtype": 10, "bool_val": [True, False]}, np.array([True, False])),
        ({"dtype": 11, "int_val": [-128, 1]}, np.array([-128, 1], np.int8)),
        ({"dtype": 14, "half_val": [0x3F80, 0xC000]}, np.array([1, -2], ml_dtypes.bfloat16)),
        ({"dtype": 19, "half_val": [0x3C00, 0xC000]}, np.array([1, -2], np.float16)),
        ({"dtype": 23, "uint64_val": [2**64 - 1, 0]}, np.array([2**64 - 1, 0], np.uint64)),
        ({"dtype": 25, "float8_val": b"\x38\x40"}, np.array([1, 2], ml_dtypes.float8_e4m3fn)),
        ({"dtype": 29, "int_val": [-8, 7]}, np.array([-8, 7], ml_dtypes.int4)),
    ],
)
def test_typed_value_fields(fields, expected):
    assert exact(decode_tensor(TensorProto(tensor_shape=shape_proto((2,)), **fields))[0]) == exact(expected)
