"""Batches of tensors: their containers for varying shapes, nullable fields and lists, and how they are made.

Strings and other objects are kept in their arrays, whose axes tell a value that is a list from a row of values.
"""

import cmath
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.batches import ListBatch, Nullable, rows_of, take_rows
from snapshot_io._columns.containers import BatchContainer, Padding, VarLen, filled_with, position_in, shaped
from snapshot_io._columns.dtypes import Array
from snapshot_io._ingest import collation
from snapshot_io._schema.schema import checked_hints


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
            rows = _span_in(index, len(self))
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
        values = _in_dtype(self.values, dtype)
        padded = torch.cat([values, _filler_for(fill, values.dtype).to(values.device)])
        places = self._numbered().to_padded(len(values), length=length, side=side)
        return _rows_at(padded, torch.from_numpy(places))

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


class TensorNullable(BatchContainer):
    """A batch of a field that may be None, as `SnapshotDataset` yields it.

    It has `len`, `[i]` and iteration, which give None in the gaps.

    Attributes:
        valid: A tensor of bools that says for each element whether it has a value.
        absent: Likewise, whether its dict lacks the key. It is None for a key that is always there.
    """

    def __init__(self, values: Any, valid: torch.Tensor, absent: torch.Tensor | None) -> None:
        self._values = values
        self.valid = valid
        self.absent = absent

    @property
    def values(self) -> Any:
        """The batch that the field would have with no gaps. In them it has zeros, or empty strings or tensors."""
        return _with_lists(self._values)

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            rows = _span_in(index, len(self))
            absent = None if self.absent is None else self.absent[rows]
            return TensorNullable(take_rows(self._values, rows), self.valid[rows], absent)
        row = position_in(index, len(self))
        return next(iter(self[row : row + 1]))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._with_gaps(rows_of(self.values, len(self))))

    def __repr__(self) -> str:
        return f"<TensorNullable of {len(self)}>"

    def _with_gaps(self, rows: list[Any]) -> list[Any]:
        return [row if is_valid else None for row, is_valid in zip(rows, self.valid.tolist(), strict=True)]

    def to_list(self) -> list[Any]:
        """The values as nested Python lists and dicts, with None in the gaps."""
        return self._with_gaps(rows_of(self.values, len(self), as_lists=True))

    def filled(self, fill: Any = None) -> Any:
        """One tensor with `fill`, by default zero, in the gaps. Values whose shapes vary are padded with it too.

        Strings give a list, and records a dict or tuple with the result for each of their fields.

        Raises:
            ValueError: A dtype can't hold `fill`. Only a floating dtype may round it.

        Example:
            >>> (batch,) = SnapshotDataset(sio.write("a.snap", [7, None]), batch_size=2)
            >>> batch.filled(-100), batch.valid
            (tensor([   7, -100]), tensor([ True, False]))
        """
        return self.to_padded(fill)

    def to_padded(
        self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: torch.dtype | None = None
    ) -> Any:
        """Like `filled` with `fill`, and with `length`, `side` and `dtype` as in TensorVarLen.

        Scalars have no axis for `length` to change.
        """
        return _with_lists(self._padded(fill, Padding.checked(length, side), dtype))

    def _padded(self, fill: Any, padding: Padding, dtype: Any) -> Any:
        rows = torch.arange(len(self), device=self.valid.device)
        return _gathered(_dense(self._values, fill, padding, dtype), torch.where(self.valid, rows, len(self)), fill)

    def mask(self, length: int | None = None, side: str = "right") -> Any:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, there is a value.

        For scalars that is `valid`, and for records it is a dict or tuple of tensors.
        """
        padding = Padding.checked(length, side)

        def own_mask(path: nests.Path, field: Any) -> Any:
            is_dense = isinstance(field, torch.Tensor | np.ndarray)
            return padding.dense_mask(field.shape) if is_dense else field.mask(length, side)

        def where_valid(path: nests.Path, mask: Any) -> torch.Tensor:
            flags = torch.as_tensor(mask, device=self.valid.device)
            return flags & (self.valid[:, None] if flags.ndim > 1 else self.valid)

        return nests.map_leaves(where_valid, nests.map_leaves(own_mask, self._values))

    def to(self, *arguments: Any, **options: Any) -> "TensorNullable":
        """The batch on another device, or with its values in another dtype.

        `arguments` and `options` go to `torch.Tensor.to`.
        """
        values = _changed(self._values, lambda part: part.to(*arguments, **options))
        device = self.valid[:0].to(*arguments, **options).device
        non_blocking = options.get("non_blocking", False)
        valid, absent = _changed((self.valid, self.absent), lambda flags: flags.to(device, non_blocking=non_blocking))
        return TensorNullable(values, valid, absent)

    def pin_memory(self) -> "TensorNullable":
        """The batch in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return TensorNullable(*_changed((self._values, self.valid, self.absent), lambda part: part.pin_memory()))


class TensorList(BatchContainer):
    """A batch of a field that is a list, as `SnapshotDataset` yields it.

    It has `len`, `[i]` and iteration, which give Python lists.

    Attributes:
        row_splits: A numpy array of where each list starts among the items, and then where the last one ends.
    """

    def __init__(self, values: Any, row_splits: Array) -> None:
        self._values = values
        self.row_splits = row_splits

    @property
    def values(self) -> Any:
        """The items of all the lists, end to end, as one batch."""
        return _with_lists(self._values)

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            rows = _span_in(index, len(self))
            splits = self.row_splits[rows.start : rows.stop + 1]
            return TensorList(take_rows(self._values, slice(int(splits[0]), int(splits[-1]))), splits - splits[0])
        row = position_in(index, len(self))
        return next(iter(self[row : row + 1]))

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self._lists(as_lists=False))

    def __repr__(self) -> str:
        return f"<TensorList of {len(self)} lists, {self.row_splits[-1]} items>"

    def _lists(self, as_lists: bool) -> list[Any]:
        items = iter(rows_of(self.values, int(self.row_splits[-1]), as_lists))
        return [list(islice(items, length)) for length in np.diff(self.row_splits).tolist()]

    def to_list(self) -> list[Any]:
        """The lists with nested Python lists and dicts in place of tensors."""
        return self._lists(as_lists=True)

    def to_padded(
        self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: torch.dtype | None = None
    ) -> Any:
        """One tensor in which `fill`, by default zero, pads every axis to its longest and fills any gaps.

        Strings give nested lists, and records a dict or tuple with the result for each of their fields. `length`,
        `side` and `dtype` are as in TensorVarLen.

        Raises:
            ValueError: A dtype can't hold `fill`. Only a floating dtype may round it.

        Example:
            >>> (batch,) = SnapshotDataset(sio.write("a.snap", [[{"id": 1}, {"id": 2}], [{"id": 3}]]), batch_size=2)
            >>> batch.to_padded(-1)["id"].tolist()
            [[1, 2], [3, -1]]
        """
        return _with_lists(self._padded(fill, Padding.checked(length, side), dtype))

    def _padded(self, fill: Any, padding: Padding, dtype: Any) -> Any:
        places = torch.from_numpy(padding.places(np.diff(self.row_splits)))
        return _gathered(_dense(self._values, fill, Padding(), dtype), places, fill)

    def mask(self, length: int | None = None, side: str = "right") -> torch.Tensor:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, a list has an item."""
        mask = torch.from_numpy(Padding.checked(length, side).mask(np.diff(self.row_splits)))
        return mask.to(_device_of(self._values))

    def to(self, *arguments: Any, **options: Any) -> "TensorList":
        """The batch on another device or in another dtype. `arguments` and `options` go to `torch.Tensor.to`."""
        return TensorList(_changed(self._values, lambda part: part.to(*arguments, **options)), self.row_splits)

    def pin_memory(self) -> "TensorList":
        """The batch in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return TensorList(_changed(self._values, lambda part: part.pin_memory()), self.row_splits)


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
    return _with_lists(nests.map_leaves(_convert, batch))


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


def _with_lists(batch: Any) -> Any:
    """A batch with lists in place of its arrays of strings and other objects."""

    def convert(path: nests.Path, field: Any) -> Any:
        return field.tolist() if isinstance(field, np.ndarray) and field.dtype == object else field

    return nests.map_leaves(convert, batch)


def _rows_at(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`rows[places]`, also for uint16, float8 and their like, which an older torch can't index."""
    if not str(rows.dtype).startswith(("torch.uint", "torch.float8")):
        return rows[places.to(rows.device)]
    return rows.view(getattr(torch, f"int{8 * rows.itemsize}"))[places.to(rows.device)].view(rows.dtype)


def _in_dtype(values: torch.Tensor, dtype: Any) -> torch.Tensor:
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


def _filler_for(fill: Any, dtype: torch.dtype) -> torch.Tensor:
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


def _span_in(index: slice, length: int) -> slice:
    start, stop, step = index.indices(length)
    if step != 1:
        raise ValueError("A slice of this batch can't have a step. Slice list(batch) instead.")
    return slice(start, max(start, stop))


def _changed(batch: Any, change: Callable[[Any], Any]) -> Any:
    kinds = torch.Tensor | TensorVarLen | TensorNullable | TensorList
    return nests.map_leaves(lambda path, field: change(field) if isinstance(field, kinds) else field, batch)


def _device_of(batch: Any) -> torch.device:
    """That of its tensors, or the CPU if it has none."""
    for _, field in nests.leaves(batch):
        if isinstance(field, torch.Tensor):
            return field.device
        if isinstance(field, TensorNullable):
            return field.valid.device
        if isinstance(field, TensorVarLen | TensorList) and (device := _device_of(field.values)).type != "cpu":
            return device
    return torch.device("cpu")


def _dense(batch: Any, fill: Any, padding: Padding, dtype: Any) -> Any:
    """The batch as a nest of tensors, and of arrays for what no tensor holds. `dtype` is for the tensors."""

    def pad(path: nests.Path, field: Any) -> Any:
        if isinstance(field, TensorNullable | TensorList):
            return field._padded(fill, padding, dtype)  # noqa: SLF001 - They are this module's own.
        if isinstance(field, np.ndarray):
            return padding.dense(field, fill)
        if isinstance(field, TensorVarLen):
            return field.to_padded(fill, length=padding.length, side=padding.side, dtype=dtype)
        if not isinstance(field, torch.Tensor):
            return field.to_padded(fill, length=padding.length, side=padding.side)
        field = _in_dtype(field, dtype)
        if field.ndim < 2 or padding.length is None:
            return field
        places = padding.places(np.full(len(field), field.shape[1]))
        return _gathered(field.flatten(0, 1), torch.from_numpy(places), fill)

    return nests.map_leaves(pad, batch)


def _gathered(dense: Any, places: torch.Tensor, fill: Any) -> Any:
    """The rows of a nest of tensors at `places`, where the place after the last row stands for a row of `fill`."""

    def gather(path: nests.Path, rows: Any) -> Any:
        shape = (1, *rows.shape[1:])
        if isinstance(rows, np.ndarray):
            return np.concatenate([rows, filled_with(shape, fill, rows)])[places.cpu().numpy()]
        filler = _filler_for(fill, rows.dtype).to(rows.device).reshape(()).expand(shape)
        return _rows_at(torch.cat([rows, filler]), places)

    return nests.map_leaves(gather, dense)
