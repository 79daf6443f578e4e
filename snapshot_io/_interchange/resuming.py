"""Where a conversion carries on, once it is sure that the stored elements are the first of this very source.

A run's marker names its source. If a resume finds the same name there, it skips the stored elements unread. Otherwise,
as after a new download or the repair of a bad line, it reads them from the source and compares them with the stored.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from snapshot_io._errors import Problem, SnapshotExistsError, SpecError
from snapshot_io._interchange.importer import Batch, Pieces, StartOver
from snapshot_io._interchange.labels import with_labels_of
from snapshot_io._types.columns import Column, as_varlen, densified, take_column
from snapshot_io._types.field_type import Collecting
from snapshot_io._types.fitting import Fitter
from snapshot_io._types.widening import convert
from snapshot_io._writer.buffer import Block, BlockBuffer
from snapshot_io._writer.run import Run
from snapshot_io._writer.tables import batches_in


def settle_start(
    run: Run, source_id: str | None, metadata: Mapping[str, Any], read_all: Callable[[], Pieces], form: str = ""
) -> int:
    """How many of the source's elements are stored already. `source_id` is None if a change might not show in it."""
    options = run.options
    marked_first, marked_id, marked_form = [*run.source.split(" "), "", ""][:3]
    if options.mode != "resume":
        first = run.num_elements
    else:
        first = int(marked_first) if marked_first.isdecimal() else 0
    has_begun = run.num_elements > first
    if has_begun and marked_id == source_id and marked_form != form and run.first_file:
        raise StartOver
    # Starting over can't undo what is committed, so that is compared.
    if has_begun and (marked_id, marked_form) != (source_id, form):
        _compare(run, first, read_all)
    if not options.metadata_given and not run.appends and marked_id != source_id:
        # Where nothing is stored, nothing has shown that the marker's metadata are those of this source.
        if has_begun:
            metadata = with_labels_of(json.loads(options.sink.metadata_json), metadata)
        run.options = dataclasses.replace(options.with_metadata(metadata), metadata_given=False)
    if options.format.shards_hold_schema:
        run.source = f"{first} {source_id or ''} {form}"
        run.mark_pending()
    return run.num_elements - first


def _compare(run: Run, first: int, read_all: Callable[[], Pieces]) -> None:
    try:
        with closing(read_all()) as pieces:
            _compare_pieces(run, first, pieces)
    except StartOver:
        # That would drop the stored elements, which a wrong source must not do.
        _compare(run, first, read_all)
        raise


def _compare_pieces(run: Run, first: int, pieces: Pieces) -> None:
    stored, position = run.stored(), first
    root = stored.projection.schema.root
    try:
        for block in _blocks(run, pieces, run.num_elements - first):
            count = min(block.size, run.num_elements - position)
            old = stored.gather(np.arange(position, position + count))
            pairs = zip(convert(root, old.columns, count, block.schema.root), block.joined().columns, strict=True)
            if not all(_are_equal(ours, theirs[:count]) for ours, theirs in pairs):
                break
            position += count
            if position == run.num_elements:
                return
    except SpecError:
        pass
    what = f"{run.storage.root} can't be resumed from this source, which doesn't start with the elements stored there."
    advice = "Pass the source that the write began with, or start again with {}."
    if run.appends:
        advice = "Pass the source that the write began with. Or add this one with {1}, or replace everything with {0}."
    in_python, in_command = ('mode="overwrite"', 'mode="append"'), ("--overwrite", "--append")
    raise SnapshotExistsError(Problem(what, advice.format(*in_python), advice.format(*in_command)))


def _blocks(run: Run, pieces: Pieces, count: int) -> Iterator[Block]:
    """At least the first `count` elements if there are so many, as the writer would store them."""
    options = run.options
    fitter = Fitter(Collecting(options.format.max_element_bytes, options.round_floats), options.hints, options.widen)
    buffer = BlockBuffer(run.schema, 0, None, options.format, fitter, run.examiner())
    for piece in pieces:
        if isinstance(piece, Batch):
            for batch in batches_in(piece.columns, buffer):
                buffer.add_batch(batch)
        else:
            for element in piece.elements[: count - buffer.num_elements]:
                buffer.add(element)
        buffer.end_block()
        yield from iter(buffer.take_block, None)
        if buffer.num_elements >= count:
            return


def _are_equal(first: Column, second: Column) -> bool:
    a, b = as_varlen(first), as_varlen(second)
    sizes = np.diff(a.offsets)
    if not np.array_equal(sizes, np.diff(b.offsets)):
        return False
    # What has no items may have been given any shape.
    filled = np.flatnonzero(sizes)
    a, b = (as_varlen(densified(take_column(column, filled))) for column in (a, b))
    rank = min(a.shapes.shape[1], b.shapes.shape[1])
    if not np.array_equal(a.shapes[:, :rank], b.shapes[:, :rank]):
        return False
    if a.values.dtype == object:
        return bool(a.values.tolist() == b.values.tolist())
    return a.values.tobytes() == b.values.tobytes()
