"""An element's spec together with the numbering of its fields and columns, and its stored form."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from snapshot_io._errors import Malformed, Misfit, SpecError, UnsupportedError
from snapshot_io._limits import MAX_FIELDS
from snapshot_io._types import nests
from snapshot_io._types.columns import Column
from snapshot_io._types.field_type import FieldType, is_spec, kind_named, type_of

T = TypeVar("T")


class Schema:
    """A `declared` spec was given and binds every element; any other was inferred, and widens as shapes vary."""

    def __init__(self, spec: Any, declared: bool = False) -> None:
        found = nests.leaves(spec)
        if len(found) > MAX_FIELDS:
            raise UnsupportedError(f"{len(found)} fields are over the limit of {MAX_FIELDS}. Stack some into arrays")
        self.spec = spec
        self.declared = declared
        self.paths = [path for path, _ in found]
        self.fields: list[Any] = [field for _, field in found]
        self.types = list(map(type_of, self.fields))
        self.columns = [column for field in self.types for column in field.columns]
        column_counts = [len(field.columns) for field in self.types]
        self.spans = [slice(*pair) for pair in pairwise(accumulate(column_counts, initial=0))]

    def _with_fields(self, fields: list[Any]) -> "Schema":
        return self if fields == self.fields else Schema(nests.fill(self.spec, fields), self.declared)

    def by_field(self, columns: Sequence[T]) -> Iterator[tuple[FieldType, Sequence[T]]]:
        """Each field's type, with its own among all the columns."""
        return ((field, columns[span]) for field, span in zip(self.types, self.spans, strict=True))

    def admitted(self) -> "Schema":
        """What further elements have to fit."""
        return self if self.declared else self._with_fields([field.admitted() for field in self.types])

    def observed(self, columns: Sequence[Column]) -> "Schema":
        """The narrowest schema that fits some elements."""
        return self._with_fields([field.observed(own) for field, own in self.by_field(columns)])

    def widened(self, other: "Schema") -> "Schema":
        """The narrowest schema that fits our elements and those of `other`, whose fields are in the same order."""
        return self._with_fields([ours.widened(theirs) for ours, theirs in zip(self.types, other.fields, strict=True)])

    def joined(self, other: "Schema", what: str) -> "Schema":
        """The schema for our elements and those of `other`, which may differ only in their dimensions."""
        try:
            theirs = nests.flattener(self.spec)(other.spec)
            for path, ours, spec in zip(self.paths, self.types, theirs, strict=True):
                if not is_spec(spec) or type_of(spec).admitted() != ours.admitted():
                    raise Misfit(f"expected {ours.spec}, got {spec}", path)
        except Misfit as error:
            raise SpecError(f"{what} has another spec, in {nests.field_name(error.path)}: {error}.") from None
        joined = self.widened(other)
        return joined if other.declared or not self.declared else Schema(joined.spec)

    def to_json(self) -> str:
        return json.dumps({"declared": self.declared, "spec": _to_plain(self.spec)}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Schema":
        try:
            plain = json.loads(text)
            return cls(_from_plain(plain["spec"]), plain["declared"] is True)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, Misfit) as error:
            raise Malformed(f"the spec can't be read ({error})") from None

    @classmethod
    def declare(cls, spec: Any) -> "Schema":
        def check(path: nests.Path, leaf: Any) -> Any:
            if not is_spec(leaf) or not type_of(leaf).columns:
                raise Misfit(f"expected one of snapshot_io's specs, such as a TensorSpec, got {leaf!r}", path)
            return leaf

        try:
            return cls(nests.map_leaves(check, spec), declared=True)
        except Misfit as error:
            raise TypeError(f"spec, {nests.field_name(error.path)}: {error}") from None


def _to_plain(node: Any) -> Any:
    if node is None:
        return None
    items = nests.children(node)
    if items is None:
        field = type_of(node)
        return {"kind": field.kind, **field.to_json()}
    members = [_to_plain(child) for child in items.values()]
    if isinstance(node, Mapping):
        return {"kind": "dict", "keys": list(items), "items": members}
    if nests.is_namedtuple(node):
        return {"kind": "namedtuple", "name": type(node).__name__, "keys": list(items), "items": members}
    return {"kind": "tuple", "items": members}


def _from_plain(plain: Any) -> Any:
    if plain is None:
        return None
    kind = plain["kind"]
    if kind not in ("dict", "namedtuple", "tuple"):
        return kind_named(kind).from_json(plain)
    members = [_from_plain(item) for item in plain["items"]]
    if kind == "dict":
        return dict(zip(plain["keys"], members, strict=True))
    return tuple(members) if kind == "tuple" else nests.namedtuple_of(plain["name"], tuple(plain["keys"]), members)
