"""Telling the user of a hint that was probably mistyped. Only the whole data set can show that."""

import warnings
from collections.abc import Iterable

from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.none import NoneType
from snapshot_io._types.nests import Path, path_name
from snapshot_io._types.schema import Schema
from snapshot_io._types.selecting import branches
from snapshot_io._types.wrapper_type import WrapperType


def warn_of_unused_hints(hinted: Iterable[Path], schema: Schema) -> None:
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
        else:
            continue
        warnings.warn(message, stacklevel=1)


def _has_values(field: FieldType) -> bool:
    """Empty lists and None can't show whether a hint for what is inside them is right."""
    if isinstance(field, WrapperType):
        return _has_values(field.inner)
    return not field.is_blank and not isinstance(field, NoneType)
