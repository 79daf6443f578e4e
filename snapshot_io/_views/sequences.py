"""Fields whose values are sequences of steps along their first axis, and the lengths of those."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from snapshot_io._base.errors import SpecError
from snapshot_io._base.limits import GIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns import nests
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import BYTES, INT64, STR, Array
from snapshot_io._formats.table import joined_shapes
from snapshot_io._schema.kinds import UNKNOWN, ListType, RaggedType, TensorType
from snapshot_io._views.view import OneField, View

# The lengths of so many elements are asked for at once, or those of so many bytes, whose headers then are a few MB.
_MOST_AT_ONCE = 1 << 16
_MEASURED_BYTES = 2 * GIB


class SequenceField(OneField):
    """A field that may hold sequences. One that is None or absent counts as empty. Positions are those in storage."""

    def __init__(self, view: View, field: Any) -> None:
        super().__init__(view, field, "field")
        self.name = nests.field_name(self.path)
        if self.is_in_a_list:
            raise SpecError(
                f"The {self.name} lies inside a list. Name that list, and pick from its items with select()"
            )
        inner, columns = self.inner, self.view.projection.columns
        self.has_gaps = len(columns) > len(inner.columns)
        # The table's columns for `inner`, which are its pools if there are gaps.
        self.columns = columns[len(columns) - len(inner.pools if self.has_gaps else inner.columns) :]
        self.has_steps = isinstance(inner, TensorType | ListType) and inner.item_type() is not None
        shape: Any = inner.spec.shape if isinstance(inner, TensorType) else None
        # The items in each step of an array, where that is one number.
        self.width: int | None = math.prod(shape[1:]) if shape and all(shape[1:]) else None
        self.common_length: int | None = shape[0] if shape and not self.has_gaps else None

    def item_counts(self, positions: Array, column: int) -> Array:
        return np.asarray(np.abs(self.view.table.shapes(positions, column)).prod(axis=1))

    def vectors(self, positions: Array, column: int) -> VarLen:
        """All the items of a small column, such as a pool of dimensions."""
        counts = self.item_counts(positions, column)
        return VarLen(self.view.table.read_items(positions, column, np.zeros_like(counts), counts), counts[:, None])

    def shapes(self, positions: Array) -> Array:
        """Those of an array field, padded with -1."""
        shapes = self.view.table.shapes(positions, self.columns[-1])
        if not self.has_gaps:
            return shapes
        # Arrays that were stored before the field had gaps still have their axes. The others are in pools.
        has_axes = (shapes[:, 1:] >= 0).any(axis=1)
        parts = [(np.flatnonzero(has_axes), shapes[has_axes])]
        if len(pooled := np.flatnonzero(~has_axes)):
            parts.append((pooled, self.vectors(positions[pooled], self.columns[-2]).to_padded(-1)))
        return joined_shapes(parts)

    def lengths(self, positions: Array) -> Array:
        if self.common_length is not None:
            return np.full(len(positions), self.common_length, INT64)
        if self.width is not None:
            return self.item_counts(positions, self.columns[-1]) // self.width
        if isinstance(self.inner, ListType):
            return self.inner.counts(self.vectors(positions, self.columns[0]).to_padded(0, length=1)[:, 0])
        if isinstance(self.inner, RaggedType):
            return np.asarray(np.maximum(self.item_counts(positions, self.columns[self.has_gaps]) - 1, 0))
        if not self.has_steps:
            return self.view.table.shapes(positions, self.columns[-1], in_bytes=True)[:, 0]
        return np.asarray(self.shapes(positions)[:, :1].max(axis=1, initial=0))


def common_lengths(fields: Sequence[SequenceField]) -> Iterator[Array]:
    """The length that some fields of a view have in each element, a few at a time. Raises ValueError if it differs."""
    first, *others = fields
    order = first.view.order
    step = max(1, min(_MOST_AT_ONCE, int(_MEASURED_BYTES / (order.element_bytes + 1))))

    def lengths_from(start: int) -> Array:
        positions = order.locate(np.arange(start, min(start + step, order.length)))
        lengths = first.lengths(positions)
        for other in others:
            for row in np.flatnonzero((own := other.lengths(positions)) != lengths)[:1]:
                raise ValueError(
                    f"In element {start + row}, {first.name} has the length {lengths[row]} but {other.name} has "
                    f"{own[row]}, where None counts as 0. They have to be equal. Find such elements with lengths(), "
                    "and leave them out with snap[mask]"
                )
        return lengths

    tasks = (partial(lengths_from, start) for start in range(0, order.length, step))
    return run_ahead(tasks, first.view.table.costs.parallel_reads)


def lengths_of(view: View, name: Any) -> Array:
    field = SequenceField(view, name)
    if field.inner is UNKNOWN:
        return np.zeros(view.length(), INT64)  # It is always None.
    scalars = field.inner.spec.dtype if isinstance(field.inner, TensorType) and field.inner.spec.shape == () else None
    if not field.has_steps and not isinstance(field.inner, RaggedType) and scalars not in (STR, BYTES):
        raise SpecError(
            f"lengths() needs lists, strings or arrays that have a first axis, but {field.name} is {field.inner.spec}"
        )
    parts = _characters(field) if scalars == STR else common_lengths([field])
    return np.concatenate([np.empty(0, INT64), *parts])


def _characters(field: SequenceField) -> Iterator[Array]:
    """Text has to be read, since its stored lengths count bytes."""
    with closing(field.view.chunks()) as chunks:
        for chunk in chunks:
            (texts, rows), lengths = field.values_in(chunk), np.zeros(chunk.size, INT64)
            lengths[rows] = list(map(len, texts))
            yield lengths
