"""The importer of TFRecord files, whose records become dicts of features, or bytes.

What a feature becomes is a fact about the whole source. The first records nearly always show it, so an import starts
on their word. If a later record shows more, the rest is only surveyed, and the import starts over. An import that is
meant to be resumed surveys everything first, so that it never stores what it has to discard.
"""

import hashlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.errors import Problem, SpecError
from snapshot_io._base.limits import MAX_FEATURES
from snapshot_io._base.threads import in_background
from snapshot_io._columns.batches import ListBatch
from snapshot_io._columns.columns import TensorSpec, object_array
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import EXACT_IN_FLOAT64, Array
from snapshot_io._columns.foreign import in_lists
from snapshot_io._columns.nests import Path
from snapshot_io._interchange.importer import Elements, Importer, Pieces, Section, SourceBatch, StartOver
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.tfrecord_parsing import (
    BYTES_LIST,
    FLOAT_LIST,
    INT64_LIST,
    KIND_NAMES,
    NO_KIND,
    Examples,
    FeatureColumn,
    FeatureListColumn,
    NotAnExample,
    Records,
    in_rows,
    parse_examples,
    records_in,
    too_many_features,
    values_of,
)
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.selection import branches

_MOST_CELLS = 1 << 21  # In a batch. A feature takes room also in the records that lack it.

_Parsed = tuple[Records, Examples | NotAnExample | None]


class Form(NamedTuple):
    """A feature's form: the kinds that it has had values of, and whether it is an array. Its repr is hashed."""

    kinds: tuple[int, ...]
    is_array: bool


class ElementLayout(NamedTuple):
    """The layout of the element that a record becomes. Without `are_examples`, that is the record's bytes."""

    are_examples: bool
    context: dict[str, Form]
    feature_lists: dict[str, Form]

    @property
    def width(self) -> int:
        return len(self.context) + len(self.feature_lists)

    def digest(self) -> str:
        """A run's marker stores this, and a resume compares it, so the hashed text must never change."""
        text = f"Layout(are_examples={self.are_examples}, context={self.context!a}, "
        return hashlib.sha256(f"{text}feature_lists={self.feature_lists!a})".encode()).hexdigest()

    def agrees_with(self, earlier: "ElementLayout") -> bool:
        """Whether the records that showed `earlier` become the same elements under this one."""
        pairs = [(self.context, earlier.context), (self.feature_lists, earlier.feature_lists)]
        if self.are_examples != earlier.are_examples or any(ours.keys() != theirs.keys() for ours, theirs in pairs):
            return False
        return all(
            theirs[name] in (form, Form((), form.is_array)) for ours, theirs in pairs for name, form in ours.items()
        )

    def batch(self, examples: Examples, count: int) -> Any:
        context = {name: _column(examples.context.get(name), form, count) for name, form in self.context.items()}
        if not self.feature_lists:
            return context
        lists = {
            name: _lists(examples.feature_lists.get(name), form, count) for name, form in self.feature_lists.items()
        }
        return {"context": context, "feature_lists": lists}


@dataclass
class _SeenFeature:
    """The kinds and numbers of values that one feature has had, and where."""

    title: str
    has_several: bool = False
    places: dict[int, str] = field(default_factory=dict)  # Where each kind first had a value.
    inexact_place: str = ""  # Where it first had an integer that is no float64.

    def add(self, feature: FeatureColumn, records: Records, steps_of: FeatureListColumn | None = None) -> None:
        def place(index: Any) -> str:
            row = int(feature.rows[index]) if steps_of is None else steps_of.row_of(int(index))
            return records.file.at(records.place(row))

        self.has_several = self.has_several or bool(feature.counts.max(initial=0) > 1)
        for kind in sorted(feature.values.keys() - self.places.keys(), key=feature.first_with):
            self.places[kind] = place(feature.first_with(kind))
        if not self.inexact_place and (index := _first_inexact(feature)) is not None:
            self.inexact_place = place(index)
        if len(self.places) > 1:
            self._refuse_clash()

    def _refuse_clash(self) -> None:
        if BYTES_LIST in self.places:
            found = " and ".join(f"{KIND_NAMES[kind]} ({place})" for kind, place in self.places.items())
        elif self.inexact_place:
            found = f"float32 ({self.places[FLOAT_LIST]}) and an int64 that no float holds ({self.inexact_place})"
        else:
            return
        advice = "Write it with one kind throughout, or convert files that differ in it to snapshots of their own."
        raise SpecError(Problem(f"{self.title} has {found}, and no one type holds both.", advice))


def _first_inexact(feature: FeatureColumn) -> int | None:
    integers = feature.values.get(INT64_LIST)
    if integers is None or -EXACT_IN_FLOAT64 <= integers.min() <= integers.max() <= EXACT_IN_FLOAT64:
        return None
    floats = integers.astype(np.float64)
    is_inexact = np.where(floats < 2.0**63, floats, 0).astype(np.int64) != integers
    if not is_inexact.any():
        return None
    return int(np.cumsum(feature.counts * (feature.kinds == INT64_LIST)).searchsorted(is_inexact.argmax(), "right"))


class FeatureSurvey:
    """The survey of all the features so far.

    `expected` has types that the snapshot is to have, by path. Where one is an array, so is that feature.
    """

    def __init__(self, expected: Mapping[Path, FieldType]) -> None:
        # Also set once some record is no Example.
        self.wants_bytes = () in expected and expected[()].spec == TensorSpec((), bytes)
        self._has_content = False
        self._context: dict[str, _SeenFeature] = {}
        self._lists: dict[str, _SeenFeature] = {}
        self._expected_axes = {
            (*path, *inner_path): inner.num_axes
            for path, outer in expected.items()
            for inner_path, inner in [((), outer), *branches(outer)]
        }

    def add(self, examples: Examples, records: Records) -> None:
        """Raises SpecError if a feature has had values that don't go together."""
        self._has_content = self._has_content or bool(np.not_equal(*records.payloads).any())
        for name, feature in examples.context.items():
            self._context.setdefault(name, _SeenFeature(f"The feature {name!r}")).add(feature, records)
        for name, lists in examples.feature_lists.items():
            self._lists.setdefault(name, _SeenFeature(f"The feature list {name!r}")).add(lists.steps, records, lists)
        if len(self._context) + len(self._lists) > MAX_FEATURES:
            raise too_many_features(records)

    def layout(self) -> ElementLayout:
        if self.wants_bytes or not self._has_content:
            return ElementLayout(False, {}, {})
        context = self._forms(self._context, ("context",) if self._lists else (), 0)
        return ElementLayout(True, context, self._forms(self._lists, ("feature_lists",), 1))

    def _forms(self, features: dict[str, _SeenFeature], path: Path, outer_axes: int) -> dict[str, Form]:
        forms = {}
        for name, seen in sorted(features.items()):
            is_array = seen.has_several or self._expected_axes.get((*path, name), 0) > outer_axes
            forms[name] = Form(tuple(sorted(seen.places)), is_array)
        return forms


def _column(feature: FeatureColumn | None, form: Form, count: int) -> Any:
    """The batch of `count` rows, with None where the feature is missing."""
    if feature is None:
        return None
    is_there = feature.kinds != NO_KIND if form.is_array else feature.counts > 0
    if not is_there.any():
        return None
    values = _values(feature, form)
    present = _in_arrays(values, feature.counts[is_there]) if form.is_array else values
    return in_rows(present, feature.rows[is_there], count)


def _values(feature: FeatureColumn, form: Form) -> Array:
    if len(form.kinds) == 1:
        (kind,) = form.kinds
        return values_of(feature, kind)
    kinds = np.repeat(feature.kinds, feature.counts)
    values = np.empty(len(kinds), np.float64)
    for kind, own in feature.values.items():
        with np.errstate(invalid="ignore"):  # For a signalling NaN.
            values[kinds == kind] = own
    return values


def _in_arrays(items: Array, lengths: Array) -> Any:
    if len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])
    return in_lists(items, lengths)


def _lists(lists: FeatureListColumn | None, form: Form, count: int) -> Any:
    if lists is None:
        return None
    steps = _column(lists.steps, form, len(lists.steps.rows))
    return in_rows(ListBatch(steps, offsets_of(lists.lengths)), lists.rows, count)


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
        return self._pieces_of(self._parsed(skip, self.request.threads), is_section=False)

    def sections(self, size: int) -> list[Section]:
        return [Section(file.known_size, partial(self._section, file)) for file in self.files]

    def _section(self, file: SourceFile) -> Pieces:
        return self._pieces_of((self._parse(records) for records in records_in(file)), is_section=True)

    def _pieces_of(self, parsed: Generator[_Parsed, None, None], is_section: bool) -> Pieces:
        layout = self._survey.layout()
        with closing(parsed):
            for records, examples in parsed:
                self._add_to_survey([(records, examples)])
                earlier, layout = layout, self._survey.layout()
                if not layout.agrees_with(earlier):
                    if not is_section:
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
