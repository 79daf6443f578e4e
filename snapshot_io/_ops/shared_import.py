"""An import by several processes: a job with no function, which goes on from whatever an earlier attempt has stored.

The shards of an attempt by one process, and the leading parts of one whose files have changed since, are a number of
elements with no key. A reading finds where they end, and a receipt then makes them a part like any other.
"""

import os
from contextlib import closing

from snapshot_io._base.errors import Problem, SnapshotExistsError
from snapshot_io._catalog.metadata import elements_in
from snapshot_io._interchange.importer import Importer
from snapshot_io._interchange.importing import resume_position, source_id_of, spec_and_hints
from snapshot_io._interchange.sources import FileSource, rows_in
from snapshot_io._ops.job import GUESS, MAP, SECTION_BYTES, Job, digest_of, digest_of_types, guess_of, merged
from snapshot_io._ops.tasks import Work
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._write.options import Options
from snapshot_io._write.parts import START, KeyedPart, PartWriter, Position, Written, finished_parts, without_overlaps
from snapshot_io._write.run import Run

_SOURCE = "the files"


def import_in_parts(importer: Importer, run: Run, options: Options, processes: int) -> Snapshot | None:
    """None if there is nothing to share, and no part to go on from."""
    found = finished_parts(run)
    if found and run.found_source == MAP:
        what, advice = f"{run.storage.root} holds the parts of an interrupted `map`.", "Resume that, or start anew with"
        raise SnapshotExistsError(Problem(what, f'{advice} mode="overwrite".', f"{advice} --overwrite."))
    source = FileSource(importer, SECTION_BYTES)
    if not found and not (source.is_portable and len(source.sizes) > 1):
        return None
    importer.request = importer.request._replace(threads=1)
    source_id = source_id_of(importer) or os.urandom(16).hex()
    identity = {_SOURCE: digest_of(source_id, source.sizes)}
    parts = [part for part in found if part.identity[_SOURCE] == identity[_SOURCE]]
    identity[GUESS] = guess_of(importer, parts, digest_of_types(options))
    run.bind(*spec_and_hints(options, importer))
    later = None if parts else _leading(found, run)
    skip = resume_position(run, source_id, importer.metadata, lambda: rows_in(importer.read(0)), importer.form, later)
    writer = PartWriter.of(run)
    # The first part counts the run's own shards too, of which some may have been lost since.
    parts = [part for part in parts if part.start != START or part.count == skip + elements_in(part.written.shards)]
    if (skip or later) and all(part.start != START for part in parts):
        written = later or Written((), None, ({}, 0), frozenset())
        count = skip + elements_in(written.shards)
        parts.append(writer.with_receipt(KeyedPart(START, _position_after(count, source), count, written, identity)))
    return Job(run, source, Work(writer, source, identity), parts, min(processes, len(source.sizes))).run()


def _leading(found: list[KeyedPart], run: Run) -> Written | None:
    """The latest attempt's parts, up to the first gap."""
    leading: list[KeyedPart] = []
    schema, writer = run.schema, PartWriter.of(run)
    for part in without_overlaps(part for part in found if part.identity == found[0].identity):
        if part.start != (leading[-1].stop if leading else START):
            break
        leading.append(part)
        schema = writer.joined_schema(schema, part.written.schema if part.written.entries else None, "A finished part")
    return merged(leading, schema, {}).written if any(part.written.entries for part in leading) else None


def _position_after(count: int, source: FileSource) -> Position:
    end = len(source.sizes), 0
    with closing(source.reading(START, end, False)) as reading:
        while (rows := reading.peek()) is not None:
            if count < rows.size:
                return rows.start[0], rows.start[1] + count
            count -= reading.take().size
    return end
