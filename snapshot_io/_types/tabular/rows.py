"""What the rows of a table become on their way to the writer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from snapshot_io._types.columns import with_objects
from snapshot_io._types.field_type import Typed
from snapshot_io._types.tabular.origins import Origins

# What a row is taken to weigh at least, since nulls, bits and codes grow when they are read.
LEAST_ROW_BYTES = 32


@dataclass(frozen=True)
class TableRows:
    """A batch whose containers are already checked, with the Arrow types of its columns."""

    batch: Any
    count: int
    origins: Origins

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class TypedRows:
    """A field of a batch whose type is known, and whose columns nobody else holds."""

    typed: Typed
    count: int

    def columns_of_objects(self) -> list[Any]:
        return list(map(with_objects, self.typed.columns))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.typed.field.elements(self.columns_of_objects(), self.count))
