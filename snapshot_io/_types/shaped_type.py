"""What the kinds of field share whose spec has a shape and a dtype."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from snapshot_io._errors import CorruptSnapshotError, Misfit
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Column
from snapshot_io._types.dtypes import Array
from snapshot_io._types.field_type import Collector, FieldType, type_of
from snapshot_io._types.specs import Shape, common_shape


class ShapedType(FieldType):
    @abstractmethod
    def observed_shape(self, columns: Sequence[Column]) -> Shape: ...

    def _with_shape(self, shape: Shape) -> Any:
        return self.spec if shape == self.spec.shape else dataclasses.replace(self.spec, shape=shape)

    def admitted(self) -> Any:
        shape = self.spec.shape
        return self._with_shape(None if shape is None else (None,) * len(shape))

    def observed(self, columns: Sequence[Column]) -> Any:
        return self._with_shape(self.observed_shape(columns))

    def widened(self, other: Any) -> Any:
        return self._with_shape(common_shape(self.spec.shape, other.shape))

    def to_json(self) -> dict[str, Any]:
        return {"dtype": dtypes.name_of(self.spec.dtype), "shape": self.spec.shape}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Any:
        return cls.spec_class(stored["shape"], dtypes.from_name(stored["dtype"]))

    def _inconsistent(self, error: ValueError) -> CorruptSnapshotError:
        return CorruptSnapshotError(f"A stored {self.spec} is inconsistent: {error}. Write the snapshot again.")


def wrong_shape(expected: Shape, shape: Any) -> Misfit:
    if expected is not None and shape is not None and len(shape) != len(expected):
        return Misfit(
            f"expected {len(expected)} axes, got the shape {shape}. Reshape it, or give a spec whose shape is None"
        )
    return Misfit(f"expected the shape {expected}, got {shape}. In a spec, None lets a dimension vary")


class PartsCollector(Collector):
    """For a value that is several arrays. `parts_of` checks a value, and gives an array for each column."""

    def __init__(self, field: FieldType, parts_of: Callable[[Any], Sequence[Array]], max_bytes: int) -> None:
        self.spec = field.spec
        self._parts_of = parts_of
        self._parts = [type_of(column).collector(max_bytes) for column in field.columns]

    def add(self, value: Any) -> int:
        return sum(part.add(array) for part, array in zip(self._parts, self._parts_of(value), strict=True))

    def truncate(self, count: int) -> None:
        for part in self._parts:
            part.truncate(count)

    def drain(self) -> list[Column]:
        return [column for part in self._parts for column in part.drain()]
