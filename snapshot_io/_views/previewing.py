"""What the command line and a notebook share in showing a view's first elements."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from snapshot_io._formats.table import Scannable
from snapshot_io._types import nests
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._views.composed import part_of
from snapshot_io._views.view import View


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def has_no_index(view: View) -> bool:
    """Whether reading by position would first read all the files through."""
    return view.is_as_written and isinstance(view.table, Scannable)


def first_part(view: View, count: int) -> View:
    """A view that starts with the first `count` elements, and ends there too unless that would take an index."""
    return view if has_no_index(view) else view.in_order(part_of(view.order, 0, min(count, view.length())))


def first_elements(view: View, count: int) -> Iterator[Any]:
    return islice(first_part(view, count).elements(), min(count, sys.maxsize))


def shown_fields(field: FieldType, path: nests.Path = ()) -> Iterator[tuple[nests.Path, FieldType]]:
    """The leaves of an element's dicts and tuples, in the order in which they were written."""
    if isinstance(field, RecordType):
        for key, member in field.members.items():
            yield from shown_fields(member, (*path, key))
    else:
        yield path, field
