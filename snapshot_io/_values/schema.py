"""An element's spec together with the numbering of its fields and columns, and its stored form."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from snapshot_io._errors import Malformed, Misfit, SpecError, UnsupportedError
from snapshot_io._limits import MAX_FIELDS
from snapshot_io._values import dtypes, nests
from snapshot_io._values.columns import Column
from snapshot_io._values.fields import observed_shape
from snapshot_io._values.specs import (
    OpaqueSpec,
    RaggedSpec,
    Shape,
    SparseSpec,
    TensorSpec,
    ValueSpec,
    column_specs,
    common_shape,
    with_free_dimensions,
    with_shape,
)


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
        per_field = [column_specs(field) for field in self.fields]
        self.columns = [column for columns in per_field for column in columns]
        self.spans = [slice(*pair) for pair in pairwise(accumulate(map(len, per_field), initial=0))]

    def with_shapes(self, shapes: Sequence[Shape]) -> "Schema":
        fields = [
            f if isinstance(f, OpaqueSpec) else with_shape(f, s) for f, s in zip(self.fields, shapes, strict=True)
        ]
        return self if fields == self.fields else Schema(nests.fill(self.spec, fields), self.declared)

    def admitted(self) -> "Schema":
        """What further elements have to fit."""
        return self if self.declared else self.with_shapes([with_free_dimensions(f).shape for f in self.fields])

    def shapes_in(self, columns: Sequence[Column]) -> list[Shape]:
        """The narrowest shape of each field in some elements."""
        return [
            None if isinstance(field, OpaqueSpec) else observed_shape(field, columns[span])
            for field, span in zip(self.fields, self.spans, strict=True)
        ]

    def widened(self, shapes: Sequence[Shape]) -> "Schema":
        pairs = zip(self.fields, shapes, strict=True)
        return self.with_shapes([common_shape(getattr(field, "shape", None), shape) for field, shape in pairs])

    def joined(self, other: "Schema", what: str) -> "Schema":
        """The schema for our elements and those of `other`, which may differ only in their dimensions."""
        try:
            theirs = nests.flattener(self.spec)(other.spec)
            for path, ours, field in zip(self.paths, self.fields, theirs, strict=True):
                if not isinstance(field, ValueSpec) or with_free_dimensions(field) != with_free_dimensions(ours):
                    raise Misfit(f"expected {ours}, got {field}", path)
        except Misfit as error:
            raise SpecError(f"{what} has another spec, in {nests.field_name(error.path)}: {error}.") from None
        joined = self.widened([field.shape for field in theirs])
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
            if not isinstance(leaf, ValueSpec):
                raise Misfit(f"expected a TensorSpec, RaggedSpec or SparseSpec of snapshot_io, got {leaf!r}", path)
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
        kind = {TensorSpec: "tensor", RaggedSpec: "ragged", SparseSpec: "sparse"}[type(node)]
        plain = {"kind": kind, "dtype": dtypes.name_of(node.dtype), "shape": node.shape}
        if kind == "ragged":
            plain |= {"ragged_rank": node.ragged_rank, "row_splits_dtype": node.row_splits_dtype.name}
        return plain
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
    if kind in ("tensor", "sparse", "ragged"):
        shape, dtype = plain["shape"], dtypes.from_name(plain["dtype"])
        if kind == "ragged":
            return RaggedSpec(shape, dtype, plain["ragged_rank"], dtypes.from_name(plain["row_splits_dtype"]))
        return TensorSpec(shape, dtype) if kind == "tensor" else SparseSpec(shape, dtype)
    if kind not in ("dict", "namedtuple", "tuple"):
        raise UnsupportedError(f"The spec has a field of the unknown kind {kind!r}. Upgrade snapshot_io")
    members = [_from_plain(item) for item in plain["items"]]
    if kind == "dict":
        return dict(zip(plain["keys"], members, strict=True))
    return tuple(members) if kind == "tuple" else nests.namedtuple_of(plain["name"], tuple(plain["keys"]), members)
