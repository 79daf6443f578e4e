"""A local folder of bounded size in which the processes of one machine share what they download.

Each remote file has one sparse copy: its bytes at their own offsets, and then a table with a checksum for each page. A
page counts only if it fits its checksum. So readers take no lock, nothing is synced, and a killed writer, a power cut
or a removed file costs only a download. Locks merely spare downloads and keep the bound.

A take fetches the pages that it needs. A pass fetches whole chunks, since it will want the rest of them. That would
multiply its downloads if chunks were evicted before their use, so a reader never evicts what has been used since it was
opened. Once there is no other room, it fetches only what it needs, and keeps none of it.
"""

import contextlib
import errno
import functools
import hashlib
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.threads import raise_if_cancelled
from snapshot_io._kernels import crc32c
from snapshot_io._storage.base import FileRange, NoRangesError, SizeMismatch, by_file
from snapshot_io._storage.locks import FileLock, lock_file
from snapshot_io._storage.system import system

if TYPE_CHECKING:
    from snapshot_io._storage.remote import RemoteStorage

_PAGE_BYTES = KIB  # Larger ones would multiply the downloads of a take of small elements.
_DISK_BLOCK_BYTES = 4 * KIB
_CHUNK_BYTES = 2 * MIB
_BATCH_BYTES = 16 * MIB  # Of chunks, for one thread at a time.
_CHECKSUM = np.dtype("<u4")
_TABLE_REACH_BYTES = 32 * MIB  # One read of a table serves the ranges in so much of its file.
# Earlier releases kept numbered pieces.
_EVICTABLE = re.compile(r"[0-9a-f]{32}(\.download|-\d+\.piece)")
_IN_USE_SECONDS = 3600
_FULL_SECONDS = 60  # How long a cache that had no room is taken to have none.
_POLL_SECONDS = 0.002
_LONGEST_LOCK_SECONDS = 60  # After that, its holder is taken to be stopped.
_DISK_IS_FULL = (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC))
# Without ranges, the cache must hold all the files that are read at once, or each read could download one anew.
_WHOLE_FILES_TO_HOLD = 8

_Run = tuple[int, Any]  # The offset of a page, and the bytes from there to the end of a page or of the file.


@functools.cache
def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """For a cache that lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="snapshot-io-", ignore_cleanup_errors=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _pages(size: int) -> int:
    return -(-size // _PAGE_BYTES)


def _aligned(one: FileRange, unit: int) -> FileRange:
    start, stop = one.offset // unit * unit, -(-(one.offset + one.size) // unit) * unit
    return FileRange(one.name, one.file_size, start, min(stop, one.file_size) - start)


def _checksums(offset: int, data: Any) -> bytes:
    """The table's entries for a run. None is 0, which stands for an absent page."""
    view, starts = memoryview(data), enumerate(range(0, len(data), _PAGE_BYTES), offset // _PAGE_BYTES)
    # A page is too short to release the GIL for.
    return np.array([crc32c(view[at : at + _PAGE_BYTES], page, False) or 1 for page, at in starts], _CHECKSUM).tobytes()


def _remove(path: Path) -> bool:
    """False if the file stays, as it does on Windows while another process has it open."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _mark_used(path: Path | str) -> None:
    with contextlib.suppress(OSError):
        # The file system's own clock may lag behind the one that `open` was timed by.
        os.utime(path, ns=(time.time_ns(),) * 2)


def _room_taken(status: os.stat_result) -> int:
    return status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size


class _Copy:
    """The sparse local copy of one remote file."""

    def __init__(self, path: Path, file_size: int) -> None:
        self.path = path
        self._file_size = file_size
        self._table_offset = _pages(file_size) * _PAGE_BYTES
        self.length = self._entry_offset(self._table_offset)

    @classmethod
    def is_whole(cls, path: Path) -> bool:
        try:
            size = path.stat().st_size // (_PAGE_BYTES + _CHECKSUM.itemsize) * _PAGE_BYTES
        except OSError:
            return False
        copy, starts = cls(path, size), range(0, size, _TABLE_REACH_BYTES)
        return size > 0 and not any(copy.absent(start, min(_TABLE_REACH_BYTES, size - start)) for start in starts)

    def _entry_offset(self, offset: int) -> int:
        return self._table_offset + offset // _PAGE_BYTES * _CHECKSUM.itemsize

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        descriptor = system.open_to_read(str(self.path), briefly=True)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _table(self, descriptor: int, start: int, stop: int) -> "np.ndarray[Any, Any]":
        size = _pages(stop - start) * _CHECKSUM.itemsize
        return np.frombuffer(system.read_at(descriptor, size, self._entry_offset(start)).ljust(size, b"\0"), _CHECKSUM)

    def absent(self, offset: int, size: int) -> tuple[int, int] | None:
        """The offset and size from the first to the last of these pages that the table lacks."""
        try:
            with self._opened() as descriptor:
                pages = np.flatnonzero(self._table(descriptor, offset, offset + size) == 0)
        except OSError:
            return offset, size
        if not len(pages):
            return None
        start, stop = int(pages[0]) * _PAGE_BYTES, min(size, (int(pages[-1]) + 1) * _PAGE_BYTES)
        return offset + start, stop - start

    def read(self, spans: Sequence[FileRange]) -> list[bytes | None]:
        """The bytes of each span of pages, or None if one of them is absent or damaged."""
        found: list[bytes | None] = [None] * len(spans)
        start, stop = min(span.offset for span in spans), max(span.offset + span.size for span in spans)
        with contextlib.suppress(OSError), self._opened() as descriptor:
            table = self._table(descriptor, start, stop)
            for number, (_, _, offset, size) in enumerate(spans):
                entries = table[(offset - start) // _PAGE_BYTES : _pages(offset - start + size)]
                if entries.all():
                    data = system.read_at(descriptor, size, offset)
                    found[number] = data if _checksums(offset, data) == entries.tobytes() else None
            _mark_used(self.path)
        return found

    def write(self, runs: Sequence[_Run], checksums: Sequence[bytes]) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) != self.length:
                file.truncate(0)
                file.truncate(self.length)
            for (offset, data), entries in zip(runs, checksums, strict=True):
                file.seek(offset)
                file.write(data)
                file.seek(self._entry_offset(offset))
                file.write(entries)
        _mark_used(self.path)


class DownloadCache:
    """The folder of copies, with its locks and its bound."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = Path(folder).expanduser().resolve()
        self.max_bytes = max_bytes
        self._tally = self._folder / ".bytes-used"  # Never less than is used, so that listings are rare.
        self._opened_at = time.time()
        self._full_at = 0.0
        self._folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: str) -> Path:
        return self._folder / f"{_digest(key)}.download"

    @contextlib.contextmanager
    def locked(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Yield whether the caller may go ahead. A lock's file goes with it, so a forked child can't keep it."""
        try:
            lock = self._lock(self._folder / f".{name}.lock", wait)
            may_go_ahead = lock is not None
        except OSError as error:
            if error.errno not in _DISK_IS_FULL:
                raise
            self._full_at, lock, may_go_ahead = time.time(), None, True
        try:
            yield may_go_ahead
        finally:
            if lock is not None:
                lock.release_and_remove()

    def _lock(self, path: Path, wait: bool) -> FileLock | None:
        while True:
            try:
                if (lock := lock_file(str(path), create=True)) is not None or not wait:
                    return lock
                if abs(time.time() - path.stat().st_mtime) > _LONGEST_LOCK_SECONDS:
                    _remove(path)
                raise_if_cancelled()
                time.sleep(_POLL_SECONDS)
            except FileNotFoundError:
                # Whoever cleans up a disk may remove a cache at any time.
                self._folder.mkdir(parents=True, exist_ok=True)

    @property
    def is_full(self) -> bool:
        return abs(time.time() - self._full_at) < _FULL_SECONDS

    def has_room(self, runs: Sequence[tuple[_Copy, int]]) -> bool:
        """Whether runs of these sizes would be kept."""
        with self.locked("space"), contextlib.suppress(OSError):
            cost = sum(self._costs(runs))
            return not self.is_full and self._make_room(cost, False) + cost <= self.max_bytes
        return False

    def keep(self, copy: _Copy, runs: Sequence[_Run], at_any_cost: bool = False) -> None:
        """Store as many of the runs as there is room for. `at_any_cost` evicts even what is in use."""
        if self.is_full and not at_any_cost:
            return
        checksums = [_checksums(*run) for run in runs]
        with self.locked("space"):
            try:
                costs = self._costs([(copy, len(data)) for _, data in runs])
                totals = self._make_room(sum(costs), at_any_cost) + np.cumsum(costs)
                if count := int((totals <= self.max_bytes).sum()):
                    self._tally.write_text(str(totals[count - 1]))
                    copy.write(runs[:count], checksums[:count])
                if count == len(runs):
                    return
            except FileNotFoundError:
                return
            except OSError:
                pass  # A full disk costs the sharing, not the read.
        self._full_at = time.time()

    @cached_property
    def _has_sparse_files(self) -> bool:
        with tempfile.TemporaryFile(dir=self._folder) as probe:
            probe.truncate(MIB)
            return _room_taken(os.fstat(probe.fileno())) < MIB

    def _costs(self, runs: Sequence[tuple[_Copy, int]]) -> list[int]:
        """The most room that each run could take."""
        if self._has_sparse_files:
            # Its bytes and its part of the table may each begin and end in the middle of a block.
            return [size + _pages(size) * _CHECKSUM.itemsize + 4 * _DISK_BLOCK_BYTES for _, size in runs]
        new = {copy.path: copy.length for copy, _ in runs if not (copy.path.exists() and copy.path.stat().st_size)}
        return [new.pop(copy.path, 0) for copy, _ in runs]

    def _make_room(self, cost: int, at_any_cost: bool) -> int:
        """Evict the least recently used files if need be, and return the room that the rest take."""
        with contextlib.suppress(OSError, ValueError):
            if (used := int(self._tally.read_text())) + cost <= self.max_bytes:
                return used
        files = []
        for path in self._folder.iterdir():
            if _EVICTABLE.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    files.append((path.stat(), path))
        used = sum(_room_taken(status) for status, _ in files)
        in_use_from = max(self._opened_at, time.time() - _IN_USE_SECONDS)
        # Making more room than is needed keeps listings rare.
        target = used if used + cost <= self.max_bytes else min(self.max_bytes - cost, self.max_bytes * 9 // 10)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime):
            if used <= target or (status.st_mtime >= in_use_from and not at_any_cost):
                break
            if _remove(path):
                used -= _room_taken(status)
        self._tally.write_text(str(used))
        return used


class CachedFiles:
    """The files of one version of a remote snapshot, which has `stored_bytes` in all, as a cache serves them."""

    def __init__(self, storage: "RemoteStorage", cache: DownloadCache, version: str, stored_bytes: int) -> None:
        self._storage = storage
        self._cache = cache
        self._version = version
        self._stored_bytes = stored_bytes
        self._whole: dict[str, str] = {}  # The paths of the files that were whole, and have lacked nothing since.

    def _path(self, name: str) -> Path:
        return self._cache.path(f"{self._version} {self._storage.identity(name)}")

    def _copy(self, one: FileRange) -> _Copy:
        return _Copy(self._path(one.name), one.file_size)

    def local_path(self, name: str) -> str | None:
        """A file that starts with the whole remote one. It may vanish, and its reader must check what it reads."""
        # Only TensorFlow's own snapshots have no known size, and they may have no checksums either.
        if self._stored_bytes and name not in self._whole and _Copy.is_whole(copy := self._path(name)):
            self._whole[name] = str(copy)
        if (path := self._whole.get(name)) is None or not os.path.exists(path):
            return None
        _mark_used(path)
        return path

    def forget(self, *names: str) -> None:
        """A page that was already wrong when it came has a checksum here that is right."""
        for path in map(self._path, names):
            if not _remove(path):
                # Windows lets a file that another process has open be emptied.
                with contextlib.suppress(OSError):
                    path.write_bytes(b"")

    def read_ranges(self, ranges: Sequence[FileRange], in_a_pass: bool) -> Sequence[Any]:
        spans = {one: _aligned(one, _PAGE_BYTES) for one in ranges if one.size}
        found: dict[FileRange, Any] = {one: b"" for one in ranges if not one.size}
        lacking = self._load(dict.fromkeys(spans.values()), found)
        try:
            if lacking and in_a_pass and self._stored_bytes <= self._cache.max_bytes and not self._cache.is_full:
                self._fill(lacking)
                lacking = self._load(lacking, found)
            if lacking and not self._cache.is_full:
                # Ranks often want the very same at the same time, such as a shard's index.
                with self._cache.locked(_digest(f"{self._path(lacking[0].name).name} {lacking}")):
                    lacking = self._load(lacking, found)
                    found.update(zip(lacking, self._fetch(lacking), strict=True))
            elif lacking:
                wanted = [one for one, span in spans.items() if span not in found]
                found.update(zip(wanted, self._storage.download_ranges(wanted), strict=True))
        except NoRangesError:
            if max(span.file_size for span in lacking) * _WHOLE_FILES_TO_HOLD > self._cache.max_bytes:
                raise
            for numbers in by_file(lacking).values():
                self._fetch_whole([lacking[number] for number in numbers], found)
        return [
            found[one] if one in found else memoryview(found[spans[one]])[one.offset - spans[one].offset :][: one.size]
            for one in ranges
        ]

    def _load(self, spans: Iterable[FileRange], found: dict[FileRange, Any]) -> list[FileRange]:
        """Add to `found` the spans that are in the cache, and return the others."""
        groups: dict[tuple[str, int, int], list[FileRange]] = {}
        for span in spans:
            groups.setdefault((span.name, span.file_size, span.offset // _TABLE_REACH_BYTES), []).append(span)
        for group in groups.values():
            copied = zip(group, self._copy(group[0]).read(group), strict=True)
            found.update((span, data) for span, data in copied if data is not None)
        lacking = [span for group in groups.values() for span in group if span not in found]
        for span in lacking:
            self._whole.pop(span.name, None)
        return lacking

    def _fetch(self, spans: Sequence[FileRange]) -> Sequence[Any]:
        pieces = self._storage.download_ranges(spans) if spans else []
        for numbers in by_file(spans).values():
            self._cache.keep(self._copy(spans[numbers[0]]), [(spans[n].offset, pieces[n]) for n in numbers])
        return pieces

    def _fill(self, spans: Sequence[FileRange]) -> None:
        """Have the chunks around the spans in the cache, by our downloads or those of others, while there is room."""
        chunks = {
            _aligned(FileRange(name, file_size, start, 1), _CHUNK_BYTES)
            for name, file_size, offset, size in spans
            for start in range(offset // _CHUNK_BYTES * _CHUNK_BYTES, offset + size, _CHUNK_BYTES)
        }
        waiting = deque((chunk, False) for chunk in sorted(chunks))
        while waiting:
            with contextlib.ExitStack() as claims:
                batch = self._claim(waiting, claims)
                if batch and not self._cache.has_room([(self._copy(span), span.size) for span in batch]):
                    return
                self._fetch(batch)

    def _claim(self, waiting: deque[tuple[FileRange, bool]], claims: contextlib.ExitStack) -> list[FileRange]:
        """Lock the next chunks that nobody else is fetching, and return what they lack. The others go to the back."""
        batch: list[FileRange] = []
        for _ in range(len(waiting)):
            chunk, was_busy = waiting.popleft()
            copy = self._copy(chunk)
            with contextlib.ExitStack() as claim:
                # Nobody waits for a chunk while holding one, so there is no deadlock.
                lock = self._cache.locked(f"{copy.path.stem}-{chunk.offset}", wait=was_busy and not batch)
                if not claim.enter_context(lock):
                    waiting.append((chunk, True))
                elif absent := copy.absent(chunk.offset, chunk.size):
                    batch.append(FileRange(chunk.name, chunk.file_size, *absent))
                    claims.push(claim.pop_all())
            if len(batch) * _CHUNK_BYTES >= _BATCH_BYTES:
                break
        return batch

    def _fetch_whole(self, spans: Sequence[FileRange], found: dict[FileRange, Any]) -> None:
        """Add spans of one file to `found`, from a server that can only send all of it."""
        copy = self._copy(spans[0])
        with self._cache.locked(copy.path.stem), tempfile.TemporaryFile() as whole:
            if not self._load(spans, found):
                return
            self._storage.download(spans[0].name, whole)
            if whole.tell() != spans[0].file_size:
                raise SizeMismatch(spans[0].name)
            whole.seek(0)
            for offset in range(0, spans[0].file_size, _BATCH_BYTES):
                self._cache.keep(copy, [(offset, whole.read(_BATCH_BYTES))], at_any_cost=True)
            for span in spans:
                whole.seek(span.offset)
                found[span] = whole.read(span.size)
