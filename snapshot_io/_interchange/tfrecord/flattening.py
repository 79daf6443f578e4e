"""From fields of any structure to the flat features of an Example.

A feature is named by the keys that lead to its field, and has all of that field's values in one element, end to end.
What it takes to put those back in shape goes into further features: `shape`, `lengths` and `valid`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snapshot_io._errors import Problem, UnsupportedError
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Column, as_varlen, object_array, with_values
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import INT64, STR, Array, DType
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.json import JsonType
from snapshot_io._types.kinds.list import ListType
from snapshot_io._types.kinds.nullable import IS_PRESENT, NullableType
from snapshot_io._types.kinds.ragged import RaggedType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.kinds.sparse import SparseType
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._types.specs import TensorSpec, is_fixed

_Keys = tuple[str, ...]


class Flat(NamedTuple):
    """One feature of some rows. Each row has `counts` of the values, or lacks the feature if it isn't `present`."""

    name: str
    dtype: DType
    values: Array
    counts: Array
    present: Array


def flattened(field: FieldType, columns: Sequence[Column], keys: _Keys = (), depth: int = 0) -> Iterator[Flat]:
    """`depth` counts the lists around the field. The names depend only on the type."""
    if isinstance(field, RecordType):
        for key, (member, own) in zip(field.keys, field.by_field(columns), strict=True):
            yield from flattened(member, own, (*keys, str(key)), depth)
    elif isinstance(field, NullableType):
        states, inner_columns, _ = field.unwrapped(columns)
        valid = states == IS_PRESENT
        if depth:
            yield _one_each(keys, "valid", depth, valid)
        for flat in flattened(field.inner, inner_columns, keys, depth):
            yield flat._replace(counts=spread(flat.counts, valid), present=spread(flat.present, valid))
    elif isinstance(field, ListType):
        lengths, inner_columns, _ = field.unwrapped(columns)
        if depth or not field.inner.columns:
            yield _one_each(keys, "lengths", depth, lengths)
        for flat in flattened(field.inner, inner_columns, keys, depth + 1):
            counts = np.diff(offsets_of(flat.counts)[offsets_of(lengths)])
            yield flat._replace(counts=counts, present=np.ones(len(counts), bool))
    elif isinstance(field, TensorType):
        arrays = as_varlen(field.batch(columns))
        if field.spec.dtype in dtypes.BOXES:
            texts = with_values(arrays, object_array(list(map(str, arrays.values))))
            yield from _arrays(keys, texts, TensorSpec(field.spec.shape, STR), depth)
        else:
            yield from _arrays(keys, arrays, field.spec, depth)
    else:
        for part, column, spec in zip(_names_of_columns(field, keys), columns, field.columns, strict=True):
            yield from _arrays((*keys, *part), column, spec, depth)


def spread(values: Array, valid: Array) -> Array:
    result = np.zeros(len(valid), values.dtype)
    result[valid] = values
    return result


def _name(keys: _Keys) -> str:
    return "/".join(keys) if keys else "value"


def _names_of_columns(field: FieldType, keys: _Keys) -> list[_Keys]:
    if isinstance(field, JsonType):
        return [()]
    if isinstance(field, SparseType):
        return [("indices",), ("values",), ("dense_shape",)]
    if isinstance(field, RaggedType):
        return [*((f"row_splits_{level}",) for level in range(field.spec.ragged_rank)), ("values",)]
    if field.spec is None:
        return []
    raise cannot_hold(_name(keys), field)


def cannot_hold(name: str, what: object) -> UnsupportedError:
    advice = "Leave it out with select(), or export to Parquet."
    command_advice = "Leave it out by naming the others with --field, or export to Parquet."
    return UnsupportedError(
        Problem(f"A TFRecord can't hold the field {name!r}, which is {what}.", advice, command_advice)
    )


def _one_each(keys: _Keys, word: str, depth: int, values: Array) -> Flat:
    name = _name((*keys, word if depth < 2 else f"{word}_{depth}"))
    return Flat(name, values.dtype, values, np.ones(len(values), INT64), np.ones(len(values), bool))


def _arrays(keys: _Keys, column: Column, spec: TensorSpec, depth: int) -> Iterator[Flat]:
    arrays = as_varlen(column)
    present = np.ones(len(arrays), bool)
    yield Flat(_name(keys), spec.dtype, arrays.values, np.diff(arrays.offsets), present)
    shape = spec.shape
    count_tells_shape = shape is not None and shape.count(None) < 2 and 0 not in shape and not depth
    if not count_tells_shape and not is_fixed(shape):
        is_axis = arrays.shapes >= 0
        ranks = is_axis.sum(axis=1)
        yield Flat(_name((*keys, "shape")), INT64, arrays.shapes[is_axis], ranks, present)
        if shape is None and depth:
            yield _one_each(keys, "rank", 0, ranks)
