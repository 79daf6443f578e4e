"""Salvage of the intact elements of damaged TensorFlow files, and the test of whether a file belongs to its snapshot.

A record's checksums show that it is whole, not whose it is. Only the manifest's block checksums tie a file to its
snapshot, so the records of a block that fails its checksum need other evidence.
"""

import re
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import CorruptSnapshotError, IncompleteSnapshotError, Malformed, SnapshotError
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.round_robin import phases
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns.columns import Chunk, TensorSpec, is_fixed, join_chunks
from snapshot_io._columns.dtypes import Array
from snapshot_io._formats.table import Findings, Gap
from snapshot_io._formats.tensorflow.cursors import FileCursor, check_file_count, interleave
from snapshot_io._formats.tensorflow.decoding import RecordDecoder
from snapshot_io._formats.tensorflow.records import (
    HEADER_BYTES,
    TRAILER_BYTES,
    Framing,
    check_records,
    checksums_before_damage,
    header_is_intact,
    payload_is_intact,
    record_header,
)
from snapshot_io._formats.tensorflow.streams import DataFile, FileStream, SeekPoint, open_stream
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._storage.base import Storage

# A length from 1 to 2^32, its CRC, and the tag of a TensorProto's dtype.
_LIKE_A_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4}\x08)", re.DOTALL)
# What a decompressor was asked for is lost when it fails, so it is asked for little.
_READ_BYTES = 16 * KIB


class _Salvager:
    """A reader of one damaged file, which yields its intact elements and the gaps between them."""

    def __init__(self, stream: FileStream, decoder: RecordDecoder, findings: Findings, size: int) -> None:
        self._stream = stream
        self._decoder = decoder
        self._framing = decoder.framing
        self._findings = findings
        self._size = size
        self._data = b""  # It starts where an element does, except while `_find_next_element` runs.
        self._ended = False
        self._lost_bytes = False

    @property
    def _origin(self) -> int:
        return self._stream.plain_offset - len(self._data)

    def _hold(self, size: int) -> bool:
        """Read on until `size` bytes are held, and say whether they are."""
        pieces, held = [self._data], len(self._data)
        while held < size and not self._ended:
            try:
                pieces.append(self._stream.read(_READ_BYTES))
            except SnapshotError as error:
                self._findings.report(error)
                self._lost_bytes = True
                self._ended = not (self._framing.checksummed and self._stream.skip_damage())
            else:
                held += len(pieces[-1])
                self._ended = not len(pieces[-1])
        self._data = b"".join(pieces)
        return held >= size

    def _report(self, error: Malformed) -> None:
        self._findings.report(self._stream.located(error, self._origin))

    def _decode(self, bounds: Array) -> Chunk:
        return self._decoder.decode(self._data, bounds, range(len(self._decoder.outline.columns)))

    def items(self) -> Iterator[Chunk | Gap]:
        step, failures = self._framing.records_per_element, 0
        while self._hold(self._size) or self._data:
            bounds = self._framing.find_records(self._data)
            whole = (len(bounds) - 1) // step
            if intact := self._intact_start(bounds, whole):
                self._data, failures = self._data[bounds[intact.size * step] :], 0
                yield intact
                continue
            # Without checksums nothing marks a record's start, so one bad element is all that can be stepped over.
            failures += 1
            more = yield from self._deal_with_first_element(may_skip=self._framing.checksummed or failures == 1)
            if not more:
                yield Gap(None)
                return
        if self._lost_bytes:
            yield Gap(None)

    def _intact_start(self, bounds: Array, count: int) -> Chunk | None:
        step = self._framing.records_per_element
        while count:
            try:
                return self._decode(bounds[: count * step + 1])
            except Malformed as error:
                count = min(count - 1, max(0, int(bounds.searchsorted(error.offset, "right")) - 1) // step)
        return None

    def _deal_with_first_element(self, may_skip: bool) -> Generator[Chunk | Gap, None, bool]:
        """It is damaged, or not all here yet. The result says whether reading can go on."""
        bounds = [0]
        while len(bounds) <= self._framing.records_per_element:
            try:
                self._hold(bounds[-1] + HEADER_BYTES)
                end = self._framing.end_of_record(self._data, bounds[-1])
            except Malformed as error:
                self._report(error)
                if self._framing.checksummed and self._mend_header(bounds[-1]):
                    continue
                return self._framing.checksummed and (yield from self._find_next_element())
            if not (self._stream.can_hold(self._origin + end) and self._hold(end)):
                if not self._lost_bytes:
                    self._findings.report(self._stream.cut_off("an element"))
                return False
            bounds.append(end)
        try:
            item: Chunk | Gap = self._decode(np.array(bounds))
        except Malformed as error:
            self._report(error)
            self._hold(bounds[-1] + HEADER_BYTES)
            if self._framing.checksummed and self._lost_bytes:
                return (yield from self._find_next_element())
            if not may_skip:
                return False
            item = Gap(1)
        self._data = self._data[bounds[-1] :]
        yield item
        return True

    def _next_header(self, start: int, limit: int | None = None) -> int | None:
        """The next intact header from `start`. With no `limit` on the bytes to hold, those passed over are dropped."""
        while True:
            for match in _LIKE_A_HEADER.finditer(self._data, start):
                if header_is_intact(self._data, match.start()):
                    return match.start()
            start = max(start, len(self._data) - HEADER_BYTES)
            if self._ended or (limit is not None and len(self._data) > limit):
                return None
            if limit is None:
                self._data, start = self._data[start:], 0
            self._hold(2 * len(self._data) + self._size)

    def _mend_header(self, start: int) -> bool:
        """If only a header is damaged, the payload up to the next header still matches its own checksum."""
        stop = self._next_header(start + 1, limit=start + 256 * KIB * KIB) or len(self._data)
        length = stop - start - HEADER_BYTES - TRAILER_BYTES
        if length <= 0 or not payload_is_intact(self._data, start, stop):
            return False
        self._data = self._data[:start] + record_header(length) + self._data[start + HEADER_BYTES :]
        return True

    def _find_next_element(self) -> Generator[Gap, None, bool]:
        """Records don't say which component they are, so this goes on only where there is no doubt about it."""
        step, lost_from = self._framing.records_per_element, self._origin
        while True:
            if (start := self._next_header(1)) is None:
                return False
            self._data = self._data[start:]
            bounds = self._intact_records(2 * step - 1)
            if len(bounds) > step:
                break
        payloads = [self._data[a + HEADER_BYTES : b - TRAILER_BYTES] for a, b in pairwise(bounds)]
        firsts = [
            first
            for first in range(step)
            if all(self._decoder.could_be((n - first) % step, payload) for n, payload in enumerate(payloads))
        ]
        lost: int | None = None
        fields = self._decoder.outline.fields
        if not self._lost_bytes and all(
            isinstance(f, TensorSpec) and is_fixed(f.shape) and f.dtype.kind not in "SU" for f in fields
        ):
            # Elements of one size start at multiples of it, provided that no bytes were lost or added.
            stride = bounds[step]
            aligned = [
                first for first in firsts if first < len(bounds) and (self._origin + bounds[first]) % stride == 0
            ]
            if aligned and (len(firsts) == 1 or self._stream.is_whole_multiple_of(stride)):
                firsts, lost = aligned, (self._origin + bounds[aligned[0]] - lost_from) // stride
        if len(firsts) != 1 or firsts[0] >= len(bounds):
            return False
        self._data, self._lost_bytes = self._data[bounds[firsts[0]] :], self._lost_bytes and self._ended
        yield Gap(lost)
        return True

    def _intact_records(self, most: int) -> list[int]:
        bounds = [0]
        while len(bounds) <= most and self._hold(bounds[-1] + HEADER_BYTES):
            try:
                end = self._framing.end_of_record(self._data, bounds[-1])
            except Malformed:
                break
            if not self._hold(end) or not payload_is_intact(self._data, bounds[-1], end):
                break
            bounds.append(end)
        return bounds


def salvage_stream(stream: FileStream, decoder: RecordDecoder, findings: Findings, size: int) -> Iterator[Chunk | Gap]:
    """A file's intact elements and the gaps between them, `size` bytes or so at a time."""
    expected, found, unknown = stream.file.num_elements, 0, 0
    last: Chunk | Gap | None = None
    for item in _Salvager(stream, decoder, findings, size).items():
        if last is not None:
            yield last
        last, found, unknown = item, found + (item.size or 0), unknown + (item.size is None)
    if expected is not None and not unknown:
        try:
            check_file_count(stream, found)
        except SnapshotError as error:
            findings.report(error)
    if last is not None and last.size is None and unknown == 1 and expected is not None:
        last, unknown = None, 0
    if last is not None:
        yield last
    if expected is not None and not unknown and found < expected:
        yield Gap(expected - found)


class _SalvagedShard:
    """A shard's chunks and gaps, to be taken a few elements at a time. A gap of known size counts as its elements."""

    def __init__(self, items: Iterator[Chunk | Gap]) -> None:
        self._items = items
        self._head: Chunk | Gap = Gap(0)

    def ready(self, unsized_gaps: list[Gap]) -> int:
        """Move on to something that has elements, and count those. Gaps of unknown size on the way are set aside."""
        while not self._head.size:
            if (item := next(self._items, None)) is None:
                return 0
            if item.size is None:
                unsized_gaps.append(Gap(None))
            self._head = item
        return self._head.size

    def take(self, count: int) -> Chunk | Gap:
        head = self._head
        if isinstance(head, Chunk):
            self._head = head.cut(count, head.size)
            return head.cut(0, count)
        self._head = Gap((head.size or 0) - count)
        return Gap(count)


def in_turn(shards: Sequence[Iterator[Chunk | Gap]], findings: Findings) -> Iterator[Chunk | Gap]:
    """Deal the shards' elements back into one sequence."""
    unsized_gaps: list[Gap] = []

    def report_unsized_gaps() -> Iterator[Gap]:
        while unsized_gaps:
            findings.gaps_are_placed &= len(shards) == 1
            yield unsized_gaps.pop()

    for active, rounds in phases(map(_SalvagedShard, shards), lambda shard: shard.ready(unsized_gaps)):
        yield from report_unsized_gaps()
        taken = [shard.take(rounds) for shard in active]
        chunks = [item for item in taken if isinstance(item, Chunk)]
        if len(chunks) == len(taken):
            yield interleave(join_chunks(chunks), len(chunks))
        elif not chunks:
            yield Gap(rounds * len(taken))
        else:
            for row in range(rounds):
                yield from (item.cut(row, row + 1) if isinstance(item, Chunk) else Gap(1) for item in taken)
    yield from report_unsized_gaps()


class FoundShard:
    """The file of `size` bytes that lies where the manifest lists `shard`. `offsets` are its blocks' listed bounds."""

    def __init__(self, storage: Storage, shard: Shard, offsets: Sequence[int], compression: str, size: int) -> None:
        self._storage = storage
        self._shard = shard
        self._offsets = offsets
        self._compression = compression
        self._size = size

    def shift_of(self, block: int) -> int | None:
        """How far from its listed place a block lies intact, or None if it is nowhere."""
        return self._shifts[block]

    def owns_records_of(self, block: int) -> bool:
        """Whether the whole records in a block that fails its checksum can be taken for the snapshot's."""
        if self._holds_other_data:
            return False
        # Another version of the data may start with the same blocks, so those before a cut show nothing about it.
        if block < self._last_intact_block:
            return True
        if self._size != self._shard.stored_bytes:
            return False
        if self._last_intact_block >= 0:
            return True
        # Uncompressed shards of unrelated data often have one size. Compressed ones have it only by chance.
        if self._compression != "none":
            return True
        return self._shard.block_crc32c[block] in checksums_before_damage(self._stored(block, 0))

    def stream_of(self, block: int, num_elements: int | None = None) -> FileStream:
        start, stop = self._offsets[block : block + 2]
        file = DataFile(self._shard.name, min(stop, self._size), num_elements)
        compression = "raw" if self._compression in ("gzip", "zlib") else self._compression
        return open_stream(self._storage, file, compression, SeekPoint(0, start), seekable=True)

    def _stored(self, block: int, shift: int) -> bytes:
        start, stop = (offset + shift for offset in self._offsets[block : block + 2])
        if start < 0 or stop > self._size:
            return b""
        with self._storage.open(self._shard.name) as file:
            return bytes(file.read(start, stop - start))

    @cached_property
    def _shifts(self) -> list[int | None]:
        # Bytes that were lost or added in one place move all the later blocks by the same distance.
        candidates = dict.fromkeys([0, self._size - self._shard.stored_bytes])
        return [
            next((shift for shift in candidates if checksum(self._stored(block, shift)) == crc), None)
            for block, crc in enumerate(self._shard.block_crc32c)
        ]

    @cached_property
    def _last_intact_block(self) -> int:
        return max((block for block, shift in enumerate(self._shifts) if shift is not None), default=-1)

    @cached_property
    def _holds_other_data(self) -> bool:
        """Damage breaks records. If the file or a failing block has no broken one, it was written that way."""
        if _is_sound(open_stream(self._storage, DataFile(self._shard.name, self._size), self._compression)):
            return True
        failing = (block for block, shift in enumerate(self._shifts) if shift is None)
        return any(self._offsets[block + 1] <= self._size and _is_sound(self.stream_of(block)) for block in failing)


def _is_sound(stream: FileStream) -> bool:
    """Whether a stream is nothing but whole records, of whatever elements."""
    cursor = FileCursor(stream, Framing(checksummed=True, records_per_element=1))
    try:
        while True:
            cursor.fill(MIB)
            if (piece := cursor.take(2**62)) is None:
                return True
            check_records(piece.data, piece.bounds)
    except (Malformed, CorruptSnapshotError, IncompleteSnapshotError):
        return False
