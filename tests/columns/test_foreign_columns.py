"""Masked arrays and the columns of Arrow, pandas and polars keep their gaps, lists, structs and zones."""

import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._ingest import inference
from tests.support.optional import need
from tests.support.plain import plain

BIG = 2**53 + 1
NOON = datetime.datetime(2020, 1, 1, 12)
ZONED = NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
NESTED = [
    [BIG, None],
    [None, 1.5],
    [True, None],
    ["a\0", None, ""],
    [None, b"\0"],
    [None, None],
    [Decimal("1.50"), None],
    [[1], [], [2, 3]],
    [[BIG, None], None, []],
    [[], []],
    [["a"], None, []],
    [[[1, 2], [3, 4]], [], [[]], [[5]]],
    [[[1], [2, 3]], None, [None, []]],
    [[Decimal("1.5")], []],
    [[ZONED, None], [ZONED]],
    [[ZONED], None],
    [{"id": BIG, "x": 0.5}],
    [{"a": 1, "b": {"c": ["x"]}}, None, {"a": None, "b": None}],
    [[{"role": "user", "ids": [1]}, None], [], None, [{"role": None, "ids": []}]],
]


def write_batches(path, *columns, widen=True, **options):
    with sio.Writer(path, widen=widen, **options) as writer:
        for column in columns:
            writer.write_batch({"v": column})
    return sio.open(path)


def values_of(snap):
    return [plain(element["v"]) for element in snap]


def assert_kept(path, column, expected):
    expected = plain(expected)
    assert values_of(write_batches(path / "batch", column)) == expected
    assert values_of(write_batches(path / "cut", column[1:], column[:0], column[:1])) == expected[1:] + expected[:1]
    assert values_of(sio.write(path / "element", [{"v": column}])) == [expected]
    assert plain(list(sio.write(path / "inside", [[{"v": column}], None]))) == [[{"v": expected}], None]
    for name, step in (("forward", 1), ("back", -1)):
        elements = [{"v": column[:1]}, {"v": column[1:]}][::step]
        assert values_of(sio.write(path / name, elements)) == [expected[:1], expected[1:]][::step]


@pytest.mark.parametrize(
    "column",
    [
        np.ma.masked_array([BIG, 2], [False, True]),
        np.ma.masked_array([[1, 2], [3, 4]], [[False, False], [True, False]]),
        np.ma.masked_array(["a", "b"], [True, False]),
        np.ma.masked_array([Decimal(1), object()], [False, True]),
    ],
    ids=lambda column: f"{column.dtype}{column.shape}",
)
def test_masked_arrays(path, column):
    assert_kept(path, column, column.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("values", NESTED, ids=str)
@pytest.mark.parametrize("library", ["pyarrow", "chunks", "polars", "pandas", "pandas objects"])
def test_gaps_lists_and_structs(path, library, values):
    pa, pd, pl = need("pyarrow"), need("pandas"), need("polars")
    array = pa.array(values)
    column = {
        "pyarrow": lambda: array,
        "chunks": lambda: pa.chunked_array([array[:1], array[:0], array[1:]]),
        "polars": lambda: pl.from_arrow(array),
        "pandas": lambda: pd.Series(pd.arrays.ArrowExtensionArray(array)),
        "pandas objects": lambda: pd.Series(values, dtype=object),
    }[library]()
    assert_kept(path, column, values)


ARROWS_OWN = [
    lambda pa: pa.array(["DE", None, "FR"]).dictionary_encode(),
    lambda pa: pa.array([BIG, None]).dictionary_encode(null_encoding="encode"),
    lambda pa: pa.RunEndEncodedArray.from_arrays([1, 2], [BIG, None]),
    lambda pa: pa.array(["a", None, "b"], pa.string_view()),
    lambda pa: pa.array([{"a": "x"}, None, {"a": None}], pa.struct({"a": pa.string_view()})),
    lambda pa: pa.array([[BIG, None], None, [1]], pa.list_view(pa.int64())),
    lambda pa: pa.array([[1, 2], None, [3, None]], pa.list_(pa.int8(), 2)),
    lambda pa: pa.array([[("a", 1)], None, [], [("b", None), ("b", 2)]], pa.map_(pa.string(), pa.int8())),
    lambda pa: pa.array([UUID(int=1).bytes, None], pa.uuid()),
    lambda pa: pa.array([UUID(int=1).bytes, UUID(int=0).bytes], pa.uuid()),
    lambda pa: pa.array([{}, None]),
    lambda pa: pa.array([{}, {}]),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", ARROWS_OWN)
def test_arrows_own_layouts(path, make):
    column = make(need("pyarrow"))
    assert_kept(path, column, column.to_pylist())


@pytest.mark.slow
def test_arrows_tensors_keep_their_axes(path):
    tensors, make = np.arange(48).reshape(2, 2, 3, 4), need("pyarrow").FixedShapeTensorArray.from_numpy_ndarray
    assert_kept(path, make(tensors), tensors)
    with pytest.raises(sio.SpecError, match="permuted"):
        write_batches(path / "permuted", make(tensors.transpose(0, 2, 3, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda pd: pd.Series([BIG, None], dtype="Int64"), [BIG, None]),
        (lambda pd: pd.Index([None, 1.5], dtype="Float64"), [None, 1.5]),
        (lambda pd: pd.array([True, None]), [True, None]),
        (lambda pd: pd.Series(["a", None]), ["a", None]),
        (lambda pd: pd.Series(["a", np.nan], dtype=object), ["a", None]),
        (lambda pd: pd.Categorical.from_codes([0, -1], [BIG]), [BIG, None]),
        (lambda pd: pd.arrays.SparseArray(np.array([BIG, None]), dtype=pd.SparseDtype(object)), [BIG, None]),
        (lambda pd: pd.Series([ZONED, None]), [ZONED, "NaT"]),
        (lambda pd: pd.Series([NOON.date(), None]), [NOON.date(), None]),
    ],
)
def test_pandas_own_gaps(path, make, expected):
    assert_kept(path, make(need("pandas")), expected)


@pytest.mark.slow
def test_polars_own_gaps(path):
    pl = need("polars")
    for name, values, dtype in [
        ("array", [[BIG, None], None], pl.Array(pl.Int64, 2)),
        ("structs", [[{"a": 1}], [None]], pl.Array(pl.Struct({"a": pl.Int8}), 1)),
        ("category", ["a", None], pl.Categorical),
    ]:
        assert_kept(path / name, pl.Series(values, dtype=dtype), values)


def short_integers(library):
    if library == "numpy":
        return np.ma.masked_array([1, 2], [True, False], np.int16)
    module = need(library)
    return {
        "pyarrow": lambda: module.array([None, 2], "int16"),
        "pandas": lambda: module.array([None, 2], "Int16"),
        "polars": lambda: module.Series([None, 2], dtype=module.Int16),
    }[library]()


LIBRARIES = [pytest.param(name, marks=pytest.mark.slow) for name in ("pyarrow", "pandas", "polars")]


@pytest.mark.parametrize("library", ["numpy", *LIBRARIES])
def test_the_dtype_is_kept_with_no_loop_over_the_rows(path, library, monkeypatch):
    column, spec = short_integers(library), sio.NullableSpec(sio.TensorSpec((), "int16"))
    assert sio.write(path / "element", [column]).spec == sio.ListSpec(spec)
    monkeypatch.delattr(inference.TypeInferrer, "rows")
    assert write_batches(path / "batch", column).spec == {"v": spec}


@pytest.mark.parametrize("library", ["numpy", *LIBRARIES])
def test_without_widen_gaps_need_a_spec(path, library):
    column = short_integers(library)
    for before in ([], [np.ones(1, np.int16)]):
        with pytest.raises(sio.SpecError, match="widen=True"):
            write_batches(path, *before, column, widen=False)
    with pytest.raises(sio.SpecError, match="widen=True"):
        sio.write(path, [column], widen=False)
    hints = {"v": sio.NullableSpec(sio.TensorSpec((), "int8"))}
    assert values_of(write_batches(path, column, widen=False, hints=hints)) == [None, 2]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda time: time, lambda time: [time], lambda time: {"at": time}])
@pytest.mark.parametrize(("library", "maker"), [("pyarrow", "array"), ("pandas", "Series"), ("polars", "Series")])
def test_columns_with_and_without_a_zone_do_not_mix(path, library, maker, wrap):
    make = getattr(need(library), maker)
    zoned, naive = make([wrap(ZONED)]), make([wrap(NOON)])
    assert values_of(write_batches(path / "same", zoned, [wrap(ZONED)])) == [plain(wrap(ZONED))] * 2
    for pair in ([zoned, naive], [naive, zoned], [zoned, [wrap(NOON)]], [[wrap(NOON)], zoned]):
        with pytest.raises(sio.SpecError, match="time zone"):
            write_batches(path / "mixed", *pair)
        with pytest.raises(sio.SpecError, match="time zone"):
            sio.write(path / "mixed", pair)


@pytest.mark.slow
@pytest.mark.parametrize(("library", "maker"), [("pyarrow", "array"), ("pandas", "Series"), ("polars", "Series")])
def test_times_of_day_are_refused_with_advice(path, library, maker):
    column = getattr(need(library), maker)([NOON.time(), None])
    with pytest.raises(sio.SpecError, match=r"'v'.*since midnight"):
        write_batches(path, column)
    with pytest.raises(sio.SpecError, match=r"'v'.*since midnight"):
        sio.write(path, [{"v": column}])
