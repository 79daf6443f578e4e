"""An export: a snapshot or a view as one file of another format, and what a format has to offer for that."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

import zstandard
from isal import isal_zlib

from snapshot_io._base.arguments import choice, flag, listing_its_options
from snapshot_io._base.errors import Problem, SnapshotExistsError
from snapshot_io._base.limits import MIB
from snapshot_io._catalog.discovery import COMPRESSION_ENDINGS, ending_of, kind_by_name
from snapshot_io._interchange.registry import EXPORTED, FILE_FORMATS, FileFormat
from snapshot_io._storage.base import OutputFile, Storage
from snapshot_io._storage.locate import PathLike, local_path_of, storage_at
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.snapshot import open as open_snapshot
from snapshot_io._write.options import Progress, ProgressOption, check_options

_NOT_WRITTEN = (".bz2", ".xz", ".zip", ".lz4", ".br")
_WINDOW_BITS = {"gzip": 31, "zlib": 15}


class Exporter(ABC):
    """The writer of one format's file. The constructor refuses a spec that it can't hold, before any file is made."""

    round_floats = False  # Set before `write`: whether floats may round, in a format that has only narrower ones.

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    @abstractmethod
    def write(self, stream: BinaryIO) -> Iterator[int]:
        """Write all the elements, and yield how many more are done after each few MiB.

        The stream has `write` and `tell`, but can't seek. Compressing all of it, and closing it, are the caller's.
        """


@listing_its_options
def export(
    source: "PathLike | Snapshot",
    target: PathLike,
    *,
    format: str | None = None,
    mode: str = "create",
    round_floats: bool = False,
    progress: ProgressOption = False,
    storage_options: dict[str, Any] | None = None,
    source_storage_options: dict[str, Any] | None = None,
) -> None:
    """Write a snapshot, or a view of one, as one Parquet, JSON Lines or TFRecord file. It appears whole or not at all.

    Args:
        source: A Snapshot, or the path or URL of one.
        target: The file to make, or an fsspec URL. JSON Lines is compressed if the name ends in .gz or .zst, and
            TFRecord if it ends in .gz or .zlib.
        format: "parquet", "jsonl" or "tfrecord". By default it is told from the target's name.
        mode: "create" refuses an existing file, and "overwrite" replaces it.
        round_floats: Whether float64 values may round into float32, which is the only float that a TFRecord has.
        progress: True for a progress bar, or a function that is called with the number of elements so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.
        source_storage_options: The same for the source alone. By default `storage_options` serves both.

    Raises:
        SnapshotExistsError: There is already a file or a folder at the target.
        UnsupportedError: The format can't hold one of the fields.
        ValueError: The target's name doesn't tell the format.

    Example:
        >>> snap = sio.write("a.snap", ({"id": i, "text": "hi"} for i in range(10)))
        >>> sio.export(snap[:1], "a.jsonl")
        >>> with open("a.jsonl") as file:
        ...     print(file.read().strip())
        {"id":0,"text":"hi"}
    """
    overwrite = choice("mode", mode, ("create", "overwrite")) == "overwrite"
    wanted_progress = check_options(progress=progress).progress
    storage = storage_at(target, storage_options)
    _refuse_all_but_a_file(target, storage)
    name = _file_name_of(target, storage)
    chosen = _format_for(name, format)
    compression = _compression_for(name, chosen)
    if not isinstance(source, Snapshot):
        options = storage_options if source_storage_options is None else source_storage_options
        source = open_snapshot(source, storage_options=options)
    exporter = chosen.exporter()(source)
    exporter.round_floats = flag("round_floats", round_floats)
    with _new_file(storage, overwrite, compression) as stream, closing(Progress(wanted_progress, name)) as bar:
        bar.expect(len(source) if progress is True else None)
        done = 0
        for count in exporter.write(stream):
            done += count
            bar.report(done)


def _file_name_of(target: PathLike, storage: Storage) -> str:
    """As it was given, since a link may lead to any name."""
    if (path := local_path_of(target)) is not None:
        return os.path.basename(path)
    above = storage.parent()
    return "" if above is None else above[1]


def _refuse_all_but_a_file(target: PathLike, storage: Storage) -> None:
    path = local_path_of(target)
    if storage.is_file() or not (storage.list() if path is None else os.path.exists(path)):
        return
    if path is None or os.path.isdir(path):
        raise SnapshotExistsError(f"{storage.root} is a folder, and an export is one file. Choose another path.")
    raise SnapshotExistsError(f"{path} is a pipe or a device. `snapshot-io cat` writes JSON Lines to standard output.")


def _exported_format(name: str) -> FileFormat | None:
    """A name that ends in .json promises one value, so it tells none."""
    ending = ending_of(name)
    kind = None if ending == "json" else kind_by_name(f".{ending}")
    return FILE_FORMATS[kind] if kind in EXPORTED else None


def _format_for(name: str, format: str | None) -> FileFormat:
    if format is not None:
        return FILE_FORMATS[choice("format", format, EXPORTED)]
    if (told := _exported_format(name)) is not None:
        return told
    what = f"The name {name!r} doesn't tell which format to export to."
    advice = "End it in .parquet, .jsonl or .tfrecord, or give {}. For another snapshot, use `convert`."
    raise ValueError(Problem(what, advice.format("format="), advice.format("--format")))


def _compression_for(name: str, format: FileFormat) -> str | None:
    ending = os.path.splitext(name)[1].lower()
    compression = COMPRESSION_ENDINGS.get(ending)
    if ending in _NOT_WRITTEN or compression not in (None, *format.compressions):
        ways = f"compressed with {' or '.join(format.compressions)}" if format.compressions else "compressed inside"
        raise ValueError(f"{format.title} is exported {ways}, so the name can't end in {ending}. Leave that off.")
    return compression


@contextmanager
def _new_file(storage: Storage, overwrite: bool, compression: str | None) -> Iterator[BinaryIO]:
    taken = f"There is already a file at {storage.root}."
    advice = "Pass {} to replace it, or choose another path."
    exists = SnapshotExistsError(Problem(taken, advice.format('mode="overwrite"'), advice.format("--overwrite")))
    if not overwrite and storage.is_file():
        raise exists
    file = storage.create_whole(overwrite)
    sink = _OutputStream(file, compression)
    try:
        stream = io.BufferedWriter(sink, MIB)
        yield stream
        stream.flush()
        sink.finish()
    except FileExistsError:
        raise exists from None
    finally:
        sink.close()
        file.discard()


class _OutputStream(io.RawIOBase):
    """A stream that writes to an output file, and compresses if asked to."""

    def __init__(self, file: OutputFile, compression: str | None) -> None:
        self._file = file
        self._position = 0
        self._compressor: Any = None
        if compression == "zstd":
            self._compressor = zstandard.ZstdCompressor(write_checksum=True).compressobj()
        elif compression is not None:
            self._compressor = isal_zlib.compressobj(wbits=_WINDOW_BITS[compression])

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        self._file.write([data if self._compressor is None else self._compressor.compress(data)])
        self._position += len(data)
        return len(data)

    def finish(self) -> None:
        if self._compressor is not None:
            self._file.write([self._compressor.flush()])
        self._file.finish()
