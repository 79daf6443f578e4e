"""The up to three tensors that store one column of a block."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._proto.snapshot_pb2 import TensorMetadata
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Column, common_shape_of, encoded_strings
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import INT64, UINT8, Array, DType
from snapshot_io._types.joined_strings import JoinedStrings
from snapshot_io._types.specs import Shape


class Tensor(NamedTuple):
    array: Array
    num_elements: int
    holds: Literal["numbers", "strings", "sizes"]
    element_shape: Shape = None


def tensors_of(column: Column, dtype: DType) -> Iterator[tuple[Any, Tensor]]:
    """Each with its role. The values come last."""
    values, count = column, len(column)
    if isinstance(column, VarLen):
        yield TensorMetadata.SHAPES, Tensor(column.shapes, count, holds="sizes")
        values = column.values
    assert not isinstance(values, VarLen)
    if not dtypes.is_string(dtype):
        yield TensorMetadata.VALUES, Tensor(values, count, "numbers", common_shape_of(column))
        return
    lengths, joined = _joined_strings(values, dtype)
    yield TensorMetadata.LENGTHS, Tensor(lengths.reshape(values.shape), count, holds="sizes")
    yield TensorMetadata.VALUES, Tensor(joined, count, holds="strings")


def _joined_strings(values: Array, dtype: DType) -> tuple[Array, Array]:
    """The strings' lengths in bytes, and those bytes end to end."""
    if isinstance(values, JoinedStrings):
        return values.lengths(), values.joined()
    if _kernels.compiled is not None and (joined := _kernels.compiled.join_strings(values.reshape(-1).tolist())):
        return joined[0], joined[1]
    strings = encoded_strings(values, dtype)
    return np.fromiter(map(len, strings), INT64, len(strings)), np.frombuffer(b"".join(strings), UINT8)
