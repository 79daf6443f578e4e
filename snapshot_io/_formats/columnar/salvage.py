"""Walking a shard frame by frame, to check every byte and to save what damage has left."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._errors import Malformed, Problem, SnapshotError, SpecError, UnsupportedError, corrupt, incomplete
from snapshot_io._formats.columnar.block_decoding import StoredBlock
from snapshot_io._formats.columnar.frames import BLOCK, FRAME_BYTES, INDEX, read_header, walk_frames
from snapshot_io._formats.columnar.shard_files import read_index
from snapshot_io._formats.listed_table import check_size
from snapshot_io._formats.salvaging import Findings, Gap, Salvageable
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._threads import run_ahead
from snapshot_io._types.columns import Chunk
from snapshot_io._types.schema import Schema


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
    if total is not None:
        blocks = {first: block for first, block in blocks.items() if first + block.num_elements <= total}
    return blocks, total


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


class UnlistedShards(Salvageable):
    """Shards that no manifest lists. Each summary is a schema and the user's metadata."""

    def __init__(self, storage: Storage, names: Sequence[str], summaries: list[tuple[Schema, str]]) -> None:
        self.storage = storage
        self.stated_length = None
        self._names = names
        with_fields = [summary for summary in summaries if summary[0].fields]
        schema, self.metadata_json = (with_fields or summaries)[-1]
        try:
            for other, _ in with_fields:
                schema = schema.joined(other, "A shard")
        except SpecError:
            raise UnsupportedError("The shards are those of different snapshots") from None
        self.outline = schema.admitted()

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        expected = None
        for name in self._names:
            folder, _, file = name.rpartition("/")
            number = int(file.partition(".")[0])
            if (folder, number) != expected and number:
                findings.report(Problem(f"A shard is missing before {self.storage.describe(name)}."))
                yield Gap(None)
            expected = folder, number + 1
            yield from salvage_shard(self.storage, name, None, self.outline, findings, threads)
