"""Type inference, for values that a collector has refused, and for batches.

A collector takes only what its type already holds, and does so quickly. Everything else comes here. It is collected in
a type of its own, which is then joined with the one so far. Inside a record that happens field by field, and the other
fields keep their collectors. Otherwise a wide table would pay for all its fields whenever one of them widens.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._arrow.origins import TypedRows
from snapshot_io._base.errors import RowTypeMismatch, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import nests
from snapshot_io._columns.batches import ListBatch, Nullable, rows_of, take_rows
from snapshot_io._columns.coercion import is_missing, is_zoned
from snapshot_io._columns.columns import Chunk, JoinedStrings, densified, join_chunks, row_sizes
from snapshot_io._columns.containers import Ragged, VarLen
from snapshot_io._columns.dtypes import INT64, UINT8, JsonValues
from snapshot_io._columns.foreign import ForeignColumn
from snapshot_io._columns.libraries import is_frame
from snapshot_io._columns.nests import ABSENT, Path
from snapshot_io._schema.field_type import Adder, Collecting, Collector, FieldType, Typed, all_kinds
from snapshot_io._schema.kinds import (
    IS_ABSENT,
    IS_NONE,
    IS_PRESENT,
    NONE,
    UNKNOWN,
    JsonType,
    ListType,
    NullableType,
    RecordType,
    TensorType,
)
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._schema.kinds.list import ListCollector, check_hollow_items, items_of
from snapshot_io._schema.kinds.nullable import NullableCollector
from snapshot_io._schema.kinds.record import RecordCollector, tuples_match
from snapshot_io._schema.statistics import NeedsValueScan, ShapeStatistics
from snapshot_io._schema.widening import Clash, convert, join, only_decides, optional, with_members

_PAST_INT64 = (np.dtype(np.uint64), np.dtype(np.float64))


class Collected(NamedTuple):
    """A collector, its type, and the number of values that it holds."""

    collector: Collector
    field: FieldType
    num_values: int


class _Location(NamedTuple):
    """The location of a value in an element. `in_list` is as in `join`."""

    path: Path = ()
    depth: int = 0
    in_list: bool = False


_ELEMENT = _Location()


class _WidenedCollector(Collector):
    """The collector of a field that has widened. The earlier values wait in their own types until it is drained."""

    def __init__(self, earlier: list[tuple[FieldType, Chunk]], num_earlier: int, current: Collector) -> None:
        self.earlier = earlier
        self.num_earlier = num_earlier
        self.current = current
        self.add = current.add  # type: ignore[method-assign]  # This saves a call for every value.

    def add(self, value: Any) -> int:
        return self.current.add(value)

    def adder(self) -> Adder:
        return self.current.adder()

    def truncate(self, count: int) -> None:
        if count >= self.num_earlier:
            self.current.truncate(count - self.num_earlier)
        else:
            self.current.truncate(0)
            starts = accumulate((chunk.size for _, chunk in self.earlier), initial=0)
            self.earlier = [
                (field, chunk.cut(0, min(chunk.size, count - start)))
                for (field, chunk), start in zip(self.earlier, starts, strict=False)
                if start < count
            ]
            self.num_earlier = count

    def drain(self) -> Typed:
        field, columns = self.current.drain()
        chunks = [Chunk(size, convert(own, stored, size, field)) for own, (size, stored) in self.earlier]
        if not chunks or (columns and len(columns[0])):
            chunks.append(Chunk(len(columns[0]) if columns else 0, columns))
        self.earlier, self.num_earlier = [], 0
        return Typed(field, join_chunks(chunks).columns)


class TypeInferrer:
    """The finder of types for the values of one write.

    `hints` has declared types by the keys that lead to them, through any lists and nullables.

    A `known` type is the one that earlier values have in that place. Without `widen`, all that may change in it is what
    empty values have left open, and a first value is refused unless it is an array or a record of such.
    """

    def __init__(self, collecting: Collecting, hints: Mapping[Path, FieldType], widen: bool) -> None:
        self.collecting = copy.copy(collecting)
        self.collecting.widen = widen
        self.widen = widen
        self._hints = hints

    def widening(self) -> "TypeInferrer":
        return TypeInferrer(self.collecting, self._hints, widen=True)

    def widen_for(
        self, so_far: Collected, value: Any, mismatch: TypeMismatch, location: _Location = _ELEMENT
    ) -> tuple[Collected, int]:
        """For a value that a collector has refused: one that holds it too, and the value's size in bytes.

        The two may share parts. To go on with the old one instead, also after an error, truncate it.
        """
        collector, known, count = so_far
        if not isinstance(collector, _WidenedCollector):
            collector.truncate(count)
            return self._widen_parts(so_far, value, location) or self._widen_whole(so_far, value, mismatch, location)
        current = Collected(collector.current, known, count - collector.num_earlier)
        (longer, field, _), size = self.widen_for(current, value, mismatch, location)
        earlier, num_earlier = collector.earlier, collector.num_earlier
        if isinstance(longer, _WidenedCollector):
            earlier, num_earlier, longer = earlier + longer.earlier, num_earlier + longer.num_earlier, longer.current
        return Collected(_WidenedCollector(earlier, num_earlier, longer), field, count + 1), size

    def _widen_whole(
        self, so_far: Collected, value: Any, mismatch: TypeMismatch, location: _Location
    ) -> tuple[Collected, int]:
        collector, known, count = so_far
        if known.is_declared and value is not ABSENT:
            raise mismatch.detached()
        earlier = []
        if count:
            known, columns = copy.deepcopy(collector).drain()
            earlier.append((known, Chunk(count, columns)))
        joined: FieldType
        if value is ABSENT:
            joined = optional(known)
            own = Typed(joined, joined.all_in_state(IS_ABSENT, 1))
        else:
            own, joined = self._joined(value, known, mismatch, location)
        longer = _WidenedCollector(
            [*earlier, (own.field, Chunk(1, own.columns))], count + 1, joined.collector(self.collecting)
        )
        return Collected(longer, joined, count + 1), sum(int(row_sizes(column)[0]) for column in own.columns)

    def _joined(
        self, value: Any, known: FieldType, mismatch: TypeMismatch, location: _Location
    ) -> tuple[Typed, FieldType]:
        """A value's own Typed, and the type that holds both it and `known`."""
        try:
            own = self._value(value, known, location.path, location.depth)
            try:
                joined = join(known, own.field, location.in_list)
            except NeedsValueScan as need:
                need.path = (*location.path, *need.path)
                raise
        except TypeMismatch:
            if self.widen or known is UNKNOWN:
                raise
            raise mismatch.detached() from None
        if not self.widen and not only_decides(known, joined):
            raise mismatch.detached()
        return own, joined

    def _widen_parts(self, so_far: Collected, value: Any, location: _Location) -> tuple[Collected, int] | None:
        """None unless the type is a record or has one inside, and stays of its kind."""
        collector, known, count = so_far
        if not self.widen or known.is_declared or not isinstance(known.innermost(), RecordType) or value is ABSENT:
            return None
        if isinstance(collector, NullableCollector) and isinstance(known, NullableType):
            inner, size = self._extended(
                Collected(collector.inner, known.inner, collector.num_present), value, location
            )
            nullable = known.around(inner.field)
            return Collected(collector.continued(nullable, inner.collector), nullable, count + 1), size + 1
        if isinstance(collector, ListCollector) and isinstance(known, ListType) and isinstance(value, list):
            items, inside = tuple(value), _Location(location.path, location.depth + 1, in_list=True)
            inner, size = Collected(collector.items, known.inner, sum(collector.lengths)), INT64.itemsize
            for item in items:
                inner, item_size = self._extended(inner, item, inside)
                size += item_size
            check_hollow_items(inner.field, len(items))
            lists = known.around(inner.field)
            longer = ListCollector(lists, inner.collector, [*collector.lengths, len(items)])
            return Collected(longer, lists, count + 1), size
        if isinstance(collector, RecordCollector) and isinstance(known, RecordType):
            record = nests.as_record(value)
            if known.is_dict and isinstance(record, Mapping):
                return self._widen_record(collector, known, count, nests.checked_children(record), location)
            if not known.is_dict and isinstance(record, tuple) and tuples_match(known.spec, record):
                return self._widen_record(collector, known, count, dict(zip(known.keys, record, strict=True)), location)
        return None

    def _widen_record(
        self, before: RecordCollector, known: RecordType, count: int, values: dict[Any, Any], location: _Location
    ) -> tuple[Collected, int]:
        members, collectors, total = dict(known.members), dict(zip(known.keys, before.collectors, strict=True)), 0
        for key in known.members | values:
            value = values.get(key, ABSENT)
            try:
                if key not in members:
                    members[key] = absent = optional(self._hints.get((*location.path, key), UNKNOWN))
                    gaps = Chunk(count, absent.all_in_state(IS_ABSENT, count))
                    collectors[key] = _WidenedCollector([(absent, gaps)], count, absent.collector(self.collecting))
                try:
                    total += before.adders[collectors[key]](value)
                    continue
                except TypeMismatch as error:
                    mismatch = error.detached()
                inside = _Location((*location.path, key), location.depth + 1, location.in_list and not known.is_dict)
                longer, size = self.widen_for(Collected(collectors[key], members[key], count), value, mismatch, inside)
            except (TypeMismatch, UnsupportedError) as error:
                vars(error)["path"] = (key, *getattr(error, "path", ()))
                raise
            collectors[key], members[key], total = longer.collector, longer.field, total + size
        record = with_members(known, members)
        return Collected(before.continued(record, [collectors[key] for key in record.keys]), record, count + 1), total

    def _extended(self, so_far: Collected, value: Any, location: _Location) -> tuple[Collected, int]:
        try:
            return so_far._replace(num_values=so_far.num_values + 1), so_far.collector.add(value)
        except TypeMismatch as error:
            mismatch = error.detached()
        return self.widen_for(so_far, value, mismatch, location)

    def _value(self, value: Any, known: FieldType, path: Path, depth: int) -> Typed:
        if depth > MAX_DEPTH:
            raise nests.too_deep()
        if (declared := self._declared(known, path)) is not None:
            return self._one(declared, value)
        if is_missing(value):
            return Typed(NONE, [])
        known = known.without_gaps()
        if not (is_frame(value) and _is_array(known)) and (record := nests.as_record(value)) is not None:
            infer = partial(self._value, depth=depth + 1)
            return self._record(record, nests.checked_children(record), 1, known, path, infer)
        may_be_list = self.widen or isinstance(known, ListType)
        if isinstance(value, list) and (self._has_hints_inside(path) or (may_be_list and _is_no_array(value, known))):
            return self._list(value, known, path, depth)
        try:
            return self._leaf(value, known)
        except TypeMismatch:
            items = items_of(value) if may_be_list else None
            if items is None:
                raise
        return self._list(items, known, path, depth)

    def takes_matrix(self, known: FieldType, path: Path) -> bool:
        """Whether the field at `path` is an array already, so that a table's rows can only be its vectors."""
        for key in path:
            known = known.innermost().members.get(key, UNKNOWN)
        return _is_array(self._hints.get(path, known))

    def _has_hints_inside(self, path: Path) -> bool:
        return any(hint_path[: len(path)] == path for hint_path in self._hints)

    def _list(self, items: Sequence[Any], known: FieldType, path: Path, depth: int) -> Typed:
        inner = self.rows(items, known.inner if isinstance(known, ListType) else UNKNOWN, path, depth + 1)
        check_hollow_items(inner.field, len(items))
        if isinstance(inner.field, TensorType) and not isinstance(known, ListType):
            # They may make an array after all, in a dtype that numpy didn't think of.
            column = densified(inner.columns[0])
            if not isinstance(column, VarLen):
                return Typed(TensorType.having(ShapeStatistics.of([column.shape]), inner.field.seen), [column[None]])
        return ListType(inner.field).wrapped(np.array([len(items)], INT64), inner)

    def _declared(self, known: FieldType, path: Path) -> FieldType | None:
        if known.is_declared:
            return known
        if isinstance(inner := known.without_gaps(), JsonType):
            return inner
        return self._hints.get(path)

    def _one(self, field: FieldType, value: Any) -> Typed:
        collector = field.collector(self.collecting)
        collector.add(value)
        return collector.drain()

    def _leaf(self, value: Any, known: FieldType) -> Typed:
        for kind in all_kinds():
            if kind is not TensorType and (field := kind.infer(value)) is not None:
                return self._one(field, value)
        known = known.innermost()
        # A spec that can't widen keeps its dtype if that holds the value, as it does when nothing else is new.
        dtypes = [known.spec.dtype] if isinstance(known, TensorType) and not known.is_blank and not self.widen else []
        mismatch = None
        for dtype in (*dtypes, None, *(_PAST_INT64 if self.widen and isinstance(value, int) else ())):
            try:
                field = TensorType.infer(value, dtype)
            except TypeMismatch as error:
                mismatch = error.detached() if dtype is None else mismatch
            else:
                return self._one(field, value)
        assert mismatch is not None
        if self.widen and isinstance(value, int):
            raise Clash(f"got an integer of {value.bit_length()} bits, which no dtype holds exactly", "json")
        raise mismatch.detached()

    def _record(
        self, like: Any, members: dict[Any, Any], count: int, known: FieldType, path: Path, infer: Any
    ) -> Typed:
        """`infer(member, known, path)` gives each member's Typed."""
        known_members: Mapping[Any, FieldType] = {}
        if known.members and known.is_dict == isinstance(like, Mapping):
            known_members = known.members if known.is_dict else dict(zip(members, known.fields, strict=False))
        typed = {}
        for key, member in members.items():
            try:
                typed[key] = infer(member, known_members.get(key, UNKNOWN), (*path, key))
            except (TypeMismatch, UnsupportedError) as error:
                vars(error)["path"] = (key, *getattr(error, "path", ()))
                raise
        for hint_path, hint in self._hints.items():
            if hint_path[:-1] == path and hint_path[-1] not in typed:
                typed[hint_path[-1]] = _absent(hint, hint_path[-1], count, like)
        record = RecordType(like, {key: member.field for key, member in typed.items()})
        return Typed(record, [column for key in record.keys for column in typed[key].columns])

    def rows(self, rows: Sequence[Any], known: FieldType, path: Path = (), depth: int = 0) -> Typed:
        """Values one after another: the items of a list, or the elements of a batch."""
        collector, location = known.collector(self.collecting), _Location(path, depth, in_list=depth > len(path))
        add = collector.adder()
        for number, row in enumerate(rows):
            try:
                add(row)
                continue
            except TypeMismatch as error:
                mismatch = error.detached()
            try:
                (collector, known, _), _ = self.widen_for(Collected(collector, known, number), row, mismatch, location)
            except TypeMismatch as error:
                # An item of a list is no element of a batch.
                if location.in_list:
                    raise
                raise RowTypeMismatch(error, number) from None
            add = collector.adder()
        return collector.drain()

    def batch(self, batch: Any, count: int, known: FieldType) -> tuple[Typed, FieldType]:
        """A batch's own Typed, and the type that holds it and `known`. Its fields have `count` rows each."""
        try:
            own = self._columns(_without_absences(batch), count, known, (), 0)
            joined = join(known, own.field)
            if self.widen or only_decides(known, joined):
                return own, joined
        except TypeMismatch:
            pass  # Element by element finds the one to name.
        own = self.rows(rows_of(batch, count), known)
        return own, own.field

    def _columns(self, batch: Any, count: int, known: FieldType, path: Path, depth: int) -> Typed:
        """Take a batch apart without going through its elements, as far as its containers allow."""
        if not count:
            return Typed(UNKNOWN, [])
        if isinstance(batch, TypedRows):
            if not known.is_declared and not self._has_hints_inside(path):
                return batch.typed
            batch = batch.typed.field.batch(batch.columns_of_objects())
        if not known.is_declared and (hint := self._declared(known, path)) is not None:
            # The containers give a type of their own, which the hint has to hold.
            own = self._columns(batch, count, hint, path, depth)
            joined = join(hint, own.field)
            return Typed(joined, convert(*own, count, joined))
        if isinstance(batch, JsonValues) and not known.is_declared:
            known = JsonType(JsonSpec(), is_declared=True)
        if isinstance(batch, ForeignColumn) and (self.widen or known is not UNKNOWN):
            batch = batch.batch
        inner = known.without_gaps()
        is_structured = isinstance(inner, RecordType | ListType) or not inner.is_declared
        if isinstance(batch, Nullable) and (batch.absent is not None or not isinstance(known, JsonType)):
            return self._nullable_columns(batch, inner, path, depth)
        if isinstance(batch, ListBatch) and is_structured:
            known_items = inner.inner if isinstance(inner, ListType) else UNKNOWN
            values = _without_absences(batch.values)
            items = self._columns(values, int(batch.row_splits[-1]), known_items, path, depth + 1)
            return ListType(items.field).wrapped(np.diff(batch.row_splits), items)
        if (members := nests.children(batch)) is not None and is_structured:

            def infer(member: Any, known_member: FieldType, member_path: Path) -> Typed:
                member = member if isinstance(batch, Mapping) else _without_absences(member)
                return self._columns(member, count, known_member, member_path, depth + 1)

            return self._record(batch, members, count, inner, path, infer)
        is_column = isinstance(batch, np.ndarray | VarLen | JoinedStrings)
        if is_column and (typed := self._array_columns(batch, inner)) is not None:
            return _with_zone(typed, is_zoned(batch.values if isinstance(batch, VarLen) else batch))
        return self.rows(rows_of(batch, count), known, path, depth)

    def _nullable_columns(self, batch: Nullable, known: FieldType, path: Path, depth: int) -> Typed:
        present = np.flatnonzero(batch.valid)
        states = np.where(batch.valid, IS_PRESENT, IS_NONE).astype(UINT8)
        if batch.absent is not None:
            states[batch.absent] = IS_ABSENT
        values = batch.values if len(present) == len(batch) else take_rows(batch.values, present)
        inner = self._columns(values, len(present), known, path, depth)
        return NullableType(inner.field, may_be_absent=batch.absent is not None).wrapped(states, inner)

    def _array_columns(self, batch: Any, known: FieldType) -> Typed | None:
        if isinstance(known, TensorType) and not known.is_blank:
            with suppress(TypeMismatch):
                return known.collect(batch, self.collecting)
        if not known.is_declared:
            with suppress(TypeMismatch):
                return TensorType.infer_from_batch(batch).collect(batch, self.collecting)
        return None


def _is_array(field: FieldType) -> bool:
    return isinstance(field.without_gaps(), TensorType)


def _is_no_array(items: list[Any], known: FieldType) -> bool:
    """Whether a list's items must stay apart, though numpy might make an array of them."""
    return bool(items and isinstance(known.innermost(), RecordType)) or _has_ragged_items(items)


def _has_ragged_items(value: Any) -> bool:
    """Numpy takes a list of Ragged values for an array whenever their rows happen to be equally long."""
    for _ in range(MAX_DEPTH):
        if not isinstance(value, list | tuple) or not value:
            break
        if Ragged in map(type, value):
            return True
        value = value[0]
    return False


def _without_absences(batch: Any) -> Any:
    """For a batch that is no dict's member. Only a key can be absent, so elsewhere every gap is None."""
    return Nullable(batch.values, batch.valid) if isinstance(batch, Nullable) else batch


def _with_zone(typed: Typed, is_zoned: bool | None) -> Typed:
    field = typed.field
    if is_zoned is None or field.is_blank or not isinstance(field, TensorType):
        return typed
    return Typed(field.with_seen(field.seen.with_zone(is_zoned)), typed.columns)


def _absent(hint: FieldType, key: Any, count: int, record: Any) -> Typed:
    field = NullableType(hint, may_be_absent=True) if isinstance(hint, JsonType) else hint
    if not isinstance(field, NullableType) or not isinstance(record, Mapping):
        keys = list(nests.children(record) or ())[:20]
        raise TypeMismatch(
            f"expected this key, which has a hint, got only {keys}. A NullableSpec lets it be absent", (key,)
        )
    return Typed(field, field.all_in_state(IS_ABSENT, count))
