"""The join of two types, which holds the values of both, and the conversion of columns to such a type.

The join of some types is the same in any order, apart from the choice among dtypes that hold the same values. So
whether a data set is accepted doesn't depend on where its blocks, appends or parts end.

    one type            the other                  their join
    unknown             any                        the other
    None or nullable    any                        nullable, around the join of what is left
    dict                dict                       the union of the keys. Those of only one are nullable
    list                list, or array             a list of the join of their items
    tuple               tuple                      a tuple of the joins
    tuple in a list     array of that length       the same, since a tuple in a list may have become an array's axis
    any other kind      the same kind              as its FieldType says

A declared type joins only what it already holds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._base.limits import MAX_OPTIONAL_KEYS
from snapshot_io._columns.columns import Column, as_varlen, densified, empty_column, inconsistent_pools, take_column
from snapshot_io._columns.containers import VarLen
from snapshot_io._columns.dtypes import UINT8, Array
from snapshot_io._columns.nests import Path
from snapshot_io._schema.field_type import FieldType, Typed
from snapshot_io._schema.kinds import (
    IS_ABSENT,
    IS_NONE,
    IS_PRESENT,
    UNKNOWN,
    JsonType,
    ListType,
    NoneType,
    NullableType,
    RecordType,
    TensorType,
    UnknownType,
    WrapperType,
)
from snapshot_io._schema.kinds.list import check_hollow_items
from snapshot_io._schema.kinds.record import tuples_match
from snapshot_io._schema.statistics import NeedsValueScan


class Clash(TypeMismatch):
    """The error that no type holds the values of two others exactly.

    `remedy` is "json" if a JsonSpec would, and else "convert".
    """

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy

    @staticmethod
    def advice(remedy: str, path: Path) -> str:
        if remedy != "json":
            return "Convert them to one type, or store them under two keys."
        if not path:
            return "To store any JSON value, pass spec=sio.JsonSpec()."
        key = path[0] if len(path) == 1 else path
        return f"To store any JSON value there, pass hints={{{key!r}: sio.JsonSpec()}}."


def _clash(ours: FieldType, theirs: FieldType) -> Clash:
    reason = f"got {theirs} after {ours}, and no one type holds all their values exactly"
    fits_json = all(field.fits_json for field in (*ours.walk(), *theirs.walk()))
    return Clash(reason, "json" if fits_json else "convert")


def join(ours: FieldType, theirs: FieldType, in_list: bool = False) -> FieldType:
    """The type for our values and theirs, which come later. It is `ours` itself if they show nothing new."""
    if theirs is ours or isinstance(theirs, UnknownType):
        return ours
    if isinstance(ours, UnknownType):
        return theirs
    if (ours.is_declared or theirs.is_declared) and not _wraps_json(ours, theirs):
        return _join_declared(ours, theirs, in_list)
    if isinstance(ours, NoneType) and isinstance(theirs, NoneType):
        return ours
    our_values, their_values = ours.without_gaps(), theirs.without_gaps()
    if our_values is not ours or their_values is not theirs:
        inner = join(our_values, their_values, in_list)
        may_be_absent = ours.may_be_absent or theirs.may_be_absent
        if isinstance(ours, NullableType) and ours.may_be_absent == may_be_absent:
            return ours.around(inner)
        return NullableType(inner, may_be_absent=may_be_absent)
    if isinstance(ours, ListType) or isinstance(theirs, ListType):
        our_items, their_items = ours.item_type(), theirs.item_type()
        if our_items is None or their_items is None:
            raise _clash(ours, theirs)
        items = join(our_items, their_items, in_list=True)
        return ours.around(items) if isinstance(ours, ListType) else ListType(items)
    if isinstance(ours, RecordType) or isinstance(theirs, RecordType):
        return _join_records(ours, theirs, in_list)
    joined = ours.joined(theirs) if type(ours) is type(theirs) else None
    if joined is None:
        raise _clash(ours, theirs)
    return joined


def _wraps_json(ours: FieldType, theirs: FieldType) -> bool:
    """A JsonSpec is asked for to take anything, so its key may be absent too."""
    fields = (ours, theirs)
    has_gaps = any(field.without_gaps() is not field and not field.is_declared for field in fields)
    return has_gaps and any(isinstance(field.without_gaps(), JsonType) for field in fields)


def _join_declared(ours: FieldType, theirs: FieldType, in_list: bool) -> FieldType:
    given, other = (ours, theirs) if ours.is_declared else (theirs, ours)
    undeclared = ours.declared(False)
    joined = join(undeclared, theirs.declared(False), in_list)
    if joined.spec != given.spec:
        raise TypeMismatch(f"expected {given.spec}, which was given as its spec, got {other}")
    return ours if joined is undeclared and ours is given else joined.declared(True)


def _as_tuple_like(field: FieldType, other: FieldType) -> FieldType:
    """An array's type as that of a tuple, if `other` is a tuple and all the arrays have its length."""
    if not isinstance(field, TensorType) or not isinstance(other, RecordType) or other.is_dict:
        return field
    lengths = {shape[:1] for shape in field.shapes.by_rank} | ({(0,)} if field.shapes.has_empty_vector else set())
    items = field.item_type()
    if lengths != {(len(other.keys),)} or items is None:
        return field
    return RecordType(other.spec, dict.fromkeys(other.keys, items))


def _join_records(ours: FieldType, theirs: FieldType, in_list: bool) -> FieldType:
    a, b = (_as_tuple_like(ours, theirs), _as_tuple_like(theirs, ours)) if in_list else (ours, theirs)
    if not isinstance(a, RecordType) or not isinstance(b, RecordType) or a.is_dict != b.is_dict:
        raise _clash(ours, theirs)
    if not a.is_dict and not tuples_match(a.spec, b.spec):
        raise _clash(ours, theirs)
    their_members = b.members if a.is_dict else dict(zip(a.keys, b.fields, strict=True))
    members = {}
    for key in a.members | their_members:
        our_field, their_field = a.members.get(key), their_members.get(key)
        try:
            if our_field is not None and their_field is not None:
                members[key] = join(our_field, their_field, in_list and not a.is_dict)
            else:
                members[key] = optional(our_field or their_members[key])
        except TypeMismatch as error:
            raise error.inside(key) from None
        except NeedsValueScan as need:
            need.path = (key, *need.path)
            raise
    return with_members(a, members)


def with_members(before: RecordType, members: dict[Any, FieldType]) -> RecordType:
    """The record around members that were joined from its own, and any new ones."""
    if members == before.members:
        return before
    record = RecordType(before.spec, members)
    if len(record.optional_keys) > max(MAX_OPTIONAL_KEYS, len(before.optional_keys)):
        reason = f"got a dict whose keys keep changing: over {MAX_OPTIONAL_KEYS:,} of them are sometimes absent"
        raise Clash(reason, "json")
    return record


def optional(field: FieldType) -> NullableType:
    """The type for the value of a key that may also be absent."""
    if isinstance(field, NullableType) and field.may_be_absent:
        return field
    if field.is_declared and not isinstance(field, JsonType):
        raise TypeMismatch(
            f"expected this key in every element, as its spec is {field.spec}. A NullableSpec lets it be absent"
        )
    return NullableType(field.without_gaps(), may_be_absent=True)


def only_decides(before: FieldType, after: FieldType) -> bool:
    """Whether a join has done no more than decide what empty values had left open. That needs no `widen`."""
    if after is before or isinstance(before, UnknownType):
        return True
    if type(before) is not type(after) or before.may_be_absent != after.may_be_absent or before.keys != after.keys:
        return False
    if before.fields:
        return all(map(only_decides, before.fields, after.fields))
    shapes = [getattr(field.spec, "shape", ()) for field in (before, after)]
    if shapes[1] is None and shapes[0] is not None:
        return False
    return before.is_blank or getattr(before.spec, "dtype", None) == getattr(after.spec, "dtype", None)


def convert(source: FieldType, columns: Sequence[Column], count: int, target: FieldType) -> list[Column]:
    """The columns of `count` values in a type that was joined from their own, or in a part of such a type."""
    if not target.columns:
        return []
    if source.signature == target.signature:
        return list(columns)
    if not count:
        return [empty_column(spec) for spec in target.columns]
    if isinstance(source, WrapperType) and type(target) is type(source):
        return _rewrapped(source.inner, *source.unwrapped(columns), target)
    if isinstance(target, NullableType):
        if isinstance(source, NoneType):
            return target.all_in_state(IS_NONE, count)
        return _rewrapped(source, np.full(count, IS_PRESENT, UINT8), columns, count, target)
    if isinstance(target, ListType | RecordType) and (item_type := source.item_type()) is not None:
        lengths, items = _split_first_axis(columns[0])
        if isinstance(target, ListType):
            return _rewrapped(item_type, lengths, [items], len(items), target)
        members = [take_column(items, np.arange(n, len(items), len(target.keys))) for n in range(len(target.keys))]
        pairs = zip(members, target.fields, strict=True)
        return [column for member, field in pairs for column in convert(item_type, [member], count, field)]
    if isinstance(target, RecordType) and isinstance(source, RecordType):
        return _convert_record(source, columns, count, target)
    if type(source) is not type(target):
        raise inconsistent_pools(f"it has values where its type is {source}")
    return target.converted(source, columns)


def _rewrapped(
    inner: FieldType, own: Array, columns: Sequence[Column], count: int, target: WrapperType
) -> list[Column]:
    return target.wrapped(own, Typed(target.inner, convert(inner, columns, count, target.inner))).columns


def _convert_record(source: RecordType, columns: Sequence[Column], count: int, target: RecordType) -> list[Column]:
    own = source.by_key(columns)
    if not target.is_dict:
        own = dict(zip(target.keys, own.values(), strict=True))
    converted = []
    for key, field in zip(target.keys, target.fields, strict=True):
        if key in own:
            converted += convert(*own[key], count, field)
        elif isinstance(field, NullableType):
            converted += field.all_in_state(IS_ABSENT, count)
    return converted


def _split_first_axis(column: Column) -> tuple[Array, Column]:
    """Each array's length, and the column of all their items."""
    arrays = as_varlen(column)
    lengths = arrays.shapes[:, 0]
    # Items that hold no values would otherwise be counted out however many a shape claims.
    check_hollow_items(UNKNOWN, int(lengths[np.diff(arrays.offsets) == 0].max(initial=0)))
    return lengths, densified(VarLen(arrays.values, np.repeat(arrays.shapes[:, 1:], lengths, axis=0)))
