"""What `export` does for every format, and how it writes JSON Lines."""

import datetime
import decimal
import gzip
import io
import json
import os
import tempfile
import uuid
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import zstandard
from hypothesis import given

import snapshot_io as sio
from snapshot_io._interchange import jsonl_exporter
from tests.interchange.lines import numbered
from tests.support import strategies
from tests.support.elements import ids
from tests.support.places import Place
from tests.support.preemption import Preempted, stop_after
from tests.support.untidy import HINTS, untidy

LINES = b'{"id":0}\n{"id":1}\n{"id":2}\n'


@pytest.fixture
def snap(path):
    return sio.write(path, numbered(0, 3))


@pytest.mark.parametrize(
    ("value", "line"),
    [
        ({"b": 2**64 - 1, "a": (True, None, {})}, '{"b":18446744073709551615,"a":[true,null,{}]}'),
        (np.float32(0.1), "0.10000000149011612"),
        (np.array([[np.nan, -np.inf], [-0.0, 1]], np.float16), "[[NaN,-Infinity],[-0.0,1.0]]"),
        ([{"a": None}, {"a": np.array([np.inf], ml_dtypes.bfloat16)}], '[{"a":null},{"a":[Infinity]}]'),
        (complex(1, np.nan), '{"real":1.0,"imag":NaN}'),
        (np.zeros((2, 0)), "[[],[]]"),
        ("é\n\ud800", '"é\\n\\ud800"'),
        ([b"text", b"\xff\0"], '["text",{"base64":"/wA="}]'),
        (np.complex64(1 - 2j), '{"real":1.0,"imag":-2.0}'),
        (datetime.date(2024, 2, 29), '"2024-02-29"'),
        (np.array(["2024-01-01T00:00:00.000000001", "NaT"], "M8[ns]"), '["2024-01-01T00:00:00.000000001",null]'),
        (datetime.datetime.fromisoformat("2024-01-01T02:00+02:00"), '"2024-01-01T00:00:00.000000Z"'),
        (np.array([-1500, "NaT"], "m8[ms]"), '["-PT1.500S",null]'),
        ((np.timedelta64(3, "M"), np.timedelta64(3, "m"), np.timedelta64(3, "s")), '["P3M","PT3M","PT3S"]'),
        ((decimal.Decimal("1.10"), uuid.UUID(int=1)), '["1.10","00000000-0000-0000-0000-000000000001"]'),
        (sio.Ragged(np.array([1, 2]), [0, 0, 2]), "[[],[1,2]]"),
        (sio.Sparse([[1]], np.array([2.5]), [4]), '{"indices":[[1]],"values":[2.5],"dense_shape":[4]}'),
    ],
    ids=lambda value: value.encode("ascii", "replace").decode() if isinstance(value, str) else "",
)
def test_how_each_value_is_written(tmp_path, path, value, line):
    sio.export(sio.write(path, [value, value]), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_bytes() == f"{line}\n{line}\n".encode()


def test_nan_inside_a_json_field_stays_nan(tmp_path, path):
    sio.export(sio.write(path, [{"a": [1, "x", np.nan]}], hints={"a": sio.JsonSpec()}), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == '{"a":[1,"x",NaN]}\n'


@pytest.mark.slow
@given(strategies.datasets())
def test_both_encoders_write_the_same_values(dataset):
    def values_in(snap):
        return repr([json.loads(line) for _, lines in jsonl_exporter.json_lines(snap) for line in lines.splitlines()])

    spec, elements = dataset
    with tempfile.TemporaryDirectory() as folder:
        snap = sio.write(folder, elements, spec=spec, block_bytes=100)
        with mock.patch.object(jsonl_exporter, "_has_only_tensors", return_value=False):
            expected = values_in(snap)
        assert values_in(snap) == expected


def test_floats_of_any_bits_and_every_character_come_back(tmp_path, path):
    floats = np.random.default_rng(0).integers(2**64, size=20_000, dtype=np.uint64).view(np.float64)
    floats = np.append(floats[np.isfinite(floats)], [-0.0, 5e-324, 1e16, 1e22])
    text = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    with mock.patch.object(jsonl_exporter, "_encode", None):
        sio.export(sio.write(path, [(floats, text)]), tmp_path / "out.jsonl")
    assert repr(json.loads((tmp_path / "out.jsonl").read_bytes())) == repr([floats.tolist(), text])


def test_untidy_records_and_views(tmp_path, path):
    snap = sio.write(path, untidy(), hints=HINTS, block_bytes=2000)
    sio.export(snap[::-1], tmp_path / "out.jsonl")
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    for got, written in zip(lines, untidy()[::-1], strict=True):
        assert list(got) == list(written)
        for key in ("id", "price", "hash", "caption", "boxes", "messages", "rows", "args"):
            assert got[key] == written[key]


def test_names_tell_the_format_and_the_compression(tmp_path, path, snap):
    unpack = {"a.NDJSON": bytes, "new/a.jsonl.GZ": gzip.decompress}
    unpack["a.jsonl.zst"] = lambda data: zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data)).read()
    for name, read in unpack.items():
        reports = []
        sio.export(path, tmp_path / name, progress=reports.append)
        assert read((tmp_path / name).read_bytes()) == LINES and reports[-1] == 3
    sio.export(snap[:0], tmp_path / "a.txt", format="jsonl")
    assert (tmp_path / "a.txt").read_bytes() == b""
    for name in ("b.json", "b.csv", "b", "b.parquet.gz", "b.jsonl.bz2"):
        with pytest.raises(ValueError, match=r"doesn't tell which format|can't end in"):
            sio.export(snap, tmp_path / name)


def test_the_file_appears_whole_or_not_at_all(tmp_path, path, snap):
    file = tmp_path / "out/a.jsonl"

    def take_the_name(done):
        assert not file.exists()
        file.write_text("theirs")

    with pytest.raises(sio.SnapshotExistsError, match="already a file"):
        sio.export(snap, file, progress=take_the_name)
    with pytest.raises(sio.SnapshotExistsError, match='mode="overwrite"'):
        sio.export(snap, file, progress=pytest.fail)
    with pytest.raises(Preempted):
        sio.export(snap, file, mode="overwrite", progress=stop_after(1))
    assert file.read_text() == "theirs" and os.listdir(file.parent) == ["a.jsonl"]
    sio.export(snap, file, mode="overwrite")
    assert file.read_bytes() == LINES and os.listdir(file.parent) == ["a.jsonl"]
    with pytest.raises(sio.SnapshotExistsError, match="is a folder"):
        sio.export(snap, path, format="jsonl", mode="overwrite")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.jsonl")
        with pytest.raises(sio.SnapshotExistsError, match="is a pipe"):
            sio.export(snap, tmp_path / "pipe.jsonl", mode="overwrite")


@pytest.mark.parametrize("kind", ["memory", "ftp", "s3", "azure"])
@pytest.mark.slow
def test_to_a_url(request, monkeypatch, tmp_path, snap, no_waiting, kind):
    place = Place(kind, request)
    url, options = f"{place.url}/a.jsonl", {"storage_options": place.options}
    sio.export(snap[:1], url, **options)
    with pytest.raises(sio.SnapshotExistsError):
        sio.export(snap, url, **options)
    sio.export(snap, url, mode="overwrite", **options)

    class Failing(io.BytesIO):
        """A file that seems to have several parts, of which the second can't be read."""

        def seek(self, offset, whence=0):
            return super().seek(offset, whence) + whence * 2**25

        def read(self, size):
            if self.tell():
                raise KeyboardInterrupt
            return super().read(4)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tempfile.TemporaryFile", Failing)
        sio.export(snap, url, mode="overwrite", **options)
    assert list(place.storage().list()) == ["a.jsonl"]
    assert ids(sio.convert(url, tmp_path / "back", **options)) == [0, 1, 2]


def test_convert_points_to_export_unless_a_snapshot_is_meant(tmp_path, snap):
    for name in ("a.parquet", "a.JSONL.gz", "a.tfrecord"):
        with pytest.raises(ValueError, match="`export` writes"):
            sio.convert(snap, tmp_path / name)
        assert not (tmp_path / name).exists()
    sio.convert(snap, f"{tmp_path}/a.parquet/")
    assert len(sio.convert(snap, tmp_path / "a.parquet", mode="append")) == 6
    assert len(sio.convert(tmp_path / "a.parquet", tmp_path / "from_tfrecord.snap")) == 6
