"""The assignment of elements to the parts of a split. Nothing here may change between releases.

A key becomes a 64-bit word that depends on its value alone, and not on the type that it is stored in. The word is
scrambled with the seed into a point between 0 and 1, and the fractions divide that interval. Without a key, the word
is the position at which the view first has the element, or would have it if no revision had deleted any.
"""

import decimal
import hashlib
import json
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._order.base import Counted, Order
from snapshot_io._order.permutation import derive_key, scramble
from snapshot_io._order.selection import Bitmap, Masked
from snapshot_io._read.batching import in_batches
from snapshot_io._schema.kinds import JsonType, TensorType, UnknownType
from snapshot_io._views.composed import part_of
from snapshot_io._views.concat import ConcatTable
from snapshot_io._views.lineage import Identities, may_repeat, packs_a_sequence_twice
from snapshot_io._views.view import Lineage, OneField, View
from snapshot_io._views.windows import WindowTable
from snapshot_io._views.zip import ZipTable

_AT_ONCE = 1 << 16  # A multiple of 8, so that packed bits can be joined.
_KEY_BYTES_AT_ONCE = 1 << 22
_COMPARED_KEYS = 1024
_COUNTED_BITS = 16
_IMPOSSIBLE = 1e-12  # A chance this small is no bad luck.
_WORD = np.dtype(np.uint64)
_MISSING = np.uint64(derive_key("missing"))
_ATTOSECONDS = {"as": 1, "fs": 10**3, "ps": 10**6, "ns": 10**9, "us": 10**12, "ms": 10**15, "s": 10**18}
_ATTOSECONDS |= {unit: seconds * 10**18 for unit, seconds in {"m": 60, "h": 3600, "D": 86400, "W": 604800}.items()}
_MONTHS = {"M": 1, "Y": 12, "generic": 1}


def split(view: View, fractions: Sequence[float], key: Any, seed: int) -> list[View]:
    field = None if key is None else OneField(view, key, "key")
    if field is not None and not _can_be_a_key(field):
        raise ValueError(
            f"The key of a split must be a number, a string or an array, but {nests.field_name(field.path)} is "
            f"{field.inner.spec}. Name a single field, such as ('meta', 'id')"
        )
    if any(isinstance(own.table, WindowTable) for own in view.family()):
        return _split_recordings(view, fractions, field, seed)
    if packs_a_sequence_twice(view):
        raise ValueError(
            "This pack has copies of the same sequence in several rows, so held-out rows would share sequences with "
            "the others. Split first, and pack each part"
        )
    return list(map(HashSplit(view, fractions, field, seed).view_of_part, range(len(fractions))))


def _split_recordings(view: View, fractions: Sequence[float], key: OneField | None, seed: int) -> list[View]:
    """Windows are split as their recordings are. Otherwise held-out ones would share steps with the others."""
    table = view.table
    if not isinstance(table, WindowTable) or not isinstance(view.order, Counted):
        raise ValueError(
            "This view is made of windows, and those of one element have to stay in one part, or held-out windows "
            "would share steps with the others. Split first, and make the view from each part"
        )
    if key is not None and not table.is_unchanged(key.view.projection.columns[-1]):
        raise ValueError(
            f"The key {nests.field_name(key.path)} differs between the windows of one element, so held-out windows "
            "would share steps with the others. Name a field that windows() left unchanged, or pass no key"
        )
    parts = split(table.sources[0], fractions, key and view.projection.stored_path(key.path), seed)
    return [View(view.projection.of(table.of(part)), view.threads) for part in parts]


def _last_split(view: View) -> "tuple[HashSplit, int] | None":
    """The split and the side, if the view is a part of a split and no more."""
    if (
        view.lineage.parts
        and isinstance(view.order, Masked)
        and view.order.base is view.lineage.parts[-1][0].view.order
    ):
        return view.lineage.parts[-1]
    return None


def in_written_order(view: View, order: Order) -> View | None:
    """The same view over the first elements of its table, which `order` has. None unless it only splits and selects."""
    if (last := _last_split(view)) is None:
        return View(view.projection, view.threads, order) if isinstance(view.order, Counted) else None
    earlier, side = last
    if (whole := in_written_order(earlier.view, order)) is None:
        return None
    return earlier.applied_to(whole).view_of_part(side).projected(view.projection)


def _presence(view: View) -> "Array | None":
    """For each position that the view would have if no element had been deleted, whether it still has that one.

    None if it has them all, or if nothing can tell.
    """
    table = view.table
    if (last := _last_split(view)) is not None:
        earlier, side = last
        before = None if earlier.field or may_repeat([earlier.view]) else _presence(earlier.view)
        if before is None:
            return None
        starts = range(0, len(before), _AT_ONCE)
        parts = (np.arange(start, min(start + _AT_ONCE, len(before))) for start in starts)
        return np.concatenate([before[:0], *(before[own][earlier.sides(earlier.points(own)) == side] for own in parts)])
    if isinstance(table, ConcatTable) and view.order is table.order:
        masks = list(map(_presence, table.sources))
        if all(mask is None for mask in masks):
            return None
        filled = zip(masks, table.sources, strict=True)
        return np.concatenate([np.ones(own.length(), bool) if mask is None else mask for mask, own in filled])
    if isinstance(table, ZipTable) and isinstance(view.order, Counted):
        return next((mask for source in table.sources if (mask := _presence(source)) is not None), None)
    if isinstance(table, ListedTable) and table.gaps.count and isinstance(view.order, Counted):
        return table.gaps.mask(table.length() + table.gaps.count)
    return None


def changed_split(view: View) -> str | None:
    """Why a part of a split that this view draws on is not the part that earlier releases gave, or None if all are."""
    reasons = (earlier.change_to(side) for own in view.family() for earlier, side in own.lineage.parts)
    return next(filter(None, reasons), None)


def _can_be_a_key(field: OneField) -> bool:
    return isinstance(field.inner, TensorType | JsonType | UnknownType)


class _Outcome(NamedTuple):
    """The result of the pass over the keys, with a bitmap for each part."""

    bitmaps: list[Bitmap]
    changed_by_copies: set[int]  # The parts that have gained or lost a later copy of some element.
    least_keys: int  # There are at least this many different keys.


class HashSplit:
    """The division of one view into parts. One pass over the keys serves them all."""

    def __init__(self, view: View, fractions: Sequence[float], field: OneField | None, seed: int) -> None:
        self.view = view
        self.field = field
        self.seed = seed
        self._fractions = list(fractions)
        # A part has only the keys whose points lie in its own interval, so splitting it by those takes a new hash.
        earlier = dict.fromkeys(split for own in view.family() for split, _ in own.lineage.parts)
        self.depth: int = max((split.depth + 1 for split in earlier if self._hashes_like(split)), default=0)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled part has its own bitmap, and needs no other.
        return {name: value for name, value in vars(self).copy().items() if name != "_outcome"}

    def applied_to(self, view: View) -> "HashSplit":
        return HashSplit(view, self._fractions, self.field and OneField(view, self.field.path, "key"), self.seed)

    def view_of_part(self, side: int) -> View:
        return self.view.in_order(Masked(self.view.order, partial(self.part, side)), Lineage(parts=((self, side),)))

    def _hashes_like(self, earlier: "HashSplit") -> bool:
        """Whether the keys are those of an earlier split, if only as an id that is each element's position."""
        if self.field is None or self.seed != earlier.seed:
            return False  # The positions in a part have no gaps, so they are hashed evenly again.
        if earlier.field is not None and (earlier.field.path == self.field.path or self._is_renamed(earlier.field)):
            return True
        start = earlier.view.in_order(part_of(earlier.view.order, 0, min(earlier.view.length(), _COMPARED_KEYS)))
        if not start.length() or not start.projection.has(self.field.path):
            return False
        ours = OneField(start, self.field.path, "key")
        if not _can_be_a_key(ours):
            return False
        theirs = earlier.field and OneField(start, earlier.field.path, "key")
        return np.array_equal(np.concatenate(list(_words(start, ours))), np.concatenate(list(_words(start, theirs))))

    def _is_renamed(self, earlier: OneField) -> bool:
        ours = self.field and self.field.view.projection
        if not ours or not ours.renames or ours.table is not earlier.view.table:
            return False
        return ours.columns == earlier.view.projection.columns

    def change_to(self, side: int) -> str | None:
        if self.depth:
            return "a part that is split again by the same key and seed gets the fractions that were asked for"
        if side in self._outcome.changed_by_copies:
            return "all the copies of a repeated element are in one part"
        return None

    def part(self, side: int) -> tuple[Bitmap, str]:
        """Its elements, and the name that a loader's state knows it by."""
        bitmap = self._outcome.bitmaps[side]
        if not bitmap.ones_before[-1] and (1 - self._fractions[side]) ** self._outcome.least_keys < _IMPOSSIBLE:
            raise ValueError(
                f"Part {side} of this split would be empty, because these elements were picked by an earlier split "
                f"with the same keys and seed. Pass another seed, such as seed={self.seed + 1}"
            )
        name = f"split {self._fractions} {self.seed} {self.field and self.field.view.projection.digest} {side}"
        has_changed = self.change_to(side) is not None
        return bitmap, f"{name} {self.depth}" if has_changed else name

    def points(self, words: Array) -> Array:
        key = derive_key(self.seed, "split", *([self.depth] if self.depth else []))
        return np.asarray(scramble(words, key) >> np.uint64(11))

    def sides(self, points: Array) -> Array:
        ends = list(accumulate(self._fractions))
        sides = np.zeros(len(points), np.min_scalar_type(len(ends)))
        for end in ends[:-1]:
            sides += points >= np.uint64(round(end / ends[-1] * 2**53))
        return sides

    @cached_property
    def _outcome(self) -> _Outcome:
        count, done = len(self._fractions), 0
        # Copies have equal keys anyway.
        copies = _Copies(self.view, count) if self.field is None and may_repeat([self.view]) else None
        packed, is_hit = [bytearray() for _ in range(count)], np.zeros(1 << _COUNTED_BITS, bool)
        for words in _words(self.view, self.field):
            sides = self.sides(points := self.points(words))
            if copies is not None:
                sides = copies.sides_of_first(np.arange(done, done := done + len(words)), sides)
            elif self.field is not None:
                is_hit[points >> np.uint64(53 - _COUNTED_BITS)] = True
            for side, bits in enumerate(packed):
                bits += np.packbits(sides == side).tobytes()
        bitmaps = [Bitmap.of(np.frombuffer(bits, np.uint8)) for bits in packed]
        return _Outcome(bitmaps, copies.changed if copies else set(), int(is_hit.sum()))


class _Copies:
    """The part that each stored element went to when the view first had it, which its later copies follow."""

    def __init__(self, view: View, num_parts: int) -> None:
        self.changed: set[int] = set()
        self._view = view
        self._identities = Identities([view])
        self._sides = np.zeros(self._identities.count, np.min_scalar_type(num_parts))  # Counted from 1.

    def sides_of_first(self, positions: Array, sides: Array) -> Array:
        """Call it for all positions of the view in order, with the parts that their own hashes give."""
        numbers = self._identities.at(self._view.table, self._view.order.locate(positions))
        unseen = np.flatnonzero(self._sides[numbers] == 0)
        new, firsts = np.unique(numbers[unseen], return_index=True)
        self._sides[new] = sides[unseen[firsts]] + 1
        found = self._sides[numbers] - 1
        moved = found != sides
        self.changed.update(np.union1d(sides[moved], found[moved]).tolist())
        return np.asarray(found)


def _words(view: View, field: OneField | None) -> Iterator[Array]:
    length = view.length()
    if field is None:
        positions = (np.arange(start, min(start + _AT_ONCE, length)) for start in range(0, length, _AT_ONCE))
        presence = _presence(view)
        yield from positions if presence is None else map(Bitmap.of(np.packbits(presence)).find, positions)
        return
    size = 8 * max(1, int(_KEY_BYTES_AT_ONCE / (view.order.element_bytes + 8)) // 8)
    with closing(
        in_batches(field.view.chunks(size), repeat(size), field.view.projection.schema.columns, False)
    ) as chunks:
        for chunk in chunks:
            (batch, rows), words = field.values_in(chunk), np.full(chunk.size, _MISSING)
            if batch is not None and len(rows):
                words[rows] = _batch_words(batch, len(rows))
            yield words


def _batch_words(batch: Any, count: int) -> Array:
    if isinstance(batch, VarLen):
        values, offsets = batch.values, batch.offsets
    else:
        values, offsets = batch.reshape(-1), np.arange(count + 1) * math.prod(batch.shape[1:])
    words = _item_words(values)
    # An array's word is a sum in which each item counts with its place. A single item keeps its own word.
    places = np.arange(len(words)) - np.repeat(offsets[:-1], np.diff(offsets))
    later = np.flatnonzero(places)
    words[later] = scramble(words[later] ^ scramble(places[later], 0), 0)
    sums = np.concatenate([np.zeros(1, _WORD), words.cumsum(dtype=_WORD)])
    return np.asarray(np.diff(sums[offsets]))


def _item_words(values: Array) -> Array:
    values = dtypes.in_numpy_dtype(values)
    kind = values.dtype.kind
    if kind == "O":
        return np.fromiter(map(_object_word, values), _WORD, len(values))
    if kind in "mM":
        return _time_words(values)
    if kind == "c":
        return np.asarray(
            _float_words(values.real) + _float_words(values.imag) * np.uint64(derive_key("imaginary") | 1)
        )
    return _float_words(values) if kind == "f" else values.astype(_WORD)


def _float_words(values: Array) -> Array:
    """A whole number has the word of that integer."""
    with np.errstate(invalid="ignore"):
        floats = values.astype(np.float64)
        is_whole = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & (floats < 2.0**64)
    words = np.where(np.isnan(floats), _MISSING, floats.view(_WORD))
    sizes = np.abs(floats[is_whole]).astype(_WORD)
    words[is_whole] = np.where(floats[is_whole] < 0, -sizes, sizes)
    return words


def _time_words(values: Array) -> Array:
    """The number of attoseconds, or for a span of months the number of those, modulo 2**64."""
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in _MONTHS:
        values = values.astype("datetime64[D]")
    unit, multiple = np.datetime_data(values.dtype)
    scale = (_ATTOSECONDS | _MONTHS)[unit] * multiple % 2**64
    return np.where(np.isnat(values), _MISSING, values.view(_WORD) * np.uint64(scale))


def _object_word(value: Any) -> int:
    if isinstance(value, str):
        value = dtypes.encode_text(value)
    if isinstance(value, bytes):
        return int.from_bytes(hashlib.blake2b(value, digest_size=8).digest(), "little")
    if value is None:
        return int(_MISSING)
    if isinstance(value, uuid.UUID):
        return _object_word(str(value))
    if isinstance(value, decimal.Decimal):
        return _object_word(int(value) if value.is_finite() and value == int(value) else float(value))
    if isinstance(value, int):
        return value % 2**64
    if isinstance(value, float):
        return int(_float_words(np.array([value]))[0])
    return _object_word(json.dumps(value, sort_keys=True))
