"""Tables as input to a write: the rows of one table or of a series of them, a piece at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from snapshot_io._base.errors import TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MIB
from snapshot_io._columns.libraries import is_frame, is_from
from snapshot_io._ingest.arrays import ArrayRows, has_array_rows
from snapshot_io._ingest.hugging_face import gives_stored_rows
from snapshot_io._ingest.inputs import batch_of, has_rows, pieces_of
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.buffer import BlockBuffer

PIECE_BYTES = 3 * MIB
# `write_batch` takes all of a table or none of it up to this size.
WHOLE_BYTES = 32 * MIB


class _Batch(NamedTuple):
    """A piece that is a batch already."""

    batch: Any


class _Peeked:
    """An iterable whose first item has been looked at. It can be iterated once."""

    def __init__(self, source: Any) -> None:
        rest = iter(source)
        first = list(islice(rest, 1))
        self.has_tables = any(map(_is_one_of_tables, first))
        self._source = source
        self._items = chain(iter(first), rest) if first else iter(())

    def __len__(self) -> int:
        if self.has_tables:
            raise TypeError("The number of rows is not known.")
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return self._items


def is_table(value: Any) -> bool:
    """A Snapshot has Arrow's stream too, but its elements say more than its rows would."""
    if isinstance(value, _Peeked):
        return value.has_tables
    if type(value) is dict or isinstance(value, Snapshot):
        return False
    return isinstance(value, ArrayRows) or has_rows(value) or gives_stored_rows(value)


def _is_one_of_tables(item: Any) -> bool:
    """An xarray among elements is an array."""
    return is_table(item) and not is_from("xarray", item, "DataArray")


def as_table(elements: Any) -> Any:
    """What to write in place of `elements`. It `is_table` also for an iterable of tables, and for arrays."""
    if is_from("pyarrow", elements, "Array", "ChunkedArray"):  # Its own items are Arrow's scalars.
        from snapshot_io._arrow.decoding import table_of_values

        return table_of_values(elements)
    if isinstance(elements, Snapshot) or is_table(elements):
        return elements
    return ArrayRows(elements) if has_array_rows(elements) else _Peeked(elements)


def batches_in(batch: Any, buffer: BlockBuffer) -> Iterable[Any]:
    """What to pass to `buffer.add_batch` for a batch that may be a table."""
    return TableBatches(batch, buffer) if is_table(batch) else [batch]


class TableBatches:
    """The rows of a table, as the batches to pass to `buffer.add_batch`."""

    def __init__(self, table: Any, buffer: BlockBuffer, piece_bytes: int = PIECE_BYTES) -> None:
        self._pieces = self._pieces_of(table, piece_bytes)
        self._buffer = buffer

    def _pieces_of(self, source: Any, piece_bytes: int) -> Iterator[Any]:
        if isinstance(source, ArrayRows):
            yield from (_Batch(batch) for batch, _ in source.batches())
            return
        if not isinstance(source, _Peeked):
            yield from pieces_of(source, piece_bytes)
            return
        spec = self._buffer.array_spec
        holds_matrices = spec is not None and (spec.shape is None or len(spec.shape) == 2)
        for number, table in enumerate(source):
            if not _is_one_of_tables(table):
                raise TypeError(
                    f"The elements began with a table, but item {number} is a {type(table).__name__}. "
                    "Pass only tables, or only their rows."
                )
            # Where the spec says so, a whole frame is one element.
            yield from [_Batch([table])] if holds_matrices and is_frame(table) else pieces_of(table, piece_bytes)

    def has_several(self) -> bool:
        """Ask this before iterating."""
        first = list(islice(self._pieces, 2))
        count = len(first)
        self._pieces = chain((first.pop(0) for _ in range(count)), self._pieces)
        return count > 1

    def __iter__(self) -> Iterator[Any]:
        for piece in self._pieces:
            try:
                expects_arrays = self._buffer.array_spec is not None
                batch = piece.batch if isinstance(piece, _Batch) else batch_of(piece, expects_arrays)
            except (TypeMismatch, UnsupportedError) as error:
                raise self._buffer.located(error) from None
            yield batch
