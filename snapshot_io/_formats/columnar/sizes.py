"""The bytes that each field takes in a snapshot, from the headers of all its blocks or of a sample."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from snapshot_io._base.errors import Malformed, corrupt
from snapshot_io._base.limits import MIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._codecs import wire
from snapshot_io._columns.containers import equal_groups, offsets_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.nests import Path
from snapshot_io._formats.columnar.fragments import Fields, fragments_in
from snapshot_io._formats.columnar.frames import schema_text
from snapshot_io._formats.columnar.shards import ShardIndex, read_index
from snapshot_io._formats.listed_table import ListedTable, check_size
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotTensorMetadata, Stream, TensorMetadata
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.selection import column_paths, edited
from snapshot_io._storage.base import Prefetched

SAMPLED_BLOCKS = 64
# Past this size of all indexes together, or past as many shards as a sample could touch, a sample is taken.
_MAX_INDEX_BYTES = 2 * MIB
# A header grows with the number of columns, so a very wide snapshot gets a smaller sample.
_MAX_SAMPLED_COLUMNS = 100_000

# For each field, by its path in `column_paths`, the bytes in each encoding.
Sizes = defaultdict[Path, defaultdict[str, float]]


class MeasuredSizes(NamedTuple):
    """The stored sizes of a snapshot's fields, and how many blocks they were estimated from."""

    sizes: Sizes
    sampled_blocks: int | None  # None if every block was counted.


def measure(table: ListedTable) -> MeasuredSizes:
    """Reads no values. Raises SnapshotError if an index that it needs is damaged or missing."""
    fields = {shard.name: fragment.fields for fragment in fragments_in(table.record) for shard in fragment.shards}
    shards = table.shards
    index_bytes = sum(shard.stored_bytes - shard.index_offset for shard in shards)
    is_exact = len(shards) <= SAMPLED_BLOCKS and index_bytes <= _MAX_INDEX_BYTES
    if is_exact:
        tasks = [partial(_weighted_headers, table, fields, shard) for shard in shards]
    else:
        count = min(SAMPLED_BLOCKS, max(2, _MAX_SAMPLED_COLUMNS // max(1, len(table.outline.columns))))
        tasks = [partial(_weighted_headers, table, fields, *part) for part in _sample(shards, count)]
    sizes: Sizes = defaultdict(lambda: defaultdict(float))
    blocks = 0
    with closing(run_ahead(tasks, table.storage.parallel_reads)) as results:
        for headers in results:
            for header, paths, weight in headers:
                blocks += 1
                for tensor in header.tensor_metadata:
                    for encoding, size in _streams_of(tensor):
                        if (path := paths[tensor.column]) is not None:
                            sizes[path][encoding] += weight * size
    return MeasuredSizes(sizes, None if is_exact else blocks)


def _sample(shards: Sequence[Shard], count: int) -> Iterator[tuple[Shard, Array, float]]:
    """One place in each of `count` equal parts of the bytes, so that a block's chance is in proportion to its size.

    Gives each shard that is hit, the places as fractions of it, and the share of it that each place stands for.
    """
    bounds = offsets_of([shard.stored_bytes for shard in shards])
    step, jitter = bounds[-1] / count, random.Random(0)
    places = np.array([(number + jitter.random()) * step for number in range(count)])
    for number, chosen in equal_groups(bounds.searchsorted(places, "right") - 1):
        shard = shards[number]
        yield shard, (places[chosen] - bounds[number]) / shard.stored_bytes, step / shard.stored_bytes


def _weights(index: ShardIndex, places: "Array | None", share: float) -> dict[int, float]:
    """Some blocks, each with the number of blocks like it that it stands for."""
    if places is None or not index.num_blocks:
        return dict.fromkeys(range(index.num_blocks), 1.0)
    sizes = [max(1, index.place(block).record_bytes) for block in range(index.num_blocks)]
    bounds = offsets_of(sizes)
    hits = Counter((bounds.searchsorted(places * bounds[-1], "right") - 1).tolist())
    return {block: count * share * float(bounds[-1]) / sizes[block] for block, count in hits.items()}


def _weighted_headers(
    table: ListedTable,
    fields: dict[str, Fields | None],
    shard: Shard,
    places: "Array | None" = None,
    share: float = 1.0,
) -> list[tuple[SnapshotTensorMetadata, list[Path | None], float]]:
    """The headers of all of a shard's blocks, or of those at `places`, with their columns' paths and their weights."""
    where, found = table.storage.describe(shard.name), []
    paths_in = lru_cache(partial(_present_paths, fields[shard.name]))
    with table.storage.forgetting_on_damage([shard.name]), table.storage.open(shard.name) as file:
        check_size(file, shard, where)
        try:
            index = read_index(file, shard, where)
            weights = _weights(index, places, share)
            copies = Prefetched(file, index.header_ranges(weights))
            for block, weight in weights.items():
                header = wire.parse(SnapshotTensorMetadata, index.header(copies, block))
                paths = paths_in(header.schema or schema_text(index.summary))
                if any(tensor.column >= len(paths) for tensor in header.tensor_metadata):
                    raise Malformed("a block has more columns than its spec")
                found.append((header, paths, weight))
        except Malformed as error:
            raise corrupt(where, error.offset or shard.index_offset, error) from None
    return found


def _present_paths(fields: Fields | None, schema: str) -> list[Path | None]:
    """For each column of a block, the path that its field has now, or None if that is dropped."""
    root = Schema.from_json(schema).root
    shown, columns = fields.shown(root) if fields else edited(root, {})
    return list(map(dict(zip(columns, column_paths(shown), strict=True)).get, range(len(root.columns))))


def _streams_of(tensor: TensorMetadata) -> Iterator[tuple[str, int]]:
    """The encoding and the stored size of each."""
    for stream in tensor.streams:
        if stream.codec == Stream.RAW:
            count = math.prod(dimension.size for dimension in tensor.tensor_shape.dim)
            yield "raw", count if tensor.byte_planes else tensor.tensor_size_bytes
        else:
            name = Stream.Codec.Name(stream.codec).lower() if stream.codec in Stream.Codec.values() else "unknown"
            if stream.codec == Stream.ZSTD and stream.dictionary:
                name += "+dictionary"
            yield name, sum(stream.stored_page_bytes)
