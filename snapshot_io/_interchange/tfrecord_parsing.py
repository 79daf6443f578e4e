"""The checked records of a TFRecord file, a few MiB at a time, and their Examples as a column for each feature."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_FEATURES, MAX_PROTOBUF_BYTES, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.batches import rows_of
from snapshot_io._columns.columns import JoinedStrings, object_array
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, UINT8, Array, DType
from snapshot_io._columns.foreign import as_written, with_gaps
from snapshot_io._formats.tensorflow.records import (
    HEADER_BYTES,
    TRAILER_BYTES,
    Framing,
    check_records,
    header_is_intact,
)
from snapshot_io._interchange.importer import Elements, SourceBatch
from snapshot_io._interchange.source_file import SourceFile, place_of_offset
from snapshot_io._proto.example_pb2 import Feature, SequenceExample

# Numpy needs many records in a piece to be quick, and the processor's cache not too many.
_FEWEST_BYTES, _MOST_BYTES, _RECORDS_IN_A_PIECE = MIB, 2 * MIB, 8192
_FRAMING = Framing(checksummed=True, records_per_element=1)

# A Feature's kind is the tag of its list.
NO_KIND, BYTES_LIST, FLOAT_LIST, INT64_LIST = 0, 0x0A, 0x12, 0x1A
KIND_NAMES = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}
_KINDS = {None: NO_KIND, "bytes_list": BYTES_LIST, "float_list": FLOAT_LIST, "int64_list": INT64_LIST}


class Records(NamedTuple):
    """Some checked records of a file.

    Record i lies between `bounds` i and i + 1 of `data`, which starts at `offset` of what the file inflates to.
    """

    data: bytes
    bounds: Array
    file: SourceFile
    offset: int
    is_compressed: bool

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    @property
    def payloads(self) -> tuple[Array, Array]:
        """The start and the stop of each record's content."""
        return self.bounds[:-1] + HEADER_BYTES, self.bounds[1:] - TRAILER_BYTES

    def strings(self) -> list[bytes]:
        starts, stops = self.payloads
        return [self.data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def place(self, row: int) -> str:
        return place_of_offset(self.offset + int(self.bounds[row]), self.is_compressed)

    def cut(self, start: int, stop: int) -> "Records":
        return self._replace(bounds=self.bounds[start : stop + 1])

    def as_piece(self, batch: Any) -> SourceBatch | Elements:
        if all(field is None for field in nests.leaves(batch)):  # Such a batch has no length.
            return Elements(rows_of(batch, self.size), self.file, self.place)
        return SourceBatch(as_written(batch, self.size), self.file, self.place, self.size)

    def in_groups_of(self, most: int) -> Iterator["Records"]:
        return (self.cut(start, start + most) for start in range(0, self.size, most))


def records_in(file: SourceFile, skip: int = 0) -> Generator[Records, None, int]:
    """A file's records after the first `skip`, with their CRCs checked. The result is the number of all of them."""
    count = 0
    with closing(_pieces_of(file)) as pieces:
        for records in pieces:
            if count + records.size > skip:
                yield records.cut(max(skip - count, 0), records.size)
            count += records.size
    return count


def _pieces_of(file: SourceFile) -> Generator[Records, None, None]:
    compression = None if header_is_intact(file.read(0, HEADER_BYTES), 0) else file.compression()
    is_compressed = compression is not None
    can_step_back = not is_compressed and file.storage.parallel_reads == 1
    offset, rest, wanted = 0, b"", _FEWEST_BYTES
    with file.open_through(compression) as stream:
        while True:
            data = rest + stream.read(wanted - len(rest))
            if not data:
                return
            bounds = _FRAMING.find_records(data)
            try:
                if len(bounds) == 1:
                    has_ended = len(data) < wanted
                    wanted = _first_record_bytes(data, file, place_of_offset(offset, is_compressed))
                    if has_ended or (not is_compressed and offset + wanted > file.size):
                        raise Malformed("the file ends in the middle of a record, so it has been cut short")
                    rest = data
                    continue
                check_records(data, bounds)
            except Malformed as error:
                raise file.damaged(place_of_offset(offset + error.offset, is_compressed), error) from None
            yield Records(data, bounds, file, offset, is_compressed)
            used = int(bounds[-1])
            offset += used
            wanted = min(max(used // (len(bounds) - 1) * _RECORDS_IN_A_PIECE, _FEWEST_BYTES), _MOST_BYTES)
            if can_step_back:  # Reading the rest again is cheaper than joining it to what follows.
                stream.seek(offset)
                rest = b""
            else:
                rest = data[used:]
                wanted += len(rest)


def _first_record_bytes(data: bytes, file: SourceFile, place: str) -> int:
    length = int.from_bytes(data[:8], "little")
    if length > MAX_PROTOBUF_BYTES and header_is_intact(data, 0):
        raise file.unsupported(place, f"a record of {length:,} bytes is over the limit of 2 GiB", "Split it.")
    return _FRAMING.end_of_record(data, 0)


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


def values_of(feature: FeatureColumn, kind: int) -> Array:
    if kind in feature.values:
        return feature.values[kind]
    return np.empty(0, object if kind == BYTES_LIST else KIND_NAMES[kind])


def in_rows(present: Any, rows: Array, count: int) -> Any:
    if len(rows) == count:
        return present
    valid = np.zeros(count, bool)
    valid[rows] = True
    return with_gaps(present, valid)


class NotAnExample(Exception):
    """The error for a record, in `row`, that is no Example or SequenceExample, or holds more than those do."""

    def __init__(self, row: int) -> None:
        self.row = row


def too_many_features(records: Records) -> Exception:
    reason = f"with the records from there on, the features have over {MAX_FEATURES:,} names, which is the limit"
    return records.file.unsupported(records.place(0), reason, "Store names that keep changing as a feature's values.")


@timed("decode")
def parse_examples(records: Records) -> Examples:
    """Raises NotAnExample for the first record that is none."""
    if (examples := _by_kernel(records.data, *records.payloads)) is not None:
        return examples
    messages = [_message(record, row) for row, record in enumerate(records.strings())]
    if _kernels.compiled is not None:
        # Protobuf writes the usual layout: in order, with numbers packed, and with the last of equal keys.
        rewritten = [message.SerializeToString() for message in messages]
        bounds = offsets_of([len(record) for record in rewritten])
        examples = _by_kernel(b"".join(rewritten), bounds[:-1], bounds[1:])
    examples = examples or _by_protobuf(messages)
    if max(len(examples.context), len(examples.feature_lists)) > MAX_FEATURES:
        raise too_many_features(records)
    return examples


def _by_kernel(data: bytes, starts: Array, stops: Array) -> Examples | None:
    """It takes only records in the usual layout."""
    found = _kernels.compiled and _kernels.compiled.parse_examples(data, starts, stops)
    if found is None:
        return None
    examples = Examples({}, {})
    for key, is_list, rows, lengths, kinds, counts, joined, bounds, floats, integers in found:
        try:
            name = key.decode()
        except UnicodeDecodeError:
            return None
        if name.startswith("\n"):
            return None
        values = _by_kind(JoinedStrings(joined, bounds, is_text=False), floats, integers)
        if is_list:
            steps = FeatureColumn(np.arange(len(kinds)), kinds, counts, values)
            examples.feature_lists[name] = FeatureListColumn(rows, lengths, steps)
        else:
            examples.context[name] = FeatureColumn(rows, kinds, counts, values)
    return examples


def _by_kind(*values: Any) -> dict[int, Array]:
    return {kind: own for kind, own in zip(KIND_NAMES, values, strict=True) if len(own)}


def _message(record: bytes, row: int) -> SequenceExample:
    try:
        message = SequenceExample.FromString(record)
    except (DecodeError, UnicodeDecodeError):
        raise NotAnExample(row) from None
    size, features = message.ByteSize(), message.context.feature
    message.DiscardUnknownFields()
    # A message with Examples inside it can parse too. Each of their map entries is then taken for a name.
    has_nested_entries = any(name.startswith("\n") and not features[name].ByteSize() for name in features)
    if has_nested_entries or message.ByteSize() != size:
        raise NotAnExample(row)
    return message


def _by_protobuf(messages: list[SequenceExample]) -> Examples:
    context: dict[str, dict[int, Feature]] = defaultdict(dict)  # By name, and then by row.
    lists: dict[str, dict[int, list[Feature]]] = defaultdict(dict)
    for row, message in enumerate(messages):
        for name, feature in message.context.feature.items():
            context[name][row] = feature
        for name, feature_list in message.feature_lists.feature_list.items():
            lists[name][row] = list(feature_list.feature)
    examples = Examples({name: _column(features) for name, features in context.items()}, {})
    for name, own in lists.items():
        steps = _column(dict(enumerate(step for steps in own.values() for step in steps)))
        lengths = np.fromiter(map(len, own.values()), INT64)
        examples.feature_lists[name] = FeatureListColumn(np.fromiter(own, INT64), lengths, steps)
    return examples


def _column(features: dict[int, Feature]) -> FeatureColumn:
    kinds, counts = [], []
    strings: list[bytes] = []
    floats = bytearray()
    integers: list[int] = []
    for feature in features.values():
        kind = feature.WhichOneof("kind")
        values = getattr(feature, kind).value if kind else ()
        kinds.append(_KINDS[kind])
        counts.append(len(values))
        if kind == "bytes_list":
            strings += values
        elif kind == "int64_list":
            integers += values
        elif values:  # A Python float would change the bits of some NaNs.
            floats += feature.float_list.SerializeToString()[-4 * len(values) :]
    by_kind = _by_kind(object_array(strings), np.frombuffer(floats, "<f4"), np.array(integers, INT64))
    return FeatureColumn(np.fromiter(features, INT64), np.array(kinds, UINT8), np.array(counts, INT64), by_kind)
