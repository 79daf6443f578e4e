"""What is large works, and what only claims to be is refused before it is allocated."""

import gzip
import subprocess
import sys

import numpy as np
import pytest
import zstandard
from crc32c import crc32c

import snapshot_io as sio
from snapshot_io._codecs.wire import shape_proto, varint
from snapshot_io._formats.tensorflow.records import mask, record_header
from snapshot_io._proto.tensor_pb2 import TensorProto
from tests.support.elements import shard_files
from tests.support.forging import forge_block, forge_index, write_record
from tests.support.native import edit_metadata, read_record, write_native
from tests.support.version_1001 import put_1001

TERABYTE = 2**40


@pytest.mark.slow
def test_ten_thousand_fields(path, format):
    elements = [{f"f{k}": k + i for k in range(10_000)} for i in range(3)]
    snap = sio.write(path, elements, format=format)
    assert list(snap) == elements
    assert snap.select("f9999")[2] == {"f9999": 10_001}


@pytest.mark.slow
def test_a_tensor_of_one_gibibyte(path, format):
    tensor = np.arange(2**28, dtype=np.int32)
    assert np.array_equal(sio.write(path, [tensor], format=format)[0], tensor)


def test_limits_on_what_is_written(path):
    deep = 1
    for _ in range(64):
        deep = {"a": deep}
    assert sio.write(path, [deep])[0] == deep
    assert sio.write(path, [np.ones((1,) * 30)], mode="overwrite").to_numpy().ndim == 31
    for element, words in [
        ({"a": deep}, "64 deep"),
        (np.ones((1,) * 31), "rank"),
        (np.broadcast_to(0, 2**32), "16 GiB"),
    ]:
        with pytest.raises(sio.UnsupportedError, match=words):
            sio.write(path, [element], mode="overwrite")


def test_a_newer_version(path):
    sio.write(path, [1])
    edit_metadata(path, version=1003)
    with pytest.raises(sio.UnsupportedError, match=r"version 1003.*Upgrade"):
        sio.open(path)


@pytest.mark.parametrize("name", ["../outside", "/etc", "a/../../b", "..", "", "C:\\x", "a\0b"])
def test_names_cannot_lead_outside(tmp_path, name):
    edit_metadata(write_native(tmp_path / "native", [1]), run_id=name)
    sio.write(tmp_path / "ours", [1])
    record = read_record(tmp_path / "ours")
    record.manifest.shards[0].name = f"{name}/00000000.shard/00000000.snapshot"
    write_record(tmp_path / "ours", record)
    for path in (tmp_path / "native", tmp_path / "ours"):
        with pytest.raises(sio.CorruptSnapshotError, match="inside the snapshot"):
            sio.open(path)


def put_zeros(path):
    if "1001" in path.name:
        put_1001(path, "zeros")
    else:
        sio.write(path, [np.zeros(1000, np.uint8)], spec=sio.TensorSpec((None,), "uint8"))


def forged_columnar(path, size, frame, page_bytes, pages):
    def change(header, body):
        (tensor,) = header.tensor_metadata
        tensor.tensor_shape.dim[1].size = tensor.tensor_size_bytes = size
        tensor.offset, (stream,) = 0, tensor.streams
        stream.page_bytes, stream.stored_page_bytes[:] = page_bytes, [len(frame)] * pages
        return frame * pages

    put_zeros(path)
    forge_block(path, change)


def zstd_bomb():
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    return b"".join([*(compressor.compress(bytes(2**24)) for _ in range(4)), compressor.flush()])


def lying_frame():
    """It says 1000 bytes, and holds blocks of zeros for 2 GiB."""
    run = (128 * 1024 << 3 | 2).to_bytes(3, "little") + b"\0"
    return b"\x28\xb5\x2f\xfd\x80\x58" + (1000).to_bytes(4, "little") + run * 16_384 + b"\x01\0\0"


def native_with(path, data, **metadata):
    shard_files(write_native(path, [np.zeros(2)], spec=sio.TensorSpec((None,), float)))[0].write_bytes(data)
    edit_metadata(path, **metadata)


def record(payload):
    return record_header(len(payload)) + payload + mask(crc32c(payload)).to_bytes(4, "little")


def forged_manifest(path, **changes):
    put_zeros(path)
    record = read_record(path)
    for name, value in changes.items():
        setattr(record.manifest.shards[0], name, value)
    record.num_elements = changes.get("num_elements", 1)
    write_record(path, record)


def forged_directory(path, name, values):
    def change(summary):
        getattr(summary.directory, name)[:] = values

    put_zeros(path)
    forge_index(path, change)


IN_BOTH_VERSIONS = {
    "tensor": lambda path: forged_columnar(path, TERABYTE, zstandard.compress(bytes(1000)), 2**20, 1),
    "pages": lambda path: forged_columnar(path, 2**33, zstandard.compress(bytes(1000)), 2**20, 2**13),
    "frame with no size": lambda path: forged_columnar(path, 1000, zstd_bomb(), 2**20, 1),
    "frame that lies": lambda path: forged_columnar(path, 1000, lying_frame(), 2**20, 1),
    "frames that lie": lambda path: forged_columnar(path, 2000, lying_frame(), 1000, 2),
    "shard": lambda path: forged_manifest(path, stored_bytes=TERABYTE),
    "index": lambda path: forged_manifest(path, index_offset=TERABYTE),
    "index body": lambda path: forged_manifest(path, index_body_bytes=TERABYTE),
    "elements in a shard": lambda path: forged_manifest(path, num_elements=TERABYTE),
    "more elements than the index has": lambda path: forged_manifest(path, num_elements=2),
}
CLAIMS = {
    **{f"{name} {version}": forge for name, forge in IN_BOTH_VERSIONS.items() for version in (1001, 1002)},
    "elements in a block": lambda path: forged_directory(path, "num_elements", [2**32 - 1]),
    "block's offset": lambda path: forged_directory(path, "record_offset", [2**64 - 1]),
    "block's size": lambda path: forged_directory(path, "record_bytes", [TERABYTE]),
    "block's raw size": lambda path: forged_directory(path, "raw_bytes", [2**64 - 1]),
    "header's size": lambda path: forged_directory(path, "header_bytes", [2**32 - 1]),
    "short list": lambda path: forged_directory(path, "header_crc32c", []),
    "record": lambda path: native_with(path, record_header(TERABYTE) + bytes(99)),
    "record under the limit": lambda path: native_with(path, gzip.compress(record_header(2**31 - 9) + bytes(99))),
    "shape": lambda path: native_with(
        path, record(TensorProto(dtype=2, tensor_shape=shape_proto((TERABYTE,)), double_val=[1]).SerializeToString())
    ),
    "snappy": lambda path: native_with(path, (9).to_bytes(4, "big") + varint(2**32 - 1) + bytes(4)),
    "count": lambda path: edit_metadata(write_native(path, [1]), num_elements=TERABYTE),
}


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS")
def test_claims_are_refused_under_a_memory_cap(tmp_path):
    for name, forge in CLAIMS.items():
        forge(tmp_path / name)
    script = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
import snapshot_io as sio
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    for read in (list, lambda snap: snap[0]):
        try:
            read(sio.open(path, threads=1))
        except sio.SnapshotError:
            print(path.name, "refused", sio.verify(path, threads=1).ok)
"""
    environment = {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True, env=environment)
    assert output.splitlines() == [f"{name} refused False" for name in sorted(CLAIMS) for _ in range(2)]
