"""One field of a batch that is written."""

from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.casting import describe
from snapshot_io._types.coercion import to_array
from snapshot_io._types.containers import Ragged, VarLen
from snapshot_io._types.field_type import CompositeBatch, FieldType, infer_type, says_no_dtype


def as_rows(value: Any) -> Any:
    """A field of a batch as something with `len` whose items are the elements' values."""
    if isinstance(value, VarLen | Ragged | CompositeBatch | list):
        return value
    array = value if type(value) is np.ndarray else to_array(value)[0]
    if not array.ndim:
        raise Misfit(f"expected a batch, which has a leading axis, got {describe(value)}. For one element use write()")
    return array


def infer_batch_type(rows: Any) -> FieldType:
    return infer_type(next((row for row in rows if not says_no_dtype(row)), rows[0]))
