"""FieldType: all that the package knows about one kind of field, and the registry of the kinds.

A field is stored as plain array columns, each of which holds one array for every element. Formats, views and tools
only move columns. A FieldType turns values into them and back.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_ELEMENT_BYTES
from snapshot_io._columns.columns import (
    Column,
    TensorSpec,
    fixed_bytes,
    pool_specs,
    pooled,
    take_column,
    unpooled,
    zero_column,
)
from snapshot_io._columns.containers import BatchContainer, Padding, position_in
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.libraries import labels_of
from snapshot_io._columns.nests import Path
from snapshot_io._schema.statistics import ValueStatistics

F = TypeVar("F", bound="FieldType")
Adder = Callable[[Any], int]


class Typed(NamedTuple):
    """Some values as columns, with a type that fits them."""

    field: "FieldType"
    columns: list[Column]


class Collecting:
    """The settings and the state that all the collectors of one write share."""

    def __init__(
        self, max_bytes: int = MAX_ELEMENT_BYTES, round_floats: bool = False, joins_text: bool = False
    ) -> None:
        self.max_bytes = max_bytes
        self.round_floats = round_floats
        self.joins_text = joins_text  # Whether a column of text may come out as JoinedStrings.
        self.widen = False  # Whether a value of another dtype is left to the TypeInferrer, if the two have a wider one.
        self._label_places: dict[tuple[int, Any], int] = {}

    def __deepcopy__(self, memo: object) -> "Collecting":
        return self

    def check_matrix(self, table: Any) -> None:
        """Raise TypeMismatch if a table that is to be an array has its labels in another order than the last."""
        labels = labels_of(table)
        for place, label in enumerate(labels):
            if (earlier := self._label_places.setdefault((len(labels), label), place)) != place:
                raise TypeMismatch(
                    f"got a table with the column {label!r} at position {place}, after one that had it at {earlier}. "
                    "An array keeps no names, so put the columns in one order, or pass to_numpy()"
                )


class Collector(ABC):
    """A buffer that checks and copies one field's values as they are written.

    It takes only what its type holds without widening.
    """

    @abstractmethod
    def add(self, value: Any) -> int:
        """Take a copy of `value` and return its size in bytes, or raise TypeMismatch."""

    def adder(self) -> Adder:
        """What to call in place of `add` for many values: a kernel, if there is one for this collector.

        A kernel appends to the collector's own containers, so `drain` must empty those and not replace them.
        """
        return self.add

    @abstractmethod
    def truncate(self, count: int) -> None:
        """Forget all but the first `count` values, also after an `add` that was cut short."""

    @abstractmethod
    def drain(self) -> Typed:
        """The values so far, if any, with the type that has observed them. The collector starts afresh."""


class FieldType(ABC):
    """The type of one field. It never changes. A subclass is one kind of field, and `register` makes it known.

    A type that `is_declared` has a spec that the user gave. Any other was inferred from values, and can widen.

    Types form a tree. A record has a type inside it for each member, and a list or a nullable has one. The defaults
    here suit a kind with none.
    """

    kind: ClassVar[str]  # Its name in the stored schema, and as a rule in `snapshot-io info`.
    spec_class: ClassVar[Any]  # What users see in `Snapshot.spec`, and give as `spec=`.
    is_its_column = False  # Whether a value is just the array in the field's only column.
    is_blank = False  # Whether it has seen nothing but empty values, which decide nothing.
    is_leaf = True  # Whether a Schema lists it as one field. A record and None are only structure.
    fits_json = False  # Whether a JsonSpec would take its values, apart from the types inside it.
    may_be_absent = False  # Whether a dict may lack its key.
    num_axes = 0  # The levels of lists and the axes of arrays that every value has.
    depth = 0  # The levels of records and lists.
    fields: Sequence["FieldType"] = ()  # The types directly inside it, in the order of the columns.
    keys: Sequence[Any] = ()  # For a record, the keys or positions of those.
    members: Mapping[Any, "FieldType"] = {}  # For a record, both in the order in which they were written.
    is_dict = False

    def __init__(self, spec: Any, is_declared: bool = False) -> None:
        self.spec = spec
        self.is_declared = is_declared

    def __deepcopy__(self: F, memo: object) -> F:
        return self

    def __str__(self) -> str:
        """What the values are, for a message."""
        return repr(self.spec)

    @classmethod
    def has_spec(cls, spec: Any) -> bool:
        return isinstance(spec, cls.spec_class)

    @classmethod
    def from_spec(cls, spec: Any, is_declared: bool) -> "FieldType":
        return cls(spec, is_declared)

    def declared(self: F, is_declared: bool) -> F:
        changed = copy.copy(self)
        changed.is_declared = is_declared
        return changed

    # The tree

    def with_fields(self: F, fields: Sequence["FieldType"]) -> F:
        """The same type around other `fields`. It is the same object if they are."""
        return self

    def by_field(self, columns: Sequence[Any]) -> Iterable[tuple["FieldType", Sequence[Any]]]:
        """Each of the `fields`, with the columns of its values."""
        return ()

    def by_key(self, columns: Sequence[Any]) -> dict[Any, tuple["FieldType", Sequence[Any]]]:
        return dict(zip(self.keys, self.by_field(columns), strict=False))

    @property
    def places(self) -> Sequence[Any]:
        """As `keys`, but a namedtuple's members go by position, since some may have been written as plain tuples."""
        return self.keys if self.is_dict else range(len(self.keys))

    def walk(self) -> Iterator["FieldType"]:
        """This type, and all those inside it."""
        yield self
        for field in self.fields:
            yield from field.walk()

    def leaves_as_written(self, path: Path = ()) -> list[tuple[Path, "FieldType"]]:
        """The leaves of its dicts and tuples. Unlike those of a Schema, they include None and empty records."""
        leaves = [leaf for key, member in self.members.items() for leaf in member.leaves_as_written((*path, key))]
        return leaves or [(path, self)]

    def innermost(self) -> "FieldType":
        """The type inside all the lists and nullables that this one begins with."""
        return self

    def without_gaps(self) -> "FieldType":
        """The type of those values that are neither None nor absent."""
        return self

    def item_type(self) -> "FieldType | None":
        """The type of the items along a value's first axis, if every value has one and can count as a list."""
        return None

    # Columns

    @abstractmethod
    def column_specs(self) -> list[TensorSpec]:
        """The arrays that make up one value."""

    @cached_property
    def columns(self) -> list[TensorSpec]:
        return self.column_specs()

    def column_names(self) -> list[str]:
        """For the formats that export a value as its columns."""
        return [f"column_{number}" for number in range(len(self.columns))]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two types whose columns mean the same, however their dimensions differ."""
        return self.kind, tuple((column.shape and len(column.shape), column.dtype) for column in self.columns)

    def placeholder(self) -> list[Column]:
        """The columns of the one value that a batch has in the gaps of a nullable field."""
        return [zero_column(column) for column in self.columns]

    @cached_property
    def placeholder_bytes(self) -> int:
        return sum(fixed_bytes(column) or 0 for column in self.columns)

    @cached_property
    def may_have_large_gaps(self) -> bool:
        return any(field.may_have_large_gaps for field in self.fields)

    def gap_bytes(self, columns: Sequence[Column]) -> int:
        """What the placeholders would add to a batch of these values, where that is worth counting."""
        return sum(field.gap_bytes(own) for field, own in self.by_field(columns)) if self.may_have_large_gaps else 0

    # Inside a list or a nullable, each element has any number of values, which are stored as pools.

    @cached_property
    def pools(self) -> list[TensorSpec]:
        return [pool for column in self.columns for pool in pool_specs(column)]

    def pooled(self, columns: Sequence[Column], offsets: Array) -> list[Column]:
        """The pools for elements that have the values between consecutive `offsets`."""
        pairs = zip(self.columns, columns, strict=True)
        return [pool for spec, column in pairs for pool in pooled(spec, column, offsets)]

    def unpooled(self, flat_pools: Iterator[Array], count: int) -> list[Column]:
        """The columns of `count` values. It takes its own from the pools."""
        return [unpooled(spec, flat_pools, count) for spec in self.columns]

    # Writing

    @classmethod
    def infer(cls, value: Any) -> "FieldType | None":
        """The type whose collector takes this value, or None if the value is of another kind."""
        return None

    @abstractmethod
    def collector(self, collecting: Collecting) -> Collector: ...

    # Widening. These suit a kind that never widens as they are.

    def observing(self, columns: Sequence[Column]) -> "FieldType":
        """This type, with what some values show. It is the same object if they show nothing new."""
        return self.with_fields([field.observing(own) for field, own in self.by_field(columns)])

    def joined(self: F, other: F) -> "FieldType | None":
        """The type that holds our values and those of another of this kind, or None if there is none."""
        return self if other.spec == self.spec else None

    def converted(self: F, source: F, columns: Sequence[Column]) -> list[Column]:
        """Our columns, for the values of a type that this one was joined from."""
        return list(columns)

    def all_observed(self) -> "FieldType":
        """This type, once it has observed every value that it stands for."""
        return self.with_each_seen(ValueStatistics.all_observed)

    def with_each_seen(self, change: Callable[[ValueStatistics], ValueStatistics]) -> "FieldType":
        return self.with_fields([field.with_each_seen(change) for field in self.fields])

    def with_free_dimensions(self) -> "FieldType":
        return self.with_fields([field.with_free_dimensions() for field in self.fields])

    def narrowed_to(self, columns: Sequence[Column]) -> "FieldType":
        """The type of just these values, for files that store no shapes."""
        return self

    def with_shapes_of(self, other: "FieldType") -> "FieldType":
        return self

    # Reading

    @abstractmethod
    def element(self, arrays: Sequence[Any]) -> Any:
        """One value from its array in each column. Raises CorruptSnapshotError if they don't agree."""

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        return map(self.element, zip(*columns, strict=True))

    def batch(self, columns: Sequence[Column]) -> Any:
        """The field's batch, in a type that depends only on the spec."""
        return CompositeBatch(self, columns)

    def to_list(self, value: Any) -> Any:
        """A value as it appears in a batch's `to_list()`."""
        return value

    def to_padded(self, columns: Sequence[Column], fill: Any, padding: Padding, dtype: Any) -> Array:
        raise TypeError(f"A batch of {self.spec} makes no array. Use to_list().")

    def mask(self, columns: Sequence[Column], padding: Padding) -> Array:
        raise TypeError(f"A batch of {self.spec} makes no array. Use to_list().")

    # Its stored form

    def to_json(self) -> dict[str, Any]:
        """The type as the schema stores it, apart from its `kind`."""
        return {}

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> "FieldType":
        """Anything wrong may raise ValueError, TypeError or LookupError."""
        return cls(cls.spec_class(), is_declared)

    # Showing

    @property
    def shown_kind(self) -> str:
        return self.kind

    def plain(self, value: Any) -> Any:
        """A value as arrays, scalars, lists and dicts, which the command line can print as JSON."""
        return str(value)

    def preview(self, value: Any) -> str:
        """A value in a line of text, which the command line may cut short."""
        return str(value)


class CompositeBatch(BatchContainer):
    """A batch of values that are made of several arrays, such as Sparse ones. It has `len`, `[i]` and iteration.

    Example:
        >>> elements = [sio.Sparse([[0]], [7], [2]), sio.Sparse([[1]], [8], [2])]
        >>> sio.write("a.snap", elements).to_numpy().to_padded().tolist()
        [[7, 0], [0, 8]]
    """

    def __init__(self, field: FieldType, columns: Sequence[Column]) -> None:
        self._field = field
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        if getattr(index, "ndim", 0):
            rows = np.arange(len(self))[index]  # The index may be a mask.
            return CompositeBatch(self._field, [take_column(column, rows) for column in self._columns])
        index = index if isinstance(index, slice) else position_in(index, len(self))
        arrays = [column[index] for column in self._columns]
        return CompositeBatch(self._field, arrays) if isinstance(index, slice) else self._field.element(arrays)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._field.elements(self._columns, len(self)))

    def __repr__(self) -> str:
        return f"<CompositeBatch of {len(self)} x {self._field.spec}>"

    def to_list(self) -> list[Any]:
        """The values as nested Python lists, sparse ones in full. `list(batch)` gives them as they are."""
        return list(map(self._field.to_list, self))

    def to_padded(
        self, fill: Any = None, *, length: int | None = None, side: str = "right", dtype: Any = None
    ) -> Array:
        """One array with `fill` wherever there is no value. `length`, `side` and `dtype` are as in VarLen."""
        return self._field.to_padded(self._columns, fill, Padding.checked(length, side), dtype)

    def mask(self, length: int | None = None, side: str = "right") -> Array:
        """True where, in the first two axes of `to_padded` with this `length` and `side`, there is no padding."""
        return self._field.mask(self._columns, Padding.checked(length, side))

    to_dense = to_padded


K = TypeVar("K", bound=type[FieldType])

_KINDS: dict[str, type[FieldType]] = {}


def register(kind: K) -> K:
    _KINDS[kind.kind] = kind
    return kind


def all_kinds() -> list[type[FieldType]]:
    return list(_KINDS.values())


def type_of(spec: Any, is_declared: bool = False) -> FieldType:
    """The type for a spec or a nest of specs. Raises TypeMismatch for anything else."""
    for kind in _KINDS.values():
        if kind.has_spec(spec):
            return kind.from_spec(spec, is_declared)
    raise TypeMismatch(f"expected one of snapshot_io's specs, such as a TensorSpec, got {spec!r}")


def type_to_json(field: FieldType, inside_declared: bool) -> Any:
    if field.kind == "none":
        return None
    stored = {"kind": field.kind, **field.to_json()}
    return stored | {"declared": True} if field.is_declared and not inside_declared else stored


def type_from_json(stored: Any, inside_declared: bool) -> FieldType:
    if stored is None:
        return type_of(None, inside_declared)
    name = "dict" if stored["kind"] in ("tuple", "namedtuple") else stored["kind"]
    if name not in _KINDS:
        raise UnsupportedError(f"The spec has a field of the unknown kind {name!r}. Upgrade snapshot_io")
    return _KINDS[name].from_json(stored, inside_declared or stored.get("declared") is True)
