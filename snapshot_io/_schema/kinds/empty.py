"""The kinds of field with no columns: always None, not yet known, or TensorFlow's that can't be decoded."""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NoReturn

from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._columns.coercion import is_missing
from snapshot_io._columns.columns import Column, TensorSpec
from snapshot_io._schema.field_type import Collecting, Collector, FieldType, Typed, register


@register
class NoneType(FieldType):
    """The type of a field that is always None."""

    kind = "none"
    spec_class = type(None)
    is_leaf = False
    fits_json = True

    def without_gaps(self) -> FieldType:
        return UNKNOWN

    def column_specs(self) -> list[TensorSpec]:
        return []

    def collector(self, collecting: Collecting) -> Collector:
        return _Nones(self)

    def element(self, arrays: Sequence[Any]) -> None:
        return None

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        return repeat(None, count)

    def batch(self, columns: Sequence[Column]) -> None:
        return None

    def plain(self, value: Any) -> None:
        return None


@register
class UnknownType(NoneType):
    """The type of the items of empty lists, or of a key that was only None or absent. It joins any type."""

    kind = "unknown"
    is_blank = True

    @classmethod
    def has_spec(cls, spec: Any) -> bool:
        return False


NONE = NoneType(None)
UNKNOWN = UnknownType(None)


class _Nones(Collector):
    """A collector that takes only None, or nothing at all for the unknown type."""

    def __init__(self, field: NoneType) -> None:
        self._field = field

    def add(self, value: Any) -> int:
        if self._field.is_blank:
            raise TypeMismatch(f"expected no value, as in the elements before, got {type(value).__name__}")
        if not is_missing(value):
            raise TypeMismatch(f"expected None, as in the elements before, got {type(value).__name__}")
        return 0

    def truncate(self, count: int) -> None:
        pass

    def drain(self) -> Typed:
        return Typed(self._field, [])


@dataclasses.dataclass(frozen=True)
class OpaqueSpec:
    """The spec of a field that only TensorFlow can decode."""

    kind: str
    components: int = dataclasses.field(default=1, repr=False)


@register
class OpaqueType(FieldType):
    """The type of a field that only TensorFlow can decode. It refuses to be read or written."""

    kind = "opaque"
    spec_class = OpaqueSpec

    def column_specs(self) -> list[TensorSpec]:
        return []

    @property
    def shown_kind(self) -> str:
        return str(self.spec.kind)

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(f"A {self.spec.kind} can't be read or written outside TensorFlow")

    def collector(self, collecting: Collecting) -> NoReturn:
        self._refuse()

    def element(self, arrays: Sequence[Any]) -> NoReturn:
        self._refuse()

    def to_json(self) -> NoReturn:
        self._refuse()

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> NoReturn:
        raise ValueError("an opaque field is never stored")
