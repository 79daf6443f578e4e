"""Reading dictionaries, with which pages of a few KiB compress as well as large ones do without."""

import hashlib
from collections.abc import Callable
from functools import partial

from snapshot_io._codecs import zstd
from snapshot_io._errors import Malformed
from snapshot_io._formats.bounded_cache import BoundedCache
from snapshot_io._formats.columnar.frames import DICTIONARY, FRAME_BYTES, decode_frame, read_header
from snapshot_io._kernels.phrases import spellings_of
from snapshot_io._lazy import cached_property
from snapshot_io._limits import KIB, MAX_PAGE_BYTES, MIB
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._types.dtypes import Array

# Its table, or a decompressor for each of a few threads, comes with a dictionary.
_WEIGHT = 256 * KIB


class Dictionary:
    """The streams that name it say whether it is one for zstd or one of phrases."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    @cached_property
    def codec(self) -> zstd.Codec:
        return zstd.Codec(self._content)

    @cached_property
    def spellings(self) -> Array:
        return spellings_of(self._content)


# From an id to its dictionary. It raises Malformed if the shard has no sound copy of that.
FindDictionary = Callable[[int], Dictionary]


def id_of(stored: bytes) -> int:
    return int.from_bytes(hashlib.sha256(stored).digest()[:8], "little") or 1


def dictionary_from(stored: bytes) -> Dictionary:
    if not 0 < (size := zstd.stated_size(stored)) <= MAX_PAGE_BYTES:
        raise Malformed("a dictionary claims an impossible size")
    return Dictionary(bytes(zstd.PLAIN.decompress_pages([stored], [size])[0]))


def no_dictionary(offset: int = 0) -> Malformed:
    return Malformed("no sound copy is left of the dictionary that a block was compressed with", offset)


def read_dictionary(file: InputFile, summary: ShardSummary, id: int) -> Dictionary:
    """From the first sound one of the copies that a shard's index lists."""
    offsets = [offset for entry in summary.dictionaries if entry.id == id for offset in entry.frame_offsets[:2]][:2]
    for offset in offsets:
        try:
            frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)) if offset < file.size() else b"")
            if frame.kind == DICTIONARY and id_of(stored := read_header(file, offset, frame)) == id:
                return dictionary_from(stored)
        except Malformed:
            continue
    raise no_dictionary(min(offsets, default=0))


class StoredDictionaries:
    """The dictionaries of one snapshot's shards, each read when a page first needs it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._found: BoundedCache[Dictionary] = BoundedCache(32 * MIB)

    def finder(self, shard: Shard, summary: ShardSummary) -> FindDictionary:
        # A copy of just this part lets the rest of the summary go.
        listed = ShardSummary(dictionaries=summary.dictionaries)
        return partial(self._find, shard.name, shard.stored_bytes, listed)

    def _find(self, name: str, size: int, summary: ShardSummary, id: int) -> Dictionary:
        if (found := self._found.get(id)) is not None:
            return found
        with self._storage.open_listed(name, size) as file:
            return self._found.put(id, read_dictionary(file, summary, id), _WEIGHT)
