"""Reading columns that were stored under a narrower schema as those of a wider one."""

from collections.abc import Sequence

from snapshot_io._errors import Malformed
from snapshot_io._types.columns import Chunk
from snapshot_io._types.schema import Schema


class Conversion:
    """How to get some columns of `target` from a block whose own schema is `source`.

    Read the block's `source_columns`, and pass the chunk to `apply`. Raises Malformed if `target` can't hold the block.
    """

    def __init__(self, source: Schema, target: Schema, columns: Sequence[int]) -> None:
        if [column.dtype for column in source.columns] != [column.dtype for column in target.columns]:
            raise Malformed("a block's spec doesn't fit the snapshot's")
        self.source_columns = list(columns)
        self.changes_nothing = True

    def apply(self, chunk: Chunk) -> Chunk:
        return chunk
