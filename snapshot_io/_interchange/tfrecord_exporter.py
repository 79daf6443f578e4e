"""The exporter to TFRecord: from fields of any structure to flat features, and on to Examples.

A feature is named by the keys that lead to its field, and has all of that field's values in one element, end to end.
What it takes to put those back in shape goes into further features: `shape`, `lengths` and `valid`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from snapshot_io._base.errors import Problem, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_PROTOBUF_BYTES
from snapshot_io._codecs.checksum import checksum_of
from snapshot_io._codecs.wire import field_start
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import (
    Chunk,
    Column,
    TensorSpec,
    as_varlen,
    empty_column,
    flat_values,
    is_fixed,
    object_array,
    with_values,
)
from snapshot_io._columns.containers import in_slots, offsets_of
from snapshot_io._columns.dtypes import INT64, STR, UINT8, Array, DType
from snapshot_io._formats.tensorflow.records import TRAILER_BYTES, mask, record_header
from snapshot_io._interchange.exporting import Exporter
from snapshot_io._interchange.tfrecord_parsing import BYTES_LIST, FLOAT_LIST, kind_of
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import IS_PRESENT, UNKNOWN, ListType, NullableType, RecordType, TensorType
from snapshot_io._schema.widening import convert, join
from snapshot_io._views.snapshot import Snapshot, view_of

_Keys = tuple[str, ...]
_field_start = lru_cache(1 << 14)(field_start)
_record_header = lru_cache(1 << 14)(record_header)
_ANY_LISTS = NullableType(ListType(UNKNOWN))


class _FlatFeature(NamedTuple):
    """One feature of some rows. Each row has `counts` of the values, or lacks the feature if it isn't `present`."""

    name: str
    dtype: DType
    values: Array
    counts: Array
    present: Array


def _flattened(field: FieldType, columns: Sequence[Column], keys: _Keys = (), depth: int = 0) -> Iterator[_FlatFeature]:
    """`depth` counts the lists around the field. The names depend only on the type."""
    if isinstance(field, RecordType):
        for key, (member, own) in field.by_key(columns).items():
            yield from _flattened(member, own, (*keys, str(key)), depth)
    elif isinstance(field, NullableType):
        states, inner_columns, _ = field.unwrapped(columns)
        valid = states == IS_PRESENT
        if depth:
            yield _one_each(keys, "valid", depth, valid)
        for flat in _flattened(field.inner, inner_columns, keys, depth):
            yield flat._replace(counts=in_slots(flat.counts, valid), present=in_slots(flat.present, valid))
    elif isinstance(field, ListType):
        lengths, inner_columns, _ = field.unwrapped(columns)
        if depth or not field.inner.columns:
            yield _one_each(keys, "lengths", depth, lengths)
        for flat in _flattened(field.inner, inner_columns, keys, depth + 1):
            counts = np.diff(offsets_of(flat.counts)[offsets_of(lengths)])
            yield flat._replace(counts=counts, present=np.ones(len(counts), bool))
    elif isinstance(field, TensorType):
        arrays = as_varlen(field.batch(columns))
        if field.spec.dtype in dtypes.BOXES:
            texts = with_values(arrays, object_array(list(map(str, arrays.values))))
            yield from _arrays(keys, texts, TensorSpec(field.spec.shape, STR), depth)
        else:
            yield from _arrays(keys, arrays, field.spec, depth)
    else:
        for name, column, spec in zip(field.column_names(), columns, field.columns, strict=True):
            yield from _arrays((*keys, name) if len(columns) > 1 else keys, column, spec, depth)


def _name(keys: _Keys) -> str:
    return "/".join(keys) if keys else "value"


def _one_each(keys: _Keys, word: str, depth: int, values: Array) -> _FlatFeature:
    name = _name((*keys, word if depth < 2 else f"{word}_{depth}"))
    return _FlatFeature(name, values.dtype, values, np.ones(len(values), INT64), np.ones(len(values), bool))


def _arrays(keys: _Keys, column: Column, spec: TensorSpec, depth: int) -> Iterator[_FlatFeature]:
    arrays = as_varlen(column)
    present = np.ones(len(arrays), bool)
    yield _FlatFeature(_name(keys), spec.dtype, arrays.values, np.diff(arrays.offsets), present)
    shape = spec.shape
    count_tells_shape = shape is not None and shape.count(None) < 2 and 0 not in shape and not depth
    if not count_tells_shape and not is_fixed(shape):
        is_axis = arrays.shapes >= 0
        ranks = is_axis.sum(axis=1)
        yield _FlatFeature(_name((*keys, "shape")), INT64, arrays.shapes[is_axis], ranks, present)
        if shape is None and depth:
            yield _one_each(keys, "rank", 0, ranks)


class _LossyValue(Exception):
    """The error for a value that would not be read back as it is. `needs_rounding` if rounding is all it lacks."""

    def __init__(self, flat: _FlatFeature, index: int, reason: str, needs_rounding: bool = False) -> None:
        super().__init__(f"the feature {flat.name!r} has {flat.values.item(index)!r:.80}, {reason}")
        self.row = int(np.cumsum(flat.counts).searchsorted(index, "right"))
        self.needs_rounding = needs_rounding


def _in_field(number: int, contents: Sequence[bytes]) -> list[bytes]:
    return [_field_start(number, len(content)) + content for content in contents]


def _joined_in_groups(pieces: Sequence[bytes], lengths: Array) -> list[bytes]:
    return [b"".join(pieces[start:stop]) for start, stop in pairwise(offsets_of(lengths).tolist())]


def _features_of(flat: _FlatFeature, round_floats: bool) -> list[bytes]:
    """A Feature for each row. That of a row which lacks it has no kind."""
    kind = kind_of(flat.dtype)
    if kind == BYTES_LIST:
        lists = _joined_in_groups(_in_field(1, _strings(flat)), flat.counts)
    else:
        if kind == FLOAT_LIST:
            data, bounds = _floats(flat, round_floats).tobytes(), 4 * offsets_of(flat.counts)
        else:
            data, sizes = _varints(_integers(flat))
            bounds = offsets_of(sizes)[offsets_of(flat.counts)]
        lists = [_field_start(1, b - a) + data[a:b] if a < b else b"" for a, b in pairwise(bounds.tolist())]
    features = _in_field(kind >> 3, lists)
    for row in np.flatnonzero(~flat.present).tolist():
        features[row] = b""
    return features


def _entries_of(name: str, values: Sequence[bytes], present: Array) -> list[bytes]:
    """For each row the entry of a map, or nothing."""
    (key,) = _in_field(1, [name.encode()])
    entries = _in_field(1, [key + _field_start(2, len(value)) + value for value in values])
    for row in np.flatnonzero(~present).tolist():
        entries[row] = b""
    return entries


def _framed(payloads: Sequence[bytes]) -> bytes:
    pieces = []
    for payload in payloads:
        pieces += [_record_header(len(payload)), payload, mask(checksum_of(payload)).to_bytes(TRAILER_BYTES, "little")]
    return b"".join(pieces)


def _strings(flat: _FlatFeature) -> list[bytes]:
    if flat.dtype != STR:
        return list(flat.values)
    strings = []
    for index, text in enumerate(flat.values):
        try:
            strings.append(text.encode("utf-8", "surrogateescape"))
        except UnicodeEncodeError:
            raise _LossyValue(flat, index, "which has half of a surrogate pair, and so is no UTF-8") from None
    return strings


def _floats(flat: _FlatFeature, round_floats: bool) -> Array:
    values = dtypes.in_numpy_dtype(flat.values)
    with np.errstate(all="ignore"):
        floats = values.astype("<f4")
        is_same = (floats == values) | np.isnan(values)
    if not is_same.all():
        if (is_too_large := np.isinf(floats) & ~is_same).any():
            raise _LossyValue(flat, int(is_too_large.argmax()), "which is outside the range of an Example's float32")
        if not round_floats:
            raise _LossyValue(flat, int(is_same.argmin()), "which an Example's float32 doesn't hold exactly", True)
    return floats


def _integers(flat: _FlatFeature) -> Array:
    integers = flat.values.astype(INT64, copy=False)
    if flat.dtype == np.uint64 and (integers < 0).any():
        raise _LossyValue(flat, int((integers < 0).argmax()), "which is too large for an Example's int64")
    return integers


def _varints(integers: Array) -> tuple[bytes, Array]:
    """All their bytes, and how many each has."""
    left = integers.astype(np.uint64)
    width = max(1, -(-int(left.max(initial=0)).bit_length() // 7))
    table, is_used = np.empty((len(left), width), UINT8), np.ones((len(left), width + 1), bool)
    for place in range(width):
        is_used[:, place + 1] = goes_on = left > 127
        table[:, place] = left.astype(UINT8) | goes_on * np.uint8(128)
        left >>= np.uint64(7)
    return table[is_used[:, :width]].tobytes(), is_used[:, :width].sum(axis=1)


# A feature of the steps, how many steps each row has, and whether the row has the list at all.
_Steps = tuple[_FlatFeature, Array, Array]


class TFRecordExporter(Exporter):
    """The exporter that writes each element as an Example, a SequenceExample or a record of its own bytes."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._view = view_of(snapshot)
        self._view.projection.refuse_opaque_fields()
        self._root = self._view.projection.schema.root
        self._is_raw = self._root.spec == TensorSpec((), bytes)
        self._list_types = _feature_list_types(self._root)
        context, lists = self._features(Chunk(0, [empty_column(spec) for spec in self._root.columns]))
        _check(context)
        _check([flat for flat, _, _ in lists])

    def write(self, stream: BinaryIO) -> Iterator[int]:
        done = 0
        with closing(self._view.chunks()) as chunks:
            for chunk in chunks:
                try:
                    payloads = self._payloads(chunk)
                except _LossyValue as error:
                    raise _refusal(error, done + error.row) from None
                for row, payload in enumerate(payloads):
                    if len(payload) > MAX_PROTOBUF_BYTES:
                        raise UnsupportedError(
                            f"Element {done + row} is over the limit of 2 GiB for a record. Split it."
                        )
                stream.write(_framed(payloads))
                done += chunk.size
                yield chunk.size

    def _features(self, chunk: Chunk) -> tuple[list[_FlatFeature], list[_Steps]]:
        if self._list_types is None:
            return list(_flattened(self._root, chunk.columns)), []
        context, (lists, columns) = self._root.by_field(chunk.columns)
        steps: list[_Steps] = []
        for key, (field, own) in lists.by_key(columns).items():
            wanted = self._list_types[key]
            steps += _steps(key, wanted, convert(field, own, chunk.size, wanted))
        return list(_flattened(*context)), steps

    def _payloads(self, chunk: Chunk) -> list[bytes]:
        if self._is_raw:
            return list(flat_values(chunk.columns[0]))
        context, lists = self._features(chunk)
        entries = [_entries_of(flat.name, _features_of(flat, self.round_floats), flat.present) for flat in context]
        examples = _in_field(1, _side_by_side(entries, chunk.size))
        if self._list_types is None:
            return examples
        entries = [self._list_entries(*steps) for steps in lists]
        return _side_by_side([examples, _in_field(2, _side_by_side(entries, chunk.size))], chunk.size)

    def _list_entries(self, flat: _FlatFeature, lengths: Array, present: Array) -> list[bytes]:
        try:
            steps = _in_field(1, _features_of(flat, self.round_floats))
        except _LossyValue as error:
            error.row = int(np.cumsum(lengths).searchsorted(error.row, "right"))
            raise
        return _entries_of(flat.name, _joined_in_groups(steps, lengths), present)


def _side_by_side(columns: list[list[bytes]], count: int) -> list[bytes]:
    return list(map(b"".join, zip(*columns, strict=True))) if columns else [b""] * count


def _feature_list_types(root: FieldType) -> dict[str, FieldType] | None:
    """If the elements have the form of a SequenceExample, the type of each feature list as a list that may be None."""
    if root.keys != ["context", "feature_lists"] or not all(field.is_dict for field in root.fields):
        return None
    try:
        return {key: join(_ANY_LISTS, field.declared(False)) for key, field in root.fields[1].members.items()}
    except TypeMismatch:
        return None


def _steps(key: str, field: Any, columns: Sequence[Column]) -> list[_Steps]:
    """`field` is a nullable around a list."""
    states, list_columns, _ = field.unwrapped(columns)
    lengths, item_columns, count = field.inner.unwrapped(list_columns)
    flats = list(_flattened(field.inner.inner, item_columns, (key,)))
    # Steps that never have a value still have a number.
    nothing = np.zeros(count, np.int64)
    flats = flats or [_FlatFeature(key, nothing.dtype, nothing[:0], nothing, nothing.astype(bool))]
    present = states == IS_PRESENT
    return [(flat, in_slots(lengths, present), present) for flat in flats]


def _check(features: list[_FlatFeature]) -> None:
    for flat in features:
        if flat.dtype.kind == "c":
            what = f"A TFRecord can't hold the field {flat.name!r}, which is {flat.dtype}."
            advice = "Leave it out {}, or export to Parquet."
            raise UnsupportedError(
                Problem(what, advice.format("with select()"), advice.format("by naming the others with --field"))
            )
    for name, count in Counter(flat.name for flat in features).items():
        if count > 1 or name.encode(errors="replace").decode() != name:
            reason = f"would be the name of {count} features" if count > 1 else "is no UTF-8"
            raise UnsupportedError(f"In a TFRecord, {name!r} {reason}. Rename the field, or leave it out.")


def _refusal(error: _LossyValue, index: int) -> UnsupportedError:
    what = f"Element {index}: {error}."
    if error.needs_rounding:
        return UnsupportedError(
            Problem(what, "To round such values, pass round_floats=True.", "To round such values, give --round-floats.")
        )
    return UnsupportedError(Problem(what, "Leave that field out, or export to Parquet."))
