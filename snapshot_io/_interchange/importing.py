"""An import: from the files that a source stands for, through their format's importer, to the ordinary writer.

A run's marker names its source. If a resume finds the same name there, it skips the stored elements unread. Otherwise,
as after a new download or the repair of a bad line, it reads them from the source and compares them with the stored.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._base.allocator import keep_freed_buffers
from snapshot_io._base.errors import (
    Problem,
    SnapshotError,
    SnapshotExistsError,
    SpecError,
    UnsupportedError,
    problem_of,
)
from snapshot_io._base.threads import thread_count
from snapshot_io._columns.nests import Path
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._interchange.detection import choose
from snapshot_io._interchange.importer import Elements, Importer, ImportRequest, Pieces, SourceBatch, StartOver
from snapshot_io._interchange.listing import list_sources
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._schema.field_type import Collecting, FieldType
from snapshot_io._schema.schema import Schema, checked_hints
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.buffer import Block, BlockBuffer
from snapshot_io._write.options import Options
from snapshot_io._write.run import Run
from snapshot_io._write.run_writer import RunWriter
from snapshot_io._write.tables import batches_in


class _Refused(Exception):
    """The writer's refusal of an element, which the importer may get past by starting over with other types."""

    def __init__(self, error: SnapshotError) -> None:
        self.error = error


def import_files(
    sources: Sequence[PathLike],
    target: Storage,
    options: Options,
    format: str | None,
    split: str | None,
    field: str | None,
    storage_options: dict[str, Any] | None,
) -> Snapshot:
    format, files, others = choose(list_sources(sources, storage_options, target), format, split)
    if field is not None and format != "jsonl":
        what = f"A field names the key that holds a JSON file's records, but {files[0].name} is read as {format}."
        raise ValueError(Problem(what, "Leave it out, and `select` from the snapshot.", "Leave --field out."))
    make_importer = FILE_FORMATS[format].importer()
    keep_freed_buffers()
    run = Run(target, options)
    try:
        importer = make_importer(files, _request(run)._replace(split=split, field=field, others=others))
        importer.prepare()
        source_id = _source_id(importer, format)
        while True:
            run.bind(*_spec_and_hints(options, importer))
            try:
                return _write(importer, run, source_id)
            except _Refused as refused:
                if not importer.reconsider():
                    raise refused.error from None
            except StartOver:
                pass
            run = run.anew(options)
    finally:
        run.abandon()


def _request(run: Run) -> ImportRequest:
    options = run.options
    return ImportRequest(
        threads=thread_count(options.threads),
        has_spec=options.schema is not None or (run.start.appended_to is not None and run.start.appended_to.declared),
        hinted=frozenset(options.hints),
        widen=options.widen,
        stored=run.start.schema,
        appended_to=run.start.appended_to,
        given=options.hints if options.schema is None else {(): options.schema.root},
        is_resumable=options.mode == "resume",
    )


def _write(importer: Importer, run: Run, source_id: str | None) -> Snapshot:
    skip = resume_position(run, source_id, importer.metadata, lambda: importer.read(0), importer.form)
    with RunWriter(run) as writer, closing(importer.read(skip)) as pieces:
        if importer.count is not None:
            writer.progress.expect(writer.num_elements - skip + importer.count)
        for piece in pieces:
            _write_piece(writer, piece, run.start.appended_to is not None)
        if not writer.num_elements and run.replaces_elements():
            what = f"The source has no elements, so it doesn't replace the snapshot at {run.storage.root}."
            advice = "Check that it was downloaded or written whole. For an empty snapshot, remove the old one first."
            raise SnapshotExistsError(Problem(what, advice))
    return writer.close()


def _write_piece(writer: RunWriter, piece: SourceBatch | Elements, appends: bool) -> None:
    first = writer.num_elements
    try:
        if isinstance(piece, SourceBatch):
            writer.write_batch(piece.columns)
        else:
            writer.write_more(piece.elements)
    except (SpecError, UnsupportedError) as error:
        problem = problem_of(error)
        if (refusal := problem.refusal) is None:
            raise
        place = piece.place(refusal.element - first)
        where = place if piece.file is None else piece.file.at(place)
        if appends and refusal.needs_json:
            advice = "An append can't change the type of a stored field. Convert all the data in one go."
            problem = Problem(refusal._replace(remedy="").told(where), advice)
        else:
            problem = problem.restated(refusal.told(where))
        raise _Refused(type(error)(problem)) from None


def _source_id(importer: Importer, format: str) -> str | None:
    # The classes can change without these files, as when another split gains one.
    digest = hashlib.sha256(ascii((format, importer.request.split, importer.request.field, importer.metadata)).encode())
    for file in importer.files:
        if file.modified is None:
            return None
        digest.update(ascii((file.name, file.path, file.size, file.modified)).encode())
    return digest.hexdigest()


def _spec_and_hints(options: Options, importer: Importer) -> tuple[Schema | None, dict[Path, FieldType]]:
    """The user's, and the importer's for what those leave open."""
    if importer.request.has_spec:
        return options.schema, options.hints
    if importer.spec is None:
        suggested = checked_hints(importer.hints)
    elif options.hints:
        suggested = {(): Schema.declare(importer.spec).root}
    else:
        return Schema.declare(importer.spec), {}
    return None, _apart_from(suggested, options.hints) | options.hints


def _apart_from(suggested: Mapping[Path, FieldType], given: Mapping[Path, FieldType]) -> dict[Path, FieldType]:
    kept = {}
    for path, field in suggested.items():
        if any(path[: len(other)] == other for other in given):
            continue
        if not any(other[: len(path)] == path for other in given):
            kept[path] = field
        else:
            kept |= _apart_from({(*path, key): member for key, member in field.members.items()}, given)
    return kept


def resume_position(
    run: Run, source_id: str | None, metadata: Mapping[str, Any], read_all: Callable[[], Pieces], form: str = ""
) -> int:
    """How many of the source's elements are stored already. `source_id` is None if a change might not show in it."""
    marked_id, _, marked_form = run.found_source.partition(" ")
    has_begun = run.num_elements > run.firsts[0]
    if has_begun and marked_id == source_id and marked_form != form and run.first_file:
        raise StartOver
    # Starting over can't undo what is committed, so that is compared.
    if (marked_id, marked_form) != (source_id, form) and run.has_elements_to_compare:
        _compare(run, read_all)
    if marked_id != source_id and not run.first_file:
        run.forget_marked_metadata()
    run.keep_metadata(metadata)
    run.source = f"{source_id or ''} {form}"
    return run.num_elements - run.firsts[0]


def _compare(run: Run, read_all: Callable[[], Pieces]) -> None:
    try:
        with closing(read_all()) as pieces, closing(run.comparison()) as comparison:
            for block in _blocks(run, pieces):
                comparison.unstored(block.joined(), block.schema)
                if comparison.is_done:
                    break
            if not comparison.is_done:
                raise comparison.refusal()
    except StartOver:
        # That would drop the stored elements, which a wrong source must not do.
        _compare(run, read_all)
        raise


def _blocks(run: Run, pieces: Pieces) -> Iterator[Block]:
    """The elements as the writer would store them, up to one that doesn't fit. That may lie beyond the stored ones."""
    options = run.options
    inferrer = TypeInferrer(
        Collecting(options.format.max_element_bytes, options.round_floats), options.hints, options.widen
    )
    buffer = BlockBuffer(run.schema, 0, None, options.format, inferrer, run.scanner())
    for piece in pieces:
        has_failed = False
        try:
            if isinstance(piece, SourceBatch):
                for batch in batches_in(piece.columns, buffer):
                    buffer.add_batch(batch)
            else:
                for element in piece.elements:
                    buffer.add(element)
        except SpecError:
            has_failed = True
        buffer.end_block()
        yield from iter(buffer.take_block, None)
        if has_failed:
            return
