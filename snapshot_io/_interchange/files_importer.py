"""The importer that makes each file an element, with a label from its folder and fields from a table beside it.

The classes are always those of all the splits, also when one is imported. So a label means the same in every split.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, refuse_lfs_pointer
from snapshot_io._base.limits import MAX_IMPORTED_FILE_BYTES
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.discovery import ending_of, kind_by_name
from snapshot_io._catalog.runs import is_litter
from snapshot_io._columns.batches import rows_of
from snapshot_io._columns.columns import TensorSpec
from snapshot_io._interchange.importer import (
    Elements,
    FileColumns,
    Importer,
    ImportRequest,
    Pieces,
    Section,
    SourceBatch,
)
from snapshot_io._interchange.json_survey import JsonSurvey
from snapshot_io._interchange.jsonl_importer import JsonFile
from snapshot_io._interchange.listing import Listing, files_in, without_snapshots
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._interchange.source_file import SourceFile, from_common_folder, read_whole
from snapshot_io._interchange.splits import ALL, SourceSplit, Splits
from snapshot_io._schema.field_type import type_of
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._schema.kinds.nullable import NullableSpec
from snapshot_io._storage.base import Storage

# Folders that sort files by what they are for, or only keep down their number.
_NO_CLASS = re.compile(
    r"(.*[-_ ])?(images|imgs|labels|masks|annotations?|captions|transcripts)|jpegimages|image|img|label|audios?|wavs?"
    r"|videos|texts|depth|rgb|gt|ground_?truth|inputs?|targets?|meta(data)?"
    r"|(part|shard|batch|chunk|fold|images)[-_ ]?[0-9]+",
    re.IGNORECASE,
)
_NAMES = ("metadata.jsonl", "metadata.jsonl.gz", "metadata.csv")
_FILE_NAME = "file_name"
_OWN_FIELDS = ("path", "data")
_PIECE_FILES = 256


class ClassLabels(NamedTuple):
    """The names of the classes, and each file's label. Both are empty if there are no classes."""

    names: list[str]
    labels: list[int | None]


def classes_of(paths: Sequence[str], splits: Sequence[SourceSplit | None], count: int) -> ClassLabels:
    """With the labels of the first `count` paths. The others are those of other splits."""
    groups: dict[str | None, dict[int, str]] = defaultdict(dict)
    for number, (path, split) in enumerate(zip(paths, splits, strict=True)):
        groups[split and split.name][number] = _without_split(path, split)
    classes: dict[int, str | None] = {}
    for files in groups.values():
        classes.update(zip(files, _class_of_each(list(files.values())), strict=True))
    # A split's only folder may be a class, or just hold the files, as in test/images. The other splits tell which.
    known = set(classes.values())
    for files in groups.values():
        if not any(classes[number] for number in files):
            for number, path in files.items():
                classes[number] = next((name for name in path.split("/")[:-1] if name in known), None)
    own = [classes[number] for number in range(count)]
    if not any(own):
        return ClassLabels([], [])
    names = sorted(filter(None, known))
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    return ClassLabels(names, list(map(numbers.get, own)))


def _without_split(path: str, split: SourceSplit | None) -> str:
    if split is None or not split.folder:
        return path
    return split.folder[: split.folder.rfind("/", 0, -1) + 1] + path[len(split.folder) :]


def _class_of_each(paths: Sequence[str]) -> list[str | None]:
    """By the first level with several folders that can be classes, if at least half the files lie in them."""
    is_media = [kind_by_name(path.rpartition("/")[2]) == "media" for path in paths]
    is_of_media = 10 * sum(is_media) >= len(paths)
    level = 0
    while True:
        folders = [_folder_at(path, level) for path in paths]
        if not paths or 2 * folders.count(None) > len(paths):
            return [None] * len(paths)
        # Beside folders of images, one without any has their notes or labels.
        names = {folder for folder, has in zip(folders, is_media, strict=True) if folder and (has or not is_of_media)}
        if _are_classes(names):
            return [folder if folder in names else None for folder in folders]
        level += 1


def _are_classes(names: Collection[str]) -> bool:
    """One name among many is not enough, since a class may be called "masks" too."""
    others = [name for name in names if _NO_CLASS.fullmatch(name) or "=" in name[1:]]
    are_splits = Splits([f"{name}/" for name in names], has_classes=True).are_several
    return len(names) > 1 and 2 * len(others) < len(names) and not are_splits


def _folder_at(path: str, level: int) -> str | None:
    parts = path.split("/", level + 1)
    return parts[level] if len(parts) > level + 1 else None


def files_of_sibling_splits(listing: Listing) -> list[SourceFile]:
    """For a source such as data/train or data/train/images, those in the same place of the splits beside it."""
    files: list[SourceFile] = []
    own = {file.path.partition("/")[0] for file in listing.files if "/" in file.path}
    inner: list[str] = []
    for parent, name in listing.above if own else ():
        places = {
            other: parent.child("/".join([other, *(other if part == name else part for part in inner)]))
            for other in (_folders_in(parent) if any(Splits([f"{name}/"]).mentions) else ())
        }
        if siblings := _siblings(name, places, own):
            # A pattern may have left out some of its own split's classes.
            for other in siblings + [name] * (listing.how == "pattern"):
                split = SourceSplit(f"../{other}")
                for file in without_snapshots(files_in(places[other])):
                    file.split = split
                    files.append(file)
            break
        inner.insert(0, name)
    return files


def _siblings(name: str, places: dict[str, Storage], own_folders: set[str]) -> list[str]:
    """Those that are named like it for another split, and beside such splits any folder that shares a class."""
    mentions = {other: Splits([f"{other}/"]).mentions[0] for other in places}
    named = {other: mention for other, mention in mentions.items() if mention is not None}
    if name not in named or all(mention.role == named[name].role for mention in named.values()):
        return []
    form = named[name].before, named[name].after
    alike = [other for other, mention in named.items() if (mention.before, mention.after) == form]
    folders = {other: _folders_in(place) for other, place in places.items()}
    known = {
        folder for folder in own_folders.union(*map(folders.__getitem__, alike)) if not _NO_CLASS.fullmatch(folder)
    }
    return [other for other in places if other != name and (other in alike or known & folders[other])]


def _folders_in(storage: Storage) -> set[str]:
    try:
        entries = storage.list()
    except PermissionError:  # A user may be let into one folder alone.
        return set()
    return {name for name, entry in entries.items() if entry.is_folder and not is_litter(name)}


def is_metadata(file: SourceFile) -> bool:
    """A CSV file counts only if its start has the column for that."""
    if (name := file.base_name.lower()) not in _NAMES:
        return False
    return ending_of(name) != "csv" or _FILE_NAME.encode() in file.start().replace(b"\0", b"")


def _rows_by_path(
    tables: Mapping[str, SourceFile], paths: Collection[str], request: ImportRequest
) -> dict[str, list[dict[str, Any]]]:
    """The rows for the files at `paths`, without their `file_name`. The tables are by paths from the same folder."""
    rows = defaultdict(list)
    by_folded = {_folded(path): path for path in paths} if tables else {}
    csv_rows = _csv_rows([table for table in tables.values() if ending_of(table.base_name) == "csv"], request)
    for table_path, table in tables.items():
        for row, place in csv_rows[table] if table in csv_rows else _rows_in(table):
            name = _file_name_in(row, table, place)
            path = posixpath.normpath(posixpath.join(posixpath.dirname(table_path), name))
            if path in paths or _folded(path) in by_folded:
                rows[path if path in paths else by_folded[_folded(path)]].append(row)
            elif table.beside(name) is None:
                what = f"{table.at(place())}: the file {name!r} is missing."
                raise IncompleteSnapshotError(Problem(what, "Fetch it, or remove that line."))
    return rows


def _folded(path: str) -> str:
    """macOS finds a file under any case and any form of its accents, so a table from there may spell it otherwise."""
    return unicodedata.normalize("NFC", path).casefold()


def _csv_rows(
    tables: list[SourceFile], request: ImportRequest
) -> dict[SourceFile, list[tuple[Any, Callable[[], str]]]]:
    rows: dict[SourceFile, list[tuple[Any, Callable[[], str]]]] = {table: [] for table in tables}
    if tables:
        given = {**request.given, (_FILE_NAME,): type_of(NullableSpec(TensorSpec((), "str")), is_declared=True)}
        importer = FILE_FORMATS["csv"].importer()(tables, request._replace(given=given, is_resumable=True))
        importer.prepare()
        for piece in importer.pieces(0):
            assert isinstance(piece, SourceBatch)
            own = rows_of(piece.columns, piece.size)
            rows[piece.file] += [(row, partial(piece.place, number)) for number, row in enumerate(own)]
    return rows


def _rows_in(table: SourceFile) -> Iterator[tuple[Any, Callable[[], str]]]:
    if not table.size:
        raise table.damaged("", "it is empty", "Copy it again, or remove it.")
    for piece in JsonFile(table).values():
        yield from ((row, partial(piece.place, number)) for number, row in enumerate(piece.elements))


def _file_name_in(row: Any, table: SourceFile, place: Callable[[], str]) -> str:
    if not isinstance(row, dict) or not isinstance(row.get(_FILE_NAME), str):
        advice = "Name each row's file under that key, or leave the table out with a pattern such as 'folder/**/*.jpg'."
        raise table.unsupported(place(), f"the row has no text under {_FILE_NAME!r}", advice)
    for key in _OWN_FIELDS:
        if key in row:
            raise table.unsupported(place(), f"the key {key!r} is that of the file's own field", "Rename it.")
    return posixpath.normpath(str(row.pop(_FILE_NAME)).replace("\\", "/"))


class _Item(NamedTuple):
    """The makings of one element. A file with several rows of metadata has an item for each."""

    file: SourceFile
    path: str
    fields: dict[str, Any]


class FilesImporter(Importer):
    """The importer that makes each file an element."""

    def prepare(self) -> None:
        paths = dict(zip(self.files, from_common_folder(self.files), strict=True))
        tables = {paths[file]: file for file in self.files if is_metadata(file)}
        files = [file for file in self.files if paths[file] not in tables]
        for file in files:
            if file.size > MAX_IMPORTED_FILE_BYTES:
                raise file.unsupported("", f"its {file.size:,} bytes are over the limit of 2 GiB", "Split it.")
        # Knowing the other splits' files saves a request for each of their rows.
        rows = _rows_by_path(tables, {*paths.values(), *(file.path for file in self.request.others)}, self.request)
        all_rows = [row for file in files for row in rows.get(paths[file], ())]
        if any(ending_of(table.base_name) != "csv" for table in tables.values()):
            self._update_hints(all_rows)
        has_own_labels = any("label" in row for row in all_rows)
        names, labels = ([], []) if has_own_labels else self._classes(files, [paths[file] for file in files])
        if names:
            self.metadata = {"label_names": {"label": names}}
        by_label = {label: {"label": label} for label in labels}
        self._items = []
        for number, file in enumerate(files):
            path, fields = paths[file], by_label[labels[number]] if labels else {}
            if file.split is not None and file.split.folder == f"{self.request.split}/":
                path = path.removesuffix(file.path) + file.path.removeprefix(file.split.folder)
            self._items += [_Item(file, path, fields | row if row else fields) for row in rows.get(paths[file], [{}])]
        self.count = len(self._items)
        self.file_columns = FileColumns(files, with_split=self.request.split == ALL)

    def _update_hints(self, rows: list[dict[str, Any]]) -> None:
        if rows and self.request.widen:
            survey = JsonSurvey()
            survey.add(rows, self.request.hinted)
            self.hints = {path: JsonSpec() for path in survey.json_paths() if path}

    def _classes(self, files: list[SourceFile], paths: list[str]) -> ClassLabels:
        tree = [*files, *self.request.others]
        classes = classes_of([file.path for file in tree], [file.split for file in tree], len(files))
        if classes.names or paths == [file.path for file in files]:
            return classes
        # Each source may be a class folder itself, or a file in one.
        splits = Splits(paths, has_classes=True)
        return classes_of(paths, splits.of_each() if splits.are_several else [None] * len(paths), len(paths))

    def pieces(self, skip: int) -> Pieces:
        tasks, threads = (partial(self._piece, group) for group in self._groups(skip)), self.request.threads
        if threads > 1:
            threads = max(threads, self.files[0].storage.parallel_reads)
        with closing(run_ahead(tasks, threads, lambda task: sum(item.file.size for item in task.args[0]))) as pieces:
            yield from pieces

    def sections(self, size: int) -> list[Section]:
        return [Section(sum(i.file.size for i in own), partial(self._section, own)) for own in self._groups(0)]

    def _section(self, items: list[_Item]) -> Pieces:
        yield self._piece(items)

    def _groups(self, start: int) -> Iterator[list[_Item]]:
        for _, items in groupby(self._items[start:], lambda item: item.file.shared_storage):
            group, size = [], 0
            for item in items:
                group.append(item)
                size += item.file.size
                if len(group) == _PIECE_FILES or size >= item.file.storage.task_bytes:
                    yield group
                    group, size = [], 0
            if group:
                yield group

    def _piece(self, items: list[_Item]) -> Elements:
        elements = list(map(self._element, items, read_whole([item.file for item in items])))
        return Elements(elements, None, lambda row: items[row].file.name)

    def _element(self, item: _Item, data: bytes) -> Any:
        file = item.file
        if len(data) != file.size:
            raise file.changed()
        refuse_lfs_pointer(file.name, data)
        element = {"path": item.path, "data": data, **item.fields}
        return self.file_columns.added_to_elements([element], file)[0] if self.file_columns else element
