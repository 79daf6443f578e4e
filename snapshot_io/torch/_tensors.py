"""From a batch of numpy arrays to a batch of tensors."""

from typing import Any

import numpy as np
import torch

from snapshot_io._types import dtypes, nests
from snapshot_io._types.batches import ListBatch, Nullable
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import Array
from snapshot_io.torch._records import TensorList, TensorNullable, with_lists
from snapshot_io.torch._varlen import TensorVarLen


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind in "mM":
        return torch.from_numpy(array.view(np.int64))
    name = dtypes.name_of(array.dtype)
    if dtypes.is_ml_dtype(array.dtype) and "int" not in name and hasattr(torch, name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(dtypes.in_numpy_dtype(array))


def _convert(path: nests.Path, field: Any) -> Any:
    if isinstance(field, np.ndarray) and field.dtype != object:
        return _tensor(field)
    if isinstance(field, VarLen) and field.values.dtype != object:
        return TensorVarLen(_tensor(field.values), field.shapes, field.offsets)
    if isinstance(field, Nullable):
        return TensorNullable(*nests.map_leaves(_convert, (field.values, field.valid, field.absent)))
    if isinstance(field, ListBatch):
        return TensorList(nests.map_leaves(_convert, field.values), field.row_splits)
    return field


def to_tensors(batch: Any) -> Any:
    return with_lists(nests.map_leaves(_convert, batch))
