"""Storage: the few calls that a place to keep snapshots has to offer, and the files that it opens."""

import bisect
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from snapshot_io._base.errors import SnapshotError, SnapshotExistsError
from snapshot_io._base.limits import KIB

# Wide enough for the headers between two blocks, and narrow enough to leave out a column that isn't wanted.
_MERGE_GAP = 4 * KIB


class WriterBusyError(SnapshotExistsError):
    """The error for a path that another writer holds for now."""


class SizeMismatch(Exception):
    """The sign that a file has another size than the listed one. It is given the file's name."""


class NoRangesError(OSError):
    """The error for a server that can only send whole files."""


class FileChanged(Exception):
    """The sign that a swap found the file changed by someone else."""

    def __init__(self, may_still_land: bool = False) -> None:
        # Whether a request that carried our data went unanswered, and so may yet replace theirs.
        self.may_still_land = may_still_land


class Entry(NamedTuple):
    """A file or a folder in a listing."""

    is_folder: bool
    size: int
    modified: float


class FileRange(NamedTuple):
    """Some bytes of a file whose size a manifest or a listing has given."""

    name: str
    file_size: int
    offset: int
    size: int


class Upload(NamedTuple):
    """The parts of a file that a store keeps, and charges for, until they are joined or the upload is aborted."""

    name: str
    size: int
    modified: float
    abort: Callable[[], None]


class InputFile(ABC):
    """A file that is open for reading at any offset."""

    __slots__ = ()

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, offset: int, size: int) -> Any:
        """A bytes-like object, shorter than `size` only where the file ends."""

    def read_many(self, ranges: list[tuple[int, int]]) -> list[Any]:
        return [self.read(offset, size) for offset, size in ranges]

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> "InputFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class OutputFile(ABC):
    """A new file, which is written from start to end."""

    @abstractmethod
    def write(self, pieces: Iterable[Any]) -> None: ...

    def sync_early(self) -> None:  # noqa: B027
        """A hint that another thread may start on the work of `finish`."""

    def park(self) -> None:  # noqa: B027
        """A hint to hold no file handle until the next call."""

    @abstractmethod
    def finish(self) -> None:
        """Close the file, once it and its name would survive a power cut."""

    @abstractmethod
    def discard(self) -> None:
        """Close the file in whatever state it is, without raising."""


class Storage(ABC):
    """A folder. Names are relative to it and use `/`; the empty name is the folder itself."""

    root: str  # Like `describe`, it holds no secret of a URL, so it can be shown but can't always be opened.
    # How to keep the storage busy: the reads to have under way, and the bytes that are worth one task.
    parallel_reads = 1
    task_bytes = 1 << 20
    can_lock = False
    requests_can_land_late = False  # Whether a change that has raised may still happen afterwards.

    def describe(self, name: str = "") -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    @abstractmethod
    def at(self, root: str) -> "Storage":
        """The same kind of storage at another path or URL."""

    def child(self, name: str) -> "Storage":
        return self.at(self.describe(name))

    def parent(self) -> "tuple[Storage, str] | None":
        """The folder above, and this one's name in it."""
        above, name = os.path.split(self.root)
        return (self.at(above), name) if name else None

    @abstractmethod
    def open(self, name: str) -> InputFile:
        """If the file is missing, this or the first read raises IncompleteSnapshotError."""

    def open_listed(self, name: str, size: int) -> InputFile:
        """Like `open`, but where asking costs a request the size is taken on trust. A read may raise SizeMismatch."""
        return self.open(name)

    def open_to_stream(self, name: str, size: int) -> InputFile:
        """Like `open_listed`, for one reader whose reads mostly follow each other."""
        return self.open_listed(name, size)

    def read_ranges(self, ranges: Sequence[FileRange], in_a_pass: bool = False) -> Sequence[Any]:
        """A bytes-like object for each range, shorter only where its file ends. It may raise SizeMismatch.

        The ranges may lie in any files, come in any order and overlap. Close ones are joined, and many are read at
        once. `in_a_pass` says that they belong to a scan or an epoch, which goes on to read the rest of the files.
        """
        pieces: list[Any] = [b""] * len(ranges)
        for (name, file_size), numbers in by_file(ranges).items():
            with self.open_listed(name, file_size) as file:
                if file.size() != file_size:
                    raise SizeMismatch(name)
                fetched = Prefetched(file, (ranges[number][2:] for number in numbers))
                for number in numbers:
                    pieces[number] = fetched.read(*ranges[number][2:])
        return pieces

    def local_path(self, name: str) -> str | None:
        """The path by which the operating system opens a file, if reading it there is all that `open` does."""
        return None

    def forget(self, *names: str) -> bool:
        """Drop what is kept of files that look damaged, and say whether reading them again could give other bytes."""
        return False

    @contextmanager
    def forgetting_on_damage(self, names: Iterable[str]) -> Iterator[None]:
        damage = SnapshotError  # An unfinished iterator may be closed at exit, when this module has been emptied.
        try:
            yield
        except damage:
            self.forget(*names)
            raise

    @abstractmethod
    def read_small(self, name: str, limit: int) -> bytes | None:
        """A whole file, or None if there is none. Of a longer file, only `limit` bytes."""

    @abstractmethod
    def list(self, name: str = "") -> dict[str, Entry]:
        """What a folder holds; nothing if there is no such folder."""

    @abstractmethod
    def is_file(self, name: str = "") -> bool: ...

    def file_entry(self, name: str) -> Entry | None:
        """None if there is no such file. Where the store doesn't tell when it was modified, that is now."""
        if not self.is_file(name):
            return None
        with self.open(name) as file:
            return Entry(False, file.size(), time.time())

    def download(self, name: str, target: BinaryIO) -> None:
        """Fetch a whole file in one request. It is for a storage whose reads raise NoRangesError."""
        raise NotImplementedError

    @abstractmethod
    def create(self, name: str) -> OutputFile: ...

    @abstractmethod
    def create_whole(self, overwrite: bool) -> OutputFile:
        """The root itself, as a file that appears in one step with `finish`. That may raise FileExistsError."""

    @abstractmethod
    def publish(self, files: dict[str, bytes]) -> None:
        """Put files in place, each atomically and durably, in order. Only those of a history have several writers."""

    @abstractmethod
    def swap(self, name: str, expected: bytes | None, data: bytes, beside: dict[str, bytes]) -> None:
        """Replace a file if it still holds `expected`, or with None if there is none. Otherwise raise FileChanged.

        A storage that can keep other writers out meanwhile puts the files `beside` in place with it.
        """

    def check_can_swap(self) -> None:  # noqa: B027
        """Raise UnsupportedError if `swap` would refuse to replace a file, as nothing keeps two writers apart."""

    def unfinished_uploads(self, prefix: str) -> Sequence[Upload]:
        """Those that writers have left of the files whose names start so. No listing shows them."""
        return ()

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file if it is there."""

    def remove_if_empty(self, name: str) -> None:  # noqa: B027
        """Remove a folder that holds nothing."""

    def lock(self) -> Callable[[], None]:
        """Keep other writers out until the result is called, or raise WriterBusyError."""
        return lambda: None

    def is_locked(self) -> bool:
        return False

    def lease(self, name: str) -> object:
        """Mark a file as in use for as long as the result lives."""
        return None

    def hold(self, name: str, number: int) -> object:
        """Mark a file as in use under some number, for as long as the result lives. None if that can't be done."""
        return None

    def is_held(self, name: str, number: int) -> bool:
        return False

    def secrets(self) -> object:
        """What to pickle with this storage so that it has access wherever it is loaded. It holds them in the clear."""
        return None

    def for_version(self, fingerprint: str, stored_bytes: int = 0) -> "Storage":
        """The storage to read one version of a snapshot through. A cache tells versions apart by the fingerprint."""
        return self


def remove_files(storage: Storage, names: Iterable[str]) -> None:
    """Remove the files, and then those of their folders that are left empty."""
    folders = set()
    for name in names:
        storage.remove(name)
        while name := name.rpartition("/")[0]:
            folders.add(name)
    for folder in sorted(folders, key=len, reverse=True):
        storage.remove_if_empty(folder)


def partial_name() -> str:
    """For a file that is still being written. It is hidden, so that readers of its folder pass it over."""
    return f".{os.urandom(6).hex()}.partial"


def stays_inside(name: str) -> bool:
    """Whether a name from stored metadata is a plain relative path."""
    parts = name.split("/")
    return len(name) < 1024 and all(
        part.strip(". ") and len(part.encode()) < 256 and not set(part) & set("\\:\0") for part in parts
    )


def by_file(ranges: Sequence[FileRange]) -> dict[tuple[str, int], list[int]]:
    """For the name and size of each file, the numbers of its ranges."""
    files: dict[tuple[str, int], list[int]] = {}
    for number, one in enumerate(ranges):
        files.setdefault(one[:2], []).append(number)
    return files


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ascending ranges (offset, size) that cover these, with the close ones joined."""
    spans: list[list[int]] = []
    for offset, size in sorted(ranges):
        if spans and offset <= spans[-1][1] + _MERGE_GAP:
            spans[-1][1] = max(spans[-1][1], offset + size)
        elif size:
            spans.append([offset, offset + size])
    return [(start, stop - start) for start, stop in spans]


class Prefetched(InputFile):
    """A file whose ranges (offset, size) that are about to be read are already in memory."""

    def __init__(self, file: InputFile, ranges: Iterable[tuple[int, int]] = ()) -> None:
        spans = merged(ranges)
        self._file = file
        self._offsets = [offset for offset, _ in spans]
        self._fetched = [memoryview(data) for data in file.read_many(spans)] if spans else []

    def add(self, offset: int, data: Any) -> None:
        if not self.holds(offset, len(data)):
            place = bisect.bisect_right(self._offsets, offset)
            self._offsets.insert(place, offset)
            self._fetched.insert(place, memoryview(data))

    def holds(self, offset: int, size: int) -> bool:
        span = bisect.bisect_right(self._offsets, offset) - 1
        return span >= 0 and offset + size <= self._offsets[span] + len(self._fetched[span])

    def size(self) -> int:
        return self._file.size()

    def read(self, offset: int, size: int) -> Any:
        span = bisect.bisect_right(self._offsets, offset) - 1
        if span >= 0 and (start := offset - self._offsets[span]) + size <= len(self._fetched[span]):
            return self._fetched[span][start : start + size]
        return self._file.read(offset, size)


class Loaded(InputFile):
    """A stretch of a file, held in memory. Nothing outside it may be read."""

    def __init__(self, offset: int, data: Any) -> None:
        self._offset = offset
        self._data = memoryview(data)

    def size(self) -> int:
        return self._offset + len(self._data)

    def read(self, offset: int, size: int) -> Any:
        return self._data[offset - self._offset : offset - self._offset + size]
