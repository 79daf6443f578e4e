"""What a shard file says of itself, without decoding its blocks: its index, its schema, whether it is whole."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._errors import Malformed, SnapshotError, corrupt
from snapshot_io._formats.columnar.frames import (
    BLOCK,
    FRAME_BYTES,
    INDEX,
    Frame,
    decode_frame,
    read_header,
    walk_frames,
)
from snapshot_io._formats.listed_table import check_size
from snapshot_io._limits import MAX_METADATA_BYTES, MIB
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._storage.prefetched import Prefetched
from snapshot_io._store.metadata import check_user_metadata
from snapshot_io._threads import run_ahead
from snapshot_io._types.schema import Schema

_COPY_BYTES = 8 * MIB


def read_index(file: InputFile, shard: Shard) -> ShardSummary:
    offset = shard.index_offset
    try:
        file = Prefetched(file, [(offset, min(max(0, shard.stored_bytes - offset), MAX_METADATA_BYTES))])
        frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)))
        if (frame.kind, frame.token, frame.header_crc32c) != (INDEX, shard.token, shard.index_crc32c):
            raise Malformed("it is not the file that the snapshot lists under this name")
        index = wire.parse(ShardSummary, read_header(file, offset, frame))
        if [block.num_elements for block in index.blocks] != list(shard.block_elements):
            raise Malformed("its index lists other blocks than the snapshot does")
        if any(block.record_offset + block.record_bytes > offset for block in index.blocks):
            raise Malformed("its index lists a block past the end of the file")
    except Malformed as error:
        raise Malformed(str(error), error.offset or offset) from None
    return index


def find_summary(storage: Storage, name: str) -> tuple[Schema, str] | None:
    """The latest schema and user's metadata that a shard holds."""
    found = None
    with suppress(SnapshotError), storage.open(name) as file:
        for offset, frame in walk_frames(file):
            if isinstance(frame, Frame) and frame.kind != BLOCK:
                with suppress(Malformed):
                    summary = wire.parse(ShardSummary, read_header(file, offset, frame))
                    check_user_metadata(summary.metadata)
                    found = Schema.from_json(summary.schema), summary.metadata
    return found


def finished_shards(storage: Storage, names: Sequence[str]) -> tuple[list[Shard], Schema | None]:
    """The manifest entries of an interrupted run's shards, up to the first that is not whole, and their schema."""
    shards: list[Shard] = []
    latest_schemas: deque[str] = deque(maxlen=2)
    tasks = (partial(_describe_finished, storage, name) for name in names)
    with closing(run_ahead(tasks, storage.parallel_reads)) as results:
        for described in results:
            if described is None:
                break
            shards.append(described[0])
            latest_schemas.append(described[1].schema)
    # If no later file was begun, a power cut may have come before all of the last one was on the disk.
    if shards and len(shards) == len(names) and not _is_whole(storage, shards[-1]):
        shards.pop()
        latest_schemas.pop()
    if not shards:
        return [], None
    try:
        return shards, Schema.from_json(latest_schemas[-1])
    except Malformed as error:
        raise corrupt(storage.describe(shards[-1].name), shards[-1].index_offset, error) from None


def _is_whole(storage: Storage, shard: Shard) -> bool:
    try:
        for _ in checked_bytes(storage, shard):
            pass
    except SnapshotError:
        return False
    return True


def _describe_finished(storage: Storage, name: str) -> tuple[Shard, ShardSummary] | None:
    """The manifest entry for a shard that no manifest lists yet, or None if it doesn't end in its index."""
    with storage.open(name) as file:
        frames = list(walk_frames(file))
        if not frames or not all(isinstance(frame, Frame) for _, frame in frames):
            return None
        offset, last = frames[-1]
        if not isinstance(last, Frame) or last.kind != INDEX or offset + last.total_bytes != file.size():
            return None
        try:
            index = wire.parse(ShardSummary, read_header(file, offset, last))
        except Malformed:
            return None
    entry = Shard(
        name=name,
        stored_bytes=offset + last.total_bytes,
        raw_bytes=index.raw_bytes,
        block_elements=[block.num_elements for block in index.blocks],
        token=last.token,
        index_offset=offset,
        index_crc32c=last.header_crc32c,
    )
    return entry, index


def checked_bytes(storage: Storage, shard: Shard) -> Iterator[Any]:
    """All of a shard's bytes without decoding them. If any is wrong, this raises before it ends."""
    where = storage.describe(shard.name)
    with storage.open(shard.name) as file:
        check_size(file, shard, where)
        offset = end = 0
        try:
            read_index(file, shard)
            for offset, frame in walk_frames(file, shard.token):
                if not isinstance(frame, Frame) or offset != end:
                    raise Malformed("a frame's checksum is wrong")
                yield frame.encode() + read_header(file, offset, frame)
                crc, end = 0, offset + frame.total_bytes
                for start in range(end - frame.body_bytes, end, _COPY_BYTES):
                    piece = file.read(start, min(_COPY_BYTES, end - start))
                    crc = checksum(piece, crc)
                    yield piece
                if crc != frame.body_crc32c:
                    raise Malformed("a block's checksum is wrong")
        except Malformed as error:
            raise corrupt(where, error.offset or offset, error) from None
