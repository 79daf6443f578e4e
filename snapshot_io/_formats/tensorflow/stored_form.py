"""What our types become in TensorFlow's files, which have one dtype and one kind for each field."""

from snapshot_io._formats.tensorflow.dataset_spec import beyond_tensorflow, refuse_what_tensorflow_lacks
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk, Column, densified
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._types.schema import Schema


def stored_schema(schema: Schema) -> Schema:
    return Schema(schema.spec, schema.declared)


def stored_chunk(chunk: Chunk, schema: Schema) -> Chunk:
    """The columns of `stored_schema`. An empty vector gets its axes here, since TensorFlow would give it none."""
    columns: list[Column] = []
    for field, own in schema.by_field(chunk.columns):
        columns += [densified(field.batch(own))] if isinstance(field, TensorType) and not field.is_its_column else own
    return Chunk(chunk.size, columns)


def check(schema: Schema, stored: Schema | None) -> None:
    refuse_what_tensorflow_lacks(schema)
    if stored is None:
        return
    for path, before, after in zip(schema.paths, stored.fields, schema.fields, strict=True):
        if type(before) is not type(after) or before.dtype != after.dtype:
            what = f"{nests.field_name(path)} was {before} in the blocks so far, and TensorFlow's can't become {after}."
            raise beyond_tensorflow(what, "Give its spec in hints")
