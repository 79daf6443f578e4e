"""convert and merge: new snapshots from the elements of others, or from the files of other formats."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from snapshot_io._base.arguments import choice, integer
from snapshot_io._base.errors import SnapshotNotFoundError, SpecError
from snapshot_io._base.limits import MIB
from snapshot_io._catalog.discovery import WrongLevelError, kind_by_name
from snapshot_io._catalog.metadata import check_changeable, elements_of
from snapshot_io._catalog.runs import COPIES_FOLDER, shard_name
from snapshot_io._formats.format import GrowingFormat
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._ingest.hugging_face import is_dataset
from snapshot_io._interchange.dataset_importer import DatasetImporter
from snapshot_io._interchange.importer import Importer
from snapshot_io._interchange.importing import (
    MakeImporter,
    importer_for,
    request_for,
    resume_position,
    source_id_of,
    spec_and_hints,
    starting_over,
    write_in_one_process,
)
from snapshot_io._interchange.listing import natural_key
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._interchange.sources import ViewSource, json_fields_in, rows_in
from snapshot_io._interchange.text_options import TextOptions
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.snapshot import open as open_snapshot
from snapshot_io._views.value_scan import ValueScanner, joint_schema
from snapshot_io._views.view import View, origins_of
from snapshot_io._write.options import Options, Progress, WriteOptions, check_options, taking_options
from snapshot_io._write.run import Run, target_at
from snapshot_io._write.run_writer import RunWriter
from snapshot_io._write.shard_writer import write_chunk

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Less than this is imported before other processes would have started.
_LEAST_SHARED_BYTES = 32 * MIB


class _SourceOptions(TypedDict, total=False):
    """The options that say how to read a source, each with its type, its default and its help."""

    source_format: Annotated[
        str | None,
        None,
        '"tfrecord", "tfds", "parquet", "arrow", "jsonl", "csv", "text", "numpy", "safetensors" or "webdataset". By '
        'default it is told from the files\' content and names. With "files", each file becomes an element.',
    ]
    split: Annotated[
        str | None,
        None,
        'The split to take, such as "train", which a source with several needs. "all" takes every one, and adds a '
        "field `split`.",
    ]
    field: Annotated[
        str | None,
        None,
        "The key of a JSON file's object that holds the records. It isn't needed if only one key holds a list of "
        'objects. With "", the whole object is an element.',
    ]
    structure: Annotated[
        Any, None, "For a path, names for the components of a TensorFlow snapshot that stores none, as in `open`."
    ]
    encoding: Annotated[
        str | None, None, 'Of CSV or text, such as "cp1252". By default it is UTF-8, or what a byte order mark says.'
    ]
    skip_lines: Annotated[
        int | None, None, "The number of lines to pass over at the top of each CSV or text file, such as a title."
    ]
    delimiter: Annotated[
        str | None,
        None,
        "The character between a CSV file's cells. By default it is the comma, semicolon, tab or bar that fits.",
    ]
    quoting: Annotated[
        bool | None,
        None,
        "Whether quotes enclose a CSV file's cells. By default they do, except in a TSV file with bare ones.",
    ]
    column_names: Annotated[Sequence[str] | None, None, "The names of the columns of a CSV file that has no header."]
    decimal: Annotated[
        str | None,
        None,
        '"," or ".", the decimal mark of a CSV file\'s numbers. The other one may then group thousands.',
    ]
    day_first: Annotated[bool | None, None, "Whether 03/04/2024 is in April, in a CSV column with a hint for times."]
    source_storage_options: Annotated[
        dict[str, Any] | None, None, "Arguments for the source's file system. By default `storage_options` serves both."
    ]


class ConvertOptions(_SourceOptions, WriteOptions, total=False):
    """The options of a write from a source."""


@taking_options(ConvertOptions)
def convert(
    source: "PathLike | Snapshot | Iterable[PathLike | Snapshot]",
    target: PathLike,
    *,
    processes: int = 1,
    **options: "Unpack[ConvertOptions]",
) -> Snapshot:
    """Make a snapshot from files of another format, or from a snapshot or a view. Return the new one.

    The compression, level and sizes default to the target's in an append, and otherwise to those of a source that is a
    snapshot in the same format.

    Args:
        source: A Snapshot; the path or URL of a snapshot, a file or a folder; a pattern such as "data/*.jsonl" or
            "shard-{000..127}.tar"; "-" for standard input; or a list of those. The files of a folder or a pattern are
            taken in natural order. It may also be a Hugging Face Dataset or DatasetDict.
        target: The folder to make, or an fsspec URL.
        processes: How many share the import of many files, or of a large Parquet or plain JSON Lines file. A source
            that is small or can't be divided stays in the caller's, and so does a snapshot, which threads copy.
        spec: The spec of the copy. By default it is the source's.
        mode: "create" refuses an existing target, "overwrite" replaces it, and "append" adds to it. "resume"
            continues an interrupted conversion of the same source.
        metadata: Keys to add to the source's metadata, or for an append to the target's.

    Raises:
        SnapshotNotFoundError: There is nothing at the source, or it isn't clear what to import from it.
        SnapshotExistsError: There is already a snapshot at the target, a resume has been given another source, or
            files with no elements would replace a snapshot.
        SpecError: An element doesn't fit the spec, or class names clash. For a file, the message names the place.
        UnsupportedError: The format can't hold one of the fields, or a file passes a limit.
        CorruptSnapshotError: The source is damaged. From a snapshot, `recover` copies what is intact.

    Example:
        >>> snap = sio.write("a.snap", range(10))
        >>> sio.convert(snap[:5], "for_tf", format="tensorflow").info.format
        'tensorflow'
        >>> sio.export(snap, "a.jsonl")
        >>> len(sio.convert("a.jsonl", "b.snap"))
        10
    """
    checked = check_options(**options)  # type: ignore[misc]
    processes = 1 if processes is None else integer("processes", processes, 1)
    storage = target_at(target, checked.storage_options)
    opened = opened_source(source, storage, checked, options)
    if not callable(opened):
        return _join(opened, storage, checked, may_copy_files=False)
    run = Run(storage, checked, takes_parts=True)

    @cache
    def prepared() -> Importer:
        importer = opened(request_for(run))
        importer.prepare()
        return importer

    return starting_over(run, checked, lambda own: _import(prepared(), own, checked, processes))


def _import(importer: Importer, run: Run, options: Options, processes: int) -> Snapshot:
    is_shared = processes > 1 and isinstance(options.format, GrowingFormat)
    if run.start.runs_with_parts or (is_shared and sum(f.known_size for f in importer.files) >= _LEAST_SHARED_BYTES):
        from snapshot_io._ops.shared_import import import_in_parts  # Few imports need the code for processes.

        if (snapshot := import_in_parts(importer, run, options, processes)) is not None:
            return snapshot
    run.bind(*spec_and_hints(options, importer))
    read_all = lambda: rows_in(importer.read(0))  # noqa: E731
    skip = resume_position(run, source_id_of(importer), importer.metadata, read_all, importer.form)
    return write_in_one_process(importer, run, skip)


def opened_source(source: Any, target: Storage, options: Options, given: _SourceOptions) -> list[View] | MakeImporter:
    """The views that a source stands for, or the importer of its files."""
    reading = _for_sources(options, given.get("source_storage_options"))
    sources, source_format = [source] if is_dataset(source) else _as_list(source), given.get("source_format")
    split, field, structure = given.get("split"), given.get("field"), given.get("structure")
    text = TextOptions._make(map(given.get, TextOptions._fields)).checked()
    if source_format is not None:
        source_format = choice("source_format", source_format, list(FILE_FORMATS))
    if split is not None and not isinstance(split, str):
        raise TypeError(f"split must be the name of one, such as 'train', not {split!r}")
    if field is not None and not isinstance(field, str):
        raise TypeError(f"field must be the key that holds a JSON file's records, such as 'data', not {field!r}")
    if is_dataset(source):
        text.refuse_unused("a dataset", "the source")
        if source_format is not None or field is not None or structure is not None:
            raise ValueError("A Hugging Face dataset has no source_format, field or structure. Leave those out.")
        return lambda request: DatasetImporter(source, request._replace(format="dataset", split=split))
    if structure is not None and any(isinstance(source, Snapshot) for source in sources):
        raise ValueError("structure= is for a path. Pass it to open() instead.")
    if source_format is None and (first := _snapshot_at(sources[0], reading, structure)) is not None:
        if split is not None:
            raise ValueError("A snapshot has no named splits, so leave the split out. Snapshot.split makes some.")
        if field is not None:
            raise ValueError("field= is for JSON files. To copy some fields of a snapshot, pass its `select`.")
        text.refuse_unused("a snapshot", "the source")
        snapshots = [first, *(_opened(source, reading, structure) for source in sources[1:])]
        _let_go_of_target(sources, snapshots, target)
        return list(map(view_of, snapshots))
    if any(isinstance(source, Snapshot) for source in sources):
        raise ValueError("A Snapshot has no source_format, and can't be one source among files of another format.")
    if structure is not None:
        raise ValueError("A structure names the components of a TensorFlow snapshot, which this source isn't.")
    return importer_for(sources, target, source_format, split, field, text, reading.storage_options)


def _as_list(source: Any) -> list[Any]:
    if isinstance(source, str | bytes | os.PathLike | Snapshot) or not isinstance(source, Iterable):
        return [source]
    if hasattr(source, "read") or hasattr(source, "columns") or isinstance(source, Mapping):
        raise TypeError(f"source must be a path or a list of paths, not {type(source).__name__}. For data use write().")
    # A set, and what Path.glob yields, come in an order that differs between runs.
    sources = list(source)
    if isinstance(source, Set | Iterator) and all(isinstance(item, str | os.PathLike) for item in sources):
        sources.sort(key=lambda item: natural_key(os.fsdecode(item)))
    if not sources:
        raise ValueError("convert() needs at least one source, and the list is empty")
    return sources


def _for_sources(options: Options, storage_options: dict[str, Any] | None) -> Options:
    return options if storage_options is None else dataclasses.replace(options, storage_options=storage_options)


def _snapshot_at(source: "PathLike | Snapshot", options: Options, structure: Any) -> Snapshot | None:
    """None if the source should be imported."""
    try:
        return _opened(source, options, structure)
    except WrongLevelError:
        assert not isinstance(source, Snapshot)
        if kind_by_name(os.path.basename(os.fsdecode(source))) is None:
            raise
    except SnapshotNotFoundError:
        pass
    except OSError:
        # A server may answer anything when it is asked for what lies below a file, as with a signed URL.
        assert not isinstance(source, Snapshot)
        if not storage_at(source, options.storage_options).is_file():
            raise
    return None


@taking_options(WriteOptions)
def merge(
    sources: Iterable["PathLike | Snapshot"],
    target: PathLike,
    *,
    source_storage_options: dict[str, Any] | None = None,
    **options: "Unpack[WriteOptions]",
) -> Snapshot:
    """Join snapshots end to end, and return the result.

    Columnar files are checked and copied as they are, unless a source is a view or an option asks for other files. The
    compression, level and sizes default to the target's in an append, and otherwise to the sources'.

    Args:
        sources: Snapshots, or their paths or URLs.
        target: The folder to make, or an fsspec URL.
        spec: The spec of the result. By default it is the one that fits all the sources.
        mode: "create" refuses an existing target, "overwrite" replaces it, and "append" adds to it.
        metadata: Keys to add to the sources' metadata, in which the first source to have a key decides its value.
        source_storage_options: The same for the sources alone. By default `storage_options` serves all.

    Raises:
        SnapshotExistsError: There is already a snapshot at the target.
        SpecError: No one spec holds the elements of all the sources, or their class names clash.
        CorruptSnapshotError: A source is damaged.

    Example:
        >>> first, second = sio.write("a.snap", [1, 2]), sio.write("b.snap", [3])
        >>> sio.merge([first, second], "both.snap").to_numpy()
        array([1, 2, 3])
    """
    checked = check_options(**options)
    if isinstance(sources, str | bytes | Snapshot) or not isinstance(sources, Iterable):
        raise TypeError("sources must be a list of paths or snapshots")
    if checked.mode == "resume":
        raise ValueError(
            'merge() has no mode="resume", which is for write() and convert(). Pass the list to convert().'
        )
    sources = list(sources)
    snapshots = [_opened(source, _for_sources(checked, source_storage_options)) for source in sources]
    if not snapshots:
        raise ValueError("merge() needs at least one source")
    storage = target_at(target, checked.storage_options)
    _let_go_of_target(sources, snapshots, storage)
    return _join(list(map(view_of, snapshots)), storage, checked, may_copy_files=True)


def _let_go_of_target(sources: Sequence[object], snapshots: Sequence[Snapshot], target: Storage) -> None:
    """A source that only this call has opened must not keep its own overwrite from freeing the space."""
    for source, snapshot in zip(sources, snapshots, strict=True):
        table = view_of(snapshot).table
        if source is not snapshot and isinstance(table, ListedTable) and table.name == target.root:
            table.let_go()


def _opened(source: "PathLike | Snapshot", options: Options, structure: Any = None) -> Snapshot:
    if isinstance(source, Snapshot):
        return source
    return open_snapshot(source, structure=structure, threads=options.threads, storage_options=options.storage_options)


def _join(views: Sequence[View], target: Storage, options: Options, may_copy_files: bool) -> Snapshot:
    source = ViewSource(views)
    is_inferred_anew = options.schema is not None or bool(options.hints)
    if options.hints:
        for view in views:
            options = dataclasses.replace(options, hints=json_fields_in(view.projection.outline) | options.hints)
    schema = None if is_inferred_anew else joint_schema(views, options.widen)
    run = Run(target, options, [view.table for view in views])
    try:
        skip, tables = 0, []
        if may_copy_files:
            run.keep_metadata(source.metadata)
            tables = _copyable_tables(views, options, run)
        else:
            skip = resume_position(run, source.id, source.metadata, source.all_rows)
        if schema is not None and run.schema is None:
            run.schema = schema
        elif schema is not None and run.schema is not None:
            join = partial(_target_joined, widen=options.widen)
            run.schema = ValueScanner([*run.stored_views(), *views]).joining(join, run.schema, schema)
        for view in views:
            run.origins.note(origins_of(view), view.length())
        return _copy_files(tables, run) if tables else _copy_elements(views, run, skip)
    finally:
        run.abandon()


def _target_joined(target: Schema, source: Schema, widen: bool) -> Schema:
    joined = target.joined(source, "The source", widen)
    if not target.declared:
        return joined
    if joined.spec != target.spec:
        raise SpecError(f"The source's spec {source.spec} doesn't fit the target's, {target.spec}.")
    return Schema(joined.root.declared(True))


def _copyable_tables(views: Sequence[View], options: Options, run: Run) -> list[ListedTable]:
    """The views' tables, if the shard files of all of them can go into the target as they are. Otherwise none."""
    compression, *sizes = options.layout
    asks_for_other_files = options.schema or options.hints or sizes != [None] * len(sizes)
    if asks_for_other_files or not isinstance(options.format, GrowingFormat):
        return []
    tables = []
    for view in views:
        table = view.table
        if not view.is_whole_table or not isinstance(table, ListedTable) or not options.format.recognises(table.record):
            return []
        if table.record.manifest.fragments:
            return []
        if (compression or run.appends) and table.record.manifest.compression != run.options.sink.compression:
            return []
        tables.append(table)
    return tables


def _copy_elements(views: Sequence[View], run: Run, skip: int) -> Snapshot:
    with RunWriter(run) as writer:
        writer.progress.expect(writer.num_elements - skip + sum(view.length() for view in views))
        for view in views:
            if skip:
                view, skip = view_of(Snapshot(view)[skip:]), max(0, skip - view.length())
            with closing(view.chunks()) as chunks:
                for chunk in chunks:
                    write_chunk(writer, view.projection.schema, chunk)
    return writer.close()


def _copy_files(tables: Sequence[ListedTable], run: Run) -> Snapshot:
    format = run.options.format.growing("copy shards")
    copies: list[Shard] = []
    done = run.num_elements
    with closing(Progress(run.options.progress, "merge", done)) as progress:
        progress.expect(done + sum(table.length() for table in tables))
        for table in tables:
            check_changeable(table.record.manifest.features, table.name)
            for shard in table.shards:
                copy = Shard.FromString(shard.SerializeToString())
                copy.name = shard_name(run.id, COPIES_FOLDER, len(copies))
                file = run.storage.create(copy.name)
                try:
                    with table.storage.forgetting_on_damage([shard.name]):
                        for piece in format.checked_bytes(table.storage, shard):
                            file.write([piece])
                    file.finish()
                finally:
                    file.discard()
                copies.append(copy)
                done += elements_of(shard)
                progress.report(done)
    return run.commit(copies, run.schema)
