"""Which of a table's fields a view shows, and in what structure."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, Problem, SpecError, UnsupportedError
from snapshot_io._formats.table import StoredTable, Table
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk, empty_column
from snapshot_io._types.kinds.opaque import OpaqueSpec
from snapshot_io._types.schema import Schema
from snapshot_io._types.specs import is_fixed


class Projection:
    """`template` is the view's structure, with the number of a table's field at each leaf."""

    def __init__(self, table: Table, template: Any) -> None:
        self.table = table
        self._template = template
        self._fields = [number for _, number in nests.leaves(template)]
        self._numbered = nests.fill(template, range(len(self._fields)))
        self._build = nests.builder(self._numbered)
        self.outline = self._part_of(table.outline)
        self._all_tensors = all(field.is_its_column for field in self.outline.types)

    def __reduce__(self) -> tuple[Any, ...]:
        return Projection, (self.table, self._template)

    @classmethod
    def whole(cls, table: Table) -> "Projection":
        return cls(table, nests.fill(table.outline.spec, range(len(table.outline.fields))))

    @classmethod
    def named(cls, table: StoredTable, structure: Any) -> "Projection":
        """The table's fields under the names in `structure`."""
        structure = tuple(structure) if isinstance(structure, list) else structure
        try:
            # None is the obvious way to write a leaf that is ignored, but in a spec it stands for no component.
            readings = [nests.map_leaves(lambda path, leaf: 0, structure, none_is_leaf=n) for n in (True, False)]
        except Misfit as error:
            raise TypeError(f"structure: {error}") from None
        counts = [len(nests.leaves(reading)) for reading in readings]
        for reading, count in zip(readings, counts, strict=True):
            if (found := table.for_structure(count)) is not None:
                named_table, fields = found
                return cls(named_table, nests.fill(reading, fields))
        stored = table.outline.fields
        raise SpecError(
            f"structure has {counts[0]} leaves, but each element of {table.name} has {len(stored)} "
            f"components: {stored[:20]}. Give one leaf for each; a dict's are matched in the order of its sorted keys."
        )

    def select(self, paths: Sequence[nests.Path]) -> "Projection":
        return Projection(self.table, nests.select(self._template, paths))

    def flattened(self, paths: dict[str, nests.Path]) -> "Projection":
        """A dict of the leaves at `paths`, under their new names."""
        numbers = dict(nests.leaves(self._template))
        return Projection(self.table, {name: numbers[path] for name, path in paths.items()})

    def _part_of(self, whole: Schema) -> Schema:
        return Schema(nests.fill(self._template, [whole.fields[number] for number in self._fields]), whole.declared)

    @cached_property
    def schema(self) -> Schema:
        whole = self.table.schema()
        return self.outline if whole is self.table.outline else self._part_of(whole)

    @cached_property
    def _all_dense(self) -> bool:
        return self._all_tensors and all(is_fixed(field.shape) for field in self.schema.fields)

    @property
    def is_whole(self) -> bool:
        return self._fields == list(range(len(self._fields))) and self.outline.spec == self.table.outline.spec

    def refuse_opaque_fields(self) -> None:
        for path, field in zip(self.outline.paths, self.outline.fields, strict=True):
            if isinstance(field, OpaqueSpec):
                name = nests.field_name(path)
                what = f"In {self.table.name}, {name} is a {field.kind}, which can't be read outside TensorFlow."
                raise UnsupportedError(
                    Problem(what, "Use select() to read the other fields.", "Name the other fields with --field.")
                )

    @cached_property
    def columns(self) -> list[int]:
        """The table's columns that have to be read."""
        self.refuse_opaque_fields()
        spans = [self.table.outline.spans[number] for number in self._fields]
        return [column for span in spans for column in range(span.start, span.stop)]

    def element(self, arrays: list[Any]) -> Any:
        if not self._all_tensors:
            arrays = [field.element(own) for field, own in self.outline.by_field(arrays)]
        return self._build(arrays)

    def elements(self, chunk: Chunk) -> Iterator[Any]:
        values = [field.elements(own) for field, own in self.outline.by_field(chunk.columns)]
        return nests.zip_elements(self._numbered, values, chunk.size)

    def batch(self, chunk: Chunk) -> Any:
        if self._all_dense and set(map(type, chunk.columns)) == {np.ndarray}:
            return self._build(chunk.columns)
        return self._build([field.batch(own) for field, own in self.schema.by_field(chunk.columns)])

    def empty_batch(self) -> Any:
        self.refuse_opaque_fields()
        return self.batch(Chunk(0, [empty_column(spec) for spec in self.schema.columns]))
