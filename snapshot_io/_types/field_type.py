"""FieldType: all that the package knows about one kind of field, and the registry of the kinds.

A field is stored as plain array columns, each of which holds one array for every element. Formats, views and tools
only move columns. A FieldType turns values into them and back.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from snapshot_io._errors import Misfit, RowMisfit, UnsupportedError
from snapshot_io._types.columns import Column
from snapshot_io._types.dtypes import Array
from snapshot_io._types.specs import TensorSpec


class Collector(ABC):
    """Checks and copies one field's values as they are written, and hands them over as columns."""

    spec: Any

    @abstractmethod
    def add(self, value: Any) -> int:
        """Take a copy of `value` and return its size in bytes, or raise Misfit."""

    @abstractmethod
    def truncate(self, count: int) -> None:
        """Forget all but the first `count` values."""

    @abstractmethod
    def drain(self) -> list[Column]:
        """The columns of the values so far, of which there must be some. The collector starts afresh."""


class FieldType(ABC):
    """One field with one spec. A subclass is one kind of field, and `register` makes it known."""

    kind: ClassVar[str]  # Its name in the stored schema, and in `snapshot-io info`.
    spec_class: ClassVar[type]  # What users see in `Snapshot.spec`, and give as `spec=`.
    is_its_column: ClassVar[bool] = False  # Whether a value is just the array in the field's only column.

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self.columns = self.column_specs()

    @abstractmethod
    def column_specs(self) -> list[TensorSpec]:
        """The arrays that make up one value."""

    # Writing

    @classmethod
    @abstractmethod
    def infer(cls, value: Any) -> Any:
        """The spec that a field's first value implies, or None if the value is of another kind."""

    @classmethod
    def says_no_dtype(cls, value: Any) -> bool:
        """Whether a value is of this kind, but so empty that its dtype is only numpy's guess."""
        return False

    @abstractmethod
    def collector(self, max_bytes: int) -> Collector: ...

    def batch_columns(self, rows: Any, max_bytes: int) -> list[Column]:
        """A checked copy of a batch's values, of which there is at least one, as columns."""
        collector = self.collector(max_bytes)
        for number, row in enumerate(rows):
            try:
                collector.add(row)
            except Misfit as error:
                raise RowMisfit(error, number) from None
        return collector.drain()

    # Dimensions. These three give specs, and suit a kind that has no dimensions as they are.

    def admitted(self) -> Any:
        """The spec that further values have to fit, if this one was inferred."""
        return self.spec

    def observed(self, columns: Sequence[Column]) -> Any:
        """The narrowest spec that fits the values in some columns."""
        return self.spec

    def widened(self, other: Any) -> Any:
        """The narrowest spec that fits our values and those of `other`, which differs only in its dimensions."""
        return self.spec

    # Reading

    @abstractmethod
    def element(self, arrays: Sequence[Any]) -> Any:
        """One value from its array in each column. Raises CorruptSnapshotError if they don't agree."""

    def elements(self, columns: Sequence[Column]) -> Iterable[Any]:
        return map(self.element, zip(*columns, strict=True))

    def batch(self, columns: Sequence[Column]) -> Any:
        """The field's batch, in a type that depends only on the spec."""
        return CompositeBatch(self, columns)

    def to_list(self, value: Any) -> Any:
        """A value as it appears in a batch's `to_list()`."""
        return value

    def to_padded(self, columns: Sequence[Column], fill: Any) -> Array:
        raise TypeError(f"A batch of {self.spec} makes no array. Use to_list().")

    # JSON

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The spec as the schema stores it, apart from its `kind`."""

    @classmethod
    @abstractmethod
    def from_json(cls, stored: dict[str, Any]) -> Any:
        """The spec. Anything wrong may raise ValueError, TypeError or LookupError."""

    def plain(self, value: Any) -> Any:
        """A value as arrays, scalars, lists and dicts, which the command line can print as JSON."""
        return str(value)

    def preview(self, value: Any) -> str:
        """A value in a line of text, which the command line may cut short."""
        return str(value)


class CompositeBatch:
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
        arrays = [column[index] for column in self._columns]
        return CompositeBatch(self._field, arrays) if isinstance(index, slice) else self._field.element(arrays)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._field.elements(self._columns))

    def __repr__(self) -> str:
        return f"<CompositeBatch of {len(self)} x {self._field.spec}>"

    def to_list(self) -> list[Any]:
        """The values as nested Python lists, sparse ones in full. `list(batch)` gives them as they are."""
        return list(map(self._field.to_list, self))

    def to_padded(self, fill: Any = None) -> Array:
        """One array with `fill`, by default zero or the empty string, wherever there is no value."""
        return self._field.to_padded(self._columns, fill)

    to_dense = to_padded


K = TypeVar("K", bound=type[FieldType])

_KINDS: dict[str, type[FieldType]] = {}


def register(kind: K) -> K:
    _KINDS[kind.kind] = kind
    return kind


def kind_named(name: str) -> type[FieldType]:
    if name not in _KINDS:
        raise UnsupportedError(f"The spec has a field of the unknown kind {name!r}. Upgrade snapshot_io")
    return _KINDS[name]


def all_kinds() -> list[type[FieldType]]:
    """The latest first, so that a plain array, which nearly anything can be made into, is the last resort."""
    return list(reversed(_KINDS.values()))


def is_spec(value: Any) -> bool:
    return any(isinstance(value, kind.spec_class) for kind in _KINDS.values())


def type_of(spec: Any) -> FieldType:
    return next(kind(spec) for kind in _KINDS.values() if isinstance(spec, kind.spec_class))


def infer_type(value: Any) -> FieldType:
    """The type that a field's first value implies: its kind, dtype and rank. Raises Misfit if there is none."""
    spec = next(spec for kind in all_kinds() if (spec := kind.infer(value)) is not None)
    return type_of(type_of(spec).admitted())


def says_no_dtype(value: Any) -> bool:
    return any(kind.says_no_dtype(value) for kind in _KINDS.values())
