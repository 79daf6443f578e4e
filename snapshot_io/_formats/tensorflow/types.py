"""Our types in TensorFlow's files: what each becomes there, and the refusal of those that have no place.

Each level of lists is an axis, and the arrays' own axes follow. The last axes are dense as far as they never vary.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from snapshot_io._base.errors import Problem, UnsupportedError
from snapshot_io._base.limits import MAX_RANK
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import Chunk, Column, TensorSpec, as_varlen, densified, shape_fits
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.tensorflow.dataset_spec import ValueSpec
from snapshot_io._schema.field_type import FieldType, Typed
from snapshot_io._schema.kinds import JsonType, ListType, RecordType, TensorType, UnknownType
from snapshot_io._schema.kinds.ragged import RaggedSpec, row_lengths, splits_of_each
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.widening import convert

# Protobuf parsers stop at 100 levels of messages, and a level of dicts takes three.
_MAX_DEPTH = 30


def _lists_and_item(field: FieldType) -> tuple[list[ListType], FieldType]:
    """The levels of lists, outermost first, and what the innermost holds."""
    lists = []
    while isinstance(field, ListType):
        lists.append(field)
        field = field.inner
    return lists, field


class _RaggedLists:
    """The ragged form of lists whose innermost items are arrays of one rank, or that have had no such item."""

    def __init__(self, field: ListType) -> None:
        self._lists, self._item = _lists_and_item(field)
        item: Any = self._item.spec or TensorSpec((), np.float64)
        self._dense_axes: tuple[int, ...] = tuple(takewhile(lambda size: size is not None, reversed(item.shape)))[::-1]
        self._ragged_axes = item.shape[: len(item.shape) - len(self._dense_axes)]
        levels = len(self._lists) + len(self._ragged_axes)
        shape = (None,) * levels + self._dense_axes
        self.spec = RaggedSpec(shape, item.dtype, levels - 1) if levels > 1 else TensorSpec(shape, item.dtype)

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        """The columns of `spec`, from those of the lists."""
        levels = []
        for level in self._lists:
            lengths, columns, _ = level.unwrapped(columns)
            levels.append(lengths)
        arrays = as_varlen(self._item.batch(columns) if columns else np.empty(0, self.spec.dtype))
        for axis in range(len(self._ragged_axes)):
            levels.append(np.repeat(arrays.shapes[:, axis], arrays.shapes[:, :axis].prod(axis=1)))
        stored: list[Column] = []
        bounds = offsets_of(levels[0])
        for lengths in levels[1:]:
            offsets = offsets_of(lengths)
            stored.append(splits_of_each(offsets, bounds))
            bounds = offsets[bounds]
        return [*stored, VarLen(arrays.values, self._shapes([np.diff(bounds)], len(bounds) - 1))]

    def restored(self, columns: Sequence[Column]) -> list[Column]:
        """The columns of the lists, from those of `spec`. Any size that follows a 0 in a shape is the spec's, or 0."""
        *splits, values = map(as_varlen, columns)
        levels = [splits[0].shapes[:, 0] - 1 if splits else values.shapes[:, 0]]
        levels += map(row_lengths, splits)
        list_levels, array_levels = levels[: len(self._lists)], levels[len(self._lists) :]
        count = int(list_levels[-1].sum())
        sizes, bounds = [], np.arange(count + 1)
        for size, lengths in zip(self._ragged_axes, array_levels, strict=True):
            first_rows = np.append(lengths, 0)[bounds[:-1]]
            sizes.append(np.where(np.diff(bounds) > 0, first_rows, size or 0))
            bounds = offsets_of(lengths)[bounds]
        typed = Typed(self._item, [VarLen(values.values, self._shapes(sizes, count))] if self._item.columns else [])
        for level, lengths in zip(reversed(self._lists), reversed(list_levels), strict=True):
            typed = level.wrapped(lengths, typed)
        return typed.columns

    def _shapes(self, first_sizes: list[Array], count: int) -> Array:
        shapes = np.empty((count, len(first_sizes) + len(self._dense_axes)), INT64)
        sizes: list[Array | int] = [*first_sizes, *self._dense_axes]
        for axis, size in enumerate(sizes):
            shapes[:, axis] = size
        return shapes


def beyond_tensorflow(what: str, remedy: str, command_remedy: str = "") -> UnsupportedError:
    return UnsupportedError(
        Problem(what, f'{remedy}, or use format="columnar".', f"{command_remedy or remedy}, or use --format columnar.")
    )


def refuse_what_tensorflow_lacks(schema: Schema) -> None:
    if not schema.fields:
        raise beyond_tensorflow("TensorFlow can't hold elements with no tensor in them.", "Add a field")
    for path, field in zip(schema.paths, schema.types, strict=True):
        if (lack := _lack(field)) is not None:
            what, remedy = lack
            command_remedy = "Name the other fields with `convert --field`" if path else ""
            raise beyond_tensorflow(
                f"TensorFlow has no {what}, as in {nests.field_name(path)}.", remedy, command_remedy
            )
        if len(path) > _MAX_DEPTH:
            raise beyond_tensorflow(f"TensorFlow can't load a structure nested over {_MAX_DEPTH} deep.", "Flatten it")
        if field.num_axes > MAX_RANK:
            what = f"As a ragged tensor, {nests.field_name(path)} would be over the limit of {MAX_RANK} axes."
            raise beyond_tensorflow(what, "Flatten it")


def _lack(field: FieldType) -> tuple[str, str] | None:
    """What TensorFlow would need for a field, if anything, and the remedy."""
    lists, item = _lists_and_item(field)
    if isinstance(item, UnknownType):
        return None
    if item.without_gaps() is not item:
        return "missing values (None, or a key that is absent)", "Fill the gaps"
    if isinstance(item, RecordType):
        return "lists of dicts or tuples", "Make a list for each of their fields"
    if isinstance(item, JsonType):
        return "JSON values", "Store them as text with json.dumps"
    if not isinstance(item.spec, ValueSpec):
        return f"type like {item}", "Leave the field out"
    dtype = item.spec.dtype
    if dtype in dtypes.BOXES:
        return dtypes.name_of(dtype), "Convert it to text"
    if dtype.kind in "mM":
        return dtypes.name_of(dtype), "Cast it to int64"
    if not lists:
        return None
    if not isinstance(item, TensorType):
        return f"lists of {item.kind} tensors", "Join each list into one tensor"
    if dtypes.is_ml_dtype(dtype) and dtype.itemsize == 1:
        return f"ragged tensors of {dtypes.name_of(dtype)}", "Cast it to a wider dtype"
    if item.spec.shape is None:
        return "lists whose items differ in their number of axes", "Give them all the same number"
    return None


def stored_schema(schema: Schema) -> Schema:
    specs = [_RaggedLists(field).spec if isinstance(field, ListType) else field.spec for field in schema.types]
    return Schema(nests.fill(schema.spec, specs), schema.declared)


def stored_chunk(chunk: Chunk, schema: Schema) -> Chunk:
    """The columns of `stored_schema`. An empty vector gets its axes here, since TensorFlow would give it none."""
    columns: list[Column] = []
    for field, own in schema.by_field(chunk.columns):
        if isinstance(field, ListType):
            columns += _RaggedLists(field).stored(own)
        elif isinstance(field, TensorType) and not field.is_its_column:
            columns.append(densified(field.batch(own)))
        else:
            columns += own
    return Chunk(chunk.size, columns)


def widened_chunk(stored: Chunk, schema: Schema, wider: Schema) -> Chunk:
    """The columns of `wider`, for elements that were stored under `schema`."""
    columns: list[Column] = []
    for field, (_, own) in zip(schema.types, stored_schema(schema).by_field(stored.columns), strict=True):
        columns += _RaggedLists(field).restored(own) if isinstance(field, ListType) else own
    return Chunk(stored.size, [densified(column) for column in convert(schema.root, columns, stored.size, wider.root)])


def records_fit(before: Schema, after: Schema) -> bool:
    """Whether the records of one stored schema are also those of a later one."""
    return all(map(_spec_fits, before.fields, after.fields))


def _spec_fits(before: Any, after: Any) -> bool:
    if type(before) is not type(after) or vars(before) | {"shape": after.shape} != vars(after):
        return False
    return after.shape is None or (before.shape is not None and shape_fits(before.shape, after.shape))
