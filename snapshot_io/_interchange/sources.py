"""Sources of a `map` or an import: files or views as numbered sections, which can be read from any position.

Where sections and their pieces end follows from the source alone. A reading that starts inside a section passes over
the pieces before it. So what a function is given doesn't depend on who reads it, or on where a part has ended.
"""

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial, reduce
from typing import Any, NamedTuple

from snapshot_io._base.errors import Problem, SnapshotError, SpecError, UnsupportedError, problem_of
from snapshot_io._base.limits import GIB
from snapshot_io._catalog.labels import joined_metadata
from snapshot_io._columns.columns import Chunk, estimated_bytes, with_objects
from snapshot_io._columns.nests import Path
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.registry import FORMATS
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._interchange.importer import Elements, Importer, Pieces, Section, SourceBatch
from snapshot_io._interchange.json_survey import JsonSurvey
from snapshot_io._interchange.source_file import PipedFile
from snapshot_io._schema.field_type import Collecting, FieldType
from snapshot_io._schema.kinds import JsonType
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._schema.schema import Schema, checked_hints
from snapshot_io._schema.selection import branches
from snapshot_io._storage.base import Storage
from snapshot_io._views.composed import part_of
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._views.view import View
from snapshot_io._write.buffer import Block, BlockBuffer
from snapshot_io._write.parts import Position
from snapshot_io._write.shard_writer import ElementWriter, write_chunk
from snapshot_io._write.tables import batches_in

Hints = Mapping[Path, FieldType]
RowsStream = Generator["Rows", None, None]


class TypedChunk(NamedTuple):
    """Some elements as columns, with their schema."""

    schema: Schema
    chunk: Chunk


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Some consecutive elements of one section."""

    values: list[Any] | TypedChunk | SourceBatch
    size: int
    start: Position
    place: Callable[[int], str] | None  # Of an element, by its number in the section. It may not be pickled.
    bytes_each: float = 0  # An estimate of what an element takes in the source, or 0.

    @property
    def stop(self) -> Position:
        return self.start[0], self.start[1] + self.size

    def cut(self, start: int, stop: int) -> "Rows":
        """A SourceBatch has to be typed first."""
        if stop - start == self.size:
            return self
        values = self.values
        assert not isinstance(values, SourceBatch)
        values = (
            values[start:stop] if isinstance(values, list) else values._replace(chunk=values.chunk.cut(start, stop))
        )
        return Rows(values, stop - start, (self.start[0], self.start[1] + start), self.place, self.bytes_each)

    def elements(self) -> Iterable[Any]:
        if isinstance(self.values, TypedChunk):
            return self.values.schema.root.elements(self.values.chunk.columns, self.size)
        assert isinstance(self.values, list)
        return self.values

    def estimated_bytes(self, size_of: Callable[[Any], int]) -> int:
        if isinstance(self.values, TypedChunk):
            return sum(map(estimated_bytes, self.values.chunk.columns))
        assert isinstance(self.values, list)
        return size_of(self.values[self.size // 2]) * self.size

    def write_to(self, writer: ElementWriter) -> None:
        if isinstance(self.values, TypedChunk):
            write_chunk(writer, *self.values)
        elif isinstance(self.values, SourceBatch):
            writer.write_batch(self.values.columns)
        else:
            writer.write_more(self.values)


def rows_in(pieces: Pieces, section: int = 0, first: int = 0) -> RowsStream:
    file, in_file = None, 0
    with closing(pieces):
        for piece in pieces:
            values = piece if isinstance(piece, SourceBatch) else list(piece.elements)
            size = len(values) if isinstance(values, list) else values.length
            file, in_file = piece.file, size + (in_file if piece.file is file else 0)
            bytes_each = file.streamed / in_file if file is not None and size else 0
            # A table with no rows still has its columns' types for the writer.
            yield Rows(values, size, (section, first), partial(_place_in, piece, first), bytes_each)
            first += size


def _place_in(piece: SourceBatch | Elements, first: int, number: int) -> str:
    place = piece.place(number - first)
    return place if piece.file is None else piece.file.at(place)


def located(error: SnapshotError, where: str, appends: bool = False) -> SnapshotError:
    """The writer's refusal of an element, with the place that the element came from."""
    problem = problem_of(error)
    assert problem.refusal is not None
    if appends and problem.refusal.needs_json:
        advice = "An append can't change the type of a stored field. Convert all the data in one go."
        return type(error)(Problem(problem.refusal._replace(remedy="").told(where), advice))
    return type(error)(problem.restated(problem.refusal.told(where)))


class MemoryWriter:
    """A writer whose blocks stay in memory."""

    def __init__(self, schema: Schema | None, inferrer: TypeInferrer, scanner: ValueScanner) -> None:
        self.buffer = BlockBuffer(schema, 0, GIB, FORMATS["columnar"], inferrer, scanner)

    def write_batch(self, batch: Any) -> None:
        for piece in batches_in(batch, self.buffer):
            self.buffer.add_batch(piece)

    def write_more(self, elements: Iterable[Any]) -> None:
        remaining = iter(elements)
        while self.buffer.add_until_full(remaining):
            self.buffer.end_block()

    def take_blocks(self) -> list[Block]:
        self.buffer.end_block()
        return list(iter(self.buffer.take_block, None))


def typed(rows: Sequence[Rows], hints: Hints) -> TypedChunk:
    """Consecutive rows as a snapshot of them would give them. Raises SpecError, which numbers them from 0."""
    chunks = [one.values for one in rows if isinstance(one.values, TypedChunk)]
    if len(chunks) == len(rows):
        schema = reduce(lambda a, b: a if a is b else a.joined(b, "The next file"), (own for own, _ in chunks))
        return TypedChunk(schema, Block(schema, [(own.root, chunk) for own, chunk in chunks]).joined())
    root = hints.get(())
    inferrer = TypeInferrer(Collecting(), {} if root else hints, widen=True)
    writer = MemoryWriter(Schema(root) if root else None, inferrer, ValueScanner())
    for one in rows:
        one.write_to(writer)
    blocks = writer.take_blocks()
    size, columns = Block(blocks[-1].schema, [own for block in blocks for own in block.chunks]).joined()
    return TypedChunk(blocks[-1].schema, Chunk(size, list(map(with_objects, columns))))


def as_batch(rows: Sequence[Rows], hints: Hints) -> Any:
    """Where the values in a field of JSON files clash, they stay as they are."""
    try:
        schema, chunk = typed(rows, hints)
    except (SpecError, UnsupportedError):
        if not all(isinstance(one.values, list) for one in rows):
            raise
        survey = JsonSurvey()
        survey.add([element for one in rows for element in one.elements()], hints)
        schema, chunk = typed(rows, {path: Schema.declare(JsonSpec()).root for path in survey.json_paths()} | {**hints})
    return schema.root.batch(chunk.columns)


def json_fields_in(schema: Schema) -> dict[Path, FieldType]:
    """No batch shows that its values are JSON, so a copy that infers its spec anew has to be told."""
    fields = [((), schema.root), *branches(schema.root)]
    return {path: inner for path, field in fields if isinstance(inner := field.without_gaps(), JsonType)}


def suggested_hints(importer: Importer) -> dict[Path, FieldType]:
    """A spec for the whole element has the empty path."""
    return checked_hints(importer.hints) if importer.spec is None else {(): Schema.declare(importer.spec).root}


class Reading:
    """A pass over a source, from which rows are taken as they are needed."""

    def __init__(self, stream: Iterator[Rows], stop: Position, hints: Hints | None) -> None:
        """With `hints`, each SourceBatch is typed. Without, that happens only to one that has to be cut."""
        self._stream, self._stop, self._hints = stream, stop, hints
        self._held: list[Rows] = []  # The next one is the last.

    def peek(self) -> Rows | None:
        if not self._held and (rows := next(self._stream, None)) is not None:
            self._held.append(rows)
        return self._held[-1] if self._held and self._held[-1].start < self._stop else None

    def take(self, most: int = sys.maxsize) -> Rows:
        """After a `peek` that has found some."""
        rows = self._held.pop()
        if rows.stop > self._stop:
            most = min(most, self._stop[1] - rows.start[1])
        if isinstance(rows.values, SourceBatch) and (self._hints is not None or most < rows.size) and rows.size:
            try:
                rows = dataclasses.replace(rows, values=typed([rows], self._hints or {}))
            except (SpecError, UnsupportedError) as error:
                if (refusal := problem_of(error).refusal) is None or rows.place is None:
                    raise
                raise located(error, rows.place(rows.start[1] + refusal.element)) from None
        if most < rows.size:
            self.put_back(rows.cut(most, rows.size))
        return rows.cut(0, min(most, rows.size))

    def put_back(self, rows: Rows) -> None:
        self._held.append(rows)

    def skip_to(self, position: Position) -> None:
        while (rows := self.peek()) is not None and rows.start < position:
            if rows.stop <= position:
                self._held.pop()
            else:
                self.take(position[1] - rows.start[1])

    def close(self) -> None:
        self._held.clear()
        if isinstance(self._stream, Generator):
            self._stream.close()


def lives_in_memory(storage: Storage) -> bool:
    return "memory://" in storage.root


class Source(ABC):
    """The elements that a job reads."""

    sizes: list[int]  # Of its sections: their stored bytes, or where it `can_seek` their lengths.
    count: int | None
    metadata: Mapping[str, Any]
    hints: Hints  # The types that the source gives some of its fields.
    can_seek = False  # Whether starting inside a section is cheap.
    is_portable: bool  # Whether another process can read it.
    importer: Importer | None = None

    @abstractmethod
    def rows(self, section: int, start: int, stop: int | None) -> RowsStream:
        """Those of one section. Unless it `can_seek`, that is all of them."""

    def reading(self, start: Position, stop: Position, for_function: bool) -> Reading:
        def stream() -> RowsStream:
            for section in range(start[0], stop[0] + bool(stop[1])):
                own = self.rows(section, start[1] * (section == start[0]), stop[1] if section == stop[0] else None)
                with closing(own):
                    yield from (rows for rows in own if rows.size or not for_function)

        return Reading(stream(), stop, self.hints if for_function else None)


class ViewSource(Source):
    """Views, each of which is a section."""

    can_seek = True

    def __init__(self, views: Sequence[View]) -> None:
        for view in views:
            view.projection.refuse_opaque_fields()
        self.views = views
        self.sizes = [view.length() for view in views]
        self.count = sum(self.sizes)
        self.metadata = joined_metadata({f"source {n} ({v.table.name})": v.metadata() for n, v in enumerate(views)})
        self.hints = {path: field for v in views for path, field in json_fields_in(v.projection.outline).items()}
        self.id = "".join(f"{view.fingerprint}," for view in views)
        self.is_portable = not any(lives_in_memory(table.storage) for table in self._stored_tables())

    def _stored_tables(self) -> list[Any]:
        tables = (member.table for view in self.views for member in view.family())
        return [table for table in tables if hasattr(table, "storage")]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The caller holds the revisions. A worker that outlives its job would keep an overwrite from freeing them.
        vars(self).update(state)
        for table in self._stored_tables():
            if isinstance(table, ListedTable):
                table.let_go()

    def all_rows(self) -> RowsStream:
        for section in range(len(self.views)):
            yield from self.rows(section, 0, None)

    def rows(self, section: int, start: int, stop: int | None) -> RowsStream:
        view = self.views[section]
        stop = self.sizes[section] if stop is None else stop
        place = "element {}" + f" of source {section}" * (len(self.views) > 1)
        if stop - start < self.sizes[section]:
            view = view.in_order(part_of(view.order, start, stop))
        with closing(view.chunks()) as chunks:
            for chunk in chunks:
                yield Rows(TypedChunk(view.projection.schema, chunk), chunk.size, (section, start), place.format, 1)
                start += chunk.size


class FileSource(Source):
    """An importer's sections, with the small ones joined until they have about `size` bytes."""

    importer: Importer

    def __init__(self, importer: Importer, size: int) -> None:
        self.importer = importer
        self.count, self.metadata = importer.count, importer.metadata
        files, sections = importer.files, importer.sections(size)
        is_here = any(isinstance(file, PipedFile) or lives_in_memory(file.storage) for file in files)
        self.is_portable = sections is not None and not is_here
        if sections is None:
            sections = [Section(sum(file.known_size for file in files), partial(importer.pieces, 0))]
        self._groups: list[list[Callable[[], Pieces]]] = [[]]
        self.sizes = [0]
        for stored_bytes, pieces in sections:
            if self.sizes[-1] >= size:
                self._groups.append([])
                self.sizes.append(0)
            self._groups[-1].append(pieces)
            self.sizes[-1] += stored_bytes

    @property
    def hints(self) -> Hints:  # type: ignore[override]
        return suggested_hints(self.importer)

    def rows(self, section: int, start: int, stop: int | None) -> RowsStream:
        def pieces() -> Pieces:
            for own in self._groups[section]:
                yield from self.importer.with_file_columns(own())

        return rows_in(pieces(), section)
