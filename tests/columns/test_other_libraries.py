"""The values of pandas, Arrow, polars and torch are stored exactly or refused."""

import datetime

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.doors import assert_exact, assert_refused
from tests.support.isolation import run_isolated
from tests.support.optional import need

BIG = 2**53 + 1
NOON = datetime.datetime(2020, 1, 1, 12)
NOON_AND_NAT = np.array([NOON, "NaT"], "M8[us]")
WITH_NAN = np.array([1.5, np.nan])
MIXED = {"id": [BIG], "x": [0.5]}


def arrow_backed(pd, make):
    return pd.Series(pd.arrays.ArrowExtensionArray(make(need("pyarrow"))))


def countries(pa):
    return pa.chunked_array([pa.array(["DE", None, "FR"]).dictionary_encode()])


def unused_null(pa):
    return pa.chunked_array([pa.DictionaryArray.from_arrays([0], pa.array([BIG, None]))])


# For each library: a function that makes a value, and the array that it gives or the words that refuse it.
CASES = {
    "pandas": [
        (lambda pd: pd.Series([NOON]).dt.tz_localize("UTC"), NOON_AND_NAT[:1]),
        (lambda pd: pd.DataFrame([[BIG, 0.5]]), "dict of its columns"),
        (
            lambda pd: pd.DataFrame({0: np.array(["2500"], "M8[s]"), 1: np.array([1], "M8[ns]")}),
            "dict of its columns|no array",
        ),
        (lambda pd: pd.Series(WITH_NAN), WITH_NAN),
        (lambda pd: pd.Series(WITH_NAN).array, WITH_NAN),
        (lambda pd: pd.Series(WITH_NAN, dtype="category"), WITH_NAN),
        (lambda pd: pd.arrays.SparseArray(WITH_NAN), WITH_NAN),
        (lambda pd: pd.Series(NOON_AND_NAT), NOON_AND_NAT),
        (lambda pd: pd.Series([BIG], dtype="Int64"), np.array([BIG])),
        (lambda pd: arrow_backed(pd, unused_null), np.array([BIG])),
        (lambda pd: pd.DataFrame([[1, 0.5]]), np.array([[1, 0.5]])),
    ],
    "pyarrow": [
        (lambda pa: pa.scalar(b"ab"), "as_py"),
        (lambda pa: pa.array(WITH_NAN), WITH_NAN),
        (lambda pa: pa.array([BIG, None])[:1], np.array([BIG])),
        (unused_null, np.array([BIG])),
        (lambda pa: pa.chunked_array([pa.array([NOON, None]).dictionary_encode()]), NOON_AND_NAT),
        (lambda pa: pa.array([NOON, None], pa.timestamp("us", "Europe/Paris")), NOON_AND_NAT),
    ],
    "polars": [
        (lambda pl: pl.Series([2**100], dtype=pl.Int128), "no array"),
        (lambda pl: pl.Series(["a\0", "b"]), np.array(["a\0", "b"], object)),
        (lambda pl: pl.Series(WITH_NAN), WITH_NAN),
        (lambda pl: pl.Series([NOON, None]), NOON_AND_NAT),
        (lambda pl: pl.Series([[BIG, 1]], dtype=pl.Array(pl.Int64, 2)), np.array([[BIG, 1]])),
    ],
    "torch": [
        (lambda torch: [torch.tensor(BIG), torch.tensor(0.5)], "exactly"),
        (lambda torch: torch.quantize_per_tensor(torch.ones(1), 0.1, 0, torch.quint8), "dequantize"),
        (lambda torch: torch.tensor([1 + 2j]).conj(), np.array([1 - 2j], np.complex64)),
        (lambda torch: torch.tensor([1 + 2j]).conj().imag, np.array([-2], np.float32)),
        (lambda torch: torch.ones(1, requires_grad=True), np.ones(1, np.float32)),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(("library", "number"), [(name, n) for name, cases in CASES.items() for n in range(len(cases))])
def test_exact_or_refused(path, library, number):
    make, expected = CASES[library][number]
    value = make(need(library))
    if isinstance(expected, str):
        assert_refused(path, value, expected)
    else:
        assert_exact(path, value, expected)


@pytest.mark.slow
def test_a_lazy_frame_is_not_taken_for_its_columns(path):
    table = need("polars").LazyFrame({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(TypeError, match="Pass its rows"):
        sio.write(path, table)
    with sio.begin(path) as transaction:
        for batched in (False, True):
            with pytest.raises(TypeError, match="Pass its rows"):
                transaction.write_part(table, batched=batched)
        transaction.commit([])


@pytest.mark.slow
def test_a_series_still_gives_its_values_as_elements(path):
    assert list(sio.write(path, need("pandas").Series([BIG, 1], index=["a", "b"]))) == [BIG, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "make", "words"),
    [
        ("pandas", lambda pd: pd.DataFrame(MIXED), "dict of its columns"),
        ("pandas", lambda pd: pd.DataFrame({"x": pd.array([1.5, None], "Float64")}), "'x' with missing values"),
        ("pyarrow", lambda pa: pa.table({"country": countries(pa)}), "missing values"),
        ("pyarrow", lambda pa: pa.table(MIXED), "dict of its columns"),
        ("pyarrow", lambda pa: pa.record_batch(MIXED), "dict of its columns"),
        ("polars", lambda pl: pl.DataFrame(MIXED), "dict of its columns"),
        ("polars", lambda pl: pl.DataFrame({"id": [1], "at": [NOON]}), "dict of its columns"),
    ],
)
def test_a_table_is_no_matrix_if_that_would_change_a_value(path, library, make, words):
    with pytest.raises(sio.SpecError, match=words):
        sio.write(path, [{"m": make(need(library))}], hints={"m": sio.TensorSpec(None, "float64")})


@pytest.mark.slow
def test_rays_blocks():
    need("ray.data")
    run_isolated("pytest", "-q", "tests/columns/ray_block_cases.py")
