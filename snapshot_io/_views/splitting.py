"""Which part of a split each element belongs to. Nothing here may change between releases.

A key becomes a 64-bit word that depends on its value alone, and not on the type that it is stored in. The word is
scrambled with the seed into a point between 0 and 1, and the fractions divide that interval.
"""

import decimal
import hashlib
import json
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from snapshot_io._lazy import cached_property
from snapshot_io._order.choices import Bitmap, Masked
from snapshot_io._order.permutation import derive_key, scramble
from snapshot_io._types import dtypes, nests
from snapshot_io._types.batches import Nullable
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import Array
from snapshot_io._types.kinds.json import JsonType
from snapshot_io._types.kinds.none import UnknownType
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._views.fields import OneField
from snapshot_io._views.view import View

_AT_ONCE = 1 << 16  # A multiple of 8, so that packed bits can be joined.
_KEY_BYTES_AT_ONCE = 1 << 22
_WORD = np.dtype(np.uint64)
_MISSING = np.uint64(derive_key("missing"))
_ATTOSECONDS = {"as": 1, "fs": 10**3, "ps": 10**6, "ns": 10**9, "us": 10**12, "ms": 10**15, "s": 10**18}
_ATTOSECONDS |= {unit: seconds * 10**18 for unit, seconds in {"m": 60, "h": 3600, "D": 86400, "W": 604800}.items()}
_MONTHS = {"M": 1, "Y": 12, "generic": 1}


def split(view: View, fractions: Sequence[float], key: Any, seed: int) -> list[View]:
    field = None if key is None else OneField(view, key, "key")
    if field is not None and not isinstance(field.inner, TensorType | JsonType | UnknownType):
        raise ValueError(
            f"The key of a split must be a number, a string or an array, but {nests.field_name(field.path)} is "
            f"{field.inner.spec}. Name a single field, such as ('meta', 'id')"
        )
    sides = _Sides(view, fractions, field, seed)
    name = f"split {list(fractions)} {seed} {field and field.view.projection.digest}"
    return [
        view.in_order(Masked(view.order, partial(sides.bitmap, side), f"{name} {side}"))
        for side in range(len(fractions))
    ]


class _Sides:
    """One pass over the keys serves all the parts."""

    def __init__(self, view: View, fractions: Sequence[float], field: OneField | None, seed: int) -> None:
        self._view = view
        self._field = field
        self._key = derive_key(seed, "split")
        ends = list(accumulate(fractions))
        self._bounds = np.array([round(end / ends[-1] * 2**53) for end in [0, *ends]], _WORD)

    def bitmap(self, side: int) -> Bitmap:
        return self._bitmaps[side]

    @cached_property
    def _bitmaps(self) -> list[Bitmap]:
        packed = [bytearray() for _ in self._bounds[1:]]
        for words in self._words():
            points = scramble(words, self._key) >> np.uint64(11)
            for bits, low, high in zip(packed, self._bounds, self._bounds[1:], strict=False):
                bits += np.packbits((low <= points) & (points < high)).tobytes()
        return [Bitmap.of(np.frombuffer(bits, np.uint8)) for bits in packed]

    def _words(self) -> Iterator[Array]:
        length = self._view.length()
        if self._field is None:
            yield from (np.arange(start, min(start + _AT_ONCE, length)) for start in range(0, length, _AT_ONCE))
            return
        size = 8 * max(1, int(_KEY_BYTES_AT_ONCE / (self._view.order.element_bytes + 8)) // 8)
        with closing(self._field.view.batches(size)) as batches:
            for start, batch in zip(range(0, length, size), batches, strict=True):
                yield _batch_words(self._field.value_in(batch), min(size, length - start))


def _batch_words(batch: Any, count: int) -> Array:
    if batch is None:
        return np.full(count, _MISSING)
    if isinstance(batch, Nullable):
        return np.where(batch.valid, _batch_words(batch.values, count), _MISSING)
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
