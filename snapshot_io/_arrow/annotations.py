"""Our marks in Arrow's metadata, and the conventions that `types`, `encoding` and `decoding` share."""

import base64
import json
from typing import Any

import numpy as np
import pyarrow as pa

from snapshot_io._columns.columns import Shape
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._schema.field_type import FieldType, type_to_json
from snapshot_io._schema.kinds import ShapedType, TensorType

# On a table: what its rows are if they are no dicts, and the user's metadata as JSON.
ELEMENT = b"snapshot_io.element"
METADATA = b"snapshot_io.metadata"
# On a column: its field's type as JSON, and that its Arrow type is the one that it once came with.
TYPE = b"snapshot_io.type"
# Beside that: the column's leaf types at that time, which show whether another program has replaced its values.
LEAF_TYPES = b"snapshot_io.sorts"
HAS_ORIGIN = b"snapshot_io.has_origin"
# On a column or a struct's member: that a null is an absent key, or the name of the key whose absences it flags.
NULL_IS_ABSENT = b"snapshot_io.null_is_absent"
ABSENCES_OF = b"snapshot_io.absences_of"

VALUE = "value"  # The name of the only column of elements that have no members.
FIXED_SHAPE_TENSOR = "arrow.fixed_shape_tensor"


def mark(field: Any, key: bytes) -> str | None:
    """The value under a key in the metadata of a field or a schema, or None."""
    found: bytes | None = (field.metadata or {}).get(key)
    return None if found is None else found.decode(errors="replace")


def with_marks(field: Any, marks: dict[bytes, str]) -> Any:
    return field.with_metadata((field.metadata or {}) | marks)


def with_type_noted(column: pa.Field, field: FieldType) -> pa.Field:
    """A column with the marks from which `decoding` restores its field."""
    text = json.dumps(type_to_json(field.declared(False), False), separators=(",", ":"))
    return with_marks(column, {TYPE: text, LEAF_TYPES: leaf_types(column.type)})


def unmarked(field: pa.Field) -> pa.Field:
    kept = {key: value for key, value in (field.metadata or {}).items() if not key.startswith(b"snapshot_io.")}
    return field.with_metadata(kept) if kept else field.remove_metadata()


def extension_name(kind: "pa.DataType | None") -> str:
    return getattr(kind, "extension_name", "")


def is_list(kind: "pa.DataType | None") -> bool:
    """Whether a type is any of Arrow's lists, or a map."""
    return hasattr(kind, "value_field") or isinstance(kind, pa.MapType)


def items_in(kind: "pa.DataType | None") -> Any:
    """The field of a list's items or a map's pairs, or None for any other type."""
    return kind.field(0) if kind is not None and is_list(kind) else None


def list_depth(kind: "pa.DataType | None") -> int:
    return 1 + list_depth(kind.field(0).type) if kind is not None and is_list(kind) else 0


def leaf_types(kind: pa.DataType, in_map: bool = False) -> str:
    """The names of a type's leaf types, without the details that Parquet or a dataframe changes on its own."""
    if isinstance(kind, pa.BaseExtensionType):
        return leaf_types(kind.storage_type, in_map)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return leaf_types(kind.value_type, in_map)
    if pa.types.is_nested(kind):
        in_map = in_map or pa.types.is_map(kind)
        return " ".join(leaf_types(kind.field(number).type, in_map) for number in range(kind.num_fields))
    if pa.types.is_timestamp(kind):
        return "timestamp" if kind.tz is None else "instant"
    if in_map and pa.types.is_duration(kind):
        return "int64"  # As older releases of pyarrow read it there.
    return next((name for name in ("string", "binary", "decimal", "date", "time") if name in str(kind)), str(kind))


def parts_of(field: FieldType) -> dict[str, TensorType]:
    """The members of the struct that holds a field's columns as they are. Any kind with no type in Arrow is one."""
    pairs = zip(field.column_names(), field.columns, strict=True)
    seen = field.seen if isinstance(field, ShapedType) else None
    return {name: TensorType(spec, seen=seen if name == "values" else None) for name, spec in pairs}


def shapes_from_lists(shapes: Array, expected: Shape) -> Array:
    """Nested lists say nothing of the axes after an empty one. These are the shapes that they are taken to have."""
    is_empty = shapes == 0
    is_unseen = is_empty.cumsum(axis=1) > is_empty
    guesses = -1 if expected is None else np.array([size or 0 for size in expected], INT64)
    return np.where(is_unseen, guesses, shapes)


def field_text(field: pa.Field) -> str:
    return base64.b64encode(pa.schema([field]).serialize()).decode()


def field_from(text: str) -> "pa.Field | None":
    try:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))).field(0) if text else None
    except (pa.ArrowException, OSError, ValueError, LookupError):
        return None


def array_text(array: pa.Array) -> str:
    batch, sink = pa.record_batch([array], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return base64.b64encode(sink.getvalue()).decode()


def array_from(text: str) -> "pa.Array | None":
    if not text:
        return None
    try:
        array = pa.ipc.open_stream(base64.b64decode(text)).read_next_batch().column(0)
        array.validate(full=True)
    except (pa.ArrowException, OSError, ValueError, LookupError, StopIteration):
        return None
    return array
