"""Sliced, chunked and oddly encoded tables, through views and Parquet, with pyarrow as the oracle."""

import random
from decimal import Decimal

import pytest

import snapshot_io as sio
from tests.support.optional import need

pytestmark = pytest.mark.slow


@pytest.fixture
def pa():
    return need("pyarrow")


def rows_in(table):
    table.validate(full=True)
    return table.to_pylist()


def assert_goes_out_as(view, rows, folder):
    assert rows_in(view.to_arrow()) == rows
    sio.export(view, file := folder / "data.parquet", mode="overwrite")
    assert rows_in(need("pyarrow.parquet").read_table(file)) == rows
    again = sio.convert(file, folder / "again", mode="overwrite")
    assert rows_in(again.to_arrow()) == rows
    return again


@pytest.mark.parametrize("seed", range(40))
def test_random_types(pa, tmp_path, seed):
    from tests.support.random_tables import random_field, random_table

    rng = random.Random(seed)
    schema = pa.schema([random_field(rng, "x"), random_field(rng, "y")])
    tables = random_table(rng, schema), random_table(rng, schema)
    first, second = sio.write(tmp_path / "a", tables[0]), sio.write(tmp_path / "b", tables[1], block_bytes=64)
    both, rows = sio.concat([first, second]), rows_in(pa.concat_tables(tables))
    assert_goes_out_as(both, rows, tmp_path)
    if rows:
        assert rows_in(sio.zip(both.select("y"), both.select("x"))[::-2].to_arrow()) == rows[::-2]


def odd_columns(pa):
    def runs(values):
        return pa.RunEndEncodedArray.from_arrays([2, 3, 5], values).slice(1, 3)

    def coded(values):
        return pa.DictionaryArray.from_arrays([1, None, 0], values)

    words = pa.list_(pa.dictionary(pa.int8(), pa.string()))
    return {
        "runs of views": runs(pa.array(["a", None, "b"], pa.string_view())),
        "runs of codes": runs(pa.array(["a", None, "b"]).dictionary_encode()),
        "runs of lists": runs(pa.array([[1], None, []], pa.list_(pa.int8()))),
        "a null category": coded(pa.array(["a", None])),
        "coded lists": coded(pa.array([[1], [2, 3]])),
        "coded times": coded(pa.array([1, 2], pa.timestamp("s", "Asia/Tokyo"))),
        "many words": pa.chunked_array([[[f"{row} {n}" for n in range(100)]] for row in range(3)], words),
        "null structs": pa.nulls(3, pa.struct([pa.field("required", pa.float64(), nullable=False)])),
        "no bytes": pa.array([b"", None, b""], pa.binary(0)),
        "hundreds": pa.array([Decimal(1200), None, Decimal(0)], pa.decimal128(4, -2)),
    }


def test_odd_encodings(pa, tmp_path):
    table = pa.table(odd_columns(pa))
    again = assert_goes_out_as(sio.write(tmp_path / "a", table), table.to_pylist(), tmp_path)
    assert again.to_arrow()["coded times"].type.tz == "Asia/Tokyo"


def test_the_order_of_polars_categories_goes_through_parquet(pa, tmp_path):
    pl = need("polars")
    frame = pl.DataFrame({"level": ["high", "low"]}, {"level": pl.Enum(["low", "unused", "high"])})
    again = assert_goes_out_as(sio.write(tmp_path / "a", frame), frame.to_dicts(), tmp_path)
    assert again.to_arrow()["level"].chunk(0).dictionary.to_pylist() == ["low", "unused", "high"]


def test_strings_are_checked_and_copied(pa, tmp_path):
    with pytest.raises(sio.SpecError, match=r"field 'text'.*UTF8"):
        sio.write(tmp_path / "a", pa.table({"text": pa.array([b"\xff"]).view(pa.string())}))
    data = bytearray(b"abc")
    column = pa.Array.from_buffers(pa.string(), 1, [None, pa.array(["abc"]).buffers()[1], pa.py_buffer(data)])
    with sio.Writer(tmp_path / "b") as writer:
        writer.write_batch(pa.table({"text": column}))
        data[:] = b"xyz"
    assert list(writer.close()) == [{"text": "abc"}]
