"""The decoding of the flat features of Examples into the nested batch that features.json describes.

A tensor's feature is named by the keys that lead to it. It has the values of all the items of the sequences around it,
end to end. Inside two or more sequences that feature is `ragged_flat_values`, beside `ragged_row_lengths_0` and so on.
"""

import contextlib
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.limits import MAX_PROTOBUF_BYTES
from snapshot_io._columns.batches import ListBatch
from snapshot_io._columns.columns import densified, object_array
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import BYTES, INT64, STR, Array, DType
from snapshot_io._interchange.tfds.features import Node, Sequence, Tensor
from snapshot_io._interchange.tfrecord.examples import (
    KIND_NAMES,
    NO_FEATURE,
    NO_KIND,
    FeatureColumn,
    kind_of,
)
from snapshot_io._interchange.tfrecord.layout import in_rows, values_of

_Fixed = tuple[int | None, ...]  # For each sequence around a feature, its length if that is fixed.


class FeatureMismatch(Exception):
    """The error for a record, in `row`, that is not as features.json says."""

    def __init__(self, name: str, reason: str, row: int) -> None:
        super().__init__(f"the feature {name!r} {reason}, which doesn't agree with features.json")
        self.row = row


class _Items(NamedTuple):
    """A batch, and for each sequence around it, from the outside in, the lengths that group it into records."""

    batch: Any
    lengths: list[Array]


def _require(is_sound: Array, name: str, reason: str, lengths: list[Array] | None = None) -> None:
    """`is_sound` is about items, which `lengths` group into records."""
    if not is_sound.all():
        row = int(is_sound.argmin())
        for level in reversed(lengths or []):
            row = int(np.cumsum(level).searchsorted(row, "right"))
        raise FeatureMismatch(name, reason, row)


class FeatureDecoder:
    """The decoder of the features of `count` records. `inflated_bytes` counts what their zlib tensors came to."""

    def __init__(self, features: dict[str, FeatureColumn], count: int) -> None:
        self._features, self._count = features, count
        self.inflated_bytes = 0

    def batch(self, root: Node) -> Any:
        return self._items(root, "", ()).batch

    def _items(self, node: Node, name: str, fixed: _Fixed) -> _Items:
        if isinstance(node, Tensor):
            return self._tensors(node, name, fixed) if fixed else _Items(self._single(node, name), [])
        if isinstance(node, Sequence):
            batch, (*outer, own) = self._items(node.item, name, (*fixed, node.length))
            if node.length is not None:
                _require(own == node.length, name, f"has another length than {node.length}", outer)
            return _Items(ListBatch(batch, offsets_of(own)), outer)
        members = {key: self._items(member, f"{name}/{key}" if name else key, fixed) for key, member in node.items()}
        return _Items({key: items.batch for key, items in members.items()}, _shared_lengths(name, [*members.values()]))

    def _single(self, tensor: Tensor, name: str) -> Any:
        """The batch of a tensor that is in no sequence."""
        if not tensor.is_optional and tensor.dtype != STR:
            return self._tensors(tensor, name, ()).batch
        names = [f"{name}/shape", f"{name}/value"] if tensor.stores_shape else [name]
        stored = self._features.get(names[-1], NO_FEATURE)
        rows = stored.rows[stored.kinds != NO_KIND]
        if not len(rows):
            return None
        present = FeatureDecoder({own: _within(self._features.get(own, NO_FEATURE), rows) for own in names}, len(rows))
        try:
            batch = present._tensors(tensor, name, ()).batch
        except FeatureMismatch as error:
            error.row = int(rows[error.row])
            raise
        self.inflated_bytes += present.inflated_bytes
        return in_rows(batch, rows, self._count)

    def _tensors(self, tensor: Tensor, name: str, fixed: _Fixed) -> _Items:
        if tensor.encoding == "none":
            values, sizes, lengths = self._flat(name, tensor.dtype, tensor.shape, fixed)
            return _Items(_shaped(values, _shapes_from(sizes, tensor, name, lengths), tensor), lengths)
        strings, counts, lengths = self._flat(f"{name}/value" if tensor.stores_shape else name, BYTES, (), fixed)
        _require(counts == 1, name, "is missing or has several strings for one tensor", lengths)
        pieces = self._inflated(strings, name, lengths) if tensor.encoding == "zlib" else strings
        sizes, spare = np.divmod(np.fromiter(map(len, pieces), INT64, len(pieces)), tensor.dtype.itemsize)
        _require(spare == 0, name, f"has bytes that are no whole number of {tensor.dtype}", lengths)
        values = np.frombuffer(b"".join(pieces), tensor.dtype)
        if not tensor.stores_shape:
            return _Items(_shaped(values, _shapes_from(sizes, tensor, name, lengths), tensor), lengths)
        stored, ranks, own_lengths = self._flat(f"{name}/shape", INT64, (len(tensor.shape),), fixed)
        _require(ranks == len(tensor.shape), name, "has another rank", own_lengths)
        _shared_lengths(name, [_Items(None, lengths), _Items(None, own_lengths)])
        shapes = stored.reshape(-1, len(tensor.shape))
        known = np.array([-1 if size is None else size for size in tensor.shape])
        fits = np.where(known < 0, shapes >= 0, shapes == known).all(axis=1)
        _require(fits & (shapes.prod(axis=1, dtype=np.float64) == sizes), name, "has another shape", lengths)
        return _Items(_shaped(values, shapes, tensor), lengths)

    def _inflated(self, strings: Array, name: str, lengths: list[Array]) -> list[bytes]:
        pieces = []
        for number, string in enumerate(strings):
            inflater = zlib.decompressobj()
            with contextlib.suppress(zlib.error):
                pieces.append(inflater.decompress(string, MAX_PROTOBUF_BYTES))
            if not inflater.eof:
                _require(np.arange(len(strings)) != number, name, "is no zlib stream of up to 2 GiB", lengths)
        self.inflated_bytes += sum(map(len, pieces))
        return pieces

    def _flat(self, name: str, dtype: DType, shape: _Fixed, fixed: _Fixed) -> tuple[Array, Array, list[Array]]:
        """The values of some items of that shape, how many each item has, and the lengths of the sequences."""
        if not fixed:
            return *self._stored(name, dtype), []
        size = math.prod(size for size in shape if size is not None)
        if len(fixed) == 1:
            values, counts = self._stored(name, dtype)
            outer = counts // size if fixed[0] is None else np.full(self._count, fixed[0])
            sizes = counts // np.maximum(outer, 1)
            _require(sizes * outer == counts, name, "has values that make no whole number of items")
            return values, np.repeat(sizes, outer), [outer]
        values, counts = self._stored(f"{name}/ragged_flat_values", dtype)
        levels = [self._stored(f"{name}/ragged_row_lengths_{level}", INT64) for level in range(len(fixed) - 1)]
        # In each record, a level's lengths add up to the number of what lies inside it.
        inside = [number for _, number in levels[1:]] + [counts]
        for level, ((lengths, number), wanted) in enumerate(zip(levels, inside, strict=True)):
            _require((lengths >= 0) & (lengths <= MAX_PROTOBUF_BYTES), name, "has an impossible length", [number])
            totals = np.diff(offsets_of(lengths)[offsets_of(number)]) * (size if level == len(levels) - 1 else 1)
            _require(totals == wanted, name, "has row lengths that don't add up")
        return values, np.full(levels[-1][0].sum(), size), [levels[0][1], *(lengths for lengths, _ in levels)]

    def _stored(self, name: str, dtype: DType) -> tuple[Array, Array]:
        """A feature's values in that dtype, and how many each record has."""
        feature, kind = self._features.get(name, NO_FEATURE), kind_of(dtype)
        for other in feature.values.keys() - {kind}:
            raise FeatureMismatch(name, f"holds {KIND_NAMES[other]}", int(feature.rows[feature.first_with(other)]))
        counts = np.zeros(self._count, INT64)
        counts[feature.rows] = feature.counts
        stored = values_of(feature, kind)
        if dtype == STR:
            return object_array([string.decode("utf-8", "surrogateescape") for string in stored]), counts
        if dtype in (BYTES, stored.dtype):
            return stored, counts
        with np.errstate(all="ignore"):
            values = stored.astype(dtype)
            is_same = (values.astype(stored.dtype) == stored) | (stored != stored)
        _require(is_same, name, f"has a value that is no {dtype}", [counts])
        return values, counts


def _within(feature: FeatureColumn, rows: Array) -> FeatureColumn:
    """The feature as if there were only the records in `rows`."""
    is_kept = np.isin(feature.rows, rows)
    values = {
        kind: own[np.repeat(is_kept, feature.counts * (feature.kinds == kind))] for kind, own in feature.values.items()
    }
    return FeatureColumn(
        rows.searchsorted(feature.rows[is_kept]), feature.kinds[is_kept], feature.counts[is_kept], values
    )


def _shared_lengths(name: str, members: list[_Items]) -> list[Array]:
    first, *others = [member.lengths for member in members if member.lengths] or [[]]
    for other in others:
        for level, (ours, theirs) in enumerate(zip(first, other, strict=True)):
            _require(ours == theirs, name, "has members of different lengths", first[:level])
    return first


def _shapes_from(sizes: Array, tensor: Tensor, name: str, lengths: list[Array]) -> Array:
    """The shapes of arrays with that many values, in which at most one dimension varies."""
    shapes = np.empty((len(sizes), len(tensor.shape)), INT64)
    shapes[:] = [1 if size is None else size for size in tensor.shape]
    if None in tensor.shape:
        shapes[:, tensor.shape.index(None)] = sizes // np.maximum(shapes.prod(axis=1), 1)
    reason = f"is missing or has values that don't make the shape {tensor.shape}"
    _require(shapes.prod(axis=1) == sizes, name, reason, lengths)
    return shapes


def _shaped(values: Array, shapes: Array, tensor: Tensor) -> Any:
    if None in tensor.shape:
        return densified(VarLen(values, shapes))
    return values.reshape(len(shapes), *tensor.shape)
