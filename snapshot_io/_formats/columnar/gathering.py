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
from snapshot_io._codecs import zstd
from snapshot_io._errors import Malformed
from snapshot_io._formats.bounded_cache import BoundedCache
from snapshot_io._formats.columnar.block_schemas import BlockOpener
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.columnar.shard_index import ShardIndex
from snapshot_io._profiling import stages
from snapshot_io._storage.base import Storage
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Chunk
from snapshot_io._types.containers import VarLen
from snapshot_io._types.dtypes import Array
from snapshot_io._types.specs import TensorSpec

# As gather.h numbers them.
_NUMBERS, _BYTES, _TEXT = range(3)
_STAGES = ("storage", "checksum", "codec")
# Each choice of columns has a cache of blocks, of at most 32 MiB.
_MAX_CHOICES_OF_COLUMNS = 4


class Description(NamedTuple):
    """A shard, as the kernel takes it."""

    path: bytes
    entries: bytes
    inflate: Callable[[bytes, bytes, bytes, int], Any]


Describe = Callable[[int], Description]


def can_gather(storage: Storage) -> bool:
    return hasattr(_kernels.compiled, "Gatherer") and storage.local_path("") is not None


def describe(storage: Storage, name: str, index: ShardIndex, find: FindDictionary) -> Description:
    entries = np.column_stack([index.starts[:-1].astype(np.uint64), index.entries()])
    return Description(os.fsencode(storage.local_path(name) or ""), entries.tobytes(), partial(_inflate, find))


def _inflate(find: FindDictionary, data: bytes, segments: bytes, sizes: bytes, dictionary: int) -> Any:
    try:
        return (find(dictionary) if dictionary else zstd.PLAIN).decompress_segments(data, segments, sizes)
    except Malformed:
        return None


def _report(stage: int, seconds: float, size: int) -> None:
    if size:
        stages.report(_STAGES[stage], seconds, size)


def _kernel_spec(spec: TensorSpec) -> tuple[Any, ...]:
    shape = spec.shape and tuple(-1 if size is None else size for size in spec.shape)
    if not dtypes.is_string(spec.dtype):
        return spec.dtype, spec.dtype.itemsize, _NUMBERS, shape
    return dtypes.in_memory(spec.dtype), 1, _TEXT if spec.dtype.kind == "U" else _BYTES, shape


class Gathering:
    def __init__(self, opener: BlockOpener, shard_starts: bytes) -> None:
        self._opener = opener
        self._shard_starts = shard_starts
        self._gatherers: BoundedCache[Any] = BoundedCache(_MAX_CHOICES_OF_COLUMNS)

    def _new_gatherer(self, columns: tuple[int, ...]) -> Any:
        specs = tuple(_kernel_spec(self._opener.outline.columns[number]) for number in columns)
        gatherer = _kernels.compiled.Gatherer(
            self._shard_starts, specs, partial(self._opener.columns_in, columns=columns)
        )
        return self._gatherers.put(columns, gatherer, 1)

    @stages.timed(
        "decode", lambda result, *arguments: sum(getattr(c, "values", c).nbytes for c in getattr(result, "columns", ()))
    )
    def read(self, describe: Describe, starts: Array, stops: Array, columns: Sequence[int]) -> "Chunk | Array":
        """The rows of some ranges, end to end. Or else which of the ranges the kernel can't read."""
        gatherer = self._gatherers.get(key := tuple(columns)) or self._new_gatherer(key)
        result = gatherer.read(describe, starts, stops, _report if stages.listeners else None)
        if isinstance(result, np.ndarray):
            return result
        columns_read = [VarLen(*column) if type(column) is tuple else column for column in result]
        return Chunk(len(columns_read[0]) if columns_read else int((stops - starts).sum()), columns_read)

    def read_one(self, describe: Describe, position: int, columns: Sequence[int]) -> list[Any] | None:
        gatherer = self._gatherers.get(key := tuple(columns)) or self._new_gatherer(key)
        values = gatherer.read_one(describe, position, _report if stages.listeners else None)
        return values if type(values) is list else None
