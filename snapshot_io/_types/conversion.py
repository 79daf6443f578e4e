"""Reading columns that were stored under a narrower schema as those of a wider one."""

import dataclasses
from collections.abc import Sequence

from snapshot_io._errors import CorruptSnapshotError, Malformed, Misfit, UnsupportedError
from snapshot_io._types.columns import Chunk
from snapshot_io._types.dtypes import FLOAT64
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.schema import Schema
from snapshot_io._types.seen_values import SeenValues
from snapshot_io._types.selecting import column_paths, hollowed
from snapshot_io._types.widening import convert, join

_MISMATCH = "a block's spec doesn't fit the snapshot's"
_NOTHING = SeenValues.blank(FLOAT64, is_guess=True)  # It gives way to any other.


class Conversion:
    """How to get some columns of `target` from a block whose own schema is `source`.

    Read the block's `source_columns`, and pass the chunk to `apply`. Raises Malformed if `target` can't hold the block.
    """

    def __init__(self, source: Schema, target: Schema, columns: Sequence[int]) -> None:
        paths = column_paths(target.root)
        kept = {paths[number][:depth] for number in columns for depth in range(len(paths[number]) + 1)}
        self._source, self.source_columns = hollowed(source.root, kept)
        self._target, target_columns = hollowed(target.root, kept)
        places = {number: place for place, number in enumerate(target_columns)}
        self._picks = [places[number] for number in columns]
        self._is_sure_to_fit = source.root is target.root or _holds(target.root, source.root)
        self.changes_nothing = self._is_sure_to_fit and self._source.layout == self._target.layout
        if self.changes_nothing:
            self.source_columns = [self.source_columns[place] for place in self._picks]

    def apply(self, chunk: Chunk) -> Chunk:
        if self.changes_nothing:
            return chunk
        try:
            columns = convert(self._source, chunk.columns, chunk.size, self._target)
            if not self._is_sure_to_fit and self._target.declared(False).observing(columns).spec != self._target.spec:
                raise Malformed(_MISMATCH)
        except (Misfit, CorruptSnapshotError) as error:
            raise Malformed(f"{_MISMATCH} ({error})") from None
        return Chunk(chunk.size, [columns[place] for place in self._picks])


def _without_preferences(seen: SeenValues) -> SeenValues:
    """Of several dtypes that hold the same values, a stored spec may have any."""
    return dataclasses.replace(seen, has_unobserved=False, integers="")


def _holds(target: FieldType, source: FieldType) -> bool:
    """False if only the values can tell, as the source's dimensions are looser. Raises Malformed if it doesn't."""
    target = target.declared(False).with_each_seen(_without_preferences)
    source = source.declared(False).with_each_seen(lambda own: _NOTHING if own.is_blank else _without_preferences(own))
    try:
        joined = join(target, source)
    except (Misfit, UnsupportedError):
        raise Malformed(_MISMATCH) from None
    if joined.spec == target.spec:
        return True
    if joined.with_free_dimensions().spec != target.with_free_dimensions().spec:
        raise Malformed(_MISMATCH)
    return False
