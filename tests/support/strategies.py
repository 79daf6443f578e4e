"""Hypothesis strategies for whole data sets."""

import collections
import math

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import snapshot_io as sio

Pair = collections.namedtuple("Pair", "second first")

PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
ML = "bfloat16 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz"
ML += " float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn"
COMMON = [*map(np.dtype, PLAIN.split()), np.dtype(ml_dtypes.bfloat16), bytes, str]
TENSORFLOW = COMMON + [np.dtype(getattr(ml_dtypes, name)) for name in ML.split()]
ALL = TENSORFLOW + [np.dtype("datetime64[ns]"), np.dtype("timedelta64[D]")]


def random_array(random, dtype, shape):
    count = math.prod(shape)
    if dtype in (bytes, str):
        array = np.empty(count, object)
        pieces = ["", "a", "\0", "é漢", "x" * 200]
        texts = ["".join(pieces[i] for i in random.integers(5, size=random.integers(3))) for _ in range(count)]
        array[:] = texts if dtype is str else [text.encode() + b"\xff\0"[: random.integers(3)] for text in texts]
    else:
        # Random bits include NaNs of every payload; few bits make data that compresses.
        top = (
            2
            if dtype.kind == "b"
            else 4
            if (dtype.name[-1] in "24" and dtype.itemsize == 1) or "float4" in dtype.name
            else random.choice([3, 256])
        )
        array = random.integers(0, top, count * dtype.itemsize, np.uint8).view(dtype)
    return array.reshape(shape)


def _sizes(random, shape):
    return tuple(int(random.integers(4)) if size is None else size for size in shape)


def random_value(random, spec, dtype):
    if isinstance(spec, sio.TensorSpec):
        return random_array(random, dtype, _sizes(random, spec.shape))[()]
    if isinstance(spec, sio.SparseSpec):
        shape = _sizes(random, spec.shape)
        indices = np.argwhere(random.random(shape) < 0.4)
        return sio.Sparse(indices, random_array(random, dtype, (len(indices),)), np.array(shape))
    rows, levels = int(random.integers(4)), []
    for _ in range(spec.ragged_rank):
        levels.append(np.cumsum([0, *random.integers(3, size=rows)]).astype(spec.row_splits_dtype))
        rows = int(levels[-1][-1])
    value = random_array(random, dtype, (rows, *_sizes(random, spec.shape[spec.ragged_rank + 1 :])))
    for splits in reversed(levels):
        value = sio.Ragged(value, splits)
    return value


@st.composite
def leaf_specs(draw, dtypes):
    dtype = draw(st.sampled_from(dtypes))
    size = st.sampled_from([None, None, 0, 1, 2, 3])
    kind = draw(st.sampled_from(["tensor", "tensor", "tensor", "long", "ragged", "sparse"]))
    if kind == "long":
        return sio.TensorSpec([draw(st.sampled_from([70, 300] if dtype in (bytes, str) else [70, 9000]))], dtype)
    if kind == "tensor":
        return sio.TensorSpec(draw(st.lists(size, max_size=3)), dtype)
    if kind == "sparse":
        return sio.SparseSpec(draw(st.lists(size, min_size=1, max_size=3)), dtype)
    rank = draw(st.integers(1, 2))
    return sio.RaggedSpec(
        [None] * (rank + 1) + draw(st.lists(size, max_size=1)), dtype, rank, draw(st.sampled_from(["int32", "int64"]))
    )


def specs(dtypes):
    def containers(children):
        maybe = st.one_of(children, children, children, st.none())
        return st.one_of(
            st.builds(
                lambda first, rest: rest | {"k": first},
                children,
                st.dictionaries(st.text("abZ/é", max_size=2), maybe, max_size=2),
            ),
            st.builds(lambda first, rest: (first, *rest), children, st.lists(maybe, max_size=2)),
            st.builds(Pair, children, maybe),
        )

    return st.recursive(leaf_specs(dtypes), containers, max_leaves=5)


def random_element(random, spec):
    if isinstance(spec, dict):
        return {key: random_element(random, item) for key, item in spec.items()}
    if isinstance(spec, tuple):
        return getattr(spec, "_make", tuple)([random_element(random, item) for item in spec])
    return spec and random_value(random, spec, {"S": bytes, "U": str}.get(spec.dtype.kind, spec.dtype))


@st.composite
def datasets(draw, dtypes=ALL, min_size=0):
    """A spec, and elements that fit it."""
    spec, random = draw(specs(dtypes)), np.random.default_rng(draw(st.integers(0, 2**32)))
    return spec, [random_element(random, spec) for _ in range(draw(st.integers(min_size, 25)))]
