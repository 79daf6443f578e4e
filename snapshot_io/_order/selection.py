"""Orders that hold some elements of another: those in a list of positions, or those that a mask lets through."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, UINT8, Array
from snapshot_io._order.base import Derived, Order
from snapshot_io._order.permutation import derive_key

_BITS_IN_A_ROW = 256
_ONES_IN_BYTE = np.unpackbits(np.arange(256, dtype=UINT8)[:, None], axis=1).sum(axis=1, dtype=UINT8)
_ROWS_AT_ONCE = 1 << 16


def digest_of(array: Array) -> str:
    return hashlib.blake2b(array.data, digest_size=8).hexdigest()


class Indexed(Derived):
    """The elements of `base` at any positions, which may repeat."""

    def __init__(self, base: Order, positions: Array, digest: str = "") -> None:
        super().__init__(base, len(positions))
        self.follows_blocks = False
        self.digest = digest
        self._positions = positions

    def locate(self, positions: Array) -> Array:
        return self.base.locate(self._positions[positions].astype(INT64, copy=False))

    def locate_one(self, position: int) -> int:
        return self.base.locate_one(int(self._positions[position]))


def indexed(base: Order, positions: Array) -> Order:
    own = positions.astype("<u4" if base.length <= 2**32 else "<i8")
    return Indexed(base, own, str(derive_key(base.digest, "indices", digest_of(own))))


class Bitmap(NamedTuple):
    """A mask, in a little over a bit for each element."""

    rows: Array  # Of packed bits.
    ones_before: Array  # For each row, and then for the end.

    @classmethod
    def of(cls, packed: Array) -> "Bitmap":
        """`packed` is what `np.packbits` makes of the mask."""
        width = _BITS_IN_A_ROW // 8
        rows = np.zeros((len(packed) // width + 1, width), UINT8)
        rows.reshape(-1)[: len(packed)] = packed
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        ones = [_ONES_IN_BYTE[rows[start : start + _ROWS_AT_ONCE]].sum(axis=1, dtype=INT64) for start in starts]
        return cls(rows, offsets_of(np.concatenate(ones)))

    def find(self, ranks: Array) -> Array:
        """The positions of the ones that have `ranks` other ones before them."""
        row_of_each = self.ones_before.searchsorted(ranks, "right") - 1
        numbers, repeats = np.unique(row_of_each, return_inverse=True)
        ones = np.flatnonzero(np.unpackbits(self.rows[numbers]).view(bool))
        firsts = offsets_of(self.ones_before[numbers + 1] - self.ones_before[numbers])
        found = ones[firsts[repeats] + ranks - self.ones_before[row_of_each]]
        return np.asarray(row_of_each * _BITS_IN_A_ROW + found % _BITS_IN_A_ROW)

    def find_one(self, rank: int) -> int:
        row = int(self.ones_before.searchsorted(rank, "right")) - 1
        return row * _BITS_IN_A_ROW + int(np.unpackbits(self.rows[row]).nonzero()[0][rank - self.ones_before[row]])


class Masked(Order):
    """The elements of `base` that a bitmap has ones for. `make` gives it and its name, when first needed."""

    follows_blocks = False

    def __init__(self, base: Order, make: Callable[[], tuple[Bitmap, str]]) -> None:
        self.base = base
        self.element_bytes = base.element_bytes
        self.overlap = base.overlap
        self._make = make

    def __getstate__(self) -> dict[str, Any]:
        # Otherwise each process that gets a copy would make the bitmap again.
        return {**vars(self), "_made": self._made, "_make": None}

    @cached_property
    def _made(self) -> tuple[Bitmap, str]:
        return self._make()

    @cached_property
    def _bitmap(self) -> Bitmap:
        return self._made[0]

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        return str(derive_key(self.base.digest, self._made[1]))

    @cached_property
    def length(self) -> int:  # type: ignore[override]
        return int(self._bitmap.ones_before[-1])

    def locate(self, positions: Array) -> Array:
        return self.base.locate(self._bitmap.find(positions))

    def locate_one(self, position: int) -> int:
        return self.base.locate_one(self._bitmap.find_one(position))


def masked(base: Order, mask: Array) -> Order:
    bitmap = Bitmap.of(np.packbits(mask))
    return Masked(base, lambda: (bitmap, f"mask {digest_of(bitmap.rows)}"))
