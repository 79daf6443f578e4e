"""What our types become in TensorFlow's files, which have one dtype and one kind for each field."""

from typing import Any

from snapshot_io._formats.tensorflow.ragged_lists import RaggedLists
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk, Column, densified
from snapshot_io._types.kinds.list import ListType
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._types.schema import Schema
from snapshot_io._types.specs import shape_fits
from snapshot_io._types.widening import convert


def stored_schema(schema: Schema) -> Schema:
    specs = [RaggedLists(field).spec if isinstance(field, ListType) else field.spec for field in schema.types]
    return Schema(nests.fill(schema.spec, specs), schema.declared)


def stored_chunk(chunk: Chunk, schema: Schema) -> Chunk:
    """The columns of `stored_schema`. An empty vector gets its axes here, since TensorFlow would give it none."""
    columns: list[Column] = []
    for field, own in schema.by_field(chunk.columns):
        if isinstance(field, ListType):
            columns += RaggedLists(field).stored(own)
        elif isinstance(field, TensorType) and not field.is_its_column:
            columns.append(densified(field.batch(own)))
        else:
            columns += own
    return Chunk(chunk.size, columns)


def widened_chunk(stored: Chunk, schema: Schema, wider: Schema) -> Chunk:
    """The columns of `wider`, for elements that were stored under `schema`."""
    columns: list[Column] = []
    for field, (_, own) in zip(schema.types, stored_schema(schema).by_field(stored.columns), strict=True):
        columns += RaggedLists(field).restored(own) if isinstance(field, ListType) else own
    return Chunk(stored.size, [densified(column) for column in convert(schema.root, columns, stored.size, wider.root)])


def records_fit(before: Schema, after: Schema) -> bool:
    """Whether the records of one stored schema are also those of a later one."""
    return all(map(_spec_fits, before.fields, after.fields))


def _spec_fits(before: Any, after: Any) -> bool:
    if type(before) is not type(after) or vars(before) | {"shape": after.shape} != vars(after):
        return False
    return after.shape is None or (before.shape is not None and shape_fits(before.shape, after.shape))
