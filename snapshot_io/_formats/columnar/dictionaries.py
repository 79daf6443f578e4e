"""zstd dictionaries, with which pages of a few KiB compress as well as large ones do without."""

import hashlib
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from snapshot_io._codecs import zstd
from snapshot_io._errors import Malformed
from snapshot_io._formats.bounded_cache import BoundedCache
from snapshot_io._formats.columnar.frames import DICTIONARY, FRAME_BYTES, decode_frame, read_header
from snapshot_io._limits import KIB, MAX_PAGE_BYTES, MIB
from snapshot_io._proto.snapshot_pb2 import Shard, ShardSummary
from snapshot_io._storage.base import InputFile, Storage
from snapshot_io._types import dtypes
from snapshot_io._types.columns import Column, estimated_bytes, flat_values
from snapshot_io._types.dtypes import DType

# From an id to its dictionary. It raises Malformed if the shard has no sound copy of that.
FindDictionary = Callable[[int], zstd.Codec]

PAGE_BYTES = 4 * KIB
_DICTIONARY_BYTES = 32 * KIB
_MIN_SAMPLE_BYTES = 128 * KIB
_MAX_SAMPLE_BYTES = 256 * KIB
# What a dictionary has to leave of the size of pages that it was not trained on.
_WORTHWHILE = 0.95
# At level 1, pages may be this much larger for decoding 1.6 times as fast.
_WORTH_THE_SPEED = 1.5
# A decompressor for each of a few threads comes with a dictionary.
_WEIGHT = 256 * KIB


class Dictionary(NamedTuple):
    id: int
    stored: bytes  # As one zstd frame.
    codec: zstd.Codec
    level: int  # The one that its codec compresses at.


def id_of(stored: bytes) -> int:
    return int.from_bytes(hashlib.sha256(stored).digest()[:8], "little") or 1


def codec_from(stored: bytes) -> zstd.Codec:
    if not 0 < (size := zstd.stated_size(stored)) <= MAX_PAGE_BYTES:
        raise Malformed("a dictionary claims an impossible size")
    return zstd.Codec(bytes(zstd.PLAIN.decompress_pages([stored], [size])[0]))


def no_dictionary(offset: int = 0) -> Malformed:
    return Malformed("no sound copy is left of the dictionary that a block was compressed with", offset)


def read_dictionary(file: InputFile, summary: ShardSummary, id: int) -> zstd.Codec:
    """From the first sound one of the copies that a shard's index lists."""
    offsets = [offset for entry in summary.dictionaries if entry.id == id for offset in entry.frame_offsets[:2]][:2]
    for offset in offsets:
        try:
            frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)) if offset < file.size() else b"")
            if frame.kind == DICTIONARY and id_of(stored := read_header(file, offset, frame)) == id:
                return codec_from(stored)
        except Malformed:
            continue
    raise no_dictionary(min(offsets, default=0))


class StoredDictionaries:
    """The dictionaries of one snapshot's shards, each read when a page first needs it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._codecs: BoundedCache[zstd.Codec] = BoundedCache(32 * MIB)

    def finder(self, shard: Shard, summary: ShardSummary) -> FindDictionary:
        # A copy of just this part lets the rest of the summary go.
        listed = ShardSummary(dictionaries=summary.dictionaries)
        return partial(self._find, shard.name, shard.stored_bytes, listed)

    def _find(self, name: str, size: int, summary: ShardSummary, id: int) -> zstd.Codec:
        if (codec := self._codecs.get(id)) is not None:
            return codec
        with self._storage.open_listed(name, size) as file:
            return self._codecs.put(id, read_dictionary(file, summary, id), _WEIGHT)


class Lesson:
    """A sample of a column. The first encoder to want a dictionary trains it, and any other waits for that."""

    def __init__(self, sample: bytes, level: int) -> None:
        self._sample = sample
        self._level = level
        self._lock = threading.Lock()
        self._dictionary: Dictionary | None = None

    def dictionary(self) -> Dictionary | None:
        """None if one wouldn't help."""
        with self._lock:
            if self._sample:
                self._dictionary, self._sample = self._trained(), b""
        return self._dictionary

    def _trained(self) -> Dictionary | None:
        sample, level = self._sample, self._level
        pages = [sample[at : at + PAGE_BYTES] for at in range(0, len(sample), PAGE_BYTES)]
        held_out = pages[::16]
        del pages[::16]
        trained = zstd.train_dictionary(pages, min(_DICTIONARY_BYTES, len(sample) // 8), level)
        if trained is None:
            return None
        stored = bytes(zstd.PLAIN.compress_pages([trained], 3)[0])
        usual, quick = (
            Dictionary(id_of(stored), stored, zstd.Codec(trained).prepare_to_compress(own), own)
            for own in (level, min(level, zstd.MATCHES_ONLY))
        )
        size = _size_of(held_out, usual.codec, level)
        if size > _WORTHWHILE * _size_of(held_out, zstd.PLAIN, level):
            return None
        is_worth_it = level == 1 and _size_of(held_out, quick.codec, quick.level) <= _WORTH_THE_SPEED * size
        return quick if is_worth_it else usual


def _size_of(pages: list[bytes], codec: zstd.Codec, level: int) -> int:
    return sum(map(len, codec.compress_pages(pages, level)))


def lesson_from(column: Column, dtype: DType, level: int) -> Lesson | None:
    sample = _sample_of(column, dtype)
    return Lesson(sample, level) if len(sample) >= _MIN_SAMPLE_BYTES else None


def _sample_of(column: Column, dtype: DType) -> bytes:
    """The column's first bytes, or none if it looks too small for a dictionary."""
    if estimated_bytes(column) < _MIN_SAMPLE_BYTES:
        return b""
    values = flat_values(column)
    if not dtypes.is_string(dtype):
        return values[: _MAX_SAMPLE_BYTES // values.itemsize].tobytes()
    sample = bytearray()
    for value in values:
        start = value[:_MAX_SAMPLE_BYTES]
        sample += dtypes.encode_text(start) if isinstance(start, str) else start
        if len(sample) >= _MAX_SAMPLE_BYTES:
            break
    return bytes(sample[:_MAX_SAMPLE_BYTES])
