"""An import: from the files that a source stands for, through their format's importer, to the ordinary writer.

A run's marker names its source. If a resume finds the same name there, it skips the stored elements unread. Otherwise,
as after a new download or the repair of a bad line, it reads them from the source and compares them with the stored.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._base.allocator import keep_freed_buffers
from snapshot_io._base.errors import Problem, SnapshotExistsError, SpecError, UnsupportedError, problem_of
from snapshot_io._base.threads import thread_count
from snapshot_io._columns.nests import Path
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._interchange.detection import choose
from snapshot_io._interchange.importer import Importer, ImportRequest, StartOver
from snapshot_io._interchange.listing import list_sources
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._interchange.sources import MemoryWriter, RowsStream, located, rows_in, suggested_hints
from snapshot_io._interchange.text_options import TextOptions
from snapshot_io._schema.field_type import Collecting, FieldType
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.options import Options
from snapshot_io._write.parts import Written
from snapshot_io._write.run import Run
from snapshot_io._write.run_writer import RunWriter

MakeImporter = Callable[[ImportRequest], Importer]


def importer_for(
    sources: Sequence[PathLike],
    target: Storage,
    format: str | None,
    split: str | None,
    field: str | None,
    text: TextOptions,
    storage_options: dict[str, Any] | None,
) -> MakeImporter:
    """The files are listed and their format is chosen now. The result takes the rest of the request."""
    chosen, files, others = choose(list_sources(sources, storage_options, target), format, split)
    if field is not None and chosen != "jsonl":
        what = f"A field names the key that holds a JSON file's records, but {files[0].name} is read as {chosen}."
        raise ValueError(Problem(what, "Leave it out, and `select` from the snapshot.", "Leave --field out."))
    text.refuse_unused(chosen, files[0].name)
    make = FILE_FORMATS[chosen].importer()
    keep_freed_buffers()
    return lambda own: make(files, own._replace(format=chosen, split=split, field=field, others=others, text=text))


def starting_over(run: Run, options: Options, write: Callable[[Run], Snapshot]) -> Snapshot:
    """`write`, with a new run each time that an importer finds its guess about the source wrong."""
    try:
        while True:
            try:
                return write(run)
            except StartOver:
                pass
            run = run.anew(options)
    finally:
        run.abandon()


def request_for(run: Run) -> ImportRequest:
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


def write_in_one_process(importer: Importer, run: Run, skip: int) -> Snapshot:
    with RunWriter(run) as writer, closing(rows_in(importer.read(skip))) as stream:
        if importer.count is not None:
            writer.progress.expect(writer.num_elements - skip + importer.count)
        for rows in stream:
            first = writer.num_elements
            try:
                rows.write_to(writer)
            except (SpecError, UnsupportedError) as error:
                if (refusal := problem_of(error).refusal) is None or rows.place is None:
                    raise
                where = rows.place(rows.start[1] + refusal.element - first)
                stream.close()
                # The importer may get past it by starting over with other types.
                if importer.reconsider():
                    raise StartOver from None
                raise located(error, where, run.start.appended_to is not None) from None
        if not writer.num_elements:
            refuse_to_replace_with_nothing(run)
    return writer.close()


def refuse_to_replace_with_nothing(run: Run) -> None:
    if run.replaces_elements():
        what = f"The source has no elements, so it doesn't replace the snapshot at {run.storage.root}."
        advice = "Check that it was downloaded or written whole. For an empty snapshot, remove the old one first."
        raise SnapshotExistsError(Problem(what, advice))


def source_id_of(importer: Importer) -> str | None:
    """None if a change to the files might not show in it."""
    digest = hashlib.sha256(ascii(importer.description()).encode())
    for file in importer.files:
        if file.modified is None:
            return None
        digest.update(ascii((file.name, file.path, file.size, file.modified)).encode())
    return digest.hexdigest() if importer.files else None


def spec_and_hints(options: Options, importer: Importer) -> tuple[Schema | None, dict[Path, FieldType]]:
    """The user's, and the importer's for what those leave open."""
    if importer.request.has_spec:
        return options.schema, options.hints
    if importer.spec is not None and not options.hints:
        return Schema.declare(importer.spec), {}
    return None, apart_from(suggested_hints(importer), options.hints) | options.hints


def apart_from(suggested: Mapping[Path, FieldType], given: Mapping[Path, FieldType]) -> dict[Path, FieldType]:
    kept = {}
    for path, field in suggested.items():
        if any(path[: len(other)] == other for other in given):
            continue
        if not any(other[: len(path)] == path for other in given):
            kept[path] = field
        else:
            kept |= apart_from({(*path, key): member for key, member in field.members.items()}, given)
    return kept


def resume_position(
    run: Run,
    source_id: str | None,
    metadata: Mapping[str, Any],
    read_all: Callable[[], RowsStream],
    form: str = "",
    later: Written | None = None,
) -> int:
    """How many of the source's elements the run's shards hold. Those of a `later` part are compared with the next."""
    marked_id, _, marked_form = run.found_source.partition(" ")
    has_begun = run.num_elements > run.firsts[0]
    if has_begun and marked_id == source_id and marked_form != form and run.first_file:
        raise StartOver
    # Starting over can't undo what is committed, so that is compared.
    if later or ((marked_id, marked_form) != (source_id, form) and run.has_elements_to_compare):
        _compare(run, read_all, later)
    if marked_id != source_id and not run.first_file and not later:
        run.forget_marked_metadata()
    run.keep_metadata(metadata)
    run.source = f"{source_id or ''} {form}"
    return run.num_elements - run.firsts[0]


def _compare(run: Run, read_all: Callable[[], RowsStream], later: Written | None) -> None:
    options, shards, schema = run.options, later.shards if later else [], later.schema if later else run.schema
    collecting = Collecting(options.format.max_element_bytes, options.round_floats)
    writer = MemoryWriter(schema, TypeInferrer(collecting, options.hints, options.widen), run.scanner())
    try:
        with closing(read_all()) as stream, closing(run.comparison(shards, schema)) as comparison:
            has_failed = False
            while not has_failed and not comparison.is_done and (rows := next(stream, None)) is not None:
                try:
                    rows.write_to(writer)
                except SpecError:  # That element may lie beyond the stored ones.
                    has_failed = True
                for block in writer.take_blocks():
                    comparison.unstored(block.joined(), block.schema)
            if not comparison.is_done:
                raise comparison.refusal()
    except StartOver:
        # That would drop the stored elements, which a wrong source must not do.
        _compare(run, read_all, later)
        raise
