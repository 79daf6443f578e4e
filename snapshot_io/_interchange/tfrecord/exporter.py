"""Each element as one record: bytes as they are, a context with feature lists as a SequenceExample, or an Example."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import BinaryIO

import numpy as np

from snapshot_io._errors import Misfit, Problem, UnsupportedError
from snapshot_io._interchange.exporter import Exporter
from snapshot_io._interchange.tfrecord.encoding import (
    Lossy,
    entries_of,
    features_of,
    framed,
    in_field,
    joined_in_groups,
)
from snapshot_io._interchange.tfrecord.flattening import Flat, cannot_hold, flattened, spread
from snapshot_io._limits import MAX_PROTOBUF_BYTES
from snapshot_io._types.columns import Chunk, Column, empty_column, flat_values
from snapshot_io._types.dtypes import Array
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.list import ListType
from snapshot_io._types.kinds.none import UNKNOWN
from snapshot_io._types.kinds.nullable import IS_PRESENT, NullableType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.specs import TensorSpec
from snapshot_io._types.widening import convert, join
from snapshot_io._views.snapshot import Snapshot, view_of

_ANY_LISTS = NullableType(ListType(UNKNOWN))

# A feature of the steps, how many steps each row has, and whether the row has the list at all.
_Steps = tuple[Flat, Array, Array]


class TFRecordExporter(Exporter):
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
                except Lossy as error:
                    raise _refusal(error, done + error.row) from None
                for row, payload in enumerate(payloads):
                    if len(payload) > MAX_PROTOBUF_BYTES:
                        raise UnsupportedError(
                            f"Element {done + row} is over the limit of 2 GiB for a record. Split it."
                        )
                stream.write(framed(payloads))
                done += chunk.size
                yield chunk.size

    def _features(self, chunk: Chunk) -> tuple[list[Flat], list[_Steps]]:
        if self._list_types is None:
            return list(flattened(self._root, chunk.columns)), []
        assert isinstance(self._root, RecordType)
        context, (lists, columns) = self._root.by_field(chunk.columns)
        assert isinstance(lists, RecordType)
        steps: list[_Steps] = []
        for key, (field, own) in zip(lists.keys, lists.by_field(columns), strict=True):
            wanted = self._list_types[key]
            steps += _steps(key, wanted, convert(field, own, chunk.size, wanted))
        return list(flattened(*context)), steps

    def _payloads(self, chunk: Chunk) -> list[bytes]:
        if self._is_raw:
            return list(flat_values(chunk.columns[0]))
        context, lists = self._features(chunk)
        entries = [entries_of(flat.name, features_of(flat, self.round_floats), flat.present) for flat in context]
        examples = in_field(1, _side_by_side(entries, chunk.size))
        if self._list_types is None:
            return examples
        entries = [self._list_entries(*steps) for steps in lists]
        return _side_by_side([examples, in_field(2, _side_by_side(entries, chunk.size))], chunk.size)

    def _list_entries(self, flat: Flat, lengths: Array, present: Array) -> list[bytes]:
        try:
            steps = in_field(1, features_of(flat, self.round_floats))
        except Lossy as error:
            error.row = int(np.cumsum(lengths).searchsorted(error.row, "right"))
            raise
        return entries_of(flat.name, joined_in_groups(steps, lengths), present)


def _side_by_side(columns: list[list[bytes]], count: int) -> list[bytes]:
    return list(map(b"".join, zip(*columns, strict=True))) if columns else [b""] * count


def _feature_list_types(root: FieldType) -> dict[str, NullableType] | None:
    """If the elements have the form of a SequenceExample, the type of each feature list as a list that may be None."""
    if not isinstance(root, RecordType) or root.keys != ["context", "feature_lists"]:
        return None
    context, lists = root.fields
    if not (isinstance(context, RecordType) and context.is_dict and isinstance(lists, RecordType) and lists.is_dict):
        return None
    try:
        joined = {key: join(_ANY_LISTS, field.declared(False)) for key, field in lists.members.items()}
    except Misfit:
        return None
    return {key: field for key, field in joined.items() if isinstance(field, NullableType)}


def _steps(key: str, field: NullableType, columns: Sequence[Column]) -> list[_Steps]:
    assert isinstance(field.inner, ListType)
    states, list_columns, _ = field.unwrapped(columns)
    lengths, item_columns, count = field.inner.unwrapped(list_columns)
    flats = list(flattened(field.inner.inner, item_columns, (key,)))
    # Steps that never have a value still have a number.
    nothing = np.zeros(count, np.int64)
    flats = flats or [Flat(key, nothing.dtype, nothing[:0], nothing, nothing.astype(bool))]
    present = states == IS_PRESENT
    return [(flat, spread(lengths, present), present) for flat in flats]


def _check(features: list[Flat]) -> None:
    for flat in features:
        if flat.dtype.kind == "c":
            raise cannot_hold(flat.name, flat.dtype)
    for name, count in Counter(flat.name for flat in features).items():
        if count > 1 or name.encode(errors="replace").decode() != name:
            reason = f"would be the name of {count} features" if count > 1 else "is no UTF-8"
            raise UnsupportedError(f"In a TFRecord, {name!r} {reason}. Rename the field, or leave it out.")


def _refusal(error: Lossy, index: int) -> UnsupportedError:
    what = f"Element {index}: {error}."
    if error.needs_rounding:
        return UnsupportedError(
            Problem(what, "To round such values, pass round_floats=True.", "To round such values, give --round-floats.")
        )
    return UnsupportedError(Problem(what, "Leave that field out, or export to Parquet."))
