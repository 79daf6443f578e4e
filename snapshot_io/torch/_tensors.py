"""From a batch of numpy arrays to a batch of tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snapshot_io._values import dtypes, nests
from snapshot_io._values.containers import VarLen, position_in, shaped
from snapshot_io._values.dtypes import Array


class TensorVarLen:
    """A VarLen whose values are one flat tensor, so that it goes between processes and to a device in one piece."""

    def __init__(self, values: torch.Tensor, shapes: Array, offsets: Array) -> None:
        self.values = values
        self.shapes = shapes
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Any:
        row, values = position_in(index, len(self)), self.values
        return shaped(values[self.offsets[row] : self.offsets[row + 1]], self.shapes[row].tolist())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<TensorVarLen of {len(self)} tensors, {len(self.values)} values of {self.values.dtype}>"

    def to_list(self) -> list[Any]:
        return [tensor.tolist() for tensor in self]

    def to_padded(self, fill: Any = 0) -> torch.Tensor:
        """One tensor in which `fill` pads every axis to its longest."""
        places = VarLen(np.arange(len(self.values)), self.shapes, self.offsets).to_padded(len(self.values))
        padded = torch.cat([self.values, self.values.new_full((1,), fill)])
        return padded[torch.from_numpy(places).to(padded.device)]

    def to(self, *arguments: Any, **options: Any) -> "TensorVarLen":
        return TensorVarLen(self.values.to(*arguments, **options), self.shapes, self.offsets)

    def pin_memory(self) -> "TensorVarLen":
        return TensorVarLen(self.values.pin_memory(), self.shapes, self.offsets)


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind in "mM":
        return torch.from_numpy(array.view(np.int64))
    name = dtypes.name_of(array.dtype)
    if dtypes.is_ml_dtype(array.dtype) and "int" not in name and hasattr(torch, name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(dtypes.in_numpy_dtype(array))


def _convert(path: nests.Path, field: Any) -> Any:
    if isinstance(field, np.ndarray):
        return field.tolist() if field.dtype == object else _tensor(field)
    if isinstance(field, VarLen) and field.values.dtype != object:
        return TensorVarLen(_tensor(field.values), field.shapes, field.offsets)
    return field


def to_tensors(batch: Any) -> Any:
    return nests.map_leaves(_convert, batch)
