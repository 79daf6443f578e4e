"""Batches of tensors, made from batches of numpy arrays or collated from elements of every kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.batches import ListBatch, Nullable
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import Array
from snapshot_io._ingest import collation
from snapshot_io._schema.schema import checked_hints
from snapshot_io.torch._batches import TensorList, TensorNullable, TensorVarLen, with_lists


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


def collate(elements: Sequence[Any], *, hints: Mapping[Any, Any] | None = None) -> Any:
    """Make one batch of tensors, like those of a `SnapshotDataset`, for `DataLoader(snap, collate_fn=collate)`.

    Elements that a DataLoader has fetched from a Snapshot keep its spec. Any others are batched as their own values
    suggest, so arrays that happen to be equally long become one tensor.

    Args:
        elements: A list of elements, with anything in them that `write` takes.
        hints: Specs for some fields, as in `write`, which then have the same type in every batch.

    Raises:
        SpecError: The elements have values that no one type holds.
        TypeError: `elements` is not a list.
        ValueError: It is empty.

    Example:
        >>> snap = sio.write("a.snap", [{"ids": [1, 2], "score": None}, {"ids": [3], "score": 0.5}])
        >>> (batch,) = torch.utils.data.DataLoader(snap, batch_size=2, collate_fn=collate)
        >>> batch["ids"].to_padded(0).tolist(), batch["score"].to_list()
        ([[1, 2], [3, 0]], [None, 0.5])
    """
    if not isinstance(elements, list | tuple):
        raise TypeError(
            f"collate takes a list of elements, not a {type(elements).__name__}. Give the DataLoader a batch_size, or "
            "no collate_fn if its dataset yields whole batches."
        )
    if not elements:
        raise ValueError("collate needs at least one element, to know the fields of the batch")
    originals = getattr(elements, "originals", None)
    return to_tensors(collation.collate(elements, checked_hints(hints), originals, "Element {} of the batch".format))
