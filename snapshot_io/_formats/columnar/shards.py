"""A shard file apart from its blocks: its index, its schemas, and whether it is finished."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.errors import (
    CorruptSnapshotError,
    IncompleteSnapshotError,
    Malformed,
    SnapshotError,
    UnsupportedError,
    corrupt,
)
from snapshot_io._base.limits import MAX_BLOCK_BYTES, MAX_BLOCK_ELEMENTS, MAX_METADATA_BYTES, MIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.metadata import (
    COLUMNAR_FEATURES,
    NewerFormatError,
    check_changeable,
    check_user_metadata,
    elements_of,
)
from snapshot_io._codecs import wire
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.columnar.frames import (
    BLOCK,
    BLOCK_1001,
    FRAME_BYTES,
    INDEX,
    START,
    Frame,
    decode_frame,
    is_1001,
    parse_summary,
    read_header,
    schema_text,
    walk_frames,
)
from snapshot_io._formats.listed_table import check_size
from snapshot_io._formats.table import Findings
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary, SnapshotTensorMetadata
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import InputFile, Prefetched, Storage

_COPY_BYTES = 8 * MIB


class BlockPlace(NamedTuple):
    """A block's number of elements, and the byte range of its record in the shard."""

    num_elements: int
    record_offset: int
    record_bytes: int


class ShardIndex(ABC):
    """The index of a shard's blocks, which it names by their numbers within the shard."""

    def __init__(self, summary: ShardSummary, offset: int, frame: Frame, counts: list[int]) -> None:
        if min(counts, default=1) < 1 or max(counts, default=1) > MAX_BLOCK_ELEMENTS:
            raise Malformed(f"its index lists a block of no elements, or of over {MAX_BLOCK_ELEMENTS}")
        self.summary = summary
        self.frame = frame
        self.num_blocks = len(counts)
        self.starts = offsets_of(counts)  # Each block's first element, and then the number of elements.
        self.start_list = self.starts.data  # Indexing a memoryview gives plain ints.
        self.body_offset = offset + FRAME_BYTES + frame.header_bytes

    @abstractmethod
    def place(self, block: int) -> BlockPlace: ...

    @abstractmethod
    def end_of_blocks(self) -> int:
        """The offset that no block reaches past."""

    @abstractmethod
    def raw_bytes(self, blocks: Array) -> Array:
        """About the sizes of some blocks after decompression."""

    @abstractmethod
    def header_ranges(self, blocks: Iterable[int]) -> list[tuple[int, int]]:
        """The offsets and sizes that `header` reads for these blocks."""

    @abstractmethod
    def header(self, file: InputFile, block: int) -> bytes:
        """The copy of a block's header, checked."""

    @abstractmethod
    def entries(self) -> Array:
        """For each block, as uint64: its place, and then the offset, size and checksum of one of its two headers."""

    def read_body(self, file: InputFile) -> bytes:
        """All the copies that lie apart from the index's own header, checked."""
        body = bytes(file.read(self.body_offset, self.frame.body_bytes))
        if len(body) != self.frame.body_bytes or checksum(body) != self.frame.body_crc32c:
            raise Malformed("the checksum of the copies of its blocks' headers is wrong", self.body_offset)
        return body


class _Index1001(ShardIndex):
    """An index of version 1001. The headers' copies are inside the summary, and only they have the blocks' sizes."""

    def __init__(self, summary: ShardSummary, offset: int, frame: Frame) -> None:
        super().__init__(summary, offset, frame, [block.num_elements for block in summary.blocks])

    def end_of_blocks(self) -> int:
        return max((block.record_offset + block.record_bytes for block in self.summary.blocks), default=0)

    def place(self, block: int) -> BlockPlace:
        entry = self.summary.blocks[block]
        return BlockPlace(entry.num_elements, entry.record_offset, entry.record_bytes)

    def raw_bytes(self, blocks: Array) -> Array:
        return np.array([self._raw_bytes_of(block) for block in blocks.tolist()], float)

    def _raw_bytes_of(self, block: int) -> int:
        try:
            header = wire.parse(SnapshotTensorMetadata, self.summary.blocks[block].tensor_metadata)
        except Malformed:
            return 0  # A read of the block reports it.
        return max(0, sum(tensor.tensor_size_bytes for tensor in header.tensor_metadata))

    def header_ranges(self, blocks: Iterable[int]) -> list[tuple[int, int]]:
        return []

    def header(self, file: InputFile, block: int) -> bytes:
        return self.summary.blocks[block].tensor_metadata

    def entries(self) -> Array:
        rows = []
        for number, block in enumerate(self.summary.blocks):
            header = block.tensor_metadata
            # A forged offset leads to bytes with another checksum.
            header_offset = max(0, block.record_offset - len(header))
            rows.append([*self.place(number), header_offset, len(header), checksum(header)])
        return np.array(rows, np.uint64).reshape(-1, 6)


class _Index1002(ShardIndex):
    """An index of version 1002. The summary has a small directory, and the headers' copies fill the frame's body."""

    def __init__(self, summary: ShardSummary, offset: int, frame: Frame) -> None:
        self._directory = directory = summary.directory
        counts, header_bytes = list(directory.num_elements), list(directory.header_bytes)
        super().__init__(summary, offset, frame, counts)
        lists = (directory.record_offset, directory.record_bytes, directory.raw_bytes, directory.header_crc32c)
        if {len(header_bytes), *map(len, lists)} != {len(counts)} or sum(header_bytes) != frame.body_bytes:
            raise Malformed("the lists in its index don't agree")
        if frame.body_bytes > MAX_METADATA_BYTES or max(directory.raw_bytes, default=0) > MAX_BLOCK_BYTES:
            raise Malformed("its index claims a size over the limit")
        self._raw_bytes = np.array(list(directory.raw_bytes), float)
        self._header_offsets = (offsets_of(header_bytes) + self.body_offset).data

    def end_of_blocks(self) -> int:
        return max(map(add, self._directory.record_offset, self._directory.record_bytes), default=0)

    def place(self, block: int) -> BlockPlace:
        directory = self._directory
        return BlockPlace(directory.num_elements[block], directory.record_offset[block], directory.record_bytes[block])

    def raw_bytes(self, blocks: Array) -> Array:
        return self._raw_bytes.take(blocks)

    def header_ranges(self, blocks: Iterable[int]) -> list[tuple[int, int]]:
        offsets = self._header_offsets
        return [(offsets[block], offsets[block + 1] - offsets[block]) for block in blocks]

    def header(self, file: InputFile, block: int) -> bytes:
        ((offset, size),) = self.header_ranges([block])
        header = bytes(file.read(offset, size))
        if len(header) != size or checksum(header) != self._directory.header_crc32c[block]:
            raise Malformed("the checksum of the copy of a block's header is wrong", offset)
        return header

    def entries(self) -> Array:
        directory = self._directory
        places = (directory.num_elements, directory.record_offset, directory.record_bytes)
        headers = (self._header_offsets[:-1], directory.header_bytes, directory.header_crc32c)
        return np.array([list(column) for column in (*places, *headers)], np.uint64).T


def index_from(summary: ShardSummary, offset: int, frame: Frame) -> ShardIndex:
    return _Index1001(summary, offset, frame) if is_1001(summary) else _Index1002(summary, offset, frame)


def index_range(shard: Shard, with_body: bool) -> tuple[int, int]:
    """The offset and size of a listed shard's index."""
    size = shard.stored_bytes - shard.index_offset - (0 if with_body else shard.index_body_bytes)
    return shard.index_offset, min(max(0, size), MAX_METADATA_BYTES)


def read_index(file: InputFile, shard: Shard, where: str) -> ShardIndex:
    """The index of a listed shard, without its body."""
    offset = shard.index_offset
    try:
        file = Prefetched(file, [index_range(shard, with_body=False)])
        frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)))
        listed = (INDEX, shard.token, shard.index_crc32c, shard.index_body_bytes)
        if (frame.kind, frame.token, frame.header_crc32c, frame.body_bytes) != listed:
            raise Malformed("it is not the file that the snapshot lists under this name")
        index = index_from(parse_summary(read_header(file, offset, frame), where), offset, frame)
        has_other_cuts = shard.block_elements and np.diff(index.starts).tolist() != list(shard.block_elements)
        if has_other_cuts or index.starts[-1] != elements_of(shard):
            raise Malformed("its index lists other blocks than the snapshot does")
        if index.end_of_blocks() > offset:
            raise Malformed("its index lists a block past the end of the file")
    except Malformed as error:
        raise Malformed(str(error), error.offset or offset) from None
    return index


@dataclass
class ShardDescription:
    """The facts that the intact frames of a shard give, for a snapshot that has no metadata."""

    schemas: dict[str, Schema] = field(default_factory=dict)  # By their JSON. Their join fits every block.
    metadata_json: str | None = None
    has_elements: bool = False
    is_1001: bool = True
    summary: ShardSummary | None = None


def describe(storage: Storage, name: str) -> ShardDescription:
    found, where = ShardDescription(), storage.describe(name)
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


def _learn(found: ShardDescription, frame: Frame, header: bytes, where: str) -> None:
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
        features=[name for name in index.summary.features.to_read if name not in COLUMNAR_FEATURES],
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


def check_shards(storage: Storage, shards: Iterable[Shard], findings: Findings) -> None:
    """Check all the bytes of shards whose elements aren't wanted."""
    for shard in shards:
        try:
            deque(checked_bytes(storage, shard), maxlen=0)
        except SnapshotError as error:
            findings.report(error)


def _checked_body(file: InputFile, frame: Frame, end: int) -> Iterator[Any]:
    crc = 0
    for start in range(end - frame.body_bytes, end, _COPY_BYTES):
        piece = file.read(start, min(_COPY_BYTES, end - start))
        crc = checksum(piece, crc)
        yield piece
    if crc != frame.body_crc32c:
        raise Malformed(f"{'the index' if frame.kind == INDEX else 'a block'}'s checksum is wrong")
