"""Elements in, shard files out: the buffer, the threads that encode its blocks, and the sink."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from snapshot_io._formats.columnar.sink import ColumnarSink
from snapshot_io._formats.interface import Sink
from snapshot_io._limits import MAX_ELEMENT_BYTES, MAX_PROTOBUF_BYTES
from snapshot_io._profiling.stages import from_user
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._storage.base import Storage
from snapshot_io._threads import TaskQueue, thread_count
from snapshot_io._values.buffer import BlockBuffer
from snapshot_io._values.columns import Chunk, densified, join_chunks
from snapshot_io._values.schema import Schema
from snapshot_io._values.specs import Shape
from snapshot_io._writer.options import Options


class ShardWriter:
    """After an error from anything but the buffer, blocks may be lost, and the only thing left to do is `close`."""

    def __init__(
        self,
        storage: Storage,
        run_id: str,
        options: Options,
        schema: Schema | None,
        *,
        admitted: Schema | None = None,
        first_index: int = 0,
        folder: int = 0,
        first_file: int = 0,
        on_block: Callable[[int, Schema], None] = lambda written, schema: None,
    ) -> None:
        self.schema = schema  # It fits every element that has reached the sink.
        self._on_block = on_block
        self._submitted = self._written = first_index
        self._sink: Sink[Any]
        if options.format == "columnar":
            self._sink = ColumnarSink(storage, run_id, options.sink, folder, first_file)
            limits: Any = (MAX_ELEMENT_BYTES, lambda schema: None)
        else:
            from snapshot_io._formats.tensorflow.dataset_spec import refuse_what_tensorflow_lacks
            from snapshot_io._formats.tensorflow.sink import TensorFlowSink

            self._sink = TensorFlowSink(storage, run_id, options.sink)
            limits = (MAX_PROTOBUF_BYTES, refuse_what_tensorflow_lacks)
        self.buffer = BlockBuffer(schema.admitted() if schema else admitted, first_index, options.block_bytes, *limits)
        self._queue: TaskQueue[tuple[int, Any, list[Shape]]] = TaskQueue(thread_count(options.threads))

    def write_all(self, elements: Iterable[Any]) -> None:
        add, blocks = self.buffer.add, self.buffer.blocks
        for element in from_user(elements):
            add(element)
            if blocks:
                self.submit_blocks()

    def submit_blocks(self) -> None:
        blocks, schema = self.buffer.blocks, self.buffer.schema
        while blocks and schema:
            chunks = blocks.popleft()
            self._queue.push(partial(self._encode, chunks, schema, self._submitted))
            self._submitted += sum(chunk.size for chunk in chunks)
            while self._queue.full or self._queue.first_is_done:
                self._put_next()

    def _encode(self, chunks: list[Chunk], schema: Schema, first_index: int) -> tuple[int, Any, list[Shape]]:
        size, columns = join_chunks(chunks)
        columns = [densified(column) for column in columns]
        shapes = [] if schema.declared else schema.shapes_in(columns)
        return size, self._sink.encode(Chunk(size, columns), schema, first_index), shapes

    def _put_next(self) -> None:
        size, block, shapes = self._queue.pop()
        admitted = self.buffer.schema
        assert admitted is not None
        if self.schema is None or not admitted.declared:
            self.schema = self.schema.widened(shapes) if self.schema else admitted.with_shapes(shapes)
        self._sink.put(block, self.schema)
        self._written += size
        self._on_block(self._written, self.schema)

    def finish_shards(self, at_least_one: bool = False) -> list[Shard]:
        """Make all the elements so far durable, and list all the shards so far."""
        self.buffer.end_block()
        self.submit_blocks()
        while self._queue:
            self._put_next()
        self._sink.finish_shards(self.schema or Schema(None), at_least_one)
        return self._sink.shards

    def close(self) -> None:
        self._queue.close()
        self._sink.discard()
