"""Frames and tables as the elements of a write."""

import datetime
import subprocess
import sys

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same
from tests.support.optional import need
from tests.support.plain import plain

pytestmark = pytest.mark.slow
COLUMNS = {"z": [2**53 + 1, 2, 3], "text": ["a", None, "c"], "ids": [[1], [], [2, 3]], "x": [0.5, 1.0, 2.0]}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
MAKERS = {
    "pandas": lambda columns: need("pandas").DataFrame(columns),
    "polars": lambda columns: need("polars").DataFrame(columns),
    "table": lambda columns: need("pyarrow").table(columns),
    "record batch": lambda columns: need("pyarrow").record_batch(columns),
    "reader": lambda columns: need("pyarrow").table(columns).to_reader(1),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("snapshot_io._write.run_writer.WHOLE_BYTES", 64)
    monkeypatch.setattr("snapshot_io._write.run_writer.PIECE_BYTES", 64)


def batch_written(path, table, **options):
    with sio.Writer(path, **options) as writer:
        writer.write_batch(table)
    return writer.close()


def test_every_way_in(tmp_path, make):
    with sio.begin(tmp_path / "parts") as transaction:
        parts = transaction.commit([transaction.write_part(make(COLUMNS))])
    for snap in (
        sio.write(tmp_path / "write", make(COLUMNS)),
        batch_written(tmp_path / "batch", make(COLUMNS)),
        sio.cached(tmp_path / "cache", "key", lambda: make(COLUMNS)),
        parts,
    ):
        assert list(map(plain, snap)) == ROWS
        assert list(snap.spec) == list(COLUMNS)


def test_the_pieces_make_no_difference(tmp_path, make, small_pieces):
    columns = {"id": list(range(9)), "text": ["a"] * 8 + [None]}
    for snap in (sio.write(tmp_path / "a", make(columns)), batch_written(tmp_path / "b", make(columns))):
        assert {key: [element[key] for element in snap] for key in columns} == columns


def test_a_resume_skips_the_stored_rows(path, make, small_pieces):
    writer = sio.Writer(path)
    writer.write_batch(make({"id": list(range(5))}))
    writer.checkpoint()
    writer.abort()
    with pytest.raises(ValueError, match="only 3 were passed"):
        sio.write(path, make({"id": [0, 1, 2]}), mode="resume")
    assert sio.write(path, make({"id": list(range(9))}), mode="resume").to_numpy()["id"].tolist() == list(range(9))


def test_a_refused_table_leaves_none_of_its_rows(path, make):
    with sio.Writer(path, spec={"id": sio.TensorSpec((), "int8")}) as writer:
        with pytest.raises(sio.SpecError, match="Element 2, field 'id'"):
            writer.write_batch(make({"id": [1, 2, 300]}))
        writer.write_batch(make({"id": [4]}))
    assert list(writer.close()) == [{"id": 4}]


def test_a_refusal_after_the_first_piece_ends_the_write(path, make, small_pieces):
    writer = sio.Writer(path, spec={"id": sio.TensorSpec((), "int8")})
    with pytest.raises(sio.SpecError, match="Element 8, field 'id'"):
        writer.write_batch(make({"id": [1] * 8 + [300]}))
    with pytest.raises(sio.SnapshotError, match="failed earlier"):
        writer.close()


def test_an_interruption_after_a_whole_table_leaves_the_writer_usable(path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    writer = sio.Writer(path)
    monkeypatch.setattr("snapshot_io._arrow.origins.OriginTracker.note", interrupt)
    with pytest.raises(KeyboardInterrupt):
        writer.write_batch(need("pyarrow").table({"id": [1, 2]}))
    monkeypatch.undo()
    assert writer.num_elements == len(writer.close()) == 2


def test_where_a_table_stays_a_matrix(tmp_path, make):
    columns, matrix = {"a": [1, 2], "b": [3, 4]}, [[1, 3], [2, 4]]
    spec = sio.TensorSpec((2,), "int64")
    assert batch_written(tmp_path / "a", make(columns), spec=spec).to_numpy().tolist() == matrix
    sio.write(tmp_path / "b", [np.zeros(2, int)])
    assert batch_written(tmp_path / "b", make(columns), mode="append").to_numpy().tolist() == [[0, 0], *matrix]


def test_a_frame_whose_labels_only_count_is_a_matrix(tmp_path):
    pd, matrix = need("pandas"), [[1, 3], [2, 4]]
    frame = pd.DataFrame(matrix)
    assert batch_written(tmp_path / "a", frame).to_numpy().tolist() == matrix
    assert sio.write(tmp_path / "b", frame).to_numpy().tolist() == matrix
    assert sio.write(tmp_path / "c", [frame, frame]).to_numpy().tolist() == matrix * 2
    assert batch_written(tmp_path / "d", {"m": frame}).to_numpy()["m"].tolist() == matrix
    with pytest.raises(sio.SpecError, match="the column 1 at position 0"):
        sio.write(tmp_path / "e", [frame, frame[[1, 0]]])


def test_other_labels_become_names(tmp_path):
    pd = need("pandas")
    mixed = pd.DataFrame({"a": [1], 2024: [0.5]})
    assert list(sio.write(tmp_path / "a", mixed)) == [{"a": 1, "2024": 0.5}]
    indexed = pd.DataFrame([[1, 3]], pd.Index([7], name="id"))
    assert list(sio.write(tmp_path / "b", indexed)) == [{"id": 7, "0": 1, "1": 3}]
    assert plain(sio.write(tmp_path / "c", [{"m": indexed}])[0]) == {"m": {"id": [7], "0": [1], "1": [3]}}
    with pytest.raises(sio.SpecError, match="several columns of this name"):
        sio.write(tmp_path / "d", pd.DataFrame({"1": [1], 1: [2]}))


def test_tables_one_after_another_give_their_rows(tmp_path, make):
    def tables():
        yield make({name: values[:1] for name, values in COLUMNS.items()})
        yield make({name: [] for name in COLUMNS})
        yield make({name: values[1:] for name, values in reversed(COLUMNS.items())})

    with sio.begin(tmp_path / "parts") as transaction:
        parts = transaction.commit([transaction.write_part(tables())])
    with sio.Writer(tmp_path / "resumed") as writer:
        for row in ROWS[:2]:
            writer.write(row)
        writer.checkpoint()
        writer.abort()
    for snap in (
        sio.write(tmp_path / "generator", tables()),
        sio.write(tmp_path / "list", list(tables())),
        sio.write(tmp_path / "resumed", tables(), mode="resume"),
        sio.cached(tmp_path / "cache", "key", tables),
        parts,
    ):
        assert list(map(plain, snap)) == ROWS
    with pytest.raises(TypeError, match="item 3 is a dict"):
        sio.write(tmp_path / "mixed", [*tables(), ROWS[0]])


@pytest.mark.parametrize("kind", ["pandas", "polars", "table", "record batch"])
def test_a_table_inside_a_value_keeps_its_names(tmp_path, kind):
    make, backwards = MAKERS[kind], dict(reversed(COLUMNS.items()))
    snap = sio.write(tmp_path / "a", [{"m": make(own), "l": [make(own)]} for own in (COLUMNS, backwards)])
    assert list(map(plain, snap)) == [{"m": COLUMNS, "l": [COLUMNS]}] * 2
    with sio.Writer(tmp_path / "b") as writer:
        writer.write_batch({"m": make(COLUMNS)})
        writer.write_batch({"m": make(backwards)})
    assert [plain(element["m"]) for element in writer.close()] == ROWS * 2


@pytest.mark.parametrize("kind", ["pandas", "polars", "table"])
@pytest.mark.parametrize(
    ("shape", "write"),
    [
        ((2,), lambda writer, table: writer.write_batch({"m": table})),
        ((1, 2), lambda writer, table: writer.write({"m": table})),
        ((1, 1, 2), lambda writer, table: writer.write({"m": [table]})),
    ],
)
def test_the_columns_of_a_matrix_never_change_places(path, kind, shape, write):
    with sio.Writer(path, hints={"m": sio.TensorSpec(shape, "int8")}) as writer:
        write(writer, MAKERS[kind]({"a": [1], "b": [2]}))
        with pytest.raises(sio.SpecError, match="field 'm': got a table with the column 'b' at position 0"):
            write(writer, MAKERS[kind]({"b": [2], "a": [1]}))
    assert [element["m"].ravel().tolist() for element in writer.close()] == [[1, 2]]


def test_a_spec_can_ask_for_each_frame_as_one_matrix(path):
    frames = [need("pandas").DataFrame({"a": [1], "b": [2]})] * 2
    assert list(map(plain, sio.write(path, frames, spec=sio.TensorSpec((None, 2), "int8")))) == [[[1, 2]]] * 2


def test_an_xarray_gives_the_arrays_along_its_first_axis(tmp_path, small_pieces):
    values = np.arange(24.0).reshape(4, 2, 3)
    coords = {"t": [5, 6, 7, 8], "y": ["n", "s"], "late": (("y", "t"), np.eye(2, 4))}
    array = need("xarray").DataArray(values, coords, ("t", "y", "x"), "heat")
    rows = [{"heat": values[i], "t": 5 + i, "y": ["n", "s"], "late": np.eye(2, 4)[:, i]} for i in range(4)]
    for snap in (sio.write(tmp_path / "a", array), batch_written(tmp_path / "b", array)):
        assert list(map(plain, snap)) == plain(rows)
    assert plain(sio.write(tmp_path / "c", [array, array])[1]) == values.tolist()
    assert plain(sio.write(tmp_path / "d", array, spec=sio.TensorSpec((2, 3), "float32"))[3]) == values[3].tolist()
    assert list(sio.write(tmp_path / "e", array["t"])) == [{"t": t} for t in coords["t"]]


def test_the_index_of_a_frame(path):
    pd = need("pandas")
    frame = pd.DataFrame({"key": ["a", "b"], "n": [5, 6]})

    def rows(frame):
        return list(map(plain, sio.write(path, frame, mode="overwrite")))

    records = frame.to_dict("records")
    assert rows(frame[::-1]) == records[::-1]
    assert rows(frame.set_index("key")) == rows(frame.set_index("key", drop=False)) == records
    assert rows(frame.set_index(["key", "n"])) == records
    assert rows(frame.set_axis(["x", "y"]))[1] == {"index": "y", "key": "b", "n": 6}
    with pytest.raises(sio.SpecError, match=r"field 'n'.*an index and a column"):
        rows(frame.rename_axis("n"))
    with pytest.raises(sio.SpecError, match="several columns"):
        rows(frame.set_axis(["n", "n"], axis=1))


def test_frames_come_back_with_their_dtypes(tmp_path):
    pd, pl, _ = need("pandas"), need("polars"), need("pyarrow")
    frame = pd.DataFrame(
        {
            "level": pd.Categorical(["high", None], ["low", "high"], ordered=True),
            "at": pd.to_datetime(["2020-01-01", None]).tz_localize("Asia/Tokyo"),
            "x": np.array([np.nan, 1], np.float32),
        }
    )
    pd.testing.assert_frame_equal(sio.write(tmp_path / "a", frame).to_arrow().to_pandas(), frame)
    schema = {"level": pl.Enum(["low", "high"]), "at": pl.Time, "tag": pl.Categorical, "v": pl.Array(pl.Int8, 1)}
    frame = pl.DataFrame([["high", None], [datetime.time(3), None], ["x", "y"], [[1], None]], schema)
    back = pl.DataFrame(sio.write(tmp_path / "b", frame))
    assert back.schema == frame.schema and back.equals(frame)
    assert list(sio.write(tmp_path / "c", pl.DataFrame({"a": pl.Series(["x"], dtype=pl.Object)}))) == [{"a": "x"}]


def test_columns_and_snapshots_still_give_their_items(tmp_path):
    pa = need("pyarrow")
    assert list(sio.write(tmp_path / "a", need("polars").Series([{"a": 1}]))) == [{"a": 1}]
    assert list(batch_written(tmp_path / "b", pa.chunked_array([[1], [2]]))) == [1, 2]
    snap = sio.write(tmp_path / "c", [{"a": np.ones((0, 3))}, {}, {"a": np.ones((1, 2))}])
    assert_same(sio.write(tmp_path / "d", snap), snap)


def test_an_arrow_array_gives_its_values(tmp_path, small_pieces):
    pa = need("pyarrow")
    for number, values in enumerate([[1, None, 2**62 + 1], [{"a": "x"}, None, {"a": None}], [[1], [], [2, 3]]]):
        array = pa.array(values)
        with sio.begin(tmp_path / f"parts-{number}") as transaction:
            assert list(map(plain, transaction.commit([transaction.write_part(array)]))) == values
        chunked = pa.chunked_array([array[1:], array[:0], array])
        assert list(map(plain, sio.write(tmp_path / str(number), chunked))) == values[1:] + values


def test_a_column_of_only_gaps_keeps_its_dtype(path):
    frame = need("pandas").DataFrame({"n": [None], "s": [None]}).astype({"n": "Int8", "s": "string"})
    types = sio.write(path, frame).to_arrow().schema.types
    assert str(types[0]) == "int8" and str(types[1]) in ("string", "large_string")


def test_an_unknown_class_with_a_stream(tmp_path):
    pa = need("pyarrow")

    class Streaming:
        def __init__(self, data):
            self.data = data

        def __arrow_c_stream__(self, requested_schema=None):
            return self.data.__arrow_c_stream__(requested_schema)

    class Iterating(Streaming):
        def __iter__(self):
            return iter([7])

    for number, kind in enumerate((Streaming, Iterating)):
        assert list(sio.write(tmp_path / str(number), kind(pa.table({"a": [1]})))) == [{"a": 1}]
    assert list(sio.write(tmp_path / "column", Iterating(pa.chunked_array([[7]])))) == [7]


def test_a_table_with_no_rows_keeps_its_columns(path, make):
    table = sio.write(path, make({"b": np.zeros(0, np.int8), "a": np.zeros(0)})).to_arrow()
    assert (len(table), table.column_names, list(map(str, table.schema.types))) == (0, ["b", "a"], ["int8", "double"])


def test_the_writer_has_its_own_copy(tmp_path):
    pa, values = need("pyarrow"), np.arange(3)
    noted = sio.write(tmp_path / "a", [{"a": 1}]).to_arrow().schema
    with sio.Writer(tmp_path / "b") as writer:
        writer.write_batch(pa.table([values], noted))
        writer.write_batch(pa.table({"a": values}))
        values[:] = 9
    assert writer.close().to_numpy()["a"].tolist() == [0, 1, 2] * 2


def test_without_pyarrow(tmp_path):
    need("pandas"), need("polars")
    program = f"""
import sys; sys.modules["pyarrow"] = None
import pandas, polars, snapshot_io as sio
from tests.support.plain import plain
for name, frame in dict(a=pandas.DataFrame({COLUMNS}), b=polars.DataFrame({COLUMNS})).items():
    snap = sio.write(f"{{sys.argv[1]}}/{{name}}", frame)
    assert list(map(plain, sio.write(f"{{sys.argv[1]}}/{{name}}2", snap))) == {ROWS}
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
