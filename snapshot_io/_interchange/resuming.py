"""Where a conversion carries on, once it is sure that the stored elements are the first of this very source.

A run's marker names its source. If a resume finds the same name there, it skips the stored elements unread. Otherwise,
as after a new download or the repair of a bad line, it reads them from the source and compares them with the stored.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from snapshot_io._errors import SpecError
from snapshot_io._interchange.importer import Batch, Pieces, StartOver
from snapshot_io._types.field_type import Collecting
from snapshot_io._types.fitting import Fitter
from snapshot_io._writer.buffer import Block, BlockBuffer
from snapshot_io._writer.comparing import Comparison
from snapshot_io._writer.run import Run
from snapshot_io._writer.tables import batches_in


def settle_start(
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
        with closing(read_all()) as pieces, closing(Comparison(run)) as comparison:
            for block in _blocks(run, pieces):
                comparison.new_part(block.joined(), block.schema)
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
    fitter = Fitter(Collecting(options.format.max_element_bytes, options.round_floats), options.hints, options.widen)
    buffer = BlockBuffer(run.schema, 0, None, options.format, fitter, run.examiner())
    for piece in pieces:
        has_failed = False
        try:
            if isinstance(piece, Batch):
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
