"""A field that is sometimes None, or a key that is sometimes absent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns.batches import Nullable
from snapshot_io._columns.coercion import is_missing
from snapshot_io._columns.columns import Column, concatenate, inconsistent_pools, take_column
from snapshot_io._columns.dtypes import UINT8, Array, in_memory
from snapshot_io._columns.nests import ABSENT
from snapshot_io._kernels.collecting import kernel_or
from snapshot_io._schema.field_type import (
    Adder,
    Collecting,
    Collector,
    FieldType,
    Typed,
    register,
    type_from_json,
    type_of,
    type_to_json,
)
from snapshot_io._schema.kinds.base import WrapperType

IS_NONE, IS_PRESENT, IS_ABSENT = 0, 1, 2
_GAPS = {IS_NONE: None, IS_ABSENT: ABSENT}
_SMALL_GAP_BYTES = 64  # Not much more than a gap takes in a chunk, so such fields aren't worth counting.


@dataclass(frozen=True)
class NullableSpec:
    """The spec of a field that may be None. As the value of a dict's key, it also lets the key be absent.

    Args:
        inner: The spec of the field where it has a value. It may be a dict or a tuple of specs.

    Example:
        >>> sio.write("a.snap", [{"caption": "a cat"}, {"caption": None}, {}]).spec
        {'caption': NullableSpec(TensorSpec((), 'str'))}
    """

    inner: Any

    def __repr__(self) -> str:
        return f"NullableSpec({self.inner!r})"


@register
class NullableType(WrapperType):
    """The type of a nullable field. The first column has a state for each element."""

    kind = "nullable"
    spec_class = NullableSpec
    own_dtype = UINT8
    levels = 0

    def __init__(self, inner: FieldType, is_declared: bool = False, may_be_absent: bool = False) -> None:
        if isinstance(inner, NullableType):
            raise TypeMismatch("expected a spec that is not nullable inside a NullableSpec")
        super().__init__(inner, is_declared)
        self.may_be_absent = may_be_absent

    def __str__(self) -> str:
        return f"{self.inner} or None"

    @classmethod
    def from_spec(cls, spec: Any, is_declared: bool) -> FieldType:
        return cls(type_of(spec.inner, is_declared), is_declared, may_be_absent=True)

    def around(self, inner: FieldType, is_declared: bool | None = None) -> "NullableType":
        if inner is self.inner and is_declared is None:
            return self
        return NullableType(inner, self.is_declared if is_declared is None else is_declared, self.may_be_absent)

    def without_gaps(self) -> FieldType:
        return self.inner.without_gaps()

    def counts(self, own: Array) -> Array:
        self._check_state(int(own.max(initial=0)))
        return np.asarray(own == IS_PRESENT)

    def _check_state(self, state: int) -> None:
        if state > (IS_ABSENT if self.may_be_absent else IS_PRESENT):
            raise inconsistent_pools(f"it has the unknown state {state}")

    def only_gaps(self, states: Array) -> list[Column]:
        """The columns of elements of which none has a value."""
        return [states, *(np.empty((len(states), 0), in_memory(pool.dtype)) for pool in self.inner.pools)]

    def all_in_state(self, state: int, count: int) -> list[Column]:
        """The columns of `count` elements that are all None, or all absent."""
        return self.only_gaps(np.full(count, state, UINT8))

    @cached_property
    def placeholder_bytes(self) -> int:
        return self.inner.placeholder_bytes

    @cached_property
    def may_have_large_gaps(self) -> bool:
        return self.placeholder_bytes > _SMALL_GAP_BYTES or self.inner.may_have_large_gaps

    def gap_bytes(self, columns: Sequence[Column]) -> int:
        if not self.may_have_large_gaps:
            return 0
        states, inner_columns, present = self.unwrapped(columns)
        return (len(states) - present) * self.placeholder_bytes + self.inner.gap_bytes(inner_columns)

    def collector(self, collecting: Collecting) -> Collector:
        return NullableCollector(self, collecting)

    def element(self, arrays: Sequence[Any]) -> Any:
        state = int(arrays[0])
        self._check_state(state)
        columns = self.inner_columns(arrays, int(state == IS_PRESENT))
        return next(iter(self.inner.elements(columns, 1))) if state == IS_PRESENT else _GAPS[state]

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        """An absent key's value is ABSENT, which its record leaves out."""
        states, inner_columns, present = self.unwrapped(columns)
        values = self.inner.elements(inner_columns, present)
        if present == count:
            return values
        take = iter(values).__next__
        return [take() if state == IS_PRESENT else _GAPS[state] for state in states.tolist()]

    def batch(self, columns: Sequence[Column]) -> Nullable:
        states, inner_columns, present = self.unwrapped(columns)
        valid = states == IS_PRESENT
        if present < len(states):
            # The placeholder goes at the end, and every gap takes it from there.
            rows = np.where(valid, valid.cumsum() - 1, present)
            pairs = zip(inner_columns, self.inner.placeholder(), strict=True)
            inner_columns = [take_column(concatenate(pair) if present else pair[1], rows) for pair in pairs]
        return Nullable(self.inner.batch(inner_columns), valid, states == IS_ABSENT if self.may_be_absent else None)

    def to_json(self) -> dict[str, Any]:
        return {"inner": type_to_json(self.inner, self.is_declared), "absent": self.may_be_absent}

    @classmethod
    def from_json(cls, stored: dict[str, Any], is_declared: bool) -> FieldType:
        return cls(type_from_json(stored["inner"], is_declared), is_declared, stored["absent"] is True)

    def plain(self, value: Any) -> Any:
        return None if value is None else self.inner.plain(value)

    def preview(self, value: Any) -> str:
        return "None" if value is None else self.inner.preview(value)


class NullableCollector(Collector):
    """A collector that keeps each element's state, and passes the values that are present on to `inner`."""

    def __init__(self, field: NullableType, collecting: Collecting) -> None:
        self._field = field
        self._collecting = collecting
        self._states = bytearray()

    @cached_property
    def inner(self) -> Collector:
        """Made late, since each new key of a dict starts new collectors for all its rare ones."""
        return self._field.inner.collector(self._collecting)

    @property
    def num_present(self) -> int:
        return self._states.count(IS_PRESENT)

    def continued(self, field: NullableType, inner: Collector) -> "NullableCollector":
        """A collector with one more value, which `inner` holds after ours."""
        longer = NullableCollector(field, self._collecting)
        longer._states, longer.inner = self._states + bytes([IS_PRESENT]), inner
        return longer

    def add(self, value: Any) -> int:
        if value is ABSENT:
            if not self._field.may_be_absent:
                raise TypeMismatch("expected this key, as in the elements before")
            self._states.append(IS_ABSENT)
        elif is_missing(value):
            self._states.append(IS_NONE)
        else:
            size = self.inner.add(value)
            self._states.append(IS_PRESENT)
            return size + 1
        return 1

    def adder(self) -> Adder:
        absent = ABSENT if self._field.may_be_absent else None
        return kernel_or(self.add, "nullable", self._states, lambda: self.inner.adder(), absent)

    def truncate(self, count: int) -> None:
        del self._states[count:]
        if "inner" in vars(self):
            self.inner.truncate(self.num_present)

    def drain(self) -> Typed:
        states = np.array(self._states, UINT8)
        self._states.clear()
        if "inner" not in vars(self):
            return Typed(self._field, self._field.only_gaps(states))
        return self._field.wrapped(states, self.inner.drain())
