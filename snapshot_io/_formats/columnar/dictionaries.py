"""Dictionaries, with which pages of a few KiB compress as well as large ones, and their training on a sample."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import KIB, MAX_PAGE_BYTES
from snapshot_io._codecs import zstd
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Column, estimated_bytes, flat_values
from snapshot_io._columns.dtypes import Array, DType
from snapshot_io._formats.columnar.frames import DICTIONARY, FRAME_BYTES, decode_frame, read_header
from snapshot_io._kernels import phrases
from snapshot_io._kernels.encoding import Encoding
from snapshot_io._kernels.phrases import spellings_of
from snapshot_io._proto.snapshot_pb2 import ShardSummary, Stream
from snapshot_io._storage.base import InputFile

PAGE_BYTES = 4 * KIB
IN_PHRASES = Encoding(Stream.PHRASES, PAGE_BYTES, width=1)
# At level 1, pages may be this much larger than zstd's usual ones, for a way that decodes much quicker.
WORTH_THE_SPEED = 1.5
_DICTIONARY_BYTES = 32 * KIB
_MIN_SAMPLE_BYTES = 128 * KIB
_MAX_SAMPLE_BYTES = 256 * KIB
# What a dictionary has to leave of the size of pages that it was not trained on.
_WORTHWHILE = 0.95
# A phrase gets a code if it comes once in so many bytes. For usual text, the codes then last to the sample's end.
_BYTES_PER_PHRASE = 26_000


class Dictionary:
    """A stored dictionary, to decode with. The streams that name it say whether it is for zstd or of phrases."""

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


def copies_of(summary: ShardSummary, id: int) -> list[int]:
    return [offset for entry in summary.dictionaries if entry.id == id for offset in entry.frame_offsets[:2]][:2]


def read_dictionary(file: InputFile, summary: ShardSummary, id: int) -> Dictionary:
    """From the first sound one of the copies that a shard's index lists."""
    offsets = copies_of(summary, id)
    for offset in offsets:
        try:
            frame = decode_frame(bytes(file.read(offset, FRAME_BYTES)) if offset < file.size() else b"")
            if frame.kind == DICTIONARY and id_of(stored := read_header(file, offset, frame)) == id:
                return dictionary_from(stored)
        except Malformed:
            continue
    raise no_dictionary(min(offsets, default=0))


class TrainedDictionary(NamedTuple):
    """A dictionary, ready to encode with: a zstd codec with the level that it is for, or a table of phrases."""

    id: int
    stored: bytes  # As one zstd frame.
    codec: zstd.Codec = zstd.PLAIN
    level: int = 1
    successors: "Array | None" = None


def _dictionary_of(content: bytes) -> TrainedDictionary:
    stored = bytes(zstd.PLAIN.compress_pages([content], 3)[0])
    return TrainedDictionary(id_of(stored), stored)


def unless_main_thread(lock: AbstractContextManager[bool]) -> AbstractContextManager[bool]:
    """For a lock that only saves repeated work. A signal could leave it held by the main thread, and others waiting."""
    return nullcontext(False) if threading.get_ident() == threading.main_thread().ident else lock


class DictionaryTrainer:
    """The trainer of a column's dictionaries, on a sample. The first encoder to want one trains it, and others wait."""

    def __init__(self, sample: bytes, level: int) -> None:
        self._pages = [sample[at : at + PAGE_BYTES] for at in range(0, len(sample), PAGE_BYTES)]
        self._level = level
        self._lock = threading.Lock()
        self._by_codec: dict[int, TrainedDictionary | None] = {}

    def dictionary(self, codec: int) -> TrainedDictionary | None:
        """For Stream.ZSTD or Stream.PHRASES. None if one wouldn't help."""
        with unless_main_thread(self._lock):
            if codec not in self._by_codec:
                is_zstd = codec == Stream.ZSTD
                self._by_codec[codec] = _for_zstd(self._pages, self._level) if is_zstd else _phrases_in(self._pages)
        return self._by_codec[codec]


def _for_zstd(all_pages: list[bytes], level: int) -> TrainedDictionary | None:
    held_out, pages = all_pages[::16], all_pages.copy()
    del pages[::16]
    trained = zstd.train_dictionary(pages, min(_DICTIONARY_BYTES, sum(map(len, all_pages)) // 8), level)
    if trained is None:
        return None
    dictionary = _dictionary_of(trained)
    usual, quick = (
        dictionary._replace(codec=zstd.Codec(trained).prepare_to_compress(own), level=own)
        for own in (level, min(level, zstd.MATCHES_ONLY))
    )
    size = _size_of(held_out, usual.codec, level)
    if size > _WORTHWHILE * _size_of(held_out, zstd.PLAIN, level):
        return None
    is_worth_it = level == 1 and _size_of(held_out, quick.codec, quick.level) <= WORTH_THE_SPEED * size
    return quick if is_worth_it else usual


def _size_of(pages: list[bytes], codec: zstd.Codec, level: int) -> int:
    return sum(map(len, codec.compress_pages(pages, level)))


def _phrases_in(pages: list[bytes]) -> TrainedDictionary | None:
    sample = b"".join(pages)
    content, successors = phrases.learn(sample, len(sample) // _BYTES_PER_PHRASE)
    return _dictionary_of(content)._replace(successors=successors) if content else None


def trainer_for(column: Column, dtype: DType, level: int) -> DictionaryTrainer | None:
    sample = _sample_of(column, dtype)
    return DictionaryTrainer(sample, level) if len(sample) >= _MIN_SAMPLE_BYTES else None


def _sample_of(column: Column, dtype: DType) -> bytes:
    """Some of the column's bytes, or none if it looks too small for a dictionary."""
    if (size := estimated_bytes(column)) < _MIN_SAMPLE_BYTES:
        return b""
    values = flat_values(column)
    if not dtypes.is_string(dtype):
        return values[: _MAX_SAMPLE_BYTES // values.itemsize].tobytes()
    # The starts of many strings teach more than a few whole ones. An odd stride sees both sides of a dialogue.
    longest = max(4 * PAGE_BYTES, _MAX_SAMPLE_BYTES // len(values))
    stride = max(1, min(size, longest * len(values)) // _MAX_SAMPLE_BYTES - 1) | 1
    sample = bytearray()
    for value in values[::stride]:
        start = value[:longest]
        sample += dtypes.encode_text(start) if isinstance(start, str) else start
        if len(sample) >= _MAX_SAMPLE_BYTES:
            break
    return bytes(sample[:_MAX_SAMPLE_BYTES])
