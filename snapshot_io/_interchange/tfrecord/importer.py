"""The importer of TFRecord files, whose records become dicts of features, or bytes.

What a feature becomes is a fact about the whole source. The first records nearly always show it, so an import starts
on their word. If a later record shows more, the rest is only surveyed, and the import starts over. An import that is
meant to be resumed surveys everything first, so that it never stores what it has to discard.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice

from snapshot_io._base.threads import in_background
from snapshot_io._columns.columns import object_array
from snapshot_io._columns.nests import Path
from snapshot_io._interchange.importer import Elements, Importer, Pieces, SourceBatch, StartOver
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.tfrecord.layout import ElementLayout, FeatureSurvey
from snapshot_io._interchange.tfrecord_parsing import Examples, NotAnExample, Records, parse_examples, records_in
from snapshot_io._schema.field_type import FieldType

_MOST_CELLS = 1 << 21  # In a batch. A feature takes room also in the records that lack it.

_Parsed = tuple[Records, Examples | NotAnExample | None]


class TFRecordImporter(Importer):
    """The importer of TFRecord files, which finds the features' types from the records."""

    def prepare(self) -> None:
        request = self.request
        target: dict[Path, FieldType] = {} if request.appended_to is None else {(): request.appended_to.root}
        self._survey = FeatureSurvey({**target, **request.given})
        self._lengths: dict[SourceFile, int] = {}  # In records, of the files that have been read to their end.
        self._decide_layout(
            self._parsed(0, request.threads if request.is_resumable else 1), is_guess=not request.is_resumable
        )

    def _decide_layout(self, parsed: Generator[_Parsed, None, None], is_guess: bool = False) -> None:
        with closing(parsed):
            self._add_to_survey(islice(parsed, 1) if is_guess else parsed)
        self._is_guessing = is_guess
        self.form = self._survey.layout().digest()

    def reconsider(self) -> bool:
        """What the writer has refused may have been due to the guess."""
        guess = self.form
        if self._is_guessing:
            self._decide_layout(self._parsed(0, self.request.threads))
        return self.form != guess

    def pieces(self, skip: int) -> Pieces:
        layout = self._survey.layout()
        with closing(self._parsed(skip, self.request.threads)) as parsed:
            for records, examples in parsed:
                self._add_to_survey([(records, examples)])
                earlier, layout = layout, self._survey.layout()
                if not layout.agrees_with(earlier):
                    self._decide_layout(parsed)
                    raise StartOver
                yield from _pieces(records, examples, layout)

    def _parsed(self, skip: int, threads: int) -> Generator[_Parsed, None, None]:
        def parsed() -> Generator[_Parsed, None, None]:
            with closing(self._records(skip)) as pieces:
                yield from map(self._parse, pieces)

        return in_background(parsed(), threads)

    def _records(self, skip: int) -> Generator[Records, None, None]:
        for file in self.files:
            if file not in self._lengths or skip < self._lengths[file]:
                self._lengths[file] = yield from records_in(file, skip)
            skip = max(skip - self._lengths[file], 0)
        if len(self._lengths) == len(self.files):
            self.count = sum(self._lengths.values())

    def _parse(self, records: Records) -> _Parsed:
        if self._survey.wants_bytes:
            return records, None
        try:
            return records, parse_examples(records)
        except NotAnExample as error:
            return records, NotAnExample(error.row)  # Without the traceback, which holds on to much.

    def _add_to_survey(self, parsed: Iterable[_Parsed]) -> None:
        for records, examples in parsed:
            if isinstance(examples, Examples):
                self._survey.add(examples, records)
            elif examples is not None and not self._survey.wants_bytes:
                self._fall_back_to_bytes(records, examples.row)
            if self._survey.wants_bytes:
                return

    def _fall_back_to_bytes(self, records: Records, row: int) -> None:
        if self._survey.layout().width or (row and any(parse_examples(records.cut(0, row)))):
            advice = "Remove it, or to import every record as bytes, call convert with spec=sio.TensorSpec((), bytes)."
            reason = "this record is not an Example, although earlier ones are"
            raise records.file.unsupported(records.place(row), reason, advice)
        self._survey.wants_bytes = True


def _pieces(
    records: Records, examples: Examples | NotAnExample | None, layout: ElementLayout
) -> Iterator[SourceBatch | Elements]:
    if not layout.are_examples or not isinstance(examples, Examples):
        yield records.as_piece(object_array(records.strings()))
    elif records.size * layout.width <= _MOST_CELLS:
        yield records.as_piece(layout.batch(examples, records.size))
    else:
        for some in records.in_groups_of(_MOST_CELLS // layout.width):
            yield some.as_piece(layout.batch(parse_examples(some), some.size))
