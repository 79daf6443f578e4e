"""The listing of the files that a path, a pattern or a URL stands for."""

import fnmatch
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, SnapshotNotFoundError
from snapshot_io._catalog.metadata import METADATA_NAME
from snapshot_io._catalog.runs import is_litter
from snapshot_io._interchange.source_file import PipedFile, SourceFile, key_in
from snapshot_io._storage.base import Entry, Storage
from snapshot_io._storage.locate import PathLike, local_path_of, storage_at

_STANDARD_INPUT = "-"
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")
_TABLE_MARKS = {"_delta_log": "Delta", ".hoodie": "Hudi", ".hoodie_partition_metadata": "Hudi"}
_LEVELS_ABOVE = 3


class Listing(NamedTuple):
    """The files of one source.

    `how` is "file", "folder" or "pattern". Hidden files are left out, unless one was named itself.
    """

    name: str
    how: str
    files: list[SourceFile]
    # From the folder where the paths start upwards: the folder that holds each one, and its name there.
    above: Sequence[tuple[Storage, str]] = ()


def natural_key(path: str) -> list[Any]:
    """Sorts part-2 before part-10, and a folder's files together."""
    parts = [re.split(r"([0-9]+)", part) for part in path.split("/")]
    return [([int(piece) if n % 2 else piece for n, piece in enumerate(part)], part) for part in parts]


def list_sources(sources: Iterable[PathLike], storage_options: dict[str, Any] | None, target: Storage) -> list[Listing]:
    """A name is a pattern only if nothing has that very name. The target is passed over, should it lie inside."""
    return [listing for source in sources for listing in _listings(source, storage_options, target)]


def _listings(source: PathLike, storage_options: dict[str, Any] | None, target: Storage) -> list[Listing]:
    """Braces stand for a list, as in a shell. Each of its names must be there, except in such as *.{jpg,png}."""
    try:
        return [_listing(source, storage_options, target)]
    except SnapshotNotFoundError:
        if (braces := _BRACES.search(name := os.fsdecode(source))) is None:
            raise
    listings, missing = [], []
    for part in _parts_in(braces):
        try:
            listings += _listings(name[: braces.start()] + part + name[braces.end() :], storage_options, target)
        except SnapshotNotFoundError as error:
            if braces[3] is None or "*" not in name.rpartition("/")[2] or "/" in name[braces.end() :]:
                raise
            missing.append(error)
    if not listings:
        raise missing[0]
    return listings


def _parts_in(braces: re.Match[str]) -> Iterable[str]:
    first, last, words = braces.groups()
    if words is not None:
        return list(words.split(","))
    width = max(len(first), len(last)) if any(end != str(int(end)) for end in (first, last)) else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


def _listing(source: PathLike, storage_options: dict[str, Any] | None, target: Storage) -> Listing:
    if isinstance(source, str) and source == _STANDARD_INPUT:
        return Listing("standard input", "file", [PipedFile(sys.stdin.buffer, "standard input")])
    storage, path = storage_at(source, storage_options), local_path_of(source)
    if (file := _remote_file(storage) if path is None else _local_file(path)) is not None:
        return Listing(file.name, "file", [file])
    if entries := _entries(storage, ""):
        files = list(_walk(storage, "", entries, target, (storage.root,)))
        return Listing(storage.root, "folder", files, _folders_above(storage, path))
    if (split := _split_remote_pattern(storage) if path is None else _split_local_pattern(path)) is None:
        raise SnapshotNotFoundError(f"There is nothing to convert at {storage.root}: it is empty or doesn't exist.")
    files = list({file.name: file for file in _matches(*split, "", target)}.values())
    if not files:
        raise SnapshotNotFoundError(f"There is nothing to convert at {storage.root}: no file has or matches that name.")
    start = path and os.path.normpath(os.path.join(path, *[os.pardir] * len(split[1])))
    return Listing(storage.root, "pattern", files, _folders_above(split[0], start))


def _folders_above(storage: Storage, path: str | None) -> list[tuple[Storage, str]]:
    """A local folder that is a link has the name and the neighbours of the link."""
    folders = [(storage, "")]
    for _ in range(_LEVELS_ABOVE):
        if path is not None:
            path, name = os.path.split(os.path.abspath(path))
            above = (storage_at(path), name) if name else None
        else:
            above = folders[-1][0].parent()
        if above is None:
            break
        folders.append(above)
    return folders[1:]


def files_in(storage: Storage) -> list[SourceFile]:
    return list(_walk(storage, "", _entries(storage, ""), storage, (storage.root,)))


def without_snapshots(files: Sequence[SourceFile]) -> list[SourceFile]:
    """An earlier import may have been put beside its source."""
    folders = tuple(file.path.removesuffix(METADATA_NAME) for file in files if file.base_name == METADATA_NAME)
    return [file for file in files if not file.path.startswith(folders)]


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


def table_with_history(name: str, kind: str) -> ValueError:
    what = f"{name} holds the files of a table in {kind}'s format, which may have rows that were changed or deleted."
    return ValueError(Problem(what, "Read it with that format's library, and pass the table to `write`."))


def _entries(storage: Storage, folder: str) -> dict[str, Entry]:
    entries = storage.list(folder)
    for name in entries:
        if (kind := _TABLE_MARKS.get(name.removesuffix(".parquet"))) is not None:
            raise table_with_history(storage.describe(folder), kind)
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
    for name in _in_order(entries):
        if not is_litter(name.lstrip("/")):
            yield from _files_at(storage, key_in(folder, name), entries[name], target, above)


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: natural_key(name.lstrip("/")))


def _files_at(
    storage: Storage, key: str, entry: Entry, target: Storage, above: tuple[str, ...]
) -> Iterator[SourceFile]:
    if not entry.is_folder:
        yield SourceFile(storage, key, "/".join(_names_in(key)), entry)
    elif (root := storage.child(key).root) in above:
        raise ValueError(Problem(f"{storage.describe(key)} is a link to a folder that holds it.", "Remove the link."))
    elif root != target.root:
        yield from _walk(storage, key, _entries(storage, key), target, (*above, root))


def _names_in(key: str) -> list[str]:
    return list(filter(None, key.split("/")))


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
        depth = len(_names_in(folder))
        yield from (file for file in below if _fits(file.path.split("/")[depth:], parts))
        return
    names = [name for name in entries if name.lstrip("/") == part] or [
        name for name in entries if fnmatch.fnmatchcase(own := name.lstrip("/"), part) and not is_litter(own)
    ]
    for name in _in_order(names):
        key = key_in(folder, name)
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
