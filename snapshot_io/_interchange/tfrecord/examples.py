"""The parser of many Examples or SequenceExamples at once, which gives a column for each feature."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from snapshot_io import _kernels
from snapshot_io._base.limits import MAX_FEATURES
from snapshot_io._base.profiling import timed
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import JoinedStrings
from snapshot_io._columns.containers import equal_groups, offsets_of
from snapshot_io._columns.dtypes import INT64, UINT8, Array, DType
from snapshot_io._interchange.tfrecord.lockstep import (
    FIELD_1,
    FIELD_2,
    FIELD_3,
    ByteSpans,
    IrregularMessage,
    WireReader,
)
from snapshot_io._interchange.tfrecord.records import Records
from snapshot_io._proto.example_pb2 import SequenceExample

# A Feature's kind is the tag of its list.
NO_KIND, BYTES_LIST, FLOAT_LIST, INT64_LIST = 0, FIELD_1, FIELD_2, FIELD_3
KIND_NAMES = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}


def kind_of(dtype: DType) -> int:
    """The kind of Feature that stores such values."""
    if dtypes.is_string(dtype):
        return BYTES_LIST
    return FLOAT_LIST if dtypes.in_numpy_dtype(np.empty(0, dtype)).dtype.kind == "f" else INT64_LIST


class FeatureColumn(NamedTuple):
    """The Features of one name. Each has a row, a kind and a count. `values` has those of each kind end to end."""

    rows: Array
    kinds: Array
    counts: Array
    values: dict[int, Array]

    def first_with(self, kind: int) -> int:
        """The position of the first Feature that has a value of that kind."""
        return int(((self.kinds == kind) & (self.counts > 0)).argmax())


class FeatureListColumn(NamedTuple):
    """The FeatureLists of one name. Each has a row and a length. The rows of `steps` count through all of them."""

    rows: Array
    lengths: Array
    steps: FeatureColumn

    def row_of(self, step: int) -> int:
        return int(self.rows[np.cumsum(self.lengths).searchsorted(step, "right")])


class Examples(NamedTuple):
    """Some parsed records, as columns by name. Only SequenceExamples have feature lists."""

    context: dict[str, FeatureColumn]
    feature_lists: dict[str, FeatureListColumn]


NO_FEATURE = FeatureColumn(np.empty(0, INT64), np.empty(0, UINT8), np.empty(0, INT64), {})


class NotAnExample(Exception):
    """The error for a record, in `row`, that is no Example or SequenceExample, or holds more than those do."""

    def __init__(self, row: int) -> None:
        self.row = row


class _TooManyFeatures(Exception):
    """The error for records whose features have more names than the limit allows."""


def too_many_features(records: Records) -> Exception:
    reason = f"with the records from there on, the features have over {MAX_FEATURES:,} names, which is the limit"
    return records.file.unsupported(records.place(0), reason, "Store names that keep changing as a feature's values.")


@timed("decode")
def parse_examples(records: Records) -> Examples:
    """Raises NotAnExample for the first record that is none."""
    if (context := _by_kernel(records)) is not None:
        return Examples(context, {})
    wire = WireReader(records.data)
    try:
        try:
            return _parsed(wire, records.payloads)
        except IrregularMessage:
            rewritten = [_rewritten(record, row) for row, record in enumerate(wire.strings(records.payloads))]
        bounds = offsets_of([len(record) for record in rewritten]) + 8
        return _parsed(WireReader(b"".join([bytes(8), *rewritten])), ByteSpans(bounds[:-1], bounds[1:]))
    except _TooManyFeatures:
        raise too_many_features(records) from None


def _by_kernel(records: Records) -> dict[str, FeatureColumn] | None:
    """It takes only Examples in the usual layout, in which each name has values of one kind."""
    found = _kernels.compiled and _kernels.compiled.parse_examples(records.data, *records.payloads)
    if found is None:
        return None
    features = {}
    for name, kind, rows, kinds, counts, values, bounds in found:
        if kind == BYTES_LIST:
            values = JoinedStrings(values, bounds, is_text=False)
        try:
            features[name.decode()] = FeatureColumn(rows, kinds, counts, {} if kind == NO_KIND else {kind: values})
        except UnicodeDecodeError:
            return None
    return features


def _rewritten(record: bytes, row: int) -> bytes:
    """The record as protobuf itself writes it: in order, with numbers packed, and with the last of equal keys."""
    try:
        message = SequenceExample.FromString(record)
    except (DecodeError, UnicodeDecodeError):
        raise NotAnExample(row) from None
    whole = message.SerializeToString()
    message.DiscardUnknownFields()
    # A message with Examples inside it can parse too. Each of their map entries is then taken for a name.
    has_nested_entries = any(name.startswith("\n") for name in message.context.feature)
    if has_nested_entries or len(message.SerializeToString()) != len(whole):
        raise NotAnExample(row)
    return whole


def _parsed(wire: WireReader, records: ByteSpans) -> Examples:
    context = wire.first_if(records, wire.first_tags(records) == FIELD_1)
    rest = ByteSpans(context.stops, records.stops)
    lists = wire.first_if(rest, wire.first_tags(rest) == FIELD_2)
    _expect_end(lists, records)
    examples = Examples({}, {})
    rows, keys, features = _entries(wire, context)
    kinds, contents = _lists_in(wire, features)
    for name, own in _by_name(wire, keys, rows):
        examples.context[name] = _feature(wire, rows[own], kinds[own], contents.take(own))
    if (lists.starts < lists.stops).any():
        rows, keys, feature_lists = _entries(wire, lists)
        for name, own in _by_name(wire, keys, rows):
            lengths, steps = wire.repeated(feature_lists.take(own))
            feature = _feature(wire, np.arange(len(steps.starts)), *_lists_in(wire, steps))
            examples.feature_lists[name] = FeatureListColumn(rows[own], lengths, feature)
    return examples


def _expect_end(last_fields: ByteSpans, messages: ByteSpans) -> None:
    if (last_fields.stops != messages.stops).any():
        raise IrregularMessage


def _entries(wire: WireReader, maps: ByteSpans) -> tuple[Array, ByteSpans, ByteSpans]:
    """The row, the key and the value of each entry of some maps."""
    counts, entries = wire.repeated(maps)
    keys = wire.first(entries, FIELD_1)
    values = wire.first(ByteSpans(keys.stops, entries.stops), FIELD_2)
    _expect_end(values, entries)
    return np.repeat(np.arange(len(counts)), counts), keys, values


def _by_name(wire: WireReader, keys: ByteSpans, rows: Array) -> Iterator[tuple[str, Array]]:
    """Each name, with the positions of its entries."""
    names, numbers = wire.numbered(keys)
    if len(names) > MAX_FEATURES:
        raise _TooManyFeatures
    # Numpy sorts such narrow numbers in linear time.
    for number, own in equal_groups(numbers.astype(np.min_scalar_type(len(names)))):
        own_rows = rows[own]
        if (own_rows[1:] == own_rows[:-1]).any():
            raise IrregularMessage
        try:
            name = names[number].decode()
        except UnicodeDecodeError:
            raise IrregularMessage from None
        yield name, own


def _lists_in(wire: WireReader, features: ByteSpans) -> tuple[Array, ByteSpans]:
    """Each Feature's kind, and its BytesList or its packed numbers."""
    kinds = wire.first_tags(features)
    has_numbers = (kinds == FLOAT_LIST) | (kinds == INT64_LIST)
    lists = wire.first_if(features, has_numbers | (kinds == BYTES_LIST))
    _expect_end(lists, features)
    has_numbers &= wire.first_tags(lists) == FIELD_1
    packed = wire.first_if(lists, has_numbers)
    if ((packed.stops != lists.stops) & (kinds != BYTES_LIST)).any():
        raise IrregularMessage
    return kinds, ByteSpans(packed.starts, lists.stops)


def _feature(wire: WireReader, rows: Array, kinds: Array, contents: ByteSpans) -> FeatureColumn:
    if len(kinds) and kinds[0] != NO_KIND and (kinds == kinds[0]).all():
        counts, values = _values(wire, int(kinds[0]), contents)
        return FeatureColumn(rows, kinds, counts, {int(kinds[0]): values} if len(values) else {})
    feature = FeatureColumn(rows, kinds, np.zeros(len(kinds), INT64), {})
    for kind in KIND_NAMES:
        if (own := kinds == kind).any():
            feature.counts[own], values = _values(wire, kind, contents.take(own))
            if len(values):
                feature.values[kind] = values
    return feature


def _values(wire: WireReader, kind: int, contents: ByteSpans) -> tuple[Array, Array]:
    if kind == BYTES_LIST:
        counts, strings = wire.repeated(contents)
        return counts, wire.strings(strings)
    return wire.floats(contents) if kind == FLOAT_LIST else wire.integers(contents)
