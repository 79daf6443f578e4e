"""What a format has to offer for its files to be imported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from snapshot_io._interchange.file_columns import FileColumns
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import ALL
from snapshot_io._lazy import cached_property
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.nests import Path
from snapshot_io._types.schema import Schema


class Request(NamedTuple):
    """What the user has asked for."""

    split: str | None = None
    threads: int = 1
    has_spec: bool = False  # The user has given the whole spec, so the importer's spec and hints go unused.
    hinted: frozenset[tuple[str | int, ...]] = frozenset()  # The fields that the user has given hints for.
    widen: bool = True
    stored: Schema | None = None  # Of the elements that an append or a resume comes after.
    appended_to: Schema | None = None  # Of those that starting over can't undo. If that is all, it is `stored`.
    given: Mapping[Path, FieldType] = {}  # The user's hints, or their spec at the empty path.
    is_resumable: bool = False
    field: str | None = None  # The key of a JSON file's object that holds the records.
    others: Sequence[SourceFile] = ()  # For "files": those of the splits that are not imported.


class Batch(NamedTuple):
    """What `Writer.write_batch` takes. `place` tells where a row of it lies in the file, such as "offset 120"."""

    columns: Any
    file: SourceFile
    place: Callable[[int], str]
    size: int = 0  # The number of rows, unless `columns` is a table.


class Elements(NamedTuple):
    """Some elements as `Writer.write` takes them. `place` is as for a Batch, and names the file if `file` is None."""

    elements: Sequence[Any]
    file: SourceFile | None
    place: Callable[[int], str]


class StartOver(Exception):
    """From `pieces`: the importer has learnt that what it has yielded must have another form, and will give that."""


Pieces = Generator[Batch | Elements, None, None]


class Importer(ABC):
    """Reads some files of one format. The constructor is quick, and leaves reading to `prepare` and `pieces`.

    The attributes are looked at after `prepare`. What the user has given wins over `metadata`, `spec` and `hints`.
    """

    def __init__(self, files: Sequence[SourceFile], request: Request) -> None:
        self.files = files  # An importer that finds its data files itself puts them here: a resume checks them.
        self.request = request
        self.metadata: dict[str, Any] = {}
        self.spec: Any = None
        self.hints: Mapping[Any, Any] = {}
        self.count: int | None = None  # Of all elements, for the progress bar.
        self.form = ""  # Names a guess or a description that shapes the elements. A resume discards those of another.

    def prepare(self) -> None:  # noqa: B027
        """Read what has to be known before the first element, with a first pass if need be."""

    @abstractmethod
    def pieces(self, skip: int) -> Pieces:
        """The elements after the first `skip`, a few MiB at a time. It may be called more than once.

        `skip` is never more than an earlier call on the same files has yielded.
        """

    def read(self, skip: int) -> Pieces:
        """The pieces, with the columns of their files. A piece that names no file must have those already."""
        with closing(self.pieces(skip)) as pieces:
            for piece in pieces:
                if not self.file_columns or piece.file is None:
                    yield piece
                elif isinstance(piece, Batch):
                    yield piece._replace(
                        columns=self.file_columns.added_to_batch(piece.columns, piece.size, piece.file)
                    )
                else:
                    yield piece._replace(elements=self.file_columns.added_to_elements(piece.elements, piece.file))

    @cached_property
    def file_columns(self) -> FileColumns:
        return FileColumns(self.files, with_split=self.request.split == ALL)

    def reconsider(self) -> bool:
        """The writer has refused an element. Say whether `spec` or `hints` now differ, so that it should start over."""
        return False
