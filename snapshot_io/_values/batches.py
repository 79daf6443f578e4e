"""Checking and copying one field of a batch that is written."""

from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._values.casting import describe
from snapshot_io._values.coercion import to_array
from snapshot_io._values.collectors import collector_for, infer_spec, says_no_dtype, wrong_shape
from snapshot_io._values.columns import Column, common_shape_of
from snapshot_io._values.containers import Ragged, VarLen
from snapshot_io._values.fields import CompositeBatch
from snapshot_io._values.specs import TensorSpec, ValueSpec, shape_fits


class RowMisfit(Misfit):
    """A Misfit in one element of a batch."""

    def __init__(self, error: Misfit, row: int) -> None:
        super().__init__(str(error))
        self.row = row


def as_rows(value: Any) -> Any:
    """A field of a batch as something with `len` whose items are the elements' values."""
    if isinstance(value, VarLen | Ragged | CompositeBatch | list):
        return value
    array = value if type(value) is np.ndarray else to_array(value)[0]
    if not array.ndim:
        raise Misfit(f"expected a batch, which has a leading axis, got {describe(value)}. For one element use write()")
    return array


def infer_batch_spec(rows: Any) -> ValueSpec:
    return infer_spec(next((row for row in rows if not says_no_dtype(row)), rows[0]))


def batch_columns(spec: ValueSpec, rows: Any, max_bytes: int) -> list[Column]:
    """A copy of `rows`, which isn't empty, as columns."""
    if isinstance(spec, TensorSpec) and isinstance(rows, np.ndarray | VarLen):
        try:
            return [_whole_column(spec, rows)]
        except Misfit:
            pass  # Row by row finds the element to name.
    collector = collector_for(spec, max_bytes)
    for number, row in enumerate(rows):
        try:
            collector.add(row)
        except Misfit as error:
            raise RowMisfit(error, number) from None
    return collector.drain()


def _whole_column(spec: TensorSpec, rows: Column) -> Column:
    shape = common_shape_of(rows)
    if spec.shape is not None and (shape is None or not shape_fits(shape, spec.shape)):
        raise wrong_shape(spec, shape)
    if not isinstance(rows, VarLen):
        return np.array(to_array(rows, spec.dtype)[0], order="C")
    column = VarLen(np.array(to_array(rows.values, spec.dtype)[0]), np.array(rows.shapes, np.int64))
    if column.values.shape != (column.offsets[-1],):
        raise Misfit("the VarLen's values don't match its shapes")
    return column
