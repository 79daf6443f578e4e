"""Writing the rows of a table, a piece at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from snapshot_io._errors import Misfit, UnsupportedError
from snapshot_io._limits import MIB
from snapshot_io._types.libraries import is_from
from snapshot_io._types.tabular.frames import batch_of, has_rows, pieces_of, without_first
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._writer.buffer import BlockBuffer

PIECE_BYTES = 3 * MIB
# `write_batch` takes all of a table or none of it up to this size.
WHOLE_BYTES = 32 * MIB


def is_table(value: Any) -> bool:
    """A Snapshot has Arrow's stream too, but its elements say more than its rows would."""
    return type(value) is not dict and not isinstance(value, Snapshot) and has_rows(value)


def column_as_table(elements: Any) -> Any:
    """An Arrow array as a table whose rows are its bare values, since its own items are Arrow's scalars."""
    if not is_from("pyarrow", elements, "Array", "ChunkedArray"):
        return elements
    from snapshot_io._types.tabular.arrow_rows import table_of_values

    return table_of_values(elements)


def batches_in(batch: Any, buffer: BlockBuffer) -> Iterable[Any]:
    """What to pass to `buffer.add_batch` for a batch that may be a table."""
    return TableBatches(batch, buffer) if is_table(batch) else [batch]


class TableBatches:
    """What to pass to `buffer.add_batch` for the rows of a table after the first `skip`."""

    def __init__(self, table: Any, buffer: BlockBuffer, piece_bytes: int = PIECE_BYTES, skip: int = 0) -> None:
        self.skipped = 0
        self._pieces = pieces_of(table, piece_bytes)
        self._buffer = buffer
        self._skip = skip

    def has_several(self) -> bool:
        """Ask this before iterating."""
        first = list(islice(self._pieces, 2))
        count = len(first)
        self._pieces = chain((first.pop(0) for _ in range(count)), self._pieces)
        return count > 1

    def __iter__(self) -> Iterator[Any]:
        for piece in self._pieces:
            if count := min(len(piece), self._skip - self.skipped):
                piece = without_first(piece, count)
                self.skipped += count
            try:
                batch = batch_of(piece, self._buffer.holds_bare_arrays)
            except (Misfit, UnsupportedError) as error:
                raise self._buffer.located(error) from None
            yield batch
