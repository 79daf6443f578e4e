"""The sparse and ragged values of scipy, torch and TensorFlow as our own containers."""

from itertools import pairwise
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.coercion import to_array
from snapshot_io._types.containers import Ragged, Sparse, offsets_of
from snapshot_io._types.libraries import is_from


def as_sparse(value: Any) -> Sparse | None:
    """None if the value isn't sparse."""
    if isinstance(value, Sparse):
        return value
    try:
        if is_from("scipy.sparse", value, "sparray", "spmatrix"):
            entries = value.tocoo(copy=True)
            entries.sum_duplicates()  # That is what a repeated index means to scipy.
            coordinates = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
            return Sparse(np.column_stack(coordinates), entries.data, entries.shape)
        if is_from("torch", value, "Tensor") and "sparse" in str(value.layout):
            return _from_sparse_torch(value.detach().to_sparse_coo().coalesce())
        if is_from("tensorflow", value, "SparseTensor"):
            return Sparse(value.indices, value.values, value.dense_shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Misfit(f"got {type(value).__name__}, which makes no Sparse: {error}") from error
    return None


def _from_sparse_torch(tensor: Any) -> Sparse:
    indices, values = to_array(tensor.indices())[0].T, to_array(tensor.values())[0]
    if values.ndim > 1:
        # Each index of a hybrid tensor has a dense block of values.
        within = np.argwhere(np.ones(values.shape[1:], bool))
        indices = np.hstack([np.repeat(indices, len(within), axis=0), np.tile(within, (len(values), 1))])
    return Sparse(indices, values.reshape(-1), list(tensor.shape))


def sparse_rows(batch: Sparse) -> list[Sparse]:
    """The values along the first axis."""
    if len(batch.dense_shape) < 2:
        raise Misfit("expected a batch, got a sparse value with under two axes. For one element use write()")
    order = np.argsort(batch.indices[:, 0], kind="stable")
    indices, values = batch.indices[order], batch.values[order]
    bounds = np.searchsorted(indices[:, 0], np.arange(batch.dense_shape[0] + 1)).tolist()
    return [
        Sparse(indices[start:stop, 1:], values[start:stop], batch.dense_shape[1:]) for start, stop in pairwise(bounds)
    ]


def as_ragged(value: Any) -> Ragged | None:
    """None if the value isn't ragged."""
    if isinstance(value, Ragged):
        return value
    try:
        if is_from("torch", value, "Tensor") and value.is_nested:
            return _from_nested_torch(value.detach())
        if is_from("tensorflow", value, "RaggedTensor"):
            inner = as_ragged(value.values)
            return Ragged(value.values if inner is None else inner, to_array(value.row_splits)[0])
    except (TypeError, ValueError, RuntimeError) as error:
        raise Misfit(f"got {type(value).__name__}, which makes no Ragged: {error}") from error
    return None


def _from_nested_torch(tensor: Any) -> Ragged:
    rows = [to_array(row)[0] for row in tensor.unbind()] if tensor.size(0) else []
    if not rows:
        return Ragged(to_array(tensor.values())[0][:0], [0])
    if not rows[0].ndim or len({row.shape[1:] for row in rows}) > 1:
        raise Misfit("got a nested tensor whose rows don't differ in just their first axis. Pass list(tensor.unbind())")
    return Ragged(np.concatenate(rows), offsets_of(list(map(len, rows))))
