"""The Arrow types that a snapshot's columns came with, and the rows that carry them. This needs no pyarrow.

An origin never decides what is stored. On the way back to Arrow, `types` restores it as far as the values allow.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from snapshot_io._columns.columns import with_objects
from snapshot_io._schema.field_type import FieldType, Typed

# What a row is taken to weigh at least, since nulls, bits and codes grow when they are read.
LEAST_ROW_BYTES = 32


class Origin(NamedTuple):
    """The Arrow type that one column came with."""

    field: str = ""  # An Arrow schema of this one column, in base64. It is empty if no value came from Arrow.
    categories: str = ""  # An Arrow stream of the column's dictionary, in base64.
    is_exact: bool = False  # Whether every value came with this type, so that none has to be checked against it.

    def joined(self, other: "Origin") -> "Origin":
        if not self.field or not other.field:
            return (self if self.field else other)._replace(is_exact=False)
        categories = self.categories if self.categories == other.categories else ""
        return Origin(self.field, categories, self.is_exact and other.is_exact and self.field == other.field)


Origins = dict[str, Origin]  # By column, with an entry for every column that has values.


def joined_origins(parts: Iterable[Origins]) -> Origins:
    joined: Origins = {}
    for part in parts:
        for name, origin in part.items():
            joined[name] = joined[name].joined(origin) if name in joined else origin
    return joined


def origins_for(root: FieldType, known: Origins) -> Origins:
    """An origin for each key of some elements, and for no other."""
    record = root.without_gaps()
    return {name: known.get(name, Origin()) for name in record.members} if record.is_dict else {}


def origins_from_json(text: str) -> Origins:
    """What can't be understood is left out, which costs no value."""
    try:
        return {
            name: Origin(str(stored["field"]), str(stored.get("categories", "")), stored["exact"] is True)
            for name, stored in json.loads(text or "{}").items()
        }
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}


class OriginTracker:
    """The origins of a write's elements. Any element that was not noted may have values of any type."""

    def __init__(self) -> None:
        # One tuple, so that an interruption leaves the two in step.
        self.noted: tuple[Origins, int] = {}, 0

    def note(self, origins: Origins, count: int) -> None:
        known, covered = self.noted
        self.noted = known if origins == known else joined_origins([known, origins]), covered + count

    def to_json(self, num_elements: int) -> str:
        origins, covered = self.noted
        stored = {
            name: {"field": field, "categories": categories, "exact": is_exact and covered == num_elements}
            for name, (field, categories, is_exact) in origins.items()
            if field
        }
        return json.dumps(stored, separators=(",", ":")) if stored else ""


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
