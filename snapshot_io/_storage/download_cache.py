"""A local folder of bounded size in which the processes of one machine share what they download."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from snapshot_io._base.limits import KIB
from snapshot_io._kernels import crc32c
from snapshot_io._storage.base import FileRange, NoRangesError, SizeMismatch
from snapshot_io._storage.locks import FileLock, lock_file

if TYPE_CHECKING:
    from snapshot_io._storage.remote import RemoteStorage

_PIECE_BYTES = 256 * KIB
_PIECES_PER_LOCK = 16
_NUM_LOCKS = 64
_CHECKSUM_BYTES = 4
_PIECE_NAME = re.compile(r"[0-9a-f]{32}-\d+\.piece")


def _name_for(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]


def _remove(path: Path) -> bool:
    """False if the file stays, as it does on Windows while another process has it open."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


@functools.cache
def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """For a cache that lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="snapshot-io-", ignore_cleanup_errors=True)


class DownloadCache:
    """A cache of files as aligned pieces. Each has a checksum, so one that is torn or damaged is fetched again."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = Path(folder).expanduser().resolve()
        self.max_bytes = max_bytes
        self._folder.mkdir(parents=True, exist_ok=True)

    def read(self, key: str, file_size: int, offset: int, size: int, download: Callable[[int, int], bytes]) -> bytes:
        if not size:
            return b""
        name = _name_for(key)
        first, last = offset // _PIECE_BYTES, (offset + size - 1) // _PIECE_BYTES
        pieces: list[bytes] = []
        for group in range(first // _PIECES_PER_LOCK, last // _PIECES_PER_LOCK + 1):
            numbers = range(max(first, group * _PIECES_PER_LOCK), min(last + 1, (group + 1) * _PIECES_PER_LOCK))
            # Whoever holds the lock downloads, and the others then find the pieces here.
            with self._lock(f"download-{(int(name, 16) + group) % _NUM_LOCKS}"):
                pieces += self._pieces(name, numbers, file_size, download)
        start = offset - first * _PIECE_BYTES
        return b"".join(pieces)[start : start + size]

    def keep_whole(self, key: str, file: BinaryIO) -> None:
        name = _name_for(key)
        file.seek(0)
        with contextlib.suppress(OSError):
            for number, piece in enumerate(iter(lambda: file.read(_PIECE_BYTES), b"")):
                self._store(self._piece_path(name, number), piece)

    def _piece_path(self, name: str, number: int) -> Path:
        return self._folder / f"{name}-{number}.piece"

    def drop(self, *keys: str) -> None:
        """Forget files. A piece that was already wrong when it came has a checksum here that is right."""
        names = set(map(_name_for, keys))
        with contextlib.suppress(OSError), self._lock("space"):
            for path in self._folder.glob("*.piece"):
                if path.name.partition("-")[0] in names and not _remove(path):
                    # Windows lets a file that another process has open be emptied.
                    with contextlib.suppress(OSError):
                        path.write_bytes(b"")

    def _pieces(self, name: str, numbers: range, file_size: int, download: Callable[[int, int], bytes]) -> list[bytes]:
        paths = {number: self._piece_path(name, number) for number in numbers}
        sizes = {number: min(_PIECE_BYTES, file_size - number * _PIECE_BYTES) for number in numbers}
        pieces = {number: self._load(path, sizes[number]) for number, path in paths.items()}
        if absent := [number for number in numbers if not pieces[number]]:
            start = absent[0] * _PIECE_BYTES
            data = download(start, min((absent[-1] + 1) * _PIECE_BYTES, file_size) - start)
            for number in absent:
                pieces[number] = data[number * _PIECE_BYTES - start : (number + 1) * _PIECE_BYTES - start]
                # A full disk costs the sharing, not the read.
                with contextlib.suppress(OSError):
                    self._store(paths[number], pieces[number])
        return list(pieces.values())

    def _lock(self, name: str) -> FileLock:
        while True:
            try:
                lock = lock_file(str(self._folder / f".{name}.lock"), wait=True, create=True)
            except FileNotFoundError:
                # Whoever cleans up a disk may remove a cache at any time.
                self._folder.mkdir(parents=True, exist_ok=True)
            else:
                assert lock is not None
                return lock

    @staticmethod
    def _checksum(path: Path, piece: bytes) -> bytes:
        return crc32c(piece, crc32c(path.name.encode())).to_bytes(_CHECKSUM_BYTES, "little")

    def _load(self, path: Path, size: int) -> bytes:
        try:
            stored = path.read_bytes()
            os.utime(path)
        except OSError:
            return b""
        piece = stored[_CHECKSUM_BYTES:]
        if len(piece) == size and stored[:_CHECKSUM_BYTES] == self._checksum(path, piece):
            return piece
        _remove(path)
        return b""

    def _store(self, path: Path, piece: bytes) -> None:
        size = _CHECKSUM_BYTES + len(piece)
        if size > self.max_bytes:
            return
        tally = self._folder / ".bytes-used"
        with self._lock("space"):
            try:
                used = int(tally.read_text())
            except (OSError, ValueError):
                used = self.max_bytes
            if used + size > self.max_bytes:
                # Making room for many pieces at once keeps listings of the folder rare.
                used = self._shrink_to(min(self.max_bytes - size, self.max_bytes * 9 // 10))
            if used + size <= self.max_bytes:
                tally.write_text(str(used + size))
                path.write_bytes(self._checksum(path, piece) + piece)

    def _shrink_to(self, target: int) -> int:
        pieces = []
        for path in self._folder.iterdir():
            if _PIECE_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    pieces.append((path.stat(), path))
        used = sum(status.st_size for status, _ in pieces)
        for status, path in sorted(pieces, key=lambda piece: piece[0].st_mtime):
            if used <= target:
                break
            if _remove(path):
                used -= status.st_size
        return used


class CachedFiles:
    """The files of one version of a remote snapshot, which has `stored_bytes` in all, as a cache serves them."""

    def __init__(self, storage: "RemoteStorage", cache: DownloadCache, version: str, stored_bytes: int) -> None:
        self._storage = storage
        self._cache = cache
        self._version = version

    def _key(self, name: str) -> str:
        return f"{self._version} {self._storage.identity(name)}"

    def local_path(self, name: str) -> str | None:
        return None

    def forget(self, *names: str) -> None:
        self._cache.drop(*map(self._key, names))

    def read_ranges(self, ranges: Sequence[FileRange], in_a_pass: bool) -> Sequence[Any]:
        return [
            self._cache.read(self._key(name), whole, offset, size, functools.partial(self._download, name, whole))
            for name, whole, offset, size in ranges
        ]

    def _download(self, name: str, file_size: int, offset: int, size: int) -> Any:
        try:
            return self._storage.download_ranges([FileRange(name, file_size, offset, size)])[0]
        except NoRangesError:
            # Unless the cache holds all the files that are read at once, each read could download one anew.
            if file_size * self._storage.parallel_reads > self._cache.max_bytes:
                raise
        with tempfile.TemporaryFile() as whole:
            self._storage.download(name, whole)
            if whole.tell() != file_size:
                raise SizeMismatch
            self._cache.keep_whole(self._key(name), whole)
            whole.seek(offset)
            return whole.read(size)
