"""Each file as one element, with a label where the files lie in a folder for each class."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from snapshot_io._errors import refuse_lfs_pointer
from snapshot_io._interchange.class_folders import Classes, classes_of
from snapshot_io._interchange.file_columns import FileColumns
from snapshot_io._interchange.file_metadata import is_metadata, rows_by_path
from snapshot_io._interchange.importer import Elements, Importer, Pieces
from snapshot_io._interchange.json_survey import Survey
from snapshot_io._interchange.source_file import SourceFile, from_common_folder
from snapshot_io._interchange.splits import ALL, Splits
from snapshot_io._limits import MAX_IMPORTED_FILE_BYTES, MIB
from snapshot_io._threads import run_ahead
from snapshot_io._types.kinds.json import JsonSpec

_REMOTE_THREADS = 16
_LOCAL_PIECE_BYTES, _LOCAL_PIECE_FILES = MIB, 256


class _Item(NamedTuple):
    """What becomes one element. A file with several rows of metadata has an item for each."""

    file: SourceFile
    path: str
    fields: dict[str, Any]


class FilesImporter(Importer):
    def prepare(self) -> None:
        paths = dict(zip(self.files, from_common_folder(self.files), strict=True))
        tables = {paths[file]: file for file in self.files if is_metadata(file)}
        files = [file for file in self.files if paths[file] not in tables]
        for file in files:
            if file.size > MAX_IMPORTED_FILE_BYTES:
                raise file.unsupported("", f"its {file.size:,} bytes are over the limit of 2 GiB", "Split it.")
        # Knowing the other splits' files saves a request for each of their rows.
        rows = rows_by_path(tables, {*paths.values(), *(file.path for file in self.request.others)})
        all_rows = [row for file in files for row in rows.get(paths[file], ())]
        self._advise(all_rows)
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

    def _advise(self, rows: list[dict[str, Any]]) -> None:
        if rows and self.request.widen:
            survey = Survey()
            survey.add(rows, self.request.hinted)
            self.hints = {path: JsonSpec() for path in survey.json_paths() if path}

    def _classes(self, files: list[SourceFile], paths: list[str]) -> Classes:
        tree = [*files, *self.request.others]
        classes = classes_of([file.path for file in tree], [file.split for file in tree], len(files))
        if classes.names or paths == [file.path for file in files]:
            return classes
        # Each source may be a class folder itself, or a file in one.
        splits = Splits(paths, has_classes=True)
        return classes_of(paths, splits.of_each() if splits.are_several else [None] * len(paths), len(paths))

    def pieces(self, skip: int) -> Pieces:
        is_local = self.files[0].local_path is not None
        # A request takes long, so each remote file is a task of its own.
        groups = self._groups(skip, _LOCAL_PIECE_FILES if is_local else 1)
        tasks = (partial(self._piece, group) for group in groups)
        threads = self.request.threads if is_local or self.request.threads == 1 else _REMOTE_THREADS
        with closing(run_ahead(tasks, threads, lambda task: sum(item.file.size for item in task.args[0]))) as pieces:
            yield from pieces

    def _groups(self, start: int, most: int) -> Iterator[list[_Item]]:
        size = 0
        for stop in range(start + 1, len(self._items) + 1):
            size += self._items[stop - 1].file.size
            if stop - start == most or size >= _LOCAL_PIECE_BYTES or stop == len(self._items):
                yield self._items[start:stop]
                start, size = stop, 0

    def _piece(self, items: list[_Item]) -> Elements:
        return Elements(list(map(self._element, items)), None, lambda row: items[row].file.name)

    def _element(self, item: _Item) -> Any:
        file = item.file
        data = file.read(0, file.size + 1)
        if len(data) != file.size:
            raise file.changed()
        refuse_lfs_pointer(file.name, data)
        element = {"path": item.path, "data": data, **item.fields}
        return self.file_columns.added_to_elements([element], file)[0] if self.file_columns else element
