"""The writer's buffer: elements and batches go in, checked and copied, and blocks come out."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, SnapshotError, SpecError, UnsupportedError
from snapshot_io._limits import KIB, MAX_BLOCK_ELEMENTS, MIB
from snapshot_io._profiling.stages import timed
from snapshot_io._values import nests
from snapshot_io._values.batches import as_rows, batch_columns, infer_batch_spec
from snapshot_io._values.collectors import Collector, Undecided, collector_for, infer_spec, says_no_dtype, too_large
from snapshot_io._values.columns import Chunk, row_sizes
from snapshot_io._values.containers import offsets_of
from snapshot_io._values.dtypes import INT64
from snapshot_io._values.schema import Schema

# A block of very many columns grows, so that their headers stay a small part of it.
_MIN_COLUMN_BYTES = KIB
_MAX_UNDECIDED_BYTES = 64 * MIB


class BlockBuffer:
    """Finished blocks wait in `blocks`, each as a list of chunks. `schema` is known by the time there is one."""

    def __init__(
        self,
        schema: Schema | None,
        first_index: int,
        block_bytes: int | None,
        max_element_bytes: int,
        check_schema: Callable[[Schema], None],
    ) -> None:
        self.schema: Schema | None = None
        self.blocks: deque[list[Chunk]] = deque()
        self._block_bytes = block_bytes
        self._full_at = block_bytes or MIB
        self._max_element_bytes = max_element_bytes
        self._check_schema = check_schema
        self._before_block = first_index
        # The open block is these chunks, then what the collectors hold.
        self._chunks: list[Chunk] = []
        self._count = self._in_chunks = self._bytes = 0
        self._structure: Any = None
        self._collectors: list[Collector] = []
        self._adders: list[Callable[[Any], int]] = []
        self._flatten: Callable[[Any], Sequence[Any]] = self._start_with
        if schema is not None:
            self._adopt(schema)

    @property
    def num_elements(self) -> int:
        return self._before_block + self._count

    def add(self, element: Any) -> None:
        size = 0
        add = None
        try:
            values = self._flatten(element)
            for add, value in zip(self._adders, values):  # noqa: B905 - strict=True costs 0.1 microseconds
                size += add(value)
            if size > self._max_element_bytes:
                add = None
                raise too_large(size, self._max_element_bytes)
        except BaseException as error:
            path = nests.leaves(self._structure)[self._adders.index(add)][0] if add else ()
            self._forget_unfinished_element()
            if isinstance(error, Misfit | UnsupportedError):
                raise self._located(error, path) from None
            raise
        self._count += 1
        self._bytes += size
        # A block ends when another element like this one wouldn't fit.
        if (self._bytes + size > self._full_at or self._count >= MAX_BLOCK_ELEMENTS) and not self._waits_for_a_dtype():
            self.end_block()

    @timed("encode")
    def add_batch(self, batch: Any) -> None:
        """Add all of a batch's elements, or none."""
        path: nests.Path = ()
        try:
            if self._count:
                self._seal()
            fields = (
                nests.leaves(batch)
                if self.schema is None
                else zip(self.schema.paths, self._flatten(batch), strict=True)
            )
            rows = {}
            for path, value in fields:
                rows[path] = as_rows(value)
                if len(rows[path]) != (count := len(next(iter(rows.values())))):
                    raise Misfit(f"expected a batch of {count} like the fields before it, got {len(rows[path])}")
            if not rows:
                raise Misfit("expected a batch with some array, which gives its length. Use write() for these")
            if not count:
                return
            specs, columns = [], []
            for number, path in enumerate(rows):
                specs.append(self.schema.fields[number] if self.schema else infer_batch_spec(rows[path]))
                columns += batch_columns(specs[-1], rows[path], self._max_element_bytes)
            path = ()
            sizes = sum(map(row_sizes, columns), np.zeros(count, INT64))
            if sizes.max() > self._max_element_bytes:
                raise too_large(int(sizes.max()), self._max_element_bytes)
            if self.schema is None:
                self._adopt(Schema(nests.fill(batch, specs)))
        except (Misfit, UnsupportedError) as error:
            raise self._located(error, path) from None
        self._add_chunk(Chunk(count, columns), offsets_of(sizes))

    def end_block(self) -> None:
        if self._count:
            self._seal()
            self.blocks.append(self._chunks)
            self._before_block += self._count
            self._chunks = []
            self._count = self._in_chunks = self._bytes = 0

    def _add_chunk(self, chunk: Chunk, offsets: Any) -> None:
        start = 0
        while start < chunk.size:
            fitting = int(np.searchsorted(offsets, offsets[start] + self._full_at - self._bytes, "right")) - 1
            stop = min(max(fitting, start + (not self._count)), start + MAX_BLOCK_ELEMENTS - self._count)
            if stop > start:
                self._chunks.append(chunk.cut(start, stop))
                self._count = self._in_chunks = self._count + stop - start
                self._bytes += int(offsets[stop] - offsets[start])
            if stop < chunk.size or self._bytes >= self._full_at or self._count >= MAX_BLOCK_ELEMENTS:
                self.end_block()
            start = stop

    @timed("encode")
    def _seal(self) -> None:
        """Move what the collectors hold into a chunk."""
        if self.schema is None:
            collectors = [c.settled() if isinstance(c, Undecided) else c for c in self._collectors]
            self._adopt(Schema(nests.fill(self._structure, [c.spec for c in collectors])), collectors)
        if self._count > self._in_chunks:
            columns = [column for collector in self._collectors for column in collector.drain()]
            if any(len(column) != self._count - self._in_chunks for column in columns):
                raise SnapshotError("An interruption, such as Ctrl-C, has left this writer unsound. Start a new one.")
            self._chunks.append(Chunk(self._count - self._in_chunks, columns))
            self._in_chunks = self._count

    def _adopt(self, schema: Schema, collectors: list[Collector] | None = None) -> None:
        self._use(schema, collectors or [collector_for(f, self._max_element_bytes) for f in schema.fields])
        self.schema = schema

    def _use(self, schema: Schema, collectors: list[Collector]) -> None:
        self._check_schema(schema)
        self._full_at = self._block_bytes or max(MIB, _MIN_COLUMN_BYTES * len(schema.columns))
        self._structure = schema.spec
        self._collectors = collectors
        self._adders = [collector.add for collector in collectors]
        self._flatten = nests.flattener(schema.spec)

    def _start_with(self, element: Any) -> Sequence[Any]:
        """Stands in for `_flatten` until a first element has given the structure."""
        collectors: list[Collector] = []

        def infer(path: nests.Path, value: Any) -> Any:
            try:
                spec = infer_spec(value)
            except Misfit as error:
                raise Misfit(str(error), path) from None
            limit = self._max_element_bytes
            collectors.append(Undecided(limit) if says_no_dtype(value) else collector_for(spec, limit))
            return spec

        guess = Schema(nests.map_leaves(infer, element))
        self._use(guess, collectors)
        return self._flatten(element)

    def _forget_unfinished_element(self) -> None:
        for collector in self._collectors:
            collector.truncate(self._count - self._in_chunks)
        if self.schema is None and not self._count:
            self._flatten = self._start_with

    def _waits_for_a_dtype(self) -> bool:
        if self.schema is not None or self._bytes >= _MAX_UNDECIDED_BYTES or self._count >= MAX_BLOCK_ELEMENTS:
            return False
        return any(isinstance(c, Undecided) and c.decided is None for c in self._collectors)

    def _located(self, error: Exception, path: nests.Path) -> SnapshotError:
        path = path or getattr(error, "path", ())
        where = f"Element {self.num_elements + getattr(error, 'row', 0)}"
        message = f"{where}{', ' + nests.field_name(path) if path else ''}: {str(error).rstrip('.')}."
        return SpecError(message) if isinstance(error, Misfit) else UnsupportedError(message)
