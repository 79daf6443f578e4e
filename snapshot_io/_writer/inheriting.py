"""What a write inherits from the snapshot that it adds to and from those that it copies: metadata and layout."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from snapshot_io._errors import SpecError
from snapshot_io._formats.format import Layout
from snapshot_io._formats.salvaging import Salvageable
from snapshot_io._formats.table import Table
from snapshot_io._store.labels import LABEL_NAMES, classes_in, joined_metadata
from snapshot_io._views.composed import ComposedTable
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._writer.options import Options


class Metadata(NamedTuple):
    """The origins of a write's metadata. No key is ever erased, and one that the user gives wins."""

    given: dict[str, Any]
    source: Mapping[str, Any]  # Of the elements that are written.
    stored: dict[str, Any]  # Of the snapshot that is added to, or of the interrupted run.

    def joined(self, target: str, follows_others: bool) -> dict[str, Any]:
        """`follows_others` is for an append, which takes only class names from its source. A clash raises SpecError."""
        new = {**self.source, **self.given}
        for field, names in classes_in(self.source).items():
            with suppress(SpecError):  # Other names that the user gives rename the source's classes.
                new = joined_metadata({"given": new, "source": {LABEL_NAMES: {field: names}}})
        if follows_others:
            # The given names may be the stored ones passed again, and must not hide a clash with the source.
            joined_metadata({target: self.stored, "the source": self.source})
        classes = _only_classes(joined_metadata({target: self.stored, "this write": new}))
        return ({} if follows_others else new) | self.stored | self.given | classes


def classes_of(elements: object) -> dict[str, Any]:
    """The metadata that gives elements their meaning, if they are a snapshot's."""
    return _only_classes(view_of(elements).metadata()) if isinstance(elements, Snapshot) else {}


def _only_classes(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {LABEL_NAMES: classes} if (classes := classes_in(metadata)) else {}


def with_layout_of(sources: Iterable[Table | Salvageable], options: Options) -> Options:
    """The options of a rewrite. The sources have to agree on a compression, and for the rest the first decides."""
    nested = [source.stored_tables() if isinstance(source, ComposedTable) else [source] for source in sources]
    stored = [source for own in nested for source in own]
    layouts = list(map(options.format.layout_of, [source for source in stored if source.stated_length != 0] or stored))
    if len({layout.compression for layout in layouts} - {None}) > 1:
        options = options.inheriting(Layout(next(iter(options.format.compressions))))
    for layout in layouts:
        options = options.inheriting(layout)
    return options
