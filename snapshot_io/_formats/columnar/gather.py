"""The Python side of the kernel that reads rows of local shards straight into their result.

The kernel knows nothing of conversions or of error messages. It hands back the ranges that need either, and
block_decoding.py, which is its twin, reads those.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base import profiling
from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.caches import BoundedCache
from snapshot_io._base.errors import Malformed
from snapshot_io._codecs import zstd
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Chunk, TensorSpec, flat_values, with_values
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.columnar.block_decoding import BlockOpener, bytes_in
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.shards import ShardIndex
from snapshot_io._storage.base import Storage

# As gather.h numbers them.
_NUMBERS, _BYTES, _TEXT = range(3)
# What a read returns, as gather.c numbers it.
_COLUMNS, _UNCUT, _OFFSETS = range(3)
_STAGES = ("storage", "checksum", "codec")
# Each choice of columns has a cache of blocks, of at most 32 MiB.
_MAX_CHOICES_OF_COLUMNS = 4


class KernelShard(NamedTuple):
    """A shard, as the kernel takes it."""

    path: bytes
    entries: bytes
    inflate: Callable[[bytes, bytes, bytes, int], Any]
    spellings: Callable[[int], "Array | None"]


_Describe = Callable[[int], KernelShard]


def can_gather(storage: Storage) -> bool:
    return hasattr(_kernels.compiled, "Gatherer") and storage.local_path("") is not None


def describe(storage: Storage, name: str, index: ShardIndex, find: FindDictionary) -> KernelShard:
    entries = np.column_stack([index.starts[:-1].astype(np.uint64), index.entries()])
    path = os.fsencode(storage.local_path(name) or "")
    return KernelShard(path, entries.tobytes(), partial(_inflate, find), partial(_spellings, find))


def _inflate(find: FindDictionary, data: bytes, segments: bytes, sizes: bytes, dictionary: int) -> Any:
    try:
        return (find(dictionary).codec if dictionary else zstd.PLAIN).decompress_segments(data, segments, sizes)
    except Malformed:
        return None


def _spellings(find: FindDictionary, dictionary: int) -> "Array | None":
    try:
        return find(dictionary).spellings
    except Malformed:
        return None


def _report(stage: int, seconds: float, size: int) -> None:
    if size:
        profiling.report(_STAGES[stage], seconds, size)


def _kernel_spec(spec: TensorSpec) -> tuple[Any, ...]:
    shape = spec.shape and tuple(-1 if size is None else size for size in spec.shape)
    if not dtypes.is_string(spec.dtype):
        return spec.dtype, spec.dtype.itemsize, _NUMBERS, shape
    return dtypes.in_memory(spec.dtype), 1, _TEXT if spec.dtype.kind == "U" else _BYTES, shape


class UncutChunk(NamedTuple):
    """Elements whose strings still lie end to end in one array, so that a shuffle's window holds no object for each.

    Such a column of `chunk` has the numbers of its strings.
    """

    chunk: Chunk
    strings: dict[int, tuple[Array, Array, bool]]  # By column: the bytes, their bounds, and whether they are text.
    read_again: Callable[[Array], Chunk]

    @property
    def size(self) -> int:
        return self.chunk.size

    def take(self, rows: Array) -> Chunk:
        chunk = self.chunk.take(rows)
        for number, (data, bounds, is_text) in self.strings.items():
            chosen = flat_values(chunk.columns[number])
            starts = bounds[chosen]
            try:
                strings = _kernels.compiled.cut_strings(data, starts, bounds[chosen + 1] - starts, is_text)
            except UnicodeDecodeError:
                return self.read_again(rows)  # That says where the damage is.
            chunk.columns[number] = with_values(chunk.columns[number], strings)
        return chunk


def _column_from(result: Any) -> Any:
    return VarLen(*result) if type(result) is tuple else result


class KernelReader:
    """The reader of one table's rows through the gather kernel, with a `Gatherer` for each choice of columns."""

    def __init__(self, opener: BlockOpener, shard_starts: bytes) -> None:
        self._opener = opener
        self._shard_starts = shard_starts
        self._gatherers: BoundedCache[Any] = BoundedCache(_MAX_CHOICES_OF_COLUMNS)

    def _new_gatherer(self, columns: tuple[int, ...]) -> Any:
        specs = tuple(_kernel_spec(self._opener.outline.columns[number]) for number in columns)
        gatherer = _kernels.compiled.Gatherer(
            self._shard_starts, specs, partial(self._opener.columns_in, columns=columns), RECYCLER.empty
        )
        return self._gatherers.put(columns, gatherer, 1)

    def _read(self, describe: _Describe, starts: Array, stops: Array, columns: Sequence[int], wanted: int) -> Any:
        gatherer = self._gatherers.get(key := tuple(columns)) or self._new_gatherer(key)
        return gatherer.read(describe, starts, stops, _report if profiling.listeners else None, wanted)

    @profiling.timed("decode", lambda result, *arguments: bytes_in(result) if isinstance(result, Chunk) else 0)
    def read(self, describe: _Describe, starts: Array, stops: Array, columns: Sequence[int]) -> "Chunk | Array":
        """The rows of some ranges, end to end. Or else which of the ranges the kernel can't read."""
        result = self._read(describe, starts, stops, columns, _COLUMNS)
        if isinstance(result, np.ndarray):
            return result
        columns_read = list(map(_column_from, result))
        return Chunk(len(columns_read[0]) if columns_read else int((stops - starts).sum()), columns_read)

    @profiling.timed("decode", lambda result, *arguments: bytes_in(result.chunk) if result else 0)
    def read_uncut(
        self,
        describe: _Describe,
        starts: Array,
        stops: Array,
        columns: Sequence[int],
        read_again: Callable[[Array], Chunk],
    ) -> UncutChunk | None:
        """None if the kernel can't read them all."""
        result = self._read(describe, starts, stops, columns, _UNCUT)
        if isinstance(result, np.ndarray):
            return None
        uncut = UncutChunk(Chunk(int((stops - starts).sum()), []), {}, read_again)
        for number, own in enumerate(result):
            column = _column_from(own[0] if type(own) is list else own)
            if type(own) is list:
                lengths, is_text = flat_values(column), self._opener.outline.columns[columns[number]].dtype.kind == "U"
                uncut.strings[number] = own[1], offsets_of(lengths), is_text
                column = with_values(column, np.arange(len(lengths)))
            uncut.chunk.columns.append(column)
        return uncut

    def item_counts(self, describe: _Describe, positions: Array, column: int) -> "Array | None":
        """The number of items in each of some rows, without reading those. None if the kernel can't read them all."""
        result = self._read(describe, positions, positions + 1, [column], _OFFSETS)
        return None if isinstance(result, np.ndarray) else np.diff(result[0])

    def read_one(self, describe: _Describe, position: int, columns: Sequence[int]) -> list[Any] | None:
        gatherer = self._gatherers.get(key := tuple(columns)) or self._new_gatherer(key)
        values = gatherer.read_one(describe, position, _report if profiling.listeners else None)
        return values if type(values) is list else None
