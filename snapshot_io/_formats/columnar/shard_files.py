"""The shards of an open snapshot as a reader gets at them: their indexes and dictionaries, and the bytes of a read.

A shard that the operating system can open is read in place. For any other, each step of a read lists its `Need`s, and
those of all its blocks are fetched in one call. Headers and small streams are kept, since later reads want them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from snapshot_io._base.caches import Cache
from snapshot_io._base.errors import Malformed, corrupt
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._columns.columns import TensorSpec, fixed_bytes
from snapshot_io._formats.columnar.dictionaries import Dictionary, FindDictionary, copies_of, read_dictionary
from snapshot_io._formats.columnar.shards import ShardIndex, index_range, read_index
from snapshot_io._formats.listed_table import ShardFault
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._storage.base import FileRange, InputFile, Loaded, Prefetched, Storage

# The next three are as gather.h has them. A small stream is fetched whole and kept.
ONCE, KEPT, DICTIONARY = range(3)
SMALL_STREAM_BYTES = 4 * KIB
# A small block is fetched whole for a quarter of its rows, and a small shard with its index.
SMALL_BLOCK_BYTES = SMALL_SHARD_BYTES = 64 * KIB
# Fetching this much more costs less than another round trip.
_ROUND_TRIP_BYTES = 2 * MIB
# A dictionary's frame doesn't say its size to the index. This holds any that we write.
_DICTIONARY_FRAME_BYTES = 33 * KIB
# Its table, or a decompressor for each of a few threads, comes with a dictionary.
_DICTIONARY_WEIGHT = 256 * KIB


class Need(NamedTuple):
    """Some bytes of a shard. A dictionary's `offset` is its id."""

    shard: int
    offset: int
    size: int
    kind: int


@dataclass(frozen=True)
class _OpenShard:
    """A shard's index, and the bytes from `offset` on that came with it."""

    index: ShardIndex
    offset: int
    data: memoryview


class ShardFiles:
    """The shards of one snapshot, which it names by their numbers."""

    def __init__(
        self, storage: Storage, shards: Sequence[Shard], specs: Sequence[TensorSpec], element_bytes: float
    ) -> None:
        self._storage = storage
        self._shards = shards
        self._files = [(shard.name, shard.stored_bytes) for shard in shards]
        self._column_bytes = list(map(fixed_bytes, specs))
        self._element_bytes = element_bytes
        self._opened: Cache[_OpenShard] = Cache()
        self._kept: Cache[bytes] = Cache()
        self._dictionaries: Cache[Dictionary] = Cache()

    def path(self, shard: int) -> str | None:
        """Where to read it in place, if anywhere."""
        return self._storage.local_path(self._files[shard][0])

    def open(self, shard: int) -> InputFile:
        return self._storage.open_listed(*self._files[shard])

    def forget(self, shard: int) -> None:
        self._opened.forget(shard)
        self._kept = Cache()

    def index(self, shard: int) -> ShardIndex:
        return opened.index if (opened := self._opened.get(shard)) else self.indexes([shard])[0]

    def indexes(self, shards: Sequence[int], with_headers: bool = False) -> list[ShardIndex]:
        """`with_headers` says that many of their blocks are about to be read."""
        found = {shard: self._opened.get(shard) for shard in shards}
        if unknown := [shard for shard, opened in found.items() if opened is None]:
            room = _ROUND_TRIP_BYTES // len(unknown) if with_headers else 0
            ranges = [FileRange(*self._files[shard], *self._first_range(shard, room)) for shard in unknown]
            for shard, wanted, data in zip(unknown, ranges, self._storage.read_ranges(ranges), strict=True):
                found[shard] = self._parse(shard, wanted.offset, data)
        return [opened.index for shard in shards if (opened := found[shard])]

    def _first_range(self, shard: int, room: int) -> tuple[int, int]:
        """The index. With it come the copies of the blocks' headers, or even all the shard, if that spares requests."""
        listed, is_fetched = self._shards[shard], self.path(shard) is None
        if is_fetched and listed.stored_bytes <= SMALL_SHARD_BYTES:
            return 0, listed.stored_bytes
        return index_range(listed, with_body=is_fetched and listed.index_body_bytes <= max(room, 16 * KIB))

    def _parse(self, shard: int, offset: int, data: Any) -> _OpenShard:
        listed = self._shards[shard]
        where = self._storage.describe(listed.name)
        try:
            index = read_index(Loaded(offset, data), listed, where)
        except Malformed as error:
            raise ShardFault(shard, corrupt(where, error.offset, error)) from None
        # A copy, since a buffer of the storage may be part of a larger one.
        extra = bytes(data) if offset < listed.index_offset or offset + len(data) > index.body_offset else b""
        weight = 2 * index.frame.header_bytes + 48 * index.num_blocks + 2 * KIB + len(extra)
        return self._opened.put(shard, _OpenShard(index, offset, memoryview(extra)), weight)

    def fetch(self, needs: Sequence[Sequence[int]], in_a_pass: Sequence[int] = ()) -> list[Any]:
        """The bytes of each Need. `in_a_pass` has the columns of the scan or epoch that they belong to, if any.

        A dictionary's bytes are only kept, for its finder.
        """
        pieces: list[Any] = [b""] * len(needs)
        lacking: dict[tuple[int, int, int], list[int]] = {}
        kept, to_keep = self._kept, set()
        for number, (shard, offset, size, kind) in enumerate(needs):
            if kind == DICTIONARY:
                if self._dictionaries.get(offset) or not (frame := self._frame_of(shard, offset)):
                    continue
                offset, size = frame
            opened = self._opened.get(shard)
            if opened and 0 <= (start := offset - opened.offset) <= len(opened.data) - size:
                pieces[number] = opened.data[start : start + size]
            elif (data := kept.get(key := (shard, offset, size))) is not None:
                pieces[number] = data
            else:
                lacking.setdefault(key, []).append(number)
                if kind != ONCE:
                    to_keep.add(key)
        ranges = [FileRange(*self._files[shard], offset, size) for shard, offset, size in lacking]
        fetched = self._storage.read_ranges(ranges, self._hold_most(in_a_pass)) if ranges else ()
        for key, data in zip(lacking, fetched, strict=True):
            if key in to_keep:
                kept.put(key, bytes(data), len(data))
            for number in lacking[key]:
                pieces[number] = data
        return pieces

    def _hold_most(self, columns: Sequence[int]) -> bool:
        """Whether they are known to be most of the data. Otherwise a cache must not fetch what lies around them."""
        own = [self._column_bytes[number] for number in columns]
        others = [self._column_bytes[number] for number in set(range(len(self._column_bytes))) - set(columns)]
        least = sum(filter(None, own)) if None in others else self._element_bytes - sum(filter(None, others))
        return bool(columns) and 2 * least >= self._element_bytes

    def _frame_of(self, shard: int, id: int) -> tuple[int, int] | None:
        """A range that holds a dictionary's first copy."""
        for offset in copies_of(self.index(shard).summary, id):
            if offset < (size := self._files[shard][1]):
                return offset, min(_DICTIONARY_FRAME_BYTES, size - offset)
        return None

    def finder(self, shard: int, index: ShardIndex) -> FindDictionary:
        # A copy of just this part lets the rest of the summary go.
        return partial(self._find, shard, ShardSummary(dictionaries=index.summary.dictionaries))

    def _find(self, shard: int, summary: ShardSummary, id: int) -> Dictionary:
        if (found := self._dictionaries.get(id)) is not None:
            return found
        with self.open(shard) as opened:
            file = Prefetched(opened)
            if self.path(shard) is None and (frame := self._frame_of(shard, id)):
                file.add(frame[0], self.fetch([Need(shard, *frame, KEPT)])[0])
            return self._dictionaries.put(id, read_dictionary(file, summary, id), _DICTIONARY_WEIGHT)
