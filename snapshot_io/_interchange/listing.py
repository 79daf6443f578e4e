"""From a path, a pattern or a URL to the files that it stands for."""

import fnmatch
import os
import posixpath
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from snapshot_io._errors import IncompleteSnapshotError, SnapshotNotFoundError, UnclearSourceError
from snapshot_io._interchange.source_file import PipedFile, SourceFile
from snapshot_io._storage.base import Entry, Storage
from snapshot_io._storage.locate import PathLike, local_path_of, storage_at
from snapshot_io._store.runs import is_litter

STANDARD_INPUT = "-"
_WILDCARD = re.compile(r"[*?]|\[.+\]")


class Listing(NamedTuple):
    """`how` is "file", "folder" or "pattern". Hidden files are left out, unless one was named itself."""

    name: str
    how: str
    files: list[SourceFile]


def natural_key(path: str) -> list[Any]:
    """Sorts part-2 before part-10, and a folder's files together."""
    parts = [re.split(r"([0-9]+)", part) for part in path.split("/")]
    return [([int(piece) if n % 2 else piece for n, piece in enumerate(part)], part) for part in parts]


def list_sources(sources: Iterable[PathLike], storage_options: dict[str, Any] | None, target: Storage) -> list[Listing]:
    return [list_source(source, storage_options, target) for source in sources]


def list_source(source: PathLike, storage_options: dict[str, Any] | None, target: Storage) -> Listing:
    """A name is a pattern only if nothing has that very name. The target is passed over, should it lie inside."""
    if isinstance(source, str) and source == STANDARD_INPUT:
        return Listing("standard input", "file", [PipedFile(sys.stdin.buffer, "standard input")])
    storage, path = storage_at(source, storage_options), local_path_of(source)
    if (file := _remote_file(storage) if path is None else _local_file(path)) is not None:
        return Listing(file.name, "file", [file])
    if entries := _entries(storage, ""):
        return Listing(storage.root, "folder", list(_walk(storage, "", entries, target, (storage.root,))))
    if (split := _split_remote_pattern(storage) if path is None else _split_local_pattern(path)) is None:
        raise SnapshotNotFoundError(f"There is nothing to convert at {storage.root}: it is empty or doesn't exist.")
    files = list({file.path: file for file in _matches(*split, "", target)}.values())
    if not files:
        raise SnapshotNotFoundError(f"There is nothing to convert at {storage.root}: no file has or matches that name.")
    return Listing(storage.root, "pattern", files)


def _local_file(path: str) -> SourceFile | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return None
    if not stat.S_ISREG(status.st_mode):
        return PipedFile(open(path, "rb"), path, owns_pipe=True)
    # A link keeps its own name and neighbours: in a download cache it leads to a file that is named by a hash.
    folder, name = os.path.split(path)
    return SourceFile(storage_at(folder or "."), name, name, Entry(False, status.st_size, status.st_mtime))


def _remote_file(storage: Storage) -> SourceFile | None:
    if (above := storage.parent()) is None or (entry := storage.file_entry("")) is None:
        return None
    return SourceFile(storage, "", above[1], entry)


def _entries(storage: Storage, folder: str) -> dict[str, Entry]:
    entries = storage.list(folder)
    if (path := storage.local_path(folder)) is not None and os.path.isdir(path):
        for name in os.listdir(path):
            if name not in entries and not is_litter(name) and os.path.islink(link := os.path.join(path, name)):
                raise IncompleteSnapshotError(
                    f"{link} is a link to a file that is missing. Fetch it, or remove the link."
                )
    return entries


def _walk(
    storage: Storage, folder: str, entries: dict[str, Entry], target: Storage, above: tuple[str, ...]
) -> Iterator[SourceFile]:
    for name in sorted(entries, key=natural_key):
        if not is_litter(name):
            yield from _files_at(storage, posixpath.join(folder, name), entries[name], target, above)


def _files_at(
    storage: Storage, key: str, entry: Entry, target: Storage, above: tuple[str, ...]
) -> Iterator[SourceFile]:
    if not entry.is_folder:
        yield SourceFile(storage, key, key, entry)
    elif (root := storage.child(key).root) in above:
        raise UnclearSourceError(f"{storage.describe(key)} is a link to a folder that holds it. Remove the link.")
    elif root != target.root:
        yield from _walk(storage, key, _entries(storage, key), target, (*above, root))


def _split_local_pattern(path: str) -> tuple[Storage, list[str]] | None:
    """The last folder that has to be taken as it is written, and the parts after it."""
    parts: list[str] = []
    while _WILDCARD.search(path) and not os.path.isdir(path):
        path, name = os.path.split(path.rstrip("/" + os.sep))
        parts.insert(0, name)
    return (storage_at(path or "."), parts) if parts else None


def _split_remote_pattern(storage: Storage) -> tuple[Storage, list[str]] | None:
    found, parts = None, list[str]()
    while (above := storage.parent()) is not None:
        storage, parts = above[0], [above[1], *parts]
        if _WILDCARD.search(parts[0]):
            found = storage, parts
    return found


def _matches(storage: Storage, parts: list[str], folder: str, target: Storage) -> Iterator[SourceFile]:
    entries, (part, *rest) = _entries(storage, folder), parts
    if part == "**" and rest:
        below = _walk(storage, folder, entries, target, (storage.child(folder).root,))
        depth = len(folder.split("/")) if folder else 0
        yield from (file for file in below if _fits(file.path.split("/")[depth:], parts))
        return
    if part in entries:
        names = [part]
    else:
        names = [name for name in entries if fnmatch.fnmatchcase(name, part) and not is_litter(name)]
    for name in sorted(names, key=natural_key):
        key = posixpath.join(folder, name)
        if not rest:
            yield from _files_at(storage, key, entries[name], target, (storage.root,))
        elif entries[name].is_folder:
            yield from _matches(storage, rest, key, target)


def _fits(names: list[str], parts: list[str]) -> bool:
    """Whether a path, or a folder on it, fits a pattern."""
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return _fits(names, parts[1:]) or _fits(names[1:], parts)
    return fnmatch.fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:])
