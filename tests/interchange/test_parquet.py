"""Parquet files in and out, with pyarrow as the oracle."""

import datetime
import os
import random
import subprocess
import sys
from decimal import Decimal
from uuid import UUID

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from tests.support.arrow_columns import arrow_columns
from tests.support.elements import exact, flip, ids
from tests.support.every_kind import EVERY_KIND, HINTS
from tests.support.optional import need
from tests.support.record_laws import accepted_part, fresh
from tests.support.record_strategies import random_records


@pytest.fixture
def pa():
    return need("pyarrow")


@pytest.fixture
def pq():
    return need("pyarrow.parquet")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.parquet"


def strictly(value):
    """Unlike `exact`, this tells a list from an array."""
    if isinstance(value, dict):
        return {key: strictly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, getattr(value, "_fields", ()), [strictly(item) for item in value]
    return type(value), str(value) if isinstance(value, Decimal) and not value.is_finite() else exact(value)


def assert_comes_back(folder, snap):
    file = fresh(folder).with_suffix(".parquet")
    sio.export(snap, file)
    back = sio.convert(file, fresh(folder))
    assert (back.spec, back.metadata) == (snap.spec, snap.metadata)
    assert list(map(strictly, back)) == list(map(strictly, snap))
    table = snap.to_arrow()
    table.validate(full=True)
    assert len(table) == len(snap)
    return file


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 100), marks=pytest.mark.slow)], ids=str)
def test_any_records_come_back_equal(pq, tmp_path, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        snap = sio.open(accepted_part(tmp_path, random_records(chance))[0])
        assert_comes_back(tmp_path, snap)
        assert_comes_back(tmp_path, snap[chance.randint(0, len(snap)) :])


def test_every_kind_comes_back_equal(pq, tmp_path):
    snap = sio.write(tmp_path / "a", EVERY_KIND, hints=HINTS, metadata={"names": ["é"], "n": 2**70})
    for view in (snap, snap[:0], snap[1:2], snap.select("span"), sio.concat([snap, snap.select("args")])):
        assert_comes_back(tmp_path, view)


CORNERS = {
    "empty axes": [np.ones((0, 3)), np.ones((2, 0)), np.ones((0, 4))],
    "no axis has items": [np.ones((2, 0, 3), np.int8)] * 2,
    "ranks": [np.float16(1), np.ones((1, 0, 2), np.float16)],
    "narrow types": [(ml_dtypes.bfloat16(0.1), np.ones(2, ml_dtypes.float8_e4m3fn), ml_dtypes.int4(-3), 1j)],
    "absent and None": [{"a": 1, "b": {"c": 1}}, {"a": None, "b": {}}, {"b": {"c": None}}, {"a_is_absent": 1}],
    "NaT and None": [np.datetime64(1, "s"), np.datetime64("NaT"), None],
    "far times": [
        (np.datetime64(2**62, "s"), np.datetime64(1, "as"), np.datetime64(3, "5m"), np.datetime64(2**40, "W"))
    ],
    "odd decimals": [Decimal("NaN"), Decimal("-Infinity"), Decimal("1E+100")],
    "ragged": [sio.Ragged(sio.Ragged(np.ones((3, 2)), [0, 1, 3]), [0, 0, 2]), None],
    "sparse": [sio.Sparse([[0, 1]], ["a"], [2, 2]), sio.Sparse([], np.empty(0, object), [0])],
    "ragged text": [sio.Ragged(["a", "bc"], [0, 0, 2])],
    "an extension inside": [{"a": [UUID(int=1)]}],
    "nothing": [{}, {}],
    "no elements": [],
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners_come_back_equal(pq, tmp_path, name):
    snap = sio.write(tmp_path / "a", CORNERS[name])
    assert_comes_back(tmp_path, snap)
    assert_comes_back(tmp_path, snap[:0])


def test_a_declared_spec_and_tensorflows_format_come_back_equal(pq, tmp_path, format):
    spec = {"a": sio.TensorSpec(None, "int8"), "b": sio.TensorSpec((None, None), "bytes")}
    assert_comes_back(tmp_path, sio.write(tmp_path / "a", [{"a": [1], "b": [[b"x"]]}], spec=spec, format=format))


def test_others_read_plain_columns(pq, tmp_path):
    elements = [{"id": 1, "m": [[1, 2]], "note": "a"}, {"id": 2, "m": [[3], [4]]}]
    file = assert_comes_back(tmp_path, sio.write(tmp_path / "a", elements))
    assert pq.read_table(file).to_pylist() == [{"note": None} | element for element in elements]
    file = assert_comes_back(tmp_path, sio.write(tmp_path / "b", [{"a": 1}, {"a": None}, {}]))
    assert pq.read_table(file).to_pydict() == {"a": [1, None, None], "a_is_absent": [False, False, True]}


def test_arrows_types_go_through_a_file(pa, pq, tmp_path, file):
    columns = arrow_columns(pa)
    snap = sio.write(tmp_path / "a", pa.table(columns))
    exported = pq.read_table(assert_comes_back(tmp_path, snap))
    pq.write_table(exported.cast(pa.schema([field.remove_metadata() for field in exported.schema])), file)
    expected, got = pq.read_table(file), sio.convert(file, tmp_path / "b").to_arrow()
    assert got.schema == expected.schema
    for name, column in columns.items():
        # Arrow's tensors lie flat, and those with gaps become nested lists in a file.
        rows = [row and [row[:2], row[2:]] for row in column.to_pylist()] if name == "tensor" else column.to_pylist()
        assert got[name].to_pylist() == expected[name].to_pylist() == rows, name


def test_a_table_with_no_rows(pa, pq, tmp_path):
    table = pa.table(arrow_columns(pa) | {"empty": pa.nulls(4, pa.struct([]))})[:0]
    assert pq.read_schema(assert_comes_back(tmp_path, sio.write(tmp_path / "a", table))).names == table.column_names


def test_a_column_that_another_program_has_changed(pa, pq, tmp_path, file):
    sio.export(sio.write(tmp_path / "a", [{"n": np.int8(1), "m": np.ones((1, 1)), "kept": 1j}]), file)
    table = pq.read_table(file)
    for number, column in enumerate([pa.array([0.5]), pa.array([[[1.0], [2.0, 3.0]]])]):
        table = table.set_column(number, table.field(number).with_type(column.type), column)
    pq.write_table(table, file)
    (element,) = sio.convert(file, tmp_path / "b")
    assert (element["n"], [row.tolist() for row in element["m"]], element["kept"]) == (0.5, [[1], [2, 3]], 1j)


def test_values_of_another_type_are_not_read_as_the_old_one(pa, pq, tmp_path, file):
    time, zoned = np.datetime64(5, "ms"), pa.timestamp("ms", "Asia/Tokyo")
    changes = {
        "code": (Decimal(7), pa.array(["007"])),
        "price": (Decimal("0.1"), pa.array([0.1])),
        "year": (time, pa.array([1970])),
        "zoned": (time, pa.array([5], zoned)),
        "count": (True, pa.array([1], pa.int8())),
        "nested": (
            {"years": np.array([time])},
            pa.array([{"years": [1970]}], pa.struct({"years": pa.list_(pa.int64())})),
        ),
    }
    sio.export(sio.write(tmp_path / "a", [{name: old for name, (old, _) in changes.items()}]), file)
    schema = pa.schema([field.with_type(changes[field.name][1].type) for field in pq.read_schema(file)])
    pq.write_table(table := pa.table([new for _, new in changes.values()], schema), file)
    assert sio.convert(file, tmp_path / "b").to_arrow().equals(table)
    assert sio.write(tmp_path / "c", table).to_arrow().equals(table)


def test_a_spec_or_hints_win_over_what_the_file_notes(pq, tmp_path, file):
    sio.export(sio.write(tmp_path / "a", [{"n": 1, "m": {"x": 2}}, {"m": {"x": 3}}]), file)
    byte = sio.TensorSpec((), "uint8")
    hinted = sio.convert(file, tmp_path / "b", hints={("m", "x"): byte})
    declared = sio.convert(file, tmp_path / "c", spec={"n": sio.NullableSpec(byte), "m": {"x": byte}})
    assert list(hinted) == list(declared) == [{"n": 1, "m": {"x": 2}}, {"m": {"x": 3}}]
    assert hinted.spec["m"] == declared.spec["m"] == {"x": byte}


def test_files_whose_schemas_differ(pa, pq, tmp_path):
    (tmp_path / "in").mkdir()
    tables = [{"a": pa.array([1], pa.int8()), "t": pa.nulls(1)}, {"b": ["x"], "a": [0.5], "t": [datetime.time(1)]}]
    for name, columns in zip(("2.parquet", "10.parquet"), tables, strict=True):
        pq.write_table(pa.table(columns), tmp_path / "in" / name)
    rows = sio.convert(tmp_path / "in", tmp_path / "a").to_arrow().to_pylist()
    assert rows == [{"a": 1, "t": None, "b": None}, {"a": 0.5, "t": datetime.time(1), "b": "x"}]
    pq.write_table(pa.table({"a": ["text"]}), tmp_path / "in" / "11.parquet")
    with pytest.raises(sio.SpecError, match=r"11\.parquet, row 0, field 'a'"):
        sio.convert(tmp_path / "in", tmp_path / "b")


def test_files_whose_labels_differ(pq, tmp_path, path):
    files = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for file, names in zip(files, (["cat", "dog"], ["ant", "dog"]), strict=True):
        sio.export(sio.write(fresh(tmp_path), [{"label": 0}], metadata={"label_names": {"label": names}}), file)
    with pytest.raises(sio.SpecError, match=r"before it the label 0 means 'cat', but in .*b\.parquet"):
        sio.convert(files, path)


def test_appending_a_file_with_no_rows_changes_no_spec(pq, tmp_path, path, file):
    sio.export(sio.write(tmp_path / "a", [{"x": [1]}])[:0], file)
    sio.write(path, [{"x": [1]}])
    sio.convert(file, path, mode="append")
    assert len(sio.write(path, [{"x": [0.5, 2]}], mode="append")) == 2


def test_the_order_of_pandas_categories(pq, path, file):
    pd = need("pandas")
    frame = pd.DataFrame({"level": pd.Categorical(["high"] * 50 + ["low"] * 50, ["low", "unused", "high"], True)})
    frame.to_parquet(file, row_group_size=40)
    pd.testing.assert_frame_equal(sio.convert(file, path).to_arrow().to_pandas(), frame)


def test_partitions_become_columns(pa, pq, tmp_path):
    root = tmp_path / "run=7"
    table = pa.table({"id": [0, 1, 2], "year": [9, 10, 10], "zip": ["007", "a/b c", None]})
    pq.write_to_dataset(table, root, partition_cols=["year", "zip"])
    files = sorted(root.rglob("*.parquet"))
    for number, source in enumerate([root, files, f"{root}/*/*/*.parquet"]):
        assert sio.convert(source, tmp_path / str(number)).to_arrow().sort_by("id") == table


@pytest.mark.parametrize("save", ["to_parquet", "to_feather"])
def test_the_index_of_a_saved_frame(tmp_path, save):
    pd, _ = need("pandas"), need("pyarrow")
    indexes = [
        pd.RangeIndex(10, 4, -2, name="id"),
        pd.Index([7, 1, 5], name="id"),
        pd.RangeIndex(3),
        pd.Index([7, 1, 5]),
        pd.Index(list("abc")),
        pd.MultiIndex.from_arrays([[1, 2, 3], list("abc")], names=["n", None]),
    ]
    for number, index in enumerate(indexes):
        frame = pd.DataFrame({"x": [0.5, 1.5, 2.5]}, index)
        getattr(frame, save)(tmp_path / "frame")
        assert list(sio.convert(tmp_path / "frame", tmp_path / str(number))) == list(
            sio.write(tmp_path / f"written {number}", frame)
        )


def test_a_range_index_goes_on_from_piece_to_piece_and_is_ignored_if_stale(pa, pq, path, file):
    pd = need("pandas")
    table = pa.Table.from_pandas(pd.DataFrame({"x": np.arange(200_000)}).rename_axis("id"))
    pq.write_table(table, file)
    assert np.array_equal(sio.convert(file, path).to_numpy()["id"], np.arange(200_000))
    pq.write_table(table.slice(5, 1), file)
    assert list(sio.convert(file, path, mode="overwrite")) == [{"x": 5}]


def test_sparks_far_times(pa, pq, path, file):
    table = pa.table({"at": [[datetime.datetime(9999, 12, 31, 1, 2, 3, 4), None]]})
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, store_schema=False)
    assert sio.convert(file, path).to_arrow().to_pylist() == table.to_pylist()


def test_damage_is_named_and_publishes_nothing(pq, tmp_path, path, file):
    values = np.random.default_rng(0).random(5000)
    sio.export(sio.write(tmp_path / "a", ({"x": x} for x in values)), file)
    sound = file.read_bytes()
    flip(file, len(sound) // 2)
    with pytest.raises(sio.CorruptSnapshotError, match=r"data\.parquet, row group 0, from row 0 on: .*CRC"):
        sio.convert(file, path)
    for size in (0, 4, len(sound) // 2, len(sound) - 1):
        file.write_bytes(sound[:size])
        with pytest.raises(sio.CorruptSnapshotError, match=r"data\.parquet, the footer: "):
            sio.convert(file, path)
    assert not path.exists()


def test_damage_among_small_row_groups(pa, pq, path, file):
    pq.write_table(pa.table({"id": np.arange(1000)}), file, row_group_size=100, write_page_checksum=True)
    flip(file, pq.read_metadata(file).row_group(7).column(0).data_page_offset - 9)
    with pytest.raises(sio.CorruptSnapshotError, match="row group 7, from row 700 on"):
        sio.convert(file, path)


def test_a_resume_skips_row_groups(pa, pq, path, file):
    pq.write_table(pa.table({"id": np.arange(1000)}), file, row_group_size=100)

    def stop(done):
        if done > 550:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sio.convert(file, path, mode="resume", shard_bytes=560, threads=1, progress=stop)
    # A read of the first groups would fail now, and nothing shows that the file has changed.
    before, end = file.stat(), pq.read_metadata(file).row_group(4).column(0).data_page_offset
    file.write_bytes(b"PAR1" + bytes(end - 4) + file.read_bytes()[end:])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(sio.convert(file, path, mode="resume")) == list(range(1000))
    # A file that looks new is compared with what is stored.
    pq.write_table(pa.table({"id": np.arange(1100)}), file)
    assert ids(sio.convert(file, path, mode="resume")) == list(range(1100))


@pytest.mark.slow
def test_from_a_url(pa, pq, path, file, web):
    pq.write_table(pa.table({"id": np.arange(1000)}), file, row_group_size=300)
    assert ids(sio.convert(f"{web.url}/{file.name}", path)) == list(range(1000))


_PEAK = """
import re, sys, snapshot_io as sio, pyarrow as pa
source, snap, copy = sys.argv[1:]
snap = sio.convert(source, snap, threads=2)
assert sum(map(len, pa.RecordBatchReader.from_stream(snap))) == len(snap)
sio.export(snap, copy)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory in /proc")
def test_memory_is_flat_with_one_huge_row_group(pa, pq, tmp_path):
    peaks = []
    for count in (4_000, 40_000):
        data = pa.py_buffer(np.random.default_rng(0).bytes(count * 4096))
        # In a dictionary, the second column takes next to nothing of the row group's stated size.
        table = pa.table(
            {
                "noise": pa.Array.from_buffers(pa.binary(4096), count, [None, data]),
                "same": pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), ["x" * 4096]),
            }
        )
        paths = [tmp_path / f"{count}{ending}" for ending in (".parquet", ".snap", "-copy.parquet")]
        pq.write_table(table, paths[0], compression="none", store_schema=False)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", _PEAK, *paths])) / 1024)
    assert peaks[1] < peaks[0] + 64, f"{peaks} MiB for 32 and 320 MB"
