"""The batch of tensors whose shapes vary."""

import cmath
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snapshot_io._types.containers import VarLen, position_in, shaped
from snapshot_io._types.dtypes import Array


class TensorVarLen:
    """A batch of tensors whose shapes vary, as `SnapshotDataset` yields it.

    Tensor i is `values[offsets[i]:offsets[i + 1]]` in the shape `shapes[i]`. The values are one flat tensor, so the
    batch goes between processes and to a device in one piece.
    """

    def __init__(self, values: torch.Tensor, shapes: Array, offsets: Array) -> None:
        self.values = values
        self.shapes = shapes
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            rows = span_in(index, len(self))
            offsets = self.offsets[rows.start : rows.stop + 1]
            return TensorVarLen(self.values[offsets[0] : offsets[-1]], self.shapes[rows], offsets - offsets[0])
        row, values = position_in(index, len(self)), self.values
        return shaped(values[self.offsets[row] : self.offsets[row + 1]], self.shapes[row].tolist())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<TensorVarLen of {len(self)} tensors, {len(self.values)} values of {self.values.dtype}>"

    def to_list(self) -> list[Any]:
        """The tensors as nested Python lists; `list(batch)` gives them as tensors."""
        return [tensor.tolist() for tensor in self]

    def to_padded(self, fill: Any = 0) -> torch.Tensor:
        """One tensor, of the same dtype, in which `fill` pads every axis to its longest.

        Raises:
            ValueError: The dtype can't hold `fill`. Only a floating dtype may round it.

        Example:
            >>> snap = sio.write("a.snap", [np.uint8([1, 2]), np.uint8([3])])
            >>> (batch,) = SnapshotDataset(snap, batch_size=2)
            >>> batch.to(torch.int64).to_padded(-100).tolist()
            [[1, 2], [3, -100]]
        """
        filler = filler_for(fill, self.values.dtype).to(self.values.device)
        places = VarLen(np.arange(len(self.values)), self.shapes, self.offsets).to_padded(len(self.values))
        padded = torch.cat([self.values, filler])
        return padded[torch.from_numpy(places).to(padded.device)]

    def to(self, *arguments: Any, **options: Any) -> "TensorVarLen":
        """The batch on another device or in another dtype. `arguments` and `options` go to `torch.Tensor.to`."""
        return TensorVarLen(self.values.to(*arguments, **options), self.shapes, self.offsets)

    def pin_memory(self) -> "TensorVarLen":
        """The batch in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return TensorVarLen(self.values.pin_memory(), self.shapes, self.offsets)


def filler_for(fill: Any, dtype: torch.dtype) -> torch.Tensor:
    """`fill` as a tensor of one value. Left to itself, torch would wrap -100 around and cut 0.5 down to 0."""
    number = 0 if fill is None else fill.item() if hasattr(fill, "item") else fill
    if not isinstance(number, int | float | complex):
        raise ValueError(f"fill: expected a number, got {fill!r}")
    try:
        filler = torch.full((1,), number, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        filler = None
    if filler is None or not _holds(filler, number):
        raise ValueError(
            f"fill: {dtype} can't hold {number!r}. Choose another fill, or convert the batch to a dtype that holds "
            "it first, as in batch.to(torch.int64).to_padded(-100)"
        )
    return filler


def _holds(filler: torch.Tensor, number: complex) -> bool:
    held = filler.item()
    if held == number:
        return True
    if not (filler.is_floating_point() or filler.is_complex()):
        return False
    if cmath.isnan(number):
        return cmath.isnan(held)
    # A float may round, but what is out of range becomes an infinity, a NaN or the largest value.
    return max(abs(number.real), abs(number.imag)) <= torch.finfo(filler.dtype).max


def span_in(index: slice, length: int) -> slice:
    start, stop, step = index.indices(length)
    if step != 1:
        raise ValueError("A slice of this batch can't have a step. Slice list(batch) instead.")
    return slice(start, max(start, stop))
