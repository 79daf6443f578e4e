"""The writer's buffer: elements and batches go in, checked and copied, and blocks come out.

An element goes to the collector of the schema so far, in `add`, or in the same loop in C, in `add_until_full`. If the
collector refuses it, `_add_refused` has the TypeInferrer widen the fields that need it. A batch goes straight to the
TypeInferrer, and joins the block as a chunk. `located` turns what still doesn't fit into the error that the user sees.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._arrow.origins import OriginTracker, TableRows
from snapshot_io._base.errors import (
    Refusal,
    SnapshotError,
    SpecError,
    TypeMismatch,
    UnsupportedError,
    problem_of,
    too_large,
)
from snapshot_io._base.limits import KIB, MAX_BLOCK_ELEMENTS, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._columns import nests
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.columns import Chunk, TensorSpec, densified, join_chunks, row_sizes
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._columns.libraries import named_columns
from snapshot_io._formats.format import Format
from snapshot_io._ingest.inference import Collected, TypeInferrer
from snapshot_io._ingest.inputs import checked_batch
from snapshot_io._kernels.collecting import Tally
from snapshot_io._schema.field_type import Collector, FieldType, Typed
from snapshot_io._schema.kinds import UNKNOWN, TensorType
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.statistics import NeedsValueScan
from snapshot_io._schema.widening import Clash, convert
from snapshot_io._views.value_scan import ValueScanner

# A block of very many columns grows, so that their headers stay a small part of it.
_MIN_COLUMN_BYTES = KIB
_MAX_UNDECIDED_BYTES = 64 * MIB

_RunStep = Callable[[Callable[[], None]], None]
# From an inferrer and the type so far, to some new values in a type of their own and the type that holds both.
_Infer = Callable[[TypeInferrer, FieldType], tuple[Typed, FieldType]]


def _at_once(step: Callable[[], None]) -> None:
    step()


class Block(NamedTuple):
    """The elements that a format encodes together.

    `schema` fits these elements and all before them. Each chunk still has the type that it was collected in.
    """

    schema: Schema
    chunks: list[tuple[FieldType, Chunk]]

    @property
    def size(self) -> int:
        return sum(chunk.size for _, chunk in self.chunks)

    def joined(self) -> Chunk:
        root = self.schema.root
        chunks = [Chunk(chunk.size, convert(own, chunk.columns, chunk.size, root)) for own, chunk in self.chunks]
        size, columns = join_chunks(chunks)
        return Chunk(size, [densified(column) for column in columns])


class _Builder:
    """The schema so far, and the collector for further elements that fit it."""

    def __init__(self, schema: Schema, collector: Collector, block_bytes: int | None) -> None:
        self.schema = schema
        self.collector = collector
        self.add = collector.adder()
        self.full_at = block_bytes or max(MIB, _MIN_COLUMN_BYTES * len(schema.columns))


class _OpenBlock(Tally):
    """The block that is being filled.

    Its elements are the first `in_chunks` of the chunks, then the first `in_collector` of the collector.
    Raising one of those two counts is what accepts elements. Anything beyond them was left by an unfinished call.
    `fill` is the extension's loop over elements, which stops once the block `is_sealed`.
    """

    def __init__(self, first_index: int, builder: _Builder) -> None:
        self.first_index = first_index
        self.builder = builder
        self.chunks: dict[int, tuple[FieldType, Chunk]] = {}  # By where they start in the block.
        self.in_chunks = self.in_collector = self.bytes = 0
        self.is_full = self.is_sealed = False

    @property
    def count(self) -> int:
        return self.in_chunks + self.in_collector

    def add_chunk(self, field: FieldType, chunk: Chunk, size: int) -> None:
        self.chunks[self.in_chunks] = field, chunk
        self.bytes += size
        self.in_chunks += chunk.size

    def accepted(self) -> Block:
        return Block(self.builder.schema, [typed for start, typed in self.chunks.items() if start < self.in_chunks])

    def forget_unfinished_element(self) -> None:
        self.builder.collector.truncate(self.in_collector)


class BlockBuffer:
    """The elements that have been accepted, and not yet taken as blocks.

    The three `add` methods may be interrupted anywhere, by an exception or by a call of `end_block`. But `end_block`,
    `take_block` and what the `add` methods give to `run_step` may not: after that the buffer is unsound.
    """

    def __init__(
        self,
        schema: Schema | None,
        first_index: int,
        block_bytes: int | None,
        format: Format,
        inferrer: TypeInferrer,
        scanner: ValueScanner,
    ) -> None:
        self.origins = OriginTracker()
        self._block_bytes = block_bytes
        self._format = format
        self._max_element_bytes = format.max_element_bytes
        self._inferrer = inferrer
        self._scanner = scanner
        self._ended: deque[Block] = deque()
        self._is_adding = False
        if schema is not None:
            format.check_schema(schema)
        self._block = _OpenBlock(first_index, self._builder_for(schema or Schema(UNKNOWN)))

    @property
    def num_elements(self) -> int:
        block = self._block
        return block.first_index + block.count

    @property
    def has_full_block(self) -> bool:
        return self._block.is_full or bool(self._ended)

    @property
    def has_spec(self) -> bool:
        return self._block.builder.schema.root is not UNKNOWN

    @property
    def array_spec(self) -> TensorSpec | None:
        """The spec of the elements, if they are bare arrays."""
        root = self._block.builder.schema.root.without_gaps()
        return root.spec if isinstance(root, TensorType) else None

    def add(self, element: Any, run_step: _RunStep = _at_once) -> bool:
        """Add an element, and say whether that has filled a block."""
        if self._is_adding:  # The last call was cut short.
            self._block.forget_unfinished_element()
        self._is_adding = True
        block = self._block
        builder = block.builder
        try:
            size = builder.add(element)
            if size > self._max_element_bytes:
                raise too_large(size, self._max_element_bytes)
        except UnsupportedError as error:
            block.forget_unfinished_element()
            self._is_adding = False
            raise self.located(error) from None
        except TypeMismatch as error:
            mismatch = error.detached()
        else:
            block.in_collector += 1
            if block is not self._block and self._ended_too_soon(block):
                return self.add(element, run_step)
            self._is_adding = False
            block.bytes += size
            # A block ends when another element like this one wouldn't fit.
            if block.bytes + size > builder.full_at or block.in_chunks + block.in_collector >= MAX_BLOCK_ELEMENTS:
                return self._mark_full(block)
            return False
        return self._add_refused(block, element, mismatch, run_step)

    def add_until_full(self, elements: Iterator[Any], run_step: _RunStep = _at_once) -> bool:
        """Add elements until one has filled a block, and say whether one has."""
        if _kernels.compiled is None:
            for element in elements:  # noqa: SIM110 - a generator would slow every element
                if self.add(element, run_step):
                    return True
            return False
        while True:
            if self._is_adding:
                self._block.forget_unfinished_element()
            self._is_adding = True
            block = self._block
            left: list[Any] = []
            limits = self._max_element_bytes, block.builder.full_at, MAX_BLOCK_ELEMENTS - block.in_chunks
            mismatch = None
            try:
                is_full = block.fill(elements, block.builder.add, left, *limits)
            except (TypeMismatch, UnsupportedError) as error:
                if not left:  # It comes from the iterator.
                    raise
                mismatch = error.detached() if isinstance(error, TypeMismatch) else None
            if left:
                element = left.pop()
                if self._add_refused(block, element, mismatch, run_step) if mismatch else self.add(element, run_step):
                    return True
                continue
            self._is_adding = False
            if is_full is None:
                return False
            if is_full and self._mark_full(block):
                return True

    def _add_refused(self, block: _OpenBlock, element: Any, mismatch: TypeMismatch, run_step: _RunStep) -> bool:
        """The rest of an `add` whose element the block's collector has refused."""
        try:
            builder, size = self._widened(block, element, mismatch)
        except (TypeMismatch, UnsupportedError, NeedsValueScan):
            pass  # As a chunk, it gets a scan of the stored values, or is refused with the right advice.
        else:
            block.builder = builder
            block.in_collector += 1
            if block is not self._block and self._ended_too_soon(block):
                return self.add(element, run_step)
            self._is_adding = False
            block.bytes += size
            return self._mark_if_full(block, size)
        return self._add_as_chunk(element, run_step)

    @timed("encode")
    def _widened(self, block: _OpenBlock, element: Any, mismatch: TypeMismatch) -> tuple[_Builder, int]:
        """A builder whose collector holds the element after the block's others, and the element's size."""
        schema = block.builder.schema
        so_far = Collected(block.builder.collector, schema.root, block.in_collector)
        longer, size = self._inferrer.widen_for(so_far, element, mismatch)
        if size > self._max_element_bytes:
            raise too_large(size, self._max_element_bytes)
        schema = schema.with_root(longer.field)
        self._format.check_schema(schema)
        return _Builder(schema, longer.collector, self._block_bytes), size

    def _add_as_chunk(self, element: Any, run_step: _RunStep) -> bool:
        def infer(inferrer: TypeInferrer, known: FieldType) -> tuple[Typed, FieldType]:
            own = inferrer.rows([element], known)
            return own, own.field

        builder, field, chunk, offsets = self._inferred(infer, 1, run_step)
        size = int(offsets[-1])
        while True:
            block = self._block
            block.builder = builder
            block.add_chunk(field, chunk, size)
            if block is self._block or not self._ended_too_soon(block):
                break
        return self._mark_if_full(block, size)

    def _mark_if_full(self, block: _OpenBlock, size: int) -> bool:
        is_full = block.bytes + size > block.builder.full_at or block.count >= MAX_BLOCK_ELEMENTS
        return is_full and self._mark_full(block)

    def add_batch(self, batch: Any, run_step: _RunStep = _at_once, widen: bool = False) -> None:
        """Add all of a batch's elements, or none. With `widen`, a table's rows may widen the spec in any case."""
        if isinstance(batch, TableRows):
            self._add_checked(batch.batch, batch.count, run_step, widen)
            self.origins.note(batch.origins, batch.count)
            return
        try:
            batch, count = checked_batch(batch, self._read_frame)
        except (TypeMismatch, UnsupportedError) as error:
            raise self.located(error) from None
        self._add_checked(batch, count, run_step, widen=False)

    def _read_frame(self, frame: Any, path: nests.Path) -> Any:
        if not self._inferrer.takes_matrix(self._block.builder.schema.root, path) and named_columns(frame) is not None:
            return frame
        matrix = to_array(frame)[0]
        self._inferrer.collecting.check_matrix(frame)
        return matrix

    def _add_checked(self, batch: Any, count: int, run_step: _RunStep, widen: bool) -> None:
        def infer(inferrer: TypeInferrer, known: FieldType) -> tuple[Typed, FieldType]:
            return (inferrer.widening() if widen else inferrer).batch(batch, count, known)

        if not count:
            return
        builder, field, chunk, offsets = self._inferred(infer, count, run_step)
        block, size = self._block, int(offsets[-1])
        if block.bytes + size < builder.full_at and block.count + count < MAX_BLOCK_ELEMENTS:
            block.builder = builder
            block.add_chunk(field, chunk, size)
            if block is self._block or not self._ended_too_soon(block):
                return
        run_step(partial(self._spread_over_blocks, builder, field, chunk, offsets))

    def take_block(self) -> Block | None:
        """The next full block."""
        if self._block.is_full:
            self.end_block()
        return self._ended.popleft() if self._ended else None

    def end_block(self) -> None:
        if not self._block.count:
            return
        self._seal()
        block, ended = self._block, self._block.accepted()
        if block.count <= MAX_BLOCK_ELEMENTS:
            self._ended.append(ended)
        else:
            # An interruption came between the element that filled the block and the end of that block.
            whole = ended.joined()
            for start in range(0, whole.size, MAX_BLOCK_ELEMENTS):
                part = whole.cut(start, min(start + MAX_BLOCK_ELEMENTS, whole.size))
                self._ended.append(Block(ended.schema, [(ended.schema.root, part)]))
        self._block = _OpenBlock(block.first_index + block.count, block.builder)

    def _ended_too_soon(self, block: _OpenBlock) -> bool:
        """Whether a checkpoint ended `block` before it got its last elements, which then have to be added again."""
        return self._block.first_index < block.first_index + block.count

    def _mark_full(self, block: _OpenBlock) -> bool:
        # Where blocks can't differ in their types, the first one waits for a value that decides each dtype.
        can_wait = block.bytes < _MAX_UNDECIDED_BYTES and block.count < MAX_BLOCK_ELEMENTS and not block.first_index
        waits = can_wait and not self._format.shards_hold_schema and any(f.is_blank for f in block.builder.schema.types)
        block.is_full = not waits
        return block.is_full

    def _inferred(self, infer: _Infer, count: int, run_step: _RunStep) -> tuple[_Builder, FieldType, Chunk, Array]:
        """The builder to continue with; and the new values' type, their columns and the offset in bytes of each."""
        if self._is_adding:
            self._block.forget_unfinished_element()
            self._is_adding = False
        # Only then has the schema observed all the elements so far.
        if self._block.in_collector:
            run_step(self._seal)
        builder = self._block.builder
        try:
            own, schema = self._scanner.joining(partial(self._infer, infer), builder.schema)
            sizes = sum(map(row_sizes, own.columns), np.zeros(count, INT64))
            if sizes.max() > self._max_element_bytes:
                raise too_large(int(sizes.max()), self._max_element_bytes)
            if schema is not builder.schema:
                self._format.check_schema(schema)
                builder = self._builder_for(schema)
        except (TypeMismatch, UnsupportedError) as error:
            raise self.located(error, self._widening_would_fit(infer, error)) from None
        return builder, own.field, Chunk(count, own.columns), offsets_of(sizes)

    @timed("encode")
    def _infer(self, infer: _Infer, schema: Schema) -> tuple[Typed, Schema]:
        own, root = infer(self._inferrer, schema.root)
        return own, schema.with_root(root)

    def _widening_would_fit(self, infer: _Infer, error: Exception) -> bool:
        if self._inferrer.widen or not isinstance(error, TypeMismatch):
            return False
        try:
            infer(self._inferrer.widening(), self._block.builder.schema.root)
        except (TypeMismatch, UnsupportedError):
            return False
        except NeedsValueScan:
            pass  # That isn't worth a read of the stored values.
        return True

    @timed("encode")
    def _spread_over_blocks(self, builder: _Builder, field: FieldType, chunk: Chunk, offsets: Array) -> None:
        self._block.builder = builder
        start = 0
        while start < chunk.size:
            block = self._block
            free_bytes, free_elements = block.builder.full_at - block.bytes, max(0, MAX_BLOCK_ELEMENTS - block.count)
            fitting = int(np.searchsorted(offsets, offsets[start] + free_bytes, "right")) - 1 - start
            at_least = 0 if block.count else 1
            stop = start + min(max(fitting, at_least), free_elements)
            if stop > start:
                block.add_chunk(field, chunk.cut(start, stop), int(offsets[stop] - offsets[start]))
            if stop < chunk.size or block.bytes >= block.builder.full_at or block.count >= MAX_BLOCK_ELEMENTS:
                self.end_block()
            start = stop

    @timed("encode")
    def _seal(self) -> None:
        """Move what the collector holds into a chunk."""
        block = self._block
        builder, count = block.builder, block.in_collector
        collector = builder.collector
        if self._is_adding:
            # The interrupted `add` may yet go on, so it keeps its collector as it is, and we take a copy.
            collector = copy.deepcopy(collector)
            collector.truncate(count)
        field, columns = collector.drain() if count else Typed(builder.schema.root, [])
        if self._is_adding or field is not builder.schema.root:
            builder = self._builder_for(builder.schema.with_root(field))
        # A new object, so that num_elements is right at every moment.
        sealed = _OpenBlock(block.first_index, builder)
        sealed.chunks, sealed.in_chunks, sealed.bytes = block.chunks, block.in_chunks, block.bytes
        if count:
            sealed.add_chunk(field, Chunk(count, columns), 0)
        block.is_sealed = True
        self._block = sealed

    def _builder_for(self, schema: Schema) -> _Builder:
        return _Builder(schema, schema.root.collector(self._inferrer.collecting), self._block_bytes)

    def located(self, error: Exception, widening_would_fit: bool = False) -> SnapshotError:
        path = getattr(error, "path", ())
        problem, remedy = problem_of(error), getattr(error, "remedy", "")
        element = self.num_elements + getattr(error, "row", 0)
        refusal = Refusal(element, nests.field_name(path) if path else "", problem.what.rstrip("."))
        if widening_would_fit:
            refusal = refusal._replace(remedy="With widen=True, the spec would widen to take it.")
        elif remedy:
            refusal = refusal._replace(remedy=Clash.advice(remedy, path), needs_json=remedy == "json")
        message = problem.restated(refusal.told(f"Element {element}"))
        message.refusal = refusal
        return SpecError(message) if isinstance(error, TypeMismatch) else UnsupportedError(message)
