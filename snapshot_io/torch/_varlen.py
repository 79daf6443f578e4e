"""The batch of tensors whose shapes vary."""

import cmath
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snapshot_io._types.containers import BatchContainer, VarLen, position_in, shaped
from snapshot_io._types.dtypes import Array


class TensorVarLen(BatchContainer):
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

    def to_padded(
        self, fill: Any = 0, *, length: int | None = None, side: str = "right", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """One tensor in which `fill` pads every axis to its longest.

        Args:
            fill: The padding.
            length: A size that each tensor's first axis is padded or cut to.
            side: The end of that axis at which it is padded or cut: "right" or "left".
            dtype: Another dtype for the result.

        Raises:
            ValueError: The dtype can't hold `fill` or a value. Only a floating dtype may round them.

        Example:
            >>> snap = sio.write("a.snap", [np.uint8([1, 2]), np.uint8([3])])
            >>> (batch,) = SnapshotDataset(snap, batch_size=2)
            >>> batch.to_padded(-100, dtype=torch.int64).tolist()
            [[1, 2], [3, -100]]
        """
        values = in_dtype(self.values, dtype)
        padded = torch.cat([values, filler_for(fill, values.dtype).to(values.device)])
        places = self._numbered().to_padded(len(values), length=length, side=side)
        return rows_at(padded, torch.from_numpy(places))

    def mask(self, length: int | None = None, side: str = "right") -> torch.Tensor:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, a tensor has an item."""
        return torch.from_numpy(self._numbered().mask(length, side)).to(self.values.device)

    def _numbered(self) -> VarLen:
        return VarLen(np.arange(len(self.values)), self.shapes, self.offsets)

    def to(self, *arguments: Any, **options: Any) -> "TensorVarLen":
        """The batch on another device or in another dtype. `arguments` and `options` go to `torch.Tensor.to`."""
        return TensorVarLen(self.values.to(*arguments, **options), self.shapes, self.offsets)

    def pin_memory(self) -> "TensorVarLen":
        """The batch in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return TensorVarLen(self.values.pin_memory(), self.shapes, self.offsets)


def rows_at(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`rows[places]`, also for uint16, float8 and their like, which an older torch can't index."""
    if not str(rows.dtype).startswith(("torch.uint", "torch.float8")):
        return rows[places.to(rows.device)]
    return rows.view(getattr(torch, f"int{8 * rows.itemsize}"))[places.to(rows.device)].view(rows.dtype)


def in_dtype(values: torch.Tensor, dtype: Any) -> torch.Tensor:
    """The values in a user's `dtype`, if one was given. Only a floating dtype may round them."""
    if dtype is None or dtype == values.dtype:
        return values
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be one of torch's, such as torch.int64, not {dtype!r}")
    if values.is_complex() and not dtype.is_complex:
        raise ValueError(f"dtype: {dtype} can't hold values of {values.dtype}")
    cast = values.to(dtype)
    wide, wide_cast = (own.cpu().to(torch.complex128) for own in (values, cast))
    if dtype.is_floating_point or dtype.is_complex:
        is_kept = wide_cast.isfinite() | ~wide.isfinite()
    else:
        # The way back hides a change of sign, and floats hide the last digits.
        is_kept = (wide_cast == wide) & (cast.to(values.dtype) == values).cpu()
    if not is_kept.all():
        raise ValueError(f"dtype: {dtype} can't hold all these values of {values.dtype}. Choose a dtype that does")
    return cast


def filler_for(fill: Any, dtype: torch.dtype) -> torch.Tensor:
    """`fill` as a tensor of one value. Left to itself, torch would wrap -100 around and cut 0.5 down to 0."""
    number = 0 if fill is None else fill.item() if hasattr(fill, "item") else fill
    if not isinstance(number, int | float | complex):
        raise ValueError(f"fill: expected a number, got {fill!r}")
    try:
        # An older torch can't fill a float8.
        is_float8 = dtype.is_floating_point and dtype.itemsize == 1
        filler = torch.full((1,), number, dtype=torch.float32 if is_float8 else dtype, device="cpu").to(dtype)
    except (RuntimeError, OverflowError):
        filler = None
    if filler is None or not _holds(filler, number):
        raise ValueError(
            f"fill: {dtype} can't hold {number!r}. Choose another fill, or a dtype that holds it, as in "
            "batch.to_padded(-100, dtype=torch.int64)"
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
