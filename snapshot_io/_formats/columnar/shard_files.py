"""What a shard file says of itself, without decoding its blocks: its schemas, and whether it is whole."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._errors import CorruptSnapshotError, IncompleteSnapshotError, Malformed, UnsupportedError, corrupt
from snapshot_io._formats.columnar.frames import BLOCK, BLOCK_1001, INDEX, START, Frame, read_header, walk_frames
from snapshot_io._formats.columnar.shard_index import index_from, read_index
from snapshot_io._formats.columnar.summaries import is_1001, parse_summary, schema_text
from snapshot_io._formats.listed_table import check_size
from snapshot_io._limits import MIB
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary, SnapshotTensorMetadata
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._store.features import NewerFormatError, check_changeable
from snapshot_io._store.metadata import check_user_metadata
from snapshot_io._threads import run_ahead
from snapshot_io._types.schema import Schema

_COPY_BYTES = 8 * MIB


@dataclass
class Description:
    """What the intact frames of a shard tell, for a snapshot that has no metadata."""

    schemas: dict[str, Schema] = field(default_factory=dict)  # By their JSON. Their join fits every block.
    metadata_json: str | None = None
    has_elements: bool = False
    is_1001: bool = True
    summary: ShardSummary | None = None


def describe(storage: Storage, name: str) -> Description:
    found, where = Description(), storage.describe(name)
    with suppress(CorruptSnapshotError, IncompleteSnapshotError), storage.open(name) as file:
        frames = [(offset, frame) for offset, frame in walk_frames(file) if isinstance(frame, Frame)]
        found.has_elements = any(frame.kind in (BLOCK, BLOCK_1001) or frame.first_element for _, frame in frames)
        found.is_1001 = all(frame.kind != BLOCK for _, frame in frames)
        # An index says all that the other frames do, so they are read only if it is lost.
        for kinds in ((INDEX,), (START, BLOCK)):
            for offset, frame in frames:
                if frame.kind in kinds:
                    with suppress(Malformed):
                        _learn(found, frame, read_header(file, offset, frame), where)
            if found.schemas:
                break
    return found


def _learn(found: Description, frame: Frame, header: bytes, where: str) -> None:
    if frame.kind == BLOCK:
        text = wire.parse(SnapshotTensorMetadata, header).schema
    else:
        summary = parse_summary(header, where)
        check_user_metadata(summary.metadata)
        text, found.metadata_json = schema_text(summary), summary.metadata
        found.is_1001 &= is_1001(summary)
        found.summary = summary
    if text not in found.schemas:
        found.schemas[text] = _schema_in(text, where)


def _schema_in(text: str, where: str) -> Schema:
    try:
        return Schema.from_json(text)
    except UnsupportedError as error:
        raise NewerFormatError(f"{where}: {error}.") from None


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
            latest_schemas.append(described[1])
    # If no later file was begun, a power cut may have come before all of the last one was on the disk.
    if shards and len(shards) == len(names) and not _is_whole(storage, shards[-1]):
        shards.pop()
        latest_schemas.pop()
    if not shards:
        return [], None
    where = storage.describe(shards[-1].name)
    try:
        return shards, _schema_in(latest_schemas[-1], where)
    except Malformed as error:
        raise corrupt(where, shards[-1].index_offset, error) from None


def _is_whole(storage: Storage, shard: Shard) -> bool:
    try:
        for _ in checked_bytes(storage, shard):
            pass
    except (CorruptSnapshotError, IncompleteSnapshotError):
        return False
    return True


def _describe_finished(storage: Storage, name: str) -> tuple[Shard, str] | None:
    """The manifest entry and the schema of a shard that no manifest lists yet. None if it doesn't end in its index."""
    where = storage.describe(name)
    with storage.open(name) as file:
        frames = list(walk_frames(file))
        if not frames or not all(isinstance(frame, Frame) for _, frame in frames):
            return None
        offset, last = frames[-1]
        if not isinstance(last, Frame) or last.kind != INDEX or offset + last.total_bytes != file.size():
            return None
        try:
            index = index_from(parse_summary(read_header(file, offset, last), where), offset, last)
            index.read_body(file)
        except Malformed:
            return None
    check_changeable(index.summary.features, where)
    entry = Shard(
        name=name,
        stored_bytes=offset + last.total_bytes,
        raw_bytes=index.summary.raw_bytes,
        num_elements=int(index.starts[-1]),
        token=last.token,
        index_offset=offset,
        index_crc32c=last.header_crc32c,
        index_body_bytes=last.body_bytes,
    )
    return entry, schema_text(index.summary)


def checked_bytes(storage: Storage, shard: Shard) -> Iterator[Any]:
    """All of a shard's bytes without decoding them. If any is wrong, this raises before it ends."""
    where = storage.describe(shard.name)
    with storage.open(shard.name) as file:
        check_size(file, shard, where)
        offset = end = 0
        try:
            check_changeable(read_index(file, shard, where).summary.features, where)
            for offset, frame in walk_frames(file, shard.token):
                if not isinstance(frame, Frame) or offset != end:
                    raise Malformed("a frame's checksum is wrong")
                yield frame.encode() + read_header(file, offset, frame)
                end = offset + frame.total_bytes
                yield from _checked_body(file, frame, end)
        except Malformed as error:
            raise corrupt(where, error.offset or offset, error) from None


def _checked_body(file: InputFile, frame: Frame, end: int) -> Iterator[Any]:
    crc = 0
    for start in range(end - frame.body_bytes, end, _COPY_BYTES):
        piece = file.read(start, min(_COPY_BYTES, end - start))
        crc = checksum(piece, crc)
        yield piece
    if crc != frame.body_crc32c:
        raise Malformed(f"{'the index' if frame.kind == INDEX else 'a block'}'s checksum is wrong")
