"""Each file as one element, with a label where the files lie in a folder for each class."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from snapshot_io._errors import refuse_lfs_pointer
from snapshot_io._interchange.class_folders import Classes, classes_in_split, classes_in_tree
from snapshot_io._interchange.importer import Elements, Importer, Pieces
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._limits import MAX_IMPORTED_FILE_BYTES, MIB
from snapshot_io._threads import run_ahead

_REMOTE_THREADS = 16
_LOCAL_PIECE_BYTES, _LOCAL_PIECE_FILES = MIB, 256


class FilesImporter(Importer):
    def prepare(self) -> None:
        for file in self.files:
            if file.size > MAX_IMPORTED_FILE_BYTES:
                raise file.unsupported("", f"its {file.size:,} bytes are over the limit of 2 GiB", "Split it.")
        self.count = len(self.files)
        self._paths = _from_common_folder(self.files)
        names, self._labels = self._classes()
        if names:
            self.metadata = {"label_names": {"label": names}}

    def _classes(self) -> Classes:
        within_sources = [file.path for file in self.files]
        if self.request.split is not None:
            return classes_in_split(self.request.split, within_sources, self.request.other_paths)
        classes = classes_in_tree(within_sources)
        # Each source may be a class folder itself, or a file in one.
        return classes if classes.names or self._paths == within_sources else classes_in_tree(self._paths)

    def read(self, skip: int) -> Pieces:
        is_local = self.files[0].local_path is not None
        # A request takes long, so each remote file is a task of its own.
        groups = self._groups(skip, _LOCAL_PIECE_FILES if is_local else 1)
        tasks = (partial(self._piece, group) for group in groups)
        threads = self.request.threads if is_local or self.request.threads == 1 else _REMOTE_THREADS
        with closing(run_ahead(tasks, threads, lambda task: sum(self.files[n].size for n in task.args[0]))) as pieces:
            yield from pieces

    def _groups(self, start: int, most: int) -> Iterator[range]:
        size = 0
        for stop in range(start + 1, len(self.files) + 1):
            size += self.files[stop - 1].size
            if stop - start == most or size >= _LOCAL_PIECE_BYTES or stop == len(self.files):
                yield range(start, stop)
                start, size = stop, 0

    def _piece(self, numbers: range) -> Elements:
        return Elements(list(map(self._element, numbers)), None, lambda row: self.files[numbers[row]].name)

    def _element(self, number: int) -> dict[str, Any]:
        file = self.files[number]
        data = file.read(0, file.size + 1)
        if len(data) != file.size:
            raise file.changed()
        refuse_lfs_pointer(file.name, data)
        element: dict[str, Any] = {"path": self._paths[number], "data": data}
        if self._labels:
            element["label"] = self._labels[number]
        return element


def _from_common_folder(files: Sequence[SourceFile]) -> list[str]:
    """The paths. Those of several sources start in the folder that holds them all, so that they tell files apart."""
    roots: dict[str, str] = {}
    own_roots = []
    for file in files:
        name = file.name.replace(os.sep, "/")
        root = name.removesuffix(file.path) if name.endswith(file.path) else ""
        own_roots.append(roots.setdefault(root, root))
    if len(roots) == 1:
        return [file.path for file in files]
    shared = os.path.commonprefix(list(roots)).rfind("/") + 1  # noqa: RUF071 - they may be URLs
    return [root[shared:] + file.path for root, file in zip(own_roots, files, strict=True)]
