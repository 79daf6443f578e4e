"""The two kinds with no columns: a field that is always None, and one that has had no value at all."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from snapshot_io._errors import Misfit
from snapshot_io._types.columns import Column
from snapshot_io._types.field_type import Collecting, Collector, FieldType, Typed, register
from snapshot_io._types.scalars import is_missing
from snapshot_io._types.specs import TensorSpec


@register
class NoneType(FieldType):
    kind = "none"
    spec_class = type(None)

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
    """The items of lists that were all empty, or the value of a key that was only None or absent. It joins any type."""

    kind = "unknown"
    is_blank = True

    @classmethod
    def has_spec(cls, spec: Any) -> bool:
        return False


NONE = NoneType(None)
UNKNOWN = UnknownType(None)


class _Nones(Collector):
    def __init__(self, field: NoneType) -> None:
        self._field = field

    def add(self, value: Any) -> int:
        if self._field.is_blank:
            raise Misfit(f"expected no value, as in the elements before, got {type(value).__name__}")
        if not is_missing(value):
            raise Misfit(f"expected None, as in the elements before, got {type(value).__name__}")
        return 0

    def truncate(self, count: int) -> None:
        pass

    def drain(self) -> Typed:
        return Typed(self._field, [])
