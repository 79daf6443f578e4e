"""Snapshots and views as Arrow's tables and streams."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.arrow_columns import arrow_columns
from tests.support.elements import assert_same, flip, noise, shard_files
from tests.support.every_kind import EVERY_KIND, HINTS
from tests.support.isolation import run_isolated
from tests.support.optional import need


@pytest.fixture
def pa():
    return need("pyarrow")


def assert_equal_tables(got, expected):
    got.validate(full=True)
    assert list(got.schema) == list(expected.schema)
    for name in expected.column_names:
        assert got[name].to_pylist() == expected[name].to_pylist(), name


@pytest.mark.parametrize("rows", [slice(0, 4), slice(2, 4), slice(1, 2), slice(0, 0)], ids=str)
def test_every_type_goes_out_as_it_came(pa, path, rows):
    table = pa.table(arrow_columns(pa))[rows]
    sio.write(path, table)
    snap = sio.open(path)
    assert_equal_tables(snap.to_arrow(), table)
    assert snap.to_arrow().schema.equals(table.schema, check_metadata=True)
    assert_equal_tables(pa.table(snap), table)
    assert snap.metadata == {}


def test_the_types_follow_views_and_copies(pa, tmp_path):
    table = pa.table(arrow_columns(pa))
    snap, twice = sio.write(tmp_path / "a", table), pa.concat_tables([table, table])
    with sio.begin(tmp_path / "parts") as transaction:
        parts = transaction.commit([transaction.write_part(table), transaction.write_part([table], batched=True)])
    sio.write(tmp_path / "appended", table)
    for whole in (
        parts,
        sio.write(tmp_path / "appended", table, mode="append"),
        sio.concat([snap, snap]),
        sio.merge([snap, snap], tmp_path / "merged"),
        sio.convert(snap[[0, 1, 2, 3] * 2], tmp_path / "converted"),
    ):
        assert_equal_tables(whole.to_arrow(), twice)
    assert_equal_tables(snap[2:].to_arrow(), table[2:])
    assert_equal_tables(snap[:0].to_arrow(), table[:0])
    both = sio.zip(snap.select("zoned"), snap.select("time32", "decimal"))
    assert_equal_tables(both.to_arrow(), table.select(["zoned", "time32", "decimal"]))
    assert snap.select(("struct", "x")).to_arrow().schema == pa.schema({"struct": pa.struct({"x": pa.string()})})
    assert sio.write(tmp_path / "written", snap.select("zoned")).to_arrow().equals(table.select(["zoned"]))


def test_a_type_gives_way_only_to_values_that_it_cannot_hold(pa, tmp_path):
    ordered = pa.DictionaryArray.from_arrays(pa.array([1], pa.int8()), ["low", "high"], ordered=True)
    # A column, a value that it holds and one that it doesn't, and the type that it then has.
    cases = {
        "price": (pa.array([Decimal("1.5")], pa.decimal128(2, 1)), Decimal(2), Decimal("10.25"), pa.decimal128(4, 2)),
        "code": (pa.array([b"ab"], pa.binary(2)), b"cd", b"abc", pa.large_binary()),
        "at": (pa.array([5], pa.time32("s")), np.timedelta64(9, "s"), np.timedelta64(-1, "s"), pa.duration("s")),
        "day": (pa.array([0], pa.date64()), np.datetime64(0, "ms"), np.datetime64(1, "ms"), pa.timestamp("ms")),
        "pair": (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), np.int8([3, 4]), np.int8([1]), pa.large_list(pa.int8())),
        "count": (pa.array([1], pa.int8()), np.int8(2), 0.5, pa.float64()),
        "level": (ordered, "low", "other", pa.dictionary(pa.int8(), pa.string())),
        "text": (pa.array(["a"]), "b", None, pa.string()),
    }
    schema = pa.schema([pa.field(name, case[0].type, nullable=False) for name, case in cases.items()])
    first = sio.write(tmp_path / "a", pa.table([case[0] for case in cases.values()], schema=schema))
    fitting, other = ({name: case[number] for name, case in cases.items()} for number in (1, 2))
    concatenated = sio.concat([first, sio.write(tmp_path / "b", [other])])
    assert sio.write(tmp_path / "a", [fitting], mode="append").to_arrow().schema == schema
    for snap in (sio.write(tmp_path / "a", [other], mode="append"), concatenated):
        table = snap.to_arrow()
        table.validate(full=True)
        assert table.schema.types[:4] + table.schema.types[5:] == [c[3] for n, c in cases.items() if n != "pair"]
        assert [field.name for field in table.schema if field.nullable] == ["text"]
        last = other | {"at": datetime.timedelta(seconds=-1), "day": datetime.datetime(1970, 1, 1, microsecond=1000)}
        assert table.to_pylist()[-1] == last
    assert sio.write(tmp_path / "a", [{"text": "a"}], mode="overwrite").to_arrow().schema.types == [pa.large_string()]


def test_more_categories_than_an_index_counts(pa, path):
    kind = pa.dictionary(pa.int8(), pa.string())
    chunks = [pa.array([str(n) for n in range(start, start + 100)], kind) for start in (0, 100)]
    column = sio.write(path, pa.table({"a": pa.chunked_array(chunks)})).to_arrow()["a"]
    assert (column.type.index_type, column.to_pylist()) == (pa.int32(), list(map(str, range(200))))


def test_every_kind_of_field(pa, tmp_path):
    snap = sio.write(tmp_path / "a", EVERY_KIND, hints=HINTS)
    table = snap.to_arrow()
    table.validate(full=True)
    assert table.column_names == list(EVERY_KIND[0])
    assert table["image"].type == pa.list_(pa.list_(pa.uint8(), 2), 2)
    assert table["boxes"].to_pylist() == [[[1] * 4] * 2, None, []]
    assert table["args"].to_pylist() == ['{"a":[1,"b",null]}', None, '"text"']
    assert table["price"].type == pa.decimal128(6, 3)
    for name in (
        "count",
        "caption",
        "nothing",
        "empty",
        "chat",
        "price",
        "prices",
        "key",
        "day",
        "at",
        "words",
        "gaps",
    ):
        assert table[name].to_pylist() == [element[name] for element in EVERY_KIND], name
    back = sio.write(tmp_path / "b", table)
    assert back.spec == snap.spec
    assert_same(back, snap)


@pytest.mark.parametrize(
    ("elements", "columns"),
    [
        ([1, 2], {"value": [1, 2]}),
        ([(1, "a")], {"0": [1], "1": ["a"]}),
        ([None, {"a": 1}], {"value": [None, {"a": 1}]}),
        ([{}, {}], {"value": [{}, {}]}),
        ([], {"value": []}),
        ([{"a": 1}, {}], {"a": [1, None]}),
        ([1 + 2j], {"value": [{"real": 1, "imag": 2}]}),
        ([sio.Ragged([1, 2], [0, 0, 2])], {"value": [[[], [1, 2]]]}),
        ([sio.Sparse([[1]], [5], [3])], {"value": [{"indices": [[1]], "values": [5], "dense_shape": [3]}]}),
        ([np.int8(1), np.ones(1, np.int8)], {"value": [{"shape": [], "values": [1]}, {"shape": [1], "values": [1]}]}),
        ([Decimal("NaN"), Decimal(1)], {"value": ["NaN", "1"]}),
    ],
)
def test_elements_of_other_sorts(pa, path, elements, columns):
    assert pa.table(sio.write(path, elements)).to_pydict() == columns


def test_every_view(pa, path, format):
    snap = sio.write(path, ({"id": i, "ids": np.arange(i % 4 + 1)} for i in range(300)), format=format, block_bytes=500)
    views = [snap.shuffle(0), snap.shuffle(1, uniform=True), snap[::-7], snap.split([0.5, 0.5])[1], snap.shard(1, 3)]
    for view in (*views, sio.mix([snap, snap[:9]], [2, 1], length=50), snap.pack("ids", 8), snap.select("id")):
        rows = [{key: value.tolist() for key, value in element.items()} for element in view]
        assert pa.table(view).to_pylist() == pa.table(view).to_pylist() == rows


def test_strings_are_the_same_however_they_are_read(pa, path):
    columns = {name: column for name, column in arrow_columns(pa).items() if "decimal" not in name and name != "uuid"}
    snap = sio.write(path, pa.concat_tables([pa.table(columns)] * 3), block_bytes=1000)
    for view, rows in ((snap, range(12)), (snap[3:9], range(3, 9)), (snap[::-1], range(11, -1, -1))):
        expected = pa.concat_tables([pa.table(columns)[row % 4 : row % 4 + 1] for row in rows])
        assert_equal_tables(view.to_arrow(), expected)


def test_numbers_are_not_copied(pa, path):
    from snapshot_io._views.arrow import converter_of
    from snapshot_io._views.snapshot import view_of

    view = view_of(sio.write(path, ({"a": np.ones((2, 3)), "b": np.ones(n + 1), "c": n} for n in range(5))))
    (chunk,) = view.chunks()
    batch = converter_of(view).record_batch(chunk)
    addresses = [getattr(column, "values", column).ctypes.data for column in chunk.columns]
    assert [column.buffers()[-1].address for column in batch.columns] == addresses


def test_a_requested_schema(pa, path):
    snap, schema = sio.write(path, [{"a": 1, "b": "x"}]), pa.schema({"a": pa.int8(), "b": pa.string()})
    assert pa.RecordBatchReader.from_stream(snap, schema).read_all() == pa.table({"a": [1], "b": ["x"]}, schema)


def test_errors_reach_the_consumer(pa, tmp_path):
    sio.write(tmp_path / "a", noise(300), block_bytes=20_000)
    flip(shard_files(tmp_path / "a")[0], 150_000)
    with pytest.raises(sio.CorruptSnapshotError):
        sio.open(tmp_path / "a").to_arrow()
    reader = pa.RecordBatchReader.from_stream(sio.open(tmp_path / "a"))
    for _ in range(2):
        with pytest.raises((pa.ArrowException, OSError), match="is damaged at offset"):
            reader.read_all()
    with pytest.raises(sio.UnsupportedError, match=r"field 'a/name'.*lone surrogate"):
        sio.write(tmp_path / "b", [{"a": {"name": "\udc80"}}]).to_arrow()


def test_without_pyarrow(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="`arrow` extra"):
        sio.write(path, [1]).to_arrow()


@pytest.mark.slow
def test_polars_and_duckdb():
    need("pyarrow"), need("polars"), need("duckdb")
    run_isolated("pytest", "-q", "tests/interchange/arrow_consumer_cases.py")


@pytest.mark.slow
def test_a_stream_that_is_unfinished_at_exit(pa, path):
    sio.write(path, noise(8000), block_bytes=20_000)
    program = """
import os, sys, pyarrow as pa, pyarrow.dataset, snapshot_io as sio
snap = sio.open(sys.argv[1], threads=2)
os.kept = [snap.__arrow_c_stream__(), pa.RecordBatchReader.from_stream(snap)]
os.kept[1].read_next_batch()
# A scanner reads ahead on Arrow's own threads.
os.kept.append(pa.dataset.Scanner.from_batches(pa.RecordBatchReader.from_stream(snap)).to_reader())
os.kept[2].read_next_batch()
"""
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
