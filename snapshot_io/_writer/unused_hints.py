"""Telling the user of a hint that was probably mistyped. Only the whole data set can show that."""

import warnings
from collections.abc import Collection, Iterable, Sequence

from snapshot_io._types.columns import Column, flat_values
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.none import NoneType
from snapshot_io._types.kinds.nullable import IS_ABSENT, NullableType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.nests import Path, path_name
from snapshot_io._types.schema import Schema
from snapshot_io._types.selecting import branches
from snapshot_io._types.wrapper_type import WrapperType


def hints_new_to(schema: Schema | None, hinted: frozenset[Path]) -> frozenset[Path]:
    return hinted.difference(dict(branches(schema.root))) if hinted and schema is not None else hinted


def has_key(field: FieldType, columns: Sequence[Column], path: Path) -> bool:
    """Whether any of some values has a key, if only with None."""
    while isinstance(field, WrapperType):
        columns = field.unwrapped(columns)[1]
        field = field.inner
    if not isinstance(field, RecordType) or path[0] not in field.members:
        return False
    member, own = list(field.by_field(columns))[field.keys.index(path[0])]
    if len(path) > 1:
        return has_key(member, own, path[1:])
    return not isinstance(member, NullableType) or bool((flat_values(own[0]) != IS_ABSENT).any())


def warn_of_unused_hints(hinted: Iterable[Path], schema: Schema, unmet: Collection[Path]) -> None:
    """`unmet` are the hints whose keys no element has had."""
    fields = {(): schema.root, **dict(branches(schema.root))}
    paths = list(fields)[1:]
    for hint in hinted:
        innermost = fields[max((path for path in fields if hint[: len(path)] == path), key=len)]
        nested = [path for path in paths if len(path) > len(hint) and path_name(path) == path_name(hint)]
        if nested:
            message = f"The hint for {hint[-1]!r} didn't reach the nested field of that name. Name it {nested[0]}."
        elif hint not in paths and _has_values(innermost):
            names = [path_name(path) for path in paths[:50]]
            message = f"The hint for {hint} had no effect, as no element had that field. The fields are {names}."
        elif hint in paths and hint in unmet:
            names = [path_name(path) for path in paths if path not in unmet][:50]
            message = (
                f"The hint for {hint} had no effect but to add a field that no element had. The others are {names}."
            )
        else:
            continue
        warnings.warn(message, stacklevel=1)


def _has_values(field: FieldType) -> bool:
    """Empty lists and None can't show whether a hint for what is inside them is right."""
    if isinstance(field, WrapperType):
        return _has_values(field.inner)
    return not field.is_blank and not isinstance(field, NoneType)
