"""Projection: the fields of a table that a view shows, and their structure."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import Problem, SpecError, TypeMismatch, UnsupportedError
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk, empty_column
from snapshot_io._formats.table import StoredTable, Table
from snapshot_io._order.permutation import derive_key
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.empty import OpaqueSpec
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.selection import Selected, arranged, branches, edited, path_before, selected

_Step: TypeAlias = "partial[Selected]"  # From a type to a part of it.


class Projection:
    """A choice and arrangement of a table's fields.

    Each of the `steps` takes a part of the type before it, starting from the table's.
    """

    def __init__(self, table: Table, steps: tuple[_Step, ...] = ()) -> None:
        self.table = table
        self._steps = steps
        self.outline, self._columns = self._part_of(table.outline)
        self.element = self.outline.root.element

    def __reduce__(self) -> tuple[Any, ...]:
        return Projection, (self.table, self._steps)

    @classmethod
    def named(cls, table: StoredTable, structure: Any) -> "Projection":
        """The table's fields under the names in `structure`."""
        structure = tuple(structure) if isinstance(structure, list) else structure
        try:
            # None is the obvious way to write a leaf that is ignored, but in a spec it stands for no component.
            readings = [nests.map_leaves(lambda path, leaf: 0, structure, none_is_leaf=n) for n in (True, False)]
        except TypeMismatch as error:
            raise TypeError(f"structure: {error}") from None
        counts = [len(nests.leaves(reading)) for reading in readings]
        for reading, count in zip(readings, counts, strict=True):
            if (found := table.for_structure(count)) is not None:
                named_table, fields = found
                return cls(named_table, (partial(_arranged, nests.fill(reading, fields)),))
        stored = table.outline.fields
        raise SpecError(
            f"structure has {counts[0]} leaves, but each element of {table.name} has {len(stored)} "
            f"components: {stored[:20]}. Give one leaf for each; a dict's are matched in the order of its sorted keys."
        )

    def of(self, table: Table) -> "Projection":
        """The same choice from a table with the same fields."""
        return Projection(table, self._steps)

    def select(self, paths: Sequence[nests.Path]) -> "Projection":
        return Projection(self.table, (*self._steps, partial(selected, paths=self.resolved(paths))))

    def resolved(self, paths: Sequence[nests.Path]) -> list[nests.Path]:
        """A path of one key may also be a name such as "meta/id", if no field at the top has that key."""
        names = [path[0] for path in paths if len(path) == 1 and isinstance(path[0], str)]
        all_paths = [path for path, _ in branches(self.outline.root)] if names else []
        # The shortest path wins a name.
        by_name = {nests.path_name(path): path for path in sorted(all_paths, key=len, reverse=True)}
        return [_resolved(path[0], by_name) if len(path) == 1 and path[0] in names else path for path in paths]

    def has(self, path: nests.Path) -> bool:
        try:
            selected(self.outline.root, [path])
        except ValueError:
            return False
        return True

    def renamed(self, names: Mapping[nests.Path, str]) -> "Projection":
        """Raises ValueError unless each path is that of a key in a dict, and no dict gets a key twice."""
        edits = dict(zip(self.resolved(list(names)), names.values(), strict=True))
        fields = {(): self.outline.root, **dict(branches(self.outline.root))}
        for path, name in edits.items():
            selected(self.outline.root, [path])
            if not path or path not in fields or not (record := fields[path[:-1]].innermost()).is_dict:
                raise ValueError(f"Only the keys of dicts can be renamed, and {nests.field_name(path)} is none.")
            if [edits.get((*path[:-1], key), key) for key in record.keys].count(name) > 1:
                raise ValueError(
                    f"Two fields would be named {nests.path_name((*path[:-1], name))!r}. "
                    "Choose another name, or leave one of them out first with select()."
                )
        return Projection(self.table, (*self._steps, partial(edited, edits=edits)))

    @property
    def renames(self) -> bool:
        return any(step.func is edited for step in self._steps)

    def stored_path(self, path: nests.Path) -> nests.Path:
        """The path that a field had before any renaming."""
        for step in reversed(self._steps):
            if step.func is edited:
                path = path_before(step.keywords["edits"], path) or path
        return path

    def new_names(self) -> dict[str, str | None]:
        """The name here of each of the table's fields, such as "meta/id", or None if this doesn't show it."""
        if not self._steps:
            return {}
        left_out = dict.fromkeys(nests.path_name(path) for path, _ in branches(self.table.outline.root))
        shown = [path for path, _ in branches(self.outline.root)]
        return left_out | {nests.path_name(self.stored_path(path)): nests.path_name(path) for path in shown}

    def flattened(self, paths: dict[str, nests.Path]) -> "Projection":
        """A dict of the leaves at `paths`, under their new names."""
        numbers = {path: number for number, path in enumerate(self.outline.paths)}
        template = {name: numbers[path] for name, path in paths.items()}
        return Projection(self.table, (*self._steps, partial(_arranged, template)))

    def _part_of(self, whole: Schema) -> tuple[Schema, list[int]]:
        root, columns = whole.root, list(range(len(whole.columns)))
        for step in self._steps:
            root, kept = step(root)
            columns = [columns[number] for number in kept]
        return whole.with_root(root), columns

    @cached_property
    def schema(self) -> Schema:
        whole = self.table.schema()
        return self.outline if whole is self.table.outline else self._part_of(whole)[0]

    @property
    def is_whole(self) -> bool:
        whole = self.table.outline
        return self._columns == list(range(len(whole.columns))) and self.outline.spec == whole.spec

    @property
    def keeps_names(self) -> bool:
        """Whether `stored_path` leads each field to itself in the table."""
        return all(step.func is not _arranged for step in self._steps)

    @property
    def digest(self) -> int:
        return derive_key(self._columns, self.outline.spec)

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
        return self._columns

    def elements(self, chunk: Chunk) -> Iterator[Any]:
        return iter(self.outline.root.elements(chunk.columns, chunk.size))

    def batch(self, chunk: Chunk) -> Any:
        return self.schema.root.batch(chunk.columns)

    def empty_batch(self) -> Any:
        self.refuse_opaque_fields()
        return self.batch(Chunk(0, [empty_column(spec) for spec in self.schema.columns]))


def _resolved(name: Any, by_name: dict[str, nests.Path]) -> nests.Path:
    """An unknown name is followed as far as it goes, so that the error lists the fields at that place."""
    parts = name.split("/")
    for known in range(len(parts), 0, -1):
        if (path := by_name.get("/".join(parts[:known]))) is not None:
            return (*path, *parts[known:])
    return (name,)


def _arranged(template: Any, root: FieldType) -> Selected:
    """`template` has the number of one of the root's leaves at each of its own."""
    schema = Schema(root)
    columns = [list(range(span.start, span.stop)) for span in schema.spans]
    return arranged(template, list(zip(schema.types, columns, strict=True)), root.is_declared)
