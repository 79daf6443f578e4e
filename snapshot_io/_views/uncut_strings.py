"""Reading a view for Arrow, which wants strings end to end as they are stored, and no Python object for each."""

from collections.abc import Generator, Sequence
from typing import Any

from snapshot_io._formats.table import Range, Table
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Chunk, flat_values, with_values
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.json import JsonType
from snapshot_io._types.kinds.ragged import RaggedType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.marked_arrays import UncutStrings
from snapshot_io._types.wrapper_type import WrapperType
from snapshot_io._views.batching import may_have_large_gaps
from snapshot_io._views.composed import is_cheap_in_pieces
from snapshot_io._views.fetching import Fetcher
from snapshot_io._views.view import View


def chunks_for_arrow(view: View, batch_size: int) -> Generator[Chunk, None, None]:
    """The view's chunks. Where it goes straight through local files, their strings are UncutStrings."""
    table, root = view.table, view.projection.schema.root
    if not table.costs.defers_strings or _needs_objects(root):
        return view.chunks(batch_size)
    # A chunk with large gaps is cut into pieces, which UncutStrings can't be.
    if may_have_large_gaps(root) or not is_cheap_in_pieces(table, view.order):
        return view.chunks(batch_size)
    uncut: Any = _UncutTable(table)
    return Fetcher(uncut, view.projection.columns, view.threads).chunks(view.order, batch_size)


def _needs_objects(field: FieldType) -> bool:
    """Whether some strings are parsed, or go into a container, on their way to Arrow."""
    if isinstance(field, WrapperType):
        return _needs_objects(field.inner)
    if isinstance(field, RecordType):
        return any(map(_needs_objects, field.fields))
    if isinstance(field, RaggedType):
        return dtypes.is_string(field.spec.dtype)
    return isinstance(field, JsonType) or getattr(field.spec, "dtype", None) in dtypes.BOXES


class _UncutTable:
    def __init__(self, table: Table) -> None:
        self._table = table

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def read(self, ranges: Sequence[Range], columns: Sequence[int]) -> list[Chunk]:
        return [_as_chunk(self._table.read_to_pick([one], columns)) for one in ranges]


def _as_chunk(read: Any) -> Chunk:
    if isinstance(read, Chunk):
        return read
    chunk: Chunk = read.chunk
    for number, (data, bounds, _) in read.strings.items():
        strings = flat_values(chunk.columns[number]).view(UncutStrings)
        strings.stored = data, bounds
        chunk.columns[number] = with_values(chunk.columns[number], strings)
    return chunk
