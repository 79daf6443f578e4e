"""The batches of nullable and list fields, and the functions that take rows from a batch of any structure."""

import operator
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, repeat
from typing import Any

import numpy as np

from snapshot_io._columns import nests
from snapshot_io._columns.columns import take_column, with_objects
from snapshot_io._columns.containers import (
    BatchContainer,
    Padding,
    Ragged,
    VarLen,
    filled_with,
    position_in,
    spread,
    take_ragged,
)
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.nests import ABSENT


class Nullable(BatchContainer):
    """A batch of a field that may be None. It has `len`, `[i]` and iteration, which give None in the gaps.

    A batch of scalars is compared element by element. A gap equals only None, and is never less or greater.

    Args:
        values: The batch that the field would have with no gaps. In them it has zeros, or empty strings or arrays.
        valid: For each element, whether it has a value.
        absent: For each element, whether its dict lacks the key. It is None for a key that is always there.

    Raises:
        ValueError: `valid` or `absent` is not a vector of bools, or an element is both.

    Example:
        >>> batch = sio.write("a.snap", [0.5, None, 2.0]).to_numpy()
        >>> batch.valid.tolist(), batch.to_list(), batch.filled(-1).tolist()
        ([True, False, True], [0.5, None, 2.0], [0.5, -1.0, 2.0])
    """

    __slots__ = ("absent", "valid", "values")

    def __init__(self, values: Any, valid: Any, absent: Any = None) -> None:
        self.values = values
        self.valid = _flags("valid", valid)
        self.absent = None if absent is None else _flags("absent", absent)
        if self.absent is not None and (len(self.absent) != len(self.valid) or (self.absent & self.valid).any()):
            raise ValueError("absent must be as long as valid, and False wherever valid is True")

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or np.ndim(index):
            index = index if isinstance(index, slice) else np.arange(len(self))[index]
            absent = None if self.absent is None else self.absent[index]
            return Nullable(take_rows(self.values, index), self.valid[index], absent)
        row = position_in(index, len(self))
        return rows_of(take_rows(self.values, slice(row, row + 1)), 1)[0] if self.valid[row] else None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows(as_lists=False))

    def __repr__(self) -> str:
        return f"<Nullable of {len(self)}, {int(self.valid.sum())} valid>"

    def _compared(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        if not self._holds_scalars() or (isinstance(other, Nullable) and not other._holds_scalars()):  # noqa: SLF001
            return super()._compared(compare, other)
        if compare is operator.ne:
            return ~(self == other)
        if isinstance(other, Nullable):
            theirs, is_given = other.values, other.valid
        else:
            # Objects keep the NULs at the end of a string.
            theirs = np.asarray(other, object if self.values.dtype == object else None)
            is_given = np.not_equal(theirs, np.array(None)) if theirs.dtype == object else np.array(True)
        if theirs.shape not in ((), self.valid.shape):
            raise ValueError(f"A batch of {len(self)} can't be compared with values of the shape {theirs.shape}.")
        result = ~self.valid & ~is_given if compare is operator.eq else np.zeros(len(self), bool)
        if (both := self.valid & is_given).any():
            # A Python number takes on the values' dtype, as it does beside an array.
            operand = theirs[both] if theirs.ndim else other if isinstance(other, int | float) else theirs
            with np.errstate(invalid="ignore"):  # NaN among objects would warn.
                result[both] = compare(self.values[both], operand)
        return result

    def _holds_scalars(self) -> bool:
        return isinstance(self.values, np.ndarray) and self.values.ndim == 1

    def _rows(self, as_lists: bool) -> list[Any]:
        present = np.flatnonzero(self.valid)
        values = iter(rows_of(take_rows(self.values, present), len(present), as_lists))
        return [next(values) if is_valid else None for is_valid in self.valid.tolist()]

    def to_list(self) -> list[Any]:
        """The values as nested Python lists and dicts, with None in the gaps."""
        return self._rows(as_lists=True)

    def filled(self, fill: Any = None) -> Any:
        """One array with `fill` in the gaps, by default zero or the empty string. For records it is a nest of arrays.

        Values whose shapes vary are padded with `fill` too.

        Raises:
            ValueError: The dtype can't hold `fill`.
        """
        return self.to_padded(fill)

    def to_padded(self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: Any = None) -> Any:
        """Like `filled` with `fill`, and with `length`, `side` and `dtype` as in VarLen.

        Scalars have no axis for `length` to change.
        """

        def fill_gaps(path: nests.Path, dense: Array) -> Array:
            filled = filled_with(dense.shape, fill, dense)
            filled[self.valid] = dense[self.valid]
            return filled

        return nests.map_leaves(fill_gaps, _padded(self.values, fill, Padding.checked(length, side), dtype))

    def mask(self, length: int | None = None, side: str = "right") -> Any:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, there is a value.

        For scalars that is `valid`, and for records it is a nest of arrays.
        """
        padding = Padding.checked(length, side)

        def own_mask(path: nests.Path, values: Any) -> Any:
            return padding.dense_mask(values.shape) if isinstance(values, np.ndarray) else values.mask(length, side)

        return nests.map_leaves(lambda path, mask: (mask.T & self.valid).T, nests.map_leaves(own_mask, self.values))


def _flags(name: str, value: Any) -> Array:
    flags = np.asarray(value)
    if flags.ndim != 1 or (flags.size and flags.dtype != bool):
        raise ValueError(f"{name} must be a vector of bools, not {flags.dtype} with the shape {flags.shape}")
    return flags.astype(bool, copy=False)


def _padded(batch: Any, fill: Any, padding: Padding, dtype: Any) -> Any:
    """The batch as a nest of arrays."""

    def pad(path: nests.Path, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return padding.dense(values, fill, dtype)
        return values.to_padded(fill, length=padding.length, side=padding.side, dtype=dtype)

    return nests.map_leaves(pad, batch)


class ListBatch(Ragged):
    """The Ragged of a list field. Its `values` is a batch of any structure, and its rows are Python lists."""

    __slots__ = ()

    def __init__(self, values: Any, row_splits: Array) -> None:
        self.values = values
        self.row_splits = row_splits

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or np.ndim(index):
            items, splits = spread(self.row_splits, np.arange(len(self))[index])
            return ListBatch(take_rows(self.values, items), splits)
        row = position_in(index, len(self))
        start, stop = self.row_splits[row : row + 2].tolist()
        return rows_of(take_rows(self.values, slice(start, stop)), stop - start)

    def _lists(self, as_lists: bool) -> list[Any]:
        items = iter(rows_of(self.values, int(self.row_splits[-1]), as_lists))
        return [list(islice(items, length)) for length in np.diff(self.row_splits).tolist()]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._lists(as_lists=False))

    def to_list(self) -> list[Any]:
        """The rows as nested Python lists and dicts."""
        return self._lists(as_lists=True)

    def to_padded(self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: Any = None) -> Any:
        """One array in which `fill` pads the short rows. For lists of records it is a nest of arrays."""
        padding, lengths = Padding.checked(length, side), np.diff(self.row_splits)
        items = _padded(self.values, fill, Padding(), dtype)
        return nests.map_leaves(lambda path, dense: padding.rows(dense, lengths, fill), items)


def take_rows(batch: Any, index: Any) -> Any:
    """A batch of some of a batch's elements. `index` is a slice or an array of positions."""

    def take(path: nests.Path, field: Any) -> Any:
        if isinstance(index, slice):
            return field[index]
        if isinstance(field, list):
            return [field[row] for row in index.tolist()]
        if isinstance(field, VarLen):
            return take_column(field, index)
        return take_ragged(field, index) if type(field) is Ragged else field[index]

    return nests.map_leaves(take, batch)


def rows_of(batch: Any, count: int, as_lists: bool = False) -> list[Any]:
    """The `count` elements of a batch, with `as_lists` as plain Python values."""
    members = nests.children(batch)
    if members is None:
        if batch is None:
            return [None] * count
        batch = with_objects(batch)
        convert = getattr(batch, "to_list", None) or getattr(batch, "tolist", None)
        return list(convert() if as_lists and convert else batch)
    columns = [_members_with_absences(member, count, as_lists) for member in members.values()]
    rows = zip(*columns, strict=True) if columns else repeat((), count)
    if isinstance(batch, Mapping):
        return [{key: value for key, value in zip(members, row, strict=True) if value is not ABSENT} for row in rows]
    return [nests.rebuild(batch, dict(zip(members, row, strict=True))) for row in rows]


def _members_with_absences(member: Any, count: int, as_lists: bool) -> list[Any]:
    rows = rows_of(member, count, as_lists)
    if getattr(member, "absent", None) is None:
        return rows
    return [ABSENT if is_absent else row for row, is_absent in zip(rows, member.absent.tolist(), strict=True)]
