"""The writer's buffer: elements and batches go in, checked and copied, and blocks come out."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, SnapshotError, SpecError, UnsupportedError, problem_of, too_large
from snapshot_io._limits import KIB, MAX_BLOCK_ELEMENTS, MIB
from snapshot_io._profiling.stages import timed
from snapshot_io._types import nests
from snapshot_io._types.batches import as_rows, infer_batch_type
from snapshot_io._types.columns import Chunk, join_chunks, row_sizes
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.field_type import Collector, infer_type, says_no_dtype
from snapshot_io._types.schema import Schema
from snapshot_io._types.undecided import Undecided

# A block of very many columns grows, so that their headers stay a small part of it.
_MIN_COLUMN_BYTES = KIB
_MAX_UNDECIDED_BYTES = 64 * MIB


class _Layout:
    """How an element is taken apart. Until it `is_settled`, the schema is a guess from the first element."""

    def __init__(self, schema: Schema, collectors: list[Collector], block_bytes: int | None, is_settled: bool) -> None:
        self.schema = schema
        self.is_settled = is_settled
        self.collectors = collectors
        # Numbered beforehand, since a zip with each element's values costs as much as adding one of them.
        self.adders = list(enumerate(collector.add for collector in collectors))
        self.flatten = nests.flattener(schema.spec)
        self.full_at = block_bytes or max(MIB, _MIN_COLUMN_BYTES * len(schema.columns))


class _OpenBlock:
    """Its elements are the first `in_chunks` of the chunks, then the first `in_collectors` of the collectors.

    Raising one of those two counts is what accepts elements. Anything beyond them was left by an unfinished call.
    """

    def __init__(self, first_index: int, layout: _Layout) -> None:
        self.first_index = first_index
        self.layout = layout
        self.chunks: dict[int, Chunk] = {}  # By where they start in the block.
        self.in_chunks = self.in_collectors = self.bytes = 0
        self.is_full = False

    @property
    def count(self) -> int:
        return self.in_chunks + self.in_collectors

    def add_chunk(self, chunk: Chunk, size: int) -> None:
        self.chunks[self.in_chunks] = chunk
        self.bytes += size
        self.in_chunks += chunk.size

    def accepted_chunks(self) -> list[Chunk]:
        return [chunk for start, chunk in self.chunks.items() if start < self.in_chunks]

    def forget_unfinished_element(self) -> None:
        for collector in self.layout.collectors:
            collector.truncate(self.in_collectors)


class BlockBuffer:
    """`add` and `add_batch` may be interrupted anywhere, by an exception or by a call of `end_block`.

    `end_block`, `take_block` and what `add_batch` gives to `run_step` may not: after that the buffer is unsound.
    """

    def __init__(
        self,
        schema: Schema | None,
        first_index: int,
        block_bytes: int | None,
        max_element_bytes: int,
        check_schema: Callable[[Schema], None],
    ) -> None:
        self._block_bytes = block_bytes
        self._max_element_bytes = max_element_bytes
        self._check_schema = check_schema
        self._ended: deque[list[Chunk]] = deque()
        self._is_adding = False
        layout = _Layout(Schema(None), [], block_bytes, is_settled=False) if schema is None else self._layout_of(schema)
        self._block = _OpenBlock(first_index, layout)

    @property
    def schema(self) -> Schema | None:
        """Known by the time there is a block to take."""
        layout = self._block.layout
        return layout.schema if layout.is_settled else None

    @property
    def num_elements(self) -> int:
        block = self._block
        return block.first_index + block.count

    @property
    def has_full_block(self) -> bool:
        return self._block.is_full or bool(self._ended)

    def add(self, element: Any) -> bool:
        """Add an element, and say whether that has filled a block."""
        if self._is_adding:  # The last call was cut short.
            self._block.forget_unfinished_element()
        self._is_adding = True
        block = self._block
        layout = block.layout
        size = 0
        field = None
        try:
            if not layout.is_settled and not block.in_collectors:
                layout = block.layout = self._guess_layout(element)
            values = layout.flatten(element)
            for field, add in layout.adders:
                size += add(values[field])
            if size > self._max_element_bytes:
                field = None
                raise too_large(size, self._max_element_bytes)
        except (Misfit, UnsupportedError) as error:
            block.forget_unfinished_element()
            self._is_adding = False
            raise self._located(error, () if field is None else layout.schema.paths[field]) from None
        block.in_collectors += 1
        if block is not self._block and self._ended_too_soon(block):
            return self.add(element)
        self._is_adding = False
        block.bytes += size
        # A block ends when another element like this one wouldn't fit.
        if block.bytes + size > layout.full_at or block.in_chunks + block.in_collectors >= MAX_BLOCK_ELEMENTS:
            block.is_full = not _waits_for_a_dtype(block)
            return block.is_full
        return False

    def add_batch(self, batch: Any, run_step: Callable[[Callable[[], None]], None] = lambda step: step()) -> None:
        """Add all of a batch's elements, or none."""
        if self._block.in_collectors:
            run_step(self._seal)
        if (converted := self._convert(batch)) is None:
            return
        chunk, offsets = converted
        block, size = self._block, int(offsets[-1])
        if block.bytes + size < block.layout.full_at and block.count + chunk.size < MAX_BLOCK_ELEMENTS:
            block.add_chunk(chunk, size)
            if block is self._block or not self._ended_too_soon(block):
                return
        run_step(partial(self._spread_over_blocks, chunk, offsets))

    def take_block(self) -> list[Chunk] | None:
        """The next full block, as a list of chunks."""
        if self._block.is_full:
            self.end_block()
        return self._ended.popleft() if self._ended else None

    def end_block(self) -> None:
        if not self._block.count:
            return
        self._seal()
        block = self._block
        if block.count <= MAX_BLOCK_ELEMENTS:
            self._ended.append(block.accepted_chunks())
        else:
            # An interruption came between the element that filled the block and the end of that block.
            whole = join_chunks(block.accepted_chunks())
            for start in range(0, whole.size, MAX_BLOCK_ELEMENTS):
                self._ended.append([whole.cut(start, min(start + MAX_BLOCK_ELEMENTS, whole.size))])
        self._block = _OpenBlock(block.first_index + block.count, block.layout)

    def _ended_too_soon(self, block: _OpenBlock) -> bool:
        """Whether a checkpoint ended `block` before it got its last elements, which then have to be added again."""
        return self._block.first_index < block.first_index + block.count

    @timed("encode")
    def _convert(self, batch: Any) -> tuple[Chunk, Array] | None:
        """A batch's checked columns, and the offset in bytes of each element. The first batch sets the schema."""
        path: nests.Path = ()
        try:
            fields = (
                nests.leaves(batch)
                if self.schema is None
                else zip(self.schema.paths, self._block.layout.flatten(batch), strict=True)
            )
            rows = {}
            for path, value in fields:
                rows[path] = as_rows(value)
                if len(rows[path]) != (count := len(next(iter(rows.values())))):
                    raise Misfit(f"expected a batch of {count} like the fields before it, got {len(rows[path])}")
            if not rows:
                raise Misfit("expected a batch with some array, which gives its length. Use write() for these")
            if not count:
                return None
            specs, columns = [], []
            for number, path in enumerate(rows):
                field = self.schema.types[number] if self.schema else infer_batch_type(rows[path])
                specs.append(field.spec)
                columns += field.batch_columns(rows[path], self._max_element_bytes)
            path = ()
            sizes = sum(map(row_sizes, columns), np.zeros(count, INT64))
            if sizes.max() > self._max_element_bytes:
                raise too_large(int(sizes.max()), self._max_element_bytes)
            if self.schema is None:
                self._block.layout = self._layout_of(Schema(nests.fill(batch, specs)))
        except (Misfit, UnsupportedError) as error:
            raise self._located(error, path) from None
        return Chunk(count, columns), offsets_of(sizes)

    @timed("encode")
    def _spread_over_blocks(self, chunk: Chunk, offsets: Array) -> None:
        start = 0
        while start < chunk.size:
            block = self._block
            free_bytes, free_elements = block.layout.full_at - block.bytes, max(0, MAX_BLOCK_ELEMENTS - block.count)
            fitting = int(np.searchsorted(offsets, offsets[start] + free_bytes, "right")) - 1 - start
            at_least = 0 if block.count else 1
            stop = start + min(max(fitting, at_least), free_elements)
            if stop > start:
                block.add_chunk(chunk.cut(start, stop), int(offsets[stop] - offsets[start]))
            if stop < chunk.size or block.bytes >= block.layout.full_at or block.count >= MAX_BLOCK_ELEMENTS:
                self.end_block()
            start = stop

    @timed("encode")
    def _seal(self) -> None:
        """Move what the collectors hold into a chunk."""
        block = self._block
        layout, count = block.layout, block.in_collectors
        collectors = layout.collectors
        if self._is_adding:
            # The interrupted `add` may yet go on, so it keeps its collectors as they are, and we take copies.
            collectors = copy.deepcopy(collectors)
            for collector in collectors:
                collector.truncate(count)
        schema = layout.schema
        if not layout.is_settled:
            collectors = [c.settled() if isinstance(c, Undecided) else c for c in collectors]
            schema = Schema(nests.fill(schema.spec, [collector.spec for collector in collectors]))
        if collectors is not layout.collectors:
            layout = self._layout_of(schema, collectors)
        # A new object, so that num_elements is right at every moment.
        sealed = _OpenBlock(block.first_index, layout)
        sealed.chunks, sealed.in_chunks, sealed.bytes = block.chunks, block.in_chunks, block.bytes
        if count:
            sealed.add_chunk(Chunk(count, [column for collector in collectors for column in collector.drain()]), 0)
        self._block = sealed

    def _layout_of(self, schema: Schema, collectors: list[Collector] | None = None) -> _Layout:
        self._check_schema(schema)
        collectors = collectors or [field.collector(self._max_element_bytes) for field in schema.types]
        return _Layout(schema, collectors, self._block_bytes, is_settled=True)

    def _guess_layout(self, element: Any) -> _Layout:
        collectors: list[Collector] = []

        def infer(path: nests.Path, value: Any) -> Any:
            try:
                field = infer_type(value)
            except Misfit as error:
                raise Misfit(str(error), path) from None
            limit = self._max_element_bytes
            collectors.append(Undecided(limit) if says_no_dtype(value) else field.collector(limit))
            return field.spec

        guess = Schema(nests.map_leaves(infer, element))
        self._check_schema(guess)
        return _Layout(guess, collectors, self._block_bytes, is_settled=False)

    def _located(self, error: Exception, path: nests.Path) -> SnapshotError:
        path = path or getattr(error, "path", ())
        where = f"Element {self.num_elements + getattr(error, 'row', 0)}"
        if path:
            where += f", {nests.field_name(path)}"
        problem = problem_of(error)
        message = problem.restated(f"{where}: {problem.what.rstrip('.')}.")
        return SpecError(message) if isinstance(error, Misfit) else UnsupportedError(message)


def _waits_for_a_dtype(block: _OpenBlock) -> bool:
    if block.layout.is_settled or block.bytes >= _MAX_UNDECIDED_BYTES or block.count >= MAX_BLOCK_ELEMENTS:
        return False
    return any(isinstance(c, Undecided) and c.decided is None for c in block.layout.collectors)
