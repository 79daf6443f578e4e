"""Schema: the type of a whole element, with the hints that fix parts of it and the conversion from a narrower one."""

import dataclasses
import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import CorruptSnapshotError, Malformed, Problem, SpecError, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_FIELDS
from snapshot_io._columns import nests
from snapshot_io._columns.columns import Chunk, Column, flat_values
from snapshot_io._columns.dtypes import FLOAT64
from snapshot_io._columns.nests import Path
from snapshot_io._schema.field_type import FieldType, type_from_json, type_of, type_to_json
from snapshot_io._schema.kinds import IS_ABSENT, OpaqueType, WrapperType
from snapshot_io._schema.selection import branches, column_paths, hollowed
from snapshot_io._schema.statistics import ValueStatistics
from snapshot_io._schema.widening import Clash, convert, join, only_decides

T = TypeVar("T")
_MISMATCH = "a block's spec doesn't fit the snapshot's"
_WRAPPERS = ("list", "nullable")
_NOTHING = ValueStatistics.blank(FLOAT64, is_guess=True)  # It gives way to any other.


class Schema:
    """The type of a whole element.

    `paths`, `types` and `fields` list the leaves of the element's dicts and tuples. A list or a nullable is one.

    A `declared` spec was given and binds every element. Any other was inferred, though hints may bind parts of it.
    """

    def __init__(self, spec: Any, declared: bool = False) -> None:
        """`spec` is a nest of specs, or the element's FieldType."""
        self.root = spec if isinstance(spec, FieldType) else type_of(spec, declared)
        self.spec = self.root.spec
        self.declared = self.root.is_declared
        leaves = _leaves(self.root, ())
        if len(leaves) > MAX_FIELDS:
            raise UnsupportedError(f"{len(leaves)} fields are over the limit of {MAX_FIELDS}. Stack some into arrays")
        self.paths = [path for path, _ in leaves]
        self.types = [field for _, field in leaves]
        self.fields: list[Any] = [field.spec for field in self.types]
        self.columns = self.root.columns

    @cached_property
    def spans(self) -> list[slice]:
        bounds = accumulate((len(field.columns) for field in self.types), initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def with_root(self, root: FieldType) -> "Schema":
        return self if root is self.root else Schema(root)

    def with_types(self, types: Sequence[FieldType]) -> "Schema":
        """The same dicts and tuples around other leaves."""
        return self.with_root(_with_leaves(self.root, iter(types)))

    def by_field(self, columns: Sequence[T]) -> Iterator[tuple[FieldType, Sequence[T]]]:
        """Each field's type, with its own among all the columns."""
        return ((field, columns[span]) for field, span in zip(self.types, self.spans, strict=True))

    def admitted(self) -> "Schema":
        """The schema in which every inferred dimension may vary."""
        return self.with_root(self.root.with_free_dimensions())

    def observed(self, columns: Sequence[Column]) -> "Schema":
        """The narrowest schema that fits some elements, for files that store no shapes."""
        return self.with_types([field.narrowed_to(own) for field, own in self.by_field(columns)])

    def widened(self, other: "Schema") -> "Schema":
        """The narrowest schema that fits the shapes of two that were `observed`."""
        return self.with_types([a.with_shapes_of(b) for a, b in zip(self.types, other.types, strict=True)])

    def joined(self, other: "Schema", what: str, widen: bool = True, advice: str = "") -> "Schema":
        """The schema for our elements and those of `other`. Raises SpecError, which calls the other `what`.

        Without `widen`, and between two declared schemas, only dimensions may differ. It is declared if both are.
        `advice` replaces the usual one for fields that clash.
        """
        ours, theirs = self.root, other.root
        both_declared = self.declared and other.declared
        if self.declared or other.declared:
            ours, theirs = ours.declared(False), theirs.declared(False)
        try:
            joined = join(ours, theirs)
            if (both_declared or not widen) and not (only_decides(ours, joined) and only_decides(theirs, joined)):
                raise _first_difference(ours, theirs, both_declared)
        except TypeMismatch as error:
            problem = f"{what} has another spec, in {nests.field_name(error.path)}: {error}."
            if not isinstance(error, Clash):
                raise SpecError(problem) from None
            advice = advice or f"The field has to be written differently. {Clash.advice(error.remedy, error.path)}"
            raise SpecError(Problem(problem, advice, "Leave that field out first, with convert --field.")) from None
        return self.with_root(joined.declared(True) if both_declared else joined)

    @cached_property
    def _json(self) -> str:
        stored = {"declared": self.declared, "spec": type_to_json(self.root, self.declared)}
        return json.dumps(stored, separators=(",", ":"))

    def to_json(self) -> str:
        return self._json

    @classmethod
    def from_json(cls, text: str) -> "Schema":
        try:
            stored = json.loads(text)
            return cls(type_from_json(stored["spec"], stored["declared"] is True))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, TypeMismatch) as error:
            raise Malformed(f"the spec can't be read ({error})") from None

    @classmethod
    def declare(cls, spec: Any, name: str = "spec") -> "Schema":
        try:
            root = type_of(spec, is_declared=True)
        except RecursionError:
            raise nests.too_deep() from None
        except TypeMismatch as error:
            raise TypeError(f"{name}, {nests.field_name(error.path)}: {error}") from None
        for path, field in [((), root), *branches(root)]:
            if isinstance(field, OpaqueType):
                raise TypeError(f"{name}, {nests.field_name(path)}: a {field.spec.kind} can't be written. Leave it out")
        return cls(root.all_observed())  # It stands for no values yet.


def _leaves(field: FieldType, path: nests.Path) -> list[tuple[nests.Path, FieldType]]:
    if field.is_leaf:
        return [(path, field)]
    found: list[tuple[nests.Path, FieldType]] = []
    for key, member in zip(field.keys, field.fields, strict=True):
        # This runs whenever a field widens, so a leaf is spared the call.
        found += [((*path, key), member)] if member.is_leaf else _leaves(member, (*path, key))
    return found


def _with_leaves(field: FieldType, leaves: Iterator[FieldType]) -> FieldType:
    return next(leaves) if field.is_leaf else field.with_fields([_with_leaves(own, leaves) for own in field.fields])


def _first_difference(ours: FieldType, theirs: FieldType, both_declared: bool) -> TypeMismatch:
    if ours.keys and ours.keys == theirs.keys:
        for key, a, b in zip(ours.keys, ours.fields, theirs.fields, strict=True):
            joined = join(a, b)
            if not (only_decides(a, joined) and only_decides(b, joined)):
                return _first_difference(a, b, both_declared).inside(key)
    advice = "A spec that was given never widens" if both_declared else "With widen=True they are joined"
    return TypeMismatch(f"expected {ours.spec}, got {theirs.spec}. {advice}")


def checked_hints(hints: Any) -> dict[Path, FieldType]:
    if hints is None:
        return {}
    if not isinstance(hints, Mapping):
        raise TypeError(f"hints must be a dict from fields to their specs, not {type(hints).__name__}")
    checked = {}
    for name, hint in hints.items():
        path = name if isinstance(name, tuple) else (name,)
        if not path or not all(isinstance(key, str) or (isinstance(key, int) and key >= 0) for key in path):
            raise TypeError(f"hints: a field is a key, a position in a tuple, or a tuple of those, not {name!r}")
        checked[path] = Schema.declare(hint, f"hints[{name!r}]").root
    for path in checked:
        if any(path[:depth] in checked for depth in range(1, len(path))):
            raise ValueError(f"hints: {path} lies inside another field that has a hint. Give only one of the two.")
    return checked


def hints_new_to(schema: Schema | None, hinted: frozenset[Path]) -> frozenset[Path]:
    return hinted.difference(dict(branches(schema.root))) if hinted and schema is not None else hinted


def has_key(field: FieldType, columns: Sequence[Column], path: Path) -> bool:
    """Whether any of some values has a key, if only with None."""
    if not path:
        return not field.may_be_absent or bool((flat_values(columns[0]) != IS_ABSENT).any())
    if isinstance(field, WrapperType):
        return has_key(field.inner, field.unwrapped(columns)[1], path)
    return path[0] in field.members and has_key(*field.by_key(columns)[path[0]], path[1:])


def warn_of_unused_hints(hinted: Iterable[Path], schema: Schema, unmet: Collection[Path]) -> None:
    """`unmet` are the hints whose keys no element has had."""
    fields = {(): schema.root, **dict(branches(schema.root))}
    paths = list(fields)[1:]
    for hint in hinted:
        innermost = fields[max((path for path in fields if hint[: len(path)] == path), key=len)].innermost()
        # Empty lists and None can't show whether a hint for what is inside them is right.
        has_values = not innermost.is_blank and innermost.spec is not None
        nested = [path for path in paths if len(path) > len(hint) and nests.path_name(path) == nests.path_name(hint)]
        if nested:
            message = f"The hint for {hint[-1]!r} didn't reach the nested field of that name. Name it {nested[0]}."
        elif hint not in paths and has_values:
            names = [nests.path_name(path) for path in paths[:50]]
            message = f"The hint for {hint} had no effect, as no element had that field. The fields are {names}."
        elif hint in paths and hint in unmet:
            names = [nests.path_name(path) for path in paths if path not in unmet][:50]
            message = (
                f"The hint for {hint} had no effect but to add a field that no element had. The others are {names}."
            )
        else:
            continue
        warnings.warn(message, stacklevel=1)


class Conversion:
    """The conversion of a block whose own schema is `source` to some columns of `target`.

    Read the block's `source_columns`, and pass the chunk to `apply`. Raises Malformed if `target` can't hold the block.
    """

    def __init__(self, source: Schema, target: Schema, columns: Sequence[int]) -> None:
        paths = column_paths(target.root)
        kept = {paths[number][:depth] for number in columns for depth in range(len(paths[number]) + 1)}
        self._source, self.source_columns = hollowed(source.root, kept)
        self._target, target_columns = hollowed(target.root, kept)
        places = {number: place for place, number in enumerate(target_columns)}
        self._picks = [places[number] for number in columns]
        self._is_sure_to_fit = source.root is target.root or _holds(target.root, source.root)
        self.changes_nothing = self._is_sure_to_fit and self._source.signature == self._target.signature
        if self.changes_nothing:
            self.source_columns = [self.source_columns[place] for place in self._picks]

    @cached_property
    def column_of_items(self) -> int | None:
        """For a conversion to one column: the source's that has the same items but for their dtype, if one does."""
        if self.changes_nothing:
            return self.source_columns[0]
        # Each type leads to one field. Its columns are one for each list or nullable on the way, and then the leaf's.
        ours, theirs = ([own.kind for own in root.walk() if own.columns] for root in (self._target, self._source))
        our_wrappers, their_wrappers = ([own for own in kinds if own in _WRAPPERS] for kinds in (ours, theirs))
        (place,), source = self._picks, self.source_columns
        if place < len(our_wrappers):
            if our_wrappers[place] != "list":
                return source[place] if ours == theirs else None
            lists = [column for column, kind in zip(source, their_wrappers, strict=False) if kind == "list"]
            return next(iter(lists[our_wrappers[:place].count("list") :]), None)
        # An array keeps its items as it becomes a list, and its dimensions only if it doesn't. Tuples keep neither.
        from_end = len(self._target.columns) - place
        kept = ["dict"] if from_end == 1 else ["dict", "list"]
        is_alike = ours[-1:] == theirs[-1:] == ["tensor"] and all(ours.count(own) == theirs.count(own) for own in kept)
        return source[-from_end] if is_alike and from_end <= len(source) - len(their_wrappers) else None

    def apply(self, chunk: Chunk) -> Chunk:
        if self.changes_nothing:
            return chunk
        try:
            columns = convert(self._source, chunk.columns, chunk.size, self._target)
            if not self._is_sure_to_fit and self._target.declared(False).observing(columns).spec != self._target.spec:
                raise Malformed(_MISMATCH)
        except (TypeMismatch, CorruptSnapshotError) as error:
            raise Malformed(f"{_MISMATCH} ({error})") from None
        return Chunk(chunk.size, [columns[place] for place in self._picks])


def _without_preferences(seen: ValueStatistics) -> ValueStatistics:
    """Of several dtypes that hold the same values, a stored spec may have any."""
    return dataclasses.replace(seen, has_unobserved=False, integers="")


def _holds(target: FieldType, source: FieldType) -> bool:
    """False if only the values can tell, as the source's dimensions are looser. Raises Malformed if it doesn't."""
    target = target.declared(False).with_each_seen(_without_preferences)
    source = source.declared(False).with_each_seen(lambda own: _NOTHING if own.is_blank else _without_preferences(own))
    try:
        joined = join(target, source)
    except (TypeMismatch, UnsupportedError):
        raise Malformed(_MISMATCH) from None
    if joined.spec == target.spec:
        return True
    if joined.with_free_dimensions().spec != target.with_free_dimensions().spec:
        raise Malformed(_MISMATCH)
    return False
