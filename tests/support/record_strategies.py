"""Hypothesis strategies for untidy records, of which some can be joined in one snapshot and some can't.

A maker is a function of no arguments that gives values of roughly one type.
"""

import datetime
import decimal
import math
import uuid

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import snapshot_io as sio
from tests.support.strategies import PLAIN

NUMBER_DTYPES = [*map(np.dtype, PLAIN.split()), np.dtype(ml_dtypes.bfloat16)]
_ZONE = datetime.timezone(datetime.timedelta(hours=2))
_SMALL = [0, 1, 2, -1, 300, 2**24 + 1]
_LARGE = [sign * 2**power + step for power in (53, 63, 64) for step in (-1, 0, 1) for sign in (1, 1, -1)]
_FLOATS = [0.0, -0.0, 1.0, -3.0, 0.5, 0.1, 2.0**53, 2.0**63, 1e300, math.nan, math.inf]
_DAYS = [datetime.date(2024, 2, 29), datetime.date(1, 1, 1), datetime.date(1970, 1, 1)]
_NAIVE = [datetime.datetime(2024, 2, 29), datetime.datetime(2001, 2, 3, 4, 5, 6, 7), datetime.datetime(9999, 1, 1)]
_UNITS = ["Y", "M", "D", "h", "s", "ms", "us", "ns"]

# The values of one family can mostly share a field.
_FAMILIES = {
    "numbers": [
        [False, True],
        _SMALL,
        _SMALL,
        _FLOATS,
        [1.0, 2.0, -0.0],
        _LARGE,
        [1 + 0j, 0.5j],
        *([dtype.type(0), dtype.type(1), dtype.type(100)] for dtype in NUMBER_DTYPES[::3]),
        [dtype.type(number) for dtype in NUMBER_DTYPES for number in (1, 7)],
        [np.uint64(2**64 - 1), np.int64(-(2**63)), np.float32(0.1), np.float16(0.5), np.int8(-128)],
    ],
    "text": [["", "a", "é漢\0", "1"], [np.str_("b"), "c"]],
    "bytes": [[b"", b"a", b"\xff\0"]],
    "naive times": [
        _DAYS,
        _NAIVE,
        [np.datetime64(n, unit) for n in (0, 50) for unit in _UNITS],
        [np.datetime64("NaT")],
    ],
    "zoned times": [[time.replace(tzinfo=_ZONE) for time in _NAIVE], [np.datetime64(7, "ns"), np.datetime64(7, "s")]],
    "spans": [
        [datetime.timedelta(0), datetime.timedelta(days=200_000), datetime.timedelta(microseconds=-1)],
        [np.timedelta64(n, unit) for n in (0, 5) for unit in _UNITS[2:]],
    ],
    "months": [[np.timedelta64(n, unit) for n in (1, 24) for unit in _UNITS[:2]]],
    "decimals": [list(map(decimal.Decimal, ["0", "1.50", "-1E+30"]))],
    "uuids": [[uuid.UUID(int=0), uuid.UUID(int=2**127 + 256)]],
}
_EMPTY_DTYPES = [*NUMBER_DTYPES, str, bytes, object, "datetime64[s]", "timedelta64[ms]"]


def _scalars(random):
    family = _FAMILIES[random.choice([*_FAMILIES, *["numbers"] * 10, "text"])]
    groups = [random.choice(family) for _ in range(random.randint(1, 3))]
    return lambda: random.choice(random.choice(groups))


def _nested(make, shape):
    return [_nested(make, shape[1:]) for _ in range(shape[0])] if shape else make()


def _array_of(scalar, shape):
    if isinstance(scalar, str | bytes | decimal.Decimal | uuid.UUID):
        return np.full(shape, scalar, object) if shape else None
    is_numpys = isinstance(scalar, np.generic | float | complex) or (isinstance(scalar, int) and abs(scalar) < 2**63)
    return np.full(shape, scalar) if is_numpys else None


def _arrays(random):
    """Arrays and the lists that make one, with dimensions and sometimes ranks that vary."""
    scalars = _scalars(random)
    ranks = random.choice([[1], [1], [1], [2], [2], [3], [1, 2], [0, 1], [0, 2]])
    sizes = [random.choice([[2], [1], [0, 1, 2], [1, 2]]) for _ in range(3)]
    share_of_lists = random.choice([0, 0.5, 1])

    def make():
        shape = [random.choice(choices) for choices in sizes[: random.choice(ranks)]]
        array = None if random.random() < share_of_lists else _array_of(scalars(), shape)
        return _nested(scalars, shape) if array is None else array

    return make


def _empty(random):
    if random.random() < 0.6:
        return random.choice([[], [], [], [[]], [[], []]])
    return np.empty(random.choice([(0,), (0,), (0, 2), (0, 3), (2, 0), (0, 1, 2)]), random.choice(_EMPTY_DTYPES))


def _composites(random):
    scalars, is_ragged = _scalars(random), random.random() < 0.5
    inner_shapes = random.choice([[()], [()], [(2,)], [(1,), (2,)], [(), (2,)]])
    ranks = random.choice([[1], [2], [1, 2]])

    def make():
        count = random.randint(0, 2)
        shape = (count, *random.choice(inner_shapes)) if is_ragged else (count,)
        values = _array_of(scalars(), shape)
        values = np.zeros(shape, np.int8) if values is None else values
        if is_ragged:
            splits = random.choice([[0, count], [0, 0, count]])
            return sio.Ragged(values, np.array(splits, random.choice([np.int64, np.int64, np.int32])))
        rank = random.choice(ranks)
        return sio.Sparse(np.arange(count).repeat(rank).reshape(count, rank), values, [random.randint(2, 3)] * rank)

    return make


def _dicts(random, depth):
    makers = {key: _maker(random, depth - 1) for key in random.sample("abcd", random.choice([0, 1, 1, 2, 2, 3]))}
    absence = {key: random.choice([0, 0, 0.3, 0.8]) for key in makers}
    return lambda: {key: make() for key, make in makers.items() if random.random() >= absence[key]}


def _tuples(random, depth):
    makers = [_maker(random, depth - 1) for _ in range(random.choice([0, 1, 2, 2, 2]))]
    return lambda: tuple(make() for make in makers)


def _lists(random, depth):
    make = _maker(random, depth - 1)
    return lambda: [make() for _ in range(random.randint(0, 3))]


def _maker(random, depth):
    kinds = [_scalars, _scalars, _scalars, _arrays, _arrays, _arrays, _composites]
    if depth > 0 and random.random() < 0.75:
        kind = random.choice([_dicts, _dicts, _lists, _lists, _lists, _tuples])
        usual = kind(random, depth)
    else:
        kind = random.choice(kinds)
        usual = kind(random)
    nones = random.choice([0, 0, 0, 0.2, 0.7])
    empties = random.choice([0, 0.3]) if kind in (_arrays, _lists) else 0
    stranger = _maker(random, depth - 1) if random.random() < 0.06 else None

    def make():
        if random.random() < nones:
            return None
        if random.random() < empties:
            return _empty(random)
        return stranger() if stranger and random.random() < 0.3 else usual()

    return make


def random_records(random):
    depth = random.randint(0, 4)
    make = _dicts(random, depth) if random.random() < 0.3 else _maker(random, depth)
    return [make() for _ in range(random.randint(1, 7))]


def random_cuts(random, elements):
    """The elements in runs, of which some may be empty."""
    cuts = sorted(random.randint(0, len(elements)) for _ in range(random.randint(1, 3)))
    return [elements[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(elements)], strict=True)]


randoms = st.randoms(use_true_random=True)
