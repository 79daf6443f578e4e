"""Walking a shard frame by frame: to check every byte, to save what damage has left, or to copy it."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from snapshot_io._codecs.checksum import checksum
from snapshot_io._errors import Malformed, SnapshotError, corrupt, incomplete
from snapshot_io._formats import wire
from snapshot_io._formats.columnar.block_decoding import StoredBlock
from snapshot_io._formats.columnar.frames import BLOCK, FRAME_BYTES, INDEX, Frame, read_header, walk_frames
from snapshot_io._formats.columnar.source import read_index
from snapshot_io._formats.interface import Findings, Gap
from snapshot_io._formats.listed_source import check_size
from snapshot_io._formats.metadata import check_user_metadata
from snapshot_io._limits import MIB
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._threads import run_ahead
from snapshot_io._values.columns import Chunk
from snapshot_io._values.schema import Schema

_COPY_BYTES = 8 * MIB


class _Found(NamedTuple):
    """A block that a frame or the index has told of."""

    num_elements: int
    record_offset: int
    record_bytes: int
    header: bytes
    record_crc32c: int | None


class _Loaded(InputFile):
    """A stretch of a file, held in memory."""

    def __init__(self, offset: int, data: Any) -> None:
        self._offset = offset
        self._data = memoryview(data)

    def size(self) -> int:
        return self._offset + len(self._data)

    def read(self, offset: int, size: int) -> Any:
        return self._data[offset - self._offset : offset - self._offset + size]


def salvage_shard(
    storage: Storage, name: str, listed: Shard | None, schema: Schema, findings: Findings, threads: int
) -> Iterator[Chunk | Gap]:
    """`listed` is what the manifest says of the shard, if there is a manifest."""
    blocks, total = _find_blocks(storage, name, listed, findings)
    order = sorted(blocks)
    tasks = (partial(_salvage_block, storage, name, blocks[first], schema) for first in order)
    position = 0
    with closing(run_ahead(tasks, threads)) as results:
        for first, (items, problem) in zip(order, results, strict=True):
            if problem is not None:
                findings.report(problem)
            if first > position:
                yield Gap(first - position)
            if first >= position:
                yield from items
                position = first + blocks[first].num_elements
    if total is None or total > position:
        yield Gap(None if total is None else total - position)


def _find_blocks(
    storage: Storage, name: str, listed: Shard | None, findings: Findings
) -> tuple[dict[int, _Found], int | None]:
    """The blocks by their first element, and the shard's number of elements if that is known."""
    where = storage.describe(name)
    blocks: dict[int, _Found] = {}
    total = sum(listed.block_elements) if listed else None
    index, problems = None, len(findings.problems)
    try:
        with storage.open(name) as file:
            if listed:
                try:
                    check_size(file, listed, where)
                except SnapshotError as error:
                    findings.report(error)
            for offset, frame in walk_frames(file, listed.token if listed else None):
                try:
                    if isinstance(frame, Malformed):
                        raise frame
                    header = read_header(file, offset, frame)
                    if frame.kind == BLOCK:
                        record = offset + FRAME_BYTES + len(header), frame.body_bytes
                        blocks[frame.first_element] = _Found(frame.num_elements, *record, header, frame.body_crc32c)
                    elif frame.kind == INDEX:
                        index = wire.parse(ShardSummary, header)
                        total = frame.first_element if total is None else total
                except Malformed as error:
                    findings.report(corrupt(where, offset, error))
            if listed and len(findings.problems) == problems:
                index = read_index(file, listed)
    except Malformed as error:
        findings.report(corrupt(where, error.offset, error))
    except SnapshotError as error:
        findings.report(error)
    if index is None and len(findings.problems) == problems:
        findings.report(incomplete(where, "was never finished: it has no index"))
    # The index repeats each block's header, so either can stand in for the other.
    first = 0
    for entry in index.blocks if index else ():
        copy = _Found(entry.num_elements, entry.record_offset, entry.record_bytes, entry.tensor_metadata, None)
        if len(findings.problems) == problems and blocks.get(first, ())[:4] != copy[:4]:
            findings.report(corrupt(where, entry.record_offset, "a block differs from its entry in the index"))
        blocks.setdefault(first, copy)
        first += entry.num_elements
    return {
        first: block for first, block in blocks.items() if total is None or first + block.num_elements <= total
    }, total


def _salvage_block(
    storage: Storage, name: str, found: _Found, schema: Schema
) -> tuple[list[Chunk | Gap], SnapshotError | None]:
    count, offset, size, header, crc = found
    with storage.open(name) as file:
        record = file.read(offset, size) if offset < file.size() else b""
    problem = None
    if crc is not None and checksum(record) != crc:
        problem = Malformed(f"the checksum of the block's {size} bytes is wrong", offset)
    items: list[Chunk | Gap] = [Gap(count)]
    try:
        block = StoredBlock(header, count, offset, size, schema)
        read = partial(block.read, _Loaded(offset, record), columns=range(len(schema.columns)))
        try:
            items = [read(0, count)]
        except Malformed:
            items = list(_intact_rows(read, count))
            raise
    except Malformed as error:
        problem = error
    return items, corrupt(storage.describe(name), problem.offset or offset, problem) if problem else None


def _intact_rows(read: Callable[[int, int], Chunk], count: int) -> Iterator[Chunk | Gap]:
    """Pages have checksums of their own, so the rows that lie outside the damaged ones can still be read."""
    start, step = 0, 1
    while start < count:
        stop = min(start + step, count)
        try:
            yield read(start, stop)
            start, step = stop, step * 2
        except Malformed:
            if stop - start == 1:
                yield Gap(1)
                start = stop
            step = 1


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


def describe_finished(storage: Storage, name: str) -> tuple[Shard, ShardSummary] | None:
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
