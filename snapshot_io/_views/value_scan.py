"""The scan of stored values of which only the dtype is known, as in format version 1001, before that dtype widens.

It happens only where the choice depends on the values: for 64-bit integers beside floats or each other, and for times.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from snapshot_io._columns.columns import Column, flat_values
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.nests import Path
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import ShapedType, WrapperType
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.selection import changed_at
from snapshot_io._schema.statistics import NeedsValueScan
from snapshot_io._views.view import View

T = TypeVar("T")


class ValueScanner:
    """A reader of the values that a join of schemas depends on. `views` hold all those that are unobserved."""

    def __init__(self, views: Sequence[View] = ()) -> None:
        self._views = views

    def joining(self, join: Callable[..., T], *schemas: Schema) -> T:
        """`join(*schemas)`, with whatever fields it needs to have scanned."""
        while True:
            try:
                return join(*schemas)
            except NeedsValueScan as need:
                scan = partial(self._scanned, path=need.path)
                scanned = tuple(schema.with_root(changed_at(schema.root, need.path, scan)) for schema in schemas)
                if scanned == schemas:
                    raise
                schemas = scanned

    def _scanned(self, field: FieldType, path: Path) -> FieldType:
        if isinstance(field, WrapperType):
            return field.around(self._scanned(field.inner, path))
        if not isinstance(field, ShapedType) or not field.seen.has_unobserved:
            return field
        seen = field.seen
        for view in self._views:
            if not view.projection.has(path):
                continue
            narrow = view.projected(view.projection.select([path]))
            with closing(narrow.chunks()) as chunks:
                for chunk in chunks:
                    for values in _values_in(narrow.projection.outline.root, chunk.columns):
                        seen = seen.observing(values)
        return field.with_seen(seen).all_observed()


def joint_schema(views: Sequence[View], widen: bool = True, advice: str = "", binding: bool = True) -> Schema | None:
    """The schema for the elements of all, or None if none has one. Specs that were given widen unless `binding`."""
    joint = None
    for number, view in enumerate(views):
        schema = view.projection.schema if binding else Schema(view.projection.schema.root.declared(False))
        if schema.fields or view.length():
            join = partial(Schema.joined, what=view.table.name, widen=widen, advice=advice)
            joint = ValueScanner(views[: number + 1]).joining(join, joint, schema) if joint else schema
    return joint


def _values_in(field: FieldType, columns: Sequence[Column]) -> list[Array]:
    if isinstance(field, ShapedType):
        return [flat_values(columns[field.values_column])]
    return [values for inner, own in field.by_field(columns) for values in _values_in(inner, own)]
