"""Writing version 2 shard files that TensorFlow loads, in blocks that our own reader can seek to.

All of a field's records must have one type. If it widens after some were written, each shard is written anew beside its
old file, as file 1 in place of file 0 or the other way round. The run's marker then switches to the new files and their
schema in one step, so that `recover` always finds one whole set. TensorFlow starts at file 0, so the shards end there.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.format import Sink, SinkOptions
from snapshot_io._formats.tensorflow.decoding import Decoder, Encoding
from snapshot_io._formats.tensorflow.encoding import encode_records
from snapshot_io._formats.tensorflow.marker import update_marker
from snapshot_io._formats.tensorflow.shard_files import Block, ShardFile, compress
from snapshot_io._formats.tensorflow.stored_form import records_fit, stored_chunk, stored_schema, widened_chunk
from snapshot_io._limits import KIB
from snapshot_io._storage.base import Storage
from snapshot_io._store.runs import shard_name
from snapshot_io._types.columns import Chunk
from snapshot_io._types.dtypes import Array
from snapshot_io._types.schema import Schema

_BLOCK_BYTES = 256 * KIB
_MAX_OPEN_FILES = 32


class TensorFlowSink(Sink[list[Block]]):
    def __init__(self, storage: Storage, run_id: str, options: SinkOptions) -> None:
        self.shards = []
        self._storage = storage
        self._run_id = run_id
        self._options = options
        self._open: dict[int, ShardFile] = {}
        self._file_number = 0
        self._schema: Schema | None = None  # Of the blocks so far.

    def encoder(self, chunk: Chunk, schema: Schema, first_index: int) -> Callable[[], list[Block]]:
        return partial(self._encode, chunk, schema, first_index)

    def _encode(self, chunk: Chunk, schema: Schema, first_index: int) -> list[Block]:
        indices = range(first_index, first_index + chunk.size)
        pieces, element_bytes = encode_records(stored_chunk(chunk, schema), stored_schema(schema), indices)
        stride, num_shards = len(pieces) // chunk.size, self._options.num_shards
        blocks: list[Block] = []
        for turn in range(min(num_shards, chunk.size)):
            own = pieces
            if num_shards > 1:
                own = [
                    p for row in range(turn, chunk.size, num_shards) for p in pieces[row * stride : (row + 1) * stride]
                ]
            blocks += self._cut((first_index + turn) % num_shards, own, element_bytes[turn::num_shards])
        return blocks

    def _cut(self, shard: int, pieces: list[Any], sizes: Array) -> Iterator[Block]:
        stride = len(pieces) // len(sizes)
        cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _BLOCK_BYTES)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(sizes)]):
            records = b"".join(pieces[start * stride : stop * stride])
            stored = compress(records, self._options.compression, self._options.level)
            yield Block(shard, stop - start, records, stored, checksum(stored))

    def put(self, block: list[Block], schema: Schema) -> None:
        if self._schema is not None and schema is not self._schema:
            self._widen(self._schema, schema)
        self._schema = schema
        for part in block:
            self._write(part)

    def _write(self, block: Block) -> None:
        if block.shard not in self._open:
            name = shard_name(self._run_id, block.shard, self._file_number)
            self._open[block.shard] = ShardFile(self._storage, name, self._options.compression)
        self._open[block.shard].write_block(block)
        if self._options.num_shards > _MAX_OPEN_FILES:
            self._open[block.shard].file.park()

    def _widen(self, schema: Schema, wider: Schema) -> None:
        before, after = stored_schema(schema), stored_schema(wider)
        if not records_fit(before, after):
            self._write_anew(partial(self._widened, schema, wider), after)
        elif before.admitted().spec != after.admitted().spec:
            update_marker(self._storage, self._run_id, after, self._file_number)

    def _widened(self, schema: Schema, wider: Schema, blocks: Iterable[Block]) -> Iterator[Block]:
        before, after, step = stored_schema(schema), stored_schema(wider), self._options.num_shards
        decoder, done = Decoder(before, Encoding(2, ())), 0
        for block in blocks:
            bounds = decoder.framing.find_records(block.records)
            chunk = widened_chunk(decoder.decode(block.records, bounds, range(len(before.columns))), schema, wider)
            indices = range(block.shard + done * step, block.shard + (done + chunk.size) * step, step)
            yield from self._cut(block.shard, *encode_records(stored_chunk(chunk, wider), after, indices))
            done += chunk.size

    def _write_anew(self, change: Callable[[Iterable[Block]], Iterable[Block]], stored: Schema) -> None:
        old_files = dict(self._open)
        self._file_number = 1 - self._file_number
        for shard, old in old_files.items():
            old.finish()
            del self._open[shard]
            with closing(old.read_back(shard)) as blocks:
                for block in change(blocks):
                    self._write(block)
        update_marker(self._storage, self._run_id, stored, self._file_number)
        for old in old_files.values():
            self._storage.remove(old.entry.name)

    def finish_shards(self, schema: Schema, at_least_one: bool) -> None:
        if self._file_number:
            self._write_anew(lambda blocks: blocks, stored_schema(schema))
        for number in sorted(self._open):
            self._open[number].finish()
            self.shards.append(self._open.pop(number).entry)

    def discard(self) -> None:
        for shard in self._open.values():
            shard.file.discard()
