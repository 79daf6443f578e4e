"""ShardWriter, which turns elements into shard files for a run or for one part of a transaction."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from snapshot_io._base.profiling import from_user
from snapshot_io._base.threads import Task, TaskQueue, thread_count
from snapshot_io._columns.columns import Chunk
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._read.batching import has_large_gaps
from snapshot_io._schema.field_type import Collecting
from snapshot_io._schema.schema import Schema, has_key, hints_new_to
from snapshot_io._storage.base import Storage
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._write.buffer import BlockBuffer
from snapshot_io._write.options import Options
from snapshot_io._write.resume import Comparison
from snapshot_io._write.tables import batches_in


class ShardWriter:
    """The pipeline from elements to shard files: the buffer, the threads that encode its blocks, and the sink.

    After an error from anything but the buffer, blocks may be lost, and the only thing left to do is `close`.
    With a `comparison`, the elements start with stored ones, which are passed over. The next one has `first_index`.
    """

    def __init__(
        self,
        storage: Storage,
        run_id: str,
        options: Options,
        schema: Schema | None,
        *,
        scanner: ValueScanner,
        first_index: int = 0,
        folder: int = 0,
        first_file: int = 0,
        comparison: Comparison | None = None,
        on_block: Callable[[int, Schema], None] = lambda written, schema: None,
    ) -> None:
        self.schema = schema  # It fits every element that has reached the sink.
        self.unmet_hints = hints_new_to(schema, options.users_hints)  # No element so far has had these keys.
        self._on_block = on_block
        self._comparison = comparison
        self._submitted = self._written = first_index
        format = options.format
        self._sink = format.sink(storage, run_id, options.sink, folder, first_file)
        collecting = Collecting(format.max_element_bytes, options.round_floats, format.joins_strings)
        inferrer = TypeInferrer(collecting, options.hints, options.widen)
        first_given = first_index if comparison is None else comparison.first
        self.buffer = BlockBuffer(schema, first_given, options.block_bytes, format, inferrer, scanner)
        threads = thread_count(options.threads)
        self._max_threads = 0 if threads == 1 else threads
        self._encoders = TaskQueue(threads - 1)
        self._encoding: deque[tuple[Task[Any], int, Schema]] = deque()  # With their numbers of elements.

    @property
    def encodes_on_this_thread(self) -> bool:
        return self._encoders.runs_on_this_thread

    def write_more(self, elements: Iterable[Any]) -> None:
        remaining = iter(from_user(elements))
        while self.buffer.add_until_full(remaining):
            self.submit_blocks()

    def write_batch(self, batch: Any) -> None:
        decides_spec = not self.buffer.has_spec
        for piece in batches_in(batch, self.buffer):
            self.buffer.add_batch(piece, widen=decides_spec)
            self.submit_blocks()

    def submit_blocks(self) -> None:
        while self.buffer.has_full_block:
            self.submit_block()

    def submit_block(self) -> None:
        """Start to encode the next full block if there is one, and store those that are encoded."""
        if (block := self.buffer.take_block()) is None:
            return
        encoding, chunk = self._encoding, block.joined()
        self.unmet_hints -= {path for path in self.unmet_hints if has_key(block.schema.root, chunk.columns, path)}
        if self._comparison is not None and not (chunk := self._comparison.unstored(chunk, block.schema)).size:
            return
        encode = self._sink.encoder(chunk, block.schema, self._submitted)
        encoding.append((self._encoders.submit(encode), chunk.size, block.schema))
        self._submitted += chunk.size
        while encoding and (len(encoding) > 2 * self._max_threads or encoding[0][0].is_done):
            self._put_next()

    def _put_next(self) -> None:
        # This thread encodes rather than waits. One more thread than cores would often stop the one that has the GIL.
        for later, _, _ in reversed(self._encoding):
            if self._encoding[0][0].is_done:
                break
            later.run()
            # An error waits for its block's turn, so that the blocks before it are stored. An interruption doesn't.
            if later.was_interrupted:
                later.result()
        task, size, schema = self._encoding.popleft()
        block = task.result()
        self.schema = schema
        self._sink.put(block, schema)
        if self._max_threads:
            self._sink.sync_early()
        self._written += size
        self._on_block(self._written, schema)

    def store_all(self) -> None:
        """Hand all the elements so far to the sink."""
        self.buffer.end_block()
        self.submit_blocks()
        while self._encoding:
            self._put_next()

    def copy_blocks(self, blocks: Iterable[Any], schema: Schema) -> None:
        """Add blocks that are encoded already. `schema` fits them and all the other elements."""
        self.store_all()
        for block in blocks:
            self._sink.put(block, schema)

    def finish_shards(self, at_least_one: bool = False) -> list[Shard]:
        """Make all the elements so far durable, and list all the shards so far."""
        self.store_all()
        self._sink.finish_shards(self.schema or Schema(None), at_least_one)
        return self._sink.shards

    def close(self) -> None:
        self._encoding.clear()
        self._encoders.close()
        if self._comparison is not None:
            self._comparison.close()
        self._sink.discard()


class ElementWriter(Protocol):
    """A ShardWriter or a RunWriter."""

    def write_batch(self, batch: Any) -> None: ...

    def write_more(self, elements: Iterable[Any]) -> None: ...


def write_chunk(writer: ElementWriter, schema: Schema, chunk: Chunk) -> None:
    if goes_as_batch(schema, chunk):
        writer.write_batch(schema.root.batch(chunk.columns))
    else:
        writer.write_more(schema.root.elements(chunk.columns, chunk.size))


def goes_as_batch(schema: Schema, chunk: Chunk) -> bool:
    """A batch with no array has no length, and one of mostly missing arrays is huge."""
    return bool(chunk.columns) and not has_large_gaps(schema.root, chunk)
