"""The Python side of the kernel that reads rows of shards straight into their result.

The kernel knows nothing of conversions or of error messages. It hands back the ranges that need either, and
block_decoding.py, which is its twin, reads those.
"""

import os
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snapshot_io import _kernels
from snapshot_io._base import profiling
from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.caches import Cache
from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import KIB
from snapshot_io._codecs import zstd
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Chunk, TensorSpec, flat_values, with_values
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.columnar.block_decoding import BlockOpener, bytes_in
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.shard_files import ShardFiles

# As gather.h numbers them.
_NUMBERS, _BYTES, _TEXT = range(3)
# What a read returns, as gather.c numbers it.
_COLUMNS, _UNCUT, _SHAPES = range(3)
_STAGES = ("storage", "checksum", "codec")
_NEED = struct.Struct("4Q")
_GATHERER_BYTES = 128 * KIB  # While its cache of blocks is empty.


class KernelShard(NamedTuple):
    """A shard, as the kernel takes it."""

    path: bytes  # Empty if its bytes have to be fetched.
    entries: bytes
    inflate: Callable[[bytes, bytes, bytes, int], Any]
    spellings: Callable[[int], "Array | None"]


def has_kernel() -> bool:
    return hasattr(_kernels.compiled, "Gatherer")


def _fetch(files: ShardFiles, columns: Sequence[int], in_a_pass: bool, needs: bytes) -> list[Any]:
    return files.fetch(list(_NEED.iter_unpack(needs)), columns if in_a_pass else ())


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

    def __init__(self, opener: BlockOpener, files: ShardFiles, shard_starts: bytes, paths_are_fixed: bool) -> None:
        self._opener = opener
        self._files = files
        self._shard_starts = shard_starts
        self._paths_are_fixed = paths_are_fixed  # In a download cache, they come and go.
        self._gatherers: Cache[Any] = Cache()
        self._descriptions: Cache[KernelShard] = Cache()
        self._fetch_for_one = partial(_fetch, files, (), False)

    def _describe(self, shard: int) -> KernelShard:
        description = self._descriptions.get(shard)
        if description is not None and self._paths_are_fixed:
            return description
        path = os.fsencode(self._files.path(shard) or "")
        if description is not None:
            return description._replace(path=path)
        index = self._files.index(shard)
        entries = np.column_stack([index.starts[:-1].astype(np.uint64), index.entries()]).tobytes()
        find = self._files.finder(shard, index)
        description = KernelShard(path, entries, partial(_inflate, find), partial(_spellings, find))
        return self._descriptions.put(shard, description, len(entries) + KIB)

    def _gatherer(self, columns: Sequence[int]) -> Any:
        if (gatherer := self._gatherers.get(key := tuple(columns))) is None:
            specs = tuple(_kernel_spec(self._opener.outline.columns[number]) for number in columns)
            columns_in = partial(self._opener.columns_in, columns=key)
            gatherer = _kernels.compiled.Gatherer(self._shard_starts, specs, columns_in, RECYCLER.empty)
            return self._gatherers.put(key, gatherer, _GATHERER_BYTES)
        if weight := gatherer.new_weight():
            self._gatherers.put(key, gatherer, _GATHERER_BYTES + weight)
        return gatherer

    def _read(self, starts: Array, stops: Array, columns: Sequence[int], wanted: int, in_a_pass: bool) -> Any:
        starts, stops = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(stops, np.int64)
        report, fetch = _report if profiling.listeners else None, partial(_fetch, self._files, columns, in_a_pass)
        return self._gatherer(columns).read(self._describe, fetch, starts, stops, report, wanted, in_a_pass)

    @profiling.timed("decode", lambda result, *arguments: bytes_in(result) if isinstance(result, Chunk) else 0)
    def read(self, starts: Array, stops: Array, columns: Sequence[int], in_a_pass: bool) -> "Chunk | Array":
        """The rows of some ranges, end to end. Or else which of the ranges the kernel can't read."""
        result = self._read(starts, stops, columns, _COLUMNS, in_a_pass)
        if isinstance(result, np.ndarray):
            return result
        columns_read = list(map(_column_from, result))
        return Chunk(len(columns_read[0]) if columns_read else int((stops - starts).sum()), columns_read)

    @profiling.timed("decode", lambda result, *arguments: bytes_in(result.chunk) if result else 0)
    def read_uncut(
        self, starts: Array, stops: Array, columns: Sequence[int], read_again: Callable[[Array], Chunk]
    ) -> UncutChunk | None:
        """None if the kernel can't read them all."""
        result = self._read(starts, stops, columns, _UNCUT, in_a_pass=True)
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

    def shapes(self, starts: Array, stops: Array, column: int) -> "Array | None":
        """Those of some rows, without reading their items. None if the kernel can't read them all."""
        result = self._read(starts, stops, [column], _SHAPES, in_a_pass=False)
        return None if isinstance(result, np.ndarray) else result[0]

    @profiling.timed("decode", lambda result, *arguments: sum(own.nbytes for own in result if own.ndim))
    def read_items(self, columns: Sequence[int], wanted: Any) -> "list[Array] | Array":
        """Each column's items, as `Table.read_items` gives them. Or else which of the positions it can't read.

        `wanted` is a buffer of int64: the positions, and then for each column the starts and the stops.
        """
        report = _report if profiling.listeners else None
        result: list[Array] = self._gatherer(columns).read_items(self._describe, self._fetch_for_one, wanted, report)
        return result

    def read_one(self, position: int, columns: Sequence[int]) -> list[Any] | None:
        report = _report if profiling.listeners else None
        values = self._gatherer(columns).read_one(self._describe, self._fetch_for_one, position, report)
        return values if type(values) is list else None
