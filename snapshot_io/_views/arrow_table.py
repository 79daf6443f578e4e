"""A view as Arrow's record batches, all of one schema. Importing this imports pyarrow."""

import json
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa

from snapshot_io._errors import Misfit, Problem, UnsupportedError
from snapshot_io._limits import MIB
from snapshot_io._order.base import INDEX_BYTES
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk
from snapshot_io._types.field_type import FieldType, type_to_json
from snapshot_io._types.kinds.none import UNKNOWN
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.tabular import marks
from snapshot_io._types.tabular.choosing import Chooser, Place
from snapshot_io._types.tabular.encoding import encode, encode_members, in_categories
from snapshot_io._types.tabular.origins import Origin
from snapshot_io._types.wrapper_type import WrapperType
from snapshot_io._views.batching import without_large_gaps
from snapshot_io._views.origins import origins_of
from snapshot_io._views.uncut_strings import chunks_for_arrow
from snapshot_io._views.view import View

_BATCH_BYTES = 3.5 * MIB


class ArrowLayout:
    """The columns of a dict or a tuple are its members. Any other element is the one column "value"."""

    def __init__(self, view: View, for_parquet: bool = False) -> None:
        view.projection.refuse_opaque_fields()
        self._root = root = view.projection.schema.root
        self._categories: dict[str, pa.Array] = {}
        chooser, origins = Chooser(partial(_scan, view), for_parquet), origins_of(view)
        element = None
        if isinstance(root, RecordType) and root.members:
            members = root.members.items()
            fields = [self._column(chooser, str(k), f, origins.get(k), Place((k,), 1)) for k, f in members]
            fields = [_with_type(f, own, for_parquet) for f, own in zip(fields, root.members.values(), strict=True)]
            fields = chooser.with_absences(root, fields, Place())
            if not root.is_dict:
                element = f"namedtuple {type(root.spec).__name__}" if nests.is_namedtuple(root.spec) else "tuple"
        elif root.spec is None and origins:
            fields = [self._column(chooser, name, UNKNOWN, own, Place()) for name, own in origins.items()]
            fields = list(map(marks.unmarked, fields))
        else:
            element = "value"
            fields = [_with_type(self._column(chooser, marks.VALUE, root, None, Place()), root, for_parquet)]
        self._is_bare = element == "value"
        self.schema = pa.schema(fields, {marks.ELEMENT: element} if element else None)
        # A column of categories is made as its values first.
        self._targets = [f.with_type(f.type.value_type) if f.name in self._categories else f for f in fields]

    def _column(self, chooser: Chooser, name: str, field: FieldType, origin: Origin | None, place: Place) -> pa.Field:
        if origin is None or (hint := marks.field_from(origin.field)) is None:
            return chooser.field(name, field, None, place)
        hint, place = hint.with_name(name), place._replace(is_exact=origin.is_exact)
        chosen = None
        categories = marks.array_from(origin.categories)
        if categories is not None and pa.types.is_dictionary(hint.type) and categories.type == hint.type.value_type:
            plain = chooser.field(name, field, hint.with_type(categories.type), place)
            if (categories := chooser.categories(categories, plain.type)) is not None:
                kind = pa.dictionary(hint.type.index_type, plain.type, hint.type.ordered)
                if origin.is_exact or _are_among(categories, kind, field, plain, chooser.scan(place)):
                    self._categories[name], chosen = categories, plain.with_type(kind)
        if chosen is None:
            chosen = chooser.field(name, field, hint, place)
        return marks.with_marks(chosen, {marks.HAS_ORIGIN: "true"})

    def record_batch(self, chunk: Chunk) -> pa.RecordBatch:
        root: Any = self._root
        try:
            if self._is_bare:
                arrays = [encode(root, chunk.columns, chunk.size, self._targets[0])]
            else:
                arrays = encode_members(root, chunk.columns, chunk.size, self._targets, None)
            for name, categories in self._categories.items():
                number = self.schema.get_field_index(name)
                arrays[number] = in_categories(arrays[number], categories, self.schema.field(number).type)
        except Misfit as error:
            what = f"Arrow can't hold {nests.field_name(error.path)}, which has {error}."
            advice = "Use select() to leave the field out.", "Name the other fields with --field."
            raise UnsupportedError(Problem(what, *advice)) from None
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def record_batches(self, view: View) -> Generator[pa.RecordBatch, None, None]:
        # pyarrow lets go of the GIL several times for each batch, so batches are as large as one read can make them.
        size = int(_BATCH_BYTES / (view.order.element_bytes + INDEX_BYTES)) if view.table.costs.gathers else 1
        with closing(chunks_for_arrow(view, max(1, size))) as chunks:
            for chunk in chunks:
                yield from map(self.record_batch, without_large_gaps(self._root, chunk))


def _with_type(column: pa.Field, field: FieldType, for_parquet: bool) -> pa.Field:
    """The column with a note of its field's type. One that came from Arrow goes out as it came, unless to a file."""
    if marks.mark(column, marks.HAS_ORIGIN) and not for_parquet:
        return marks.unmarked(column)
    if field.spec is None and not for_parquet:
        return column
    text = json.dumps(type_to_json(field.declared(False), False), separators=(",", ":"))
    return marks.with_marks(column, {marks.TYPE: text, marks.SORTS: marks.sorts_in(column.type)})


def _are_among(
    categories: pa.Array, kind: pa.DataType, field: FieldType, plain: pa.Field, chunks: Iterator[Chunk]
) -> bool:
    try:
        for chunk in chunks:
            in_categories(encode(field, chunk.columns, chunk.size, plain), categories, kind)
    except Misfit:
        return False
    return True


def _scan(view: View, place: Place) -> Iterator[Chunk]:
    """All the values at one place, with no other field read."""
    narrow = view.projected(view.projection.select([place.path])) if place.path else view
    with closing(narrow.chunks()) as chunks:
        for count, columns in chunks:
            field: Any = narrow.projection.schema.root
            for _ in range(place.depth):
                if isinstance(field, WrapperType):
                    _, columns, count = field.unwrapped(columns)
                    field = field.inner
                else:
                    (field,) = field.fields
            yield Chunk(count, columns if place.column is None else [columns[place.column]])


# DuckDB asks for the stream several times for one query, and choosing the types may have read some fields through.
_LAYOUTS: "weakref.WeakKeyDictionary[View, ArrowLayout]" = weakref.WeakKeyDictionary()


def layout_of(view: View) -> ArrowLayout:
    if (layout := _LAYOUTS.get(view)) is None:
        layout = _LAYOUTS[view] = ArrowLayout(view)
    return layout


def to_table(view: View) -> pa.Table:
    layout = layout_of(view)
    return pa.Table.from_batches(list(layout.record_batches(view)), layout.schema)
