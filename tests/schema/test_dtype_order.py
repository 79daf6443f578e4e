"""A field's dtype and the signs of its zeros depend on its values, and never on their order or on how they arrive."""

import itertools
import json
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io._schema.statistics import ValueStatistics
from tests.support import record_laws
from tests.support.record_model import plains
from tests.support.record_strategies import NUMBER_DTYPES, random_cuts, randoms

PYTHON_NUMBERS = [True, 0, 1, -3, 2**53 + 1, 2**63, 0.0, -0.0, 2.0, 0.5]
NUMPY_NUMBERS = [np.float32(-0.0), np.complex64(complex(1, -0.0)), *(dtype.type(1) for dtype in NUMBER_DTYPES)]
PLACES = {
    "bare": lambda number: number,
    "record": lambda number: {"a": number, "b": "text"},
    "list": lambda number: [number, number],
    "array": lambda number: np.array([number]),
    "list with a gap": lambda number: [number, None],
    "list of records": lambda number: [{"a": number}, {}],
    "ragged": lambda number: sio.Ragged(np.array([number]), [0, 1]),
}
WAYS = [record_laws.at_once, *record_laws.ONE_AFTER_ANOTHER, *record_laws.SIDE_BY_SIDE]


def in_columns(path, runs):
    with sio.Writer(path, threads=1) as writer:
        for number in itertools.chain(*runs):
            writer.write_batch(np.array([number]))
    return writer.close()


@pytest.mark.slow
@settings(max_examples=60)
@given(
    numbers=st.lists(st.sampled_from(PYTHON_NUMBERS) | st.sampled_from(NUMPY_NUMBERS), min_size=2, max_size=4),
    place=st.sampled_from(list(PLACES)),
    random=randoms,
)
def test_any_order_and_any_way_give_one_result(tmp_path_factory, numbers, place, random):
    folder, elements = tmp_path_factory.mktemp("order"), list(map(PLACES[place], numbers))
    first = record_laws.written(record_laws.at_once, folder, [elements])
    for way in [record_laws.at_once, random.choice(WAYS), *([in_columns] if place == "bare" else [])]:
        others = random.sample(elements, len(elements))
        snap = record_laws.written(way, folder, random_cuts(random, others))
        assert (snap is None) == (first is None)
        if snap is not None:
            assert snap.spec == first.spec
            assert plains(snap) == plains(others)


def test_joining_three_dtypes_is_associative():
    seen = [ValueStatistics.unobserved(dtype).all_observed() for dtype in (*NUMBER_DTYPES, np.dtype(ml_dtypes.uint4))]
    for three in itertools.combinations_with_replacement(seen, 3):
        assert len({a.joined(b).joined(c) for a, b, c in itertools.permutations(three)}) == 1, three


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2.0], "float64"),
        ([True, 1], "int64"),
        ([np.int32(1), 1], "int64"),
        ([np.float32(1), 0.5], "float64"),
        ([np.float32(1), 1], "float64"),
        ([np.zeros(2, np.uint8), np.ones(2, np.float32)], "float32"),
        ([np.int16(1), np.uint16(1), np.float32(1)], "float64"),
        ([np.zeros(2, np.int32), np.zeros(2, np.int32), [1, 2]], "int64"),
        ([np.zeros(2, np.float32), np.zeros(2, np.float32), [0.5, 2.0]], "float64"),
        ([2**53 + 1, 2.0], "int64"),
        ([np.empty(0, np.uint8), np.empty(0, np.float32), []], "float32"),
        ([np.datetime64("2024-01-01"), np.datetime64(0, "ms")], "datetime64[ms]"),
    ],
)
def test_the_common_dtype(tmp_path, values, dtype):
    for order, way in itertools.product(itertools.permutations(values), [record_laws.at_once, record_laws.in_appends]):
        snap = record_laws.written(way, tmp_path, [[value] for value in order])
        assert snap.spec.dtype == dtype
        assert plains(snap) == plains(order)


@pytest.mark.parametrize("numbers", list(itertools.permutations([1, -0.0, 2])))
def test_an_import_keeps_the_sign_of_zero(tmp_path, numbers):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"a": n, "b": [n, 1]}) + "\n" for n in numbers))
    for element, number in zip(sio.convert(tmp_path / "a.jsonl", tmp_path / "a"), numbers, strict=True):
        assert math.copysign(1, element["a"]) == math.copysign(1, element["b"][0]) == math.copysign(1, number)


@pytest.mark.parametrize(
    ("elements", "options"),
    [([2**53 + 1, -0.0], {}), ([[1], [2**53 + 1, -0.0]], {}), ([1, -0.0], {"widen": False})],
)
def test_integers_that_must_stay_refuse_a_negative_zero(path, elements, options):
    with pytest.raises(sio.SpecError, match="Element 1"):
        sio.write(path, elements, **options)


def test_a_dtype_that_is_given_or_may_not_widen_takes_what_it_holds(tmp_path):
    spec, numbers = sio.TensorSpec((), "uint8"), [np.uint8(1), 2, 3.0, True]
    assert list(sio.write(tmp_path / "a", [*numbers, -0.0], spec=spec)) == [*numbers, 0]
    assert sio.write(tmp_path / "a", numbers, mode="append").spec == spec
    assert sio.write(tmp_path / "b", [{"n": n} for n in numbers], hints={"n": spec}).spec == {"n": spec}
    assert sio.write(tmp_path / "c", numbers, widen=False).spec == spec
