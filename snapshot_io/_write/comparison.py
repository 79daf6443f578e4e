"""Comparison: the check that a resume is given the elements that are stored, before it passes over them.

Both are compared as columns in one schema, so it makes no difference whether they come as elements, batches or tables.
"""

import bisect
from collections.abc import Generator

import numpy as np

from snapshot_io._base.errors import Problem, SnapshotExistsError
from snapshot_io._columns.columns import Chunk, Column, as_varlen, densified, take_column
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.widening import convert
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.view import View
from snapshot_io._write.run import Run

_IN_PYTHON, _IN_COMMAND = ('mode="overwrite"', 'mode="append"'), ("--overwrite", "--append")


class Comparison:
    """The comparison of a resumed write's elements with the stored ones.

    It is given the write's elements from the first, and narrows `run.firsts` down to the one that they start at.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.first = run.firsts[0]
        self._passed = 0
        stored = run.stored()
        self._all = self._readers = [_StoredElements(stored, first) for first in run.firsts]

    @property
    def is_done(self) -> bool:
        return not self._readers or not self._readers[0].left

    def unstored(self, chunk: Chunk, schema: Schema) -> Chunk:
        """Those of the next elements that are not stored. Raises SnapshotExistsError if the others differ."""
        if not self._readers:
            return chunk
        wanted = {reader: min(reader.left, chunk.size) for reader in self._readers}
        equal = {reader: reader.count_equal(chunk, schema) for reader in self._readers}
        readers = [reader for reader in self._readers if equal[reader] == wanted[reader]]
        if not readers:
            raise self.refusal(f"Element {self._passed + max(equal.values())} is the first that differs.")
        best = readers[0]
        if not wanted[best] and len(readers) > 1:
            raise self._ambiguity()
        self._passed += chunk.size
        self._readers = [reader for reader in readers if reader.left] if best.left else []
        if not best.left:
            self._run.firsts = [best.first]
            self.close()
        return chunk.cut(wanted[best], chunk.size)

    def refuse_too_few(self) -> None:
        """For when all the elements have been given."""
        if not self.is_done:
            what = (
                f"{self._run.storage.root} already holds {self._passed + self._readers[0].left} elements of this "
                f"write, but only {self._passed} were passed."
            )
            advice = "To resume with write(), pass them all again; to pass only the rest, use a Writer."
            raise ValueError(Problem(what, advice))

    def refusal(self, detail: str = "") -> SnapshotExistsError:
        root = self._run.storage.root
        what = f"{root} can't be resumed from this source, which doesn't start with the elements stored there. {detail}"
        advice = "Pass the source that the write began with, or start again with {}."
        if self._run.appends:
            advice = "Pass the source that the write began with. Or add this one with {1}, or replace all with {0}."
        in_python = f"{advice.format(*_IN_PYTHON)} To go on with other elements, use a Writer."
        return SnapshotExistsError(Problem(what.rstrip(), in_python, advice.format(*_IN_COMMAND)))

    def _ambiguity(self) -> SnapshotExistsError:
        what = (
            f"The last write to {self._run.storage.root} was an append that stored nothing, and this source starts "
            "with the elements of the snapshot itself, so it isn't clear whether they are to be there twice."
        )
        advice = "Pass {1} to add all of the source, or {0} to keep nothing else."
        return SnapshotExistsError(Problem(what, advice.format(*_IN_PYTHON), advice.format(*_IN_COMMAND)))

    def close(self) -> None:
        for reader in self._all:
            reader.close()


class _StoredElements:
    """The stored elements from `first` on, of which `left` have yet to be compared."""

    def __init__(self, stored: View, first: int) -> None:
        self.first, self.left = first, stored.length() - first
        self._root = stored.projection.schema.root
        self._chunks: Generator[Chunk, None, None] = view_of(Snapshot(stored)[first:]).chunks()
        self._held = Chunk(0, [])

    def count_equal(self, chunk: Chunk, schema: Schema) -> int:
        """Pass as many elements as are equal to the chunk's, whose schema holds the stored ones too."""
        done = 0
        while self.left and done < chunk.size:
            held = self._held if self._held.size else next(self._chunks)
            count = min(held.size, chunk.size - done)
            old = Chunk(count, convert(self._root, held.cut(0, count).columns, count, schema.root))
            if (equal := _equal_start(old, chunk.cut(done, done + count))) < count:
                return done + equal
            self._held = held.cut(count, held.size)
            self.left -= count
            done += count
        return done

    def close(self) -> None:
        self._chunks.close()


def _equal_start(old: Chunk, new: Chunk) -> int:
    """How many elements come before the first that differs."""

    def differ_within(count: int) -> bool:
        return not all(map(_are_equal, old.cut(0, count).columns, new.cut(0, count).columns))

    return bisect.bisect(range(1, old.size), False, key=differ_within) if differ_within(old.size) else old.size


def _are_equal(first: Column, second: Column) -> bool:
    a, b = as_varlen(first), as_varlen(second)
    sizes = np.diff(a.offsets)
    if not np.array_equal(sizes, np.diff(b.offsets)):
        return False
    # What has no items may have been given any shape.
    filled = np.flatnonzero(sizes)
    a, b = (as_varlen(densified(take_column(column, filled))) for column in (a, b))
    rank = min(a.shapes.shape[1], b.shapes.shape[1])
    if not np.array_equal(a.shapes[:, :rank], b.shapes[:, :rank]):
        return False
    if a.values.dtype == object:
        return bool(a.values.tolist() == b.values.tolist())
    return a.values.tobytes() == b.values.tobytes()
