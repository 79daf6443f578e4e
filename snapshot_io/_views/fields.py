"""One field of a view, named by a user."""

import operator
from typing import Any

import numpy as np

from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk
from snapshot_io._types.containers import is_bool
from snapshot_io._types.dtypes import Array
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.nullable import IS_PRESENT, NullableType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.widening import without_gaps
from snapshot_io._views.view import View


def path_of(field: Any) -> nests.Path:
    """Raises TypeError unless `field` is a key, a position or a tuple of them."""
    path = field if isinstance(field, tuple) else (field,)
    if any(map(is_bool, path)):
        raise TypeError("a bool is no position")
    return tuple(key if isinstance(key, str) else operator.index(key) for key in path)


class OneField:
    """`view` shows only that field, and `inner` is its type where it has a value. `argument` is for messages."""

    def __init__(self, view: View, field: Any, argument: str) -> None:
        try:
            path = path_of(field)
        except TypeError:
            raise TypeError(f"{argument} must name one field, as 'id' or ('meta', 'id') do, not {field!r}") from None
        self.view = view.projected(view.projection.select([path]))
        self.view.projection.refuse_opaque_fields()
        self.path = view.projection.resolved([path])[0]
        self.inner: FieldType = without_gaps(self.view.projection.schema.root)
        self._depth = 0
        while self._depth < len(self.path) and isinstance(self.inner, RecordType):
            self.inner = without_gaps(self.inner.fields[0])
            self._depth += 1

    def values_in(self, chunk: Chunk) -> tuple[Any, Array]:
        """For a chunk of `view`: a batch of the values that are there, with no gaps, and which rows have them."""
        field, columns, rows = self.view.projection.schema.root, chunk.columns, np.arange(chunk.size)
        for depth in range(self._depth + 1):
            if isinstance(field, NullableType):
                states, columns, _ = field.unwrapped(columns)
                field, rows = field.inner, rows[states == IS_PRESENT]
            if depth < self._depth:
                assert isinstance(field, RecordType)
                (field,) = field.fields
        return field.batch(columns), rows
